"""Which tensors stay in FP16, and which scales must be equal.

TensorRT runs a layer in FP16 if a tensor that it reads or writes has no scale, so a cache can say both.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping

from operators.ir import Graph, Node, Tensor
from operators.ir.kinds import ELEMENTWISE, REARRANGES
from operators.registry import Registry
from rewriter.groups import Groups
from rewriter.int8.derive import Amaxes, is_learned
from rewriter.targets.dla import DlaTarget
from rewriter.targets.placement import Placement
from rewriter.targets.timing import Timed, estimate

WIDEST_SHARE = 16  # a tensor that shares a scale keeps at least 3 of its 7 bits
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Exp")

_APPROXIMATE = "inside a norm or a smooth function, whose steps need more than 8 bits"
_DECODING = "decoding after the last learned layer, where a step of INT8 is a visible error"
_SOFTMAX = "DLA computes Softmax in FP16"
_ON_GPU = "between layers on the GPU"
TOO_NARROW = f"DLA would have it share a scale over {WIDEST_SHARE} times its own"


def kept_in_half(graph: Graph, placement: Placement) -> dict[Tensor, str]:
    """The tensors that INT8 would ruin, whatever their range, and why."""
    consumers = graph.consumers()
    inexact = Registry().approximate.keys()

    def approximates(node: Node) -> str | None:
        return node.origin.node if node.origin and not inexact.isdisjoint(node.origin.operators) else None

    reasons: dict[Tensor, str] = {}
    for node in graph.nodes:
        for tensor in node.writes:
            readers = consumers.get(tensor, [])
            if readers and approximates(node) and all(approximates(each) == approximates(node) for each in readers):
                reasons[tensor] = _APPROXIMATE
            elif readers and all(placement.device[each] == "gpu" for each in (node, *readers)):
                reasons[tensor] = _ON_GPU
        if node.is_op("Softmax") and placement.device[node] == "dla":
            reasons |= dict.fromkeys((node.inputs[0], node.outputs[0]), _SOFTMAX)
    return dict.fromkeys(_decoding(graph, consumers), _DECODING) | reasons


def timed(graph: Graph, placement: Placement, target: DlaTarget, in_half: Collection[Tensor] | None = None) -> Timed:
    """The estimate. Before calibration, only the tensors that INT8 would always ruin are known to stay in FP16."""
    return estimate(graph, placement, target.speed, kept_in_half(graph, placement) if in_half is None else in_half)


def _decoding(graph: Graph, consumers: Mapping[Tensor, list[Node]]) -> Iterator[Tensor]:
    """The tensors of each part behind the learned layers that computes with constants, such as anchors and strides."""
    tail: set[Node] = set()
    for node in reversed(graph.nodes):
        if not is_learned(node) and all(user in tail for y in node.writes for user in consumers.get(y, ())):
            tail.add(node)
    if len(tail) == len(graph.nodes):
        return
    groups = Groups[Tensor]()
    private = {node: [*node.writes, *(x for x in node.reads if tail.issuperset(consumers[x]))] for node in tail}
    for node in filter(tail.__contains__, graph.nodes):
        groups.join([tensor for tensor in private[node] if not tensor.is_constant])
    decodes = {
        groups.leader(node.writes[0])
        for node in tail
        if (node.origin.op if node.origin else node.op) in _ARITHMETIC and any(x.is_constant for x in node.reads)
    }
    yield from (tensor for tensor in groups.members() if groups.leader(tensor) in decodes)


def share_scales(
    graph: Graph, placement: Placement, amaxes: Mapping[Tensor, float], followers: Mapping[Tensor, Tensor]
) -> Amaxes:
    """Raises each amax to the largest that it must equal. A tensor that would lose too much by that is left out.

    Each of `followers` takes the amax of the tensor that it maps to.
    """
    own = {tensor: amaxes.get(followers.get(tensor, tensor), amax) for tensor, amax in amaxes.items()}
    spans = {tensor: (amax or float("inf"), amax) for tensor, amax in own.items()}  # a group's, at its leader
    groups = Groups[Tensor]()
    for node in graph.nodes:
        tied = [tensor for tensor in dict.fromkeys(_tied(node, placement, followers)) if tensor in own]
        if not tied:
            continue
        high = max(spans[groups.leader(tensor)][1] for tensor in tied)
        lows = {tensor: spans[groups.leader(tensor)][0] for tensor in tied}
        for tensor in tied:
            if lows[tensor] * WIDEST_SHARE < high:
                del own[tensor], lows[tensor]
        if lows:
            spans[groups.join(list(lows))] = min(lows.values()), high
    return {tensor: spans[groups.leader(tensor)][1] for tensor in own}


def _tied(node: Node, placement: Placement, followers: Mapping[Tensor, Tensor]) -> Iterable[Tensor]:
    if node.is_op(*REARRANGES) or (node.inputs and followers.get(node.inputs[0]) is node.outputs[0]):
        return node.inputs[0], node.outputs[0]
    if placement.device[node] == "gpu":
        return ()
    if node.is_op("MaxPool", "AveragePool", "Concat"):
        return *node.inputs, node.outputs[0]
    return node.inputs if node.is_op(*ELEMENTWISE) else ()
