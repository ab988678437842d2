"""Linear maps, as MatMul."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from operators.base import Builder, Case, Decomposition, Input, Node, Tensor, weights
from operators.base.terms import along, finite, real, scaled
from operators.ir.integers import largest_divisor

_LONGEST_TRIANGLE, _BLOCK = 256, 32


class Gemm(Decomposition):
    """alpha * A @ B + beta * C"""

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 12), weights(7, 12), weights(7)], transB=1)
        yield Case([(12, 3), weights(12, 7), weights(3, 1)], transA=1, alpha=0.5, beta=-2.0)
        yield Case([weights(4, 6), (5, 6), (4, 5)], transB=1, alpha=3.0, beta=0.5)
        yield Case([Input((2, 6), np.float16), weights(6, 4).astype(np.float16)])
        yield Case([(3, 6), (6, 4)]).declined("--all-dla")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        left, right = (
            b.move_axis(x, -1, -2) if node[flag] and x.rank > 1 else x
            for x, flag in zip(map(real, node.inputs), ("transA", "transB"), strict=False)
        )
        product, bias = scaled(left @ right, node["alpha"]), node.optional(2)
        return product if bias is None or node["beta"] == 0 else product + scaled(bias, node["beta"])


class CumSum(Decomposition):
    """x @ a triangle of ones; a long axis in blocks, each with the total of those before it"""

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 6, 3, 4), np.int64(1)])
        yield Case([(2, 3, 5), np.int32(-1)], exclusive=1, reverse=1)
        yield Case([(7,), np.int64(0)], exclusive=1)
        yield Case([Input((1, 2, 3, 300), range=(0, 1)), np.int64(3)])
        yield Case([Input((1, 1031, 2), range=(0, 1)), np.int64(1)], exclusive=1, reverse=1)

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, axis = finite(real(node.inputs[0])), node.axis()
        return _scan(b, x, axis, node["exclusive"], node["reverse"])


def _scan(b: Builder, x: Tensor, axis: int, exclusive: int, reverse: int) -> Tensor:
    """Each level of blocks shortens the axis by a factor, so the weights do not grow with its square."""
    length = x.length(axis)
    if length <= _LONGEST_TRIANGLE:
        later = np.tri(length, k=-exclusive, dtype=x.numpy_dtype)
        return along(b, x, axis, later if reverse else later.T)
    block = largest_divisor(length, _BLOCK)
    block = block if block >= _BLOCK // 4 else _BLOCK
    if padding := -length % block:
        x = b.op("Pad", x, [0] * (x.rank + axis) + [padding] + [0] * (x.rank - axis - 1))
    blocks = b.reshape(x, (*x.dims[:axis], x.length(axis) // block, block, *x.dims[axis + 1 :]))
    before = _scan(b, b.sum(blocks, [axis + 1]), axis, 1, reverse)
    y = b.reshape(_scan(b, blocks, axis + 1, exclusive, reverse) + before, x.dims)
    return b.slice(y, axis, 0, length) if padding else y


class Einsum(Decomposition):
    """Transpose, ReduceSum, and a MatMul or Mul for each further operand"""

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 5, 6), weights(3, 4, 6)], equation="bnc,hdc->bhnd")
        yield Case([weights(3, 4, 6), (2, 3, 6, 5)], equation="hij, ...hjk -> ...hik")
        yield Case([(3, 4)], equation="ji")
        yield Case([(2, 3, 4)], equation="ijk->kj")
        yield Case([(2, 4, 4)], equation="...ii->...i")
        yield Case([(2, 3), (2, 4)], equation="bi,bj->bij")
        yield Case([(2, 3), (2, 3)], equation="bi,bi->b")
        yield Case([(2, 1, 3), weights(4, 3), weights(4, 5)], equation="bhi,hi,hj->bj")
        yield Case([(2, 3, 4), (2, 5, 4)], equation="bid,bjd->bij").using(all_dla=True)
        yield Case([(2, 3, 4), (2, 5, 4)], equation="bid,bjd->bij").declined("--all-dla")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        terms, result = _subscripts(node["equation"], [real(x).rank for x in node.inputs])
        operands = [_without_repeats(b, x, term) for x, term in zip(node.inputs, terms, strict=True)]
        x, term = operands[0]
        for index, (other, other_term) in enumerate(operands[1:], 2):
            needed = result + "".join(later for _, later in operands[index:])
            x, term = _contract(
                b, *_summed(b, x, term, needed + other_term), *_summed(b, other, other_term, needed + term), needed
            )
        x, term = _summed(b, x, term, result)
        return b.reshape(_ordered(b, x, term, [label for label in result if label in term]), node.outputs[0].dims)


def _subscripts(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """One character for each axis of each operand and of the result. Digits and the like stand for an ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    ellipsis = "".join(chr(ord("0") + index) for index in range(max(hidden)))
    if not arrow:
        result = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    terms = [term.replace("...", ellipsis[len(ellipsis) - count :]) for term, count in zip(terms, hidden, strict=True)]
    return terms, result.replace("...", ellipsis)


def _ordered(b: Builder, x: Tensor, term: str, labels: Sequence[str]) -> Tensor:
    return b.transpose(x, [term.index(label) for label in labels])


def _without_repeats(b: Builder, x: Tensor, term: str) -> tuple[Tensor, str]:
    """Take the diagonal of repeated labels, and drop the axes of length 1, which broadcast."""
    term = "".join(label for label, length in zip(term, x.dims, strict=True) if length != 1)
    x = b.reshape(x, [length for length in x.dims if length != 1])
    while repeated := next((label for label in term if term.count(label) > 1), None):
        axes = [axis for axis, label in enumerate(term) if label == repeated]
        others, length = [axis for axis in range(x.rank) if axis not in axes], x.length(axes[0])
        merged = b.reshape(b.transpose(x, others + axes), [*map(x.length, others), length ** len(axes)])
        x = b.take(merged, np.arange(length) * sum(length**power for power in range(len(axes))), len(others))
        term = term.replace(repeated, "") + repeated
    return x, term


def _summed(b: Builder, x: Tensor, term: str, needed: str) -> tuple[Tensor, str]:
    unused = [axis for axis, label in enumerate(term) if label not in needed]
    return b.sum(x, unused, keepdims=False), "".join(label for label in term if label in needed)


def _contract(b: Builder, x: Tensor, x_term: str, y: Tensor, y_term: str, needed: str) -> tuple[Tensor, str]:
    lengths = dict(zip(x_term + y_term, x.dims + y.dims, strict=True))
    batch = [label for label in x_term if label in y_term and label in needed]
    inner = [label for label in x_term if label in y_term and label not in needed]
    rows = [label for label in x_term if label not in y_term]
    columns = [label for label in y_term if label not in x_term]

    def matrices(z: Tensor, term: str, *groups: list[str]) -> Tensor:
        shape = [lengths[label] for label in batch] + [math.prod(lengths[label] for label in g) for g in groups]
        return b.reshape(_ordered(b, z, term, batch + groups[0] + groups[1]), shape)

    left = matrices(x, x_term, rows, inner)
    if inner and (rows or columns):
        product = left @ matrices(y, y_term, inner, columns)
    elif inner:
        product = b.sum(left * matrices(y, y_term, columns, inner), [len(batch) + 1])
    else:
        product = left * matrices(y, y_term, inner, columns)
    term = "".join(batch + rows + columns)
    return b.reshape(product, [lengths[label] for label in term]), term
