"""Working through a long stream while holding little of it."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, wait
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Item = TypeVar("Item")
Job = TypeVar("Job")
Result = TypeVar("Result")


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Lists of `size` items, like `itertools.batched`, which Python has only from 3.12."""
    rest = iter(items)
    while chunk := list(islice(rest, size)):
        yield chunk


def stacked(rows: Iterator[NDArray[Any]], count: int) -> NDArray[Any]:
    """The next `count` rows as one array, into which each is copied as it comes.

    Each small array that is kept between passes splits a freed block of the heap, which the next
    pass then cannot reuse. A list of features was seen to take 400 KB an image that way.
    """
    first = next(rows)
    stack = np.empty((count, *first.shape), first.dtype)
    for index, row in enumerate(islice(chain([first], rows), count)):
        stack[index] = row
    return stack


def map_ahead(
    pool: Executor, work: Callable[[Job], Result], jobs: Iterable[Job], ahead: int
) -> Generator[Result, None, None]:
    """Like `pool.map`, but it takes only `ahead` jobs past the one whose result is awaited."""
    waiting: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            waiting.append(pool.submit(work, job))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        already_running = [future for future in waiting if not future.cancel()]
        wait(already_running)
