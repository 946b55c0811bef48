"""What a GPU needs that a CPU can check, through stand-ins that behave as torch's source says."""

from functools import cached_property
from types import SimpleNamespace

import psutil
import pytest
import torch
from helpers.faults import failing
from helpers.models import QUICK, task_of
from helpers.pictures import tinted
from helpers.training import encoder_of, normal
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from everlearn import EverlearnError, Learner
from everlearn.bench.profile import profile_model
from everlearn.core.loaded_model import LoadedModel
from everlearn.methods.backbone import choose_device
from everlearn.recipes.catalogue import METHODS
from everlearn.runtime.device import CPU
from everlearn.runtime.runtime import Plan, Runtime
from everlearn.stats.head import HeadDesign
from everlearn.train import gpu as gpus
from everlearn.train.encoder import TorchEncoder
from everlearn.train.heads import FixedHead
from everlearn.train.loop import Batch, Trainer


@pytest.fixture
def gpu(monkeypatch):
    """One GPU, as the torch of JetPack 6 shows it. Its tensors are really on the CPU."""
    properties, eye = SimpleNamespace(is_integrated=False, name="Orin", uuid="0"), torch.eye

    def mem_get_info(device):
        if device.index is None:
            raise ValueError("Expected a torch.device with a specified index or an integer")
        return 1000, 8000

    answers = {"is_available": True, "device_count": 1, "current_device": 0}
    answers |= {"get_device_properties": properties, "max_memory_allocated": 0}
    for name, answer in (answers | {"memory_reserved": 30, "memory_allocated": 10}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "mem_get_info", mem_get_info)
    monkeypatch.setattr(torch, "eye", lambda side, **_: eye(side))
    gpus._failure.cache_clear()
    yield properties
    gpus._failure.cache_clear()


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_a_gpu_is_asked_what_is_free_by_its_index(name, gpu):
    assert choose_device(name).free_bytes() == 1020


def test_a_gpu_that_shares_the_hosts_memory_has_what_the_host_has(gpu, monkeypatch):
    gpu.is_integrated = True
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    assert choose_device("cuda:0").free_bytes() == 5020


@pytest.mark.parametrize(
    "cause",
    [
        "CUDA error: no kernel image is available for execution on the device",
        "Error in dlopen: libtorch_cuda_linalg.so: undefined symbol: cusolverDnXsyevBatched",
    ],
)
def test_a_gpu_that_this_torch_cannot_use_is_passed_over_or_named(cause, gpu, monkeypatch):
    monkeypatch.setattr(torch.linalg, "cholesky", failing(RuntimeError(cause)))
    assert choose_device("auto") is CPU
    with pytest.raises(EverlearnError, match=f"{cause}.*--device cpu"):
        choose_device("cuda")


class NoWaiting(TorchDispatchMode):
    """Fails on the operations whose result a host must wait for on a GPU."""

    operations = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.operations += 1
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if operation is torch.ops.aten.index.Tensor:
            assert all(each is None or each.dtype != torch.bool for each in arguments[1])
        else:
            assert waits.isdisjoint(operation.tags), operation
        return operation(*arguments, **keywords or {})


def trainer_of(vit, method, settings):
    """For a second task or, where only the first trains prompts, for that."""
    recipe, encoder = encoder_of(method, vit, settings)
    first = "prompts" in settings
    task = task_of(1) if first else task_of(2, [2, 3], known=2)
    grown = (encoder if first else encoder.grown(task_of(1))).grown(task)
    if isinstance(grown.network.head, FixedHead):
        head = HeadDesign(recipe.head, vit.shape.pools, vit.shape.width).blank(4)
        grown.network.head.fix_on(head, grown.engine.upload)
    return Trainer(recipe, grown, task)


@pytest.mark.parametrize(
    ("method", "settings"),
    [(name, {}) for name in METHODS if name not in ("joint", "ranpac")]
    + [("ranpac", {"head.width": 8}), ("auto", {"prompts": "shared"})],
    ids=str,
)
def test_no_step_waits_for_the_device(vit, method, settings):
    trainer = trainer_of(vit, method, settings)
    encoder, views = trainer.encoder, [trainer.encoder.blank_view()] * 2
    with NoWaiting() as mode:
        for stage in trainer.stages:
            trainer.step(stage, Plan(2), Batch(0, [0, 1]), iter(views))
        with torch.no_grad():
            encoder.tokens(encoder.pixels(views))
    assert mode.operations > 100


def broken(function, slot):
    raise RuntimeError("no capture")


@pytest.mark.parametrize(
    ("record", "notice"),
    [
        (lambda function, slot: function, ""),
        (lambda function, slot: lambda given: function(slot), "its results differ"),
        (broken, "no capture"),
    ],
)
def test_a_graph_is_recorded_once_and_only_trusted_if_right(monkeypatch, caplog, record, notice):
    sizes = []

    def recording(function, slot):
        sizes.append(len(slot))
        return record(function, slot)

    monkeypatch.setattr(gpus, "record", recording)
    graphed = gpus.GraphedFunction(torch.exp)
    for seed, size in enumerate([1, 2, 1, 2, 1, 1, 9, 9, 9]):
        assert_close(graphed(normal(size, 3, seed=seed)), normal(size, 3, seed=seed).exp())
    assert sizes == [1]
    assert notice in caplog.text
    assert bool(notice) == bool(caplog.text)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_a_gpu_replays_single_images(backbone, name, caplog):
    learner = Learner(backbone, method="cps", settings=QUICK, device="cuda", precision=name)
    images, labels = tinted([0, 1], 8)
    learner.learn(images, labels)
    assert [learner.predict(image)[0].label for image in images] == labels
    assert "CUDA graph" not in caplog.text


@pytest.fixture
def graphed(monkeypatch):
    """Encoders take the path of a GPU, and this lists the functions that they record."""
    recorded = []

    def record(function, slot):
        recorded.append(function)
        return function

    monkeypatch.setattr(gpus, "record", record)
    monkeypatch.setattr(TorchEncoder, "_settled_tokens", property(lambda self: self._graphed))
    return recorded


@pytest.mark.parametrize("prefixes", [normal(5, 32, 32).numpy(), None], ids=["prompted", "plain"])
def test_what_a_graph_records_never_waits_for_the_device(prefixes, vit, graphed):
    encoder = encoder_of("auto", vit, {"prompts": "shared"})[1].with_prefixes(prefixes)
    *_, expected = encoder.encode(Plan(1), [encoder.blank_view()] * 3)
    [recorded], pixels = graphed, encoder.pixels([encoder.blank_view()])
    assert recorded.__func__ is TorchEncoder.tokens
    with NoWaiting(), torch.no_grad():
        found = recorded(pixels)
    assert_close(found.numpy(), expected)


def test_a_profile_counts_passes_that_a_graph_would_replay(backbone, monkeypatch):
    def replayed(encoder):
        tokens = encoder.tokens(encoder.pixels([encoder.blank_view()])).detach()
        return lambda given: tokens.expand(len(given), -1, -1)

    def count():
        settings = {"training.batch": 2}
        loaded = LoadedModel.new(
            Runtime.of(), backbone=str(backbone), method="coda", settings=settings
        )
        return profile_model(loaded, 1).dense_multiply_adds

    plain, settled = count(), cached_property(replayed)
    settled.__set_name__(TorchEncoder, "_settled_tokens")
    monkeypatch.setattr(TorchEncoder, "_settled_tokens", settled)
    assert count() == plain > 0
