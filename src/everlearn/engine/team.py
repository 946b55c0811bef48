"""The processes that learn one task together under `torchrun`. Usually there is one.

Each takes every n-th image and ends with the same model, so they must make these calls in step.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from everlearn.errors import EverlearnError, cause_of
from everlearn.ranks import rank, world_size

ROWS_AT_A_TIME = 64

Item = TypeVar("Item")


class Team:
    def __init__(self, device: torch.device) -> None:
        self.device, self.rank, self.size = device, rank(), world_size()

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def joined(self, own: Iterator[Tensor], count: int) -> Iterator[Tensor]:
        """All `count` rows in order, from each process's rows for its share."""
        if self.size == 1:
            yield from own
            return
        for start in range(0, count, step := ROWS_AT_A_TIME * self.size):
            places = range(min(step, count - start))
            shares = self.gathered([next(own).cpu().clone() for _ in self.share(places)])
            yield from (shares[at % self.size][at // self.size].to(self.device) for at in places)

    def sum_gradients(self, weights: Sequence[Tensor]) -> None:
        """A process whose share of a last batch is empty adds zeros."""
        if self.size > 1:
            for weight in weights:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                with self._group() as group:
                    dist.all_reduce(weight.grad, group=group)

    def gathered(self, own: Item) -> list[Item]:
        if self.size == 1:
            return [own]
        items: list[Any] = [None] * self.size
        with self._group() as group:
            dist.all_gather_object(items, own, group=group)
        return items

    def leaders(self, own: Item) -> Item:
        """The leader's, in every process."""
        return self.gathered(own if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def require_same(self, fingerprint: str) -> None:
        if len(set(self.gathered(fingerprint))) > 1:
            raise EverlearnError(
                "The processes under torchrun were given different models, images or options. "
                "Give every machine the same."
            )

    @contextmanager
    def _group(self) -> Iterator[Any]:
        """Joined when first needed, so that predicting waits for no one."""
        try:
            if not dist.is_initialized():
                if self.device.type == "cuda":
                    torch.cuda.set_device(self.device)
                dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
            yield dist.group.WORLD
        except RuntimeError as error:  # gloo's time-outs have no class of their own
            raise EverlearnError(
                f"Another process under torchrun failed, or kept this one waiting too long "
                f"({cause_of(error)[:200]}). The first may have been waiting for another writer of "
                "the model. Run the command again when that has ended."
            ) from error
