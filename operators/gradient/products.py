"""Products of matrices. Gemm, and an Einsum that is not plain, have decompositions."""

from collections.abc import Iterator

from operators.base import Builder, Case, Node, Tensor, require
from operators.gradient.rule import Backward, broadcast, unbroadcast


class MatMulGradient(Backward):
    """g @ B' and A' @ g, summed over what was broadcast"""

    ops = ("MatMul",)
    operands = 2

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 1, 2, 3), (3, 3, 2)])
        yield Case([(3,), (2, 3, 4)])
        yield Case([(2, 4, 3), (3,)])
        yield Case([(3,), (3,)])
        yield Case.graph("(float[N,L,3] x, float[3,2] w) => (float[N,L,2] y) { y = MatMul(x, w) }")

    def backward(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        left, right = node.inputs
        if right.rank == 1:
            right, g = b.unsqueeze(right, 1), b.unsqueeze(g, -1)
        if left.rank == 1:
            left, g = b.unsqueeze(left, 0), b.unsqueeze(g, -2)
        if index:
            g = unbroadcast(b, b.move_axis(left, -1, -2) @ g, right, [left], spared=2)
        else:
            g = unbroadcast(b, g @ b.move_axis(right, -1, -2), left, [right], spared=2)
        return b.squeeze(g, index) if node.inputs[index].rank == 1 else g


class EinsumGradient(Backward):
    """The Einsum of g and the other operand, repeated along the axes that neither has"""

    ops = ("Einsum",)
    operands = None

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 3, 2), (2, 2, 3)], equation="bik,bkj->bji")
        yield Case([(2, 3, 2), (4,)], equation="ijk,l->kl")
        yield Case([(2, 3)], equation="ij->")
        yield Case([(2, 1, 2, 3), (1, 3, 3, 2)], equation="...ij, ...jk")
        yield Case([(3, 2, 3), (2, 4), (4,)], equation="iJi,Jk,k->i")

    def backward(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        left, arrow, result = node["equation"].replace(" ", "").partition("->")
        terms = left.split(",")
        sizes = {pair for term, x in zip(terms, node.inputs, strict=True) for pair in zip(term, x.shape or ())}  # noqa: B905
        require(arrow and "." not in left and all(len(set(term)) == len(term) for term in terms), "it is not plain")
        require(all(size == 1 or (letter, 1) not in sizes for letter, size in sizes), "it broadcasts")
        own, others = terms.pop(index), [*node.inputs[:index], *node.inputs[index + 1 :]]
        kept = "".join(letter for letter in own if letter in "".join((result, *terms)))
        if not result:  # TensorRT takes no operand without axes
            g = b.op("Einsum", *others, equation=f"{','.join(terms)}->{kept}") * g if others else g
        else:
            g = b.op("Einsum", g, *others, equation=f"{','.join((result, *terms))}->{kept}")
        g = b.unsqueeze(g, *(axis for axis, letter in enumerate(own) if letter not in kept))
        return g if kept == own else broadcast(b, g, node.inputs[index])
