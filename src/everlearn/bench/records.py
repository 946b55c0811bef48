"""What a run measured, and the files in which a sweep keeps it."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from traceback import format_exception
from typing import Any

import msgspec
from msgspec import Struct

from everlearn.bench.digests import file_digest
from everlearn.bench.options import Run
from everlearn.bench.outputs import would_be_lost
from everlearn.bench.scores import Chance
from everlearn.errors import EverlearnError
from everlearn.runtime.files import locked, write_atomically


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


class Result(Struct):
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


class Job(Struct):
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

    def job(self) -> Job:
        return msgspec.convert(json.loads((self.path / "job.json").read_bytes()), Job)

    def result(self, inputs: str | None) -> Result | None:
        """As far as it got, unless it was on other inputs. With None, on any."""
        try:
            result = msgspec.convert(json.loads((self.path / "result.json").read_bytes()), Result)
        except (OSError, ValueError, msgspec.ValidationError):
            return None
        return result if inputs in (None, result.inputs) else None

    def finished(self, inputs: str | None) -> Result | None:
        result = self.result(inputs)
        return result if result and result.inference else None

    def done(self, job: Job) -> Result | None:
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

    def keep(self, record: Job | Result) -> None:
        write_json(self.path / f"{type(record).__name__.lower()}.json", record)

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


def write_json(path: Path, content: object, indent: int | None = 1) -> None:
    write_text(path, json_text(content, indent))


def write_text(path: Path, text: str) -> None:
    with locked(path):
        write_atomically(path, lambda draft: draft.write_bytes(text_bytes(text)))


def json_text(content: object, indent: int | None = 1) -> str:
    # Python's own encoder, as a file's name need not be valid Unicode.
    return json.dumps(content, indent=indent, default=msgspec.to_builtins)


def text_bytes(text: str) -> bytes:
    return text.replace("\n", os.linesep).encode(errors="backslashreplace")
