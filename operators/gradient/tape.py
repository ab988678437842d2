"""Expands each Gradient node while a graph is simplified, from a record of the nodes before it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import onnx

from operators.base import ABSENT, Builder, Decline, Graph, Node, Operator, Tensor, require
from operators.base.builder import Results
from operators.gradient.rule import broadcast, zeros
from operators.gradient.sweep import Sweep, dependents, is_real, no_rule, varying_results
from operators.ir import Hold
from operators.ir.bodies import instantiate
from operators.ir.decline import SKIPPED
from operators.ir.reader import Reader, Scope
from operators.ir.simplify import Simplifier
from operators.tensorrt.replay import replay

TRAINING = "ai.onnx.preview.training"
_NAMED = "named tensors"  # an attribute that is never written: a graph whose outputs are y, the xs and the zs
_KEPT = "kept tensors"  # the same for a Gradient that stays, without constants, which would be written twice
_MAKE_SEQUENCES = ("SplitToSequence", "SequenceConstruct", "SequenceEmpty", "SequenceInsert", "SequenceErase")


class LostGradient(Decline):
    """A Gradient can neither be expanded nor stay."""


def is_gradient(node: onnx.NodeProto) -> bool:
    return node.op_type == "Gradient" and node.domain == TRAINING


def named(gradient: onnx.NodeProto) -> tuple[str, list[str], list[str]]:
    """Its `y`, `xs` and `zs`."""
    lists = {
        each.name: [text.decode(errors="replace") for text in each.strings or [each.s] if text]
        for each in gradient.attribute
    }
    return "".join(lists.get("y", ())), lists.get("xs", []), lists.get("zs", [])


@dataclass(frozen=True)
class GradientReader(Reader):
    """A Gradient reads the tensors that its attributes name, so that passes keep them and copies follow them."""

    variables: set[Tensor] = field(default_factory=set)  # gathers the `xs`

    def nodes(
        self, protos: Iterable[onnx.NodeProto], scope: Scope, infos: Mapping[str, onnx.ValueInfoProto]
    ) -> list[Node]:
        nodes = super().nodes(protos, scope, infos)
        for node in nodes:
            if node.source and is_gradient(node.source):
                y, xs, zs = named(node.source)
                node.attrs[_NAMED] = Graph([], [], [scope[name] for name in (y, *xs, *zs)])
                self.variables.update(scope[name] for name in xs)
        return nodes


@dataclass
class Tape:
    """Sees each node before it is folded, so that the way from a weight to `y` is still there."""

    operators: Callable[[Node], Sequence[Operator]]
    decompose: Callable[[Node, Builder], Results]
    varying: set[Tensor]  # the `xs` of every Gradient, and what is computed from them
    skip: Collection[str] = ()  # a Gradient stays if this has its type or its label
    producers: dict[Tensor, tuple[int, Node]] = field(default_factory=dict)  # a call's body overwrites the call
    length: int = 0

    def body_of(self, node: Node) -> Graph | None:
        """Records the node. If it is a Gradient that can be expanded, gives the nodes that compute it."""
        self.length += 1
        self.producers.update((y, (self.length, node)) for y in node.writes)
        self.varying.update(varying_results(node, self.varying))
        if _NAMED not in node.attrs:
            return None
        y, *formals = node.attrs[_NAMED].outputs
        forward = self._between(formals, y)
        try:
            require(node.op not in self.skip and node.label not in self.skip, SKIPPED)
            return self._expanded(node, Graph(forward, formals, [y]))
        except Decline as reason:
            active = dependents(forward, formals[: len(node.outputs)])
            forward = [each for each in forward if not active.isdisjoint(each.writes)]
            # Behind a plugin no types are known, so the first complaint may be of an innocent node.
            unknown = [each for each in forward if not (each.schema or self.operators(each))]
            _keep(node, forward, no_rule(unknown[0]) if unknown else str(reason))
            return None

    def _between(self, formals: Collection[Tensor], y: Tensor) -> list[Node]:
        found, pending = dict[int, Node](), [y]
        while pending:
            if (x := pending.pop()) in self.producers and x not in formals:
                position, node = self.producers[x]
                pending += node.reads if position not in found else ()
                found[position] = node
        return [found[position] for position in sorted(found)]

    def _expanded(self, node: Node, function: Graph) -> Graph:
        replayed: list[Node] = []
        if node.inputs != function.inputs:
            replayed, function = self._at_its_inputs(node, function)
        wanted = {output: x for output, x in zip(node.outputs, function.inputs, strict=False) if output is not ABSENT}
        y, xs = function.outputs[0], list(wanted.values())
        for x in (y, *xs):
            require(is_real(x), f"{x.name!r} is not a float tensor")
        sweep = Sweep(self.operators, self.decompose, node.label, fixed=set(function.inputs))
        unknown = self.varying | dependents(function.nodes, xs)
        with _as_unknown(unknown), Builder(node.label, decompose=self.decompose) as b:
            seed = broadcast(b, b.constant(1, y), y)
            found = sweep.gradients(_without_sequences(function.nodes, b), [(y, seed)], xs, b)
            results = {output: g or zeros(b, x) for (output, x), g in zip(wanted.items(), found, strict=True)}
        return Graph([*replayed, *b.nodes], [], [results.get(output, ABSENT) for output in node.outputs]).pruned()

    def _at_its_inputs(self, node: Node, function: Graph) -> tuple[list[Node], Graph]:
        """The nodes that run the function again on the Gradient's inputs, and the function that they make."""
        pairs = zip(function.inputs, node.inputs, strict=True)
        # Each input gets a tensor of its own, since one may be given for two variables.
        own = {x: Tensor(f"{node.label}/{x.name}", generated=True) for x in function.inputs}
        copies = {x: Node("Identity", [given], [own[x]], name=own[x].name) for x, given in pairs if x is not given}
        changed, again = set(copies), []
        for old in function.nodes:
            if not changed.isdisjoint(old.reads):
                again.append(old)
                changed.update(y for y in old.writes if y not in function.inputs)
        formals = [own[x] if x in copies else x for x in function.inputs]
        body = instantiate(function.with_nodes(again), formals, f"{node.label}/")
        for new in body.nodes:  # it must not write a named tensor again, nor keep what was known of the old values
            new.outputs = [replace(y) if y in formals else y for y in new.outputs]
            for y in new.writes:
                y.shape, y.data, y.info, y.folded = None, None, None, False
        nodes = [*copies.values(), *body.nodes]
        Simplifier(frugal=True, keeps_nodes=True, body_of=self.body_of).graph(Graph(nodes, [], []))
        return nodes, Graph(self._between(formals, body.outputs[0]), formals, body.outputs)


def _without_sequences(forward: Sequence[Node], b: Builder) -> list[Node]:
    """The nodes, with what is taken from a sequence traced to what was put in. New nodes also go into `b`."""
    sequences: list[Node] = []
    plain: list[Node] = []
    for node in forward:
        if node.is_op(*_MAKE_SEQUENCES):
            sequences.append(node)
        elif node.is_op("SequenceAt", "ConcatFromSequence"):
            written = len(b.nodes)
            results = replay(Graph([*sequences, node], [], node.outputs), [], b)
            plain += [*b.nodes[written:], Node("Identity", results, node.outputs, name=node.label)]
        else:
            plain.append(node)
    return plain


@contextmanager
def _as_unknown(tensors: Iterable[Tensor]) -> Iterator[None]:
    """A weight that is differentiated by must not be folded into what is built from it."""
    values = {x: x.data for x in tensors if x.is_constant}
    for x in values:
        x.data = None
    try:
        yield
    finally:
        for x, data in values.items():
            x.data = data


def _keep(gradient: Node, forward: Sequence[Node], reason: str) -> None:
    """A Gradient that stays means what it did only while the nodes that it differentiates stay too."""
    if any(y.is_constant for node in forward for y in node.writes):
        raise LostGradient(f"Gradient node {gradient.label!r} cannot be expanded: {reason}")
    gradient.hold = Hold(reason)
    gradient.attrs[_KEPT] = Graph([], [], [x for x in gradient.attrs.pop(_NAMED).outputs if not x.is_constant])
    for node in forward:
        node.hold = node.hold or Hold("a Gradient that could not be expanded differentiates it")
    for output, x in zip(gradient.outputs, gradient.inputs, strict=False):
        if output is not ABSENT:
            output.dtype, output.shape = x.dtype, x.shape
