"""Nodes that the parser computes once they are spelled as it expects."""

from collections.abc import Iterator

import numpy as np

from operators.base import Builder, Case, Node, Tensor, ints, require
from operators.tensorrt import ForParser, on
from operators.tensorrt.extents import count_to, extent, extents, shaped

# Attributes whose default in the parser is not the standard's.
MISREAD_DEFAULTS = {"Trilu": "upper", "RoiAlign": "sampling_ratio"}


class StatedDefault(ForParser):
    """The same node, with the attribute written out"""

    ops = tuple(MISREAD_DEFAULTS)

    def matches(self, node: Node) -> bool:
        return super().matches(node) and MISREAD_DEFAULTS[node.op] not in node.attrs

    def generate(self) -> Iterator[Case]:
        yield Case([(3, 4)])
        yield Case([(1, 2, 8, 8), np.array([[0, 1, 6, 7]], np.float32), ints(0)], output_height=2).of("RoiAlign")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        name = MISREAD_DEFAULTS[node.op]
        return b.op(node.op, *node.inputs, opset=node.opset, **node.attrs, **{name: node[name]})


class BatchedTrilu(ForParser):
    """Trilu with the leading axes as one"""

    ops = ("Trilu",)

    def generate(self) -> Iterator[Case]:
        yield from on("8.5", Case([(2, 3, 4, 5), np.array(1)], upper=0))

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        lengths = extents(b, node.inputs[0])
        require(len(lengths) > 3, "its rank is not what stands against it")
        matrices = shaped(b, node.inputs[0], [-1, *lengths[-2:]])
        return shaped(b, b.op("Trilu", matrices, node.optional(1), upper=node["upper"]), lengths)


class SlicedShape(ForParser):
    """A Slice of the whole Shape"""

    ops = ("Shape",)

    def matches(self, node: Node) -> bool:
        return super().matches(node) and bool(node.attrs)

    def generate(self) -> Iterator[Case]:
        yield from on("8.6", Case.graph("(float[N,3,L] x) => (int64[2] y) { y = Shape<start=-2>(x) }"))

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        return b.slice(b.op("Shape", node.inputs[0]), 0, node["start"], node.get("end", np.iinfo(np.int32).max))


class WrappedPad(ForParser):
    """Gather at positions that run round the axis"""

    ops = ("Pad",)

    def matches(self, node: Node) -> bool:
        return super().matches(node) and node["mode"] == "wrap"

    def generate(self) -> Iterator[Case]:
        text = '(float[N,L] x, int64[4] p) => (float[N,M] y) { y = Pad<mode="wrap">(x, p) }'
        yield from on(
            "8.6",
            Case([(2, 3, 4), ints(2, 1, 3, 0), None, ints(-1, 1)], mode="wrap").at_opset(19),
            Case([(2, 6), ints(0, -2, 0, 3)], mode="wrap").at_opset(19),
            Case.graph(text, (2, 5), ints(0, 2, 0, 1)).at_opset(19),
        )

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        y, pads = node.inputs[0], node["pads"]
        axes = node.get("axes") or range(y.rank)
        for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
            if min(before, after) < 0:  # what is cropped does not come round again
                y = b.slice(y, axis, max(-before, 0), min(after, 0) or np.iinfo(np.int32).max)
                before, after = max(before, 0), max(after, 0)
            if before or after:
                length = extent(b, y, axis)
                y = b.op("Gather", y, b.op("Mod", count_to(b, length + (before + after)) - before, length), axis=axis)
        return y


class IdleSum(ForParser):
    """x, for a sum over no axes"""

    ops = ("ReduceSum",)

    def matches(self, node: Node) -> bool:
        return super().matches(node) and is_idle_sum(node)

    def generate(self) -> Iterator[Case]:
        yield from on("8.6", Case([(2, 3)], noop_with_empty_axes=1), Case([(2, 3), ints()], noop_with_empty_axes=1))

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        return node.inputs[0]


def is_idle_sum(node: Node) -> bool:
    axes = node.optional(1)
    return bool(node.get("noop_with_empty_axes")) and (axes is None or axes.shape == (0,))
