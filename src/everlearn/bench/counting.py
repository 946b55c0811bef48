"""The papers' measure of inference: multiply-adds of plain dense passes, whatever we save."""

from collections.abc import Callable

from torch import Tensor, nn

from everlearn.backbone.vit import LastBlock, ViT


def dense_multiply_adds(vit: ViT, predict_one: Callable[[], object]) -> int:
    """Watch which tokens and prefixes reach each block, and count its matrix products in full."""
    shape, counts = vit.shape, []

    def count(block: nn.Module, inputs: tuple[Tensor, Tensor | None], output: Tensor) -> None:
        entering, prefix = inputs[0].shape[1], inputs[1]
        keys = entering + (0 if prefix is None else prefix.shape[1] // 2)
        last = isinstance(block, LastBlock)
        leaving = entering if last else output.shape[1]
        attention = entering * (4 * shape.width + 2 * keys)
        embedding = shape.patches * 3 * shape.patch**2 if last else 0  # once for each pass
        counts.append(shape.width * (attention + 2 * leaving * shape.hidden + embedding))

    hooks = [block.register_forward_hook(count) for block in (*vit.blocks, vit.last_block)]
    try:
        predict_one()
    finally:
        for hook in hooks:
            hook.remove()
    return sum(counts)
