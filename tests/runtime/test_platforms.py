"""Platforms that the tests do not run on, through stand-ins that behave as their sources say."""

import errno
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from helpers.faults import failing

from everlearn import EverlearnError, Learner, Predictor
from everlearn.cli import demo
from everlearn.runtime import files as atomic
from everlearn.runtime import limits
from everlearn.runtime.device import CPU
from everlearn.runtime.energy import tegrastats_watts


def test_a_solver_that_fails_does_not_make_a_sound_model_damaged(backbone, tmp_path, monkeypatch):
    Learner(backbone, method="slda", device="cpu").save(tmp_path / "model")
    monkeypatch.setattr(np.linalg, "cholesky", failing(RuntimeError("Error in dlopen")))
    with pytest.raises(RuntimeError, match="dlopen"):
        Learner.load(tmp_path / "model", device="cpu")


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


def test_on_windows_the_demo_suggests_commands_that_its_prompt_can_run(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "SIZE", 14)
    monkeypatch.setattr(demo, "sys", SimpleNamespace(argv=[r"Scripts\everlearn"]))
    monkeypatch.setattr("everlearn.errors.sys", SimpleNamespace(platform="win32"))
    assert '  Scripts\\everlearn info "my demo/digits.safetensors"' in run("demo", "my demo")[1]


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
