"""The papers' "FLOPs": multiply-adds of plain dense passes, whatever we save."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from everlearn.encoders.encoder import Encoder, OnnxEncoder


@contextmanager
def counting(encoder: Encoder) -> Iterator[Callable[[], int]]:
    """Gives a function that says how many there have been so far, also in copies of the encoder."""
    with (_on_onnx if isinstance(encoder, OnnxEncoder) else _on_torch)(encoder) as total:
        yield total


def dense_multiply_adds(encoder: Encoder, view: Any) -> int:
    """Of one image. `attend` never replays a CUDA graph, which would run no hooks."""
    with counting(encoder) as total:
        encoder.attend(view)
        return total()


@contextmanager
def _on_onnx(encoder: Any) -> Iterator[Callable[[], int]]:
    shape, before = encoder.shape, Counter(encoder.passes)

    def of_pass(length: int) -> int:
        prefixes = [length * (block < len(encoder.prefixes)) for block in range(shape.depth)]
        dense = {"entering": shape.tokens, "leaving": shape.tokens}
        return shape.embedding_multiply_adds + sum(
            shape.multiply_adds(**dense, prefix=at) for at in prefixes
        )

    yield lambda: sum(
        of_pass(at) * count for at, count in (Counter(encoder.passes) - before).items()
    )


@contextmanager
def _on_torch(encoder: Any) -> Iterator[Callable[[], int]]:
    """A backward pass counts as the forward one did, or as two where the block's weights train."""
    import torch
    from torch.utils.module_tracker import ModuleTracker

    vit, shape, total = encoder.vit, encoder.vit.shape, 0
    lock, tracker = threading.Lock(), ModuleTracker()

    def count(block: Any, inputs: tuple[Any, ...], output: Any) -> None:
        nonlocal total
        (images, entering, _), prefix, last = inputs[0].shape, inputs[1], isinstance(output, tuple)
        forward = last * shape.embedding_multiply_adds + shape.multiply_adds(
            entering=entering,
            leaving=entering if last else output.shape[1],
            prefix=0 if prefix is None else prefix.shape[1],
        )
        passes = 0 if tracker.is_bw else 1  # a block that is recomputed was counted before
        if torch.is_grad_enabled() and (output[0] if last else output).requires_grad:
            passes += 1 + next(block.parameters()).requires_grad
        with lock:  # lanes run at once
            total += passes * images * forward

    hooks = [each.register_forward_hook(count) for each in (*vit.blocks, vit.last_block)]
    try:
        yield lambda: total
    finally:
        for hook in hooks:
            hook.remove()
