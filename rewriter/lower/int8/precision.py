"""Which tensors stay in FP16, and which scales must be equal.

TensorRT runs a layer in FP16 if a tensor that it reads or writes has no scale, so a calibration cache can express both.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from operators.ir import Graph, Node, Tensor
from operators.ir.kinds import ELEMENTWISE, REARRANGES
from operators.registry import Registry
from rewriter.groups import Groups
from rewriter.lower.int8 import coarse
from rewriter.lower.int8.derive import Amaxes, is_learned
from rewriter.targets.dla import DlaTarget
from rewriter.targets.placement import Placement
from rewriter.targets.timing import Timed, estimate

MAX_SHARED_RATIO = 16  # a tensor that shares a scale keeps at least 3 of its 7 bits
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Exp")

_APPROXIMATE = "norms and smooth functions need more than 8 bits"
_DECODING = "INT8 is too coarse for the final decoding"
_SOFTMAX = "DLA computes Softmax in FP16"
_FOR_GPU = "rounding gains nothing where only the GPU reads the values"
_ON_GPU = "tensors between layers on the GPU get no scale"
TOO_NARROW = f"a tensor would have to share a scale over {MAX_SHARED_RATIO} times its own"


def kept_in_fp16(graph: Graph, placement: Placement | None) -> dict[Tensor, str]:
    """Returns the tensors that must stay in FP16 whatever their range, each with the reason."""
    consumers = graph.consumers()
    inexact = {*Registry().approximate, coarse.NORM}

    def approximates(node: Node) -> str | None:
        is_inexact = node.origin and not inexact.isdisjoint(node.origin.operators) and not is_learned(node)
        return node.origin.node if node.origin and is_inexact else None

    def is_for_gpu(readers: Sequence[Node]) -> bool:
        return bool(placement and readers and all(placement.device[n] == "gpu" and not n.hold for n in readers))

    reasons: dict[Tensor, str] = {}
    for node in graph.nodes:
        for tensor in node.writes:
            readers = consumers.get(tensor, [])
            if readers and approximates(node) and all(approximates(each) == approximates(node) for each in readers):
                reasons[tensor] = _APPROXIMATE
            elif (
                placement
                and (readers or node.hold)
                and all(placement.device[each] == "gpu" for each in (node, *readers))
            ):
                reasons[tensor] = _ON_GPU
            elif node.origin and not is_learned(node) and is_for_gpu(readers) and tensor not in graph.outputs:
                reasons[tensor] = _FOR_GPU
        if node.is_op("Softmax") and placement and placement.device[node] == "dla":
            reasons |= dict.fromkeys((node.inputs[0], node.outputs[0]), _SOFTMAX)
    for x in graph.inputs if placement else ():
        if x in consumers and all(node.hold for node in consumers[x]):
            reasons[x] = _ON_GPU
    return dict.fromkeys(_decoding(graph, consumers), _DECODING) | reasons


def timed(graph: Graph, placement: Placement, target: DlaTarget, in_fp16: Collection[Tensor] | None = None) -> Timed:
    """Returns the time estimate. Without `in_fp16`, as before calibration, it assumes those of `kept_in_fp16`."""
    return estimate(graph, placement, target.speed, kept_in_fp16(graph, placement) if in_fp16 is None else in_fp16)


def after_learned_layers(graph: Graph) -> set[Node]:
    """Returns the nodes that come after all learned layers on their paths."""
    consumers, tail = graph.consumers(), set[Node]()
    for node in reversed(graph.nodes):
        if not is_learned(node) and all(user in tail for y in node.writes for user in consumers.get(y, ())):
            tail.add(node)
    return tail


def _decoding(graph: Graph, consumers: Mapping[Tensor, list[Node]]) -> Iterator[Tensor]:
    """Yields the tensors of output decoding: arithmetic with constants, such as anchors, after the learned layers."""
    tail = after_learned_layers(graph) - _biases(graph)
    if not any(map(is_learned, graph.nodes)):
        return
    groups = Groups[Tensor]()
    private = {node: [*node.writes, *(x for x in node.reads if tail.issuperset(consumers[x]))] for node in tail}
    for node in filter(tail.__contains__, graph.nodes):
        groups.join([tensor for tensor in private[node] if not tensor.is_constant])
    decodes = {
        groups.leader(node.writes[0])
        for node in tail
        if node.source_op in _ARITHMETIC and any(x.is_constant for x in node.reads)
    }
    yield from (tensor for tensor in groups.members() if groups.leader(tensor) in decodes)


def _biases(graph: Graph) -> set[Node]:
    """Returns the nodes that add a per-channel bias to a learned layer's result."""
    results, found = {node.outputs[0]: node for node in graph.nodes if is_learned(node)}, set()
    for node in graph.nodes:
        if node.source_op == "Add" and not results.keys().isdisjoint(node.inputs):
            constants = [x for x in node.reads if x.is_constant]
            if len(constants) == len(node.reads) - 1 and all(max((1, *x.dims)) == x.size for x in constants):
                found.add(node)
    return found


def share_scales(
    graph: Graph,
    placement: Placement | None,
    amaxes: Mapping[Tensor, float],
    followers: Mapping[Tensor, Tensor],
    pairs: Sequence[tuple[Tensor, Tensor]],
    untied: Collection[Tensor] = (),
) -> Amaxes:
    """Returns the amaxes, each raised to the largest among the tensors that must share its scale.

    A tensor that would lose too much precision is left out. Each of `followers` takes the amax of the tensor that it
    maps to. The two tensors of each of `pairs` get the same amax, or are both left out. The `untied` keep their own.
    """
    own = {tensor: amaxes.get(followers.get(tensor, tensor), amax) for tensor, amax in amaxes.items()}
    spans = {tensor: (amax or float("inf"), amax) for tensor, amax in own.items()}  # min and max per group
    groups = Groups[Tensor]()
    at_weights = {x for node in graph.nodes if is_learned(node) for x in (node.inputs[0], *node.outputs)}
    for node, tensors in (
        *((None, pair) for pair in pairs),
        *((n, tied_by(n, placement, followers)) for n in graph.nodes),
    ):
        tied = [tensor for tensor in dict.fromkeys(tensors) if tensor in own and tensor not in untied]
        if (
            not tied
            or (node and node.outputs[0] not in own)
            or (node and len(tied) < len({x for x in tensors if not x.is_constant}))
        ):
            continue  # a layer with a tensor in FP16 runs in FP16, and ties nothing
        high = max(spans[groups.leader(tensor)][1] for tensor in tied)
        lows = {tensor: spans[groups.leader(tensor)][0] for tensor in tied}
        narrow = [tensor for tensor in tied if lows[tensor] * MAX_SHARED_RATIO < high]
        if narrow and node and not at_weights.isdisjoint(narrow) and node.outputs[0] not in at_weights:
            del own[node.outputs[0]]  # which frees the operands, and leaves the learned layers in INT8
            continue
        for tensor in narrow:
            del own[tensor], lows[tensor]
        if lows:
            spans[groups.join(list(lows))] = min(lows.values()), high
    in_fp16 = {tensor for pair in pairs if not all(x in own for x in pair) for tensor in pair}
    return {tensor: spans[groups.leader(tensor)][1] for tensor in own if tensor not in in_fp16}


def tied_by(node: Node, placement: Placement | None, followers: Mapping[Tensor, Tensor]) -> Sequence[Tensor]:
    """Returns the tensors to which this layer gives one scale, if it runs in INT8."""
    if node.is_op(*REARRANGES) or (node.inputs and followers.get(node.inputs[0]) is node.outputs[0]):
        return node.inputs[0], node.outputs[0]
    if placement is None or placement.device[node] == "gpu":
        return ()
    if node.is_op("MaxPool", "AveragePool", "Concat"):
        return *node.inputs, node.outputs[0]
    return node.inputs if node.is_op(*ELEMENTWISE) else ()
