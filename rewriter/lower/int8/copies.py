"""More bits without FP16: a tensor holds each channel several times, and the next Conv averages the copies.

Two copies that are rounded half a step apart give one more bit. On Orin that costs far less than an FP16 Conv.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from operators.ir import Array, Bounds, Graph, Node, Tensor
from operators.ir.kinds import ACTIVATIONS, ELEMENTWISE
from rewriter.groups import Groups
from rewriter.lower.int8.derive import rectified
from rewriter.lower.int8.sensitivity import has_fixed_weights
from rewriter.lower.int8.statistics import channels_of, is_feature_map

COPIED = "/copies"  # ends the name of a tensor that holds its channels more than once
_BY_CHANNEL = (*ACTIVATIONS, *ELEMENTWISE, "MaxPool", "AveragePool", "Resize")


def spans(graph: Graph, fixed: Collection[Tensor]) -> list[list[Tensor]]:
    """Returns the spans that can hold copies. The `fixed` tensors must stay as they are.

    A span is the tensors between some Convs and the next, which must all have the same number of copies.
    """
    groups, blocked = Groups[Tensor](), {*graph.inputs, *graph.outputs, *fixed}
    for node in graph.nodes:
        tensors = _activations(node)
        if _is_conv(node):
            continue
        if _keeps_copies_apart(node):
            groups.join(tensors)
        else:
            blocked.update(tensors)
    found: dict[Tensor, list[Tensor]] = {}
    for y in (y for node in graph.nodes for y in node.writes):
        found.setdefault(groups.leader(y), []).append(y)
    blocked = set(map(groups.leader, blocked))
    return [span for leader, span in found.items() if leader not in blocked]


def _activations(node: Node) -> list[Tensor]:
    return [x for x in (*node.reads, *node.writes) if not x.is_constant]


def _is_conv(node: Node) -> bool:
    return node.is_op("Conv") and has_fixed_weights(node)


def _keeps_copies_apart(node: Node) -> bool:
    tensors = _activations(node)
    if node.domain or not all(is_feature_map(x) and x.is_static for x in tensors):
        return False
    if node.op in ("Concat", "Split"):
        return node.axis() == 1 and (node.op == "Split" or len(tensors) > len(node.inputs))
    if node.op == "Slice":
        return (
            tensors[1:] == node.outputs
            and node.get("axes") == [1]
            and node.get("steps", [1]) == [1]
            and node["starts"][0] >= 0
        )
    if node.op == "Resize":
        return not node.optional(3) and tensors == [node.inputs[0], *node.outputs] and _has_one_width(tensors)
    is_uniform = node.op in _BY_CHANNEL and all(x.size == 1 for x in node.reads if x.is_constant)
    return (is_uniform or has_fixed_weights(node)) and node.op != "ConvTranspose" and _has_one_width(tensors)


def _has_one_width(tensors: Sequence[Tensor]) -> bool:
    return len(set(map(channels_of, tensors))) == 1


def finer_by(graph: Graph, counts: Mapping[Tensor, int]) -> dict[Tensor, float]:
    """Returns how many times smaller each tensor's rounding error gets with so many copies.

    A Conv's copies are rounded at even offsets. Behind it their errors are only independent, which gains less.
    """
    dithered = {node.outputs[0] for node in graph.nodes if node.is_op("Conv")}
    for x, y in rectified(graph).items():
        if x in dithered:
            dithered.add(y)
    return {x: k if x in dithered else k**0.5 for x, k in counts.items()}


def with_copies(layers: Sequence[Node], counts: Mapping[Tensor, int]) -> tuple[list[Node], dict[Tensor, Tensor]]:
    """Returns the layers with so many equal copies of each channel side by side, and the tensors that hold them."""
    wider = {
        x: Tensor(
            f"{x.name}{COPIED}",
            x.dtype,
            (x.dims[0], x.dims[1] * k, *x.dims[2:]),
            bounds=Bounds(finite=x.bounds.finite),
            generated=True,
        )
        for x, k in counts.items()
    }

    def widened(node: Node) -> Node:
        if not any(x in wider for x in _activations(node)):
            return node
        before, after = counts.get(node.inputs[0], 1), counts.get(node.outputs[0], 1)
        inputs, attrs = [wider.get(x, x) for x in node.inputs], dict(node.attrs)
        if node.op in ("Conv", "BatchNormalization"):
            arrays = [np.repeat(x.array, after, 0) for x in node.reads[1:]]
            arrays[0] = np.repeat(arrays[0] / before, before, 1) if node.op == "Conv" else arrays[0]
        elif node.op == "Slice":
            start = node["starts"][0] * after
            bounds = start, start + wider[node.outputs[0]].dims[1], 1, 1
            arrays = [np.array([bound], np.int32) for bound in bounds]
        elif node.op == "Split" and (node.optional(1) or "split" in attrs):
            lengths = [wider[y].dims[1] for y in node.outputs]
            arrays, attrs = (
                ([], attrs | {"split": lengths}) if "split" in attrs else ([np.array(lengths, np.int64)], attrs)
            )
        else:
            arrays = []
        inputs[1 : 1 + len(arrays)] = [Tensor.constant(f"{node.label}{COPIED}", each) for each in arrays]
        source = node.source if attrs == node.attrs else None
        return replace(node, inputs=inputs, outputs=[wider.get(y, y) for y in node.outputs], attrs=attrs, source=source)

    return list(map(widened, layers)), wider


def offsets(graph: Graph, counts: Mapping[Tensor, int], scales: Mapping[str, float]) -> dict[Node, Array]:
    """Returns what to add to the bias of each Conv that writes copies, to spread them evenly over an INT8 step."""
    found: dict[Node, Array] = {}
    consumers = graph.consumers()
    for conv in (node for node in graph.nodes if _is_conv(node) and node.outputs[0] in counts):
        if step := scales.get((y := conv.outputs[0]).name):
            # Behind a gate the copies are rounded again. A whole step more between them makes those errors differ.
            apart = 1 / counts[y] + any(node.is_op("Mul") for node in consumers.get(y, ()))
            places = np.arange(channels_of(y)) % counts[y] - (counts[y] - 1) / 2
            found[conv] = places * apart * step * (-1) ** len(found)  # alternating, or they would pile up in a sum
    return found


def with_offsets(conv: Node, offsets: Array) -> Node:
    bias = offsets + (old.array if (old := conv.optional(2)) else 0)
    constant = Tensor.constant(f"{conv.label}/offsets", bias.astype(conv.outputs[0].numpy_dtype))
    return replace(conv, inputs=[*conv.inputs[:2], constant])
