"""Plans, caps and lanes. `test_installed.py` holds a real process to its cap."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from helpers.pictures import tinted

from everlearn import EverlearnError, Learner
from everlearn.bench.profile import profile_model
from everlearn.core.loaded_model import LoadedModel
from everlearn.encoders.weights import random_weights
from everlearn.runtime.device import Device
from everlearn.runtime.runtime import Runtime, computing
from everlearn.runtime.units import MIB, parse_bytes
from everlearn.train import linear
from everlearn.train.engine import Engine, Processor, Workload, in_lanes
from everlearn.train.linear import NARROW
from everlearn.train.vit import ViT

USED = 400 * MIB


def test_lanes_keep_order_and_leave_torchs_thread_count_alone():
    def threads(job=None):
        return job, torch.get_num_threads()

    _, before = threads()
    assert list(in_lanes(2, threads, range(9))) == [(job, max(1, before // 2)) for job in range(9)]
    with ThreadPoolExecutor(1) as new_thread:
        assert threads() == new_thread.submit(threads).result() == (None, before)


def test_lanes_flush_subnormal_numbers_and_the_caller_keeps_them():
    def survivors(count):
        return int((torch.full((count,), 1e-30) * 1e-10).view(torch.int32).count_nonzero())

    count, before = 2**18, torch.get_num_threads()
    torch.set_num_threads(4)  # so that each lane shares the product with another thread
    try:
        assert list(in_lanes(2, survivors, [count] * 4)) == [0] * 4
        assert survivors(count) == count
    finally:
        torch.set_num_threads(before)


@pytest.fixture(scope="module")
def tiny():
    return ViT.of(random_weights("vit-tiny"))


@pytest.fixture
def two_cores(monkeypatch):
    """An engine in a process of known size, with a given amount free."""

    def engine(cap=None, free="64GB"):
        monkeypatch.setattr(Device, "used_bytes", lambda device: USED)
        monkeypatch.setattr(Device, "free_bytes", lambda device: parse_bytes(free))
        monkeypatch.setattr(Device, "peak_bytes", lambda device: USED)
        with monkeypatch.context() as patch:
            patch.setattr(torch, "get_num_threads", lambda: 2)
            return Engine(Runtime.of(memory=cap))

    return engine


def plan_of(engine, vit, **reserved):
    return engine.plan(vit, [Workload(16, 10 * MIB)], warm_up=lambda vit: None, **reserved)[0]


def suggested_cap(work):
    with pytest.raises(EverlearnError, match="cannot be met") as refusal:
        work()
    return str(refusal.value).rstrip(".").split()[-1]


def test_more_memory_never_gives_a_slower_plan(two_cores, tiny):
    least = parse_bytes(suggested_cap(lambda: plan_of(two_cores("1MB"), tiny)))
    caps = range(least, least + 400 * MIB, 4 * MIB)
    plans = [plan_of(two_cores(cap), tiny) for cap in caps]
    assert all(USED + plan.tensor_bytes < cap for cap, plan in zip(caps, plans, strict=True))
    assert [plan.time for plan in plans] == sorted((plan.time for plan in plans), reverse=True)
    assert plans[0].time > plans[-1].time
    assert suggested_cap(lambda: plan_of(two_cores(least - 10 * MIB), tiny))


def test_without_a_cap_a_few_percent_of_speed_are_traded_for_memory(two_cores, tiny):
    frugal, fastest = two_cores(), two_cores("60GB")
    frugal.processors = fastest.processors = [Processor(1, overhead=25, saturation=10**6)]
    assert (plan_of(frugal, tiny).micro_batch, plan_of(fastest, tiny).micro_batch) == (4, 16)


@pytest.mark.parametrize("cap", [None, "60GB"])
def test_a_plan_never_takes_more_than_is_free(two_cores, tiny, cap):
    assert plan_of(two_cores(cap), tiny).tensor_bytes > 50 * MIB
    assert plan_of(two_cores(cap, free="50MiB"), tiny).tensor_bytes < 25 * MIB
    with pytest.raises(EverlearnError, match="5MiB is free"):
        plan_of(two_cores(cap, free="5MiB"), tiny)


def test_a_cap_that_was_met_is_not_refused_once_the_libraries_are_warm(
    two_cores, tiny, monkeypatch
):
    engine = two_cores(suggested_cap(lambda: plan_of(two_cores("1MB"), tiny)))
    first = plan_of(engine, tiny)
    monkeypatch.setattr(Device, "used_bytes", lambda device: USED + 15 * MIB)
    assert plan_of(engine, tiny) == first


def test_a_cap_that_was_met_is_not_refused_after_a_change_to_the_model(
    two_cores, backbone, monkeypatch
):
    def taught(cap):
        learner = Learner(backbone, method="coda", memory=cap)
        # The process grows as it works, by less than the spare that the cap allowed for.
        with monkeypatch.context() as patch:

            def grow(*_):
                for figure in ("used_bytes", "peak_bytes"):
                    patch.setattr(Device, figure, lambda device: USED + 15 * MIB)

            learner.learn(tinted([0, 1], 2), epochs=1, progress=grow)
            learner.learn(tinted([2, 3], 2), epochs=1)
        return learner

    two_cores()
    assert len(taught(suggested_cap(lambda: taught("1MB"))).classes) == 4


def test_the_peak_of_loading_counts_against_the_cap(two_cores, tiny, monkeypatch):
    engine = two_cores("800MiB")
    monkeypatch.setattr(Device, "peak_bytes", lambda device: 900 * MIB)
    engine.runtime.memory.count_loading()
    assert 900 * MIB < parse_bytes(suggested_cap(lambda: plan_of(engine, tiny))) < 910 * MIB


def test_running_out_of_memory_is_explained():
    with pytest.raises(EverlearnError, match="smaller size"), computing():
        raise torch.OutOfMemoryError


def test_decoding_counts_against_the_cap(two_cores, tiny):
    alone, decoding = (
        parse_bytes(suggested_cap(lambda n=n: plan_of(two_cores("1MB"), tiny, host_bytes=n)))
        for n in (0, 100 * MIB)
    )
    assert decoding - alone == 100 * MIB


def test_live_tensors_in_a_prompt_step_of_the_papers_size(two_cores, monkeypatch):
    # Timing the steps would be most of this test, and only their memory is in question.
    monkeypatch.setattr("everlearn.bench.profile.median_seconds", lambda *_: 0.0)

    def working_memory(cap):
        runtime = two_cores(cap).runtime
        with monkeypatch.context() as patch:
            patch.setattr(torch, "get_num_threads", lambda: 2)
            loaded = LoadedModel.new(runtime, backbone="vit-tiny", method="cps", random=True)
        return profile_model(loaded, repeats=1).steps[0].working_memory_bytes

    assert 30 * MIB < working_memory(None) <= 50 * MIB
    assert working_memory(suggested_cap(lambda: working_memory("1MB"))) <= 16 * MIB


def saturating(weight, bias, after_gelu):
    return lambda rows: F.linear(rows, weight, bias).clamp(max=10)


def slow_on_another_processor(patch):
    patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    patch.setattr(linear, "_slowdown", lambda *_: 30)


@pytest.mark.parametrize(
    ("method", "fault", "reason"),
    [
        ("coda", lambda patch: patch.setattr(torch.ops, "onednn", object()), "cannot run it"),
        ("coda", lambda patch: patch.setitem(NARROW, "int8", saturating), "come out wrong"),
        ("coda", slow_on_another_processor, "slower"),
        ("ft", lambda patch: None, "the backbone trains"),
    ],
)
def test_a_precision_that_will_not_do_gives_way_to_float32_with_a_notice(
    two_threads, backbone, monkeypatch, caplog, method, fault, reason
):
    def answers(**running):
        learner, task = Learner(backbone, method=method, **running), tinted([0, 1], 2)
        learner.learn(task, epochs=1)
        return learner.predict(task[0])

    fault(monkeypatch)
    assert answers(precision="int8") == answers()
    assert "Running in float32 and not in int8" in caplog.text
    assert reason in caplog.text
