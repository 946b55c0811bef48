import json

import pytest
import timm
import torch
from conftest import task_of
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from everlearn.backbone.vit import Architecture, ViT
from everlearn.bench.counting import dense_multiply_adds
from everlearn.engine.recompute import recomputing
from everlearn.methods.catalogue import recipe_of
from everlearn.network.network import Network


def counted(method):
    with torch.device("meta"):
        vit = ViT.unfilled(Architecture(224, 16, 768, 12, 12, 3072))
        pixels = torch.empty(1, 3, 224, 224)
    network = Network(recipe_of(method), vit)
    network.prompts.begin_task(task_of(1))
    return dense_multiply_adds(vit, lambda: network.to("meta").features(vit, pixels))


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


@pytest.mark.parametrize("method", ["ncm", "ranpac", "auto", "ft"])
def test_profile_runs_with_and_without_training_steps(run, backbone, method):
    narrow = ("--set", "head.width=8") * (method == "ranpac")
    words = ("--backbone", backbone, "--method", method, "--repeats", 1, *narrow)
    steps = json.loads(run("profile", *words, "--json")[1])["steps"]
    assert len(steps) == (2 if method in ("ncm", "ranpac") else 3)


def test_recomputing_changes_no_count(vit):
    def count(through):
        tokens = torch.ones(1, vit.shape.tokens, vit.shape.width, requires_grad=True)
        return dense_multiply_adds(vit, lambda: through(tokens).class_token.sum().backward())

    assert count(recomputing(vit)) == count(vit) > 0
