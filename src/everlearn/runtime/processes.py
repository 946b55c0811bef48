"""The processes that learn one task together under `torchrun`. Usually there is one.

Each takes every n-th image and ends with the same model, so they must make these calls in step.
The first is the main one: it alone writes and prints.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

from everlearn.errors import EverlearnError, cause_of

ROWS_AT_A_TIME = 64

Item = TypeVar("Item")


def world_size() -> int:
    """How many processes there are."""
    # Schedulers set WORLD_SIZE too, for processes that never mean to work together.
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def rank() -> int:
    """This process's number among them all."""
    return int(os.environ["RANK"]) if world_size() > 1 else 0


def local_rank() -> int:
    """This process's number among those on its machine."""
    return int(os.environ["LOCAL_RANK"]) if world_size() > 1 else 0


def is_main() -> bool:
    return rank() == 0


class ProcessGroup:
    """Divides work among the processes, and gathers what they make of it."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.rank = rank()
        self.size = world_size()

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """The items that this process works on."""
        return items[self.rank :: self.size]

    def joined(self, own: Iterator[Item], count: int) -> Iterator[Item]:
        """All `count` rows in order, from each process's rows for its share."""
        if self.size == 1:
            yield from own
            return
        step = ROWS_AT_A_TIME * self.size
        for start in range(0, count, step):
            indices = range(min(step, count - start))
            own_rows = list(islice(own, len(self.share(indices))))
            rows_by_rank = self.all_gather(own_rows)
            for index in indices:
                yield rows_by_rank[index % self.size][index // self.size]

    def all_reduce(self, tensor: Any) -> None:
        """Sum a torch tensor over the processes, in place."""
        with self._distributed() as dist:
            dist.all_reduce(tensor)

    def all_gather(self, own: Item) -> list[Item]:
        """Every process's value, in the order of their ranks."""
        items = [own] * self.size
        if self.size > 1:
            with self._distributed() as dist:
                dist.all_gather_object(items, own)
        return items

    def broadcast(self, own: Item) -> Item:
        """The main process's value, in every process."""
        return self.all_gather(own if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def require_same(self, fingerprint: str) -> None:
        if len(set(self.all_gather(fingerprint))) > 1:
            raise EverlearnError(
                "The processes under torchrun were given different models, images or options. "
                "Give every machine the same."
            )

    @contextmanager
    def _distributed(self) -> Iterator[Any]:
        """`torch.distributed`, joined only when first needed, so that predicting never waits."""
        import torch.distributed  # torchrun is part of torch

        try:
            if not torch.distributed.is_initialized():
                if self.device != "cpu":
                    torch.cuda.set_device(self.device)
                torch.distributed.init_process_group("gloo" if self.device == "cpu" else "nccl")
            yield torch.distributed
        except RuntimeError as error:  # gloo's time-outs have no class of their own
            raise EverlearnError(
                f"Another process under torchrun failed, or kept this one waiting too long "
                f"({cause_of(error)[:200]}). The first may have been waiting for another writer of "
                "the model. Run the command again when that has ended."
            ) from error
