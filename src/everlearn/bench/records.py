"""What a run is asked to do, what it measured, and the folder that keeps both.

The fields' names are the keys of experiment files and of results.json, and a run's id is a hash of
them. To rename or add a field of `Run` or `DataProtocol` orphans every earlier run.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from traceback import format_exception
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from everlearn.bench.files import file_digest, json_digest, would_be_lost, write_json, write_text
from everlearn.errors import EverlearnError
from everlearn.recipes.catalogue import DEFAULT_METHOD, recipe_of
from everlearn.recipes.parts import Count
from everlearn.recipes.recipe import Recipe
from everlearn.recipes.settings import Value, configured
from everlearn.runtime.random import LARGEST_SEED

Seed = Annotated[int, Meta(ge=0, le=LARGEST_SEED)]


class DataProtocol(Struct, frozen=True):
    """Which data set a run uses, and how it is split into tasks."""

    data: str = ""
    copy: str | None = None
    encoding: str | None = None
    by: Literal["class", "domain"] = "class"
    tasks: Count | None = None
    classes: Count | None = None
    images: Count | None = None
    test_images: Count | None = None
    validation: bool = False
    final_only: bool = False
    shuffle: bool = False
    stop_after: Count | None = None


class Run(Struct, frozen=True):
    """One method on one data set, with one seed."""

    protocol: DataProtocol
    seed: int
    settings: dict[str, Value]
    """All the method's settings, so that two ways to ask for one run give the same id."""
    method: str = DEFAULT_METHOD
    backbone: str | None = None
    size: Count | None = None
    memory: str | None = None
    precision: str = "auto"
    device: str = "auto"
    strict: bool = False
    probes: tuple[Literal["drift", "batch-latency"], ...] = ()

    @property
    def id(self) -> str:
        """A hash of all that can change the result."""
        protocol = replace(self.protocol, copy=None, encoding=None)
        return json_digest(msgspec.to_builtins(replace(self, protocol=protocol, strict=False)))

    @property
    def recipe(self) -> Recipe:
        return configured(recipe_of(self.method), self.settings)


class RunJob(Struct):
    """All that another process needs to carry out a run."""

    run: Run
    label: str
    lists: str
    """The folder of the tasks' lists of files."""
    tasks: int
    inputs: str
    """A hash of the tasks' images, the weights, everlearn's version and any added code."""
    shares_machine: bool
    keep_model: bool = False


class TaskCost(Struct):
    """What it took to learn one task."""

    images: int
    skipped: int
    images_seen: int
    """Over all epochs, with replayed images. Without training, each image counts once."""
    seconds: float
    peak_memory_bytes: int
    flops: int | None
    """Multiply-adds, as the papers count. None if another network takes part."""
    energy_joules: float | None
    energy_meter: str | None
    prompts: str | None
    resumed: bool = False
    """Whether it went on from an earlier try's epochs, so that its time and energy are too low."""
    epochs: int = 0
    """The epochs of training by gradient."""


class InferenceCost(Struct):
    """What it takes the final model to predict."""

    flops: int | None
    latency_seconds: float
    batch_latency_seconds: float | None


class Chance(Struct):
    """What guessing would score on a run's test images."""

    accuracy: float
    """The best ACC that can be expected without looking at the images."""
    limit: float
    """The highest ACC that luck explains, given the number of test images."""


class RunResult(Struct):
    """What a run has measured so far."""

    inputs: str
    """The `inputs` of its job. A result on other inputs is out of date."""
    environment: dict[str, Any]
    tasks: list[TaskCost] = msgspec.field(default_factory=list)
    matrix: list[list[float]] = msgspec.field(default_factory=list)
    """A row of accuracies after each task. With `final_only`, the last row alone."""
    drift: list[list[list[float]]] = msgspec.field(default_factory=list)
    """After each task: for each earlier one, the cosine distance of its class tokens, by block."""
    pool_use: list[list[float]] = msgspec.field(default_factory=list)
    """For each block with a pool, each prompt's share of the choices on test images."""
    chance: Chance | None = None
    warnings: list[str] = msgspec.field(default_factory=list)
    """The warnings that put its figures in doubt."""
    model_sha256: str = ""
    """The final model's hash, which tells whether a kept model has been changed since."""
    inference: InferenceCost | None = None
    """Measured last, so that it also marks the run as finished."""

    @property
    def trained(self) -> bool:
        return any(task.epochs for task in self.tasks)


@dataclass(frozen=True)
class RunFolder:
    """A run's own files. A sweep and the process that carries out the run talk through them."""

    path: Path

    @classmethod
    def of(cls, out: Path, run: Run) -> "RunFolder":
        return cls(out.absolute() / "runs" / run.id)

    @property
    def model(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def patches(self) -> Path:
        return self.path / "patches.png"

    def write_job(self, job: RunJob) -> None:
        write_json(self.path / "job.json", job)

    def read_job(self) -> RunJob:
        return msgspec.convert(json.loads((self.path / "job.json").read_bytes()), RunJob)

    def write_result(self, result: RunResult) -> None:
        write_json(self.path / "result.json", result)

    def partial_result(self, job: RunJob) -> RunResult | None:
        """The result as far as the run got, if it was on this job's inputs."""
        result = self._read_result()
        return result if result and result.inputs == job.inputs else None

    def finished_result(self, job: RunJob) -> RunResult | None:
        """The result, or None if the job has still to be carried out."""
        if job.keep_model and not self.model.exists():
            return None
        result = self.partial_result(job)
        return result if result and result.inference else None

    def has_finished(self) -> bool:
        """Whether the run finished, on whatever inputs."""
        result = self._read_result()
        return result is not None and result.inference is not None

    def require_replaceable(self) -> None:
        """Refuse to repeat a run whose kept model the user has changed since."""
        result = self._read_result()
        if result is None or result.inference is None or not self.model.exists():
            return
        if file_digest(self.model) != result.model_sha256:
            raise would_be_lost(self.model)

    def write_failure(self, error: BaseException | str) -> None:
        """An unexpected exception also leaves its traceback."""
        if isinstance(error, BaseException) and not isinstance(error, EverlearnError):
            write_text(self._traceback, "".join(format_exception(error)))
            error = f"{type(error).__name__}: {error}. See {self._traceback}."
        write_text(self._failure, str(error))

    def read_failure(self) -> str:
        try:
            return self._failure.read_text("utf-8")
        except OSError:
            return "It left no result that this machine can see yet."

    def clear_failure(self) -> None:
        self._failure.unlink(missing_ok=True)
        self._traceback.unlink(missing_ok=True)

    @property
    def _failure(self) -> Path:
        return self.path / "failure.txt"

    @property
    def _traceback(self) -> Path:
        return self.path / "traceback.txt"

    def _read_result(self) -> RunResult | None:
        try:
            content = json.loads((self.path / "result.json").read_bytes())
            return msgspec.convert(content, RunResult)
        except (OSError, ValueError, msgspec.ValidationError):
            return None
