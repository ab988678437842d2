"""Sequences and optionals whose lengths and positions are constants: their items go straight to their readers."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from onnx import TensorProto

from operators.base import Builder, Case, Decline, Input, Node, Tensor, ints, require
from operators.tensorrt import ForParser
from operators.tensorrt.replay import replay
from operators.tensorrt.values import Held, Items


class _Nothing(Items):
    """An empty optional."""


class _Something(Items):
    """An optional that holds a tensor. One that holds a sequence is that sequence's Items."""


def _holding(parts: Iterable[Tensor]) -> Items:
    items = Items("items", parts=tuple(parts))
    require(not any(isinstance(part, Held) for part in items.parts), "its items are of a type that TensorRT lacks")
    return items


def _items(sequence: Tensor) -> list[Tensor]:
    if not isinstance(sequence, Items):
        raise Decline("the sequence's items are known only at run time")
    return list(sequence.parts)


def _are_alike(items: Sequence[Tensor]) -> bool:
    return len({x.shape for x in items}) == 1 and all(x.is_static for x in items)


def _position(node: Node, length: int, default: int) -> int:
    position = int(np.reshape(node.get("position", default), -1)[0])
    require(-length <= position < length + node.is_op("SequenceInsert"), f"position {position} is outside the sequence")
    return position


class KnownSequence(ForParser):
    """The items themselves: Split where a sequence starts, and Concat where it ends"""

    ops = (
        *("ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase"),
        *("SequenceInsert", "SequenceLength", "SequenceMap", "SplitToSequence"),
    )

    def generate(self) -> Iterator[Case]:
        pick = """(float[N,7] x, int64 size, int64 i) => (float[N,M] y) {
            s = SplitToSequence<axis=1>(x, size)
            y = SequenceAt(s, i)
        }"""
        yield Case.graph(pick, (2, 7), np.array(3), np.array(-1))
        yield Case.graph(pick.replace("N", "2"), (2, 7), np.array(1), Input((), np.int64, (-7, -1)))
        yield Case.graph(pick, (2, 7), np.array(3), Input((), np.int64, (0, 2))).declined("computed at run time")
        yield Case.graph(
            pick.replace("int64 size", "int64[2] size"), (2, 7), Input((2,), np.int64, values=ints(2, 5)), np.array(1)
        )
        yield Case.graph("""(float[3,N] x, float[N] z) => (float[N,3] y, int64 n) {
            one = Constant<value_int=1>()
            rows = SplitToSequence<keepdims=0>(x)
            fewer = SequenceErase(rows)
            more = SequenceInsert(fewer, z, one)
            n = SequenceLength(more)
            y = ConcatFromSequence<axis=-1, new_axis=1>(more)
        }""")
        yield Case.graph("""(float[2,3] x, float[1,3] z, float[3] shift) => (float[3,3] y) {
            both = SequenceConstruct(x, z)
            moved = SequenceMap(both, shift) <body = each (float[N,3] a, float[3] s) => (float[N,3] c) {
                c = Add(a, s)
            }>
            y = ConcatFromSequence<axis=0>(moved)
        }""")
        yield Case.graph("""(float[3,4] x) => (float[3,4] y) {
            rows = SplitToSequence(x)
            count = SequenceLength(rows)
            empty = SequenceEmpty()
            full = Loop(count, , empty) <body = step (int64 i, bool go, seq(float[1,4]) s)
                                            => (bool on, seq(float[1,4]) t) {
                on = Identity(go)
                row = SequenceAt(rows, i)
                bent = Tanh(row)
                t = SequenceInsert(s, bent)
            }>
            same = Identity(full)
            y = ConcatFromSequence<axis=0>(same)
        }""")

    def reconstruct(self, node: Node, b: Builder) -> Tensor | Sequence[Tensor]:
        if node.op in ("SequenceConstruct", "SequenceEmpty"):
            return _holding(node.inputs)
        if node.op == "SplitToSequence":
            return _holding(self._split(node, b))
        items = _items(node.inputs[0])
        match node.op:
            case "SequenceAt" if not node.inputs[1].is_constant and _are_alike(items):
                stacked = b.concat([b.unsqueeze(x, 0) for x in items], 0)
                return b.op("Gather", stacked, b.reshape(node.inputs[1], []))
            case "SequenceAt":
                return items[_position(node, len(items), 0)]
            case "SequenceLength":
                return b.constant(len(items))
            case "SequenceInsert":
                items.insert(_position(node, len(items), len(items)), node.inputs[1])
                return _holding(items)
            case "SequenceErase":
                del items[_position(node, len(items), -1)]
                return _holding(items)
            case "SequenceMap":
                columns = [[x] * len(items) if x.dtype else _items(x) for x in node.inputs]
                require(all(len(column) == len(items) for column in columns), "its sequences differ in length")
                rows = [replay(node["body"], row, b) for row in zip(*columns, strict=True)]
                return [_holding(row[index] for row in rows) for index in range(len(node.outputs))]
        require(items, "the sequence is empty")
        return b.concat([b.unsqueeze(x, node["axis"]) if node["new_axis"] else x for x in items], node["axis"])

    def _split(self, node: Node, b: Builder) -> list[Tensor]:
        x, axis, given = node.inputs[0], node["axis"], node.optional(1)
        if given is not None and given.rank == 1 and given.size:
            return b.ops("Split", x, b.cast(given, TensorProto.INT64), outputs=given.size, axis=axis)
        sizes = node.get("split", 1)
        if isinstance(sizes, int):
            require(sizes > 0, f"a part cannot have length {sizes}")
            sizes = np.diff([*range(0, x.length(axis), sizes), x.length(axis)]).tolist()
        parts = b.ops("Split", x, sizes, outputs=len(sizes), axis=axis) if sizes else []
        return parts if given or node["keepdims"] else [b.squeeze(part, axis) for part in parts]


class KnownOptional(ForParser):
    """The element itself, where it is known to be there or not"""

    ops = ("Optional", "OptionalGetElement", "OptionalHasElement", "Identity")

    def matches(self, node: Node) -> bool:
        return super().matches(node) and (node.op != "Identity" or isinstance(node.inputs[0], Items))

    def generate(self) -> Iterator[Case]:
        yield Case.graph("""(float[N,3] x) => (float[N,3] y, bool there) {
            maybe = Optional(x)
            there = OptionalHasElement(maybe)
            inner = OptionalGetElement(maybe)
            y = Relu(inner)
        }""")
        yield Case([(2, 3)]).of("OptionalGetElement").at_opset(18)

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x = node.optional(0)
        if x is not None and node.op == "Identity":
            return x
        require(x is None or x.dtype or isinstance(x, Items), "whether it has an element is known only at run time")
        is_there = x is not None and not isinstance(x, _Nothing)
        if node.op == "OptionalHasElement":
            return b.constant(is_there)
        require(is_there or node.op == "Optional", "the optional is empty")
        if node.op == "Optional":
            return _Nothing("nothing") if x is None else x if isinstance(x, Items) else _Something("it", parts=(x,))
        assert x is not None
        return x.parts[0] if isinstance(x, _Something) else x
