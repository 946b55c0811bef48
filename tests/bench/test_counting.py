import json

import numpy as np
import pytest
import timm
import torch
from helpers.models import task_of
from helpers.training import encoder_of
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from everlearn.bench.probes import dense_multiply_adds
from everlearn.encoders.architecture import Architecture
from everlearn.encoders.encoder import OnnxEncoder
from everlearn.encoders.weights import load_weights
from everlearn.recipes.catalogue import recipe_of
from everlearn.runtime.runtime import Runtime
from everlearn.train.blocks import recomputing
from everlearn.train.network import Network
from everlearn.train.vit import ViT, counting_multiply_adds


def count_of(vit, work):
    with counting_multiply_adds(vit) as total:
        work()
        return total()


def counted(method):
    with torch.device("meta"):
        vit = ViT.unfilled(Architecture(224, 16, 768, 12, 12, 3072))
        pixels = torch.empty(1, 3, 224, 224)
    network = Network(recipe_of(method), vit)
    network.prompts.begin_task(task_of(1))
    return count_of(vit, lambda: network.to("meta").encode(vit, pixels))


def test_a_plain_pass_counts_as_torch_counts_timms():
    with (
        torch.device("meta"),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        timm.create_model("vit_base_patch16_224", num_classes=0)(torch.empty(1, 3, 224, 224))
    assert counted("ncm") == counter.get_total_flops() / 2


@pytest.mark.parametrize(
    ("method", "published"),
    [
        ("l2p", 35.1),
        ("dual-prompt", 35.1),
        ("coda", 35.1),
        ("os-prompt", 17.6),
        ("os-prompt++", 17.6),
    ],
)
def test_inference_costs_agree_with_the_os_prompt_papers_table_3(method, published):
    assert counted(method) / 1e9 == pytest.approx(published, abs=0.07)


@pytest.mark.parametrize("length", [0, 4])
def test_both_runtimes_count_alike(backbone, vit, length):
    settings = {"prompts": "shared", "prompts.blocks": 1, "prompts.length": 4}
    _, on_torch = encoder_of("auto", vit, settings)
    on_onnx = OnnxEncoder.open(load_weights(str(backbone)), Runtime.of(), prompted_blocks=1)
    prefixes = np.zeros((1, length, vit.shape.width), np.float32) if length else None
    first, second = (
        dense_multiply_adds(each.with_prefixes(prefixes), on_torch.blank_view())
        for each in (on_torch, on_onnx)
    )
    assert first == second > 0


@pytest.mark.parametrize(
    ("method", "settings", "count"),
    [
        ("ncm", [], 2),
        ("ranpac", ["--set", "head.width=8"], 2),
        ("auto", [], 2),
        ("auto", ["--set", "prompts=shared"], 3),
        ("ft", [], 3),
    ],
)
def test_profile_runs_with_and_without_training_steps(run, backbone, method, settings, count):
    words = ("--backbone", backbone, "--method", method, "--repeats", 1, *settings)
    assert len(json.loads(run("profile", *words, "--json")[1])["steps"]) == count


def test_recomputing_changes_no_count(vit):
    def count(through):
        tokens = torch.ones(1, vit.shape.tokens, vit.shape.width, requires_grad=True)
        return count_of(vit, lambda: through(tokens).class_token.sum().backward())

    assert count(recomputing(vit)) == count(vit) > 0
