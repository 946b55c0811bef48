"""What a learner reports. The command's `--json` prints these same fields."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

OnProgress = Callable[[str, int, int], None]
"""Called with what is going on, the images done and the images in all."""

CHECKING, EPOCH = "checking images", "epoch"
"""How the activities begin that `bench` tells apart."""

CAVEAT, ADVICE = {"kind": "caveat"}, {"kind": "advice"}
"""Mark a warning that puts a result in doubt, and one that only gives advice."""

Verdict = Literal["kept", "set aside", "dropped", "not needed", "too few images"]
"""What became of prompts that are kept only while they help."""

MOST_CONFUSED = 10


def no_progress(activity: str, done: int, total: int) -> None:
    """The default `OnProgress`."""


@dataclass(frozen=True)
class Skipped:
    path: str | None
    """None for an image that was given in memory."""
    reason: str


@dataclass(frozen=True)
class Confusion:
    label: str
    taken_for: str
    images: int
    share: float
    """Of the images of `label` that were tried."""


def confusions(answers: Sequence[tuple[str, str]]) -> list[Confusion]:
    """The mistakes among pairs of true and predicted label, commonest first."""
    tried = Counter(truth for truth, _ in answers)
    wrong = Counter(pair for pair in answers if pair[0] != pair[1])
    return [Confusion(*pair, count, count / tried[pair[0]]) for pair, count in wrong.most_common()]


@dataclass(frozen=True)
class Mistake:
    path: str | None
    label: str
    taken_for: str


@dataclass(frozen=True)
class Relabelled:
    """Images that were taught under another name before, and now count for both."""

    label: str
    was: str
    images: int
    tasks: list[str] = field(default_factory=list)
    """The ids of the tasks that taught them so."""


@dataclass(frozen=True)
class Suffered:
    """A class that a change made worse, on the check images."""

    label: str
    images: int
    accuracy_before: float
    accuracy_after: float
    unknown_before: float
    unknown_after: float


@dataclass(frozen=True)
class CheckReport:
    passed: bool
    images: int
    """The check images of the classes that the old model knew."""
    taught: int
    """Images that were left out because the model has learned them, or a copy."""
    accuracy_before: float
    accuracy_after: float
    unknown_before: float
    unknown_after: float
    suffered: list[Suffered]
    """Worst first."""
    at_fault: list[str] = field(default_factory=list)
    """The ids of the tasks that make a merge fail. If it passed, they were skipped."""


@dataclass(frozen=True)
class TaskReport:
    task: int
    """Counted from 1."""
    images: int
    repeats: int
    """Images that were left out because the model, or this task, already had them."""
    new_classes: list[str]
    skipped: list[Skipped]
    seconds: float
    """From the first image read to the last update."""
    peak_memory_bytes: int
    """The process's resident peak so far; on CUDA, the allocator's."""
    energy_joules: float | None
    """Over those seconds; None if this machine has no meter that we can read."""
    energy_meter: str | None
    held_out_accuracy: float | None
    """On this task's images, among all known classes; None if none could be held out."""
    held_out_images: int
    confusions: list[Confusion]
    """This task's classes that are hard to tell from another."""
    unfamiliar: list[str]
    """Known classes whose new images looked unknown, as they do when a camera has moved."""
    prompts: Verdict | None
    """None if this task had nothing to decide."""
    tokens_merged: float | None
    """The share of tokens that merging really removes, over all blocks."""
    check: CheckReport | None = None
    relabelled: list[Relabelled] = field(default_factory=list)
    id: str | None = None
    """It names the task on every device. None if nothing was learned."""


@dataclass(frozen=True)
class ChangeRecord:
    """An entry of the history that is no task."""

    kind: str
    """rename, forget, unlearn, relabel, restore, purge, calibrate, region or merge."""
    time: str
    version: str
    summary: str


@dataclass(frozen=True)
class TaskRecord:
    id: str
    """It names the task on every device."""
    device: str | None
    """The name of the host that taught it. Versions before 0.3.0 kept none."""
    time: str
    version: str
    """The model's after this task, where it was learned."""
    classes: dict[str, int]
    """The images of each, under today's names."""
    forgotten: list[str]
    """Those of its classes that were taken back since. A later task may use such a name again."""
    epochs: int
    seed: int
    seconds: float
    held_out_accuracy: float | None
    prompts: str | None
    changes: list[ChangeRecord]
    """What was done between this task and the next."""


@dataclass(frozen=True)
class Suspect:
    """What a task taught one class, if that looks unlike the rest of the class."""

    id: str
    label: str
    like: str | None
    """Another class that those photos look like."""


@dataclass(frozen=True)
class ModelInfo:
    version: str
    method: str
    backbone: str
    backbone_sha256: str
    size: int
    range: tuple[int, int] | None
    region: tuple[float, float, float, float] | None
    precision: str
    settings: dict[str, bool | int | float | str]
    classes: list[str]
    images: dict[str, int]
    """How many each class was taught."""
    tasks: int
    history: list[TaskRecord]
    undo: str | None
    """What `undo` would take back."""
    undone: list[TaskRecord]
    """Tasks that `undo` took out of the history, and that `restore` can bring back."""
    class_accuracy: dict[str, float | None]
    """An estimate for photos from another day. It is None where nothing could be held out."""
    lookalikes: list[Confusion]
    """Classes that are expected to be taken for another often, worst first."""
    suspects: list[Suspect]
    calibrated: float | None
    """The rate of "unknown" that this device was calibrated to, if it was."""


@dataclass(frozen=True)
class CalibrationReport:
    rate: float
    images: int
    """Those of known classes, which set the threshold."""
    taught: int
    """Images that were left out because the model has learned them, or a copy."""
    unknown_before: float | None
    unknown_after: float
    """The share of them called unknown. With no images, that before is not known."""
    untaught_unknown: float | None
    """The share of other classes' images now called unknown, if there were any."""
    skipped: list[Skipped]


class Answers(NamedTuple):
    """What a head makes of a batch, as arrays. They are also the outputs of an exported graph."""

    label: Any
    """[B], the best class's number."""
    scores: Any
    """[B, C]"""
    similarity: Any
    """[B], to the best class. A head that cannot tell says 1."""
    unknown: Any
    """[B]"""
    logits: Any
    """[B, C]. They rank the classes even where scores round to 0."""
    unlike: Any
    """[B, C], whether the image would be unknown if that class were the answer."""


@dataclass(frozen=True)
class Candidate:
    label: str
    score: float


@dataclass(frozen=True)
class Prediction:
    path: str | None
    label: str | None
    """The best known class; None when the image could not be read."""
    score: float | None
    """The label's probability among the known classes. A statistics head calibrates it."""
    unknown: bool = False
    """Whether the image looks like nothing that was taught. Only a statistics head can tell."""
    error: str | None = None
    top: list[Candidate] | None = None
    """The best few classes, best first, if they were asked for."""


@dataclass(frozen=True)
class Evaluation:
    accuracy: float
    images: int
    unknown: float
    """The share of them called unknown. Accuracy goes by `label`, whether or not they are."""
    top_accuracy: float | None
    """The share whose class is among the best few, if those were asked for."""
    per_class: dict[str, float]
    confusions: list[Confusion]
    """The ten commonest."""
    mistakes: list[Mistake]
    untaught: list[str]
    """Classes in the data that the model does not know. Their images are not counted."""
    skipped: list[Skipped]

    @classmethod
    def of(
        cls, answers: Sequence[tuple[str, Prediction]], untaught: list[str], skipped: list[Skipped]
    ) -> "Evaluation":
        """Tally pairs of a true label and a prediction."""
        images = Counter(truth for truth, _ in answers)
        right = Counter(truth for truth, each in answers if truth == each.label)
        listed = sum(truth == at.label for truth, each in answers for at in each.top or ())
        pairs = confusions([(truth, str(each.label)) for truth, each in answers])
        return cls(
            accuracy=right.total() / len(answers),
            images=len(answers),
            unknown=sum(each.unknown for _, each in answers) / len(answers),
            top_accuracy=listed / len(answers) if answers[0][1].top else None,
            per_class={name: right[name] / count for name, count in images.items()},
            confusions=pairs[:MOST_CONFUSED],
            mistakes=[
                Mistake(each.path, truth, str(each.label))
                for truth, each in answers
                if truth != each.label
            ],
            untaught=untaught,
            skipped=skipped,
        )


@dataclass(frozen=True)
class Event:
    """A change in what a camera shows."""

    time: float
    """When it began, in seconds from the start."""
    label: str | None
    """The best known class; None while there is an `error`."""
    score: float | None
    unknown: bool
    error: str | None = None
    """Why there is no answer, as when the stream has dropped."""


@contextmanager
def without_advice() -> Iterator[None]:
    """Hide the warnings that advise on a user's own photos and model, where there are none."""

    def is_no_advice(record: logging.LogRecord) -> bool:
        return not ADVICE.items() <= vars(record).items()

    shown = list(logging.getLogger("everlearn").handlers)
    for handler in shown:
        handler.addFilter(is_no_advice)
    try:
        yield
    finally:
        for handler in shown:
            handler.removeFilter(is_no_advice)
