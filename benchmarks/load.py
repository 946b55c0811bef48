"""Sixteen clients predict on loopback while the service learns. Prints a line of JSON a round.

DATA holds class folders. All but the last make the model, and each round teaches the last and then
undoes that. An answer is wrong unless it is, for the client's own image, that of the model from
before the task or after it, and never the old one's once the new one's has come.
"""

import argparse
import json
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
import psutil

from everlearn import Learner

CLIENTS = 16


def form(files):
    return [("images", (file.name, file.read_bytes())) for file in files]


def answer(client, file):
    response = client.post("/predict", files=form([file]))
    if response.is_error:
        return None
    [found] = response.json()["predictions"]
    return found["label"], found["score"], found["unknown"]


def teach(client, folders):
    files = [file for folder in folders for file in sorted(folder.iterdir())]
    labels = {"label": [file.parent.name for file in files]}
    job = client.post("/learn", files=form(files), data=labels).raise_for_status().json()
    while job["state"] in ("waiting", "running"):
        time.sleep(0.1)
        job = client.get(f"/jobs/{job['id']}").json()
    return job["state"]


def under_load(connect, files, expected, work):
    over, ready = threading.Event(), threading.Barrier(CLIENTS + 1)

    def predict(file):
        (old, new), verdicts, times = expected[file], [], []
        with connect() as client:
            last = False
            while not last:
                last, start = over.is_set(), time.perf_counter()
                try:
                    found = answer(client, file)
                except httpx.HTTPError:
                    found = None
                times.append(time.perf_counter() - start)
                is_old = found == old and "new" not in verdicts
                verdicts.append("old" if is_old else "new" if found == new else "wrong")
                if len(times) == 1:
                    ready.wait()
        return verdicts, times

    with ThreadPoolExecutor(CLIENTS) as pool:
        running = [pool.submit(predict, file) for file in files]
        try:
            ready.wait()  # for each client's first answer, so that starting up is not timed
            start = time.perf_counter()
            job, seconds = work(), time.perf_counter() - start
        finally:
            over.set()
    verdicts, times = (
        np.concatenate(each).tolist()
        for each in zip(*(each.result() for each in running), strict=True)
    )
    counts = Counter(verdicts)
    return {
        **{"job": job, "seconds": round(seconds, 1)},
        **{verdict: counts[verdict] for verdict in ("old", "new", "wrong")},
        "per_second": round((len(times) - CLIENTS) / (time.perf_counter() - start), 1),
        "latency_ms": {share: round(1000 * np.percentile(times, share)) for share in (50, 95, 99)},
    }


def bulk_rate(model, files):
    """The library's, in this process."""
    learner = Learner.load(model)
    learner.predict(files[:CLIENTS])
    start = time.perf_counter()
    learner.predict(files)
    return round(len(files) / (time.perf_counter() - start), 1)


def peak_mib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) // 1024


def measure(args, address, server, model):
    def connect():
        return httpx.Client(base_url=address, trust_env=False, timeout=120)

    *first, last = sorted(each for each in args.data.iterdir() if each.is_dir())
    everything = [file for folder in (*first, last) for file in sorted(folder.iterdir())]
    files = everything[:: len(everything) // CLIENTS][:CLIENTS]
    with connect() as client:
        teach(client, first)
        old = [answer(client, file) for file in files]
        teach(client, [last])
        expected = {file: (was, answer(client, file)) for file, was in zip(files, old, strict=True)}
        for work in [lambda: time.sleep(args.idle)] + [lambda: teach(client, [last])] * args.rounds:
            if last.name in client.get("/classes").json()["classes"]:
                client.post("/undo")
            figures = under_load(connect, files, expected, work)
            if figures["job"] is None:
                figures["bulk_per_second"] = bulk_rate(model, everything * 3)
            if psutil.LINUX:
                figures["peak_mib"] = peak_mib(server.pid)
            resident = psutil.Process(server.pid).memory_info().rss // 2**20
            print(json.dumps(figures | {"resident_mib": resident}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the server.")
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--idle", type=float, default=10, help="seconds of a first round, with no task"
    )
    arguments, others = parser.parse_known_args()
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "everlearn", "serve", f"{folder}/model", "--port", "0"]
        with subprocess.Popen(command + others, stdout=subprocess.PIPE, text=True) as server:
            try:
                measure(arguments, server.stdout.readline().split()[-1], server, f"{folder}/model")
            finally:
                server.terminate()
