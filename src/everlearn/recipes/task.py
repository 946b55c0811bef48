"""What one call of `learn` is about, and what a method is given to learn it with."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from everlearn.images.reader import Reader
from everlearn.images.sources import ImageSource
from everlearn.model.arrays import Arrays
from everlearn.results import OnProgress
from everlearn.runtime.iterators import Result
from everlearn.runtime.processes import ProcessGroup
from everlearn.runtime.random import Key

DUPLICATE = -1
"""Marks an image that adds little: a copy of a photo that was taught before, or a blank."""


@dataclass(frozen=True)
class Task:
    """A task's labels. A method plans from these, before it sees any image."""

    key: Key
    labels: Sequence[int]
    """Each image's class number."""
    known: int
    """How many classes there were before. New ones are numbered from here."""
    originals: Sequence[int] = ()
    """For each image, the first of its near copies in the task, or `DUPLICATE`."""
    digests: Sequence[int] = ()
    """A hash of each image's pixels. Like `originals`, it is empty until the images are read."""

    @property
    def classes(self) -> list[int]:
        return sorted(set(self.labels))

    @property
    def new_classes(self) -> int:
        return sum(number >= self.known for number in self.classes)


class LastEpoch(Protocol):
    """Where training is kept between epochs, in case it is interrupted."""

    def read(self) -> Arrays | None: ...

    def write(self, arrays: Arrays) -> None: ...


@dataclass(frozen=True)
class Work:
    """A task's images, and all that a method needs to work through them."""

    sources: Sequence[ImageSource]
    reader: Reader
    group: ProcessGroup
    progress: OnProgress
    last_epoch: LastEpoch | None = None

    def counted(self, activity: str, results: Iterable[Result]) -> Iterator[Result]:
        """Pass on one result for each image, and report the progress."""
        for done, result in enumerate(results, 1):
            self.progress(activity, done, len(self.sources))
            yield result
