"""A frame of video looks as a still of the same scene would."""

import struct

import numpy as np
import pytest
from helpers.cameras import refused
from helpers.clips import STILL, error_of, ffmpeg, film, from_still
from helpers.pictures import seen

from everlearn import Learner
from everlearn.video.decoding import clip_frames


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
