"""The Vision Transformer in torch. `encoders/architecture.py` has the legend of shapes."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from everlearn.encoders.architecture import Architecture
from everlearn.encoders.weights import Weights
from everlearn.model.card import Pool

Prefixes = Callable[[int, Tensor], Tensor | None]
"""A block's index and the tokens entering it [B, T, D] -> its prefix [B, L, D], if it has one."""


def no_prefixes(block: int, tokens: Tensor) -> None:
    """The `Prefixes` of a plain pass."""


class Matches(NamedTuple):
    """Which tokens merge. `kept` and `sources` index the even tokens, and `targets` the odd."""

    kept: Tensor
    sources: Tensor
    targets: Tensor


def best_matches(keys: Tensor, pairs: int) -> Matches:
    """Keys [B, T, E] -> the best pairs of an even and an odd token. Token 0 is in none."""
    units = F.normalize(keys, dim=-1)
    similarities, partners = (units[:, ::2] @ units[:, 1::2].mT).max(dim=-1)
    similarities[:, 0] = -torch.inf
    order = similarities.argsort(dim=-1, descending=True, stable=True)
    pairs = min(pairs, (int(keys.shape[1]) - 1) // 2)
    sources, kept = order[:, :pairs], order[:, pairs:]
    return Matches(kept.sort().values, sources, partners.gather(1, sources))


def sum_matched(rows: Tensor, matches: Matches) -> Tensor:
    """[B, T, E] -> the even rows that are left, then the odd ones plus their matches."""
    even, odd = rows[:, ::2], rows[:, 1::2]
    # Indexing, because `gather` would keep all the rows for the backward pass.
    images = torch.arange(rows.shape[0], device=rows.device)[:, None]
    # A product, as `scatter_add` sums in no fixed order on a GPU.
    takes = torch.arange(odd.shape[1], device=rows.device)[:, None] == matches.targets[:, None]
    odd = odd.baddbmm(takes.to(rows), even[images, matches.sources])
    return torch.cat([even[images, matches.kept], odd], dim=1)


class TokenMerger:
    """One block's token merging (Bolya et al., ICLR 2023), between its attention and its MLP.

    It keeps its first matches, so that a recomputed block repeats them.
    """

    def __init__(self, pairs: int, sizes: Tensor) -> None:
        self.pairs = pairs
        self.sizes = sizes
        """[B, T], how many tokens each of those entering the block stands for."""
        self.matches: Matches | None = None

    def match(self, keys: Tensor) -> None:
        """Choose the most similar pairs, by the tokens' keys [B, H, T, D/H]."""
        if self.matches is None:
            self.matches = best_matches(keys.detach().float().mean(dim=1), self.pairs)
            self.merged_sizes = sum_matched(self.sizes[..., None], self.matches)

    def __call__(self, tokens: Tensor) -> Tensor:
        """[B, T, D] -> fewer tokens, each the weighted mean of those that it joins."""
        assert self.matches is not None
        return sum_matched(tokens * self.sizes[..., None], self.matches) / self.merged_sizes

    def following(self) -> "TokenMerger":
        """The merger for the next block."""
        return TokenMerger(self.pairs, self.merged_sizes[..., 0])


def with_epilogue(products: Tensor, *, gelu: bool, residual: Tensor | None) -> Tensor:
    """Apply what may follow a linear layer. Layers do so themselves, as a faster one fuses it."""
    products = F.gelu(products) if gelu else products
    return products if residual is None else residual + products


class ViTLinear(nn.Linear):
    """A linear layer with an epilogue, and a LayerScale of its own in a ViT that trains.

    Folded into the weights, a small scale would make each update too large.
    """

    def __init__(self, inputs: int, outputs: int, *, layer_scale: bool = False) -> None:
        super().__init__(inputs, outputs)
        self.scale = nn.Parameter(torch.empty(outputs)) if layer_scale else None

    def reset_parameters(self) -> None:
        """Left unset for a checkpoint to fill. On torch 2.5, drawing them would import sympy."""

    def forward(
        self, rows: Tensor, *, gelu: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        products = super().forward(rows)
        products = products if self.scale is None else products * self.scale
        return with_epilogue(products, gelu=gelu, residual=residual)


class Embedding(nn.Module):
    """Normalised pixels [B, 3, size, size] -> tokens [B, S + N, D], positions added."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.patch = shape.patch
        # Patches do not overlap, so a product does the work without loading convolution kernels.
        self.projection = ViTLinear(3 * shape.patch**2, shape.width)
        self.special = nn.Parameter(torch.empty(shape.special, shape.width))
        self.positions = nn.Parameter(torch.empty(shape.patches, shape.width))

    def forward(self, pixels: Tensor) -> Tensor:
        grid = pixels.unflatten(3, (-1, self.patch)).unflatten(2, (-1, self.patch))
        patches = grid.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
        special = self.special.expand(pixels.shape[0], -1, -1)
        return torch.cat([special, self.projection(patches) + self.positions], dim=1)


def split_heads(tokens: Tensor, heads: int) -> Tensor:
    """[B, T, D] -> [B, H, T, D/H]"""
    return tokens.unflatten(-1, (heads, -1)).transpose(1, 2)


def attend(
    projected: Iterable[Tensor],
    heads: int,
    prefix: Tensor | None,
    merger: TokenMerger | None = None,
) -> Tensor:
    """Queries, keys and values, each [B, T, D] -> the mixed values [B, T, D]."""
    queries, keys, values = projected
    if merger is not None:
        merger.match(split_heads(keys, heads))
    if prefix is not None:
        prefix_keys, prefix_values = prefix.to(keys).chunk(2, dim=1)
        keys = torch.cat([prefix_keys, keys], dim=1)
        values = torch.cat([prefix_values, values], dim=1)
    bias = None
    if merger is not None:
        # A merged token draws the attention of all those that it stands for.
        log_sizes = merger.sizes.log().to(keys)
        prefix_length = keys.shape[1] - queries.shape[1]
        bias = F.pad(log_sizes, (prefix_length, 0))[:, None, None]
    mixed = F.scaled_dot_product_attention(
        split_heads(queries, heads), split_heads(keys, heads), split_heads(values, heads), bias
    )
    return mixed.transpose(1, 2).flatten(2)


class BlockLayers(nn.Module):
    """The weights of a transformer block."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.heads = shape.heads
        self.attention_norm = nn.LayerNorm(shape.width, shape.eps)
        # Apart rather than fused: attention saves its query for the backward pass, and a view of a
        # fused output would keep the keys and values alive beside their prefixed copies.
        self.query = ViTLinear(shape.width, shape.width)
        self.key = ViTLinear(shape.width, shape.width)
        self.value = ViTLinear(shape.width, shape.width)
        self.output = ViTLinear(shape.width, shape.width, layer_scale=shape.layer_scale)
        self.mlp_norm = nn.LayerNorm(shape.width, shape.eps)
        self.expand = ViTLinear(shape.width, shape.hidden)
        self.contract = ViTLinear(shape.hidden, shape.width, layer_scale=shape.layer_scale)

    def mlp(self, tokens: Tensor) -> Tensor:
        return self.contract(self.expand(self.mlp_norm(tokens), gelu=True), residual=tokens)


class Block(BlockLayers):
    """Tokens [B, T, D] and an optional prefix [B, L, D] -> tokens [B, T, D].

    `linear.py` swaps its linear layers for faster ones, and may join the first three as `qkv`.
    """

    def __init__(self, shape: Architecture) -> None:
        super().__init__(shape)
        self.qkv: nn.Module | None = None

    def forward(self, tokens: Tensor, prefix: Tensor | None, merger: TokenMerger | None) -> Tensor:
        mixed = attend(self._projected(tokens, prefix), self.heads, prefix, merger)
        tokens = self.output(mixed, residual=tokens)
        del mixed
        return self.mlp(tokens if merger is None else merger(tokens))

    def _projected(self, tokens: Tensor, prefix: Tensor | None) -> Iterator[Tensor]:
        """The queries, keys and values.

        They are yielded, so that nothing here keeps them alive beside their prefixed copies.
        """
        normed = self.attention_norm(tokens)
        if self.qkv is None:
            yield from (layer(normed) for layer in (self.query, self.key, self.value))
        else:
            queries, keys, values = self.qkv(normed).chunk(3, dim=-1)
            yield from (queries if prefix is None else queries.contiguous(), keys, values)


class LastBlock(BlockLayers):
    """A block that works out the class token's row alone, since nothing reads the others.

    With one query, no token needs projecting: q·(Wx + b) = (Wᵀq)·x + q·b folds the keys'
    projection into the query, and the values' is applied after the tokens are mixed.
    Returns the class token [B, D] and its attention to each token [B, H, T].
    """

    def __init__(self, shape: Architecture) -> None:
        super().__init__(shape)
        self.product: Callable[[Tensor, Tensor], Tensor] = torch.matmul

    def forward(
        self, tokens: Tensor, prefix: Tensor | None, merger: TokenMerger | None
    ) -> tuple[Tensor, Tensor]:
        normed = self.attention_norm(tokens)
        split = (self.heads, -1)
        query = self.query(normed[:, 0]).unflatten(-1, split)
        query = query * query.shape[-1] ** -0.5
        folded = torch.einsum("bhe,hed->bhd", query, self.key.weight.unflatten(0, split))
        offset = (query * self.key.bias.unflatten(0, split)).sum(-1, keepdim=True)
        logits = self.product(folded, normed.transpose(1, 2)) + offset
        if merger is not None:  # the class token never merges, so only the sizes matter here
            logits = logits + merger.sizes.log()[:, None]
        if prefix is None:
            attention = logits.softmax(-1)
            mixed = self.mix_values(attention, normed)
        else:
            keys, values = split_heads(prefix, self.heads).chunk(2, dim=2)
            logits = torch.cat([torch.einsum("bhe,bhle->bhl", query, keys), logits], dim=-1)
            # Sliced, as torch exports `tensor_split` wrongly.
            shares = logits.softmax(-1)
            length = keys.shape[2]
            to_prefix, attention = shares[..., :length], shares[..., length:]
            mixed = self.mix_values(attention, normed)
            mixed = mixed + torch.einsum("bhl,bhle->bhe", to_prefix, values)
        token = tokens[:, 0] + self.output(mixed.flatten(1))
        return self.mlp(token), attention

    def mix_values(self, attention: Tensor, normed: Tensor) -> Tensor:
        """[B, H, T] and [B, T, D] -> [B, H, D/H]"""
        split = (self.heads, -1)
        weight, bias = self.value.weight.unflatten(0, split), self.value.bias.unflatten(0, split)
        mixed = torch.einsum("bhd,hed->bhe", self.product(attention, normed), weight)
        return mixed + attention.sum(-1, keepdim=True) * bias


@dataclass(frozen=True)
class Encoding:
    """The named outputs of a pass. The patch scores cost nothing until they are read."""

    class_token: Tensor
    """[B, D], after the final LayerNorm."""
    unnormed: Tensor
    """[B, D], the class token before it."""
    pools: Sequence[Tensor]
    """[B, 1, D] each."""
    patches: Tensor
    """[B, N, D], as they enter the last block."""
    attention: Tensor
    """[B, H, N], the class token's attention to the patches in the last block."""
    last_block: LastBlock
    for_places: Tensor | None
    """[B, N, D], the patches that places are made of, unless some were merged."""

    @property
    def pooled(self) -> Tensor:
        """[B, P, D]"""
        return torch.cat([self.class_token[:, None], *self.pools], dim=1)

    @property
    def patch_scores(self) -> Tensor:
        """[B, N]: the attention that a patch gets from all heads, times its value's length."""
        values = self.last_block.value(self.last_block.attention_norm(self.patches))
        return self.attention.sum(dim=1) * torch.linalg.vector_norm(values, dim=-1)


class ViT(nn.Module):
    """Embedded tokens [B, T, D] -> an `Encoding`.

    `embed` is a step of its own, so that passes can share it and drop patches after it.
    """

    def __init__(
        self,
        shape: Architecture,
        *,
        embed: Embedding,
        blocks: Sequence[nn.Module],
        last_block: LastBlock,
        norm: nn.LayerNorm,
    ) -> None:
        super().__init__()
        self.shape = shape
        self.embed = embed
        self.blocks = nn.ModuleList(blocks)
        self.last_block = last_block
        self.norm = norm

    @classmethod
    def unfilled(cls, shape: Architecture) -> "ViT":
        """A frozen ViT whose weights are yet to be set."""
        vit = cls(
            shape,
            embed=Embedding(shape),
            blocks=[Block(shape) for _ in range(shape.depth - 1)],
            last_block=LastBlock(shape),
            norm=nn.LayerNorm(shape.width, shape.eps),
        )
        return vit.float().requires_grad_(False)

    @classmethod
    def of(cls, weights: Weights) -> "ViT":
        """A frozen ViT with these weights."""
        assert weights.read is not None
        with torch.device("meta"):
            vit = cls.unfilled(weights.shape)
        # Copied into memory of torch's own, which is aligned for its kernels.
        tensors = {name: torch.from_numpy(weights.read(name)).clone() for name in vit.state_dict()}
        vit.load_state_dict(tensors, assign=True)
        return vit

    def with_blocks(self, wrap: Callable[[Any], nn.Module]) -> "ViT":
        """A ViT on the same weights, with each full block run by `wrap(block)`."""
        blocks = [wrap(block) for block in self.blocks]
        return ViT(
            self.shape, embed=self.embed, blocks=blocks, last_block=self.last_block, norm=self.norm
        )

    def forward(
        self,
        tokens: Tensor,
        prefixes: Prefixes = no_prefixes,
        joining: Mapping[int, Tensor] | None = None,
        merger: TokenMerger | None = None,
    ) -> Encoding:
        """`joining` has tokens [B, J, D] that enter behind the class token, by block index."""
        # Merging leaves only the class token in its place.
        first_patch = self.shape.special if merger is None else 1
        wanted = {pool.after for pool in self.shape.pools}
        if has_places := self.shape.places and merger is None:
            wanted.add(self.shape.places_after)
        patches_after: dict[int, Tensor] = {}
        for index in range(self.shape.depth):
            if joining and index in joining:
                tokens = torch.cat([tokens[:, :1], joining[index], tokens[:, 1:]], dim=1)
                first_patch += joining[index].shape[1]
            if index in wanted:
                patches_after[index] = tokens[:, first_patch:]
            if index < len(self.blocks):
                tokens = self.blocks[index](tokens, prefixes(index, tokens), merger)
                merger = None if merger is None else merger.following()
        token, attention = self.last_block(tokens, prefixes(len(self.blocks), tokens), merger)
        patches = tokens[:, first_patch:]
        attention = attention[..., first_patch:]
        pools = [
            self._pool(pool, patches_after[pool.after], attention) for pool in self.shape.pools
        ]
        for_places = patches_after[self.shape.places_after] if has_places else None
        return Encoding(
            self.norm(token), token, pools, patches, attention, self.last_block, for_places
        )

    def _pool(self, pool: Pool, patches: Tensor, attention: Tensor) -> Tensor:
        """[B, N, D] -> [B, 1, D]. Patches that were dropped or merged have lost their places."""
        weights = torch.ones_like(patches[:, None, :, 0])
        if pool.sigma and patches.shape[1] == self.shape.patches:
            side = self.shape.grid
            offsets = (torch.arange(side, device=patches.device) + 0.5) / side - 0.5
            squares = offsets**2
            squared_radii = (squares[:, None] + squares).flatten().to(patches.dtype)
            weights = weights * (-squared_radii / (2 * pool.sigma**2)).exp()
        if pool.attended and patches.shape[1] == attention.shape[2]:
            weights = weights * (attention.sum(dim=1, keepdim=True) + 1e-12)
        weights = weights / weights.sum(dim=2, keepdim=True)
        mean = weights @ patches
        if pool.statistic == "mean":
            return mean
        variance = weights @ (patches - mean) ** 2
        return (variance + 1e-12) ** 0.5

    def class_token_after(self, blocks: int, tokens: Tensor) -> Tensor:
        """[B, D] from a plain pass cut short. Only the last block's goes through the final norm."""
        if blocks == self.shape.depth:
            return self(tokens).class_token
        for index in range(blocks):
            tokens = self.blocks[index](tokens, None, None)
        return tokens[:, 0].clone()


@contextmanager
def counting_multiply_adds(vit: ViT) -> Iterator[Callable[[], int]]:
    """Gives a function that says how many multiply-adds the ViT's passes have taken so far.

    They are counted as the papers do, as if every block were dense. A backward pass counts as its
    forward pass did, or twice that where the block's weights train.
    """
    from torch.utils.module_tracker import ModuleTracker

    shape = vit.shape
    tracker = ModuleTracker()
    lock = threading.Lock()
    total = 0

    def count(block: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        nonlocal total
        tokens, prefix, _ = inputs
        images, entering, _ = tokens.shape
        is_last = isinstance(block, LastBlock)
        result = output[0] if is_last else output
        forward = shape.block_multiply_adds(
            entering=entering,
            leaving=entering if is_last else result.shape[1],
            prefix=0 if prefix is None else prefix.shape[1],
        )
        if is_last:  # the papers count an embedding for each pass, though ours share one
            forward += shape.embedding_multiply_adds
        passes = 0 if tracker.is_bw else 1  # a block that is recomputed was counted before
        if torch.is_grad_enabled() and result.requires_grad:
            passes += 2 if next(block.parameters()).requires_grad else 1
        with lock:  # lanes run at once
            total += passes * images * forward

    hooks = [each.register_forward_hook(count) for each in (*vit.blocks, vit.last_block)]
    try:
        yield lambda: total
    finally:
        for hook in hooks:
            hook.remove()
