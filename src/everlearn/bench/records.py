"""What a run is asked to do, what it measured, and the folder that keeps both."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from traceback import format_exception
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from everlearn.bench.files import digest, file_digest, would_be_lost, write_json, write_text
from everlearn.errors import EverlearnError, require
from everlearn.recipes.catalogue import DEFAULT_METHOD, recipe_of
from everlearn.recipes.recipe import Recipe
from everlearn.recipes.settings import CHOSEN, Value, configured, settings_of
from everlearn.runtime.random import LARGEST_SEED

Count = Annotated[int, Meta(ge=1)]
Seed = Annotated[int, Meta(ge=0, le=LARGEST_SEED)]


class DataProtocol(Struct, frozen=True):
    """How a data set becomes tasks."""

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
    protocol: DataProtocol
    seed: int
    settings: dict[str, Value]
    """All of them, so that two ways to ask for one run come to the same."""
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
        protocol = replace(self.protocol, copy=None, encoding=None)
        return digest(msgspec.to_builtins(replace(self, protocol=protocol, strict=False)))

    @property
    def recipe(self) -> Recipe:
        return configured(recipe_of(self.method), self.settings)


def settings_for(method: str, pairs: Iterable[str]) -> tuple[dict[str, Value], set[str]]:
    """All the method's settings, and which of the `[METHOD:]NAME=VALUE` pairs it took.

    One for a setting that the method lacks is passed over, so that one command can compare many.
    """
    recipe, asked = recipe_of(method), []
    for pair in pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        require(bool(equals), f"A setting is NAME=VALUE or METHOD:NAME=VALUE, not {pair!r}.")
        only, _, name = key.rpartition(":")
        if only in ("", method):
            asked.append((pair, name, value))
        else:
            recipe_of(only)  # a misspelt one is an error
    recipe = configured(recipe, {name: value for _, name, value in asked if name in CHOSEN})
    taken = [each for each in asked if each[1] in settings_of(recipe)]
    recipe = configured(recipe, {name: value for _, name, value in taken})
    return settings_of(recipe), {pair for pair, _, _ in taken}


class TaskCost(Struct):
    images: int
    skipped: int
    images_seen: int
    """In all epochs, stored ones included; with no epochs, each once."""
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
    """Of training by gradient."""


class Inference(Struct):
    flops: int | None
    latency_seconds: float
    batch_latency_seconds: float | None


@dataclass(frozen=True)
class Chance:
    accuracy: float
    """The best ACC that can be expected without looking at the images."""
    limit: float
    """The highest that luck explains, on so many test images."""


class RunResult(Struct):
    inputs: str
    """A hash of the tasks' images, the weights, everlearn's version and any added code."""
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
    """Those that put its figures in doubt."""
    model_sha256: str = ""
    """Of the final model, to tell whether a kept one has been changed since."""
    inference: Inference | None = None
    """Measured last, so that it also marks the run as finished."""

    @property
    def trained(self) -> bool:
        return any(task.epochs for task in self.tasks)


class RunJob(Struct):
    """All that another process needs for a run."""

    run: Run
    label: str
    lists: str
    """The folder of the tasks' lists of files."""
    tasks: int
    inputs: str
    shares_machine: bool
    keep_model: bool = False


@dataclass(frozen=True)
class RunFolder:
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

    @property
    def failure(self) -> Path:
        return self.path / "failure.txt"

    @property
    def traceback(self) -> Path:
        return self.path / "traceback.txt"

    def job(self) -> RunJob:
        return msgspec.convert(json.loads((self.path / "job.json").read_bytes()), RunJob)

    def result(self, inputs: str | None) -> RunResult | None:
        """As far as it got, unless it was on other inputs. With None, on any."""
        try:
            result = msgspec.convert(
                json.loads((self.path / "result.json").read_bytes()), RunResult
            )
        except (OSError, ValueError, msgspec.ValidationError):
            return None
        return result if inputs in (None, result.inputs) else None

    def finished(self, inputs: str | None) -> RunResult | None:
        result = self.result(inputs)
        return result if result and result.inference else None

    def done(self, job: RunJob) -> RunResult | None:
        """A run whose model is now wanted, and was not kept, has to be repeated."""
        return self.finished(job.inputs) if self.model.exists() or not job.keep_model else None

    def require_room(self) -> None:
        """Repeating a run replaces its kept model, which its user may have taught since."""
        result = self.finished(None)
        if (
            result
            and self.model.exists()
            and file_digest(self.model, "sha256") != result.model_sha256
        ):
            raise would_be_lost(self.model)

    def write_job(self, job: RunJob) -> None:
        write_json(self.path / "job.json", job)

    def write_result(self, result: RunResult) -> None:
        write_json(self.path / "result.json", result)

    def cause_of_failure(self) -> str:
        try:
            return self.failure.read_text("utf-8")
        except OSError:
            return "It left no result that this machine can see yet."

    def fail(self, error: BaseException | str) -> None:
        if isinstance(error, BaseException) and not isinstance(error, EverlearnError):
            write_text(self.traceback, "".join(format_exception(error)))
            error = f"{type(error).__name__}: {error}. See {self.traceback}."
        write_text(self.failure, str(error))
