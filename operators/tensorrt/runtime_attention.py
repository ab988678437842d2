"""ONNX Runtime's attention operators, without their caches."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from onnx import TensorProto

from operators.base import Builder, Case, Input, Node, Serves, Tensor, ints, require, weights
from operators.base.case import CaseInput
from operators.tensorrt import on
from operators.tensorrt.extents import count_to, extent, shaped, vector
from operators.tensorrt.runtime import FromRuntime, plus

_TOKENS = (2, 5, 8)
_PADDING = Input((2, 5), np.int32, values=ints(1, 1, 1, 0, 0, 0, 1, 1, 1, 1))
_LENGTHS = Input((2,), np.int32, values=ints(3, 5))
_NO_CACHE = "it uses a cache"


def _heads(b: Builder, x: Tensor, heads: int, width: int) -> Tensor:
    """(batch, tokens, width) as (batch, heads, tokens, width / heads)."""
    lengths: Sequence[Tensor | int] = x.dims[:2] if x.is_static else [0, 0]
    return b.transpose(shaped(b, x, [*lengths, heads, width // heads]), [0, 2, 1, 3])


def _allowed(b: Builder, mask: Tensor, keys: Tensor) -> Tensor:
    """Which scores a mask of any of ONNX Runtime's kinds leaves, to broadcast against (batch, heads, query, key)."""
    if mask.rank > 1:
        require(mask.rank <= 3, "its mask has rank 4")
        return b.unsqueeze(b.op("Greater", mask, 0), *range(1, 5 - mask.rank))
    # Each sample's end, and perhaps then each sample's start.
    batch, positions = extent(b, keys, 0), b.cast(count_to(b, extent(b, keys, 2)), mask.dtype)
    if mask.is_static and batch.is_constant:
        require(mask.size in (batch.array[0], 2 * batch.array[0]), "its mask lists packed sequences")
    padded = b.concat([mask, mask * 0], 0)
    ends, starts = (b.unsqueeze(b.op("Slice", padded, batch * i, batch * (i + 1)), 1, 2, 3) for i in range(2))
    return b.op("And", b.op("Less", positions, ends), b.op("GreaterOrEqual", positions, starts))


def _attend(node: Node, b: Builder, qkv: Sequence[Tensor], mask: Tensor | None, bias: Tensor | None) -> Tensor:
    queries, keys, values = qkv
    scores = plus(queries @ b.move_axis(keys, 2, 3) * (node.get("scale") or 1 / math.sqrt(keys.length(3))), bias)
    if mask is not None:
        filter_value = b.constant(max(node.get("mask_filter_value", -10000.0), _lowest(scores)), scores)
        scores = scores + b.op("Where", _allowed(b, mask, keys), 0, filter_value)
    if node.get("unidirectional"):
        rows, columns = count_to(b, extent(b, queries, 2), 1), count_to(b, extent(b, keys, 2))
        scores = scores + b.op("Where", b.op("Greater", columns, rows), b.constant(_lowest(scores), scores), 0)
    y = b.transpose(b.op("Softmax", scores, axis=-1) @ values, [0, 2, 1, 3])
    return shaped(b, y, [*(y.dims[:2] if y.is_static else [0, 0]), node["num_heads"] * values.length(3)])


def _lowest(like: Tensor) -> float:
    return float(np.finfo(np.float16 if like.dtype == TensorProto.FLOAT16 else np.float32).min)


class PackedAttention(FromRuntime):
    """One MatMul each for queries, keys and values, then softmax(q k / sqrt(d) + mask) v"""

    ops = ("Attention",)

    def generate(self) -> Iterator[Case]:
        packed: list[CaseInput] = [_TOKENS, weights(8, 24), weights(24)]
        text = """(float[N,L,8] x, float[8,24] w, float[24] c, int32[N] m) => (float[N,L,8] y) {
            y = com.microsoft.Attention<num_heads=2>(x, w, c, m)
        }"""
        yield Case(packed, num_heads=2).using(all_dla=True)
        yield from on(
            "8.5",
            Case([*packed, _PADDING], num_heads=2, unidirectional=1),
            Case([*packed, Input((4,), np.int32, values=ints(4, 5, 1, 0))], num_heads=4, scale=0.3),
            Case(
                [*packed, Input((2, 5, 5), np.int32, (0, 1)), None, (1, 2, 5, 5)], num_heads=2, mask_filter_value=-9.0
            ),
            Case([_TOKENS, weights(8, 14), weights(14), _LENGTHS], num_heads=2, qkv_hidden_sizes=[4, 4, 6]),
            Case.graph(text, *packed, _LENGTHS),
            Case([*packed, None, (2, 2, 2, 3, 4)], num_heads=2).giving(2).declined(_NO_CACHE),
        )

    def reconstruct(self, node: Node, b: Builder) -> Sequence[Tensor]:
        require(not node.optional(4), _NO_CACHE)
        require(not node.get("do_rotary"), "it also rotates its queries and keys")
        (x, w), bias, qkv, start = node.inputs[:2], node.optional(2), [], 0
        for width in node.get("qkv_hidden_sizes") or [w.length(1) // 3] * 3:
            part = plus(x @ b.slice(w, 1, start, start + width), bias and b.slice(bias, 0, start, start + width))
            qkv.append(_heads(b, part, node["num_heads"], width))
            start += width
        return [_attend(node, b, qkv, node.optional(3), node.optional(5))]


class MultiHeadAttention(FromRuntime):
    """softmax(q k / sqrt(d) + mask) v for each head"""

    def generate(self) -> Iterator[Case]:
        split = (2, 2, 5, 4)
        yield Case([_TOKENS] * 3, num_heads=2).using(all_dla=True)
        yield from on(
            "10.3",
            Case([(2, 3, 8), _TOKENS, (2, 5, 6), weights(22), _PADDING, (2, 1, 3, 5)], num_heads=2),
            Case([_TOKENS, _TOKENS, _TOKENS, None, _LENGTHS], num_heads=2, unidirectional=1),
            Case([(2, 3, 8), split, split], num_heads=2),
            Case([*[_TOKENS] * 3, None, None, None, split, split], num_heads=2).giving(3).declined(_NO_CACHE),
        )

    def reconstruct(self, node: Node, b: Builder) -> Sequence[Tensor]:
        require(not node.optional(6) and not node.optional(7), _NO_CACHE)
        require(node.optional(1) and node.optional(2), "its queries, keys and values are packed together")
        bias, qkv, start = node.optional(3), [], 0
        for x in node.inputs[:3]:
            if x.rank == 4:  # already split into heads, and past its bias
                qkv.append(x)
                continue
            width = x.length(2)
            qkv.append(_heads(b, plus(x, bias and b.slice(bias, 0, start, start + width)), node["num_heads"], width))
            start += width
        if node.get("unidirectional"):
            lengths = [extent(b, x, 2) for x in qkv[:2]]
            differ = all(n.is_constant for n in lengths) and lengths[0].array != lengths[1].array
            require(not differ, "it is causal over queries and keys of different lengths")
        return [_attend(node, b, qkv, node.optional(4), node.optional(5)), *qkv[1:]]


class RuntimeRotation(FromRuntime):
    """The standard RotaryEmbedding"""

    ops = ("RotaryEmbedding",)
    serves = Serves.TENSORRT

    def generate(self) -> Iterator[Case]:
        tables = [weights(9, 2), weights(9, 2)[::-1]]
        yield Case([_TOKENS, Input((2, 5), np.int64, (0, 8)), *tables], interleaved=1)
        yield Case([(2, 3, 5, 4), ints(2), *tables])
        yield Case([(2, 5, 12), ints(0), *tables], num_heads=2, rotary_embedding_dim=4)

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, positions, cosines, sines = node.inputs
        require(node.get("scale", 1) == 1 and not node.get("is_packed_batching"), "it is scaled or packed")
        if positions.rank < 2:  # only the first token's
            positions = b.op("Expand", positions + count_to(b, extent(b, x, -2)), vector(b, [extent(b, x, 0), 1]))
        heads = node.get("num_heads") or (x.length(2) // (2 * cosines.length(1)) if x.rank == 3 else None)
        settings = {name: node.get(name) for name in ("interleaved", "rotary_embedding_dim")}
        return b.op("RotaryEmbedding", x, cosines, sines, positions, num_heads=heads, opset=23, **settings)
