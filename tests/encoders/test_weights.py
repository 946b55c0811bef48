"""Checkpoints of every supported kind, against the libraries that wrote them."""

import json
import re
from dataclasses import replace

import pytest

pytest.importorskip("torch")

import timm
import torch
import transformers
from helpers.models import write_backbone
from helpers.pictures import tinted
from safetensors.torch import save_file
from timm.models._hub import save_for_hf
from torch.testing import assert_close

from everlearn import EverlearnError, Learner, SettingError
from everlearn.encoders.config import IMAGENET
from everlearn.encoders.locate import PAPER_BACKBONES
from everlearn.encoders.weights import load_weights
from everlearn.model.card import Pool
from everlearn.train.vit import ViT

SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "image_size": 48,
    "patch_size": 8,
}
SMALL_TIMM = {"embed_dim": 32, "depth": 3, "num_heads": 4, "img_size": 48, "patch_size": 8}
SIZES = [48, 32, 64]


def shaken(model):
    """Fresh models have unit scales and zero biases, which would hide mistakes."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.requires_grad_(False).parameters():
        weight += 0.2 * torch.randn(weight.shape, generator=generator)
    return model.eval()


def images(size):
    return torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(1))


def encode(backbone, size):
    weights = load_weights(str(backbone), size)
    thirds = tuple(Pool(n * weights.shape.depth // 3, "mean", 1) for n in (1, 2))
    vit = ViT.of(replace(weights, shape=replace(weights.shape, pools=thirds)))
    return vit(vit.embed(images(size)))


def assert_matches_transformers(backbone, model, size):
    resize = {} if "dinov2" in model.config.model_type else {"interpolate_pos_encoding": True}
    with torch.no_grad():
        theirs = model.base_model(images(size), output_hidden_states=True, **resize)
    ours = encode(backbone, size)
    thirds = [theirs.hidden_states[n * model.config.num_hidden_layers // 3] for n in (1, 2)]
    patches = torch.stack(thirds, dim=1)[:, :, -((size // model.config.patch_size) ** 2) :]
    assert_close(ours.class_token, theirs.last_hidden_state[:, 0], atol=1e-4, rtol=0)
    assert_close(ours.pooled[:, 1:], patches.mean(2), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "kind",
    [
        "ViTModel",
        "ViTForImageClassification",
        "DeiTModel",
        "DeiTForImageClassificationWithTeacher",
        "Dinov2Model",
        "Dinov2ForImageClassification",
        "Dinov2WithRegistersModel",
        "Dinov2WithRegistersForImageClassification",
    ],
)
def test_features_match_transformers(kind, size, tmp_path):
    kind = getattr(transformers, kind)
    model = shaken(kind(kind.config_class(**SMALL)))
    model.save_pretrained(tmp_path)
    assert_matches_transformers(tmp_path, model, size)


def test_a_backbone_that_trains_takes_the_gradients_of_its_own_library(tmp_path, caplog):
    model = shaken(transformers.Dinov2Model(transformers.Dinov2Config(**SMALL)))
    model.save_pretrained(tmp_path / "vit")
    vit = ViT.of(load_weights(str(tmp_path / "vit"), trains=True)).requires_grad_()
    vit(vit.embed(images(48))).class_token[:, 0].sum().backward()
    model.requires_grad_()(images(48)).last_hidden_state[:, 0, 0].sum().backward()
    theirs = dict(model.named_parameters())
    first = next(name for name in theirs if "layer_scale2" in name).split("layer_scale2")[0]
    for ours, name in [("weight", "mlp.fc2.weight"), ("scale", "layer_scale2.lambda1")]:
        gradient = getattr(vit.blocks[0].contract, ours).grad
        assert_close(gradient, theirs[first + name].grad, atol=1e-5, rtol=1e-3)

    hasty = {"training.rate": 5e-5}
    learner, task = Learner(tmp_path / "vit", method="ft", settings=hasty), tinted([1, 2], 3)
    learner.learn(task, epochs=1)
    assert "training.rate=5e-06" in caplog.text
    learner.rename("1", "one")
    learner.save(tmp_path / "model")
    assert Learner.load(tmp_path / "model").predict(task[0]) == learner.predict(task[0])
    assert learner.undo() == "renaming 1 to one"


@pytest.mark.parametrize("size", [224, 112])
def test_real_dinov2_matches_transformers(size):
    name = "facebook/dinov2-small"
    assert load_weights(name).normalisation == IMAGENET
    assert_matches_transformers(name, transformers.AutoModel.from_pretrained(name), size)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "name",
    [
        "vit_tiny_patch16_224",
        "vit_small_patch16_224.dino",
        "deit_tiny_patch16_224",
        "deit_tiny_distilled_patch16_224",
        "deit3_small_patch16_224",
        "vit_small_patch14_dinov2",
        "vit_small_patch14_reg4_dinov2",
    ],
)
def test_features_match_timm(name, size, tmp_path):
    model = shaken(timm.create_model(name, dynamic_img_size=True, **SMALL_TIMM))
    save_for_hf(model, tmp_path, model_args=SMALL_TIMM, safe_serialization=True)
    theirs = model.forward_features(images(size))[:, 0]
    assert_close(encode(tmp_path, size).class_token, theirs, atol=1e-4, rtol=0)
    assert load_weights(str(tmp_path)).normalisation.mean == model.pretrained_cfg["mean"]


@pytest.mark.parametrize("file", ["weights.safetensors", "weights.pth"])
def test_a_bare_file_of_a_standard_size_loads_with_a_warning(file, tmp_path, caplog):
    model = timm.create_model("vit_tiny_patch16_224", img_size=32).eval().requires_grad_(False)
    (torch.save if file.endswith(".pth") else save_file)(model.state_dict(), tmp_path / file)
    theirs = model.forward_features(images(32))[:, 0]
    assert_close(encode(tmp_path / file, 32).class_token, theirs, atol=1e-4, rtol=0)
    assert "assuming mean (0.5, 0.5, 0.5)" in caplog.text


@pytest.mark.parametrize("paper_name", PAPER_BACKBONES)
def test_the_papers_backbones_are_timms_defaults(paper_name):
    config = timm.get_pretrained_cfg(f"{paper_name.replace('-', '_')}_patch16_224")
    assert PAPER_BACKBONES[paper_name] == config.hf_hub_id


def test_the_hash_follows_the_weights_and_not_the_file(weights, backbone, tmp_path):
    with_head = write_backbone(tmp_path / "a", weights | {"head.bias": torch.ones(3)})
    changed = write_backbone(tmp_path / "b", weights | {"norm.bias": weights["norm.bias"] + 1e-3})
    original = load_weights(str(backbone)).record.sha256
    assert load_weights(str(with_head), 16).record.sha256 == original
    assert load_weights(str(changed)).record.sha256 != original


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        ({"norm_pre.weight": torch.ones(32)}, {}, "norm_pre.weight"),
        ({"blocks.3.attn.q_norm.weight": torch.ones(16)}, {}, "q_norm"),
        ({"blocks.3.ls1.gamma": torch.ones(32)}, {}, "blocks.3.output.scale"),
        ({"blocks.3.mlp.fc2.bias": None}, {}, "blocks.3.contract.bias"),
        ({"blocks.3.mlp.fc2.bias": torch.ones(5)}, {}, "blocks.3.contract.bias"),
        ({"cls_token": None}, {}, "class_token"),
        ({"pos_embed": torch.ones(1, 21, 32)}, {}, "square"),
        ({}, {"architecture": "vit_base_patch16_clip_quickgelu_224"}, "quickgelu"),
        ({}, {"global_pool": "avg"}, "avg"),
        ({}, {"model_args": {"act_layer": "relu"}}, "act_layer"),
        ({}, {"model_args": {"num_heads": 2, "depth": 11}}, "blocks.11"),
        ({}, {"model_args": {"num_heads": 5}}, "5 heads"),
        ({}, {"model_args": {"num_heads": "two"}}, "unreadable"),
        ({}, {"pretrained_cfg": {"mean": [0] * 3, "std": [0] * 3}}, "std"),
    ],
)
def test_an_unsupported_checkpoint_is_refused_by_name(weights, tensors, config, cause, tmp_path):
    tensors = {name: value for name, value in (weights | tensors).items() if value is not None}
    write_backbone(tmp_path, tensors, **config)
    with pytest.raises(EverlearnError, match=f"{re.escape(str(tmp_path))}.*{cause}"):
        load_weights(str(tmp_path))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "resnet"}, "resnet"),
        ({"model_type": "dinov2", "use_swiglu_ffn": True}, "SwiGLU"),
        ({"model_type": "vit", "hidden_act": "quick_gelu"}, "quick_gelu"),
        ({}, "lacks 'model_type'"),
    ],
)
def test_an_unsupported_transformers_model_is_refused(weights, config, cause, tmp_path):
    (write_backbone(tmp_path, weights) / "config.json").write_text(json.dumps(config))
    with pytest.raises(EverlearnError, match=cause):
        load_weights(str(tmp_path))


def test_a_cut_file_and_an_odd_bare_file_are_refused(weights, tmp_path):
    file = write_backbone(tmp_path, weights) / "model.safetensors"
    (tmp_path / "config.json").unlink()
    with pytest.raises(EverlearnError, match=r"needs its config\.json"):
        load_weights(str(file))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(EverlearnError, match="not a whole weights file"):
        load_weights(str(file))


@pytest.mark.parametrize(("size", "advice"), [(30, "Use 24 or 32"), (4, "Use 8"), (0, "from 1")])
def test_a_size_that_the_patch_does_not_divide_is_refused(backbone, size, advice):
    with pytest.raises(SettingError, match=advice):
        load_weights(str(backbone), size)
