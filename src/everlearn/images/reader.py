"""Decoding many images, a few ahead of whoever uses them."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from everlearn.images.decode import (
    ValueRange,
    ValueSpan,
    decode,
    decoding_bytes,
    range_for,
    retained_bytes,
    value_span,
)
from everlearn.images.formats import UnreadableImage
from everlearn.images.sources import ImageSource, Pixels, direct_source
from everlearn.images.views import Crop, Region, View, Views, view_of_region
from everlearn.results import Skipped
from everlearn.runtime.iterators import Job, Result, map_ahead

AHEAD = 8
"""How many views may be decoded before they are asked for."""


@dataclass(frozen=True)
class Reader:
    """Turns images into the views that one model sees, on several threads and in order."""

    views: Views
    size: int
    """The side of a view, in pixels."""
    threads: int
    levels: ValueRange | None = None
    """The model's range for 16-bit images."""
    region: Region | None = None
    require_room: Callable[[int], object] | None = None
    """Under a memory cap, a function that raises unless that many more bytes fit."""

    def memory(self, sources: Sequence[ImageSource], *, training: bool) -> int:
        """The most bytes that reading these images can hold at once."""
        largest = 0
        for source in map(direct_source, sources):
            with suppress(UnreadableImage):  # reported when its turn comes
                needed = decoding_bytes(
                    source, self.views, self.size, training=training, region=self.region
                )
                largest = max(largest, needed)
        retained = sum(map(retained_bytes, sources))
        return min(self.threads, len(sources)) * largest + retained + self.waiting_bytes

    @property
    def waiting_bytes(self) -> int:
        """The memory of the views that are decoded ahead."""
        return (AHEAD + 1) * 3 * self.size**2

    def range_of(self, sources: Iterable[ImageSource]) -> ValueRange | None:
        """The range that suits the 16-bit images among these, if there are any."""

        def span(source: ImageSource) -> ValueSpan | None:
            with suppress(UnreadableImage):  # reported when its turn comes
                return value_span(direct_source(source))
            return None

        return range_for(filter(None, self._map_ahead(span, sources)))

    def decode(self, source: ImageSource, view: View) -> Pixels:
        return decode(
            direct_source(source), view_of_region(self.region, view), self.size, self.levels
        )

    def test_views(
        self, sources: Iterable[ImageSource], skipped: dict[int, Skipped]
    ) -> Iterator[Pixels]:
        """The test view of each readable image. The others go in `skipped`, by their place."""

        def read(source: ImageSource) -> Pixels | Skipped:
            try:
                return self.decode(source, self._test_view)
            except UnreadableImage as error:
                return Skipped(error.path, error.reason)

        for place, view in enumerate(self._map_ahead(read, sources)):
            if isinstance(view, Skipped):
                skipped[place] = view
            else:
                yield view

    def plain_views(self, sources: Iterable[ImageSource]) -> Generator[Pixels, None, None]:
        """The test views of images that are known to be readable."""
        return self._map_ahead(lambda source: self.decode(source, self._test_view), sources)

    def training_views(
        self, draws: Iterable[tuple[ImageSource, np.random.Generator]]
    ) -> Generator[Pixels, None, None]:
        """A random crop of each image, drawn with the generator that comes with it."""

        def read(draw: tuple[ImageSource, np.random.Generator]) -> Pixels:
            source, rng = draw
            return self.decode(source, partial(self.views.for_training, rng))

        return self._map_ahead(read, draws)

    def varied_views(
        self, draws: Iterable[tuple[ImageSource, np.random.Generator]], count: int
    ) -> Generator[Pixels, None, None]:
        """`count` views of each image: the test view, then variations."""

        def read(job: tuple[ImageSource, View]) -> Pixels:
            return self.decode(*job)

        def jobs() -> Iterator[tuple[ImageSource, View]]:
            for source, rng in draws:
                yield source, self._test_view
                for seed in rng.integers(2**63, size=count - 1):
                    yield source, partial(self.views.for_variation, np.random.default_rng(seed))

        return self._map_ahead(read, jobs())

    def _test_view(self, width: int, height: int) -> Crop:
        return self.views.for_testing(self.size, width, height)

    def _map_ahead(
        self, read: Callable[[Job], Result], jobs: Iterable[Job]
    ) -> Generator[Result, None, None]:
        if isinstance(jobs, Sized) and len(jobs) == 1:  # there is nothing to be ahead of
            yield from map(read, jobs)
            return
        with ThreadPoolExecutor(self.threads, "everlearn-decode") as pool:
            yield from map_ahead(pool, read, jobs, AHEAD)
