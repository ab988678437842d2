"""Operators that pick elements by their values."""

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import TensorProto

from operators.base import Builder, Case, Input, Node, Tensor, ints, require
from operators.ir.graph import FLOATS
from operators.tensorrt import ForParser, on
from operators.tensorrt.extents import count_to, extent, extents, product, shaped

LARGEST_K = 3840
_ROUND = LARGEST_K - 1  # the header allows 3840, and the operator table only what is below it
MOST_ROUNDS = 64


class TopKInRounds(ForParser):
    """TopK again on what the round before left, then Concat"""

    ops = ("TopK",)

    def generate(self) -> Iterator[Case]:
        with_ties = np.resize([3, -np.inf, 1, 2, 2], 8000)
        yield Case([(2, 9000), ints(8000)]).giving(2)
        yield Case([(4000, 2), ints(LARGEST_K + 1)], axis=0, largest=0).giving(2)
        yield Case([Input((8000,), values=with_ties), ints(7900)]).giving(2)
        yield Case([(3, 9), ints(1)], sorted=0).giving(2)
        text = "(float[N,L] x, int64[1] k) => (float[N,4000] v, int64[N,4000] i) { v, i = TopK(x, k) }"
        yield Case.graph(text, (2, 4100), ints(4000))

    def reconstruct(self, node: Node, b: Builder) -> Sequence[Tensor]:
        x, axis, largest = node.inputs[0], node["axis"], node.get("largest", 1)
        k = node.optional(1) or b.constant([node["k"]])
        if not k.is_constant or k.array[0] <= LARGEST_K:
            require(not node.get("sorted", 1), "only sorted=0 and a large constant K have another form")
            return b.ops("TopK", x, k, outputs=2, axis=axis, largest=largest)
        wanted = int(k.array[0])
        require(x.dtype in FLOATS, "integers have no value below all others to strike the chosen out with")
        require(wanted <= MOST_ROUNDS * _ROUND, f"K is above {MOST_ROUNDS * _ROUND}")
        # The keys stay above -inf, which marks the elements already chosen.
        keys = b.op("Max", x if largest else b.op("Neg", x), np.finfo(x.numpy_dtype).min)
        rounds: list[Tensor] = []
        for start in range(0, wanted, _ROUND):
            if rounds:
                struck = b.op("Expand", b.constant(-np.inf, x), b.op("Shape", rounds[-1]))
                keys = b.op("ScatterElements", keys, rounds[-1], struck, axis=axis)
            rounds.append(b.ops("TopK", keys, [min(_ROUND, wanted - start)], outputs=2, axis=axis)[1])
        indices = b.concat(rounds, axis)
        return b.op("GatherElements", x, indices, axis=axis), indices


class IntegerArgMax(ForParser):
    """ArgMax of a mask of where the extreme is, so that no integer is rounded"""

    ops = ("ArgMax", "ArgMin")

    def matches(self, node: Node) -> bool:
        return super().matches(node) and node.inputs[0].dtype in (TensorProto.INT32, TensorProto.INT64)

    def generate(self) -> Iterator[Case]:
        large = Input((3, 7), np.int32, (2**30, 2**30 + 3))
        yield from on("8.5", Case([large], axis=1, keepdims=0), Case([large], select_last_index=1).of("ArgMin"))

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x = node.inputs[0]
        extreme = b.op(node.op.replace("Arg", "Reduce"), x, axes=[node["axis"]])
        return b.op("ArgMax", b.cast(b.op("Equal", x, extreme), TensorProto.FLOAT), **node.attrs)


class HardmaxByArgMax(ForParser):
    """1 where the position equals the ArgMax"""

    ops = ("Hardmax",)

    def generate(self) -> Iterator[Case]:
        yield Case.graph("(float[2,L] x) => (float[2,L] y) { y = Hardmax(x) }")
        yield from on(
            "8.6",
            Case([(2, 5, 3)], axis=1),
            Case([Input((2, 2), values=np.ones(4))]),
            Case([(2, 3, 4)]).at_opset(11),
        )

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, axis, lengths = node.inputs[0], node.axis(), extents(b, node.inputs[0])
        if flattens := node.opset < 13 and axis < x.rank - 1:
            x = shaped(b, x, [*lengths[:axis], product(b, lengths[axis:])])
        positions = count_to(b, extent(b, x, axis), x.rank - 1 - axis)
        y = b.cast(b.op("Equal", b.op("ArgMax", x, axis=axis), positions), x.dtype)
        return shaped(b, y, lengths) if flattens else y


class OneHotByComparison(ForParser):
    """Where(index == 0, 1, ..., on, off)"""

    ops = ("OneHot",)

    def generate(self) -> Iterator[Case]:
        text = """(float[1,8] x, float[B,2] p, int64[1] at, int64 depth) => (float[B,8] y) <int64[1] one = {1},
            int64[1] flat = {-1}> { n = Shape<end=1>(p)  v = Concat<axis=0>(one, n)  h = OneHot(at, depth, v)
            r = Reshape(h, flat)  y = Tile(x, r) }"""
        yield from on("8.6", Case.graph(text, (1, 8), (3, 2), ints(-2), np.array(2)))

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        indices, depth, values = node.inputs
        count, axis = int(depth.array.item()), node["axis"] % (indices.rank + 1)
        index = b.unsqueeze(b.cast(indices, TensorProto.INT64), axis)
        positions = np.arange(count).reshape(-1, *[1] * (indices.rank - axis))
        hot = b.op("Or", b.op("Equal", index, positions), b.op("Equal", index, positions - count))
        # In shape arithmetic, the builder selects only among vectors.
        flat = b.op("Where", b.reshape(hot, [hot.size]), b.take(values, [1], 0), b.take(values, [0], 0))
        return b.reshape(flat, hot.dims)


class CompressByGather(ForParser):
    """Gather at the condition's NonZero"""

    ops = ("Compress",)

    def generate(self) -> Iterator[Case]:
        yield Case([(3, 4), np.array([True, False, True])], axis=1)
        yield Case([(3, 4), Input((7,), bool)])

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, condition = node.inputs
        chosen = np.flatnonzero(condition.array) if condition.is_constant else b.squeeze(b.op("NonZero", condition), 0)
        return b.op("Gather", x if "axis" in node.attrs else b.reshape(x, [-1]), chosen, axis=node.get("axis", 0))
