"""Merges scales, shifts, permutations and padding into the layer beside them."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import cache

import numpy as np
import onnx_graphsurgeon as gs

from operators.ir import Graph, Node, Tensor
from operators.views.fusions import FUSED_OPS, fused
from rewriter.lower.driver.policy import Policy
from rewriter.targets.dla import DlaTarget


def fold(graph: Graph, new: Collection[Tensor], target: DlaTarget, policy: Policy) -> Graph:
    """Merges pairs of layers where at least one writes a `new` tensor, so pairs of original layers stay unchanged."""
    editable = _as_gs_nodes([node for node in graph.nodes if node.op in FUSED_OPS and not policy.skips(node)], new)
    read_elsewhere = {*graph.outputs, *(x for node in graph.nodes if node not in editable for x in node.reads)}
    for second in editable.values():
        while (first := _exclusive_producer(second, read_elsewhere)) and (first.attrs["new"] or second.attrs["new"]):
            merged = fused(first.attrs["layer"], second.attrs["layer"])
            if merged is None or not (merged.op == "Reshape" or target.verdict(merged).taken):
                break
            second.attrs = {"layer": merged, "new": True}
            second.inputs = list(first.inputs)
            first.inputs.clear()
            first.outputs.clear()
    left = [node for node in graph.nodes if node not in editable or editable[node].outputs]
    return graph.with_nodes(_deduplicate_constants([editable[n].attrs["layer"] if n in editable else n for n in left]))


def _as_gs_nodes(nodes: list[Node], new: Collection[Tensor]) -> dict[Node, gs.Node]:
    """Returns a GraphSurgeon node for each node, since those track producers and consumers during edits."""
    links: dict[Tensor, gs.Variable] = defaultdict(gs.Variable.empty)
    return {
        node: gs.Node(
            node.op,
            attrs={"layer": node, "new": node.outputs[0] in new},
            inputs=[links[x] for x in node.reads if not x.is_constant],
            outputs=[links[y] for y in node.writes],
        )
        for node in nodes
    }


def _exclusive_producer(second: gs.Node, read_elsewhere: Collection[Tensor]) -> gs.Node | None:
    """Returns the layer before `second`, if nothing else reads its result."""
    if second.attrs["layer"].inputs[0] in read_elsewhere or len(second.inputs) != 1:
        return None
    (link,) = second.inputs
    return link.inputs[0] if len(link.inputs) == len(link.outputs) == 1 else None


def _deduplicate_constants(nodes: list[Node]) -> list[Node]:
    """Returns the nodes with equal generated constants merged, such as the weights of an unrolled loop's steps."""
    seen: dict[tuple[object, ...], Tensor] = {}

    @cache  # an unrolled loop reads the same weights at each step
    def shared(x: Tensor) -> Tensor:
        if not (x.generated and x.is_constant):
            return x
        return seen.setdefault((x.dtype, x.shape, hashlib.sha256(np.ascontiguousarray(x.array).data).digest()), x)

    pairs = ((node, [shared(x) for x in node.inputs]) for node in nodes)
    return [node if inputs == node.inputs else replace(node, inputs=inputs) for node, inputs in pairs]
