"""The memory of one sensor and of three, and how long a task holds up another sensor.

CLIP is a fixed camera's. FFmpeg sends it on loopback as live H.264, with light and noise that
change in every frame. Each sensor has a model of its own. Prints a line of JSON for each box.
"""

import argparse
import json
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil
import tomlkit

from everlearn import Learner

OUTDOORS = "eq=brightness='0.03*sin(5*t)':eval=frame,noise=alls=8:allf=t"
REGIONS = [(0, 0, 1, 1), (0.25, 0, 1, 1), (0, 0, 0.75, 1)]
FFMPEG = ["ffmpeg", "-v", "fatal", "-nostdin", "-y"]


@contextmanager
def running(words, **options):
    with subprocess.Popen(list(map(str, words)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def camera(clip):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"tcp://127.0.0.1:{free.getsockname()[1]}"
    sending = ["-re", "-stream_loop", -1, "-i", clip, "-c", "copy", "-f", "mpegts"]
    with running([*FFMPEG, *sending, f"{address}?listen"]):
        yield address


def prepare(source, folder, height):
    """The clip to send, and a model for each region that knows two stretches of it."""
    clip = folder / "camera.mp4"
    filters = f"scale=-2:{height},{OUTDOORS}"
    coding = ["-preset", "veryfast", "-b:v", "4M", "-g", "25", "-bf", "0"]
    subprocess.run([*FFMPEG, "-i", source, "-t", "20", "-vf", filters, *coding, clip], check=True)
    for label, start in (("empty", "0"), ("car", "5")):
        (folder / "frames" / label).mkdir(parents=True)
        frames = folder / "frames" / label / "%d.jpg"
        cut = ["-ss", start, "-t", "2.5", "-i", clip, "-r", "4", "-q:v", "2"]
        subprocess.run([*FFMPEG, *cut, frames], check=True)
    for number, region in enumerate(REGIONS):
        Learner(region=region).learn(folder / "frames", save_to=folder / f"{number}.safetensors")
    return clip


def longest_pause(client, goes_on):
    """The most seconds for which sensor 0 looked at no new frame."""
    longest, last, since = 0, None, time.monotonic()
    while goes_on():
        if (picture := client.get("/picture", params={"sensor": "0"}).content) != last:
            longest = max(longest, time.monotonic() - since)
            last, since = picture, time.monotonic()
        time.sleep(0.1)
    return round(longest, 2)


def measure(clip, sensors, cameras, seconds, photos):
    with ExitStack() as stack:
        addresses = [stack.enter_context(camera(clip)) for _ in range(cameras)]
        tables = [
            {"name": f"{at}", "model": f"{at}.safetensors", "source": addresses[at % cameras]}
            for at in range(sensors)
        ]
        (config := clip.with_name("box.toml")).write_text(tomlkit.dumps({"sensor": tables}))
        words = [sys.executable, "-m", "everlearn", "serve", "--config", config, "--port", 0]
        server = stack.enter_context(running(words, stdout=subprocess.PIPE, text=True))
        address = server.stdout.readline().split()[-1]
        client = stack.enter_context(httpx.Client(base_url=address, trust_env=False, timeout=60))
        peak, end = 0, time.monotonic() + seconds
        while time.monotonic() < end:
            peak = max(peak, psutil.Process(server.pid).memory_info().rss)
            time.sleep(0.05)
        assert all(each["answer"]["label"] for each in client.get("/sensors").json())
        result = {"sensors": sensors, "cameras": cameras, "peak_mib": round(peak / 2**20)}
        if photos and sensors > cameras:
            end = time.monotonic() + 10
            result["pause_idle"] = longest_pause(client, lambda: time.monotonic() < end)
            files = [("images", at.read_bytes()) for at in sorted(photos.rglob("*.jpg"))[:200]]
            start = time.monotonic()
            client.post("/learn?sensor=2", files=files, data={"label": "new"}).raise_for_status()
            result["pause_in_task"] = longest_pause(
                client, lambda: client.get("/health").json()["learning"]
            )
            result["task_seconds"] = round(time.monotonic() - start)
            result["after_task_mib"] = round(psutil.Process(server.pid).memory_info().rss / 2**20)
        return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", type=Path)
    parser.add_argument("--photos", type=Path, help="a folder, of whose JPEGs 200 make the task")
    parser.add_argument("--height", type=int, default=720)
    parser.add_argument("--seconds", type=float, default=30)
    given = parser.parse_args()
    with TemporaryDirectory() as folder:
        clip = prepare(given.clip, Path(folder), given.height)
        for sensors, cameras in ((1, 1), (3, 3), (3, 1)):
            result = measure(clip, sensors, cameras, given.seconds, given.photos)
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
