"""Copies of a subgraph or of a function's body that work on given tensors. `simplify` then types and folds them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import onnx
from onnx import AttributeProto

from operators.ir import schemas
from operators.ir.graph import ABSENT, Graph, Node, Tensor
from operators.ir.reader import Reader, versions


def instantiate(body: Graph, inputs: Sequence[Tensor], prefix: str = "") -> Graph:
    """A copy of `body` that reads `inputs`. Its own tensors are new, and their names start with `prefix`."""
    return _copy(body, dict(zip(body.inputs, inputs, strict=True)), prefix)


def splice(body: Graph, node: Node) -> list[Node]:
    """The nodes of a copy of a body, made to write the outputs of `node`."""
    computed = {tensor for inner in body.nodes for tensor in inner.writes}
    renamed: dict[Tensor, Tensor] = {}
    copies = []
    for result, output in zip(body.outputs, node.outputs, strict=False):
        if output is ABSENT:
            continue
        if result in computed and result not in renamed:
            renamed[result] = output
        else:
            copies.append((result, output))
    opset = next((inner.opset for inner in (node, *body.nodes) if not inner.domain), 17)
    identities = [Node("Identity", [x], [y], name=f"{node.label}/Identity", opset=opset) for x, y in copies]
    return _rewired([*body.nodes, *identities], renamed)


def function_body(function: onnx.FunctionProto, call: Node, reader: Reader | None = None) -> Graph:
    """The body as `call` runs it: on its inputs, with its attributes, and under names that start with its label."""
    given = {attribute.name: attribute for attribute in function.attribute_proto}
    if call.schema is not None:
        given |= {name: a.default_value for name, a in call.schema.attributes.items() if a.default_value.type}
    if call.source is not None:
        given |= {attribute.name: attribute for attribute in call.source.attribute}
    else:
        kinds = schemas.attribute_types(call.op, call.opset, call.domain)
        given |= {name: schemas.encode(name, value, kinds.get(name)) for name, value in call.attrs.items()}

    formals = {name: Tensor(name) for name in function.input}
    scope = dict(formals)
    reader = reader or Reader({call.domain: call.opset})
    reader = replace(reader, opsets={**reader.opsets, **versions(function.opset_import)})
    protos = [_with_attributes(proto, given) for proto in function.node]
    nodes = reader.nodes(protos, scope, {info.name: info for info in function.value_info if _is_opaque(info, function)})
    body = Graph(nodes, list(formals.values()), [scope[name] for name in function.output])
    for constant in body.captures():
        constant.name, constant.generated = f"{call.label}/{constant.name}", True
    return instantiate(body, [call.optional(index) or ABSENT for index in range(len(formals))], f"{call.label}/")


def subgraph_protos(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield attribute.g
        elif attribute.type == AttributeProto.GRAPHS:
            yield from attribute.graphs


def _is_opaque(info: onnx.ValueInfoProto, function: onnx.FunctionProto) -> bool:
    """A function may be called at many shapes, so what it declares is used only where nothing can be inferred."""
    return any(node.domain and info.name in node.output for node in function.node)


def _with_attributes(proto: onnx.NodeProto, given: Mapping[str, AttributeProto]) -> onnx.NodeProto:
    """The node with the caller's attributes in place of its references to them."""
    if not any(attribute.ref_attr_name for attribute in proto.attribute) and not any(subgraph_protos(proto)):
        return proto
    resolved = onnx.NodeProto()
    resolved.CopyFrom(proto)
    for graph in subgraph_protos(resolved):
        for inner in graph.node:
            inner.CopyFrom(_with_attributes(inner, given))
    for index, attribute in reversed(list(enumerate(resolved.attribute))):
        if attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            del resolved.attribute[index]
    return resolved


def _copy(graph: Graph, copies: dict[Tensor, Tensor], prefix: str) -> Graph:
    def fresh(tensor: Tensor) -> Tensor:
        if tensor is not ABSENT and tensor not in copies:
            copies[tensor] = replace(tensor, name=prefix + tensor.name, generated=True)
        return copies.get(tensor, ABSENT)

    inputs = [fresh(tensor) for tensor in graph.inputs]
    nodes = []
    for node in graph.nodes:
        attrs = {key: _copy(a, copies, prefix) if isinstance(a, Graph) else a for key, a in node.attrs.items()}
        reads, writes = [copies.get(x, x) for x in node.inputs], [fresh(y) for y in node.outputs]
        name = prefix + (node.name or node.op) if prefix else node.name
        members = _copy(Graph(list(node.members), [], []), copies, prefix).nodes if node.members else ()
        nodes.append(replace(node, inputs=reads, outputs=writes, attrs=attrs, name=name, members=tuple(members)))
    return Graph(nodes, inputs, [copies.get(y, y) for y in graph.outputs], graph.source)


def _rewired(nodes: Sequence[Node], renamed: Mapping[Tensor, Tensor]) -> list[Node]:
    def each(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [renamed.get(tensor, tensor) for tensor in tensors]

    def inside(value: object) -> object:
        if not isinstance(value, Graph):
            return value
        return Graph(_rewired(value.nodes, renamed), value.inputs, each(value.outputs), value.source)

    return [
        replace(
            node,
            inputs=each(node.inputs),
            outputs=each(node.outputs),
            attrs={key: inside(value) for key, value in node.attrs.items()},
            members=tuple(_rewired(node.members, renamed)),
        )
        for node in nodes
    ]
