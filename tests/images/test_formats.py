"""Every form of an image looks like its clean copy, and a damaged one is never guessed at."""

import io
import os
import struct
import subprocess
import sys
import zlib
from functools import partial

import numpy as np
import pytest
from helpers.paths import DATA
from helpers.pictures import picture, seen
from PIL import Image, ImageCms, ImageFile

from everlearn import SettingError
from everlearn.images import formats
from everlearn.images.find import find_images
from everlearn.images.formats import UnreadableImage

CLEAN = picture(120, 80)
GREY = CLEAN.convert("L")
HEIC = DATA / "turned.heic"
"""`CLEAN` as a phone stores it: on its side, with a note to turn it."""
EXACT = {"PNG": {}, "BMP": {}, "TIFF": {}, "PPM": {}, "WEBP": {"lossless": True}}
LOSSY = {"JPEG": {"quality": 98, "subsampling": 0}, "AVIF": {"quality": 98}, "GIF": {}}


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **(EXACT | LOSSY).get(kind, {}) | options)
    return file.getvalue()


def distance(image, clean=CLEAN):
    return np.abs(seen(image) - seen(clean)).mean()


@pytest.mark.parametrize("kind", EXACT | LOSSY)
def test_a_format_is_known_by_its_content_and_not_its_name(kind, tmp_path):
    (path := tmp_path / "photo.JpG").write_bytes(saved(CLEAN, kind))
    assert distance(path) <= (0 if kind in EXACT else 7)


def test_heic_is_read_upright_or_names_the_fix(monkeypatch):
    assert distance(HEIC) < 3
    monkeypatch.setitem(sys.modules, "pi_heif", sys.modules["pillow_heif"])
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert distance(HEIC) < 3
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(UnreadableImage, match=r"turned\.heic.*everlearn\[heic\]"):
        seen(HEIC)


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


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "MPO", "AVIF"])
def test_the_first_of_several_frames(kind):
    later = [Image.new("RGB", CLEAN.size, "red")]
    assert distance(saved(CLEAN, kind, save_all=True, append_images=later)) < 7


@pytest.mark.parametrize("shape", [(1, 1), (1, 5000), (5000, 1), (2, 3)])
@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_tiny_and_thin_images(shape, kind):
    assert (seen(saved(Image.new("L", shape, 77), kind)) == 77).all()


def test_all_forms_in_python_agree(tmp_path):
    CLEAN.save(path := tmp_path / "photo.png")
    array, data = np.array(CLEAN), path.read_bytes()
    forms = [
        path,
        str(path),
        data,
        bytearray(data),
        array,
        array / 255,
        np.array(CLEAN.convert("RGBA")),
    ]
    for form in forms:
        [source] = find_images(form)
        assert distance(source) == 0
    assert distance(np.array(GREY), GREY) == distance(np.array(GREY)[..., None], GREY) == 0


def test_tensors_agree_with_arrays_and_doubtful_ones_are_refused():
    torch = pytest.importorskip("torch")
    last = torch.from_numpy(np.array(CLEAN))
    first = last.permute(2, 0, 1)
    for form in (first, last, (first / 255).requires_grad_(), first.half() / 255):
        [source] = find_images(form)
        assert distance(source) == 0
    assert len(find_images(torch.stack([first] * 5))) == 5
    for shape in ((3, 9, 3), (9, 9, 9)):
        with pytest.raises(SettingError, match="RGB"):
            find_images([torch.zeros(shape)])


@pytest.mark.parametrize(
    "image",
    [
        np.full((9, 9, 3), 200.0),
        np.full((9, 9, 3), -0.5),
        np.full((9, 9, 3), np.nan),
        np.zeros((9, 9, 3), int),
        np.zeros((9, 9, 3), np.uint16),
        np.zeros((3, 9, 9), np.uint8),
        None,
        5,
    ],
)
def test_doubtful_images_are_refused_with_the_form_expected(image):
    with pytest.raises(SettingError, match="RGB"):
        find_images([image])


@pytest.mark.parametrize("kind", [*EXACT, *LOSSY, "HEIC"])
@pytest.mark.parametrize("padding", [False, True])
def test_a_cut_file_is_never_padded(kind, padding, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", padding)
    data = HEIC.read_bytes() if kind == "HEIC" else saved(CLEAN, kind)
    for share in (0, 0.01, 0.3, 0.6, 0.95):
        with pytest.raises(UnreadableImage):
            seen(data[: int(share * len(data))])
    assert ImageFile.LOAD_TRUNCATED_IMAGES is padding


@pytest.mark.parametrize("side", [16_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = bytearray(saved(CLEAN, "PNG"))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(UnreadableImage, match="250 megapixels"):
        seen(data)


@pytest.mark.skipif(os.name != "posix", reason="needs pipes and sparse files")
def test_a_pipe_and_a_huge_file_are_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(formats.MOST_BYTES + 1)
    for name, reason in [("pipe", "not a plain file"), ("huge", "larger than 1 GB")]:
        with pytest.raises(UnreadableImage, match=reason):
            seen(tmp_path / name)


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


def test_a_cameras_raw_file_is_not_taken_for_its_thumbnail(tmp_path):
    (path := tmp_path / "photo.NEF").write_bytes(saved(CLEAN, "TIFF"))
    tagged = [saved(CLEAN, "TIFF", tiffinfo=tags) for tags in ({254: 1}, {50706: b"\1\4\0\0"})]
    for source in (path, *tagged):
        with pytest.raises(UnreadableImage, match="camera's raw file"):
            seen(source)


@pytest.mark.parametrize("bits", [10, 14])
def test_a_tiff_of_an_odd_depth_names_it(bits):
    tag = partial(struct.pack, "<HHIH", 258, 3, 1)
    data = saved(Image.new("I;16", (9, 9)), "TIFF").replace(tag(16), tag(bits))
    with pytest.raises(UnreadableImage, match=f"TIFF.* {bits} bits"):
        seen(data)


def test_a_phones_largest_photo_is_read_and_pillows_settings_are_left_alone(tmp_path):
    Image.new("L", (16320, 12240), 77).save(tmp_path / "huge.jpg")
    program = """
import sys
from pathlib import Path
from PIL import Image
Image.init()
before = Image.MAX_IMAGE_PIXELS, set(Image.OPEN)
from everlearn import Predictor
from everlearn.images.reader import Reader, Views
huge, _ = Reader(Views(), 8, 1).plain_views(map(Path, sys.argv[1:]))
assert (huge == 77).all() and before == (Image.MAX_IMAGE_PIXELS, set(Image.OPEN))
"""
    command = [sys.executable, "-W", "error", "-c", program, tmp_path / "huge.jpg", HEIC]
    assert subprocess.run(command).returncode == 0
