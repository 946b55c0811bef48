"""Where runs are carried out: in this process, each in a process of its own, or on Slurm."""

import logging
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Mapping
from functools import partial
from typing import Any, NamedTuple

from everlearn.bench.records import RunFolder, RunJob
from everlearn.bench.run import execute_run
from everlearn.errors import EverlearnError, cause_of, needing, require
from everlearn.runtime.processes import world_size
from everlearn.runtime.runtime import Runtime

POLL_SECONDS = 0.1
KILLED = -9  # the status of a process that SIGKILL ended
SLURM_POLL_SECONDS = 2
SLURM_DEFAULTS = {"job_name": "everlearn", "time": 24 * 60, "cpus_per_task": 4, "mem": "16G"}
# The states of a job that is still under way, but which submitit takes for an end.
SLURM_UNDER_WAY = re.compile(
    "CONFIGURING|REQUEUE|RESIZING|RESV_DEL|SIGNALING|STAGE_OUT|STOPPED|SUSPENDED"
)

RunJobs = Mapping[RunFolder, RunJob]
EndedRuns = Generator[RunFolder, None, None]
"""Yields each run's folder once that run has ended. Closing it stops the runs under way."""

log = logging.getLogger(__name__)


class Launcher(NamedTuple):
    launch: Callable[[RunJobs], EndedRuns]
    shares_machine: bool
    """Whether its runs may share a machine, which slows them and hides their energy."""


def choose_launcher(at_once: int, sbatch_options: Mapping[str, str]) -> Launcher:
    """The launcher that `--jobs`, `--slurm` or `torchrun` asks for."""
    under_torchrun = world_size() > 1
    asked = [at_once > 1, bool(sbatch_options), under_torchrun]
    require(asked.count(True) <= 1, "Choose one of --jobs, --slurm and torchrun.")
    if sbatch_options:
        exclusive = "exclusive" in sbatch_options
        return Launcher(partial(on_slurm, sbatch_options), shares_machine=not exclusive)
    if under_torchrun:
        return Launcher(in_this_process, shares_machine=False)
    return Launcher(partial(in_processes, at_once), shares_machine=at_once > 1)


def in_this_process(jobs: RunJobs) -> EndedRuns:
    """For `torchrun`, whose processes must stay together."""
    for folder, job in jobs.items():
        execute_run(folder, job)
        yield folder


def in_processes(at_once: int, jobs: RunJobs) -> EndedRuns:
    """A new process for each run, so that its memory is its own and its death ends no other."""
    waiting = list(jobs)
    running: dict[int, tuple[RunFolder, subprocess.Popen[bytes]]] = {}  # by slot
    try:
        while waiting or running:
            for slot in range(at_once):
                if slot not in running and waiting:
                    folder = waiting.pop(0)
                    command = [sys.executable, "-m", "everlearn", "bench-run", str(folder.path)]
                    environment = os.environ | _slot_environment(slot, at_once)
                    running[slot] = folder, subprocess.Popen(command, env=environment)
            time.sleep(POLL_SECONDS)
            for slot, (folder, process) in list(running.items()):
                status = process.poll()
                if status is None:
                    continue
                del running[slot]
                if status:
                    cause = ", as when memory runs out" if status == KILLED else ""
                    folder.write_failure(f"Its process ended with status {status}{cause}.")
                yield folder
    finally:
        for _, process in running.values():
            process.terminate()
            process.wait()


def _slot_environment(slot: int, slots: int) -> dict[str, str]:
    """The variables that give one of several processes its share of the cores and GPUs."""
    if slots == 1:
        return {}
    import torch  # only to count the GPUs, and this process trains nothing

    variables = {"OMP_NUM_THREADS": str(max(1, Runtime.of().threads // slots))}
    count = torch.cuda.device_count()
    if count > 1:
        every_gpu = ",".join(map(str, range(count)))
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", every_gpu).split(",")
        variables["CUDA_VISIBLE_DEVICES"] = gpus[slot % count]
    return variables


def on_slurm(sbatch_options: Mapping[str, str], jobs: RunJobs) -> EndedRuns:
    """As one job array. The options are without their dashes, and a switch's value is `true`."""
    with needing("bench", "Slurm"):
        import submitit

    logging.getLogger("submitit").setLevel(logging.ERROR)  # it warns on stdout, among the results
    runs_folder = next(iter(jobs)).path.parent
    logs = runs_folder.with_name("slurm")
    parameters = _submitit_parameters(sbatch_options)
    try:
        executor = submitit.SlurmExecutor(logs, max_num_timeout=20)
        executor.update_parameters(**parameters)
        with executor.batch():
            submitted = {folder: executor.submit(_SlurmRun(), folder) for folder in jobs}
    except RuntimeError as error:
        raise EverlearnError(
            f"Cannot submit to Slurm: {cause_of(error)}. Check --slurm, on a machine with sbatch."
        ) from error
    log.info("Submitted %d runs to Slurm. Their logs are in %s.", len(submitted), logs)
    try:
        while submitted:
            time.sleep(SLURM_POLL_SECONDS)
            ended = [folder for folder, slurm_job in submitted.items() if _has_ended(slurm_job)]
            for folder in ended:
                failure = submitted.pop(folder).exception()
                if failure is not None:
                    folder.write_failure(f"Its job failed: {cause_of(failure)}. See {logs}.")
                yield folder
    finally:
        for slurm_job in submitted.values():
            slurm_job.cancel(check=False)


def _submitit_parameters(sbatch_options: Mapping[str, str]) -> dict[str, Any]:
    given: dict[str, Any] = {
        name.replace("-", "_"): True if value == "true" else value
        for name, value in sbatch_options.items()
    }
    parameters = {name: given.pop(name, default) for name, default in SLURM_DEFAULTS.items()}
    parameters["time"] = slurm_minutes(str(parameters["time"]))
    if "mem_per_cpu" in given or "mem_per_gpu" in given:
        del parameters["mem"]  # sbatch takes only one of the three
    return parameters | {"additional_parameters": given}


def slurm_minutes(limit: str) -> int:
    """A time limit in any of Slurm's forms as whole minutes, which is all that submitit takes."""
    days, dash, clock = limit.rpartition("-")
    fields = clock.split(":")
    numbers = [days, *fields] if dash else fields
    require(
        len(fields) <= 3 and all(number.isdecimal() for number in numbers),
        f"--slurm time cannot be {limit!r}. Give minutes, H:MM:SS or D-H.",
    )
    starts_with_hours = dash or len(fields) == 3
    units = (3600, 60, 1) if starts_with_hours else (60, 1)
    seconds = sum(int(field) * unit for field, unit in zip(fields, units, strict=False))
    return int(days or 0) * 24 * 60 + math.ceil(seconds / 60)


def _has_ended(slurm_job: Any) -> bool:
    if not slurm_job.done():
        return False
    return slurm_job.paths.result_pickle.exists() or not SLURM_UNDER_WAY.match(slurm_job.state)


class _SlurmRun:
    """What submitit calls on a node."""

    def __call__(self, folder: RunFolder) -> None:
        logging.basicConfig(level=logging.INFO)
        # Where a cluster does not confine a job, a run would take every core of the node.
        if cores := os.environ.get("SLURM_CPUS_PER_TASK"):
            os.environ["OMP_NUM_THREADS"] = str(min(int(cores), Runtime.of().threads))
        execute_run(folder, folder.read_job())

    def checkpoint(self, folder: RunFolder) -> Any:
        """Queue a job again that was preempted or ran out of time. Its run then resumes."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, folder)
