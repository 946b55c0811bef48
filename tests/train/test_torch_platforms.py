"""GPUs, allocators and process groups, through stand-ins that behave as torch's source says."""

from types import SimpleNamespace

import onnxruntime
import psutil
import pytest
import torch
from helpers.faults import failing
from helpers.pictures import tinted

from everlearn import EverlearnError, Learner
from everlearn.encoders import checkpoint
from everlearn.methods.backbone import choose_device
from everlearn.runtime import processes
from everlearn.runtime.device import CPU
from everlearn.train import gpu as gpus
from everlearn.train.encoder import TorchEncoder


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


def test_every_allocators_failure_gets_the_usual_message(model, cps_model, backbone, monkeypatch):
    def too_much(*given, **named):
        torch.empty(2**55)

    tegras = RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp"')
    onnx_runtimes = Exception("Failed to allocate memory for requested buffer of size 4096")
    numpys = failing(MemoryError("Unable to allocate 32.0 PiB for an array"))
    for allocate in (too_much, failing(tegras), failing(onnx_runtimes), numpys):
        with monkeypatch.context() as patch:
            patch.setattr(TorchEncoder, "pixels", allocate)
            patch.setattr(onnxruntime.InferenceSession, "run", allocate)
            for path in (model, cps_model):
                with pytest.raises(EverlearnError, match="ran out of memory"):
                    Learner.load(path, device="cpu").predict(tinted([0], 1)[0])
            patch.setattr(checkpoint, "safe_open", allocate)
            with pytest.raises(EverlearnError, match="ran out of memory"):
                Learner(backbone)


@pytest.mark.parametrize("joined", [False, True])
def test_a_process_group_that_times_out_says_what_happened(joined, monkeypatch):
    late = failing(RuntimeError("Timed out waiting 1800000ms for recv operation to complete"))
    monkeypatch.setattr(processes, "world_size", lambda: 2)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: joined)
    for call in ("init_process_group", "all_gather_object"):
        monkeypatch.setattr(torch.distributed, call, late)
    with pytest.raises(EverlearnError, match=r"Timed out.*another writer"):
        processes.ProcessGroup("cpu").all_gather(0)
