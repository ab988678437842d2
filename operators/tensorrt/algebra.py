"""Linear algebra in forms that the parser lacks."""

import itertools
import string
from collections import Counter
from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from operators.base import Builder, Case, Input, Node, Tensor, require, weights
from operators.ir.graph import FLOATS
from operators.tensorrt import ForParser
from operators.tensorrt.extents import extents, shaped

LARGEST_DET = 8


class CofactorExpansion(ForParser):
    """Laplace's expansion, row by row, with all the minors of one size at once"""

    ops = ("Det",)

    def generate(self) -> Iterator[Case]:
        yield from (Case([shape]) for shape in ((1, 1), (2, 2), (2, 3, 3, 3), (2, LARGEST_DET, LARGEST_DET)))
        yield Case.graph("(float[N,4,4] x) => (float[N] y) { y = Det(x) }")
        yield Case([(9, 9)]).declined("above 8")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x = node.inputs[0]
        size, last = x.length(-1), x.rank - 2
        require(0 < size <= LARGEST_DET, f"size {size} is 0 or above {LARGEST_DET}")
        minors = b.take(x, 0, last)
        known: list[tuple[int, ...]] = list(itertools.combinations(range(size), 1))
        for row in range(1, size):
            subsets = list(itertools.combinations(range(size), row + 1))
            without = [[known.index((*s[:i], *s[i + 1 :])) for i in range(row + 1)] for s in subsets]
            with b.in_float32():  # a minor may overflow where the determinant does not
                terms = b.take(b.take(x, row, last), np.array(subsets), last) * b.take(minors, np.array(without), last)
                minors, known = b.sum(terms * (-1.0) ** (row + np.arange(row + 1)), [-1], keepdims=False), subsets
        return b.squeeze(minors, -1)


class PlainEinsum(ForParser):
    """Einsums of two operands each, with a letter for every axis, no diagonal and no broadcasting"""

    ops = ("Einsum",)

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 1, 3, 4), (1, 5, 4, 2)], equation="...ij, ...jk -> ...ik")
        yield Case([(2, 4, 4)], equation="...ii->...i")
        yield Case([(3, 2, 3), (2, 4)], equation="iji,jk")
        yield Case([(2, 3, 4), (4, 5), (5, 2)], equation="...B,Ba,aZ")
        yield Case([(2, 1), (3, 4)], equation="ij,jk->ik")
        yield Case([Input((2, 3), np.int32)] * 2, equation="ij,kj->ik").declined("floats")
        yield Case.graph(
            '(float[N,L,4] x, float[4,3] w) => (float[N,L,3] y) { y = Einsum<equation="...i,ij->...j">(x, w) }'
        )

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        require(node.inputs[0].numpy_dtype.kind not in "iu", "it is written only for floats")
        terms, result = _lettered(node)
        operands = [_diagonal(b, x, term) for x, term in zip(node.inputs, terms, strict=True)]
        full = {letter for x, term in operands for letter, size in zip(term, x.shape or (), strict=True) if size != 1}
        for index, (x, term) in enumerate(operands):
            spread = [axis for axis, size in enumerate(x.shape or ()) if size == 1 and term[axis] in full]
            operands[index] = b.squeeze(x, *spread), "".join(c for axis, c in enumerate(term) if axis not in spread)
        while True:
            pair, operands = operands[:2], operands[2:]
            later = result + "".join(term for _, term in operands)
            letters = dict.fromkeys("".join(term for _, term in pair))
            kept = "".join(letter for letter in letters if letter in later) if operands else result
            y = b.op("Einsum", *(x for x, _ in pair), equation=",".join(term for _, term in pair) + "->" + kept)
            if not operands:
                return y
            operands.insert(0, (y, kept))


def _lettered(node: Node) -> tuple[list[str], str]:
    """The operands' terms and the result's, in lower case and without ellipses."""
    left, arrow, result = node["equation"].replace(" ", "").partition("->")
    counts, terms = Counter(filter(str.isalpha, left)), left.split(",")
    if not arrow:
        result = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    hidden = [x.rank - len(term.replace("...", "")) for x, term in zip(node.inputs, terms, strict=True)]
    require(len(counts) + max(hidden) <= len(string.ascii_lowercase), "it has more axes than there are letters")
    names = str.maketrans(dict(zip(counts, string.ascii_lowercase, strict=False)))
    spare = string.ascii_lowercase[len(counts) :][: max(hidden)]
    terms = [
        term.translate(names).replace("...", spare[len(spare) - n :]) for term, n in zip(terms, hidden, strict=True)
    ]
    return terms, result.translate(names).replace("...", spare)


def _diagonal(b: Builder, x: Tensor, term: str) -> tuple[Tensor, str]:
    for letter in [letter for letter, count in Counter(term).items() if count > 1]:
        same = [axis for axis, other in enumerate(term) if other == letter]
        rest = [axis for axis in range(len(term)) if axis not in same]
        size, x = x.length(same[0]), b.transpose(x, rest + same)
        flat = shaped(b, x, [*extents(b, x)[: len(rest)], size ** len(same)])
        x = b.take(flat, np.arange(size) * sum(size**power for power in range(len(same))), len(rest))
        term = term.replace(letter, "") + letter
    return x, term


class GemmByMatMul(ForParser):
    """alpha * MatMul(a, b) + beta * c, at any rank and for integers"""

    ops = ("Gemm",)

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 3, 4), weights(5, 4), weights(5)], transB=1, alpha=0.5, beta=2.0).at_opset(29)
        yield Case([(4,), weights(4, 5)]).at_opset(29)
        yield Case([Input((4, 3), np.int32), Input((4, 5), np.int32), Input((5,), np.int32)], transA=1)

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        (x, w), bias, alpha, beta = node.inputs[:2], node.optional(2), node["alpha"], node["beta"]
        require(x.numpy_dtype.kind not in "iu" or alpha % 1 == beta % 1 == 0, "it scales integers by a fraction")
        y = (b.move_axis(x, -1, -2) if node["transA"] else x) @ (b.move_axis(w, -1, -2) if node["transB"] else w)
        y = y if alpha == 1 else y * alpha
        return y if bias is None or not beta else y + (bias if beta == 1 else bias * beta)


class VectorAsRow(ForParser):
    """MatMul with the vector as a matrix of one row"""

    ops = ("MatMul",)

    def matches(self, node: Node) -> bool:
        ranks = [len(x.shape or ()) for x in node.inputs]
        return super().matches(node) and node.inputs[0].dtype in FLOATS and ranks[0] == 1 and ranks[1] > 2

    def generate(self) -> Iterator[Case]:
        yield Case([(4,), (2, 4, 3)])

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        return b.squeeze(b.unsqueeze(node.inputs[0], 0) @ node.inputs[1], -2)


class IntegerMatMul(ForParser):
    """Mul, then ReduceSum, so that integers stay exact"""

    ops = ("MatMul",)

    def matches(self, node: Node) -> bool:
        return super().matches(node) and node.inputs[0].dtype in (TensorProto.INT32, TensorProto.INT64)

    def generate(self) -> Iterator[Case]:
        for left, right in ((2, 3, 4), (4, 5)), ((4,), (2, 4, 3)), ((3, 4), (4,)):
            yield Case([Input(left, np.int32, (-9000, 9000)), Input(right, np.int32, (-9000, 9000))])

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, w = node.inputs
        if w.rank == 1:
            return b.sum(x * w, [-1], keepdims=False)
        return b.sum(b.unsqueeze(x, -1) * (w if x.rank == 1 else b.unsqueeze(w, -3)), [-2], keepdims=False)
