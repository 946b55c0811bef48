"""The shape of a Vision Transformer.

Shapes, here and throughout the package:
    B images     T tokens    N patches    S special tokens (class, distillation, registers)
    D width      H heads     L prefix length (L/2 keys, then L/2 values)
    C classes    M components of a prompt pool             K patches kept
    F features that a head reads                           V views of an image
    P pooled tokens: the class token, then one for each `Pool` of the patches
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Pool:
    """A summary of the patches, which a statistics head joins to the class token."""

    after: int
    """How many blocks they have passed."""
    statistic: Literal["mean", "deviation"]
    length: float
    """That it is scaled to, where the class token has length 1."""
    sigma: float | None = None
    """Of a Gaussian that weights patches towards the centre, as a share of the side."""
    attended: bool = False
    """Whether they are also weighted by the class token's attention in the last block."""


def usual_pools(depth: int) -> tuple[Pool, ...]:
    # Colour and texture show in earlier blocks. Attention finds the object wherever it is, and of
    # several things the one in the middle is usually meant. These vary less between images than
    # class tokens do, so at length 1 shrinkage would drown them.
    return (
        Pool(depth // 3, "mean", length=2.0, sigma=0.3, attended=True),
        Pool(3 * depth // 4, "mean", length=2.0, sigma=0.3, attended=True),
        Pool(depth - 1, "deviation", length=4.0, sigma=0.2),
    )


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
    pools: tuple[Pool, ...] = ()

    @property
    def patches(self) -> int:
        return (self.size // self.patch) ** 2

    @property
    def tokens(self) -> int:
        return self.special + self.patches

    @property
    def block_weights(self) -> int:
        return self.width * (4 * self.width + 2 * self.hidden)

    def multiply_adds(self, *, entering: int, leaving: int, prefix: int) -> int:
        """Of one dense block for one image, as the papers count them."""
        attention = entering * (4 * self.width + 2 * (entering + prefix // 2))
        return self.width * (attention + 2 * leaving * self.hidden)

    @property
    def embedding_multiply_adds(self) -> int:
        return self.width * self.patches * 3 * self.patch**2
