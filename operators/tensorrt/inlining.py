"""Operators that the ONNX standard itself defines in terms of others."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from operators.base import ABSENT, Builder, Case, Decomposition, Input, Node, Serves, Tensor, ints, require, weights
from operators.ir.bodies import function_body
from operators.ir.inference import standalone_proto, type_of
from operators.ir.reader import Reader
from operators.tensorrt.replay import inline

# The bodies of these are circular, slow, inaccurate or not equal to the operator.
_POOR_BODIES = {
    *("Bernoulli", "Clip", "DepthToSpace", "GroupNormalization", "LayerNormalization", "LeakyRelu", "LogSoftmax"),
    *("PRelu", "Range", "ReduceLogSumExp", "Relu", "SequenceMap", "Softmax", "Softplus", "SpaceToDepth"),
}
_PREVIEW_OPSET = 23  # for a body that does not say which standard opset it is written in


class FunctionBody(Decomposition):
    """The body that the ONNX standard defines for the operator"""

    domains = ("", "ai.onnx.preview")
    serves = Serves.BOTH
    last_resort = True

    @cached_property
    def op_types(self) -> tuple[str, ...]:
        known = onnx.defs.get_all_schemas_with_history()
        have_bodies = {schema.name for schema in known if schema.has_function or schema.has_context_dependent_function}  # type: ignore[attr-defined]
        return tuple(sorted(have_bodies - _POOR_BODIES))

    def matches(self, node: Node) -> bool:
        return super().matches(node) and bool(_body_opsets(node))

    def generate(self) -> Iterator[Case]:
        labels = Input((3, 4), np.int64, (0, 4))
        heads = (2, 4, 5, 8)
        for version, case in (
            ("8.6", Case([(2, 3, 8)]).of("Gelu")),
            ("8.6", Case([Input((2, 8), np.float16)], approximate="tanh").of("Gelu")),
            ("8.5", Case([(2, 3, 8)]).of("Mish")),
            ("10.3", Case([(2, 3, 8), weights(8)]).of("RMSNormalization")),
            ("10.3", Case([heads, (2, 2, 6, 8), (2, 2, 6, 8)], is_causal=1).of("Attention")),
            ("11.1", Case([heads, heads, heads, Input((5, 5), bool)], softcap=2.0).of("Attention")),
            ("8.5", Case([(2, 2, 3), ints(2, 1, 4, 5)]).of("AffineGrid")),
            ("8.5", Case([(5, 8, 3), ints(7, 4)], axes=[0, 1]).of("CenterCropPad")),
            ("10.3", Case([(3, 5, 4), labels], ignore_index=1).of("SoftmaxCrossEntropyLoss").giving(2)),
            ("10.3", Case([(3, 5, 4), labels, np.abs(weights(5))]).of("NegativeLogLikelihoodLoss")),
            ("8.5", Case.graph("(float[N,2,L,8] q) => (float[N,2,L,8] y) { y = Attention(q, q, q) }").at_opset(23)),
            (
                "8.5",
                Case.graph("(float[N,L,8] x, float[8] g) => (float[N,L,8] y) { y = RMSNormalization(x, g) }").at_opset(
                    23
                ),
            ),
        ):
            yield case.using(target="tensorrt", trt_version=version)

    def reconstruct(self, node: Node, b: Builder) -> Sequence[Tensor | None]:
        require(not node.is_op("Celu") or node["alpha"] > 0, "the standard's body holds only for alpha above 0")
        reader = Reader({"": _PREVIEW_OPSET, node.domain: node.opset})
        function = _function(node)
        computed = {name for inner in function.node for name in inner.output}
        formals = list(function.output)
        function.output[:] = [name for name in formals if name in computed]  # optional outputs may go without
        results = dict(zip(function.output, inline(function_body(function, node, reader), b), strict=True))
        return [results.get(name) for name in formals]


def _body_opsets(node: Node) -> list[int]:
    schema: Any = node.schema
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions] if schema else []


def _function(node: Node) -> onnx.FunctionProto:
    schema: Any = node.schema
    opset = min(_body_opsets(node))
    function = onnx.FunctionProto()
    if schema.has_function:
        function.ParseFromString(schema.get_function_with_opset_version(opset))
        return function
    require(all(tensor.dtype for tensor in node.inputs if tensor is not ABSENT), "an element type is not known")
    call = (node.source if node.subgraphs and node.source else standalone_proto(node)).SerializeToString()
    types = [type_of(tensor).SerializeToString() for tensor in node.inputs]
    function.ParseFromString(schema.get_context_dependent_function_with_opset_version(opset, call, types))
    require(function.node, "the standard defines no body for this form of it")
    return function
