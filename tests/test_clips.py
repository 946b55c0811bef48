"""A clip gives a few varied frames, which look as its stills would."""

import io
import json
import shutil
import struct
import sys

import numpy as np
import pytest
from conftest import picture, seen
from filming import ffmpeg, film, shots
from PIL import Image

from everlearn import EverlearnError, Learner
from everlearn.images.find import find_labelled
from everlearn.images.reader import Reader
from everlearn.images.views import Views
from everlearn.video.clips import FEWEST_FRAMES, MOST_FRAMES, varied_frames
from everlearn.video.frames import clip_frames

STILL = picture(96, 64)


def picked(path, region=None):
    frames = varied_frames(path, Reader(Views(), 56, 1, region=region))
    return [np.asarray(Image.open(io.BytesIO(each))) for each in frames]


def greys(levels):
    return [np.full((32, 32, 3), level, np.uint8) for level in levels]


def levels_in(path):
    return [round(frame.mean()) for frame in picked(path)]


def from_still(path, *options, still=STILL):
    still.save(png := path.with_name("still.png"))
    ffmpeg("-i", png, *options, "-c:v", "libx264", "-qp", 0, path)
    return path


def error_of(path, still=STILL):
    return abs(seen(picked(path)[0]) - seen(still)).mean()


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


def test_a_variable_rate_is_sampled_by_time(tmp_path):
    times = [0, 0.01, 0.02, 0.03, 2, 2.01, 5, 9]
    clip = film(tmp_path / "a.mp4", greys(range(0, 240, 30)), times)
    assert levels_in(clip) == pytest.approx([0, 120, 180, 210], abs=2)


def test_joined_recordings_are_both_read(tmp_path):
    parts = [film(tmp_path / f"{at}.ts", greys([at] * 30)).read_bytes() for at in (0, 200)]
    (clip := tmp_path / "joined.ts").write_bytes(b"".join(parts))
    assert max(levels_in(clip)) > 190


@pytest.mark.parametrize(
    "suffix", ["MOV", "mkv", "avi", "ts", "h264", "mpg", "wmv", "mjpeg", "webm"]
)
def test_the_usual_containers_are_read(suffix, tmp_path):
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=64x48:d=2", clip := tmp_path / f"a: b%d.{suffix}")
    assert len(picked(clip)) >= FEWEST_FRAMES


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_rotated_clip_is_turned_upright(turns, tmp_path):
    stored = np.ascontiguousarray(np.rot90(np.asarray(STILL), turns))
    data = bytearray(film(clip := tmp_path / "a.mp4", [stored]).read_bytes())
    # The track's matrix turns it clockwise, as a phone writes it.
    cos, sin = (round(each(turns * np.pi / 2)) << 16 for each in (np.cos, np.sin))
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, cos, sin, 0, -sin, cos)
    clip.write_bytes(data)
    assert error_of(clip) < 2


@pytest.mark.parametrize("levels", ["tv", "pc"])
@pytest.mark.parametrize("matrix", ["bt709", "smpte170m"])
def test_colours_match_the_still(matrix, levels, tmp_path):
    scale = f"scale=out_color_matrix={matrix}:out_range={levels},format=yuv444p"
    options = "-vf", scale, "-colorspace", matrix, "-color_range", levels
    assert error_of(from_still(tmp_path / "a.mp4", *options)) < 2


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084"])
def test_hdr_matches_the_still(transfer, tmp_path):
    convert = (
        "format=gbrp,zscale=tin=bt709:pin=bt709:min=gbr:rin=pc:npl=203:agamma=0"
        f":t={transfer}:p=bt2020:m=bt2020nc:r=tv,format=yuv444p10le"
    )
    tags = "-color_trc", transfer, "-color_primaries", "bt2020", "-colorspace", "bt2020nc"
    clip = from_still(tmp_path / "a.mp4", "-vf", convert, *tags)
    [(_, frame)] = clip_frames(clip)
    unmapped = abs(seen(frame.to_ndarray(format="rgb24")) - seen(STILL)).mean()
    assert error_of(clip) < 6 < unmapped / 2


@pytest.fixture
def clips(tmp_path):
    for seed, name in enumerate(["red", "green"]):
        film(tmp_path / "clips" / name / "my clip.mp4", shots(name, 30, seed + 5))
    return tmp_path / "clips"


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


def test_a_live_photo_counts_once(tmp_path, backbone):
    clip = film(tmp_path / "red" / "IMG_1.MOV", shots("red", 20))
    STILL.save(photo := clip.with_suffix(".JPG"))
    for data in (clip.parent, [clip, photo]):
        assert Learner(backbone).learn(data, "red").images == 1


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


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_sound_may_outlast_the_picture(suffix, tmp_path):
    inputs = "-f", "lavfi", "-i", "testsrc2=s=64x48:d=1", "-f", "lavfi", "-i", "sine=d=5"
    ffmpeg(*inputs, clip := tmp_path / f"a.{suffix}")
    assert picked(clip)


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
