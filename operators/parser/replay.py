"""Writes a graph into a replacement, with arguments for its inputs."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from operators import registry
from operators.base import (
    ABSENT,
    Builder,
    Decline,
    Decomposition,
    Graph,
    Node,
    Origin,
    Serves,
    Tensor,
    require,
)
from operators.parser.values import Held, substitute

_STARTS_SEQUENCE = ("Optional", "SequenceConstruct", "SequenceEmpty", "SplitToSequence")


def replay(graph: Graph, arguments: Sequence[Tensor], root: Node, b: Builder) -> list[Tensor]:
    """The graph's outputs for these arguments. What is known by now is folded, constant branches included."""
    return _Replay(b, Origin(b.prefix, root.op), ChainMap()).graph(graph, arguments)


class _Replay:
    def __init__(self, b: Builder, origin: Origin, values: ChainMap[Tensor, Tensor]) -> None:
        self.b, self.origin, self.values = b, origin, values

    def graph(self, graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
        self.values.update(zip(graph.inputs, arguments, strict=True))
        for node in graph.pruned().nodes:
            pairs = zip(node.outputs, self.node(node), strict=False)
            self.values.update({old: new for old, new in pairs if old is not ABSENT and new is not None})
        return [self.values.get(tensor, tensor) for tensor in graph.outputs]

    def node(self, node: Node) -> Sequence[Tensor | None]:
        b, inputs = self.b, [self.values.get(tensor, tensor) for tensor in node.inputs]
        if node.is_op("Identity"):
            return inputs
        if node.is_op("If") and inputs[0].is_constant:
            return self.graph(node["then_branch" if inputs[0].array.item() else "else_branch"], [])
        new = replace(node, inputs=inputs)
        if node.is_op(*_STARTS_SEQUENCE) or any(isinstance(self.values.get(x, x), Held) for x in node.reads):
            return self.at_once(node)
        if (value := _shortcut(new, b)) is not None:
            return [value]
        attrs = {name: self.subgraph(new, old) if isinstance(old, Graph) else old for name, old in node.attrs.items()}
        if node.subgraphs or not node.schema or ABSENT in node.outputs:
            return self.copy(replace(new, attrs=attrs))
        return b.ops(node.op, *inputs, outputs=len(node.outputs), opset=node.opset, domain=node.domain, **attrs)

    def at_once(self, node: Node) -> Sequence[Tensor | None]:
        """No node can read or write a held value, so its operator runs now."""
        seen = substitute(node, {old: self.values[old] for old in node.reads if old in self.values})
        for operator in registry.candidates(seen, Serves.TENSORRT):
            if isinstance(operator, Decomposition):
                built = operator.reconstruct(seen, self.b)
                return [built] if isinstance(built, Tensor) else built
        raise Decline(f"{node.op} reads a value of a type that TensorRT lacks")

    def copy(self, node: Node) -> list[Tensor]:
        """Add a node that the Builder cannot infer, keeping what was known of its outputs."""
        name = f"{self.b.prefix}/{node.op}"
        outputs = [old if old is ABSENT else _fresh(old, f"{name}_output") for old in node.outputs]
        self.b.nodes.append(replace(node, outputs=outputs, name=name, origin=self.origin))
        for output, (dtype, shape) in zip(outputs, _control_flow_types(node), strict=False):
            if output is not ABSENT and not output.dtype:
                output.dtype, output.shape = dtype, shape
        return outputs

    def subgraph(self, owner: Node, graph: Graph) -> Graph:
        inputs = [_fresh(tensor, f"{self.b.prefix}/{tensor.name}") for tensor in graph.inputs]
        first_scanned = len(inputs) - owner.attrs.get("num_scan_inputs", 0)
        for index, (inner, outer) in enumerate(zip(inputs, owner.inputs, strict=False)):
            if not inner.dtype:
                inner.dtype, inner.shape = outer.dtype, outer.shape and outer.shape[index >= first_scanned :]
        with Builder(self.b.prefix) as b:
            results = _Replay(b, self.origin, self.values.new_child()).graph(graph, inputs)
        require(not any(isinstance(value, Held) for value in results), "a sequence leaves a subgraph")
        outputs = [_fresh(value, f"{b.prefix}/result") for value in results]
        copies = [
            Node("Identity", [x], [y], name=f"{b.prefix}/Identity") for x, y in zip(results, outputs, strict=True)
        ]
        return Graph([replace(node, origin=self.origin) for node in (*b.nodes, *copies)], inputs, outputs, graph.source)


def _shortcut(node: Node, b: Builder) -> Tensor | None:
    """The result of a node that only asks about types and static lengths."""
    x = node.inputs[0] if node.inputs else ABSENT
    if node.is_op("Constant"):
        ((kind, value),) = node.attrs.items()
        return b.constant(np.float32(value) if "float" in kind else value)
    if node.is_op("Cast") and x.dtype == node["to"]:
        return x
    if node.is_op("CastLike") and node.inputs[1].dtype:
        return b.cast(x, node.inputs[1].dtype)
    if node.is_op("Size") and x.is_static:
        return b.constant(x.size)
    if node.is_op("Shape") and x.shape is not None:
        lengths = x.shape[node.get("start", 0) : node.get("end")]
        return b.constant(lengths) if lengths and all(isinstance(length, int) for length in lengths) else None
    return None


def _fresh(like: Tensor, name: str) -> Tensor:
    return Tensor(name, like.dtype, like.shape, generated=True, info=None if like.dtype else like.info)


def _control_flow_types(node: Node) -> list[tuple[int, Any]]:
    """The element types and shapes that the subgraphs' outputs imply for the node's."""
    if node.is_op("If"):
        pairs = zip(node["then_branch"].outputs, node["else_branch"].outputs, strict=True)
        return [(one.dtype, one.shape if one.shape == other.shape else None) for one, other in pairs]
    if node.is_op("Loop"):
        return [(tensor.dtype, None) for tensor in node["body"].outputs[1:]]
    if node.is_op("Scan"):
        return [(tensor.dtype, None) for tensor in node["body"].outputs]
    return []
