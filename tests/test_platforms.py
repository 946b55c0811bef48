"""Platforms that the tests do not run on, through stand-ins that behave as their sources say."""

import errno
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import psutil
import pytest
import torch
from conftest import tinted

from everlearn import EverlearnError, Learner, Predictor
from everlearn.encoders import checkpoint
from everlearn.methods.backbone import choose_device
from everlearn.nn import gpu as gpus
from everlearn.nn.encoder import TorchEncoder
from everlearn.runtime import limits, processes
from everlearn.runtime.device import CPU
from everlearn.runtime.energy import tegrastats_watts
from everlearn.store import atomic


def failing(error):
    def fail(*given, **named):
        raise error

    return fail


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


def test_a_solver_that_fails_does_not_make_a_sound_model_damaged(backbone, tmp_path, monkeypatch):
    Learner(backbone, method="slda", device="cpu").save(tmp_path / "model")
    monkeypatch.setattr(np.linalg, "cholesky", failing(RuntimeError("Error in dlopen")))
    with pytest.raises(RuntimeError, match="dlopen"):
        Learner.load(tmp_path / "model", device="cpu")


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


def test_the_rails_of_a_jetson_thor():
    line = "VDD_GPU 2372mW/2372mW VDD_CPU_SOC_MSS 5930mW/5930mW VIN_SYS_5V0 5100mW/5100mW"
    assert tegrastats_watts(line) == pytest.approx(13.402)


@pytest.fixture
def container(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(limits, "ROOT", tmp_path)
    return write


def test_a_containers_cached_files_count_as_free_unless_mapped(container):
    stat = "anon 100\ninactive_file 50\nactive_file 800\nfile_mapped 300\n"
    files = {"max": "1000", "current": "950", "stat": stat}
    container({f"sys/fs/cgroup/memory.{name}": text for name, text in files.items()})
    container({"proc/self/cgroup": "0::/\n"})
    assert CPU.free_bytes() == 50 + 50 + 500


@pytest.mark.parametrize(
    ("group", "files", "threads"),
    [
        ("0::/app", {"app/cpu.max": "max 100000", "cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 6),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 6),
    ],
)
def test_an_export_runs_on_the_cores_that_it_may_use(group, files, threads, container, monkeypatch):
    container({f"sys/fs/cgroup/{name}": text for name, text in files.items()})
    container({"proc/self/cgroup": group})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def session(path, options, providers):
        raise ValueError(f"{options.intra_op_num_threads} threads")

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    with pytest.raises(EverlearnError, match=f"{threads} threads"):
        Predictor(__file__)


def test_no_library_reports_its_use_even_if_the_host_imported_it_first():
    program = """
import contextlib, onnxruntime, huggingface_hub.utils
silenced = []
onnxruntime.disable_telemetry_events = lambda: silenced.append(True)
from everlearn import EverlearnError, Predictor
from everlearn.encoders.locate import locate
for use in (lambda: Predictor(onnxruntime.__file__), lambda: locate("someone/vit")):
    with contextlib.suppress(EverlearnError):
        use()
assert silenced and "torch" not in huggingface_hub.utils.build_hf_headers()["user-agent"]
"""
    settings = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    settings |= {"HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}
    assert subprocess.run([sys.executable, "-c", program], env=settings).returncode == 0


def test_a_folder_that_may_not_be_written_is_tried_once(tmp_path, monkeypatch):
    tries = []

    def denied(*given):
        tries.append(given)
        assert len(tries) == 1
        raise PermissionError(errno.EACCES, "Access is denied")

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", denied)
        with pytest.raises(EverlearnError, match="Access is denied"):
            atomic.check_writable(tmp_path / "model")


def write(path, text="new"):
    with atomic.locked(path):
        atomic.write_atomically(path, lambda draft: draft.write_text(text))


def test_on_windows_a_reader_holds_up_a_save_and_does_not_fail_it(tmp_path, monkeypatch):
    steps = iter([failing(PermissionError(errno.EACCES, "in use"))] * 3 + [Path.replace])
    monkeypatch.setattr(Path, "replace", lambda *given: next(steps)(*given))
    monkeypatch.setattr(atomic, "WINDOWS", True)
    write(tmp_path / "model")
    assert (tmp_path / "model").read_text() == "new"


def test_a_drive_with_no_permissions_takes_a_model(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "chmod", failing(PermissionError(errno.EPERM, "FAT")))
    write(tmp_path / "model")
    assert (tmp_path / "model").read_text() == "new"


@pytest.mark.skipif(os.name != "posix", reason="needs fcntl")
def test_on_macos_the_drives_own_cache_is_flushed(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", lambda _, call: calls.append(call))
    monkeypatch.setattr(atomic, "sys", SimpleNamespace(platform="darwin"))
    atomic.write_atomically(tmp_path / "model", Path.touch)
    assert calls == [51, 51]  # the file, and then its folder


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="needs to be root")
def test_one_sudo_does_not_shut_the_owner_out(tmp_path):
    (path := tmp_path / "model").touch(0o600)
    os.chown(path, 1234, 1234)
    write(path)
    assert (path.stat().st_uid, path.stat().st_mode & 0o777) == (1234, 0o600)
    assert atomic.beside(path, "lock").stat().st_mode & 0o777 == 0o666


@pytest.mark.skipif(os.name != "posix", reason="needs owners")
def test_a_lock_that_another_user_left_is_named_with_its_owner(tmp_path, monkeypatch):
    (lock := atomic.beside(tmp_path / "model", "lock")).touch()
    monkeypatch.setattr("filelock.FileLock.acquire", failing(PermissionError(errno.EACCES, "no")))
    with pytest.raises(EverlearnError, match=f"{lock} belongs to user {os.getuid()}"):
        write(tmp_path / "model")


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
