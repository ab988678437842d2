"""The values of a node whose inputs are all known."""

import numpy as np

from operators.base.graph import ABSENT, Array, Node
from operators.base.inference import standalone_proto


def evaluate(node: Node) -> list[Array] | None:
    """One array for each of `node.writes`, or None if the node is not to be folded."""
    if node.is_op("Shape") and node.inputs[0].is_static:
        return [np.array(node.inputs[0].dims[node.get("start", 0) : node.get("end")], np.int64)]
    if node.domain or node.subgraphs or not node.inputs or not all(tensor.is_constant for tensor in node.reads):
        return None
    from onnx.reference import ReferenceEvaluator

    feed = {f"i{index}": tensor.array for index, tensor in enumerate(node.inputs) if tensor is not ABSENT}
    results = ReferenceEvaluator(standalone_proto(node), opsets={"": node.opset}).run(None, feed)
    return [np.asarray(result) for result in results]
