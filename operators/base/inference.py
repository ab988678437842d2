"""Types and shapes of one node's outputs, from ONNX's own inference."""

import onnx
from onnx import helper, numpy_helper

from operators.base import schemas
from operators.base.graph import ABSENT, Decline, Dim, Node, Tensor

_LARGEST_SHAPE_OPERAND = 64  # inference reads shapes, axes and scales, never weights


def type_of(tensor: Tensor) -> onnx.TypeProto:
    if not tensor.dtype:
        return tensor.info.type if tensor.info else onnx.TypeProto()
    return helper.make_tensor_type_proto(tensor.dtype, tensor.shape)


def shape_of(kind: onnx.TypeProto) -> tuple[Dim, ...] | None:
    if not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    return tuple(d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in dims)


def standalone_proto(node: Node) -> onnx.NodeProto:
    """A node without subgraphs as a proto whose inputs are i0, i1, ... and whose outputs are o0, o1, ..."""
    kinds = schemas.attribute_types(node.op, node.opset, node.domain)
    return onnx.NodeProto(
        op_type=node.op,
        domain=node.domain,
        input=["" if tensor is ABSENT else f"i{index}" for index, tensor in enumerate(node.inputs)],
        output=["" if tensor is ABSENT else f"o{index}" for index, tensor in enumerate(node.outputs)],
        attribute=[schemas.encode(name, value, kinds.get(name)) for name, value in node.attrs.items()],
    )


def infer(node: Node) -> None:
    """Fill in the types and shapes of the outputs. Declines if ONNX does not allow the node."""
    if (schema := node.schema) is None or node.subgraphs:
        return
    given = {f"i{index}": tensor for index, tensor in enumerate(node.inputs) if tensor is not ABSENT}
    types = {name: type_of(tensor) for name, tensor in given.items()}
    if not all(kind.WhichOneof("value") for kind in types.values()):
        return
    small = {
        name: numpy_helper.from_array(tensor.array, name)
        for name, tensor in given.items()
        if tensor.is_constant and tensor.rank <= 1 and tensor.size <= _LARGEST_SHAPE_OPERAND
    }
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema,
            standalone_proto(node),
            types,
            small,
            opset_imports=[helper.make_opsetid(node.domain, node.opset)],
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise Decline(f"it would need a {node.op} that ONNX does not allow: {str(error).splitlines()[0]}") from error
    for index, tensor in enumerate(node.outputs):
        if (kind := found.get(f"o{index}")) is None:
            continue
        if kind.HasField("tensor_type"):
            tensor.dtype, tensor.shape = kind.tensor_type.elem_type, shape_of(kind)
        else:
            tensor.info = onnx.ValueInfoProto(type=kind)
