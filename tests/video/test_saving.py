"""Keeping the frames that a model was unsure of."""

import errno
import io
from pathlib import Path

import numpy as np
import pytest
from helpers.clips import BLUE, RED, film
from PIL import Image

from everlearn import Learner
from everlearn.video import saving


def test_saved_frames_are_bounded_and_other_files_untouched(model, run, tmp_path):
    (folder := tmp_path / "unsure" / "blue").mkdir(parents=True)
    foreign = {folder / "unsure-20200101-000000-000000.jpg", folder.parent / "unsure-mine.jpg"}
    for file in foreign:
        file.write_text("mine")
    frames = [np.full((40, 48, 3), (0, 0, level), np.uint8) for level in range(100, 260, 20)]
    clip = film(tmp_path / "a.mp4", frames, times=range(0, 48, 6))
    assert run("watch", model, clip, "--save-unsure", folder.parent, "--keep", 3)[0] == 0
    saved = sorted(set(folder.parent.rglob("*.jpg")) - foreign)
    blues = [np.asarray(Image.open(file))[..., 2].mean() for file in saved]
    assert blues == pytest.approx([200, 220, 240], abs=3)
    assert {file.read_text() for file in foreign} == {"mine"}


def test_a_jpeg_without_its_end_marker_is_saved(model, tmp_path):
    Image.fromarray(BLUE).save(jpeg := io.BytesIO(), "JPEG")
    [event] = Learner.load(model).watch([jpeg.getvalue()[:-2]], save_unsure=tmp_path / "unsure")
    assert (event.unknown, len(list((tmp_path / "unsure").iterdir()))) == (True, 1)


def test_a_thing_that_comes_to_rest_is_saved_once(model, tmp_path):
    entering = np.hstack([RED[:, :24], BLUE[:, :24]])
    clip = film(tmp_path / "a.mp4", [RED] * 30 + [entering] * 20 + [BLUE] * 70)
    list(Learner.load(model).watch(clip, save_unsure=tmp_path / "unsure"))
    _, resting = sorted((tmp_path / "unsure").iterdir())
    assert abs(np.asarray(Image.open(resting)) - BLUE.astype(int)).mean() < 10


def test_a_full_disk_loses_no_frame_and_a_moved_folder_comes_back(
    model, caplog, monkeypatch, tmp_path
):
    monkeypatch.setattr(saving, "SAVE_INTERVAL", 0)
    folder, held = tmp_path / "unsure", []

    def full(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    def frames():
        yield from (BLUE, BLUE // 2)
        held.append({file: file.read_bytes() for file in folder.iterdir()})
        with monkeypatch.context() as patch:
            patch.setattr(Path, "write_bytes", full)
            yield from (BLUE // 3, BLUE // 4, BLUE)
        held.append({file: file.read_bytes() for file in folder.iterdir()})
        folder.rename(tmp_path / "moved")
        yield BLUE

    list(Learner.load(model).watch(frames(), save_unsure=folder, keep=2))
    assert (len(held[0]), held[1]) == (2, held[0])
    assert [Image.open(file).size for file in folder.iterdir()] == [(48, 40)]
    assert caplog.text.count("No space left") == 1
