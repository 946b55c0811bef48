"""What a teacher is given to run a task with."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from everlearn.engine.plans import Plan
from everlearn.images.reader import Reader
from everlearn.images.sources import Source
from everlearn.methods.recipe import Stage
from everlearn.results import OnProgress
from everlearn.streams import Result


class LastEpoch(Protocol):
    """Where training is kept between epochs, in case it is interrupted."""

    def read(self) -> Mapping[str, NDArray[Any]] | None: ...

    def write(self, arrays: Mapping[str, NDArray[Any]]) -> None: ...


@dataclass(frozen=True)
class Work:
    plans: dict[Stage, Plan]
    sources: Sequence[Source]
    reader: Reader
    progress: OnProgress
    last_epoch: LastEpoch | None = None

    def counted(self, activity: str, results: Iterable[Result]) -> Iterator[Result]:
        """One for each image, reported as it passes."""
        for done, result in enumerate(results, 1):
            self.progress(activity, done, len(self.sources))
            yield result
