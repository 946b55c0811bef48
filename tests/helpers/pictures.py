"""Made-up images, and folders of them."""

from functools import partial

import numpy as np
from PIL import Image

from everlearn.images.decode import decode
from everlearn.images.sources import as_source
from everlearn.images.views import Views

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 200, 30),
    "blue": (30, 30, 220),
    "yellow": (230, 220, 30),
}


def write_colours(folder, names, count=8, seed=0):
    """Class folders of noisy plain colours, which any working method can tell apart."""
    rng = np.random.default_rng(seed)
    for name in names:
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = np.clip(rng.normal(COLOURS[name], 20, (40, 48, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


def tinted(classes, count, seed=0, spread=10):
    """Images and labels. Each class is a colour of its own, and each image strays from it."""
    rng, images, labels = np.random.default_rng(seed), [], []
    for name in classes:
        colour = np.random.default_rng(name).uniform(40, 215, 3)
        for _ in range(count):
            pixels = rng.normal(rng.normal(colour, spread), 10, (32, 32, 3))
            images.append(np.clip(pixels, 0, 255).astype(np.uint8))
            labels.append(str(name))
    return images, labels


def scenes(classes, count, seed=0, spread=10):
    """As `tinted`, with shapes of each image's own, by which its copies can be told."""
    images, labels = [], []
    for name in classes:
        colour = np.random.default_rng(name).uniform(40, 215, 3)
        rng = np.random.default_rng([seed, name])
        for _ in range(count):
            blots = rng.normal(rng.normal(colour, spread), 20, (8, 8, 3)).clip(0, 255)
            image = Image.fromarray(blots.astype(np.uint8))
            images.append(np.asarray(image.resize((64, 64), Image.Resampling.BICUBIC)))
            labels.append(str(name))
    return images, labels


def scene(name, count, seed=0):
    """Frames from a fixed camera, which differ by its noise alone."""
    frames = np.random.default_rng(seed).normal(scenes([name], 1, 99)[0][0], 3, (count, 64, 64, 3))
    return list(frames.clip(0, 255).astype(np.uint8))


def thumbnails(images):
    return [Image.fromarray(each).resize((48, 48), Image.Resampling.LANCZOS) for each in images]


def picture(width, height):
    """A smooth, colourful image of any size."""
    noise = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)


def seen(image, size=56, **settings):
    """The pixels that a backbone is given for an image when predicting."""
    return decode(as_source(image), partial(Views(**settings).for_testing, size), size).astype(int)


def shots(name, count=1, seed=0):
    """Frames like the photos of that colour."""
    frames = np.random.default_rng(seed).normal(COLOURS[name], 20, (count, 40, 48, 3))
    return list(frames.clip(0, 255).astype(np.uint8))
