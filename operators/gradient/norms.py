"""The norms that no target needs spelled out."""

from collections.abc import Iterator

from operators.base import Builder, Case, Input, Node, Tensor, require
from operators.base.case import CaseInput
from operators.gradient.rule import Composite, padded


class FrozenNormGradient(Composite):
    """That of (x - mean) scale / sqrt(variance + epsilon) + shift"""

    ops = ("BatchNormalization",)

    def matches(self, node: Node) -> bool:
        return super().matches(node) and not node.get("training_mode")

    def generate(self) -> Iterator[Case]:
        parameters: list[CaseInput] = [(3,), (3,), (3,), Input((3,), range=(0.5, 2))]
        yield Case([(2, 3, 2, 2), *parameters], epsilon=0.1)
        yield Case([(2, 3), *parameters]).at_opset(9)

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x = node.inputs[0]
        require(len(node.writes) == 1 and node.get("spatial", 1), "it is in a form for training from before opset 14")
        scale, shift, mean, variance = (
            b.unsqueeze(b.cast(each, x.dtype), *range(1, x.rank - 1)) for each in node.inputs[1:]
        )
        return (x - mean) * (scale / b.op("Sqrt", variance + node["epsilon"])) + shift


class LpNormGradient(Composite):
    """That of sum(abs(x)^p)^(1/p), or of x divided by it"""

    ops = ("LpNormalization", "GlobalLpPool")

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 3)])
        yield Case([(3, 2)], p=1, axis=0)
        yield Case([(1, 2, 3, 2)], p=3).of("GlobalLpPool")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, p = node.inputs[0], node["p"]
        axes = list(range(2, x.rank)) if node.op == "GlobalLpPool" else [node.axis()]
        if p in (1, 2):
            norm = b.op(f"ReduceL{p}", x, axes=axes)
        else:
            norm = b.op("Pow", b.sum(b.op("Pow", b.op("Abs", x), b.constant(p, x)), axes), b.constant(1 / p, x))
        return norm if node.op == "GlobalLpPool" else x / b.op("Where", b.op("Equal", norm, 0), 1, norm)


class LRNGradient(Composite):
    """That of x (bias + alpha mean(x^2 over nearby channels))^-beta"""

    ops = ("LRN",)

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 5, 2, 2)], size=3, alpha=0.4, beta=0.6, bias=1.5)

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, size = node.inputs[0], node["size"]
        squares = padded(b, x * x, 1, (size - 1) // 2, size // 2)
        total = b.op("Sum", *(b.slice(squares, 1, at, at + x.length(1)) for at in range(size)))
        return x * b.op("Pow", total * (node["alpha"] / size) + node["bias"], b.constant(-node["beta"], x))
