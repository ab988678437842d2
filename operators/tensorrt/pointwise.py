"""Element-wise operators, and element types of them, that the parser lacks."""

from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from operators.base import Builder, Case, Input, Node, Tensor, floats, ints, require
from operators.ir import schemas
from operators.ir.graph import FLOATS
from operators.tensorrt import ForParser, on

_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_HIGHEST_POWER = 64
_WHOLE = Input((3, 4), np.int32)


class NearZero(ForParser):
    """log1p(x) = 2 atanh(x / (2 + x)) and expm1(x) = 2 t / (1 - t), t = tanh(x / 2); beyond 0.5, Log and Exp"""

    ops = ("Log1p", "Expm1")

    def generate(self) -> Iterator[Case]:
        for op in self.ops:
            yield Case([Input((40,), range=(-0.9, 3))]).of(op).at_opset(29)
            yield Case([Input((40,), range=(-1e-9, 1e-9))]).of(op).at_opset(29)

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x = node.inputs[0]
        if node.op == "Log1p":
            near, far = b.op("Atanh", x / (x + 2)) * 2, b.op("Log", x + 1)
        else:
            t = b.tanh(x * 0.5)
            near, far = t * 2 / (1 - t), b.op("Exp", x) - 1
        return b.op("Where", b.op("Less", b.op("Abs", x), 0.5), near, far)


class BeyondFinite(ForParser):
    """A comparison with the largest finite value"""

    ops = ("IsInf",)

    def generate(self) -> Iterator[Case]:
        x = Input((5,), values=floats(np.inf, -np.inf, np.nan, 3e38, -1))
        yield from on("8.5", Case([x]), Case([x], detect_negative=0), Case([x], detect_positive=0))

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, signs = node.inputs[0], (node["detect_positive"], node["detect_negative"])
        require(x.dtype in (*FLOATS, TensorProto.DOUBLE), f"it tests {x.numpy_dtype}")
        size = b.op("Abs", x) if all(signs) else x if signs[0] else b.op("Neg", x)
        return b.op("Greater", size, np.finfo(x.numpy_dtype).max if any(signs) else np.inf)


class FlooredRemainder(ForParser):
    """The truncated remainder, plus the divisor where their signs differ"""

    ops = ("Mod",)

    def matches(self, node: Node) -> bool:
        return super().matches(node) and not node["fmod"] and node.inputs[0].dtype in FLOATS

    def generate(self) -> Iterator[Case]:
        if schemas.find("Mod", 28) is not schemas.find("Mod", 13):
            yield Case([(4, 5), floats(1.5, -1.5, 2, -0.7, 9)]).at_opset(28)

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        rest, divisor = b.op("Mod", *node.inputs, fmod=1), node.inputs[1]
        return b.op("Where", b.op("Less", rest * b.op("Sign", divisor), 0), rest + divisor, rest)


class PowerOfOneType(ForParser):
    """Pow with the exponent cast to the base's floats; for an integer base, repeated Mul"""

    ops = ("Pow",)

    def generate(self) -> Iterator[Case]:
        yield Case([(3, 4), Input((4,), np.int64, (0, 3))])
        yield Case([(3, 2), np.array([2, 3], np.uint64)])
        yield Case([_WHOLE, ints(5)])
        yield Case([_WHOLE, Input((4,), np.int32, (0, 3))]).declined("one whole constant")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, exponent = node.inputs
        if x.dtype not in _INTEGERS:
            require(x.dtype != exponent.dtype, "its operands are of one type already")
            return b.op("Pow", x, b.cast(exponent, x.dtype))
        is_single = exponent.is_constant and exponent.size == 1 and exponent.rank <= x.rank
        power = exponent.array.item() if is_single else None
        require(power in range(1, _HIGHEST_POWER), f"the exponent is not one whole constant below {_HIGHEST_POWER}")
        y = x
        for bit in f"{int(power or 0):b}"[1:]:
            y = y * y * x if bit == "1" else y * y
        return y


class IntegerSigns(ForParser):
    """Sign, Relu and PRelu of integers, by comparing with 0"""

    ops = ("Sign", "PRelu", "Relu")

    def matches(self, node: Node) -> bool:
        return super().matches(node) and node.inputs[0].dtype in _INTEGERS

    def generate(self) -> Iterator[Case]:
        yield from on("8.5", Case([_WHOLE]), Case([_WHOLE, np.array([2], np.int32)]).of("PRelu"))
        yield Case([_WHOLE]).of("Relu")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x = node.inputs[0]
        if node.op == "Relu":
            return b.op("Max", x, 0)
        is_negative = b.op("Less", x, 0)
        if node.op == "PRelu":
            return b.op("Where", is_negative, x * node.inputs[1], x)
        return b.cast(b.op("Greater", x, 0), x.dtype) - b.cast(is_negative, x.dtype)


class BitsByArithmetic(ForParser):
    """Not is -1 - x. And is Mod for a mask of low bits, else a sum over the bits; Or and Xor follow from And"""

    ops = ("BitwiseNot", "BitwiseAnd", "BitwiseOr", "BitwiseXor")

    def matches(self, node: Node) -> bool:
        return super().matches(node) and node.inputs[0].dtype in _INTEGERS

    def generate(self) -> Iterator[Case]:
        wide = Input((4, 4), np.int32, (-(2**31), 2**31 - 1))
        yield Case([wide])
        yield from (Case([wide, wide]).of(op) for op in self.ops[1:])
        yield Case([Input((3, 4), np.int64, (-999, 999)), ints(15)]).of("BitwiseAnd")
        yield Case([Input((3, 4), np.int64), ints(5)]).of("BitwiseAnd").declined("64")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        if node.op == "BitwiseNot":
            return -1 - node.inputs[0]
        x, y = sorted(node.inputs, key=lambda tensor: tensor.is_constant)
        if y.is_constant and np.all((y.array >= 0) & (y.array < 2**30) & (y.array & (y.array + 1) == 0)):
            both = b.op("Mod", x, y + 1)
        else:
            require(x.dtype == TensorProto.INT32, "only a mask of low bits has a form for 64-bit integers")
            both = self._and(b, x, y)
        return both if node.op == "BitwiseAnd" else x - both + (y if node.op == "BitwiseOr" else y - both)

    def _and(self, b: Builder, x: Tensor, y: Tensor) -> Tensor:
        values, sign = 2 ** np.arange(31), -(2**31)
        signs = [b.cast(b.op("Less", z, 0), z.dtype) for z in (x, y)]
        bits = [b.op("Mod", b.unsqueeze(z - s * sign, -1) / values, 2) for z, s in zip((x, y), signs, strict=True)]
        return b.sum(bits[0] * bits[1] * values, [-1], keepdims=False) + signs[0] * signs[1] * sign


class BooleanReduction(ForParser):
    """The same reduction of 0 and 1 as integers"""

    ops = ("ReduceMax", "ReduceMin")

    def matches(self, node: Node) -> bool:
        return super().matches(node) and node.inputs[0].dtype == TensorProto.BOOL

    def generate(self) -> Iterator[Case]:
        yield from (Case([Input((6, 2), bool), ints(1)]).of(op).at_opset(20) for op in self.ops)

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        numbers = b.cast(node.inputs[0], TensorProto.INT32)
        return b.op("Greater", b.op(node.op, numbers, *node.inputs[1:], opset=node.opset, **node.attrs), 0)
