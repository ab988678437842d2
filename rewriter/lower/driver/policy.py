"""The rewrites that the user's options allow, and the outcome of a pass."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from operators.base import Operator
from operators.base.budget import Budget
from operators.ir import Decline, Graph, Node, Tensor, require
from operators.ir.decline import SKIPPED
from operators.registry import Registry


@dataclass(frozen=True)
class Policy:
    registry: Registry = field(default_factory=Registry)
    exact: bool = False
    all_dla: bool = False
    only: frozenset[str] = frozenset()  # ONNX operator types or names of operator classes
    skip: frozenset[str] = frozenset()  # the same, or labels of nodes
    budget: Budget = field(default_factory=Budget)
    has_samples: bool = False
    batch: int | None = None  # the whole model's, where only a part of it is rewritten
    int8: bool = False  # whether time estimates assume INT8

    def admit(self, operator: Operator) -> None:
        """Decline an operator that the options rule out, at any depth of a rewrite."""
        require(not (self.exact and operator.approximation), "its DLA form is approximate, and --exact is set")
        require(self.all_dla or not operator.costly, "its DLA form takes far more work, so it needs --all-dla")

    def select(self, node: Node, operator: Operator) -> None:
        """Decline a node of the graph that --only or --skip leave out."""
        names = {operator.name, *_names(node)}
        require(names.isdisjoint(self.skip), SKIPPED)
        require(not self.only or not names.isdisjoint(self.only), "left out by --only")

    def allows(self, node: Node) -> bool:
        """Returns whether --only and --skip allow a change to the node that involves no operator class."""
        return not self.skips(node) and (not self.only or not self.only.isdisjoint(_names(node)))

    def skips(self, node: Node) -> bool:
        return bool(self.skip) and not self.skip.isdisjoint(_names(node))


def _names(node: Node) -> Iterator[str]:
    for part in (node, *node.members):
        yield from (part.op, part.label) if part.origin is None else (part.origin.op, part.origin.node)


@dataclass
class Outcome:
    """A pass's result. New nodes carry their `origin`."""

    graph: Graph
    declined: dict[Tensor, str] = field(default_factory=dict)  # a node's `writes[0]` -> why it was not rewritten
    islands: set[Tensor] = field(default_factory=set)  # the keys of `declined` that would be in a small island
    notices: list[str] = field(default_factory=list)
    oversized: dict[str, Decline] = field(default_factory=dict)  # by label: the nodes over the budget, lifted or not
