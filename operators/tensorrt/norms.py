"""Norms, spelled out around the mean. The standard's bodies subtract two large squares instead, which cancels."""

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import TensorProto

from operators.base import Builder, Case, Input, Node, Tensor, weights
from operators.tensorrt import ForParser, on
from operators.tensorrt.extents import extents, shaped


def widened(b: Builder, x: Tensor) -> Tensor:
    """At least float32, as a square overflows float16 from 256."""
    return x if x.dtype == TensorProto.DOUBLE else b.cast(x, TensorProto.FLOAT)


def _standardised(b: Builder, x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result in the type of x; then the mean, the variance and the deviation, in the wide type."""
    wide = widened(b, x)
    mean = b.mean(wide, axes)
    centred = wide - mean
    # Pow by 2 is the spelling that TensorRT recognises and fuses.
    variance = b.mean(b.op("Pow", centred, b.constant(2, wide)), axes)
    deviation = b.op("Sqrt", variance + epsilon)
    return b.cast(centred / deviation, x.dtype), mean, variance, deviation


def _per_channel(b: Builder, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    trailing = range(1, x.rank - 1)
    return x * b.unsqueeze(b.cast(scale, x.dtype), *trailing) + b.unsqueeze(b.cast(bias, x.dtype), *trailing)


class SpelledLayerNorm(ForParser):
    """(x - mean) / sqrt(mean((x - mean)^2) + epsilon) * scale + bias"""

    ops = ("LayerNormalization",)

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 3, 8), weights(3, 8), weights(3, 8)], axis=1).giving(3)
        yield from on(
            "8.5",
            Case([Input((2, 5, 64), range=(100, 104)), weights(64)]),
            Case([Input((2, 16), np.float16, (-900, 900)), np.ones(16, np.float16)]),
            Case.graph("(float[N,L,8] x, float[8] g) => (float[N,L,8] y) { y = LayerNormalization(x, g, g) }"),
        )

    def reconstruct(self, node: Node, b: Builder) -> Sequence[Tensor]:
        x, axis, bias = node.inputs[0], node.get("axis", -1), node.optional(2)
        axes = range(axis, 0 if axis < 0 else x.rank)
        y, mean, _, deviation = _standardised(b, x, axes, node.get("epsilon", 1e-5))
        y = y * node.inputs[1]
        return y + bias if bias else y, *(b.cast(z, node.get("stash_type", 1)) for z in (mean, 1 / deviation))


class SpelledInstanceNorm(ForParser):
    """The same over the spatial axes of each channel, or of each group of channels"""

    ops = ("InstanceNormalization", "GroupNormalization")

    def generate(self) -> Iterator[Case]:
        grouped = Case([(2, 6, 4, 3), weights(6), weights(6)], num_groups=2).of("GroupNormalization").at_opset(21)
        text = "(float[N,6,L] x, float[6] g) => (float[N,6,L] y) { y = GroupNormalization<num_groups=3>(x, g, g) }"
        yield grouped
        yield from on("8.5", Case([(2, 3, 5, 4), (3,), (3,)]), grouped, Case.graph(text).at_opset(21))

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, scale, bias = node.inputs
        if node.op == "InstanceNormalization":
            return _per_channel(b, _standardised(b, x, range(2, x.rank), node["epsilon"])[0], scale, bias)
        groups, per_group = node["num_groups"], node.opset < 21
        plain = b.constant(np.ones(groups), x), b.constant(np.zeros(groups), x)
        rows = shaped(b, x, [0, groups, -1])
        y = b.op("InstanceNormalization", rows, *((scale, bias) if per_group else plain), epsilon=node["epsilon"])
        y = shaped(b, y, extents(b, x))
        return y if per_group else _per_channel(b, y, scale, bias)


class BatchStatistics(ForParser):
    """The same over all axes but the channels, with the running statistics moved by `momentum`"""

    ops = ("BatchNormalization",)

    def matches(self, node: Node) -> bool:
        return super().matches(node) and bool(node.get("training_mode"))

    def generate(self) -> Iterator[Case]:
        yield Case([(4, 3, 5), weights(3), weights(3), (3,), Input((3,), range=(1, 2))], training_mode=1).giving(3)

    def reconstruct(self, node: Node, b: Builder) -> Sequence[Tensor]:
        x, scale, bias, *running = node.inputs
        axes, momentum = [0, *range(2, x.rank)], node["momentum"]
        y, *current, _ = _standardised(b, x, axes, node["epsilon"])
        pairs = zip(running, current, strict=True)
        moved = [old * momentum + b.cast(b.squeeze(new, *axes), old.dtype) * (1 - momentum) for old, new in pairs]
        return _per_channel(b, y, scale, bias), *moved
