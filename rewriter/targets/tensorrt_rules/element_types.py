"""Element types that TensorRT has, but not for these operators."""

from onnx import TensorProto

from operators.ir import Node
from rewriter.targets.tensorrt_rules.base import HALVES, MAKE_STATIC, Rules
from rewriter.targets.tensorrt_table import QUANTIZED_TYPES, REDUCTIONS
from rewriter.targets.version import Version

_INTEGERS = (TensorProto.INT32, TensorProto.INT64)

rule = Rules()


@rule(*REDUCTIONS, "Resize", "DepthToSpace")
def _booleans(node: Node) -> object:
    return node.inputs[0].dtype == TensorProto.BOOL and "BOOL is not supported"


@rule("MatMul", "Gemm", "PRelu", "Relu", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "Einsum")
@rule("Resize", "Upsample", remedy=MAKE_STATIC)
@rule("Sign", until=Version(10))
@rule("Erf", "ArgMax", "ArgMin", "TopK", until=Version(8, 6))
@rule("Pow", until=Version(10, 12))
def _integers(node: Node) -> object:
    return node.inputs[0].dtype in _INTEGERS and "integers are not supported"


@rule("Cast", "CastLike", remedy="use QuantizeLinear and DequantizeLinear")
def _quantized_casts(node: Node) -> object:
    kinds = {node.inputs[0].dtype, node.outputs[0].dtype}
    found = [kind for kind in QUANTIZED_TYPES if kind in kinds and kind != TensorProto.INT8]
    return len(kinds) > 1 and found and f"the builder casts nothing to or from {TensorProto.DataType.Name(found[0])}"


@rule("Range", remedy="count in float32 or in integers, and cast the result")
@rule("Celu")
def _halves(node: Node) -> object:
    return node.inputs[0].dtype in HALVES and "16-bit floats are not supported"


@rule("Identity")
def _constant_bytes(node: Node) -> object:
    x = node.inputs[0]
    return x.is_constant and x.dtype == TensorProto.UINT8 and "no layer gives a UINT8 constant"


@rule("TopK", since=Version(8, 6), remedy="make its axis static, or sort floats if the values are below 2^24")
def _rounded_integers(node: Node) -> object:
    return node.inputs[0].dtype in _INTEGERS and "integers would be rounded to float32"


@rule("Pow", until=Version(10, 8))
def _integer_exponent(node: Node) -> object:
    return node.inputs[1].dtype in _INTEGERS and "an integer exponent is not supported"
