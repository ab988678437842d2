"""Works around the AveragePool of ONNX Runtime 1.23, which is the last release for Python 3.10.

Before opset 19 and with `count_include_pad`, it also counts the positions that `ceil_mode` adds beyond the padding.
"""

from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from rewriter.frontend import probe
from rewriter.frontend.file import ModelFile

_PADS_AS_INPUT, _COUNTED_RIGHTLY = 11, 19  # opsets


def with_padding_before_pools(file: ModelFile) -> ModelFile:
    """Returns an equivalent model in which such a pool gets its zeros from a Pad, and counts no padding of its own."""
    opset = next((entry.version for entry in file.proto.opset_import if entry.domain in ("", "ai.onnx")), 0)
    if opset >= _COUNTED_RIGHTLY or not any(map(can_pad_first, file.proto.graph.node)):
        return file
    variant = probe.copy_of(file)
    graph = variant.proto.graph
    for index in reversed([index for index, node in enumerate(graph.node) if can_pad_first(node)]):
        pool = graph.node[index]
        begins, ends = _padding(_attributes(pool))
        pads, padded = [0, 0, *begins.tolist(), 0, 0, *ends.tolist()], f"{pool.output[0]}::padded"
        if opset < _PADS_AS_INPUT:
            pad = helper.make_node("Pad", pool.input, [padded], pads=pads)
        else:
            graph.initializer.append(numpy_helper.from_array(np.array(pads, np.int64), f"{padded}::pads"))
            pad = helper.make_node("Pad", [*pool.input, f"{padded}::pads"], [padded])
        pool.input[0] = padded
        for attribute in [each for each in pool.attribute if each.name in ("pads", "count_include_pad")]:
            pool.attribute.remove(attribute)
        graph.node.insert(index, pad)
    return variant


def can_pad_first(node: NodeProto) -> bool:
    """Returns whether the node is such a pool, and computes the same behind a Pad."""
    if node.op_type != "AveragePool" or node.domain:
        return False
    attrs = _attributes(node)
    if not (attrs.get("ceil_mode") and attrs.get("count_include_pad")) or attrs.get("auto_pad", b"").startswith(
        b"SAME"
    ):
        return False
    # A window that would start in the end padding is dropped, but after a Pad it would be kept.
    ends = _padding(attrs)[1]
    return bool(((ends == 0) | (ends + attrs.get("strides", 1) <= attrs["kernel_shape"])).all())


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _padding(attrs: dict[str, Any]) -> np.ndarray[Any, Any]:
    return np.reshape(attrs.get("pads") or [0] * 2 * len(attrs["kernel_shape"]), (2, -1))
