"""The benchmark scripts run, and the speed baseline does the same work as everlearn."""

import re
import subprocess
import sys
from importlib.util import module_from_spec, spec_from_file_location

import pytest

pytest.importorskip("torch")

import torch
from helpers.models import task_of, write_backbone
from helpers.paths import ROOT
from helpers.training import encoder_of
from torch.testing import assert_close

from everlearn.encoders.weights import load_weights
from everlearn.train.vit import ViT

BENCHMARKS = ROOT / "benchmarks"


def test_the_baseline_computes_what_everlearn_does(tmp_path):
    spec = spec_from_file_location("baseline", BENCHMARKS / "textbook.py")
    spec.loader.exec_module(textbook := module_from_spec(spec))
    torch.manual_seed(0)
    theirs, images = textbook.CpsPrompt(textbook.ViT(128, 56), 2), torch.randn(2, 3, 224, 224)
    vit = ViT.of(load_weights(str(write_backbone(tmp_path, theirs.vit.state_dict()))))
    ours = encoder_of("cps", vit)[1].grown(task_of(1))
    ours.network.prompts.current.load_state_dict(dict(theirs.named_parameters(recurse=False)))
    features = ours.tokens(images)[:, 0]
    assert_close(features, theirs.features(images), atol=1e-4, rtol=0)
    assert_close(vit(vit.embed(images)).patch_scores, theirs.vit(images)[1], atol=1e-4, rtol=0)


def test_the_benchmark_prints_every_contender():
    words = ["--images", "4", "--epochs", "1", "--rounds", "1", "--ours", "float32"]
    words.append("--random-weights")
    printed = subprocess.check_output([sys.executable, BENCHMARKS / "speed.py", *words], text=True)
    names = [line.split()[0] for line in printed.splitlines() if line.startswith(" ")]
    assert names == ["textbook", "float32", "floor", "textbook", "float32"]


def test_the_readmes_plot_shows_the_results_table(tmp_path):
    def texts(file):
        return re.findall(r">([^<]+)</text>", file.read_text("utf-8"))

    subprocess.check_call([sys.executable, BENCHMARKS / "headline.py", tmp_path / "plot.svg"])
    drawn = texts(tmp_path / "plot.svg")
    assert "auto" in drawn
    assert drawn == texts(BENCHMARKS.parent / "docs" / "methods.svg")
