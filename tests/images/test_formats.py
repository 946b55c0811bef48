"""Every format is known by its content, and a damaged file is never guessed at."""

import os
import struct
import subprocess
import sys
import zlib
from functools import partial

import pytest
from helpers.image_files import CLEAN, EXACT, HEIC, LOSSY, distance, saved
from helpers.pictures import seen
from PIL import Image, ImageFile

from everlearn.images import formats
from everlearn.images.formats import UnreadableImage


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


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "MPO", "AVIF"])
def test_the_first_of_several_frames(kind):
    later = [Image.new("RGB", CLEAN.size, "red")]
    assert distance(saved(CLEAN, kind, save_all=True, append_images=later)) < 7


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
