"""Operators that pick, join and pad."""

from collections.abc import Iterator

import numpy as np

from operators.base import Case, Input, Node, floats, ints, require, weights
from operators.lowerings.lowering import Lowering
from operators.views import moves
from operators.views.layers import Layers
from operators.views.value import Value

_BEHIND_A_MASK = """(float[1,6,4,4] x, float[1,6,1,1] mask) => (float[1,3,4,4] y) {
    masked = Add(x, mask)  picks = Constant<value_ints=[5,0,2]>()  y = Gather<axis=1>(masked, picks) }"""


class Gather(Lowering):
    """Slices for runs of constant indices, else a one-hot 1x1 Conv"""

    def generate(self) -> Iterator[Case]:
        for axis in range(4):
            yield Case([(4, 5, 6, 7) if axis == 0 else (2, 5, 6, 7), ints(3, 0, -1, 3)], axis=axis)
        yield Case([(1, 5, 6, 7), np.array(-2)], axis=2)
        yield Case([(3, 40), np.arange(36).reshape(4, 9) * 7 % 40], axis=1)
        yield Case([(1, 2, 40, 3), np.arange(40) * 7 % 40], axis=2)
        yield Case([(1, 5, 6, 7), ints(4, 1)], axis=3).using(target="dla-xavier")
        yield Case.graph(_BEHIND_A_MASK, (1, 6, 4, 4), floats(0, 0, 0, -np.inf, 0, -np.inf).reshape(1, 6, 1, 1))
        yield Case([(1, 5, 6, 7), Input((2,), np.int64, (0, 4))], axis=1).declined("run time")

    def reconstruct(self, node: Node, layers: Layers) -> Value:
        require(node.inputs[1].is_constant, "its indices are computed at run time")
        x, indices, axis = layers.value(node.inputs[0]), node.inputs[1].array.ravel(), node.axis()
        length = x.shape[axis]
        require(((-length <= indices) & (indices < length)).all(), "an index is out of range")
        return moves.reshape(layers, moves.pick(layers, x, {axis: indices % length}), node.outputs[0].dims)


class Slice(Lowering):
    """Slices of rank 4; a step is a MaxPool with a window of 1"""

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 8, 9, 10), ints(1, 0), ints(99, -1), ints(2, 3), ints(2, 3)])
        yield Case([(1, 8, 5, 6), ints(-1, 6), ints(-99, 0), ints(3, 1), ints(-1, -2)])
        yield Case([(1, 2, 3, 4, 5), ints(1), ints(4), ints(-1)])
        yield Case([(1, 4, 8400), ints(50), ints(8300), ints(2)])
        yield Case([(1, 8, 50, 6), ints(2, 40), ints(5, 47), ints(1, 2)]).using(target="dla-xavier")

    def reconstruct(self, node: Node, layers: Layers) -> Value:
        x, starts = layers.value(node.inputs[0]), node["starts"]
        axes, steps = node.get("axes") or range(len(starts)), node.get("steps") or [1] * len(starts)
        picks = {}
        for axis, start, step in zip(axes, starts, steps, strict=True):
            length = x.shape[axis]
            first = min(max(start + length if start < 0 else start, 0), length - 1)
            picks[axis % len(x.shape)] = first + step * np.arange(node.outputs[0].dims[axis])
        return moves.pick(layers, x, picks)


class Split(Lowering):
    """A Slice for each part"""

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 9, 20), ints(2, 3, 4)], axis=1).giving(3)
        yield Case([(1, 3, 4, 5, 6)], axis=-1).giving(2)
        yield Case([(2, 7)], axis=1, num_outputs=3).giving(3).at_opset(18)

    def reconstruct(self, node: Node, layers: Layers) -> list[Value]:
        x, axis = layers.value(node.inputs[0]), node.axis()
        ends = np.cumsum([part.dims[axis] for part in node.outputs])
        return [moves.pick(layers, x, {axis: span}) for span in np.split(np.arange(ends[-1]), ends[:-1])]


class Concat(Lowering):
    """Concat along C; along any other axis the parts stay apart, or are padded with zeros and added"""

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 3, 4, 5), (1, 3, 2, 5)], axis=2)
        yield Case([(1, 2, 200, 3), (1, 2, 150, 3)], axis=2)
        yield Case([(2, 3, 4), (2, 1, 4), (2, 2, 4)], axis=1)
        yield Case([(1, 2, 6400), (1, 2, 2000)], axis=-1)
        yield Case([(1, 3, 4, 5)], axis=1)
        yield Case([weights(1, 1, 8), (1, 6, 8)], axis=1)
        yield Case([(1, 3, 4, 5), weights(1, 3, 4, 2)], axis=3)
        yield Case([(1, 4, 1)] * 20, axis=2)

    def reconstruct(self, node: Node, layers: Layers) -> Value:
        require(node.outputs[0].size, "a tensor is empty")
        parts = [x.array if x.is_constant else layers.value(x) for x in node.inputs if x.size]
        require(not all(isinstance(part, np.ndarray) for part in parts), "a tensor is empty")
        return moves.concat(layers, parts, node.axis())


class Pad(Lowering):
    """Zeros go into the next Conv, else a depthwise one-hot Conv; other modes add padded border Slices"""

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 3, 4, 5), ints(0, 0, 1, 2, 0, 0, 3, 0)])
        yield Case([(1, 3, 4, 5), ints(0, 2, 40, -1, 0, 1, 0, 2)])
        yield Case([(2, 3, 4), ints(0, 1, 1, 0, 0, 2), np.float32(1.5)])
        yield Case([(1, 3, 4, 5), ints(0, 0, 1, 1, 0, 0, 1, 1), np.float32(-np.inf)]).declined("infinite")
        for mode in ("reflect", "edge"):
            yield Case([(1, 3, 40, 6), ints(0, 0, 2, 3, 0, 0, 1, 2)], mode=mode)
        yield Case([(1, 2, 16000), ints(0, 0, 200, 0, 0, 200)], mode="reflect")
        yield Case([(1, 3, 6), ints(2, 1), None, ints(-1)], mode="wrap").at_opset(19)
        yield Case([(1, 3, 4, 5), ints(0, 0, 1, 1, 0, 0, 1, 1)], mode="reflect").using(target="dla-xavier")

    def reconstruct(self, node: Node, layers: Layers) -> Value:
        x, pads, mode = layers.value(node.inputs[0]), node["pads"], node["mode"]
        axes = [axis % len(x.shape) for axis in node.get("axes") or range(len(x.shape))]
        sides = list(zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True))
        kept = {axis: np.arange(max(-before, 0), x.shape[axis] - max(-after, 0)) for axis, before, after in sides}
        require(all(map(len, kept.values())), "it crops all of an axis")
        if mode != "constant":
            reflects_twice = any(max(before, after) >= len(kept[axis]) for axis, before, after in sides)
            require(mode != "reflect" or not reflects_twice, "its padding is longer than what it reflects")
            widths = {axis: (max(before, 0), max(after, 0)) for axis, before, after in sides}
            return moves.pick(layers, x, {axis: np.pad(kept[axis], widths[axis], mode) for axis in axes})
        x, filler = moves.pick(layers, x, kept), np.reshape(node.get("constant_value", 0), -1)[0]
        for axis, before, after in sides:
            x = moves.pad(layers, x, axis, max(before, 0), max(after, 0), filler)
        return x
