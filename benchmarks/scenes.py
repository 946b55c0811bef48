"""What a fixed camera is taught and then shown, for `camera.py`.

The lights here are made in other ways than those that everlearn learns with.
"""

import io
from dataclasses import dataclass, field

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFilter

WIDTH, HEIGHT = 640, 360
TAUGHT_FRAMES = 5


@dataclass
class Trial:
    """Each task is one class: its name and its images."""

    tasks: list = field(default_factory=list)
    shown: dict = field(default_factory=dict)
    """For each row of the results, pairs of an image and its class, or None if it has none."""


def recorded(pixels, rng, noise=2):
    """As a camera gives it, with noise and as a JPEG."""
    noisy = np.asarray(pixels, np.float32) + rng.normal(0, noise, (*np.shape(pixels)[:2], 1))
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG")
    return Image.open(file).convert("RGB")


def by_day(image, rng):
    return recorded(image, rng)


def at_dusk(image, rng):
    tint = [(0.75, 0.85, 1.1), (1.15, 0.85, 0.65)][rng.integers(2)]
    return recorded(np.asarray(image) * rng.uniform(0.3, 0.5) * np.array(tint), rng, noise=4)


def under_trees(image, rng):
    shade = Image.new("L", image.size)
    for _ in range(25):
        centre, radii = rng.uniform(0, image.size), rng.uniform(0.015, 0.08, 2) * image.width
        ImageDraw.Draw(shade).ellipse([*(centre - radii), *(centre + radii)], fill=255)
    depth = np.asarray(shade.filter(ImageFilter.GaussianBlur(image.width / 130))) / 255
    return recorded(np.asarray(image) * (1 - rng.uniform(0.35, 0.55) * depth[..., None]), rng)


def in_infrared(image, rng):
    """Grey, with reds bright, and lit by a lamp beside the lens."""
    grey = np.asarray(image.filter(ImageFilter.GaussianBlur(0.8))) @ [0.6, 0.3, 0.1] / 255
    down, across = np.ogrid[-1 : 1 : image.height * 1j, -1 : 1 : image.width * 1j]
    lit = 255 * grey ** rng.uniform(0.7, 1) * (1.1 - 0.3 * (down**2 + across**2))
    return recorded(np.repeat(lit[..., None], 3, axis=2), rng, noise=5)


LIGHTS = {"day": by_day, "dusk": at_dusk, "shadows": under_trees, "infrared": in_infrared}


def photos_in(folder):
    return [Image.open(path).convert("RGB") for path in sorted(folder.iterdir())]


def frames_of(clip):
    with av.open(clip) as opened:
        return [frame.to_image(width=WIDTH, height=HEIGHT) for frame in opened.decode(video=0)]


def pasted(image, thing, box):
    left, top, right, bottom = map(int, box)
    image = image.copy()
    image.paste(thing.resize((right - left, bottom - top)), (left, top))
    return image


def some_square(image, share, rng):
    side = int(share * image.width)
    left, top = rng.integers(0, np.array(image.size) - side)
    return left, top, left + side, top + side


def with_a_new_thing(image, things, rng):
    thing = things[rng.integers(len(things))]
    return pasted(image, thing, some_square(image, rng.uniform(0.15, 0.3), rng))


def two_states(frames, share, rng):
    """A function from frames to each state's. One has a piece of the frame copied elsewhere."""

    def contrast(boxes):
        source, target = (np.asarray(frames[0].crop(box), float) for box in boxes)
        return abs(source - target).mean()

    # The best of a few, since sky on sky would be no state at all.
    draws = [[some_square(frames[0], share, rng) for _ in range(2)] for _ in range(3)]
    source, target = max(draws, key=contrast)

    def states(shut, opened=None):
        moved = [pasted(frame, frame.crop(source), target) for frame in opened or shut]
        return [("shut", shut), ("open", moved)]

    return states


def labelled(classes):
    return [(image, name) for name, images in classes for image in images]


def webcam(folder, share, things, rng, *, apart):
    """With `apart`, each state is taught from other frames, so that their light differs too."""
    day = photos_in(folder / "day")
    states = two_states(day, share, rng)
    count = min(2 * TAUGHT_FRAMES, len(day) - 3) if apart else TAUGHT_FRAMES
    taught, later = day[:count], day[count:]
    tasks = states(taught[::2], taught[1::2]) if apart else states(taught)
    new = [(with_a_new_thing(frame, things, rng), None) for frame in later[:4]]
    return Trial(tasks, {"later": labelled(states(later)), "new thing": new})


def day_and_night(folder, rng):
    """The same frames, with the night's in the first tasks and then in later ones."""
    day, night = photos_in(folder / "day"), photos_in(folder / "night")
    states = two_states(day, 0.2, rng)
    days, nights = states(day[:TAUGHT_FRAMES]), states(night[:TAUGHT_FRAMES])
    shown = {
        "day": labelled(states(day[TAUGHT_FRAMES:])),
        "night": labelled(states(night[TAUGHT_FRAMES:])),
    }
    together = [(name, own + more) for (name, own), (_, more) in zip(days, nights, strict=True)]
    return Trial(together, shown), Trial(days + nights, shown)


def clip_in_every_light(frames, taught, later, things, rng):
    """`taught` and `later` have the numbers of each class's frames."""
    trial = Trial([(name, [frames[at] for at in own]) for name, own in taught.items()])
    known = [(frames[at], name) for name, own in later.items() for at in own]
    empty = [frames[at] for at in next(iter(later.values()))]
    for name, light in LIGHTS.items():
        trial.shown[name] = [(light(frame, rng), label) for frame, label in known]
        new = [with_a_new_thing(frame, things, rng) for frame in empty]
        trial.shown[f"new thing, {name}"] = [(light(frame, rng), None) for frame in new]
    return trial


def lane(frames, things, rng):
    """Intel's `car-detection.mp4`. The first car is taught, and the later ones are shown."""
    taught = {"empty": range(0, 50, 5), "car": range(64, 94, 3)}
    later = {
        "empty": [*range(120, 170, 7), *range(250, 310, 8)],
        "car": [*range(198, 226, 4), *range(326, 343, 2)],
    }
    return clip_in_every_light(frames, taught, later, things, rng)


def lamp(scene, rng):
    """A function that gives so many frames of the scene, with a lamp of 16 pixels on or off."""
    scene = scene.resize((WIDTH, HEIGHT))
    left, top, right, bottom = some_square(scene, 16 / WIDTH, rng)

    def frames(state, count):
        colour = {"off": (70, 30, 30), "on": (255, 60, 40)}[state]
        ImageDraw.Draw(frame := scene.copy()).ellipse((left, top, right - 1, bottom - 1), colour)
        return [recorded(np.asarray(frame) * rng.uniform(0.97, 1.03), rng) for _ in range(count)]

    return frames


def at_the_end(taught, later, left):
    """Each class's photos, 160 pixels wide on a white frame."""
    white, box = Image.new("RGB", (WIDTH, HEIGHT), "white"), (left, 100, left + 160, 260)

    def placed(classes):
        return [(name, [pasted(white, photo, box) for photo in own]) for name, own in classes]

    return Trial(placed(taught), {"later": labelled(placed(later))})


def plain_colour(rng):
    return Image.new("RGB", (WIDTH, HEIGHT), tuple(rng.integers(40, 250, 3)))


def own_backgrounds(taught, later, backgrounds, rng):
    """Each class's photos before a background of its own, and then before the next class's."""

    def placed(classes, shift):
        for at, (name, own) in enumerate(classes):
            scene = backgrounds[(at + shift) % len(classes)].resize((WIDTH, HEIGHT))
            corners = rng.integers(-25, 25, (len(own), 2)) + np.array([220, 80])
            frames = (
                pasted(scene, photo, (*corner, *(corner + 200)))
                for photo, corner in zip(own, corners, strict=True)
            )
            yield name, [recorded(frame, rng) for frame in frames]

    shown = {"unswapped": labelled(placed(later, 0)), "swapped": labelled(placed(later, 1))}
    return Trial(list(placed(taught, 0)), shown)
