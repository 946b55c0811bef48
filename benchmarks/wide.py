"""The time of each everyday call through each interface, on small and large inputs and models.

    python benchmarks/wide.py PHOTO CLIP

The photo is enlarged to 12 megapixels, and the clip to 4K H.265. The models have made-up features.
"""

import argparse
import logging
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
from box import FFMPEG, OUTDOORS
from fleet import cost, made_up
from load import form
from PIL import Image

from everlearn import Learner, Predictor
from everlearn.model.file_format import write_model

MODELS = [(10, 1), (100, 10_000), (10_000, 1)]
"""Their classes and tasks."""
CLIP_SECONDS = 8


def show(name, work, times=3):
    seconds = []
    for _ in range(times):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    print(f"  {name:50}{np.median(seconds):7.3f} s", flush=True)


def photos_from(photo, folder):
    """The large ones have a sensor's noise, which is most of the work of decoding."""
    large = np.asarray(Image.open(photo).convert("RGB").resize((4000, 3000)))
    large = Image.fromarray(np.random.default_rng(0).normal(large, 3).clip(0, 255).astype(np.uint8))
    large.save(folder / "large.jpg", quality=92)
    large.save(folder / "large.png", compress_level=1)
    return {
        "a small photo": photo,
        "a 12-megapixel JPEG": folder / "large.jpg",
        "a 12-megapixel PNG": folder / "large.png",
    }


def by_command(model, photos, export):
    for name, photo in photos.items():
        cost(f"  command: predict {name}", "predict", model, photo)
    name, photo = list(photos.items())[-1]
    cost(f"  command: learn {name}", "learn", model, photo, "--label", "class 0")
    cost("  command: undo", "undo", model)
    cost("  command: info", "info", model)
    cost("  command: export", "export", model, export)


def in_python(model, photos, export):
    learner, exported = Learner.load(model), Predictor(export)
    for name, photo in photos.items():
        show(f"Python: predict {name}", partial(learner.predict, photo, top=3), times=9)
        show(f"export: predict {name}", partial(exported.predict, photo, top=3), times=9)
    name, photo = list(photos.items())[-1]
    show(f"Python: learn {name}", partial(learner.learn, photo, "class 0"), times=1)
    show("Python: rename", partial(learner.rename, "class 1", "other"), times=1)
    show("Python: forget", partial(learner.forget, "class 2"), times=1)


@contextmanager
def served(model):
    words = [sys.executable, "-m", "everlearn", "serve", model, "--port", "0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            yield httpx.Client(base_url=address, trust_env=False, timeout=600)
        finally:
            server.terminate()


def by_http(client, photos):
    """The page asks for the same."""

    def ask(method, path, **given):
        return client.request(method, path, **given).raise_for_status().json()

    def learn(photo):
        job = ask("POST", "/learn", files=form([photo]), data={"label": "class 0"})
        while (state := ask("GET", f"/jobs/{job['id']}")["state"]) in ("waiting", "running"):
            time.sleep(0.05)
        assert state == "done"

    for name, photo in photos.items():
        show(f"HTTP: predict {name}", partial(ask, "POST", "/predict", files=form([photo])), 9)
    for path in ("/classes", "/history", "/accuracy", "/lookalikes", "/spelling?name=clas 7"):
        show(f"HTTP: {path}", partial(ask, "GET", path), times=1)
    name, photo = list(photos.items())[-1]
    show(f"HTTP: learn {name}", partial(learn, photo), times=1)
    show("HTTP: /undo", partial(ask, "POST", "/undo"), times=1)


def large_clip(clip, folder):
    large, model = folder / "large.mp4", folder / "watching"
    filters = ["-vf", f"{OUTDOORS},scale=3840:2160,fps=25", "-t", str(CLIP_SECONDS), "-an"]
    coding = ["-c:v", "libx265", "-preset", "ultrafast", "-b:v", "8M"]
    subprocess.run([*FFMPEG, "-i", clip, *filters, *coding, large], check=True, capture_output=True)
    print(f"{CLIP_SECONDS} seconds of 4K H.265")
    cost("  command: learn", "learn", model, large, "--label", "scene")
    cost("  command: watch", "watch", model, large)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", type=Path)
    parser.add_argument("clip", type=Path)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    blank = Learner()
    card, centre = blank._loaded.card, blank.embed(given.photo)[0]
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        photos = photos_from(given.photo, folder)
        model, export = folder / "model", folder / "model.onnx"
        for classes, tasks in MODELS:
            made = made_up(card, centre, classes, tasks - 1)
            write_model(model, made)
            print(f"{classes} classes and {tasks} tasks: {model.stat().st_size / 1e6:.1f} MB")
            by_command(model, photos, export)
            in_python(model, photos, export)
            with served(shutil.copy(model, folder / "served")) as client:
                by_http(client, photos)
            photos = {"a small photo": given.photo}  # decoding does not depend on the model
        large_clip(given.clip, folder)


if __name__ == "__main__":
    main()
