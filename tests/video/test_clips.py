"""A clip gives a few varied frames, which look as its stills would."""

import io
import json
import shutil
import struct
import sys

import numpy as np
import pytest
from helpers.cameras import refused
from helpers.clips import ffmpeg, film
from helpers.paths import DATA
from helpers.pictures import picture, seen, shots
from PIL import Image

from everlearn import EverlearnError, Learner
from everlearn.images.find import find_labelled
from everlearn.images.reader import Reader
from everlearn.images.views import Views
from everlearn.runtime.device import Device
from everlearn.video.clips import FEWEST_FRAMES, MOST_FRAMES, varied_frames
from everlearn.video.decoding import clip_frames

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
    assert levels_in(clip) == pytest.approx([0, 90, 120, 150, 180, 210], abs=2)


def test_joined_recordings_are_both_read(tmp_path):
    parts = [film(tmp_path / f"{at}.ts", greys([at] * 30)).read_bytes() for at in (0, 200)]
    (clip := tmp_path / "joined.ts").write_bytes(b"".join(parts))
    assert max(levels_in(clip)) > 190


@pytest.mark.parametrize(
    "suffix", ["MOV", "mkv", "avi", "ts", "h264", "mpg", "wmv", "mjpeg", "webm", "flv", "ogv"]
)
def test_the_usual_containers_are_read(suffix, tmp_path):
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=64x48:d=2", clip := tmp_path / f"a: b%d.{suffix}")
    assert len(picked(clip)) >= FEWEST_FRAMES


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


def test_colours_that_cannot_be_converted_are_skipped_with_the_reason(clips, model, run):
    bad = from_still(clips / "red" / "bad.mp4", "-pix_fmt", "yuv420p", "-colorspace", "ycgco")
    [skipped] = Learner.load(model).learn(clips).skipped
    assert (skipped.path, "colours" in skipped.reason) == (str(bad), True)
    assert "colours" in refused(run, model, bad)


@pytest.mark.parametrize("mirror", [1, -1])
@pytest.mark.parametrize("turns", range(4))
def test_a_turned_or_mirrored_clip_is_as_ffmpeg_shows_it(turns, mirror, tmp_path):
    data = bytearray(film(clip := tmp_path / "a.mp4", [np.asarray(STILL)]).read_bytes())
    cos, sin = (round(each(turns * np.pi / 2)) << 16 for each in (np.cos, np.sin))
    matrix = mirror * cos, sin, 0, -mirror * sin, cos
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, *matrix)
    clip.write_bytes(data)
    ffmpeg("-i", clip, shown := tmp_path / "shown.png")
    assert error_of(clip, shown) < 2


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_an_anamorphic_clip_is_not_squeezed(suffix, tmp_path):
    assert error_of(from_still(tmp_path / f"a.{suffix}", "-vf", "scale=48:64,setsar=2")) < 4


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
    [frame] = clip_frames(clip)
    unmapped = abs(seen(frame.av_frame.to_ndarray(format="rgb24")) - seen(STILL)).mean()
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
