"""The frozen ViT as an ONNX graph. The one in `train/vit.py` is what it is tested against."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from everlearn.encoders.architecture import block_names
from everlearn.encoders.builder import ORT_DOMAIN, Graph, Value
from everlearn.encoders.int8 import LEAST_PEAK_AFTER_GELU, ZERO, ZERO_AFTER_GELU, weight_levels
from everlearn.encoders.weights import Weights, finite
from everlearn.model.arrays import Floats
from everlearn.model.card import Pool

MID_GREY = 128

Multiplier = Callable[[Floats, Floats], Value]
"""Multiplies some rows by a layer's weight [O, I], and adds its bias."""


class Encoded(NamedTuple):
    tokens: Value
    """[B, P + G, D], the pooled tokens and then the places."""
    patch_scores: Value
    """[B, N]: the attention that a patch gets from all heads, times its value's length."""


class ViTGraph:
    """Adds a ViT to a graph in standard operators, for a batch of any size.

    In int8, the embedding, the first block, the norms and the sums stay in float32. So does the
    class token's row of the last block.
    """

    def __init__(self, graph: Graph, weights: Weights, *, int8: bool) -> None:
        assert weights.read is not None
        self.graph = graph
        self.shape = weights.shape
        self.normalisation = weights.normalisation
        self.read = weights.read
        self.int8 = int8

    def __call__(self, images: Value, prefixes: Value | None, prompted_blocks: int) -> Encoded:
        """Bytes [B, size, size, 3], and the first blocks' keys and values [blocks, 2, L/2, D]."""
        *blocks, last = block_names(self.shape)

        def prefix(index: int) -> Value | None:
            if prefixes is None or index >= prompted_blocks:
                return None
            return prefixes.op("Gather", np.array(index, np.int64), axis=0)

        after = [self._embed(images)]  # the tokens after each number of blocks
        for index, block in enumerate(blocks):
            after.append(self.block(block, after[-1], prefix(index)))
        token, attention, scores = self._last_block(last, after[-1], prefix(len(blocks)))
        pooled = [self._pool(each, after[each.after], attention) for each in self.shape.pools]
        if self.shape.places:
            pooled.append(self._places(after[self.shape.places_after]))
        return Encoded(self.graph.op("Concat", self._norm("norm", token), *pooled, axis=1), scores)

    def _pool(self, pool: Pool, tokens: Value, attention: Value) -> Value:
        """[B, T, D] and the attention to each patch [B, 1, N] -> [B, 1, D]"""
        side = self.shape.grid
        squares = ((np.arange(side, dtype=np.float32) + 0.5) / side - 0.5) ** 2
        squared_radii = (squares[:, None] + squares).reshape(1, 1, -1)
        window = np.exp(-squared_radii / (2 * (pool.sigma or math.inf) ** 2))
        if pool.attended:
            weights = (attention + 1e-12) * window
            weights = weights / weights.sum(2, keepdims=True)
        else:
            # Left as an array, which each product stores anew. OpenCV 4 crashes on the sum of a
            # constant, and refuses one that is the left side of two products.
            weights = window / window.sum()
        patches = tokens[:, self.shape.special :]
        mean = self.graph.op("MatMul", weights, patches)
        if pool.statistic == "mean":
            return mean
        variance = self.graph.op("MatMul", weights, (patches - mean) ** 2)
        return (variance + 1e-12) ** 0.5

    def _places(self, tokens: Value) -> Value:
        """[B, T, D] -> [B, G, D]"""
        patches = tokens[:, self.shape.special :]
        directions = patches / ((patches * patches).sum(2, keepdims=True) + 1e-12) ** 0.5
        return self.graph.op("MatMul", self.shape.place_weights()[None], directions)

    def _embed(self, images: Value) -> Value:
        """Bytes [B, size, size, 3] -> tokens [B, S + N, D]"""
        shape = self.shape
        side = shape.grid
        mean, std = 255 * np.array([self.normalisation.mean, self.normalisation.std], np.float32)
        # The weights take up the normalisation and the pixels' order, which would each be a pass.
        weight = self.read("embed.projection.weight").reshape(shape.width, 3, -1) / std[:, None]
        bias = self.read("embed.projection.bias") + weight.sum(axis=2) @ (MID_GREY - mean)
        # Cast first, since TensorRT allows bytes only as a graph's input or output.
        pixels = images.op("Cast", to=TensorProto.FLOAT) - MID_GREY
        grid = pixels.reshape(0, side, shape.patch, side, 3 * shape.patch).transpose(0, 1, 3, 2, 4)
        patches = grid.reshape(0, shape.patches, -1)
        embedded = patches @ weight.transpose(2, 1, 0).reshape(-1, shape.width) + bias
        # The special tokens start as rows of zeros, so that one sum adds them and the positions.
        padded = embedded.op("Pad", [0, shape.special, 0, 0, 0, 0])
        return padded + np.concatenate([self.read("embed.special"), self.read("embed.positions")])

    def block(self, name: str, tokens: Value, prefix: Value | None) -> Value:
        """One full block: tokens [B, T, D] and any prefix [2, L/2, D] -> tokens [B, T, D]."""
        int8 = self.int8 and name != block_names(self.shape)[0]
        normed = self._norm(f"{name}.attention_norm", tokens)
        projected = self._linears(normed, name, "query", "key", "value", int8=int8)
        mixed = self._mixed(*_prefixed(projected, prefix))
        [output] = self._linears(mixed, name, "output", int8=int8)
        return self._mlp(name, tokens + output, int8=int8)

    def _last_block(self, name: str, tokens: Value, prefix: Value | None) -> tuple[Value, ...]:
        """The class token [B, 1, D], its attention [B, 1, N] and the patch scores [B, N].

        Nothing reads the other rows, so they are not worked out.
        """
        first_patch = -self.shape.patches  # from the end, as a prefix may come before them
        normed = self._norm(f"{name}.attention_norm", tokens)
        [query] = self._linears(normed[:, :1], name, "query", int8=False)
        keys, values = self._linears(normed, name, "key", "value", int8=self.int8)
        mixed, attention = self._attend(*_prefixed([query, keys, values], prefix))
        [output] = self._linears(mixed, name, "output", int8=False)
        token = self._mlp(name, tokens[:, :1] + output, int8=False)
        lengths = (values * values).sum(2, keepdims=False)[:, first_patch:] ** 0.5
        attention = attention.sum(1, keepdims=False)[:, :, first_patch:]
        return token, attention, attention.reshape(0, -1) * lengths

    def _mixed(self, *projected: Value) -> Value:
        return self._attend(*projected)[0]

    def _attend(self, *projected: Value) -> tuple[Value, Value]:
        """Queries, keys and values -> the mixed values [B, T, D], and attention [B, H, T, keys]."""
        heads = self.shape.heads
        head_width = self.shape.width // heads
        queries, keys, values = (each.reshape(0, 0, heads, head_width) for each in projected)
        logits = queries.transpose(0, 2, 1, 3) @ keys.transpose(0, 2, 3, 1)
        attention = (logits * head_width**-0.5).op("Softmax", axis=-1)
        mixed = (attention @ values.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)
        return mixed.reshape(0, 0, self.shape.width), attention

    def _mlp(self, name: str, tokens: Value, *, int8: bool) -> Value:
        [hidden] = self._linears(self._norm(f"{name}.mlp_norm", tokens), name, "expand", int8=int8)
        hidden = self._gelu(hidden, int8=int8)
        [output] = self._linears(hidden, name, "contract", int8=int8, zero=ZERO_AFTER_GELU)
        return tokens + output

    def _gelu(self, rows: Value, *, int8: bool) -> Value:
        # GELU and LayerNorm are spelled out in the forms that runtimes know how to fuse.
        return rows * ((rows / math.sqrt(2)).op("Erf") + 1) * 0.5

    def _norm(self, name: str, rows: Value) -> Value:
        weight, bias = self.read(f"{name}.weight"), self.read(f"{name}.bias")
        eps = self.shape.eps
        if self.graph.opset >= 17:
            return rows.op("LayerNormalization", weight, bias, epsilon=eps)
        centred = rows - rows.mean(-1, keepdims=True)
        return centred / ((centred**2).mean(-1, keepdims=True) + eps) ** 0.5 * weight + bias

    def _linears(
        self, rows: Value, block: str, *layers: str, int8: bool, zero: int = ZERO
    ) -> list[Value]:
        """The output of each of those layers. In int8, the rows are rounded once for all."""
        weights = (
            (self.read(f"{block}.{layer}.weight"), self.read(f"{block}.{layer}.bias"))
            for layer in layers
        )
        if not int8:
            return [rows @ weight.T + bias for weight, bias in weights]
        multiply = self._int8_multiplier(rows, zero)
        return [multiply(weight, bias) for weight, bias in weights]

    def _int8_multiplier(self, rows: Value, zero: int) -> Multiplier:
        """With a scale for each token, so that no image depends on its batch."""
        if zero == ZERO:
            peaks = rows.op("Abs").max(-1, keepdims=True).op("Max", 1e-30)
        else:
            peaks = rows.max(-1, keepdims=True).op("Max", LEAST_PEAK_AFTER_GELU)
        offset = self.graph.constant(np.array(zero, np.uint8))
        step = 1 / (255 - zero)
        rounded = (rows * peaks.op("Reciprocal")).op("QuantizeLinear", step, offset)
        return lambda weight, bias: self._product(rounded, step, offset, weight) * peaks + bias

    def _product(self, rounded: Value, step: float, offset: Value, weight: Floats) -> Value:
        levels, scales = weight_levels(weight)
        sums = rounded.op("MatMulInteger", levels.T, offset).op("Cast", to=TensorProto.FLOAT)
        return sums * (scales * step)


class FusedViTGraph(ViTGraph):
    """Adds a ViT with ONNX Runtime's own fused operators, for one image at a time."""

    def __init__(self, graph: Graph, weights: Weights, *, int8: bool) -> None:
        super().__init__(graph, weights, int8=int8)
        if int8:  # its quantiser turns NaN into a number, so the outputs would not show it
            read = self.read
            self.read = lambda name: finite(read(name))

    def _mixed(self, *projected: Value) -> Value:
        return self.graph.op(
            "MultiHeadAttention", *projected, num_heads=self.shape.heads, domain=ORT_DOMAIN
        )

    def _gelu(self, rows: Value, *, int8: bool) -> Value:
        # The approximation by tanh is off by far less than the rounding that follows.
        return rows.op("FastGelu" if int8 else "Gelu", domain=ORT_DOMAIN)

    def _int8_multiplier(self, rows: Value, zero: int) -> Multiplier:
        # The fused operator has one scale for all tokens. After GELU a few can be far larger than
        # the rest, which takes ViT-Ti's class token to a cosine of 0.94.
        if zero == ZERO_AFTER_GELU:
            return super()._int8_multiplier(rows, zero)
        rounded, step, offset = self.graph.ops("DynamicQuantizeLinear", [rows], {}, outputs=3)
        return lambda weight, bias: self._product(rounded, step, offset, weight, bias)

    def _product(
        self, rounded: Value, step: float | Value, offset: Value, weight: Floats, *bias: Floats
    ) -> Value:
        levels, scales = weight_levels(weight)
        zeros = np.zeros(len(scales), np.int8)
        inputs = (levels.T, step, scales, offset, zeros, *bias)
        return rounded.op("MatMulIntegerToFloat", *inputs, domain=ORT_DOMAIN)


def _prefixed(projected: list[Value], prefix: Value | None) -> list[Value]:
    """Queries, keys and values, with the prefix's halves [2, L/2, D] before the last two."""
    if prefix is None:
        return projected
    queries, keys, values = projected
    batch = keys.op("Shape")[:1,].op("Concat", [1, 1], axis=0)  # the shape [B, 1, 1]
    keys = prefix[:1,].op("Expand", batch).op("Concat", keys, axis=1)
    values = prefix[1:,].op("Expand", batch).op("Concat", values, axis=1)
    return [queries, keys, values]
