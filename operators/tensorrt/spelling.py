"""Nodes that the parser computes once they are spelled as it expects."""

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import TensorProto

from operators.base import ABSENT, Builder, Case, Node, Tensor, floats, ints, require
from operators.ir.kinds import CONVS, POOLS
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


class DroppedAttribute(ForParser):
    """The same node, without an attribute that changes nothing"""

    ops = ("ScatterND", *CONVS, *POOLS)

    def matches(self, node: Node) -> bool:
        return super().matches(node) and self._idle(node) in node.attrs

    def generate(self) -> Iterator[Case]:
        yield Case([(6, 4), np.array([[4], [1]]), (2, 4)], reduction="none")
        yield Case([(1, 2, 5, 5)], kernel_shape=[3, 3], auto_pad="SAME_UPPER", pads=[1] * 4).of("MaxPool")

    def reconstruct(self, node: Node, b: Builder) -> Sequence[Tensor]:
        attrs = {name: value for name, value in node.attrs.items() if name != self._idle(node)}
        return b.ops(node.op, *node.inputs, outputs=len(node.outputs), opset=node.opset, **attrs)

    def _idle(self, node: Node) -> str | None:
        if node.op == "ScatterND":
            return "reduction" if node.get("reduction") == "none" else None
        return "pads" if node["auto_pad"].startswith("SAME") else None


class StatedKernel(ForParser):
    """The same Conv, with `kernel_shape` from its weights' shape"""

    ops = ("Conv",)

    def matches(self, node: Node) -> bool:
        return super().matches(node) and "kernel_shape" not in node.attrs

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 3, 6, 6), (4, 3, 3, 2)])

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        kernel = [node.inputs[1].length(axis) for axis in range(2, node.inputs[1].rank)]
        return b.op("Conv", *node.inputs, opset=node.opset, kernel_shape=kernel, **node.attrs)


class StatedAxes(ForParser):
    """The same node, with its axes written out"""

    ops = ("Slice", "Squeeze", "ReduceSum")

    def matches(self, node: Node) -> bool:
        return super().matches(node) and not is_idle_sum(node)

    def generate(self) -> Iterator[Case]:
        yield Case([(6, 8), ints(1), ints(5)])
        yield Case([(6, 8), ints(0, 1), ints(5, 8), None, ints(2, 3)])
        yield Case.graph("(float[1,T,1,8] x) => (float[T,8] y) { y = Squeeze(x) }")
        open_rank = "(float[1,T,8] x) => (float[1,T,8] y) { s = Squeeze(x)  y = Add(x, s) }"
        yield Case.graph(open_rank).declined("may be 1")
        yield from on("8.6", Case([(2, 3), ints()]).of("ReduceSum"))

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x = node.inputs[0]
        if node.op == "Slice":
            require(node.inputs[1:] and (ABSENT in node.inputs or not node.optional(3)), "its axes are given")
            axes = node.optional(3) or b.constant(np.arange(node.inputs[1].length(0)), like=node.inputs[1])
            return b.op("Slice", *node.inputs[:3], axes, node.optional(4))
        require(not node.get("axes"), "its axes are given")
        if node.op == "ReduceSum":
            return b.sum(x, range(x.rank), node["keepdims"])
        ones, left = [axis for axis in range(x.rank) if x.shape and x.shape[axis] == 1], node.outputs[0].shape
        require(left is not None and len(left) == x.rank - len(ones), "a dynamic dimension may be 1, and would go too")
        return b.squeeze(x, *ones)


class StatedSteps(ForParser):
    """The same Slice, with steps of 1"""

    ops = ("Slice",)

    def matches(self, node: Node) -> bool:
        return super().matches(node) and lacks_steps(node)

    def generate(self) -> Iterator[Case]:
        yield from on("11.1", Case([(6, 8), *np.array([[1], [5], [1]], np.int32)]))

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        return b.op("Slice", *node.inputs[:4], np.ones(node.inputs[3].dims, np.int32))


def lacks_steps(node: Node) -> bool:
    """Returns whether a Slice has INT32 bounds with `axes` and no `steps`."""
    return bool(node.optional(3)) and node.inputs[1].dtype == TensorProto.INT32 and not node.optional(4)


def slope_broadcasts(prelu: Node) -> bool:
    x, slope = prelu.inputs
    pairs = zip(reversed(slope.shape or ()), reversed(x.shape or ()), strict=False)
    return slope.rank <= x.rank and not any(
        isinstance(a, int) and isinstance(b, int) and a not in (1, b) for a, b in pairs
    )


class StatedZeroPoint(ForParser):
    """The same node, with a zero point of 0"""

    ops = ("QuantizeLinear", "DequantizeLinear")

    def matches(self, node: Node) -> bool:
        integers = node.outputs[0] if node.op == "QuantizeLinear" else node.inputs[0]
        return super().matches(node) and not node.optional(2) and integers.dtype == TensorProto.INT8

    def generate(self) -> Iterator[Case]:
        text = "(float[3,4] x, int8[3,4] w, float[4] s) => (float[3,4] y) { k = DequantizeLinear(w, s)  y = Mul(x, k) }"
        yield from on("8.6", Case.graph(text, (3, 4), np.arange(12, dtype=np.int8).reshape(3, 4), floats(1, 2, 3, 4)))

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, scale = node.inputs[:2]
        attrs = {
            name: value for name, value in node.attrs.items() if name != "output_dtype" or x.dtype == TensorProto.INT8
        }
        return b.op(node.op, x, scale, np.zeros(scale.dims, np.int8), opset=node.opset, **attrs)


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
