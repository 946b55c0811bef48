"""Uploads: the memory that they take, what becomes of accepted ones, and clients that leave."""

import io
import os
import re
import socket
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers.clips import film
from helpers.loopback import until
from helpers.marks import (
    on_linux,
)
from helpers.pictures import shots, tinted
from helpers.serving import ONE, Client, form, serving, uploads
from PIL import Image

from everlearn import EverlearnError, Learner
from everlearn.core import learn as learning
from everlearn.model import file_format as model_file
from everlearn.runtime.device import Device
from everlearn.runtime.files import locked
from everlearn.runtime.units import MIB
from everlearn.serve import jobs

IDLE, CAP = 400 * MIB, 500 * MIB
FORM = "multipart/form-data; boundary=b"
FILE_START = b'--b\r\nContent-Disposition: form-data; name="images"; filename="a"\r\n\r\n'


def encoded(kind, side=32):
    Image.new("RGB", (side, side), "red").save(file := io.BytesIO(), kind)
    return file.getvalue()


def activity(client):
    return client.get("/jobs").json()[-1]["activity"]


def begun(client, route, content_type, length, start=b""):
    """A connection whose request the server has begun to read, and which sends only `start`."""
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), 30)
    headers = ["Host: localhost", f"Content-Type: {content_type}", length, "Expect: 100-continue"]
    connection.sendall("\r\n".join([f"{route} HTTP/1.1", *headers, "", ""]).encode())
    assert b" 100 " in connection.recv(999)
    connection.sendall(start)
    return connection


@contextmanager
def command(model, *options, **environment):
    """A client, and the server's own process."""
    words = [sys.executable, "-m", "everlearn", "serve", model, "--device", "cpu", "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*words, *options], env=os.environ | environment, **pipes) as server:
        try:
            address = server.stdout.readline().split()[-1]
            with Client(base_url=address, trust_env=False, timeout=120) as client:
                yield client, server
        finally:
            server.kill()


def peak_of(server):
    return 1024 * int(
        re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]
    )


@pytest.fixture
def memory(monkeypatch):
    """What the process seems to hold, and the most that it has held."""
    memory = {"used": IDLE, "peak": IDLE}
    monkeypatch.setattr(Device, "used_bytes", lambda _: memory["used"])
    monkeypatch.setattr(Device, "peak_bytes", lambda _: memory["peak"])
    return memory


@pytest.fixture
def client(model, backbone):
    with serving(model, backbone) as client:
        yield client


@pytest.fixture
def capped(model, backbone, memory):
    with serving(model, backbone, memory=CAP) as client:
        yield client


@on_linux
@pytest.mark.parametrize("has_cap", [True, False])
def test_sixteen_large_uploads_at_once_are_answered_within_the_cap(model, has_cap):
    with command(model) as (client, server):
        client.labels(ONE)
        # With no cap the heap may keep freed bodies, but never all sixteen, which are 400 MiB.
        most = peak_of(server) + (90 if has_cap else 280) * MIB
    large, small = (encoded("JPEG").ljust(size, b"\0") for size in (30 * 10**6, 900_000))
    bodies = [
        lambda: {"content": large},
        lambda: {"content": iter([large])},
        lambda: {"files": form([large])},
        lambda: {"files": form([small] * 16)},
    ]
    options = ["--memory", f"{most // MIB}MiB"] if has_cap else []
    with command(model, *options) as (client, server), ThreadPoolExecutor(16) as pool:
        answers = pool.map(lambda body: client.post("/predict", **body()), bodies * 4)
        assert [each.status_code for each in answers] == [200] * 16
        assert client.teach([small] * 200 + [large] * 2, "red")["state"] == "done"
        assert client.predict(ONE).status_code == 200
        assert peak_of(server) <= most


def test_no_upload_needs_a_temporary_folder(client, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    large = encoded("JPEG").ljust(3 * 10**6, b"\0")
    assert client.predict([large]).status_code == 200
    assert client.teach([large], "red")["state"] == "done"


def test_a_large_upload_that_stalls_holds_up_only_other_large_ones(capped, monkeypatch):
    monkeypatch.setattr("everlearn.serve.upload_budget.WAIT_SECONDS", 0.5)
    large = encoded("JPEG").ljust(10**7, b"\0")
    with begun(capped, "POST /predict", "image/jpeg", f"Content-Length: {10**7}", b"x"):
        assert capped.predict(ONE).status_code == 200
        refused = capped.predict([large])
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert until(lambda: capped.predict([large]).status_code == 200)


def test_a_shortage_of_memory_shows_while_it_lasts_and_a_task_waits_for_its_end(capped, memory):
    memory["used"] = CAP
    refused = capped.predict(ONE)
    assert (refused.status_code, refused.headers.get("retry-after")) == (429, "1")
    assert "--memory" in capped.get("/health").json()["problem"]
    started = capped.start(ONE, "one")
    until(lambda: activity(capped) == "waiting for memory")
    memory["used"] = IDLE
    assert capped.ended(started)["state"] == "done"
    assert (capped.labels(ONE[:1]), capped.get("/health").json()["problem"]) == (["one"], None)


def test_a_task_does_not_wait_for_memory_for_ever(capped, memory, monkeypatch):
    monkeypatch.setattr(jobs, "MEMORY_WAIT_SECONDS", 0)
    memory["used"] = CAP
    assert "--memory" in capped.teach(ONE, "one")["error"]


def test_a_cap_that_can_never_be_met_shows_before_any_request(model, backbone, memory):
    with serving(model, backbone, memory=IDLE) as client:
        assert "--memory" in client.get("/health").json()["problem"]
        refused = client.predict(ONE)
    assert (refused.status_code, "retry-after" in refused.headers) == (409, False)


def test_what_the_cap_never_has_room_for_is_too_large(model, backbone, memory):
    with serving(model, backbone, memory=IDLE + 30 * MIB) as client:
        for refused in (
            client.predict([encoded("PNG", 3000)]),
            client.post("/predict", content=iter([bytes(10**7)])),
        ):
            assert (refused.status_code, "retry-after" in refused.headers) == (413, False)
        # This client has the connection closed, and reads nothing before it has sent all.
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with pytest.raises(urllib.error.HTTPError, match="413"):
            opener.open(str(client.base_url.join("/predict")), bytes(30 * 10**6))
        assert client.post("/predict", content=iter(ONE[:1])).status_code == 200
        assert client.get("/health").json()["problem"] is None


def test_a_learner_recovers_when_its_programs_memory_has_risen_and_fallen(model, memory):
    learner = Learner.load(model, memory=CAP, device="cpu")
    memory.update(used=2 * CAP, peak=2 * CAP)
    with pytest.raises(EverlearnError, match="cannot be met"):
        learner.predict(ONE)
    memory["used"] = IDLE
    assert len(learner.predict(ONE)) == 3


def test_memory_that_was_freed_is_handed_back_before_a_refusal(model, memory, monkeypatch):
    learner = Learner.load(model, memory=CAP, device="cpu")
    memory["used"] = 2 * CAP
    monkeypatch.setattr(
        "everlearn.runtime.memory.release_freed_memory", lambda: memory.update(used=IDLE)
    )
    assert len(learner.predict(ONE)) == 3


def test_an_old_peak_does_not_count_against_a_model_that_is_loaded_later(
    capped, memory, model, backbone
):
    other = Learner(backbone, method="ncm")
    other.learn(tinted([1, 2], 3))
    memory["peak"] = 2 * CAP
    other.save(model, overwrite=True)
    assert capped.labels(ONE[:1]) == ["1"]


@pytest.mark.parametrize("fault", ["damaged", "format"])
def test_a_task_is_refused_at_once_while_the_file_cannot_be_used(client, model, fault, monkeypatch):
    whole = model.read_bytes()
    if fault == "format":
        with monkeypatch.context() as newer:
            learner = Learner.load(model)
            newer.setattr(model_file, "FORMAT", model_file.FORMAT + 1)
            learner.save(model, overwrite=True)
    else:
        model.write_bytes(whole[:-1])
    refused = client.start(ONE, "one")
    assert (refused.status_code, "retry-after" in refused.headers) == (409, True)
    assert fault in refused.json()["detail"]
    assert (client.get("/jobs").json(), uploads(model)) == ([], [])
    model.write_bytes(whole)
    assert client.teach(ONE, "one")["state"] == "done"


@pytest.mark.parametrize("when", ["before it runs", "while it runs"])
def test_an_accepted_task_outlasts_damage_to_the_file(model, backbone, when, monkeypatch):
    whole, learn, damaged = model.read_bytes(), learning.learn_task, threading.Event()

    def damage():
        model.write_bytes(whole[:-1])
        damaged.set()

    def damaging(*given, **options):
        if not damaged.is_set():
            damage()
        return learn(*given, **options)

    monkeypatch.setattr(learning, "learn_task", damaging)
    with serving(model, backbone) as client:
        with locked(model):
            started = client.start(ONE, "one")
            if when == "before it runs":
                damage()
        until(lambda: damaged.is_set() and activity(client) == "waiting for the model")
    assert (uploads(model), model.read_bytes()) == (sorted(ONE), whole[:-1])
    with serving(model, backbone) as client:
        until(lambda: activity(client) == "waiting for the model")
        model.write_bytes(whole)
        assert client.ended(started)["state"] == "done"
        assert (client.get("/classes").json()["images"]["one"], uploads(model)) == (3, [])


@pytest.fixture
def large_clip(tmp_path):
    """Over the limit for an image, by an empty box at its end."""
    padding = 33 * 10**6
    clip = film(tmp_path / "blue.mp4", shots("blue", 20)).read_bytes()
    return clip + (padding.to_bytes(4, "big") + b"free").ljust(padding, b"\0")


def test_the_limit_for_an_image_is_not_for_a_clip(client, model, large_clip):
    with locked(model):  # so that none is learned
        for clip in (large_clip, encoded("JPEG") * 60_000):
            assert len(clip) > 32 * 10**6
            started = client.start([clip], "blue")
            assert started.status_code == 202
            client.delete(f"/jobs/{started.json()['id']}")
        for kind in ("JPEG", "PNG", "WEBP"):
            assert client.start([encoded(kind).ljust(33 * 10**6, b"\0")], "red").status_code == 413


def test_a_clip_is_learned_and_one_that_is_cut_short_is_named(client, large_clip):
    files = [("images", ("whole.mp4", large_clip)), ("images", ("cut.mp4", large_clip[:999]))]
    job = client.ended(client.post("/learn", files=files, data={"label": "blue"}))
    assert (job["state"], job["labels"]) == ("done", {"blue": 2})
    assert [each["path"] for each in job["report"]["skipped"]] == ["cut.mp4"]
    assert client.get("/classes").json()["images"]["blue"] == job["report"]["images"] >= 8


def test_a_form_that_is_cut_short_or_has_too_much_is_refused(client, model):
    text_start = b'--b\r\nContent-Disposition: form-data; name="label"\r\n\r\n'
    for route in ("/predict", "/learn"):
        for body in (FILE_START + ONE[0], text_start + bytes(3 * 10**6) + b"\r\n--b--"):
            assert (
                client.post(route, content=body, headers={"Content-Type": FORM}).status_code == 400
            )
    assert client.start(ONE[:1] * 1001, "one").status_code == 400
    for fields in ({"data": {"images": "a.jpg"}}, {"files": {"label": b"a"}}, {"files": form(ONE)}):
        assert client.post("/learn", **fields).status_code == 422
    assert uploads(model) == []
    assert client.ended(client.start(ONE, "één", epochs="", region=""))["labels"] == {"één": 3}


def test_a_client_that_leaves_in_mid_upload_costs_one_line(model):
    bodies = [
        ("POST /predict", "image/jpeg", b"\xff\xd8"),
        ("POST /predict", FORM, FILE_START + b"x"),
        ("POST /learn", FORM, FILE_START + b"x"),
        ("POST /rename", "application/json", b"{"),
        ("GET /health", "text/plain", b"x"),
    ]
    with command(model) as (client, server):
        for route, kind, start in bodies:
            for length, sent in (
                ("Content-Length: 9999", start),
                ("Transfer-Encoding: chunked", b"%x\r\n%s\r\n" % (len(start), start)),
            ):
                begun(client, route, kind, length, sent).close()
                line = server.stderr.readline()
                assert ("client left" in line, route.split()[1] in line) == (True, True), line
        assert (client.predict(ONE).status_code, uploads(model)) == (200, [])
        server.kill()
        assert server.stderr.read() == ""


def test_fastapi_sets_up_no_telemetry_whatever_the_environment_says(model):
    with socket.create_server(("127.0.0.1", 0)) as collector:
        asking = {
            "FASTAPI_OTEL_AUTO_CONFIGURE": "true",
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.getsockname()[1]}",
        }
        with command(model, **asking) as (client, server):
            assert client.predict(ONE).status_code == 200
            server.terminate()  # at which it would send what it has, or has said that it cannot
            assert "telemetry" not in server.stderr.read()
        collector.setblocking(False)
        with pytest.raises(BlockingIOError):
            collector.accept()
