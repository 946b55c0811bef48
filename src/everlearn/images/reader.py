"""Decoding many images, a few ahead of whoever uses them."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from everlearn.images.decode import Pixels, Source, UnreadableImage, decode, decoding_bytes
from everlearn.images.views import Views

AHEAD = 8

Job = TypeVar("Job")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Reader:
    views: Views
    size: int
    threads: int

    def memory(self, sources: Sequence[Source], *, training: bool) -> int:
        """The most bytes that reading these images can hold at once."""
        largest = 0
        for source in sources:
            with suppress(UnreadableImage):  # reported when its turn comes
                needed = decoding_bytes(source, self.views, self.size, training=training)
                largest = max(largest, needed)
        return min(self.threads, len(sources)) * largest + self.waiting_bytes

    @property
    def waiting_bytes(self) -> int:
        return (AHEAD + 1) * 3 * self.size**2

    def test_views(
        self, sources: Iterable[Source]
    ) -> Generator[Pixels | UnreadableImage, None, None]:
        def read(source: Source) -> Pixels | UnreadableImage:
            try:
                return decode(source, partial(self.views.for_testing, self.size), self.size)
            except UnreadableImage as error:
                return UnreadableImage(source, error.reason)  # a traceback would hold the pixels

        return self._ahead(read, sources)

    def training_views(
        self, draws: Iterable[tuple[Source, np.random.Generator]]
    ) -> Generator[Pixels, None, None]:
        def read(draw: tuple[Source, np.random.Generator]) -> Pixels:
            source, rng = draw
            return decode(source, partial(self.views.for_training, rng), self.size)

        return self._ahead(read, draws)

    def _ahead(
        self, read: Callable[[Job], Result], jobs: Iterable[Job]
    ) -> Generator[Result, None, None]:
        # Not `pool.map`, which would run through all the jobs and keep every result.
        with ThreadPoolExecutor(self.threads, "everlearn-decode") as pool:
            waiting: deque[Future[Result]] = deque()
            for job in jobs:
                waiting.append(pool.submit(read, job))
                if len(waiting) > AHEAD:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
