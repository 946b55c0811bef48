"""What a learner reports. The command's `--json` prints these same fields."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

OnProgress = Callable[[str, int, int], None]
"""Called with what is going on, the images done and the images in all."""


def no_progress(activity: str, done: int, total: int) -> None:
    """The default `OnProgress`."""


@dataclass(frozen=True)
class Skipped:
    path: str | None
    """None for an image that was given in memory."""
    reason: str


@dataclass(frozen=True)
class TaskReport:
    task: int
    """Counted from 1."""
    images: int
    new_classes: list[str]
    skipped: list[Skipped]
    seconds: float
    """From the first image read to the last update."""
    peak_memory_bytes: int
    """The process's resident peak so far; on CUDA, the allocator's."""


@dataclass(frozen=True)
class Prediction:
    path: str | None
    label: str | None
    """The best known class; None when the image could not be read."""
    score: float | None
    """The label's softmax share among all known classes."""
    unknown: bool = False
    """Whether the method takes the image for something never taught. `cps` and `coda` cannot."""
    error: str | None = None


@dataclass(frozen=True)
class Evaluation:
    accuracy: float
    images: int
    per_class: dict[str, float]
    untaught: list[str]
    """Classes in the data that the model does not know. Their images are not counted."""
    skipped: list[Skipped]

    @classmethod
    def of(
        cls, answers: Sequence[tuple[str, str]], untaught: list[str], skipped: list[Skipped]
    ) -> "Evaluation":
        """Tally pairs of true and predicted label."""
        images = Counter(truth for truth, _ in answers)
        right = Counter(truth for truth, predicted in answers if truth == predicted)
        per_class = {name: right[name] / count for name, count in images.items()}
        return cls(right.total() / images.total(), images.total(), per_class, untaught, skipped)
