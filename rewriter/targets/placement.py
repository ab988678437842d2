"""Predicts the device of each node, and the resulting DLA loadables."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from operators.ir import Graph, Node, Tensor
from operators.ir.decline import CompilerDecline
from operators.ir.kinds import EDGE_MOVES, RANDOM
from rewriter.phrases import sample
from rewriter.results.report import Device
from rewriter.targets import work
from rewriter.targets.dla import DlaTarget, quantised_verdict
from rewriter.targets.partition import GPU, partition
from rewriter.targets.verdict import Verdict

SMALL_ISLAND = "an island between GPU layers, with too little work to repay the copies"
PAST_THE_LIMIT = "past the limit of {limit} loadables, of which others do more work"


@dataclass
class Placement:
    """The predicted device of each node. A pinned node has the device "gpu", but its verdict stays "taken"."""

    device: dict[Node, Device]
    verdicts: dict[Node, Verdict]
    loadables: list[list[Node]]
    pinned: list[Node] = field(default_factory=list)  # kept on the GPU by the trtexec command
    pin_by_api: list[Node] = field(default_factory=list)  # better on the GPU, but only setDeviceType can pin them
    pin_reasons: dict[Node, str] = field(default_factory=dict)  # for the nodes in `pinned` and `pin_by_api`
    unparsed: Collection[Node] = ()  # refused by the parser, so that no engine builds

    def on(self, device: Device) -> list[Node]:
        return [node for node, where in self.device.items() if where == device]

    @property
    def gpu_layers(self) -> int:
        return len(self.on("gpu"))

    @property
    def edge_layers(self) -> int:
        return len(self.on("edge"))

    @property
    def doubtful(self) -> int:
        """Returns the number of DLA layers in tier C, whose placement is uncertain."""
        return sum(self.verdicts[node].tier == "C" for node in self.on("dla"))

    @property
    def constant_layers(self) -> list[Node]:
        """Returns the DLA layers that need GPU fallback, because the parser adds a Constant layer for an operand."""
        return [node for node in self.on("dla") if self.verdicts[node].constant_layer]

    @property
    def macs(self) -> int:
        return sum(work.macs(node) for node, where in self.device.items() if where != "constant")


def place(
    graph: Graph, target: DlaTarget, pin: bool = True, refused: Mapping[Node, Verdict] | None = None
) -> Placement:
    """Returns the predicted placement.

    With `pin`, small islands and the loadables past the limit go to the GPU, where trtexec can pin them. `refused`
    holds the parser's refusals, which apply even to an edge layer or one that DLA supports.
    """
    verdicts = target.verdicts(graph) | dict(refused or {})
    constant, edge = constant_nodes(graph), edge_nodes(graph)
    device: dict[Node, Device] = {
        node: "constant" if node in constant else "dla" if verdict.taken else "edge" if node in edge else "gpu"
        for node, verdict in verdicts.items()
    }
    fatal = {
        node: verdict.reason
        for node, verdict in verdicts.items()
        if verdict.kind is CompilerDecline and node not in constant
    }
    device |= dict.fromkeys((*(refused or ()), *fatal), "gpu")
    held = {node: node.hold.reason for node, where in device.items() if where == "dla" and node.hold}
    if not pin:
        device = _moved_to_gpu(device, held)
        return Placement(device, verdicts, _loadables(device), unparsed=refused or ())
    better_on_gpu = worth_pinning(graph, _moved_to_gpu(device, held), target.limits.loadables)
    reasons = held | fatal | {node: f"it would be {what}" for node, what in better_on_gpu.items()}
    pinned: list[Node] = []
    by_api: list[Node] = []
    for node in filter(reasons.__contains__, graph.nodes):
        (pinned if target.pins_by_name and can_be_named(node) else by_api).append(node)
    device = _moved_to_gpu(device, pinned)
    return Placement(device, verdicts, _loadables(device), pinned, by_api, reasons, refused or ())


def place_parsed(graph: Graph, target: DlaTarget) -> Placement:
    """Returns the placement of a rewritten model, taking the parser's refusals into account."""
    return place(graph, target, refused=unparsed(target.parser.verdicts(graph), target))


def unparsed(verdicts: Mapping[Node, Verdict], target: DlaTarget) -> dict[Node, Verdict]:
    """Returns the verdicts of the nodes that the parser refuses. A Q/DQ node gets DLA's remedy, which removes it."""
    refused = {node: verdict for node, verdict in verdicts.items() if verdict.status == "refused"}
    remedy = quantised_verdict(verdicts, target.version).remedy if refused else ""
    return {
        node: replace(verdict, remedy=remedy)
        if remedy and node.is_op("QuantizeLinear", "DequantizeLinear")
        else verdict
        for node, verdict in refused.items()
    }


def fallback_reason(graph: Graph, placement: Placement) -> str:
    """Returns why the model needs GPU fallback to build, or "" if it should not need it."""
    if with_constant := [node.label for node in placement.constant_layers]:
        return f"the parser makes a Constant layer, which DLA refuses, for an operand of {sample(with_constant)}"
    if placement.gpu_layers or placement.edge_layers:
        return "layers are left on the GPU"
    computed = {y for node in placement.on("dla") for y in node.writes}
    if others := [y.name for y in graph.outputs if y not in computed]:
        return f"output {sample(others)} is a Constant layer or a copy of an input, which DLA does not write"
    return ""


def layer_name(node: Node) -> str:
    """Returns the name that TensorRT gives the node's layer."""
    return node.name or f"node_of_{node.outputs[0].name}"


def constant_nodes(graph: Graph) -> set[Node]:
    """Returns the nodes that depend on no input's values, which TensorRT folds at build time."""
    found: set[Node] = set()
    known: set[Tensor] = set()
    for node in graph.nodes:
        fixed = all(tensor.data is not None or tensor in known for tensor in node.reads)
        if (fixed and not node.is_op(*RANDOM)) or (node.is_op("Shape", "Size") and node.inputs[0].is_static):
            found.add(node)
            known.update(node.outputs)
    return found


def edge_nodes(graph: Graph) -> set[Node]:
    """Returns the nodes that only move data at the model's inputs and outputs, whether DLA supports them or not."""
    return {*entry_nodes(graph), *exit_nodes(graph)}


def entry_nodes(graph: Graph) -> list[Node]:
    """Returns the edge nodes that rearrange the model's inputs."""
    found, moved = [], set(graph.inputs)
    for node in graph.nodes:
        if node.is_op(*EDGE_MOVES) and all(tensor in moved or tensor.is_constant for tensor in node.reads):
            found.append(node)
            moved.update(node.outputs)
    return found


def exit_nodes(graph: Graph) -> list[Node]:
    """Returns the edge nodes at the model's outputs, whose results feed no computing layer."""
    found: list[Node] = []
    computed_with: set[Tensor] = set()
    for node in reversed(graph.nodes):
        if node.is_op(*EDGE_MOVES) and computed_with.isdisjoint(node.outputs):
            found.append(node)
        else:
            computed_with.update(node.reads)
    return found[::-1]


def _loadables(device: Mapping[Node, Device]) -> list[list[Node]]:
    running = ((node, where) for node, where in device.items() if where != "constant")
    return partition({node: node.outputs[0].dims[0] if where == "dla" else GPU for node, where in running})


def worth_pinning(graph: Graph, device: dict[Node, Device], limit: int) -> dict[Node, str]:
    """Returns the DLA layers that are better on the GPU, each with the reason: a small island, or past the limit."""
    computing = [node for node, where in device.items() if where == "gpu"]
    from_gpu = {tensor for node in computing for tensor in node.writes}
    to_gpu = {tensor for node in computing for tensor in node.reads}
    is_island = work.island_test(graph, from_gpu, to_gpu)
    reasons = {node: SMALL_ISLAND for piece in _loadables(device) if is_island(piece) for node in piece}
    while len(pieces := _loadables(_moved_to_gpu(device, reasons))) > limit:
        pieces.sort(key=lambda piece: sum(map(work.operations, piece)), reverse=True)
        reasons |= {node: PAST_THE_LIMIT.format(limit=limit) for piece in pieces[limit:] for node in piece}
    return reasons


def _moved_to_gpu(device: dict[Node, Device], nodes: Iterable[Node]) -> dict[Node, Device]:
    return device | dict.fromkeys(nodes, "gpu")


def can_be_named(node: Node) -> bool:
    """Returns whether trtexec options can name the layer. They split at commas, strip ' and treat * as a wildcard."""
    name = layer_name(node)
    return name.isprintable() and not any(character in name for character in ",'*")
