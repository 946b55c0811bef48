"""The papers' "FLOPs": multiply-adds of plain dense passes, whatever we save."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from everlearn.backbone.vit import LastBlock, ViT


class Tally:
    """Watches which tokens and prefixes reach each block, also in copies of the ViT.

    A backward pass counts as the forward one did, or as two where the block's weights train.
    """

    def __init__(self, vit: ViT) -> None:
        self.multiply_adds, shape, lock = 0, vit.shape, threading.Lock()
        tracker = ModuleTracker()

        def count(block: nn.Module, inputs: tuple[Tensor, Tensor | None], output: Tensor) -> None:
            (images, entering, _), prefix = inputs[0].shape, inputs[1]
            keys = entering + (0 if prefix is None else prefix.shape[1] // 2)
            last = isinstance(block, LastBlock)
            leaving = entering if last else output.shape[1]
            attention = entering * (4 * shape.width + 2 * keys)
            embedding = shape.patches * 3 * shape.patch**2 if last else 0  # once for each pass
            forward = shape.width * (attention + 2 * leaving * shape.hidden + embedding)
            passes = 0 if tracker.is_bw else 1  # a block that is recomputed was counted before
            if torch.is_grad_enabled() and (output[0] if last else output).requires_grad:
                passes += 1 + next(block.parameters()).requires_grad
            with lock:  # lanes run at once
                self.multiply_adds += passes * images * forward

        self._hooks = [each.register_forward_hook(count) for each in (*vit.blocks, vit.last_block)]

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()


def dense_multiply_adds(vit: ViT, work: Callable[[], object]) -> int:
    tally = Tally(vit)
    try:
        work()
    finally:
        tally.stop()
    return tally.multiply_adds
