"""A container's limits, through stand-ins for its control groups."""

import os

import onnxruntime
import pytest

from everlearn import EverlearnError, Predictor
from everlearn.runtime import limits
from everlearn.runtime.device import CPU
from everlearn.runtime.limits import container_room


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


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_container_limits_of_version_2_at_every_level(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROOT", tmp_path)
    files = {"proc/self/cgroup": "0::/pod/app\n"}
    for group, limit in [("pod/app", "max"), ("pod", "1000"), ("", "5000")]:
        files[f"sys/fs/cgroup/{group}/memory.max"] = limit
        files[f"sys/fs/cgroup/{group}/memory.current"] = "700\n"
        files[f"sys/fs/cgroup/{group}/memory.stat"] = "anon 500\ninactive_file 150\n"
    write_files(tmp_path, files)
    assert list(container_room()) == [450, 4450]


def test_a_container_limit_of_version_1_seen_from_inside(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROOT", tmp_path)
    assert list(container_room()) == []
    files = {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
        "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 50\n",
    }
    write_files(tmp_path, files)
    assert list(container_room()) == [350]
