"""The shape of a Vision Transformer.

Shapes, here and throughout the package:
    B images     T tokens    N patches    S special tokens (class, distillation, registers)
    D width      H heads     L prefix length (L/2 keys, then L/2 values)
    C classes    M components of a prompt pool             K patches kept
    F features that a head reads                           V views of an image
    P pooled tokens: the class token, then the mean patch after each of some blocks
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    size: int
    patch: int
    width: int
    depth: int
    heads: int
    hidden: int
    special: int = 1
    eps: float = 1e-6
    layer_scale: bool = False
    """Whether it is kept apart. It is folded into the layer before it, unless the ViT trains."""
    pooled_after: tuple[int, ...] = ()
    """After how many blocks each mean patch is taken."""

    @property
    def patches(self) -> int:
        return (self.size // self.patch) ** 2

    @property
    def tokens(self) -> int:
        return self.special + self.patches

    def multiply_adds(self, *, entering: int, leaving: int, prefix: int) -> int:
        """Of one dense block for one image, as the papers count them."""
        attention = entering * (4 * self.width + 2 * (entering + prefix // 2))
        return self.width * (attention + 2 * leaving * self.hidden)

    @property
    def embedding_multiply_adds(self) -> int:
        return self.width * self.patches * 3 * self.patch**2
