"""The driver: recognise, plan, emit and fold for DLA, then the parser's rules for what stays on the GPU."""

from __future__ import annotations

from dataclasses import dataclass, replace

from operators.ir import Decline, Graph, Node, Tensor
from operators.ir.decline import BatchDecline
from operators.ir.kinds import SHUFFLES
from operators.views.layers import Entry
from rewriter.driver.emit import emit
from rewriter.driver.entry import entry_for
from rewriter.driver.fold import fold
from rewriter.driver.layerwise import with_plain_slices, with_whole_pins
from rewriter.driver.legalise import legalise
from rewriter.driver.plan import NO_GAIN, Cost, NoGain, cost, foreseen_islands, unprofitable
from rewriter.driver.policy import Outcome, Policy
from rewriter.driver.recognise import recognise
from rewriter.targets.dla import DlaTarget
from rewriter.targets.placement import Placement, place
from rewriter.targets.select import Target
from rewriter.targets.tensorrt import TensorRtTarget

_MOST_ROUNDS = 8  # only a guard, since each round that is kept lowers the cost
_CARRIES_DATA = "it carries data between DLA and a layer on the GPU"


def run(graph: Graph, target: Target, policy: Policy, opset: int) -> Outcome:
    """Ends on a graph that it would leave as it is, so that rewriting a result changes nothing.

    A round for DLA is kept only if it lowers the cost, and most models need one.
    """
    if isinstance(target, TensorRtTarget):
        return legalise(graph, target, policy, opset, plugins=True)
    legal, notices = None, []
    for _ in range(_MOST_ROUNDS):
        moved = _move_to_dla(with_plain_slices(graph, target.limits, policy), target, policy)
        if legal is None or moved.graph is not graph:
            legal = legalise(moved.graph, target.parser, policy, opset)
        if legal.graph.nodes == graph.nodes:
            break
        graph = legal.graph
    else:
        notices.append(f"The rewrite stopped after {_MOST_ROUNDS} rounds. Rewriting the result may move more to DLA.")
    assert legal is not None
    return Outcome(with_whole_pins(legal.graph, target), moved.declined | legal.declined, notices)


@dataclass
class _Plan:
    graph: Graph
    cost: Cost
    reasons: dict[Node, Decline]


def _move_to_dla(graph: Graph, target: DlaTarget, policy: Policy) -> Outcome:
    before = place(graph, target, pin=False)
    avoidable_edges = [node for node in before.on("edge") if not node.is_op(*SHUFFLES)]
    if not (before.gpu_layers or before.doubtful or avoidable_edges):
        return Outcome(graph)
    recognised = recognise(graph, policy)
    entry = entry_for(recognised)
    plan = _plan(graph, recognised, target, policy, entry, before)
    if any(isinstance(reason, BatchDecline) for reason in plan.reasons.values()):
        folded = _plan(graph, recognised, target, policy, replace(entry, batch=None), before)
        plan = folded if folded.cost[:2] < plan.cost[:2] else plan
    declined: dict[Tensor, str] = {}
    for node, reason in plan.reasons.items():
        for part in (*node.members, node):
            if str(reason) and part.writes:
                carries = isinstance(reason, NoGain) and part.is_op(*SHUFFLES, "Cast")
                declined.setdefault(part.writes[0], _CARRIES_DATA if carries else str(reason))
    return Outcome(graph if plan.graph is graph else _without_constant_copies(plan.graph), declined)


def _without_constant_copies(graph: Graph) -> Graph:
    """An output that has turned out constant becomes a constant, as preparing the result would make it."""
    copies = {node for node in graph.nodes if node.is_op("Identity") and node.inputs[0].is_constant}
    for node in copies:
        node.outputs[0].data = node.inputs[0].array
    return graph.with_nodes([node for node in graph.nodes if node not in copies])


def _plan(graph: Graph, recognised: Graph, target: DlaTarget, policy: Policy, entry: Entry, before: Placement) -> _Plan:
    """Whether a node can go to DLA depends on the layouts before it, so the plan is an emission, on trial."""
    old = cost(graph.nodes, before)
    kept = foreseen_islands(recognised, before, policy)
    while True:
        emission = emit(recognised, target, policy, entry, kept)
        dropped = emission.stuck
        if not dropped:
            emission.graph = fold(emission.graph, emission.new, target, policy)
            after = place(emission.graph, target, pin=False)
            dropped = unprofitable(emission, before, after, target.limits.loadables)
        reasons = emission.declined | kept | dropped
        if not emission.stuck and emission.rewritten.keys() <= dropped.keys():
            return _Plan(graph, old, reasons)
        if not dropped:
            new = cost(emission.graph.nodes, after)
            if new < old:
                return _Plan(emission.graph, new, reasons)
            return _Plan(graph, old, reasons | dict.fromkeys(emission.rewritten, NO_GAIN))
        kept |= dropped
