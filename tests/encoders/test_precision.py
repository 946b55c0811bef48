"""When the precision `auto` means int8."""

import numpy as np
import pytest
from helpers.marks import needs_torch, torch_case
from helpers.models import write_backbone
from helpers.precision import TEST, WIDE, learner_on, least_cosine, precision_of, wide_weights
from numpy.testing import assert_array_equal
from PIL import Image, ImageDraw

from everlearn.encoders import precision
from everlearn.encoders.cache import CACHE_VARIABLE
from everlearn.encoders.encoder import OnnxEncoder
from everlearn.encoders.weights import load_weights
from everlearn.runtime.runtime import Runtime

pytestmark = pytest.mark.usefixtures("two_threads")


@pytest.fixture(scope="module")
def spiky(tmp_path_factory):
    """One channel is so large that all the others round to zero."""
    planted = wide_weights()
    for block in range(WIDE["depth"]):
        planted[f"blocks.{block}.norm2.bias"][0] = 1e4
        planted[f"blocks.{block}.mlp.fc1.weight"][:, 0] = 0
    return write_backbone(tmp_path_factory.mktemp("spiky"), planted, model_args=WIDE)


@pytest.fixture
def checks(monkeypatch, tmp_path):
    """The backbones that were checked, from an empty cache on."""
    checked, check = [], precision.least_cosine
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(precision, "least_cosine", lambda at: checked.append(at) or check(at))
    return checked


@pytest.mark.parametrize("method", ["auto", torch_case("cps")])
def test_a_sound_wide_backbone_runs_in_int8(wide, method, caplog):
    found, asked, exact = (
        learner_on(wide, method, precision=name).embed(TEST[0])
        for name in (None, "int8", "float32")
    )
    assert_array_equal(found, asked)
    assert not np.array_equal(found, exact)
    assert not caplog.text


@pytest.mark.parametrize("asked", [None, "auto"])
@pytest.mark.parametrize(
    ("name", "method"),
    [("spiky", "auto"), torch_case("spiky", "cps"), ("backbone", "auto"), torch_case("wide", "ft")],
)
def test_any_other_runs_in_float32_without_a_word(request, name, method, asked, caplog):
    backbone = request.getfixturevalue(name)
    found, exact = (
        learner_on(backbone, method, precision=at).embed(TEST[0]) for at in (asked, "float32")
    )
    assert_array_equal(found, exact)
    assert not caplog.text


@needs_torch
def test_only_what_could_run_in_int8_by_default_is_checked(backbone, wide, spiky, checks):
    learner_on(backbone)
    learner_on(wide, "ft")
    learner_on(wide, precision="float32")
    assert precision_of(learner_on(spiky, precision="int8")) == "int8"
    assert checks == []


def test_a_verdict_is_kept_for_each_backbone_and_size(wide, spiky, checks):
    for _ in range(2):
        assert [precision_of(learner_on(each)) for each in (wide, spiky)] == ["int8", "float32"]
    assert len(checks) == 2
    learner_on(wide, size=16)
    assert len(checks) == 3


@pytest.mark.parametrize("note", [b"", b"suits", b"\xff\x00"])
def test_a_damaged_verdict_is_reached_again_once(wide, checks, note, tmp_path):
    assert precision.suits_int8(weights := load_weights(str(wide)))
    notes = (tmp_path / "cache" / "backbones").iterdir()
    [file] = (each for each in notes if each.read_bytes() == precision.VERDICTS[True])
    file.write_bytes(note)
    assert [precision.suits_int8(weights) for _ in range(2)] == [True, True]
    assert len(checks) == 2


def test_a_verdict_needs_no_cache(wide, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(wide / "config.json" / "cache"))
    assert precision_of(learner_on(wide)) == "int8"


def test_the_default_backbone_keeps_a_line_drawing():
    pen = ImageDraw.Draw(image := Image.new("RGB", (224, 224), "white"))
    pen.line([(60, 190), (60, 100), (112, 40), (164, 100), (164, 190), (60, 190)], "black", 3)
    weights = load_weights("facebook/dinov2-small")
    narrow, exact = (
        OnnxEncoder.open(weights, Runtime.of(precision=name), 0).attend(np.asarray(image))[0]
        for name in ("int8", "float32")
    )
    assert least_cosine(narrow, exact) > 0.99
    assert precision.suits_int8(weights)
