"""Operators that move data to places that do not depend on any values."""

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import TensorProto

from operators.base import Builder, Case, Input, Node, Tensor, ints
from operators.base.builder import OPSET
from operators.gradient.picks import scattered
from operators.gradient.rule import Backward, Composite, known_as, padded, reshaped, spread, unbroadcast, zeros
from operators.ir.kinds import BLOCK_MOVES, RESHAPES
from operators.tensorrt.extents import count_to, extent, extents, shaped


class ReshapeGradient(Backward):
    """g, in the operand's shape"""

    ops = RESHAPES

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 3, 2), ints(0, -1)])
        yield Case([(2, 1, 3)], axes=[-2]).of("Squeeze").at_opset(11)
        yield Case([(), ints(0)]).of("Unsqueeze")
        yield Case.graph("(float[N,3,L] x) => (float[N,M] y) { f = Flatten(x)  y = Identity(f) }")

    def backward(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        return g if node.op == "Identity" else reshaped(b, g, node.inputs[0])


class TransposeGradient(Backward):
    """The inverse Transpose of g"""

    ops = ("Transpose",)

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 3, 2)], perm=[1, 2, 0])
        yield Case([(2, 3, 2)])

    def backward(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        return b.transpose(g, np.argsort(node.get("perm") or range(g.rank)[::-1]).tolist())


class RepeatGradient(Backward):
    """The sum of g over the copies"""

    ops = ("Expand", "Tile")

    def generate(self) -> Iterator[Case]:
        yield Case([(3, 1), ints(2, 1, 4)])
        yield Case([(2, 3, 1), ints(3, 1, 2)]).of("Tile")
        yield Case.graph("(float[N,2] x, int64[2] r) => (float[A,B] y) { y = Tile(x, r) }", (3, 2), ints(2, 2))

    def backward(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        x = node.inputs[0]
        if node.op == "Expand":
            return unbroadcast(b, g, x, node.outputs)
        for axis, copies in enumerate(node["repeats"]):
            if copies != 1:
                lengths = extents(b, g)
                g = shaped(b, g, [*lengths[:axis], copies, extent(b, x, axis), *lengths[axis + 1 :]])
                g = b.sum(g, [axis], keepdims=False)
        return g


class ConcatGradient(Backward):
    """The operand's Slice of g"""

    ops = ("Concat",)
    operands = None

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 1), (2, 3), (2, 2)], axis=-1)
        yield Case.graph("(float[A,2] p, float[B,2] q) => (float[C,2] y) { y = Concat<axis=0>(p, q, p) }", (3, 2))

    def backward(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        axis = node.axis()
        start = sum((extent(b, x, axis) for x in node.inputs[:index]), b.constant([0]))
        return b.op("Slice", g, start, start + extent(b, node.inputs[index], axis), [axis])


class SplitGradient(Backward):
    """The Concat of each part's g"""

    ops = ("Split",)

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 5)], axis=-1, num_outputs=2).giving(2).at_opset(18)
        yield Case.graph("(float[N,5] x) => (float[N,3] y) { a, y = Split<axis=1, split=[2,3]>(x) }").at_opset(11)

    def joined(self, node: Node, gradients: Sequence[Tensor | None], b: Builder) -> Tensor:
        return b.concat([g or zeros(b, y) for g, y in zip(gradients, node.outputs, strict=True)], node.axis())

    def backward(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        return g


class SliceGradient(Backward):
    """g with zeros around and between; a scatter where the bounds are known only at run time"""

    ops = ("Slice",)

    def generate(self) -> Iterator[Case]:
        yield Case([(4, 7), ints(1, -6), ints(3, 99), ints(0, -1), ints(1, 3)])
        yield Case([(7, 2), ints(-2), ints(-99), ints(0), ints(-2)])
        yield Case([(3, 4)], starts=[1], ends=[-1]).at_opset(9)
        text = "(float[5,2] x, int64[1] a, int64[1] z) => (float[M,2] y) { y = Slice(x, a, z) }"
        yield Case.graph(text, None, Input((1,), np.int64, (1, 1)), ints(4))
        text = "(float[N,L] x, int64[1] a, int64[1] z) => (float[N,M] y) { y = Slice(x, a, z, a, z) }"
        yield Case.graph(text, (2, 7), ints(-1), ints(-3))

    def backward(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        x = node.inputs[0]
        starts, ends = (node.optional(at) or b.constant(node[name]) for at, name in ((1, "starts"), (2, "ends")))
        axes = [axis % x.rank for axis in node.get("axes") or range(starts.length(0))]
        for at, (axis, step) in enumerate(zip(axes, node.get("steps") or [1] * len(axes), strict=True)):
            start, end = (b.cast(b.take(bound, [at], 0), TensorProto.INT64) for bound in (starts, ends))
            length = extent(b, x, axis)
            places = b.op("Slice", count_to(b, length), start, end, [0], [step])
            if not places.is_constant:
                g = scattered(b, g, axis, places, length, "none")
            elif not places.size:
                return zeros(b, x)
            else:
                first = int(places.array.min())
                g = g if step > 0 else b.slice(g, axis, -1, -places.size - 1, -1)
                gap = abs(step) if places.size > 1 else 1
                g = padded(b, spread(b, g, axis, gap), axis, first, x.length(axis) - first - places.size * gap)
        return g


class PadGradient(Backward):
    """The Slice of g inside the padding; in other modes than constant, the padding's g goes to where it was read"""

    ops = ("Pad",)
    operands = 3

    def generate(self) -> Iterator[Case]:
        yield Case([(3, 4), ints(1, -1, 0, 2), ()])
        yield Case([(2, 4)], pads=[0, 3, 1, 2], mode="reflect").at_opset(10)
        yield Case([(3, 2), ints(2, 1), None, ints(-2)], mode="wrap").at_opset(19)
        text = '(float[N,L] x, int64[4] p) => (float[N,M] y) { y = Pad<mode="edge">(x, p) }'
        yield Case.graph(text, (2, 3), ints(0, 2, 0, 1))

    def backward(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor | None:
        x, mode = node.inputs[0], node["mode"]
        if index:
            return self._by_value(node, g, b) if mode == "constant" else None
        axes = [axis % x.rank for axis in node.get("axes") or range(x.rank)]
        for axis, (before, after) in zip(axes, np.reshape(node["pads"], (2, -1)).T.tolist(), strict=True):
            if mode == "constant" or max(before, after) <= 0:
                g = padded(b, g, axis, -before, -after)
                continue
            length, pads = extent(b, x, axis), [max(before, 0), max(after, 0)]
            inside = padded(b, count_to(b, length), 0, min(before, 0), min(after, 0))
            if inside.is_constant:
                places = b.constant(np.pad(inside.array, pads, mode))
            else:
                places = b.op("Pad", inside, pads, mode=mode, opset=max(node.opset, OPSET))
            g = scattered(b, g, axis, places, length)
        return g

    def _by_value(self, node: Node, g: Tensor, b: Builder) -> Tensor:
        border = b.op("Pad", zeros(b, node.inputs[0]), node.inputs[1], 1, node.optional(3), opset=node.opset)
        return reshaped(b, b.sum(known_as(g * border, g), range(g.rank)), node.inputs[2])


class BlockMoveGradient(Composite):
    """That of Reshape, Transpose, Reshape"""

    ops = BLOCK_MOVES

    def generate(self) -> Iterator[Case]:
        yield from (Case([(1, 8, 1, 2)], blocksize=2, mode=mode) for mode in ("DCR", "CRD"))
        yield Case([(2, 2, 2, 4)], blocksize=2).of("SpaceToDepth")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, size, by_depth = node.inputs[0], node["blocksize"], node.get("mode", "DCR") == "DCR"
        batch, channels, rows, columns = extents(b, x)
        if node.op == "SpaceToDepth":
            blocks = shaped(b, x, [batch, channels, rows / size, size, columns / size, size])
            order = [0, 3, 5, 1, 2, 4] if by_depth else [0, 1, 3, 5, 2, 4]
            return shaped(b, b.transpose(blocks, order), [batch, channels * size**2, rows / size, columns / size])
        depth = channels / size**2
        blocks = shaped(b, x, [batch, *((size, size, depth) if by_depth else (depth, size, size)), rows, columns])
        order = [0, 3, 4, 1, 5, 2] if by_depth else [0, 1, 4, 2, 5, 3]
        return shaped(b, b.transpose(blocks, order), [batch, depth, rows * size, columns * size])


class SelfAdjointGradient(Backward):
    """The same operator on g"""

    ops = ("Trilu", "ReverseSequence")

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 3, 4), np.int64(1)], upper=0)
        yield Case([(4, 2), ints(3, 2)]).of("ReverseSequence")

    def backward(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        return b.op(node.op, g, *node.inputs[1:], **node.attrs)
