"""Images of 16 bits keep their contrast, and a model reads them all on one scale."""

import io
import json
import struct
import zlib

import numpy as np
import pytest
from helpers.pictures import picture, seen
from PIL import Image

from everlearn import EverlearnError, Learner, Predictor, SettingError
from everlearn.images.find import find_images
from everlearn.images.reader import Reader
from everlearn.images.views import Views

COLOUR = np.asarray(picture(60, 40))
GREY = np.asarray(picture(60, 40).convert("L"))


def scaled(levels, low, high):
    return np.rint(low + levels / 255 * (high - low)).astype(np.uint16)


def views_of(*sources):
    """As a model sees them whose first task they are."""
    reader = Reader(Views(test="whole"), 56, threads=1)
    reader = Reader(reader.views, 56, threads=1, levels=reader.range_of(sources))
    return [view.astype(int) for view in reader.plain_views(sources)]


def colour_png(values):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


def colour_tiff(values):
    (height, width, _), data = values.shape, zlib.compress(values.astype("<u2").tobytes())
    tags = {256: width, 257: height, 258: 16, 259: 8, 262: 2, 273: 8, 277: 3, 279: len(data)}
    table = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + len(data))
    return start + data + struct.pack("<H", len(tags)) + table + bytes(4)


@pytest.mark.parametrize(("low", "high"), [(29315, 30315), (0, 1023), (0, 16383), (7800, 8100)])
def test_a_narrow_range_keeps_its_contrast(low, high):
    dropped, frame = np.zeros_like(GREY, np.uint16), scaled(GREY, low, high)
    frame[0] = 0  # a border
    [view] = views_of(frame)
    assert np.ptp(view[4:]) > 0.75 * np.ptp(GREY)
    assert np.corrcoef(view[4:].ravel(), seen(GREY, test="whole")[4:].ravel())[0, 1] > 0.999
    reader = Reader(Views(), 56, threads=1)
    assert reader.range_of([frame, dropped, COLOUR]) == reader.range_of([frame])


@pytest.mark.parametrize("top", [255, 4095, 65535])
def test_a_full_range_looks_like_its_8_bit_copy(top):
    deep = [
        scaled(GREY, 0, top),
        *(each(scaled(COLOUR, 0, top)) for each in (colour_png, colour_tiff)),
    ]
    for view, clean in zip(views_of(*deep), views_of(GREY, COLOUR, COLOUR), strict=True):
        assert np.array_equal(view, clean)


def test_one_value_has_one_brightness_whatever_else_is_in_the_frame():
    frames = np.full((2, 100, 100), 3000, np.uint16)
    frames[:, 0, :20] = [[4000], [4200]]
    first, second = views_of(*frames)
    assert first[28, 28, 0] == second[28, 28, 0]


@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
def test_a_tiff_in_which_0_is_white(dtype):
    Image.fromarray((65535 - scaled(GREY, 0, 65535)).astype(dtype)).save(
        file := io.BytesIO(), "TIFF"
    )
    black, white = (struct.pack(f"{dtype[0]}HHIH", 262, 3, 1, value) for value in (1, 0))
    data = file.getvalue().replace(black, white)
    for source in [data, Image.open(io.BytesIO(data))] if dtype == "<u2" else [data]:
        assert np.array_equal(seen(source), seen(GREY))


def thermal(degrees, count, seed=0):
    rng = np.random.default_rng(seed)
    return list(rng.normal(27315 + 100 * degrees, 5, (count, 32, 32)).astype(np.uint16))


def test_a_model_and_its_export_keep_the_range_of_its_first_deep_task(backbone, run, tmp_path):
    learner, path = Learner(backbone), tmp_path / "model"
    learner.learn(thermal(20, 4) + thermal(30, 4), [20] * 4 + [30] * 4)
    learner.learn(thermal(24, 4) + thermal(24.5, 4), ["cool"] * 4 + ["warm"] * 4)
    learner.save(path)
    low, high = json.loads(run("info", path, "--json")[1])["range"]
    assert 29100 < low < 29315 < 30315 < high < 30500
    assert run("export", path, tmp_path / "model.onnx")[0] == 0
    for model in (Learner.load(path), Predictor(tmp_path / "model.onnx")):
        cool, warm, fire = model.predict([thermal(at, 1, seed=1)[0] for at in (24, 24.5, 200)])
        assert (cool.label, warm.label) == ("cool", "warm")
        assert f"range of {low} to {high}" in fire.error


def test_the_range_can_be_set_and_a_found_one_is_undone_with_its_task(backbone):
    learner = Learner(backbone, settings={"images.range": "27315:50000"})
    learner.learn(thermal(20, 2), "room")
    assert learner.predict(thermal(200, 1))[0].error is None
    learner = Learner(backbone)
    learner.learn(thermal(20, 2), "room")
    learner.undo()
    assert learner.learn(thermal(200, 2), "fire").images == 2
    for wrong in ("9:1", "0:70000", "wide"):
        with pytest.raises(SettingError, match="29000:31000"):
            Learner(backbone, settings={"images.range": wrong})


def test_a_hot_spot_does_not_flatten_the_other_frames():
    frame = scaled(GREY, 29315, 30315)
    spotted = frame.copy()
    spotted[:4, :4] = 57315
    assert np.ptp(views_of(frame, spotted)[0]) > 60


def test_a_task_that_the_models_range_would_flatten_is_refused(backbone):
    learner = Learner(backbone)
    learner.learn(scaled(GREY, 0, 65535), "photo")
    with pytest.raises(EverlearnError, match="lose their contrast"):
        learner.learn(scaled(GREY, 29315, 30315), "thermal")


def test_deep_colour_that_pillow_has_opened_keeps_its_low_bytes():
    data = colour_png(scaled(COLOUR, 0, 4095))
    assert find_images(Image.open(io.BytesIO(data))) == [data]


def test_with_no_range_every_pixel_counts_towards_the_depth():
    frame = np.full((1024, 1280), 2000, np.uint16)
    frame[0] = 65535  # under a thousandth of them, though not of every other row
    assert seen(frame)[28, 28, 0] == 125
