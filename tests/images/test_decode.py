"""Every kind of pixel looks like its clean copy, and 16 bits keep their contrast."""

import io
import json
import struct
import zlib

import numpy as np
import pytest
from helpers.image_files import CLEAN, EXACT, GREY, distance, saved
from helpers.pictures import picture, seen
from PIL import Image, ImageCms, ImageOps

from everlearn import EverlearnError, Learner, Predictor, SettingError
from everlearn.images.decode import decoding_bytes
from everlearn.images.find import find_images
from everlearn.images.formats import UnreadableImage
from everlearn.images.reader import Reader
from everlearn.images.views import Views

COLOUR_PIXELS = np.asarray(picture(60, 40))
GREY_PIXELS = np.asarray(picture(60, 40).convert("L"))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "JPEG", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_upright(kind, orientation):
    rows = np.asarray(CLEAN)
    columns = rows.swapaxes(0, 1)
    stored = [rows, rows[:, ::-1], rows[::-1, ::-1], rows[::-1]]
    stored += [columns, columns[::-1], columns[::-1, ::-1], columns[:, ::-1]]
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(Image.fromarray(stored[orientation - 1]), kind, exif=exif)
    assert distance(data) <= (0 if kind in EXACT else 3)
    assert distance(Image.open(io.BytesIO(data)), data) < 1


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_large_turned_photo_is_reduced_and_upright(orientation, tmp_path):
    exif, path = Image.Exif(), tmp_path / "photo.jpg"
    exif[0x0112] = orientation
    picture(1200, 800).save(path, exif=exif, quality=95, subsampling=0)
    with Image.open(path) as opened:
        upright = np.asarray(ImageOps.exif_transpose(opened))
        assert np.array_equal(seen(opened), seen(upright))
        assert opened.size == (1200, 800)
    assert np.abs(seen(path) - seen(upright)).mean() < 1.5
    assert decoding_bytes(path, Views(), 56, training=False) < upright.nbytes / 10


@pytest.mark.parametrize("metadata", [{"exif": b"Exif\0\0junk"}, {"icc_profile": b"RGB " * 40}])
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_damaged_metadata_is_ignored(kind, metadata):
    assert distance(saved(CLEAN, kind, **metadata), saved(CLEAN, kind)) == 0


def swapped_profile():
    """sRGB, with red and blue changing places."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"#XYZ").replace(b"bXYZ", b"rXYZ").replace(b"#XYZ", b"bXYZ")


def profile_of(space, connection, tag, body):
    header = struct.pack(
        ">I4xI4s4s4s12x4s92xII", 144 + len(body), 2 << 24, b"prtr", space, connection, b"acsp", 0, 0
    )
    return header[:128] + struct.pack(">I4sII", 1, tag, 144, len(body)) + body


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "JPEG"])
def test_a_colour_profile_is_applied(kind):
    swapped = Image.fromarray(np.asarray(CLEAN)[..., ::-1])
    assert distance(saved(swapped, kind, icc_profile=swapped_profile())) < 2


def test_a_grey_profile_is_applied_to_grey_alone():
    linear = profile_of(b"GRAY", b"XYZ ", b"kTRC", b"curv" + bytes(8))
    half = saved(Image.new("L", (9, 9), 128), "PNG", icc_profile=linear)
    assert distance(half, Image.new("L", (9, 9), 188)) <= 1
    assert distance(saved(CLEAN, "PNG", icc_profile=linear)) == 0


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_with_and_without_a_profile(kind):
    assert distance(saved(CLEAN.convert("CMYK"), kind)) < 2
    # A press whose cyan ink is black, and whose other inks are water.
    ramp, unit = bytes(range(256)), struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    corners = b"\xff\x80\x80" * 8 + b"\x00\x80\x80" * 8
    table = b"mft1" + bytes([0] * 4 + [4, 3, 2, 0]) + unit + 4 * ramp + corners + 3 * ramp
    press = profile_of(b"CMYK", b"Lab ", b"A2B0", table)
    pixels = seen(saved(CLEAN.convert("CMYK"), kind, icc_profile=press))
    assert np.abs(pixels - seen(CLEAN.getchannel("R"))).mean() < 10


@pytest.mark.parametrize("mode", ["P", "1", "L", "LA", "RGBA"])
def test_other_kinds_of_pixel(mode):
    image = CLEAN.convert(mode)
    assert distance(saved(image, "PNG"), np.asarray(image.convert("RGB"))) == 0


def test_transparency_lies_over_white():
    def corner(mode, colour, other, kind="PNG", **options):
        image = Image.new(mode, (90, 90), colour)
        image.putpixel((89, 89), other)
        return seen(saved(image, kind, **options))[:9, :9]

    assert (corner("RGBA", (9, 9, 9, 0), (9, 9, 9, 255)) == 255).all()
    assert (corner("LA", (9, 0), (9, 255)) == 255).all()
    assert (corner("L", 0, 9, transparency=0) == 255).all()
    assert (corner("P", (0, 0, 0), (9, 9, 9), "GIF", transparency=0) == 255).all()
    assert (corner("RGB", (0, 0, 0), (9, 9, 9), transparency=(0, 0, 0)) == 255).all()
    assert (seen(Image.new("RGBA", (9, 9), (0, 0, 0, 51))) == 204).all()


def test_a_fourth_channel_of_zeros_is_padding():
    frame = np.pad(np.asarray(CLEAN), [(0, 0), (0, 0), (0, 1)])
    assert distance(frame) == distance(saved(Image.fromarray(frame), "PNG")) == 0


@pytest.mark.parametrize("shape", [(1, 1), (1, 5000), (5000, 1), (2, 3)])
@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_tiny_and_thin_images(shape, kind):
    assert (seen(saved(Image.new("L", shape, 77), kind)) == 77).all()


@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 2}, {"progressive": True}, {"restart_marker_blocks": 2}]
)
@pytest.mark.parametrize("image", [CLEAN, GREY, CLEAN.crop((0, 0, 120, 160))])
def test_a_jpeg_that_lacks_only_its_end_marker_is_whole(image, options):
    data = saved(image, "JPEG", **options)
    assert distance(data[:-2], data) == distance(data[:-1], data) == 0
    for end in range(len(data) - 30, 0, -61):
        with pytest.raises(UnreadableImage):
            seen(data[:end])


@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize(("kind", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")])
def test_deep_grey_keeps_its_brightness(kind, dtype, bits):
    levels = np.rint(np.asarray(GREY) / 255 * (2**bits - 1))
    assert distance(saved(Image.fromarray(levels.astype(dtype)), kind), GREY) == 0
    assert distance(levels.astype(np.uint16), GREY) == 0


def test_neither_a_hot_pixel_nor_a_dark_scene_changes_the_depth():
    levels = np.asarray(GREY).astype(np.uint16)
    hot = levels << 4
    hot[0, 0] = 65535
    assert distance(hot, GREY) < 0.1
    for shift in (2, 6):
        assert distance(levels << shift, (levels >> 2).astype(np.uint8)) == 0


def test_grey_of_a_doubtful_range_is_unreadable():
    levels = np.asarray(GREY, np.float32)
    assert distance(saved(Image.fromarray(levels / 255), "TIFF"), GREY) == 0
    for values in (levels, -levels.astype(np.int32), levels * np.nan):
        with pytest.raises(UnreadableImage, match="values run from"):
            seen(saved(Image.fromarray(values), "TIFF"))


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
    dropped, frame = np.zeros_like(GREY_PIXELS, np.uint16), scaled(GREY_PIXELS, low, high)
    frame[0] = 0  # a border
    [view] = views_of(frame)
    assert np.ptp(view[4:]) > 0.75 * np.ptp(GREY_PIXELS)
    assert np.corrcoef(view[4:].ravel(), seen(GREY_PIXELS, test="whole")[4:].ravel())[0, 1] > 0.999
    reader = Reader(Views(), 56, threads=1)
    assert reader.range_of([frame, dropped, COLOUR_PIXELS]) == reader.range_of([frame])


@pytest.mark.parametrize("top", [255, 4095, 65535])
def test_a_full_range_looks_like_its_8_bit_copy(top):
    deep = [
        scaled(GREY_PIXELS, 0, top),
        *(each(scaled(COLOUR_PIXELS, 0, top)) for each in (colour_png, colour_tiff)),
    ]
    for view, clean in zip(
        views_of(*deep), views_of(GREY_PIXELS, COLOUR_PIXELS, COLOUR_PIXELS), strict=True
    ):
        assert np.array_equal(view, clean)


def test_one_value_has_one_brightness_whatever_else_is_in_the_frame():
    frames = np.full((2, 100, 100), 3000, np.uint16)
    frames[:, 0, :20] = [[4000], [4200]]
    first, second = views_of(*frames)
    assert first[28, 28, 0] == second[28, 28, 0]


@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
def test_a_tiff_in_which_0_is_white(dtype):
    Image.fromarray((65535 - scaled(GREY_PIXELS, 0, 65535)).astype(dtype)).save(
        file := io.BytesIO(), "TIFF"
    )
    black, white = (struct.pack(f"{dtype[0]}HHIH", 262, 3, 1, value) for value in (1, 0))
    data = file.getvalue().replace(black, white)
    for source in [data, Image.open(io.BytesIO(data))] if dtype == "<u2" else [data]:
        assert np.array_equal(seen(source), seen(GREY_PIXELS))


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
    frame = scaled(GREY_PIXELS, 29315, 30315)
    spotted = frame.copy()
    spotted[:4, :4] = 57315
    assert np.ptp(views_of(frame, spotted)[0]) > 60


def test_a_task_that_the_models_range_would_flatten_is_refused(backbone):
    learner = Learner(backbone)
    learner.learn(scaled(GREY_PIXELS, 0, 65535), "photo")
    with pytest.raises(EverlearnError, match="lose their contrast"):
        learner.learn(scaled(GREY_PIXELS, 29315, 30315), "thermal")


def test_deep_colour_that_pillow_has_opened_keeps_its_low_bytes():
    data = colour_png(scaled(COLOUR_PIXELS, 0, 4095))
    assert find_images(Image.open(io.BytesIO(data))) == [data]


def test_with_no_range_every_pixel_counts_towards_the_depth():
    frame = np.full((1024, 1280), 2000, np.uint16)
    frame[0] = 65535  # under a thousandth of them, though not of every other row
    assert seen(frame)[28, 28, 0] == 125
