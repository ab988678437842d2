"""Turns the layers of a dynamically quantised model back into float ones, which --int8 can then calibrate.

ONNX Runtime's quantiser writes Cast(ConvInteger(q, w)) * (scale of q * scale of w), where a DynamicQuantizeLinear
makes q and its scale. The weights keep their rounding, and the activations lose theirs.
"""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from onnx import TensorProto

from operators.base import Builder
from operators.base.builder import OPSET
from operators.ir import ABSENT, Decline, Graph, Node, Origin, Tensor, require
from operators.ir.graph import substitute
from operators.ir.kinds import PICKS
from operators.ir.simplify import simplify

_PRODUCTS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}
_FUSED = ("DynamicQuantizeMatMul", "MatMulIntegerToFloat")  # what ONNX Runtime's optimiser makes of a MatMulInteger
_LSTM = "DynamicQuantizeLSTM"


def as_float(graph: Graph) -> Graph:
    """Returns the graph with each such layer as a Conv, a MatMul or an LSTM. Integer layers of any other form stay."""
    if not any(node.op in (*_PRODUCTS, *_FUSED, _LSTM) for node in graph.nodes):
        return graph
    producers, nodes = graph.producers(), list[Node]()
    for node in graph.nodes:
        replacement = [node]
        with suppress(Decline):
            replacement = _float_layer(node, producers)
        nodes += replacement
    return graph if nodes == graph.nodes else simplify(graph.with_nodes(nodes).pruned(), frugal=True)


def _float_layer(end: Node, producers: Mapping[Tensor, Node]) -> list[Node]:
    """Returns the nodes that replace the last node of a quantised layer. Declines for any other node."""
    if end.op in _FUSED and end.domain == "com.microsoft":
        return _of_fused(end, producers)
    if end.op == _LSTM and end.domain == "com.microsoft":
        return [_of_lstm(end)]
    require(end.is_op("Mul"), "it applies no scale")
    for scaled, scale in (end.inputs, end.inputs[::-1]):
        cast = producers.get(scaled)
        layer = producers.get(cast.inputs[0]) if cast and cast.is_op("Cast") else None
        if layer and layer.is_op(*_PRODUCTS):
            scales = _factors(scale, producers)
            with Builder(layer.label) as b:
                x, w = (_operand(b, layer.inputs[k], layer.optional(2 + k), scales, producers, layer) for k in (0, 1))
                return _ending_in(b, _scaled_product(b, layer, x, w, scales), end, layer)
    raise Decline("it scales no integer layer")


def _of_fused(node: Node, producers: Mapping[Tensor, Node]) -> list[Node]:
    with Builder(node.label) as b:
        if node.op == "DynamicQuantizeMatMul":
            x, scales, zero, bias = node.inputs[0], [node.inputs[2]], node.optional(3), node.optional(4)
        else:
            scales, zero, bias = node.inputs[2:4], node.optional(5), node.optional(6)
            x = _operand(b, node.inputs[0], node.optional(4), scales, producers, node)
        y = _scaled_product(b, node, x, _operand(b, node.inputs[1], zero, scales, producers, node), scales)
        return _ending_in(b, y + bias if bias else y, node, node)


def _of_lstm(node: Node) -> Node:
    """Its operands are an LSTM's with W and R transposed, and then a scale and a zero point for each of those."""
    inputs = node.inputs[:8]
    for index, (scale, zero) in enumerate((node.inputs[8:10], node.inputs[10:12]), 1):
        stored = inputs[index].array.astype(np.float32).transpose(0, 2, 1)
        steps, offsets = (x.array.reshape(len(stored), -1, 1) for x in (scale, zero))
        inputs[index] = Tensor.constant(f"{node.label}/weights", (stored - offsets) * steps)
    while inputs[-1] is ABSENT:
        inputs.pop()
    return Node("LSTM", inputs, node.outputs, node.attrs, node.name, opset=OPSET, origin=Origin(node.label, "LSTM"))


def _factors(scale: Tensor, producers: Mapping[Tensor, Node]) -> list[Tensor]:
    product = producers.get(scale)
    return list(product.inputs) if product and product.is_op("Mul") else [scale]


def _operand(
    b: Builder, q: Tensor, zero: Tensor | None, scales: list[Tensor], producers: Mapping[Tensor, Node], layer: Node
) -> Tensor:
    """Returns an operand in floats. That of a quantised activation includes its scale, which leaves `scales`."""
    if q.is_constant:
        offsets = zero.array.astype(np.float32) if zero else np.zeros((), np.float32)
        is_per_row = layer.op == "ConvInteger" or q is layer.inputs[0]
        offsets = offsets.reshape(-1, *[1] * (q.rank - 1)) if is_per_row and offsets.ndim == 1 else offsets
        return b.constant(q.array.astype(np.float32) - offsets)
    quantiser = producers.get(q)
    if quantiser and quantiser.is_op(*PICKS) and zero and zero.is_constant:  # rows of a quantised embedding
        return b.cast(q, TensorProto.FLOAT) - zero.array.astype(np.float32)
    if not (quantiser and quantiser.is_op("DynamicQuantizeLinear") and quantiser.outputs[2] is zero):
        raise Decline("its operand is not quantised as the model runs")
    require(quantiser.outputs[1] in scales, "its result is not multiplied by its operand's scale")
    scales.remove(quantiser.outputs[1])
    return quantiser.inputs[0]


def _scaled_product(b: Builder, layer: Node, x: Tensor, w: Tensor, scales: list[Tensor]) -> Tensor:
    """The remaining scales go into the weights if they can, since sums of unscaled integers overflow FP16."""
    op, gain = _PRODUCTS.get(layer.op, "MatMul"), np.ones((), np.float32)
    for scale in scales:
        gain = gain * scale.array.astype(np.float32)
    behind_channels = w.rank - 2 if op == "Conv" else 0
    is_per_channel = gain.size == 1 or gain.shape[-1 - behind_channels :] == (gain.size, *[1] * behind_channels)
    if w.is_constant and w.rank > 1 and is_per_channel and gain.ndim <= max(x.rank, w.rank):
        w, gain = w * (gain.reshape(-1, *[1] * (w.rank - 1)) if op == "Conv" else gain.ravel()), np.ones((), np.float32)
    y = b.op(op, x, w, **(layer.attrs if op == "Conv" else {}))
    return y if gain.shape == () and gain == 1 else y * gain


def _ending_in(b: Builder, result: Tensor, end: Node, layer: Node) -> list[Node]:
    require(end.outputs[0].dtype in (TensorProto.FLOAT, TensorProto.UNDEFINED), "its result is not float32")
    require(not result.is_constant, "it has no activation")
    for new in b.nodes:
        new.origin = Origin(layer.label, _PRODUCTS.get(layer.op, "MatMul"))
    return [substitute(new, {result: end.outputs[0]}) for new in b.nodes]
