"""timm's networks as reference and as query."""

import json
import shutil
import sys

import pytest
import timm
import torch
from helpers.models import QUICK, same
from helpers.pictures import tinted
from safetensors.torch import save_file
from torch.testing import assert_close

from everlearn import EverlearnError, Learner
from everlearn.encoders.config import HALVES
from everlearn.recipes.parts import lasting_name
from everlearn.train.timm_network import TimmNetwork

TASK = tinted([1, 2], 4)
SMALL = {
    "swinv2_cr_small_224": {
        "embed_dim": 12,
        "depths": [1, 1],
        "num_heads": [1, 2],
        "img_size": 64,
        "window_size": 4,
    },
    "swinv2_tiny_window8_256": {
        "embed_dim": 8,
        "depths": [1, 1],
        "num_heads": [1, 2],
        "img_size": 64,
    },
    "poolformerv2_s12": {},
    "caformer_s18": {},
    "vit_tiny_patch16_224": {"depth": 1, "embed_dim": 24, "img_size": 64},
}


def write_network(folder, name="vit_tiny_patch16_224", seed=0):
    torch.manual_seed(seed)
    model, config = timm.create_model(name, **SMALL[name]), {"input_size": [3, 64, 64]}
    config = {
        "architecture": name,
        "model_args": SMALL[name],
        "pretrained_cfg": model.pretrained_cfg | config,
    }
    folder.mkdir(exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def other(name, width):
    return TimmNetwork(lasting_name(str(name)), "it", width, HALVES, torch.device("cpu"))


@pytest.mark.parametrize(("name", "width"), list(zip(SMALL, [24, 16, 512, 512, 24], strict=True)))
def test_each_family_is_pooled_and_brought_to_the_backbones_width(name, width, tmp_path, known):
    write_network(tmp_path, name)
    first, again = other(tmp_path, 32), other(tmp_path, 32)
    assert first.projection.shape == (width, 32)
    assert first(known["images"]).shape == (4, 32)
    assert torch.equal(first(known["images"]), again(known["images"]))


def test_real_weights_see_pixels_as_they_were_trained_to():
    pixels = torch.rand(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    mean, std = torch.tensor([model.pretrained_cfg[each] for each in ("mean", "std")])[
        ..., None, None
    ]
    ours = other("resnet18.a1_in1k", 512)(2 * pixels - 1)
    assert_close(ours, model((pixels - mean) / std), atol=1e-4, rtol=1e-4)


def test_a_reference_guides_training_and_is_not_needed_to_predict(
    backbone, tmp_path, tensors_of, monkeypatch
):
    def taught(reference):
        settings = QUICK | {"loss.reference": reference, "loss.weight": 1}
        learner = Learner(backbone, method="os-prompt++", settings=settings)
        learner.learn(TASK, epochs=1)
        return learner

    learner = taught(write_network(tmp_path / "reference"))
    assert not same(tensors_of(learner), tensors_of(taught("backbone")))
    learner.save(tmp_path / "model")
    shutil.rmtree(tmp_path / "reference")
    loaded = Learner.load(tmp_path / "model")
    with pytest.raises(EverlearnError, match=r"loss\.reference"):
        loaded.learn(TASK)
    monkeypatch.setitem(sys.modules, "timm", None)
    assert Learner.load(tmp_path / "model").predict(TASK[0]) == learner.predict(TASK[0])
    with pytest.raises(EverlearnError, match=r"everlearn\[timm\]"):
        loaded.learn(TASK)


@pytest.mark.parametrize("method", ["coda", "l2p", "dual-prompt", "c-prompt"])
def test_another_network_gives_the_query_and_is_held_to_its_weights(
    method, backbone, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_network(tmp_path / "network")
    learner = Learner(backbone, method=method, settings={"prompts.query": "network"})
    learner.learn(TASK, epochs=1)
    learner.save(tmp_path / "model")
    monkeypatch.chdir(backbone)
    assert Learner.load(tmp_path / "model").predict(TASK[0]) == learner.predict(TASK[0])
    write_network(tmp_path / "network", seed=1)
    with pytest.raises(EverlearnError, match="other weights"):
        Learner.load(tmp_path / "model")


def test_a_folder_that_timm_cannot_read_is_refused(tmp_path):
    (write_network(tmp_path) / "config.json").write_text("{}")
    with pytest.raises(EverlearnError, match="Cannot use"):
        other(tmp_path, 32)
