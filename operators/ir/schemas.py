"""What the ONNX standard says of an operator at an opset, cached."""

from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper
from onnx.defs import OpSchema


@cache
def find(op: str, opset: int, domain: str = "") -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op, opset, domain)
    except onnx.defs.SchemaError:
        return None


@cache
def input_names(op: str, opset: int, domain: str = "") -> dict[str, int]:
    schema = find(op, opset, domain)
    return {formal.name: index for index, formal in enumerate(schema.inputs)} if schema else {}


@cache
def input_type_names(op: str, opset: int, domain: str = "") -> tuple[str, ...]:
    """The type variable of each formal input, such as T. The last stands for any further inputs."""
    schema = find(op, opset, domain)
    return tuple(formal.type_str for formal in schema.inputs) if schema else ()


@cache
def attribute_types(op: str, opset: int, domain: str = "") -> dict[str, int]:
    schema = find(op, opset, domain)
    formals = schema.attributes.items() if schema else ()
    return {name: int(formal.type) for name, formal in formals}  # type: ignore[call-overload]


@cache
def defaults(op: str, opset: int, domain: str = "") -> dict[str, Any]:
    schema = find(op, opset, domain)
    formals = schema.attributes.items() if schema else ()
    return {name: decode(formal.default_value) for name, formal in formals if formal.default_value.type}


def decode(attribute: AttributeProto) -> Any:
    """An attribute as a plain Python value. Graphs, types and sparse tensors stay protos."""
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.TENSOR:
        return numpy_helper.to_array(value)
    try:
        if attribute.type == AttributeProto.STRING:
            return value.decode()
        if attribute.type == AttributeProto.STRINGS:
            return [item.decode() for item in value]
    except UnicodeDecodeError:  # a plugin's blob
        pass
    return value


def encode(name: str, value: Any, kind: int | None = None) -> AttributeProto:
    """The attribute for a plain value, coerced to the schema's `kind`: alpha=1 must not become an INT."""
    if kind == AttributeProto.FLOAT:
        return AttributeProto(name=name, type=AttributeProto.FLOAT, f=float(value))
    if kind == AttributeProto.INT:
        return AttributeProto(name=name, type=AttributeProto.INT, i=int(value))
    if kind == AttributeProto.FLOATS:
        return AttributeProto(name=name, type=AttributeProto.FLOATS, floats=[float(item) for item in value])
    if kind == AttributeProto.INTS:
        return AttributeProto(name=name, type=AttributeProto.INTS, ints=[int(item) for item in value])
    return helper.make_attribute(name, numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value)
