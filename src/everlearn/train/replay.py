"""Old images kept for training again: the one part that stores any."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from everlearn.images.sources import Pixels
from everlearn.train.prompts import rows_of_classes


class StoredImages(nn.Module):
    """A reservoir sample: each image taught is as likely to be here, until `keep` makes room."""

    images: Tensor
    labels: Tensor
    seen: Tensor

    def __init__(self, room: int, size: int) -> None:
        super().__init__()
        self.room = room
        self.register_buffer("images", torch.empty(0, size, size, 3, dtype=torch.uint8))
        self.register_buffer("labels", torch.empty(0, dtype=torch.long))
        self.register_buffer("seen", torch.tensor(0))

    def _apply(self, fn: Any, recurse: bool = True) -> "StoredImages":
        return self  # they are read like any image, so they stay off the GPU

    def keep(self, classes: list[int]) -> None:
        kept, self.labels = rows_of_classes(self.labels, classes)
        self.images = self.images[kept]

    def restored(self, classes: int) -> None:
        if not set(self.labels.tolist()) <= set(range(classes)) or self.seen < len(self.labels):
            raise ValueError("its stored images do not match its classes")

    def bytes_with(self, more: int) -> int:
        """The bytes of the stored images, once so many more have been offered."""
        return min(self.room, len(self.labels) + more) * self.images.shape[1:].numel()

    def add(
        self,
        labels: Sequence[int],
        read: Callable[[Iterable[int]], Iterable[Pixels]],
        rng: np.random.Generator,
    ) -> None:
        """Offer a task's images. `read` is asked only for those that stay."""
        count = len(self.labels)
        seen = int(self.seen)
        entering: dict[int, int] = {}  # the task's image that takes each slot
        for image in range(len(labels)):
            if count < self.room:
                entering[count] = image
                count += 1
                continue
            slot = int(rng.integers(seen + image + 1))
            if slot < self.room:
                entering[slot] = image
        images = self.images.new_empty(count, *self.images.shape[1:])
        numbers = self.labels.new_empty(count)
        images[: len(self.images)] = self.images
        numbers[: len(self.labels)] = self.labels
        for (slot, image), pixels in zip(entering.items(), read(entering.values()), strict=True):
            images.numpy()[slot] = pixels
            numbers[slot] = labels[image]
        self.images = images
        self.labels = numbers
        self.seen = self.seen + len(labels)  # not in place, since copies share the tensor
