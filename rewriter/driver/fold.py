"""Merges scales, shifts, permutations and padding into the layer beside them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection
from dataclasses import replace

import onnx_graphsurgeon as gs

from operators.base import Graph, Node, Tensor
from operators.views.fusions import FUSED_OPS, fused


def fold(graph: Graph, new: Collection[Tensor], is_taken: Callable[[Node], bool]) -> Graph:
    """Only pairs of which a layer writes a `new` tensor are merged: the model's own layers are left as they are."""
    needed_as_it_is = {*graph.outputs, *(x for node in graph.nodes if node.op not in FUSED_OPS for x in node.reads)}
    links: dict[Tensor, gs.Variable] = {}

    def linked(tensors: list[Tensor]) -> list[gs.Variable]:
        return [
            links[x] if x in links else links.setdefault(x, gs.Variable(x.name)) for x in tensors if not x.is_constant
        ]

    layers = {
        node: gs.Node(
            node.op,
            attrs={"layer": node, "new": node.outputs[0] in new},
            inputs=linked(node.reads),
            outputs=linked(node.writes),
        )
        for node in graph.nodes
        if node.op in FUSED_OPS
    }
    for second in layers.values():
        while (first := _only_feeds(second, needed_as_it_is)) and (first.attrs["new"] or second.attrs["new"]):
            merged = fused(first.attrs["layer"], second.attrs["layer"])
            if merged is None or not (merged.op == "Reshape" or is_taken(merged)):
                break
            second.attrs = {"layer": merged, "new": True}
            second.inputs = list(first.inputs)
            first.inputs.clear()
            first.outputs.clear()
    nodes = [
        node if node not in layers else layers[node].attrs["layer"]
        for node in graph.nodes
        if node not in layers or layers[node].outputs
    ]
    return graph.with_nodes(_sharing_constants(nodes))


def _only_feeds(second: gs.Node, needed_as_it_is: Collection[Tensor]) -> gs.Node | None:
    """The layer before this one, if nothing else reads its result."""
    if second.attrs["layer"].inputs[0] in needed_as_it_is or len(second.inputs) != 1:
        return None
    (link,) = second.inputs
    return link.inputs[0] if len(link.inputs) == len(link.outputs) == 1 else None


def _sharing_constants(nodes: list[Node]) -> list[Node]:
    """The steps of an unrolled loop each made their own copy of the same weights."""
    seen: dict[tuple[object, ...], Tensor] = {}

    def shared(x: Tensor) -> Tensor:
        if not (x.generated and x.is_constant):
            return x
        return seen.setdefault((x.dtype, x.shape, hashlib.sha256(x.array.tobytes()).digest()), x)

    operands = ([shared(x) for x in node.inputs] for node in nodes)
    return [
        node if own == node.inputs else replace(node, inputs=own) for node, own in zip(nodes, operands, strict=True)
    ]
