"""The driver: recognise, plan, emit and fold for DLA, then the parser's rules for what stays on the GPU."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from operators.decompositions.correlation import is_correlation
from operators.ir import Decline, Graph, Hold, Node, Tensor, bounds
from operators.ir.decline import BatchDecline, RangeDecline, SizeDecline
from operators.ir.kinds import SHUFFLES
from operators.views.layers import Entry
from rewriter.lower.driver.emit import NoOperator, emit
from rewriter.lower.driver.entry import entry_for, has_few_concats_of_vectors, is_concat_of_vectors
from rewriter.lower.driver.focus import with_focus_in_convs
from rewriter.lower.driver.fold import fold
from rewriter.lower.driver.fuse_norms import with_layer_norms
from rewriter.lower.driver.growth import over_budget, with_room_for
from rewriter.lower.driver.guards import Guards
from rewriter.lower.driver.holds import (
    index_arithmetic,
    lost_epsilons,
    marked_nodes,
    roots_of_squares,
    sources_of,
    spelled_norms,
    with_holds,
)
from rewriter.lower.driver.layerwise import split_pinned_nodes, with_plain_slices
from rewriter.lower.driver.legalise import legalise
from rewriter.lower.driver.magnification import magnified
from rewriter.lower.driver.overflow import inner_powers, out_of_range, small_values, spelled_means
from rewriter.lower.driver.plan import ISLAND, NO_GAIN, Cost, NoGain, certain_islands, cost, unprofitable, with_members
from rewriter.lower.driver.policy import Outcome, Policy
from rewriter.lower.driver.products import with_transposes_in_products
from rewriter.lower.driver.recognise import recognise
from rewriter.lower.driver.recognise.reorders import reordering_concats
from rewriter.targets.dla import DlaTarget
from rewriter.targets.placement import Placement, place
from rewriter.targets.select import Target
from rewriter.targets.tensorrt import TensorRtTarget

_MOST_ROUNDS = 8  # only a safety limit, since each round that is kept lowers the cost
_CARRIES_DATA = "it carries data between DLA and a layer on the GPU"


def run(graph: Graph, target: Target, policy: Policy, opset: int) -> Outcome:
    """Rewrites the graph to a fixed point, so that rewriting the result changes nothing."""
    if isinstance(target, TensorRtTarget):
        return rewrite_for_gpu(graph, target, policy, opset, plugins=True)
    bounds.bound_indices(graph)
    outcome = _in_rounds(graph, target, policy, opset)
    return replace(outcome, graph=split_pinned_nodes(_safe_in_fp16(outcome.graph, target, policy, opset), target))


def rewrite_for_gpu(
    graph: Graph, parser: TensorRtTarget, policy: Policy, opset: int, *, plugins: bool = False
) -> Outcome:
    """Changes only what the parser refuses and what is unsafe in FP16. See `legalise` for `plugins`."""
    bounds.bound_indices(graph)
    outcome = legalise(graph, parser, policy, opset, plugins=plugins)
    return replace(outcome, graph=_safe_in_fp16(outcome.graph, parser, policy, opset))


def _safe_in_fp16(graph: Graph, target: Target, policy: Policy, opset: int) -> Graph:
    """Fuses the GPU nodes that are unsafe in FP16 into a safe operator, or else keeps them in float32."""
    if not _unsafe_in_fp16(graph):
        return graph
    parser = target.parser if isinstance(target, DlaTarget) else target
    if (fused := with_layer_norms(graph, parser, policy, _off_dla(graph, target))) is not graph:
        graph = legalise(fused, parser, policy, opset).graph
    on_gpu = _off_dla(graph, target)
    return with_holds(graph, {node: hold for node, hold in _unsafe_in_fp16(graph).items() if node in on_gpu})


def _unsafe_in_fp16(graph: Graph) -> dict[Node, Hold]:
    holds = out_of_range(graph) | spelled_means(graph) | inner_powers(graph) | roots_of_squares(graph)
    holds |= lost_epsilons(graph) | spelled_norms(graph) | index_arithmetic(graph, from_inputs=True)
    return sources_of(graph, holds) | holds | marked_nodes(graph)


def _off_dla(graph: Graph, target: Target) -> set[Node]:
    if isinstance(target, TensorRtTarget):
        return set(graph.nodes)
    return {node for node, device in place(graph, target).device.items() if device != "dla"}


def _in_rounds(graph: Graph, target: DlaTarget, policy: Policy, opset: int) -> Outcome:
    """Repeats the rewrite until the graph stops changing. Each kept round lowers the cost; most models need one."""
    legal, notices, oversized = None, [], dict[str, Decline]()
    for _ in range(_MOST_ROUNDS):
        # Without approximations only part of a norm could go to DLA, and its squares would overflow there.
        holds = spelled_norms(graph) if policy.exact else {}
        graph = with_holds(graph, holds | small_values(graph) | index_arithmetic(graph) | marked_nodes(graph))
        joined = with_focus_in_convs(graph, target, policy)
        moved = _move_to_dla(with_plain_slices(joined, target.limits, policy), target, policy)
        oversized |= moved.oversized
        if legal is None or moved.graph.nodes != legal.graph.nodes:
            legal = legalise(moved.graph, target.parser, policy, opset)
            policy = replace(policy, budget=with_room_for(policy.budget, moved.graph, legal.graph))
        if legal.graph.nodes == graph.nodes:
            break
        graph = legal.graph
        # The guards of an input now write other tensors, which a second run would know to be finite.
        if guarded := [x for x in graph.inputs if not x.bounds.finite]:
            Guards(graph).mark_tested_inputs(guarded)
    else:
        notices.append(f"The rewrite stopped after {_MOST_ROUNDS} rounds. Rewriting the result may move more to DLA.")
    assert legal is not None
    return Outcome(legal.graph, moved.declined | legal.declined, moved.islands, notices, oversized)


@dataclass
class _Plan:
    graph: Graph
    cost: Cost
    reasons: dict[Node, Decline]
    oversized: dict[Node, Decline] = field(default_factory=dict)  # rewritten, since the budget is lifted


def _move_to_dla(graph: Graph, target: DlaTarget, policy: Policy) -> Outcome:
    before = place(graph, target, pin=False)
    if not _could_improve(graph, before):
        return Outcome(graph)
    recognised = recognise(graph, policy)
    entry = entry_for(recognised, target, policy.int8, policy.batch)
    plan = _plan(graph, recognised, target, policy, entry, before)
    if any(isinstance(reason, BatchDecline) for reason in plan.reasons.values()):
        folded = _plan(graph, recognised, target, policy, replace(entry, batch=None), before)
        plan = folded if folded.cost[:3] < plan.cost[:3] else plan
    declined: dict[Tensor, str] = {}
    islands: set[Tensor] = set()
    guards = Guards(graph) if any(isinstance(reason, RangeDecline) for reason in plan.reasons.values()) else None
    for node, reason in plan.reasons.items():
        for part in (*node.members, node):
            if not isinstance(reason, NoOperator) and part.writes and part.writes[0] not in declined:
                declined[part.writes[0]] = _explained(part, reason, policy, guards)
                if reason is ISLAND:
                    islands.add(part.writes[0])
    oversized = plan.oversized | {node: why for node, why in plan.reasons.items() if isinstance(why, SizeDecline)}
    graph = graph if plan.graph is graph else _without_constant_copies(plan.graph)
    return Outcome(graph, declined, islands, oversized={node.label: reason for node, reason in oversized.items()})


def _could_improve(graph: Graph, before: Placement) -> bool:
    """Returns False if an emission would be in vain, as it is for most results."""
    if before.gpu_layers or any(not node.is_op(*SHUFFLES) for node in before.on("edge")):
        return True
    doubtful = [node for node in before.on("dla") if before.verdicts[node].tier == "C"]
    if doubtful and (has_few_concats_of_vectors(graph) or not all(map(is_concat_of_vectors, doubtful))):
        return True
    return reordering_concats(graph.nodes) > 0


def _explained(node: Node, reason: Decline, policy: Policy, guards: Guards | None) -> str:
    """Returns the reason as text for the user, with a remedy only if it could help."""
    if isinstance(reason, NoGain) and node.is_op(*SHUFFLES, "Cast"):
        return _CARRIES_DATA
    if not (guards and isinstance(reason, RangeDecline)):
        return str(reason)
    if guards.expects_bad_operand(node):
        return f"{reason}, and the model itself guards against that"
    return (
        f"{reason}, even by the given inputs" if policy.has_samples else f"{reason}: --load-inputs can show the range"
    )


def _without_constant_copies(graph: Graph) -> Graph:
    """Turns each Identity of a constant into a constant, as preparing the result again would."""
    copies = {node for node in graph.nodes if node.is_op("Identity") and node.inputs[0].is_constant}
    for node in copies:
        node.outputs[0].data = node.inputs[0].array
    return graph.with_nodes([node for node in graph.nodes if node not in copies])


def _false_correlations(graph: Graph, before: Placement) -> dict[Node, Decline]:
    """Returns the depthwise Convs whose kernel only looks like an activation, as one behind a DequantizeLinear does."""
    fixed = {y for node in before.on("constant") for y in node.writes}
    convs = (node for node in graph.nodes if fixed and node.is_op("Conv") and node.inputs[1] in fixed)
    return dict.fromkeys(filter(is_correlation, convs), NoOperator())


def _plan(graph: Graph, recognised: Graph, target: DlaTarget, policy: Policy, entry: Entry, before: Placement) -> _Plan:
    """Emits the graph, drops the regions that are not worth it, and repeats until none is dropped.

    It takes a trial emission, because whether a node can go to DLA depends on the layouts before it.
    """
    old = cost(graph.nodes, before)
    kept = certain_islands(recognised, before, policy) | with_members(magnified(recognised, policy.registry), before)
    kept |= _false_correlations(recognised, before)
    while True:
        emission = emit(recognised, target, policy, entry, kept)
        dropped = emission.stuck
        if not dropped:
            emission.graph = fold(emission.graph, emission.new, target, policy)
            emission.graph = with_transposes_in_products(emission.graph, emission.new, target, policy)
            oversized = over_budget(emission, policy.budget)
            if oversized and not policy.budget.lifted:
                kept |= with_members(oversized, before)
                continue
            after = place(emission.graph, target, pin=False)
            new = cost(emission.graph.nodes, after)
            # Moving work to DLA can add data movement on the GPU. Only --all-dla accepts more GPU layers.
            too_many_on_gpu = not policy.all_dla and new.adds_gpu_layers_to(old)
            dropped = unprofitable(emission, before, after, target.limits.loadables, too_many_on_gpu)
        reasons = emission.declined | kept | dropped
        if not emission.stuck and emission.rewritten.keys() <= dropped.keys():
            return _Plan(graph, old, reasons)
        if not dropped:
            if new < old and not too_many_on_gpu:
                return _Plan(emission.graph, new, reasons, oversized)
            return _Plan(graph, old, reasons | dict.fromkeys(emission.rewritten, NO_GAIN))
        kept |= dropped
