"""Rewrites what TensorRT's parser refuses or misreads, and brings the graph to one opset."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from operators.base import Decomposition, Serves
from operators.base.builder import OPSET
from operators.ir import ABSENT, Decline, Graph, Node, Origin, Tensor, require
from operators.ir.evaluate import evaluate
from operators.ir.graph import substitute
from operators.ir.inference import infer
from operators.ir.simplify import simplify
from operators.registry import Registry
from operators.tensorrt.narrow import CARRIERS
from operators.tensorrt.ranking import bound_computed_ks
from operators.tensorrt.spelling import lacks_steps
from operators.tensorrt.values import Held, Items
from rewriter.errors import InputError
from rewriter.frontend import opsets
from rewriter.frontend.folding import FoldingLimit
from rewriter.lower.driver import quantised
from rewriter.lower.driver.expand import Expansion, expand, origin_of
from rewriter.lower.driver.policy import Outcome, Policy
from rewriter.targets.tensorrt import TensorRtTarget, Uses

_MOST_NODES, _NODES_PER_NODE = 2**17, 2**8


def legalise(graph: Graph, target: TensorRtTarget, policy: Policy, opset: int, *, plugins: bool = False) -> Outcome:
    """Returns the graph in a form that TensorRT parses.

    With `plugins`, a node that needs a plugin counts as refused, so that the user's own operators replace it.
    """
    opset = target.readable_opset(graph, opset)
    # Below the Builder's opset, a node that `opset` cannot express raises the model's opset, which is harmless.
    legaliser = _Legaliser(target, policy, ceiling=max(opset, OPSET), plugins=plugins, effort=_Effort(graph))
    with FoldingLimit.of(graph).counting():
        if (legal := legaliser.graph(graph)) is not graph:
            legal = simplify(legal, frugal=True)  # so that a second run finds nothing to simplify
    quantised.require_types_of_the_board(legal, target)
    if target.beside_dla:
        quantised.require_no_worse_for_dla(graph, legal)
    return Outcome(opsets.settle(legal, opset), legaliser.declined, notices=quantised.notices(graph, legal))


class _Effort:
    """Counts the nodes that a pass handles. Loops within loops multiply them, as each is rewritten or unrolled."""

    def __init__(self, graph: Graph) -> None:
        self.limit = self.left = _MOST_NODES + _NODES_PER_NODE * sum(map(_size, graph.nodes))

    def spend(self, node: Node) -> None:
        self.left -= _size(node)
        if self.left < 0:
            raise InputError(
                f"rewriting for TensorRT's parser passes the limit of {self.limit:,} nodes at {node.source_op} node "
                f"{node.source_label!r}; export it with fewer loops inside each other, or leave it with --skip"
            )


def _size(node: Node) -> int:
    return 1 + sum(map(_size, (*node.members, *(inner for graph in node.subgraphs for inner in graph.nodes))))


@dataclass
class _Legaliser:
    """One pass in order of execution. A replacement is legalised in turn, and dropped if any of it stays refused."""

    target: TensorRtTarget
    policy: Policy
    ceiling: int
    plugins: bool
    effort: _Effort
    on_trial: bool = False  # True while legalising a replacement, which may still be dropped
    declined: dict[Tensor, str] = field(default_factory=dict)
    fixed_types: set[Tensor] = field(default_factory=set)
    # What rewrites have found out about tensors, for the nodes that read them.
    constants: ChainMap[Tensor, Tensor] = field(default_factory=ChainMap)
    held: ChainMap[Tensor, Tensor] = field(default_factory=ChainMap)
    better_known: set[Tensor] = field(default_factory=set)

    def graph(self, graph: Graph, inner: bool = False) -> Graph:
        _fill_in_types(graph)
        bound_computed_ks(graph)
        self.fixed_types |= _must_stay_narrow(graph, self.policy.registry)
        uses = Uses.of(graph)
        nodes = self.nodes(graph.nodes, uses._replace(inputs=(), outputs=()) if inner else uses)
        return graph if nodes == graph.nodes else quantised.without_casts_at_qdq(graph.with_nodes(nodes).pruned())

    def nodes(self, nodes: Sequence[Node], uses: Uses) -> list[Node]:
        legal = []
        for old in nodes:
            self.effort.spend(old)
            node = substitute(old, self.constants)
            if node.members:  # a call stays only if its function needs no change
                body = self.nodes(node.members, Uses.of(Graph(list(node.members), [], node.writes), uses))
                legal += [node] if tuple(body) == node.members else body
                continue
            if node is not old or not self.better_known.isdisjoint(node.inputs):
                self.infer_again(node)
            folded = self.folded(node, uses) if node is not old else []
            legal += folded or self.node(self.with_legal_subgraphs(node), uses)
        return legal

    def with_legal_subgraphs(self, node: Node) -> Node:
        """Returns the node with its subgraphs legalised. Anything still refused in them shows in the node's verdict."""
        if not node.subgraphs:
            return node
        within = replace(self, on_trial=False)
        attrs = {name: within.graph(a, inner=True) if isinstance(a, Graph) else a for name, a in node.attrs.items()}
        changed = replace(node, attrs=attrs)
        return node if changed.subgraphs == node.subgraphs else changed

    def node(self, node: Node, uses: Uses) -> list[Node]:
        forms, objection = self.at_allowed_opset(_without_unused_outputs(node, uses.needed), uses)
        seen = substitute(node, self.held)
        if self.plugins and self.policy.registry.own and not objection and self.has_own_operator(node):
            objection = self.target.verdict(node).reason
        if node.is_op("Slice") and lacks_steps(node):  # harmless for any release, and --build may use a newer one
            objection = objection or "newer parsers need its `steps`"
        if not objection and seen is node:
            return forms
        if folded := self.folded(node, uses):  # large constants are folded only when the node has to change
            return folded
        reasons = []
        for operator in self.policy.registry.candidates(seen, Serves.TENSORRT):
            assert isinstance(operator, Decomposition)
            try:
                if not self.on_trial:
                    self.policy.select(node, operator)
                self.policy.admit(operator)
                require(self.fixed_types.isdisjoint(node.writes), "what reads its result needs it in this type")
                expansion = expand(seen, operator, uses.needed, self.policy.registry)
                return self.adopt(node, expansion, origin_of(node, operator), uses)
            except Decline as reason:
                reasons.append(str(reason))
        if objection:
            require(not self.on_trial, reasons[0] if reasons else f"it would need {node.op}, and {objection}")
            if reasons and node.writes:
                self.declined[node.writes[0]] = reasons[0]
        return forms

    def has_own_operator(self, node: Node) -> bool:
        registry = self.policy.registry
        return any(operator in registry.own for operator in registry.candidates(node, Serves.TENSORRT))

    def at_allowed_opset(self, node: Node, uses: Uses) -> tuple[list[Node], str]:
        """Returns the node converted to an allowed opset, and why the parser refuses it, or "" if it does not."""
        forms = [node]
        if any(isinstance(tensor, Held) for tensor in node.reads):
            return forms, "it reads a value of a type that TensorRT lacks"
        if not node.domain and node.schema and node.opset > self.ceiling:
            try:
                forms = opsets.convert(node, self.ceiling)
            except Decline as reason:
                return forms, str(reason)
        verdicts = (self.target.verdict_within(form, uses) for form in forms)
        return forms, next((verdict.reason for verdict in verdicts if verdict.status == "refused"), "")

    def folded(self, node: Node, uses: Uses) -> list[Node]:
        """Returns the nodes that replace a node with constant results, or none if it cannot be evaluated."""
        pairs = zip(node.writes, evaluate(node) or (), strict=False)
        values = {tensor: Tensor.constant(tensor.name, value) for tensor, value in pairs}
        return self.adopt(node, Expansion([], values), node.origin or Origin(node.label, node.op), uses)

    def adopt(self, node: Node, expansion: Expansion, origin: Origin, uses: Uses) -> list[Node]:
        """Returns legal nodes that write the node's original outputs. If it declines, no substitution is recorded.

        Later nodes read a constant or `Held` result directly. A spare node writes the output for those that cannot, and
        is pruned if there are none.
        """

        def step(op: str, source: Tensor, output: Tensor, **attrs: int) -> Node:
            return Node(op, [source], [output], dict(attrs), f"{origin.node}/{op}", origin=origin)

        results = {output: value for output, value in expansion.results.items() if output in uses.needed}
        written = {tensor for new in expansion.nodes for tensor in new.writes}
        renamed = {value: output for output, value in results.items() if value in written}
        nodes, spares = [substitute(new, renamed) for new in expansion.nodes], []
        wanted: list[Tensor] = []
        constants: dict[Tensor, Tensor] = {}
        held: dict[Tensor, Tensor] = {}
        for output, value in results.items():
            self.learn(output, value)
            if isinstance(value, Held):
                parts = tuple(renamed.get(part, part) for part in value.parts)
                held[output] = replace(value, parts=parts)
                wanted += parts
                spares += [] if isinstance(value, Items) else [step("Cast", parts[0], output, to=value.dtype)]
            elif value.is_constant:
                constants[output] = replace(value, name=output.name, generated=True)
                spares.append(step("Identity", constants[output], output))
            else:
                wanted.append(output)
                if (source := renamed.get(value, value)) is not output:
                    nodes.append(step("Identity", source, output))
        if lists := [output for output, value in held.items() if isinstance(value, Items)]:
            spares.append(substitute(node, {y: _unused(y) for y in results if y not in lists}))

        nodes = Graph(nodes, [], wanted).pruned().nodes
        trial = replace(self, on_trial=True, constants=self.constants.new_child(), held=self.held.new_child())
        legal = trial.nodes(nodes, Uses.of(Graph(nodes, [], wanted), uses))
        self.constants.update({**trial.constants.maps[0], **constants})
        self.held.update({**trial.held.maps[0], **held})
        return legal + spares

    def learn(self, tensor: Tensor, same: Tensor) -> None:
        """Copies a more complete type and shape from `same`. ONNX infers nothing past a sequence or a custom op."""
        if same.dtype and _type_completeness(same) > _type_completeness(tensor):
            tensor.dtype, tensor.shape = same.dtype, same.shape
            self.better_known.add(tensor)

    def infer_again(self, node: Node) -> None:
        probe = replace(node, outputs=[_unused(tensor) for tensor in node.outputs])
        with suppress(Decline):
            infer(probe)
        for tensor, found in zip(node.outputs, probe.outputs, strict=True):
            self.learn(tensor, found)


def _fill_in_types(graph: Graph) -> None:
    """Infers missing types from tensors that share a type variable, since ONNX infers nothing past a plugin."""
    untyped = [node for node in graph.nodes if not all(x.dtype for x in (*node.reads, *node.writes))]
    for node in (*untyped, *reversed(untyped), *untyped):
        if not (schema := node.schema) or node.subgraphs:
            continue
        plain = {each.type_param_str for each in schema.type_constraints if _are_tensors(each.allowed_type_strs)}
        typed = [
            (formals[min(index, len(formals) - 1)].type_str, tensor)
            for tensors, formals in ((node.inputs, schema.inputs), (node.outputs, schema.outputs))
            for index, tensor in enumerate(tensors)
            if formals and tensor is not ABSENT
        ]
        known = {kind: tensor.dtype for kind, tensor in typed if tensor.dtype and kind in plain}
        for kind, tensor in typed:
            tensor.dtype = tensor.dtype or known.get(kind, tensor.dtype)


def _are_tensors(types: Sequence[str]) -> bool:
    return all(name.startswith("tensor") for name in types)


def _must_stay_narrow(graph: Graph, registry: Registry) -> set[Tensor]:
    """Returns the narrow integer tensors that some reader needs in that type, so that widening would gain nothing."""
    found = {tensor for tensor in graph.outputs if tensor.dtype in CARRIERS and tensor.numpy_dtype.itemsize > 1}
    for node in reversed(graph.nodes):
        narrow = [tensor for tensor in node.inputs if tensor.dtype in CARRIERS]
        if narrow and not (found.isdisjoint(node.writes) and registry.candidates(node, Serves.TENSORRT)):
            found.update(narrow)
    return found


def _type_completeness(tensor: Tensor) -> tuple[int, ...]:
    return bool(tensor.dtype), tensor.shape is not None, sum(isinstance(dim, int) for dim in tensor.shape or ())


def _unused(tensor: Tensor) -> Tensor:
    return tensor if tensor is ABSENT else replace(tensor, generated=True, info=None)


def _without_unused_outputs(node: Node, needed: set[Tensor]) -> Node:
    """Drops the statistics and indices that exporters declare but nothing reads, since the parser refuses them."""
    has_unused = (
        node.is_op("LayerNormalization", "MaxPool") and node.outputs[1:] and needed.isdisjoint(node.outputs[1:])
    )
    return replace(node, outputs=node.outputs[:1]) if has_unused else node
