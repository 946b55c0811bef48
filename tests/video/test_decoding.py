"""Decoding recordings of every usual kind, and refusing damaged ones."""

import numpy as np
import pytest
from helpers.clips import error_of, ffmpeg, film, from_still, greys, levels_in, picked
from helpers.pictures import picture, shots

from everlearn import Learner
from everlearn.video.clips import FEWEST_FRAMES
from everlearn.video.decoding import clip_frames


@pytest.mark.parametrize(
    "suffix", ["MOV", "mkv", "avi", "ts", "h264", "mpg", "wmv", "mjpeg", "webm", "flv", "ogv"]
)
def test_the_usual_containers_are_read(suffix, tmp_path):
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=64x48:d=2", clip := tmp_path / f"a: b%d.{suffix}")
    assert len(picked(clip)) >= FEWEST_FRAMES


def test_a_variable_rate_is_sampled_by_time(tmp_path):
    times = [0, 0.01, 0.02, 0.03, 2, 2.01, 5, 9]
    clip = film(tmp_path / "a.mp4", greys(range(0, 240, 30)), times)
    assert levels_in(clip) == pytest.approx([0, 90, 120, 150, 180, 210], abs=2)


def test_joined_recordings_are_both_read(tmp_path):
    parts = [film(tmp_path / f"{at}.ts", greys([at] * 30)).read_bytes() for at in (0, 200)]
    (clip := tmp_path / "joined.ts").write_bytes(b"".join(parts))
    assert max(levels_in(clip)) > 190


def test_a_title_that_is_not_utf_8_does_no_harm(tmp_path):
    clip = from_still(tmp_path / "a.avi", "-metadata", "title=cafe")
    clip.write_bytes(clip.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert len(picked(clip)) == 1


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg2video"])
def test_a_recording_that_starts_before_a_keyframe_gives_what_follows(codec, tmp_path):
    source = film(tmp_path / "a.mp4", [np.asarray(picture(160, 120))] * 80)
    ffmpeg("-i", source, "-c:v", codec, "-pix_fmt", "yuv420p", "-g", 40, clip := tmp_path / "b.ts")
    clip.write_bytes(clip.read_bytes()[188 * 12 + 77 :])
    assert 35 <= len(list(clip_frames(clip))) <= 45
    assert error_of(clip, picture(160, 120)) < 6


@pytest.mark.parametrize("rate", [5, 12.5, 30])
def test_raw_h264_has_its_own_rate(rate, model, tmp_path):
    source = film(tmp_path / "a.mp4", shots("red") * 40 + shots("green") * 20)
    ffmpeg("-i", source, "-vf", f"fps={rate}", clip := tmp_path / "b.h264")
    times = [at.time for at in Learner.load(model).watch(clip)]
    assert times == pytest.approx([0, 4], abs=0.11)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_sound_may_outlast_the_picture(suffix, tmp_path):
    inputs = "-f", "lavfi", "-i", "testsrc2=s=64x48:d=1", "-f", "lavfi", "-i", "sine=d=5"
    ffmpeg(*inputs, clip := tmp_path / f"a.{suffix}")
    assert picked(clip)


def spoil(kind, path):
    whole = film(path.with_name("whole.mp4"), shots("blue", 60))
    if kind == "playlist":
        ffmpeg("-i", whole, "-c", "copy", "-f", "hls", path)
    elif kind == "list of files":
        path.write_text("ffconcat version 1.0\nfile whole.mp4\n")
    elif kind == "sound":
        ffmpeg("-f", "lavfi", "-i", "sine=d=1", path)
    elif kind.startswith("cut"):
        sound = ["-f", "lavfi", "-i", "sine=d=6"] * ("sound" in kind)
        form = ["-f", "matroska"] * ("mkv" in kind) + ["-movflags", "faststart"] * ("index" in kind)
        ffmpeg("-i", whole, *sound, "-c:v", "copy", "-c:a", "aac", *form, path)
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    else:
        path.write_text(kind)
    return path


CUT = ["cut", "cut after its index", "cut mkv", "cut mkv with sound"]


@pytest.mark.parametrize("kind", ["", "no video", "playlist", "list of files", "sound", *CUT])
def test_a_bad_clip_gets_one_line_and_nothing_is_lost(kind, model, run, tmp_path):
    bad, before = spoil(kind, tmp_path / "bad.mp4"), model.read_bytes()
    for words in (["learn", model, bad, "--label", "blue"], ["watch", model, bad]):
        status, _, noted = run(*words)
        assert (status, noted.count("\n"), str(bad) in noted) == (1, 1, True), noted
    assert model.read_bytes() == before
