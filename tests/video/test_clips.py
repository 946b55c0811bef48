"""Teaching with clips, each of which gives a few varied frames."""

import json
import shutil
import sys

import numpy as np
import pytest
from helpers.clips import STILL, ffmpeg, film, greys, levels_in, picked
from helpers.paths import DATA
from helpers.pictures import shots
from PIL import Image

from everlearn import EverlearnError, Learner
from everlearn.images.find import find_labelled
from everlearn.runtime.device import Device
from everlearn.video.clips import FEWEST_FRAMES, MOST_FRAMES


def test_frames_are_bounded_varied_and_in_the_order_of_time(tmp_path):
    levels = levels_in(film(tmp_path / "a.mp4", greys(range(250))))
    assert len(levels) == MOST_FRAMES
    assert levels == sorted(set(levels))
    assert max(np.diff([0, *levels, 250])) < 20


def test_a_long_still_scene_counts_as_little(tmp_path):
    assert len(picked(film(tmp_path / "still.mp4", shots("red", 1) * 200))) == FEWEST_FRAMES
    levels = levels_in(film(tmp_path / "a.mp4", greys([0] * 200 + [*range(20, 220, 10)])))
    assert levels == pytest.approx([0, *range(20, 220, 10)], abs=2)


def test_only_change_within_the_region_counts(tmp_path):
    clip = film(tmp_path / "a.mp4", [np.hstack([at, 0 * at]) for at in greys(range(0, 200, 10))])
    assert (len(picked(clip)), len(picked(clip, (0.6, 0, 1, 1)))) == (20, FEWEST_FRAMES)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("cam.mjpg", "mjpeg"),
        ("cam.mjpeg", "mjpeg"),
        ("cam", "mjpeg"),
        ("parts.mjpg", "mpjpeg"),
        ("cam.264", "h264"),
        ("cam.hevc", "hevc"),
        ("cam.media", "mp4"),
        ("7", "mpegts"),
    ],
)
def test_the_decoder_says_what_is_a_clip(name, form, backbone, model, tmp_path):
    (clip := tmp_path / "data" / "test" / name).parent.mkdir(parents=True)
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=640x360:d=2", "-preset", "ultrafast", "-f", form, clip)
    for data in (clip, clip.parent):
        assert Learner(backbone).learn(data, "test", strict=True).images >= FEWEST_FRAMES
    assert next(Learner.load(model).watch(clip)).label


def test_motion_jpeg_with_large_frames_is_a_clip(backbone, tmp_path):
    with (clip := tmp_path / "cam.mjpg").open("wb") as file:
        for seed in range(6):
            noise = np.random.default_rng(seed).integers(256, size=(900, 1200, 3), dtype=np.uint8)
            Image.fromarray(noise).save(file, "JPEG", quality=100, subsampling=0)
    assert Learner(backbone).learn(clip, "a").images == 2


def test_a_clip_that_would_break_the_cap_is_refused_before_it_is_decoded(
    model, monkeypatch, tmp_path
):
    ffmpeg("-f", "lavfi", "-i", "color=s=3840x2160:d=0.2", clip := tmp_path / "large.mp4")
    small = film(tmp_path / "small.mp4", shots("blue", 5))
    monkeypatch.setattr(Device, "used_bytes", lambda _: 200 * 2**20)
    monkeypatch.setattr(Device, "peak_bytes", lambda _: 200 * 2**20)
    learner = Learner.load(model, memory="320MiB", device="cpu")
    with pytest.raises(EverlearnError, match="cap cannot be met"):
        learner.learn(clip, "blue")
    assert learner.learn(small, "blue").images == 5


def test_a_photo_is_no_clip_whatever_its_name(backbone, tmp_path):
    STILL.save(tmp_path / "1", "JPEG")
    STILL.rotate(90).save(tmp_path / "2.mp4", "PNG")
    STILL.rotate(180).save(tmp_path / "3", "MPO", save_all=True, append_images=[STILL])
    (tmp_path / "4").write_text("neither")
    report = Learner(backbone).learn(tmp_path, "a")
    assert (report.images, [at.reason for at in report.skipped]) == (
        3,
        ["not an image in a known format"],
    )


def test_a_heic_photo_with_no_name_is_not_left_to_ffmpeg(backbone, monkeypatch, tmp_path):
    """Which would give one of its tiles."""
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    shutil.copy(DATA / "turned.heic", tmp_path / "0")
    with pytest.raises(EverlearnError, match="heic extra"):
        Learner(backbone).learn(tmp_path, "a")


def test_clips_in_class_folders_teach_what_photos_show(clips, backbone, photos):
    shutil.copy(photos / "first" / "red" / "0.png", clips / "red")
    report = (learner := Learner(backbone)).learn(clips)
    assert (report.images + report.repeats, report.skipped) == (61, [])
    assert learner.evaluate(photos / "first").accuracy == 1


def test_clips_are_evaluated_and_calibrated_on(clips, model, run):
    film(clips / "blue" / "a.mp4", shots("blue", 10))
    status, said, _ = run("eval", model, clips, "--json")
    result = json.loads(said)
    assert (status, result["images"], result["accuracy"], result["untaught"]) == (
        0,
        60,
        1,
        ["blue"],
    )
    status, said, noted = run("calibrate", model, clips, "--json")
    assert status == 0, noted
    assert json.loads(said)["images"] >= 60


@pytest.mark.parametrize("line", ["{0}/my clip.mp4,{0} one", "{0}/my clip.mp4 {0} one"])
def test_a_list_may_name_clips(line, clips, backbone):
    names = ["gone", "red", "green", "red"]
    (listed := clips / "list.txt").write_text("\n".join(map(line.format, names[:3])))
    assert find_labelled(listed).labels == ["gone one", "red one", "green one"]
    listed.write_text("\n".join(map(line.format, names[1:3])))
    assert Learner(backbone).learn(listed).new_classes == ["red one", "green one"]


def test_a_clip_outside_the_class_folders_or_hidden_is_reported(clips):
    strays = [film(clips / name, greys([0])) for name in ("loose.mp4", "red/.hidden/a.mp4")]
    assert [each.path for each in find_labelled(clips).skipped] == list(map(str, strays))


def test_class_folders_of_clips_do_not_become_one_class(clips):
    with pytest.raises(EverlearnError, match="would all become 'thing'"):
        find_labelled(clips, "thing")


@pytest.mark.parametrize("name", ["IMG_1.JPG", "img_1.jpg"])
def test_a_live_photo_counts_once(name, tmp_path, backbone):
    clip = film(tmp_path / "red" / "IMG_1.MOV", shots("red", 20))
    STILL.save(photo := clip.with_name(name))
    for data in (clip.parent, [clip, photo]):
        assert Learner(backbone).learn(data, "red").images == 1


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv", "264", "in fragments.mp4"])
def test_a_recorders_clip_is_learned_beside_its_snapshot(suffix, tmp_path, backbone):
    made = film(tmp_path / "a.mp4", shots("red", 150))
    (clip := tmp_path / "red" / f"event1.{suffix}").parent.mkdir()
    ffmpeg("-i", made, *["-g", 10, "-movflags", "frag_keyframe"] * ("fragments" in suffix), clip)
    STILL.save(photo := clip.with_suffix(".jpg"))
    for data in (clip.parent, [clip, photo]):
        assert Learner(backbone).learn(data, "red", strict=True).images > FEWEST_FRAMES
    clip.write_bytes(clip.read_bytes()[:30])
    assert [at.path for at in Learner(backbone).learn(clip.parent, "red").skipped] == [str(clip)]


def test_a_live_photo_is_known_without_the_video_extra(tmp_path, backbone, monkeypatch):
    STILL.save(film(tmp_path / "IMG_1.MOV", shots("red", 30)).with_suffix(".JPG"))
    monkeypatch.setitem(sys.modules, "av", None)
    assert Learner(backbone).learn(tmp_path, "red", strict=True).images == 1


def test_a_bad_clip_among_good_ones_is_skipped(clips, backbone):
    (bad := clips / "red" / "bad.mp4").write_text("no video")
    assert [each.path for each in Learner(backbone).learn(clips).skipped] == [str(bad)]
    with pytest.raises(EverlearnError, match=r"bad\.mp4"):
        Learner(backbone).learn(clips, strict=True)


def test_without_pyav_the_error_gives_the_command(clips, model, photos, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    for words in (["learn", model, clips], ["watch", model, clips / "red" / "my clip.mp4"]):
        status, _, noted = run(*words)
        assert (status, 'pip install "everlearn[video]"' in noted) == (1, True)
    assert run("eval", model, photos / "first")[0] == 0


def test_predict_points_a_clip_to_watch(clips, model):
    [found] = Learner.load(model).predict(clips / "red" / "my clip.mp4")
    assert "`watch`" in found.error


def test_an_address_given_to_learn_must_be_recorded_first(model, run):
    for address in ("rtsp://camera.invalid/live", "udp://127.0.0.1:1"):
        assert "record a stream" in run("learn", model, address, "--label", "car")[2]
