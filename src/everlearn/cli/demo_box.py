"""The demo's box: a drawn clip of a house, two sensors that were taught from it, and a config."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from everlearn.cli.terminal import show_progress
from everlearn.images.views import Region
from everlearn.learner import Learner
from everlearn.results import without_advice

WIDTH, HEIGHT = 640, 360
# Motion JPEG is only one JPEG after another, so it needs no video library. It plays at this rate.
FRAME_RATE = 25
TAUGHT_FRAMES = 10
DOORSTEP: Region = (0.05, 0.4, 0.42, 0.98)
GARAGE: Region = (0.5, 0.25, 0.98, 0.92)
CONFIG = f"""\
# Two questions about one camera. For a real one, write its address as each source.

[[sensor]]
name = "Doorstep"
model = "doorstep.safetensors"
source = "house.mjpeg"
region = {list(DOORSTEP)}

[[sensor]]
name = "Garage"
model = "garage.safetensors"
source = "house.mjpeg"
region = {list(GARAGE)}
on = "open"
"""


class Scene(NamedTuple):
    doorstep: str = "empty"
    garage: str = "shut"


# With the seconds of each. The cat is never taught, so that there is something to name.
STORY = [
    (Scene(), 3),
    (Scene("cat"), 4),
    (Scene(garage="open"), 3),
    (Scene("parcel", "open"), 3),
    (Scene("cat"), 4),
]


def write_box(folder: Path, device: str) -> Path:
    """Returns the config."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    with (folder / "house.mjpeg").open("wb") as clip:
        for scene, seconds in STORY:
            _drawn(scene, rng).save(jpeg := io.BytesIO(), "JPEG", quality=70)
            clip.write(jpeg.getvalue() * (seconds * FRAME_RATE))
    lessons = {
        "doorstep": (DOORSTEP, {name: Scene(doorstep=name) for name in ("empty", "parcel")}),
        "garage": (GARAGE, {name: Scene(garage=name) for name in ("shut", "open")}),
    }
    for sensor, (region, scenes) in lessons.items():
        learner = Learner(device=device, region=region)
        labels = [name for name in scenes for _ in range(TAUGHT_FRAMES)]
        with show_progress() as progress, without_advice():
            learner.learn([_drawn(scenes[name], rng) for name in labels], labels, progress=progress)
        learner.save(folder / f"{sensor}.safetensors")
    (config := folder / "box.toml").write_text(CONFIG, encoding="utf-8")
    return config


def _drawn(scene: Scene, rng: np.random.Generator) -> Image.Image:
    """Twice as large at first, for smooth edges. The light and each thing's place vary a little."""
    image = Image.new("RGB", (2 * WIDTH, 2 * HEIGHT), "#a9d3ec")
    draw = ImageDraw.Draw(image)
    _draw_house(draw)
    _draw_garage(draw, is_open=scene.garage == "open")
    left = 250 + int(rng.integers(-25, 25))
    if scene.doorstep == "parcel":
        _draw_parcel(draw, left)
    elif scene.doorstep == "cat":
        _draw_cat(draw, left)
    pixels = np.asarray(image.reduce(2)) * rng.uniform(0.85, 1.02)
    return Image.fromarray(rng.normal(pixels, 1).clip(0, 255).astype(np.uint8))


def _draw_house(draw: ImageDraw.ImageDraw) -> None:
    draw.rectangle((30, 130, 1250, 620), "#e9dcc3")
    for top in range(160, 620, 34):
        draw.line((30, top, 1250, top), "#d6c6a8", 3)
    draw.polygon([(0, 140), (110, 30), (1170, 30), (1280, 140)], "#8a4a3c")
    draw.rectangle((0, 620, 1280, 720), "#7fae62")
    draw.polygon([(690, 620), (1200, 620), (1270, 720), (630, 720)], "#a7a7a2")
    draw.rectangle((200, 250, 400, 600), "#2f5d7c", "white", 10)
    draw.rectangle((240, 290, 360, 380), "#cfe6f3", "white", 5)
    draw.ellipse((362, 430, 382, 450), "#e8c24a")
    draw.rectangle((140, 600, 460, 680), "#bdb7ab", "#9d978c", 4)
    draw.rectangle((490, 250, 620, 400), "#cfe6f3", "white", 10)
    draw.ellipse((480, 520, 640, 650), "#4f8a4b")


def _draw_garage(draw: ImageDraw.ImageDraw, *, is_open: bool) -> None:
    draw.rectangle((690, 240, 1200, 620), "#2b2d33", "white", 10)
    draw.rounded_rectangle((820, 400, 1070, 520), 40, "#c8372d")
    draw.rounded_rectangle((850, 420, 1040, 480), 20, "#b7d7e8")
    draw.rounded_rectangle((780, 485, 1110, 580), 25, "#c8372d")
    for left in (805, 1035):
        draw.ellipse((left, 505, left + 50, 545), "#fff3bf")
        draw.rectangle((left, 580, left + 50, 610), "black")
    for top in range(250, 295 if is_open else 610, 45):
        draw.rectangle((700, top, 1190, top + 45), "#dfe3e6", "#a9b0b6", 3)


def _draw_parcel(draw: ImageDraw.ImageDraw, left: int) -> None:
    draw.rectangle((left - 30, 530, left + 140, 655), "#c08a4d", "#8f6232", 4)
    draw.rectangle((left + 42, 530, left + 68, 655), "#e8d3a2")
    draw.rectangle((left + 82, 600, left + 128, 638), "white")


def _draw_cat(draw: ImageDraw.ImageDraw, left: int) -> None:
    fur = "#26242a"
    draw.arc((left + 50, 530, left + 190, 660), 300, 100, fur, 18)
    draw.ellipse((left - 15, 510, left + 125, 668), fur)
    draw.ellipse((left - 5, 430, left + 115, 535), fur)
    for ear, tip in ((left, left + 2), (left + 65, left + 108)):
        draw.polygon([(ear, 465), (tip, 395), (ear + 45, 465)], fur)
    for eye in (left + 18, left + 66):
        draw.ellipse((eye, 465, eye + 26, 490), "#d9e84a")
        draw.ellipse((eye + 10, 466, eye + 16, 489), "black")
    draw.polygon([(left + 47, 498), (left + 63, 498), (left + 55, 508)], "pink")
