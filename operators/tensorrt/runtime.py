"""ONNX Runtime's fused operators, taken apart into the standard ones."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from onnx import TensorProto

from operators.base import Builder, Case, Decomposition, Input, Node, Serves, Tensor, ints, require, weights
from operators.base.builder import OPSET
from operators.base.case import CaseInput
from operators.ir import schemas
from operators.tensorrt import on
from operators.tensorrt.extents import count_to, extent

_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh", "HardSwish"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}
_EPSILON = 1e-12
_TOKENS = (2, 5, 8)


class FromRuntime(Decomposition):
    """ONNX has no schema for these operators, so their defaults are written where they are read."""

    domains: ClassVar[tuple[str, ...]] = ("com.microsoft",)
    serves = Serves.BOTH


def on_both(*cases: Case) -> Iterator[Case]:
    yield from cases
    yield from on("8.5", *cases)


def plus(x: Tensor, *others: Tensor | None) -> Tensor:
    for other in others:
        x = x if other is None else x + other
    return x


def _standard_attributes(node: Node, op: str) -> dict[str, Any]:
    return {name: value for name, value in node.attrs.items() if name in schemas.attribute_types(op, OPSET)}


class RuntimeGelu(FromRuntime):
    """Gelu(x + bias), with Tanh for FastGelu; QuickGelu is x * sigmoid(alpha x)"""

    ops = ("Gelu", "BiasGelu", "FastGelu", "QuickGelu")

    def generate(self) -> Iterator[Case]:
        yield from on_both(
            Case([_TOKENS]),
            Case([_TOKENS, weights(8)]).of("BiasGelu"),
            Case([_TOKENS, weights(8)]).of("FastGelu"),
            Case([_TOKENS]).of("QuickGelu"),
        )

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x = plus(node.inputs[0], node.optional(1))
        if node.op == "QuickGelu":
            alpha = node.get("alpha", 1.702)
            return x * b.sigmoid(x if alpha == 1 else x * alpha)
        return b.op("Gelu", x, approximate="tanh" if node.op == "FastGelu" else "none", opset=20)


class FusedActivation(FromRuntime):
    """Conv plus Z, or Gemm, then the named activation"""

    ops = ("FusedConv", "FusedGemm")

    def generate(self) -> Iterator[Case]:
        conv: list[CaseInput] = [(1, 4, 6, 6), weights(8, 4, 3, 3), weights(8)]
        gemm: list[CaseInput] = [(3, 8), weights(5, 8), weights(5)]
        yield from on_both(
            Case([*conv, (1, 8, 6, 6)], pads=[1, 1, 1, 1], activation="Relu"),
            Case(conv, strides=[2, 2], activation="Clip", activation_params=[0.0, 6.0]),
            Case(conv, activation="HardSigmoid", activation_params=[0.3, 0.4]),
            Case(gemm, transB=1, activation="LeakyRelu", activation_alpha=0.2).of("FusedGemm"),
        )

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        op, activation = node.op.removeprefix("Fused"), node.get("activation")
        y = plus(b.op(op, *node.inputs[:3], **_standard_attributes(node, op)), node.optional(3))
        if not activation:
            return y
        require(activation in _ACTIVATIONS, f"the activation {activation} is not known")
        names = _ACTIVATIONS[activation]
        values = node.get("activation_params") or [node.get(f"activation_{name}") for name in names]
        if activation == "Clip":
            return b.op("Clip", y, *values)
        return b.op(activation, y, **dict(zip(names, values, strict=False)))


class FusedMatMul(FromRuntime):
    """alpha * MatMul of the transposed operands"""

    ops = ("FusedMatMul", "TransposeMatMul")

    def generate(self) -> Iterator[Case]:
        yield from on_both(Case([_TOKENS, weights(6, 8)], transB=1, alpha=0.5))
        yield from on(
            "10.3",
            Case([(4, 2, 3, 5), (6, 2, 3, 4)], transA=1, transB=1, transBatchA=1, transBatchB=1),
            Case([(4,), (2, 4, 3)], transA=1).of("TransposeMatMul"),
        )

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        operands = []
        for x, side in zip(node.inputs, "AB", strict=True):
            if (node.get(f"trans{side}") or node.get(f"transBatch{side}")) and x.rank > 1:
                order = list(range(x.rank))
                if node.get(f"transBatch{side}"):
                    order.insert(-1, order.pop(0))
                if node.get(f"trans{side}"):
                    order[-2:] = order[:-3:-1]
                x = b.transpose(x, order)
            operands.append(x)
        y, alpha = operands[0] @ operands[1], node.get("alpha", 1)
        return y if alpha == 1 else y * alpha


class SkipNorm(FromRuntime):
    """LayerNormalization, or RMSNormalization, of x + skip + bias"""

    ops = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")

    def generate(self) -> Iterator[Case]:
        yield from on_both(
            Case([_TOKENS, _TOKENS, weights(8), weights(8), weights(8)], epsilon=1e-5),
            Case([_TOKENS, (1, 5, 8), weights(8)], epsilon=1e-5).of("SkipSimplifiedLayerNormalization"),
        )
        text = """(float[N,L,8] x, float[8] g) => (float[N,L,8] y, float[N,L,8] total) {
            y, "", "", total = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>(x, x, g, g)
        }"""
        yield from on("10.3", Case.graph(text))

    def reconstruct(self, node: Node, b: Builder) -> Sequence[Tensor | None]:
        (x, skip, scale), epsilon = node.inputs[:3], node.get("epsilon", _EPSILON)
        if node.op == "SkipLayerNormalization":
            total = plus(x, node.optional(4), skip)
            return b.op("LayerNormalization", total, scale, node.optional(3), epsilon=epsilon), None, None, total
        total = plus(x, node.optional(3), skip)
        return b.op("RMSNormalization", total, scale, epsilon=epsilon, opset=23), None, None, total


class SimplifiedNorm(FromRuntime):
    """RMSNormalization"""

    ops = ("SimplifiedLayerNormalization",)
    domains = ("",)

    def generate(self) -> Iterator[Case]:
        yield from on_both(Case([_TOKENS, weights(8)]))

    def reconstruct(self, node: Node, b: Builder) -> Sequence[Tensor | None]:
        x, scale = node.inputs
        settings = {"axis": node.get("axis", -1), "epsilon": node.get("epsilon", 1e-5)}
        return b.op("RMSNormalization", b.cast(x, scale.dtype), scale, opset=23, **settings), None


class EmbeddingNorm(FromRuntime):
    """LayerNormalization of the sum of three Gathers; the mask's index is its sum"""

    ops = ("EmbedLayerNormalization",)
    serves = Serves.TENSORRT

    def generate(self) -> Iterator[Case]:
        ids, segments = Input((2, 5), np.int32, (0, 9)), Input((2, 5), np.int32, (0, 1))
        mask = Input((2, 5), np.int32, values=ints(1, 1, 1, 0, 0, 1, 1, 1, 1, 1))
        words, places, norm = weights(10, 8), weights(12, 8), [weights(8), weights(8)]
        yield Case([ids, segments, words, places, weights(2, 8), *norm, mask]).giving(2)
        yield Case([ids, None, words, places, None, *norm, None, Input((1, 5), np.int32, (0, 9))]).giving(3)

    def reconstruct(self, node: Node, b: Builder) -> Sequence[Tensor]:
        ids, segments, words, places, kinds, scale, bias = node.inputs[:7]
        positions = node.optional(8) or count_to(b, extent(b, ids, 1))
        total = b.op("Gather", words, ids) + b.op("Gather", places, positions)
        total = plus(total, node.optional(1) and b.op("Gather", kinds, segments))
        if mask := node.optional(7):
            lengths = b.sum(b.cast(b.op("Equal", mask, 1), TensorProto.INT32), [1], keepdims=False)
        else:
            lengths = b.op("Expand", np.int32(0), extent(b, ids, 0))
        return b.op("LayerNormalization", total, scale, bias, epsilon=node.get("epsilon", _EPSILON)), lengths, total


class StandardNamesake(FromRuntime):
    """The standard operator of the same name"""

    ops = ("Trilu", "GridSample", "GatherND", "QuantizeLinear", "DequantizeLinear")
    serves = Serves.TENSORRT

    def generate(self) -> Iterator[Case]:
        yield Case([(3, 4), np.array(1)], upper=0)
        yield Case([(1, 2, 4, 4), Input((1, 3, 3, 2), range=(-1, 1))], mode="bicubic").of("GridSample")
        yield Case([(3, 4), Input((2, 1), np.int32, (0, 2))]).of("GatherND")
        yield Case([(3, 4), np.float32(0.1), np.uint8(9)]).of("QuantizeLinear")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        inputs = [node.inputs[0], b.cast(node.inputs[1], TensorProto.INT64)] if node.op == "GatherND" else node.inputs
        is_new = any(
            x.dtype in (TensorProto.INT16, TensorProto.UINT16, TensorProto.INT4, TensorProto.UINT4) for x in inputs
        )
        return b.op(node.op, *inputs, opset=21 if is_new and "Linear" in node.op else OPSET, **node.attrs)
