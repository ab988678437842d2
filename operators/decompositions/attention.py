"""Attention and its masks.

A mask of -inf cannot pass through DLA's layers, where it would meet a zero weight. A large number stands in for it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from operators.base import (
    Approximation,
    Array,
    Builder,
    Case,
    Decomposition,
    Input,
    Node,
    Tensor,
    floats,
    ints,
    require,
)
from operators.base.case import CaseInput
from operators.base.terms import SPELLED_OUT, affine, finite, is_filled_with, real, scaled
from operators.decompositions.activations import clamp
from operators.decompositions.logic import mask
from operators.ir import bounds

MASKED = -(2.0**15)  # leaves room in FP16 for a score on either side
_ABSORBING = -1e9  # from here down, adding a score changes nothing
_STEP = 32  # FP16's spacing near MASKED, rounded up

_FINITE_MASK = Approximation("scores within 16000 of 0", 3e-7, 1e-3)


class Mask(NamedTuple):
    """One mask of a recognised Softmax."""

    tensor: Tensor  # booleans, or values to add
    fill: float  # what a hidden score becomes, or has added
    hides: bool = False  # whether true means hidden
    views: tuple[Node, ...] = ()  # Reshape and the like, on its way to the scores

    @property
    def is_infinite(self) -> bool:
        return self.fill == -math.inf


def fill_of(given: Tensor) -> float:
    """What a mask adds to a score that it hides: -inf, unless its values or their range show otherwise."""
    if given.dtype == TensorProto.BOOL:
        return -math.inf
    if given.is_constant:
        return float(given.array[given.array <= MASKED].max(initial=-math.inf))
    return bounds.proven(given)[0]


def _parts(b: Builder, given: Tensor, like: Tensor) -> list[Tensor]:
    """A mask as finite floats: 1 where it keeps a score and 0 where not, then what it adds, if it is additive."""
    if given.dtype == TensorProto.BOOL:
        return [b.cast(given, like.dtype)]
    if given.is_constant:
        require(bounds.of(given).high < -MASKED, "its mask holds NaN or a large positive value")
        keep = given.array > MASKED
        return [b.constant(keep, like), b.constant(np.where(keep, given.array, 0), like)]
    bias = clamp(b, b.cast(given, like.dtype), MASKED, -MASKED)
    return [b.clip(bias * (1 / _STEP) - MASKED / _STEP, 0, 1), bias]


def _viewed(b: Builder, x: Tensor, views: Sequence[Node]) -> Tensor:
    for view in views:
        x = b.op(view.op, b.expand(x, view.inputs[0].dims), *view.inputs[1:], opset=view.opset, **view.attrs)
    return x


def masked_softmax(b: Builder, scores: Tensor, masks: Sequence[Mask], axis: int) -> tuple[Tensor, Tensor]:
    """The weights, and for each row 0 if -inf hides all of it, else 1.

    A row that is hidden throughout has equal weights, as it has after adding -3e38.
    """
    keep = possible = b.constant(np.ones([1] * scores.rank), scores)
    biases = []
    for given in masks:
        kept, *added = _parts(b, given.tensor, scores)
        kept = _viewed(b, 1 - kept if given.hides else kept, given.views)
        keep, possible = _both(b, keep, kept), _both(b, possible, kept) if given.is_infinite else possible
        biases += [_viewed(b, bias, given.views) for bias in added if not is_filled_with(bias, 0)]
        if given.tensor.is_constant and added:
            _require_even_hidden_rows(_viewed(b, given.tensor, given.views).array, axis - scores.rank, given.fill)
    shift = keep * -MASKED + MASKED
    if len({given.is_infinite for given in masks}) > 1:  # -inf must stay below -3e38
        shift = shift + (possible * (-MASKED / 2) + MASKED / 2)
    for bias in biases:
        shift = shift + bias * keep
    masked = affine(finite(scores), None if is_filled_with(b.max(keep, [axis]), 1) else keep, shift)
    return b.op("Softmax", masked, axis=axis), b.max(possible, [axis])


def _both(b: Builder, keep: Tensor, kept: Tensor) -> Tensor:
    return b.unsqueeze(kept, *range(keep.rank - kept.rank)) if is_filled_with(keep, 1) else keep * kept


def _require_even_hidden_rows(values: Array, axis: int, fill: float) -> None:
    values = values.astype(np.float64).reshape((1,) * (-axis - values.ndim) + values.shape)
    is_even = (values.max(axis) > MASKED) | ((values == fill).all(axis) & (fill <= _ABSORBING))
    require(is_even.all(), "its mask hides a whole row, but by values that leave its scores unequal")


def _causal(fill: float) -> Array:
    return np.triu(np.full((4, 4), fill, np.float32), 1)


class MaskedSoftmax(Decomposition):
    """softmax(x * keep - 32768 * (1 - keep)), for a Softmax behind masks of -inf"""

    ops = ("Softmax",)
    domains = (SPELLED_OUT,)
    approximation = _FINITE_MASK

    def generate(self) -> Iterator[Case]:
        def graph(kind: str, body: str, given: CaseInput) -> Case:
            signature = f"(float[1,2,4,4] x, {kind}[4,4] m, float low) => (float[1,2,4,4] y) <float zero = {{0}}>"
            return Case.graph(f"{signature} {{ {body} }}", (1, 2, 4, 4), given, np.float32(-np.inf))

        added, guard = "s = Add(x, m)", "p = Softmax(s)  n = IsNaN(p)  y = Where(n, zero, p)"
        rows = Input((4, 4), np.bool_, values=np.tri(4, k=-1, dtype=np.bool_))
        yield graph("float", f"{added}  y = Softmax(s)", _causal(-np.inf))
        yield graph("float", f"{added}  y = Softmax(s)", np.minimum(_causal(-3e38), floats(-3e38, 0, -1, -2)[:, None]))
        yield graph("float", f"{added}  {guard}", Input((4, 4), values=np.where(np.tri(4, k=-1), 0.5, -np.inf)))
        yield graph("bool", f"a = Where(m, zero, low)  s = Add(x, a)  {guard}", rows)
        yield graph("bool", f"a = Where(m, zero, low)  t = Transpose(a)  s = Add(x, t)  {guard}", rows)
        padding = "big = Constant<value_float=-3e38>()  t = Transpose(m)  w = Where(t, x, big)"
        yield graph("bool", f"{padding}  a = Where(m, zero, low)  s = Add(w, a)  {guard}", rows)
        yield graph("bool", "s = Where(m, low, x)  y = Softmax(s)", rows)

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x = real(node.inputs[0])
        masks = [given._replace(tensor=tensor) for given, tensor in zip(node["masks"], node.inputs[1:], strict=True)]
        weights, alive = masked_softmax(b, b.expand(x, node.outputs[0].dims), masks, node["axis"])
        if node["guarded"]:
            return affine(weights, alive, None)
        require(not alive.is_constant or alive.array.all(), "a row is all -inf, and gives NaN")
        return weights


class Attention(Decomposition):
    """MaskedSoftmax(Q @ K * scale) @ V"""

    costly = True
    approximation = _FINITE_MASK

    def generate(self) -> Iterator[Case]:
        q, k, past = (1, 4, 3, 8), (1, 2, 5, 8), (1, 2, 2, 8)
        for case in (
            Case([q, q, q], is_causal=1),
            Case([q, k, (1, 2, 5, 6), (3, 5)], scale=0.2, softcap=2.0),
            Case([(2, 3, 16), (2, 5, 8), (2, 5, 8), mask(2, 1, 3, 5)], q_num_heads=4, kv_num_heads=2),
            Case([q, k, k, None, past, past], is_causal=1, qk_matmul_output_mode=3).giving(4),
            Case([q, k, k, None, None, None, ints(4)], is_causal=1).at_opset(24),
        ):
            yield case.using(all_dla=True)
        yield Case([q, k, k]).using(all_dla=False).declined("--all-dla")

    def reconstruct(self, node: Node, b: Builder) -> list[Tensor | None]:
        q, k, v = (
            _by_heads(b, real(x), node.get(heads))
            for x, heads in zip(node.inputs, ("q_num_heads", "kv_num_heads", "kv_num_heads"), strict=False)
        )
        new_keys = k.length(2)
        k, v = (
            x if past is None else b.concat([past, x], 2) for x, past in ((k, node.optional(4)), (v, node.optional(5)))
        )
        heads, width = q.length(1), q.length(3)
        serving = np.arange(heads) // (heads // k.length(1))
        keys, values = (x if x.length(1) == heads else b.take(x, serving, 1) for x in (k, v))
        raw = capped = scaled(q, node.get("scale", 1 / math.sqrt(width))) @ b.move_axis(keys, 2, 3)
        if (cap := node["softcap"]) > 0:
            capped = b.tanh(scaled(raw, 1 / cap)) * cap
        masks = _masks(node, b, q.length(2), k.length(2), k.length(2) - new_keys)
        weights, alive = masked_softmax(b, capped, [Mask(given, fill_of(given)) for given in masks], 3)
        weights = affine(weights, alive, None)
        y = weights @ values
        if node.inputs[0].rank == 3:
            y = b.reshape(b.move_axis(y, 1, 2), node.outputs[0].dims)
        return [y, k, v, (raw, capped, None if masks else capped, weights)[node["qk_matmul_output_mode"]]]


def _by_heads(b: Builder, x: Tensor, heads: int) -> Tensor:
    return x if x.rank == 4 else b.move_axis(b.reshape(x, (*x.dims[:2], heads, x.length(2) // heads)), 1, 2)


def _masks(node: Node, b: Builder, queries: int, keys: int, past: int) -> list[Tensor]:
    """The given mask, and one for all that the attributes and the lengths hide."""
    key, query = np.arange(keys), np.arange(queries).reshape(1, 1, -1, 1)
    visible, masks = np.ones((1, 1, 1, keys), np.bool_), []
    if (lengths := node.get("nonpad_kv_seqlen")) is None:
        query = query + past
    else:
        lengths = np.reshape(lengths, (-1, 1, 1, 1))
        visible, query = key < lengths, query + lengths - queries
    if node["is_causal"]:
        visible = visible & (key <= query)
    for side, distance in (("left", query - key), ("right", key - query)):
        if (window := node.get(f"{side}_window_size", -1)) >= 0:
            visible = visible & (distance <= window)
    if (given := node.optional(3)) is not None:
        require(given.length(-1) == keys, f"its mask covers {given.length(-1)} of {keys} keys")
        masks.append(given)
    return masks if visible.all() else [*masks, b.constant(visible)]
