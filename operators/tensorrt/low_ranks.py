"""Operators whose TensorRT layer needs more axes than the model gives it."""

from collections.abc import Iterator

from operators.base import Builder, Case, Node, Tensor
from operators.tensorrt import ForParser
from operators.tensorrt.spelling import is_idle_sum

_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")
LOWEST_RANKS = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "ArgMax", "ArgMin"), 2),
    **{f"Reduce{kind}": 1 for kind in _REDUCTIONS},
    "LRN": 4,
}


class WithAnExtraAxis(ForParser):
    """The same node, on its input with one more axis of length 1"""

    ops = tuple(LOWEST_RANKS)

    def matches(self, node: Node) -> bool:
        return super().matches(node) and lacks_an_axis(node)

    def generate(self) -> Iterator[Case]:
        yield from (Case([(7,)], axis=0).of(op) for op in ("Softmax", "LogSoftmax", "ArgMax"))
        yield Case([(7,)], axis=-1, keepdims=0, select_last_index=1).of("ArgMin")
        yield Case.graph("(float[N] x) => (int64 y) { y = ArgMax<keepdims=0>(x) }")
        yield from (Case([()]).of(op) for op in ("ReduceMean", "ReduceSumSquare"))

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x = node.inputs[0]
        if x.rank == 0:
            return b.op(node.op, b.unsqueeze(x, 0), keepdims=0)
        if node.op == "LRN":
            return b.squeeze(b.op("LRN", b.unsqueeze(x, 3), **node.attrs), 3)
        return b.squeeze(b.op(node.op, b.unsqueeze(x, 0), **(node.attrs | {"axis": 1})), 0)


def lacks_an_axis(node: Node) -> bool:
    shape = node.inputs[0].shape
    is_flattened = node.op.endswith("Softmax") and node.opset < 13  # the parser makes a matrix of it
    return shape is not None and len(shape) == LOWEST_RANKS[node.op] - 1 and not (is_flattened or is_idle_sum(node))
