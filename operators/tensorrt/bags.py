"""The Loop that PyTorch writes for an EmbeddingBag. TensorRT lets no shape depend on the step of a loop."""

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import TensorProto

from operators.base import Builder, Case, Graph, Input, Node, Tensor, ints, require, weights
from operators.base.terms import real, reduced_axes
from operators.ir.graph import substitute
from operators.ir.shape_tensors import shaped_by_the_step
from operators.tensorrt import ForParser
from operators.tensorrt.extents import count_to, extent

_NEUTRAL = {"ReduceSum": 0.0, "ReduceMean": 0.0, "ReduceMax": -np.inf}

_BAGS = """(int64[N] ids, int64[B] starts, int64[B] stops, float[N] gains, float[20,4] table) => (float[B,4] y)
    <int64[1] first = {{0}}, int64[1] second = {{1}}, bool yes = {{1}}> {{
    count = Size(starts)
    y = Loop(count, yes) <body = bag (int64 i, bool go) => (bool on, float[4] pooled) {{
        on = Identity(go)  at = Unsqueeze(i, first)  start = Gather(starts, at)  stop = Gather(stops, at)
        own = Slice(ids, start, stop, first)  rows = Gather(table, own)  {}
    }}>
}}"""


class MaskedBags(ForParser):
    """The same Loop, which reduces all rows under a mask, and not a Slice of them"""

    ops = ("Loop",)

    def matches(self, node: Node) -> bool:
        if not (super().matches(node) and (found := shaped_by_the_step(node))):
            return False
        steps = node["body"].nodes
        cuts_rows = all(each.is_op("Slice") and each in steps for each in found)
        return cuts_rows and any(each.is_op(*_NEUTRAL) for each in steps)

    def generate(self) -> Iterator[Case]:
        starts, stops = (Input((4,), np.int64, values=ints(*each)) for each in ((0, 3, 3, -4), (3, 3, 8, 99)))
        inputs = Input((12,), np.int64, (0, 19)), starts, stops, (12,), weights(20, 4)
        weighted = "g = Slice(gains, start, stop, first)  c = Unsqueeze(g, second)  m = Mul(rows, c)  "
        for end in (
            "pooled = ReduceSum<keepdims=0>(rows, first)",
            "pooled = ReduceMean<axes=[0], keepdims=0>(rows)",
            "most = ReduceMax<axes=[0], keepdims=0>(rows)  pooled = Tanh(most)",
            weighted + "pooled = ReduceSum<keepdims=0>(m, first)",
        ):
            yield Case.graph(_BAGS.format(end), *inputs)
        mixed = "s = Softmax<axis=0>(rows)  pooled = ReduceSum<keepdims=0>(s, first)"
        yield Case.graph(_BAGS.format(mixed), *inputs).declined("Softmax")

    def reconstruct(self, node: Node, b: Builder) -> Sequence[Tensor]:
        body, cuts = node["body"], shaped_by_the_step(node)
        masks: dict[Tensor, Tensor] = {}  # for each tensor whose rows are those of one bag, which of all rows they are
        whole: dict[Tensor, Tensor] = {}  # what stands for a tensor in the new body
        known: dict[tuple[object, ...], Tensor] = {}
        with Builder(f"{b.prefix}/bag") as inner:
            for old in body.nodes:
                step, y = substitute(old, whole), old.outputs[0]
                own = {masks[x] for x in old.reads if x in masks}
                if old in cuts and not own:
                    masks[y] = _mask(inner, step, known)
                    whole[y] = _masked(inner, masks[y], step.inputs[0], 0)  # 0 is a valid index, too
                elif own and old.is_op(*_NEUTRAL):
                    whole[y] = _reduced(inner, step, own.pop())
                elif own:
                    is_by_row = len(own) == 1 and _works_by_row(step, [x in masks for x in old.inputs])
                    require(is_by_row, f"its {old.op} does not treat each row of a bag on its own")
                    masks[y], whole[y] = own.pop(), inner.op(old.op, *step.inputs, opset=old.opset, **old.attrs)
                else:
                    inner.nodes.append(step)
        require(masks.keys().isdisjoint(body.outputs), "its steps give results of different lengths")
        masked = Graph(inner.nodes, body.inputs, [whole.get(y, y) for y in body.outputs]).pruned()
        results = b.ops("Loop", *node.inputs, outputs=len(node.outputs), opset=node.opset, body=masked)
        for result, output in zip(results, node.outputs, strict=True):
            result.dtype, result.shape = output.dtype, output.shape
        return results


def _mask(b: Builder, cut: Node, known: dict[tuple[object, ...], Tensor]) -> Tensor:
    """Returns whether the Slice takes each row. Slices with the same bounds share one mask."""
    x, start, stop = cut.inputs[:3]
    is_of_rows = cut.get("axes", [0]) == [0] and cut.get("steps", [1]) == [1] and start.shape == (1,)
    require(is_of_rows, "its Slice does not take a run of rows")
    if (key := (start, stop, x.shape[0] if x.shape and x.shape[0] else x)) not in known:
        length = extent(b, x, 0)
        rows, bounds = count_to(b, length), (b.cast(bound, TensorProto.INT64) for bound in (start, stop))
        start, stop = (b.op("Where", b.op("Less", bound, 0), bound + length, bound) for bound in bounds)
        known[key] = b.op("And", b.op("Not", b.op("Less", rows, start)), b.op("Less", rows, stop))
    return known[key]


def _masked(b: Builder, mask: Tensor, x: Tensor, filler: float) -> Tensor:
    return b.op("Where", b.unsqueeze(mask, *range(1, x.rank)), x, filler)


def _works_by_row(node: Node, of_the_bag: list[bool]) -> bool:
    rank = node.outputs[0].rank
    if node.is_op("Gather"):
        return of_the_bag == [False, True] and node.axis() == 0
    if node.is_op("Unsqueeze"):
        return all(axis % rank for axis in node["axes"])
    pairs = zip(node.inputs, of_the_bag, strict=True)
    return node.is_op("Mul", "Add", "Cast", "Identity") and all((x.rank == rank) == is_own for x, is_own in pairs)


def _reduced(b: Builder, node: Node, mask: Tensor) -> Tensor:
    require(reduced_axes(node) == [0], "it reduces more than the rows of a bag")
    rows = _masked(b, mask, real(node.inputs[0]), _NEUTRAL[node.op])
    if node.op == "ReduceMax":
        return b.max(rows, [0], node["keepdims"])
    if node.op == "ReduceMean":  # before the sum, which FP16 might not hold; an empty bag gives 0, as in PyTorch
        count = b.sum(b.cast(mask, TensorProto.INT32), [0], keepdims=False)
        rows = rows / b.cast(b.op("Max", count, 1), rows.dtype)
    return b.sum(rows, [0], node["keepdims"])
