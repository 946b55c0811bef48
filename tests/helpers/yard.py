"""A drawn yard before a fixed camera, and made-up places that need no backbone."""

import numpy as np
from PIL import Image, ImageDraw

from everlearn.stats.looks import summarised

GATE, LAMP = (420, 200, 470, 250), (100, 40, 115, 55)
PLACES, WIDTH = 16, 32


def yard(count=1, seed=0, *, gate="shut", lamp="off", light="day", visitor=False, site=0):
    """Frames of 640 × 360 that differ by noise. Another `site` is another camera."""
    drawing, rng = np.random.default_rng(site), np.random.default_rng([seed, site])
    image = Image.linear_gradient("L").resize((640, 360)).point(lambda at: 200 - at // 3)
    draw = ImageDraw.Draw(image := image.convert("RGB"))
    for _ in range(60):
        corner = drawing.uniform(0, (600, 330))
        box = [*corner, *(corner + drawing.uniform(15, 90, 2))]
        draw.rectangle(box, tuple(drawing.integers(60, 200, 3)), "black")
    draw.rectangle(GATE, "white" if gate == "open" else "brown")
    for left in range(GATE[0], GATE[2], 10) if gate == "shut" else ():
        draw.line((left, GATE[1], left, GATE[3]), "black", 4)
    draw.ellipse(LAMP, (255, 60, 40) if lamp == "on" else (70, 30, 30))
    if visitor:
        draw.ellipse((130, 170, 290, 330), "orange", "black", 5)
        for eye in (170, 230):
            draw.ellipse((eye, 215, eye + 20, 235), "black")
        draw.arc((165, 230, 255, 305), 20, 160, "black", 7)
    pixels = np.asarray(image, np.float32)
    if light == "dusk":
        pixels = pixels * (0.35, 0.4, 0.5)
    elif light == "infrared":
        pixels = np.repeat(pixels @ [[0.6], [0.3], [0.1]], 3, axis=2)
    frames = rng.normal(pixels, 2, (count, *pixels.shape))
    return list(frames.clip(0, 255).astype(np.uint8))


def made_up_frames(count, seed=0, *, changed=(), light=0, site=0, places=PLACES, width=WIDTH):
    """[count, G, D]. The `changed` places show something else, and each `light` moves them all."""

    def noise(*key):
        return np.random.default_rng(key).standard_normal((places, width), np.float32)

    frame = noise(0, site) + 0.8 * noise(1, light) * bool(light)
    frame[list(changed)] = noise(2, site)[list(changed)]
    shifts = np.random.default_rng([3, seed]).standard_normal((count, places, width), np.float32)
    return (frame + 0.05 * shifts) / np.float32(width**0.5)


def places_of(frames):
    """What a part would keep of these. Their other lights are only more noise."""
    originals = np.arange(3) % len(frames)
    noise = np.random.default_rng(0).standard_normal(frames[originals].shape, np.float32)
    return summarised(frames, frames[originals] + 0.2 * noise / frames.shape[2] ** 0.5, originals)[
        0
    ]
