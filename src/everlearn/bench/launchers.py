"""Where runs are carried out. Each way yields a run's folder once that run has ended."""

import logging
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from typing import Any

from everlearn.bench.records import RunFolder, RunJob
from everlearn.bench.run import execute_run
from everlearn.errors import EverlearnError, cause_of, needing, require
from everlearn.runtime.processes import world_size
from everlearn.runtime.runtime import Runtime

POLL_SECONDS = 0.1
SLURM_POLL_SECONDS = 2
UNDER_WAY = re.compile(
    "CONFIGURING|REQUEUE|RESIZING|RESV_DEL|SIGNALING|STAGE_OUT|STOPPED|SUSPENDED"
)
SLURM_DEFAULTS = {"job_name": "everlearn", "time": 24 * 60, "cpus_per_task": 4, "mem": "16G"}

Pending = Sequence[tuple[RunFolder, RunJob]]
Ended = Generator[RunFolder, None, None]
Launcher = Callable[[Pending], Ended]

log = logging.getLogger(__name__)


def launcher_for(jobs: int, sbatch: Mapping[str, str]) -> tuple[Launcher, bool]:
    """With whether its runs may share a machine."""
    ways = (jobs > 1) + bool(sbatch) + (world_size() > 1)
    require(ways <= 1, "Choose one of --jobs, --slurm and torchrun.")
    if sbatch:
        return partial(on_slurm, sbatch), "exclusive" not in sbatch
    if world_size() > 1:
        return in_this_process, False
    return partial(in_processes, jobs), jobs > 1


def in_this_process(pending: Pending) -> Ended:
    """For `torchrun`, whose processes must stay together."""
    for folder, job in pending:
        execute_run(folder, job)
        yield folder


def in_processes(at_once: int, pending: Pending) -> Ended:
    """A new one for each run, so that its memory is its own and its death ends no other."""
    waiting, running = list(pending), dict[int, tuple[RunFolder, subprocess.Popen[bytes]]]()
    try:
        while waiting or running:
            for slot in range(at_once):
                if slot not in running and waiting:
                    folder, _ = waiting.pop(0)
                    command = [sys.executable, "-m", "everlearn", "bench-run", str(folder.path)]
                    environment = os.environ | _share(slot, at_once)
                    running[slot] = folder, subprocess.Popen(command, env=environment)
            time.sleep(POLL_SECONDS)
            for slot, (folder, process) in list(running.items()):
                if (status := process.poll()) is not None:
                    del running[slot]
                    if status:
                        cause = ", as when memory runs out" if status == -9 else ""
                        folder.fail(f"Its process ended with status {status}{cause}.")
                    yield folder
    finally:
        for _, process in running.values():
            process.terminate()
            process.wait()


def _share(slot: int, slots: int) -> dict[str, str]:
    if slots == 1:
        return {}
    import torch  # for its count of GPUs, in the process that only waits

    share = {"OMP_NUM_THREADS": str(max(1, Runtime.of().threads // slots))}
    if (count := torch.cuda.device_count()) > 1:
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        share["CUDA_VISIBLE_DEVICES"] = gpus[slot % count]
    return share


def on_slurm(options: Mapping[str, str], pending: Pending) -> Ended:
    """As one job array. `options` are sbatch's, without their dashes, and `true` for a switch."""
    with needing("bench", "Slurm"):
        import submitit

    logging.getLogger("submitit").setLevel(logging.ERROR)  # it warns on stdout, among the results
    logs = pending[0][0].path.parent.with_name("slurm")
    given: dict[str, Any] = {
        name.replace("-", "_"): True if value == "true" else value
        for name, value in options.items()
    }
    parameters = {name: given.pop(name, usual) for name, usual in SLURM_DEFAULTS.items()}
    parameters["time"] = minutes_of(str(parameters["time"]))
    if given.keys() & {"mem_per_cpu", "mem_per_gpu"}:
        del parameters["mem"]
    try:
        executor = submitit.SlurmExecutor(logs, max_num_timeout=20)
        executor.update_parameters(**parameters, additional_parameters=given)
        with executor.batch():
            jobs = {folder: executor.submit(_Requeued(), folder) for folder, _ in pending}
    except RuntimeError as error:
        raise EverlearnError(
            f"Cannot submit to Slurm: {cause_of(error)}. Check --slurm, on a machine with sbatch."
        ) from error
    log.info("Submitted %d runs to Slurm. Their logs are in %s.", len(jobs), logs)
    try:
        while jobs:
            time.sleep(SLURM_POLL_SECONDS)
            for folder in [folder for folder, job in jobs.items() if _has_ended(job)]:
                if (failure := jobs.pop(folder).exception()) is not None:
                    folder.fail(f"Its job failed: {cause_of(failure)}. See {logs}.")
                yield folder
    finally:
        for job in jobs.values():
            job.cancel(check=False)


def minutes_of(limit: str) -> int:
    """Slurm's forms of a time limit, since submitit takes only whole minutes."""
    days, dash, rest = limit.rpartition("-")
    parts = rest.split(":")
    require(
        len(parts) <= 3 and all(map(str.isdecimal, [*parts, *[days] * bool(dash)])),
        f"--slurm time cannot be {limit!r}. Give minutes, H:MM:SS or D-H.",
    )
    units = (3600, 60, 1) if dash or len(parts) == 3 else (60, 1)
    seconds = sum(int(part) * unit for part, unit in zip(parts, units, strict=False))
    return int(days or 0) * 24 * 60 + math.ceil(seconds / 60)


def _has_ended(job: Any) -> bool:
    """submitit takes every state that it does not know for an end."""
    return job.done() and (job.paths.result_pickle.exists() or not UNDER_WAY.match(job.state))


class _Requeued:
    """A job that is preempted or runs out of time is queued again, and resumes."""

    def __call__(self, folder: RunFolder) -> None:
        logging.basicConfig(level=logging.INFO)
        # Where a cluster does not confine a job, a run would take every core of the node.
        if given := os.environ.get("SLURM_CPUS_PER_TASK"):
            os.environ["OMP_NUM_THREADS"] = str(min(int(given), Runtime.of().threads))
        execute_run(folder, folder.job())

    def checkpoint(self, folder: RunFolder) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, folder)
