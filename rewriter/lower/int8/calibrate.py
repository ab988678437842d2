"""Gives each tensor of a rewritten model a scale, or a reason to have none."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from operators.ir import Graph, Tensor, bounds
from operators.ir.fp16 import FP16_MAX
from operators.ir.graph import activations
from rewriter.lower.int8 import FUSE, STEPS, derive, explicit, precision
from rewriter.results.int8 import KeptInFp16
from rewriter.targets.passes import silus
from rewriter.targets.placement import Placement
from rewriter.targets.version import Version

FUSES_SINCE = Version(8, 6)  # before it, the marker would be taken as a real scale
_SOURCES = ("given", "derived", "measured")
_UNKNOWN = "scales are missing, which --load-inputs would measure"
_UNMEASURED = "a tensor is empty, or comes after a plugin that the CPU cannot run"
_UNBOUNDED = "a tensor has values that are not finite in FP16"
_UNNAMEABLE = "a cache cannot hold a tensor's name"


@dataclass(frozen=True)
class Constraints:
    placement: Placement | None  # None for the GPU
    version: Version
    in_fp16: Mapping[Tensor, str]  # the tensors that must stay in FP16, and why
    tied: Sequence[tuple[Tensor, Tensor]] = ()  # pairs of tensors that must share a scale
    outside: Collection[Tensor] = ()  # the tensors of a head or a tail, which are built without scales
    qdq: bool = False  # the scales become Q/DQ nodes, which round whatever they stand on


@dataclass(frozen=True)
class Scales:
    values: dict[str, float]
    fused: frozenset[str]  # the tensors that DLA does not store: those with the FUSE marker, and the gates of SiLUs
    sources: dict[str, int]
    widened: int
    fp16: tuple[KeptInFp16, ...]
    unneeded: frozenset[str] = frozenset()  # results without a scale, whose layers run in INT8 all the same


def calibrate(
    graph: Graph,
    constraints: Constraints,
    given: Mapping[Tensor, float],
    moved: Mapping[Tensor, float],
    seen: Mapping[Tensor, tuple[float, float]] | None,
) -> Scales:
    """Returns the INT8 scales of the graph's activations.

    `given` has the supplied amaxes of tensors that kept their name, and `moved` those of tensors that are now in
    another layout. `seen` has the calibration ranges from the samples, if there are any.
    """
    tensors = [x for x in activations(graph) if x not in constraints.outside]
    for node in graph.nodes:  # layers that a rewrite made last have no bounds yet
        bounds.propagate(node)
    fused = _fused(graph, given)
    if constraints.version < FUSES_SINCE:
        given, fused = {tensor: amax for tensor, amax in given.items() if tensor not in fused}, set()
    known = derive.propagate_exact(
        graph, {tensor: amax for tensor, amax in {**moved, **given}.items() if tensor not in fused}
    )
    ranges = {x: seen[x] for x in tensors if seen and x in seen and x not in known and x not in fused}
    measured = {tensor: max(-low, high) for tensor, (low, high) in ranges.items()}
    amaxes = known | measured if seen is not None else derive.propagate_bounds(graph, known)
    amaxes = derive.narrow_residual_branches(graph, amaxes, {tensor: high for tensor, (_, high) in ranges.items()})

    followers = {x: y for x, y in derive.rectified(graph).items() if x not in given}
    reasons = {**constraints.in_fp16, **precision.kept_in_fp16(graph, constraints.placement)}
    for tensor in tensors:
        if not tensor.name.isprintable():
            reasons[tensor] = _UNNAMEABLE
        elif tensor not in fused and not amaxes.get(tensor, np.inf) <= FP16_MAX:
            reasons.setdefault(tensor, _UNBOUNDED if tensor in amaxes else _UNKNOWN if seen is None else _UNMEASURED)
    gates = _gates(graph, constraints.placement, reasons)
    usable = {tensor: amaxes[tensor] for tensor in tensors if tensor not in reasons and tensor not in fused}
    # A gate that is not stored takes its operand's scale, as NVIDIA's own caches have it.
    fused_gates, untied = ({}, gates) if constraints.qdq else (gates, {})
    followers |= fused_gates
    shared = precision.share_scales(graph, constraints.placement, usable, followers, constraints.tied, untied)
    reasons |= {tensor: precision.TOO_NARROW for tensor in usable if tensor not in shared}

    # A tensor that was always 0 can have any scale.
    values = {x.name: FUSE if x in fused else _scale(shared[x] or 1) for x in tensors if x not in reasons}
    scaled = (tensor for tensor in tensors if tensor not in reasons)
    sources = Counter("given" if x in given else "measured" if x in measured else "derived" for x in scaled)
    unneeded = _unneeded(graph, constraints, known.keys() - reasons.keys(), reasons)
    return Scales(
        values=values,
        fused=frozenset(x.name for x in (*fused, *fused_gates) if x.name in values),
        sources={source: sources[source] for source in _SOURCES},
        widened=sum(amax > usable[tensor] for tensor, amax in shared.items() if tensor not in followers),
        fp16=_grouped(graph, {tensor: reasons[tensor] for tensor in tensors if tensor in reasons}, unneeded),
        unneeded=frozenset(y.name for y in unneeded),
    )


def no_scales(graph: Graph, reason: str) -> Scales:
    """Returns the scales of a model that runs in FP16 throughout."""
    sources = dict.fromkeys(_SOURCES, 0)
    return Scales({}, frozenset(), sources, 0, _grouped(graph, dict.fromkeys(activations(graph), reason)))


def _scale(amax: float) -> float:
    return float(max(np.float32(amax / STEPS), np.finfo(np.float32).tiny))


def _fused(graph: Graph, given: Mapping[Tensor, float]) -> set[Tensor]:
    consumers = graph.consumers()
    results = (node.outputs[0] for node in graph.nodes if node.is_op("Conv"))
    return {x for x in results if given.get(x) == FUSE * STEPS and [n.op for n in consumers.get(x, ())] == ["Add"]}


def _gates(graph: Graph, placement: Placement | None, in_fp16: Collection[Tensor]) -> dict[Tensor, Tensor]:
    """Maps the Sigmoid's result in each SiLU that DLA runs in INT8 to its operand."""
    return {
        sigmoid.outputs[0]: sigmoid.inputs[0]
        for product, sigmoid in silus(graph).items()
        if placement
        and placement.device[product] == "dla"
        and not any(x in in_fp16 for x in (*product.inputs, *product.outputs))
    }


def _unneeded(
    graph: Graph, constraints: Constraints, given: Collection[Tensor], reasons: Mapping[Tensor, str]
) -> set[Tensor]:
    """On the GPU, Q/DQ nodes before a layer make it INT8, so a model that has them often has none behind it."""
    if constraints.placement or not constraints.qdq:
        return set()
    results = (node.outputs[0] for node in explicit.weighted_layers(graph) if node.inputs[0] in given)
    return {y for y in results if y in reasons and y not in constraints.in_fp16}


def _grouped(graph: Graph, reasons: Mapping[Tensor, str], unneeded: Collection[Tensor] = ()) -> tuple[KeptInFp16, ...]:
    tensors: dict[str, list[str]] = {}
    for tensor, reason in reasons.items():
        tensors.setdefault(reason, []).append(tensor.name)
    layers: dict[str, list[str]] = {reason: [] for reason in tensors}
    for node in (node for node in graph.nodes if node.outputs[0] not in unneeded):
        if first := next((reasons[x] for x in (*node.writes, *node.reads) if x in reasons), None):
            layers[first].append(node.label)
    return tuple(KeptInFp16(reason=why, tensors=tuple(tensors[why]), layers=tuple(layers[why])) for why in tensors)
