"""The shape of a Vision Transformer: its sizes, its tensors and its cost.

Shapes, here and throughout the package:
    B images     T tokens    N patches    S special tokens (class, distillation, registers)
    D width      H heads     L prefix length (L/2 keys, then L/2 values)
    C classes    M components of a prompt pool             K patches kept
    F features that a head reads                           V views of an image
    P pooled tokens: the class token, then one for each `Pool` of the patches
    G places, each a few neighbouring patches. An encoder gives their tokens after the pooled ones
"""

import math
from dataclasses import dataclass

import numpy as np

from everlearn.model.arrays import Floats
from everlearn.model.card import Pool

Shape = tuple[int, ...]

# Places lie two patches apart, unless that would leave fewer than this many along a side.
FEWEST_PLACES = 8


def usual_pools(depth: int) -> tuple[Pool, ...]:
    """The summaries of the patches that a new model joins to its class token."""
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
    """The side of an image, in pixels."""
    patch: int
    """The side of a patch, in pixels."""
    width: int
    depth: int
    heads: int
    hidden: int
    """The width within the MLP."""
    special: int = 1
    """The number of tokens that come before the patches."""
    eps: float = 1e-6
    layer_scale: bool = False
    """Whether LayerScale is kept apart. Unless the ViT trains, it is folded into the weights."""
    pools: tuple[Pool, ...] = ()

    @property
    def grid(self) -> int:
        """The number of patches along each side of an image."""
        return self.size // self.patch

    @property
    def patches(self) -> int:
        return self.grid**2

    @property
    def pooled_tokens(self) -> int:
        """P: the class token, and one for each pool."""
        return 1 + len(self.pools)

    @property
    def places(self) -> int:
        """G. Only a ViT that is read through pools has any."""
        return max(self.grid // 2, min(self.grid, FEWEST_PLACES)) ** 2 if self.pools else 0

    @property
    def places_after(self) -> int:
        """How many blocks the places' patches have passed. By then light matters little."""
        return 3 * self.depth // 4

    def place_weights(self) -> Floats:
        """[G, N]. A place averages the patches within two of its centre, which evens out noise."""
        side = math.isqrt(self.places)
        centres = (np.arange(side)[:, None] + 0.5) * self.grid / side
        along = np.maximum(2 - abs(np.arange(self.grid) + 0.5 - centres), 0)
        along /= along.sum(axis=1, keepdims=True)
        return np.kron(along, along).astype(np.float32)

    @property
    def tokens(self) -> int:
        return self.special + self.patches

    @property
    def block_weights(self) -> int:
        """The number of weights in one block's linear layers."""
        return self.width * (4 * self.width + 2 * self.hidden)

    def block_multiply_adds(self, *, entering: int, leaving: int, prefix: int) -> int:
        """The cost of one dense block for one image, as the papers count it.

        So many tokens enter its attention and leave its MLP, and its prefix has this length.
        """
        attention = entering * (4 * self.width + 2 * (entering + prefix // 2))
        return self.width * (attention + 2 * leaving * self.hidden)

    def merged_share(self, pairs: int) -> float:
        """The share of the blocks' input tokens that goes if each block merges so many pairs."""
        tokens = self.tokens
        entering = 0
        for _ in range(self.depth):
            entering += tokens
            tokens -= min(pairs, (tokens - 1) // 2)
        return 1 - entering / (self.depth * self.tokens)

    @property
    def embedding_multiply_adds(self) -> int:
        return self.width * self.patches * 3 * self.patch**2

    def pass_multiply_adds(self, *, prompted_blocks: int, prefix: int) -> int:
        """The cost of one image, where the first blocks each take a prefix of this length."""
        prefixes = [prefix] * prompted_blocks + [0] * (self.depth - prompted_blocks)
        return self.embedding_multiply_adds + sum(
            self.block_multiply_adds(entering=self.tokens, leaving=self.tokens, prefix=length)
            for length in prefixes
        )


def tensor_shapes(shape: Architecture) -> dict[str, Shape]:
    """Every tensor of the ViT. The last block has its own name, since less of it is worked out."""
    width, hidden = shape.width, shape.hidden
    layers = {"embed.projection": (width, 3 * shape.patch**2), "norm": (width,)}
    shapes: dict[str, Shape] = {
        "embed.special": (shape.special, width),
        "embed.positions": (shape.patches, width),
    }
    for block in block_names(shape):
        layers |= {f"{block}.{name}_norm": (width,) for name in ("attention", "mlp")}
        layers |= {
            f"{block}.{name}": (width, width) for name in ("query", "key", "value", "output")
        }
        layers |= {f"{block}.expand": (hidden, width), f"{block}.contract": (width, hidden)}
        if shape.layer_scale:
            shapes |= {f"{block}.{name}.scale": (width,) for name in ("output", "contract")}
    for name, weight in layers.items():
        shapes |= {f"{name}.weight": weight, f"{name}.bias": weight[:1]}
    return shapes


def block_names(shape: Architecture) -> list[str]:
    return [*(f"blocks.{index}" for index in range(shape.depth - 1)), "last_block"]
