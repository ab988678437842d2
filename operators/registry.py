"""Finds the operators, so that adding one is adding a class."""

import importlib
import inspect
import pkgutil
from collections.abc import Sequence
from functools import cache, cached_property

import operators
from operators.base import Approximation, Builder, Decline, Decomposition, Node, Operator, Serves
from operators.base.builder import Results
from operators.gradient.rule import Backward
from operators.ir.decline import detached

_USES = (Serves.GRADIENT, Serves.TENSORRT, Serves.DLA)


class Registry:
    """The operators of one run: the user's own, which are tried first, and ours."""

    def __init__(self, own: Sequence[Operator] = ()) -> None:
        self.own = tuple(own)
        self.all = (*self.own, *built_in())
        self._tables = {serves: _by_op_type(self.own, serves) for serves in _USES}

    def candidates(self, node: Node, serves: Serves) -> list[Operator]:
        """The operators to try on a node, in order."""
        return [operator for operator in self._tables[serves].get(node.op, ()) if operator.matches(node)]

    def for_gradient(self, node: Node) -> list[Operator]:
        """A node's backward rule, then its exact decompositions, whichever target they were written for."""
        found = dict.fromkeys(operator for serves in _USES for operator in self.candidates(node, serves))
        return [each for each in found if isinstance(each, Backward | Decomposition) and not each.approximation]

    def decompose(self, node: Node, b: Builder) -> Results:
        """The outputs of the first decomposition that the parser would be given, written into `b`."""
        reasons = []
        for operator in self.candidates(node, Serves.TENSORRT):
            try:
                if isinstance(operator, Decomposition):
                    return operator.reconstruct(node, b)
            except Decline as reason:
                reasons.append(detached(reason))
        raise reasons[0] if reasons else Decline(f"{node.op} has no other form")

    @cached_property
    def approximate(self) -> dict[str, Approximation]:
        """The stated errors of the inexact operators, by name."""
        return {operator.name: operator.approximation for operator in self.all if operator.approximation}


@cache
def built_in() -> tuple[Operator, ...]:
    found: list[Operator] = []
    for info in pkgutil.walk_packages(operators.__path__, "operators."):
        for name, item in vars(importlib.import_module(info.name)).items():
            is_own_class = inspect.isclass(item) and item.__module__ == info.name and not name.startswith("_")
            if is_own_class and issubclass(item, Operator) and not inspect.isabstract(item):
                found.append(item())
    return tuple(found)


def _by_op_type(own: Sequence[Operator], serves: Serves) -> dict[str, list[Operator]]:
    """Of ours: lowerings, then the target's own decompositions, then shared ones; exact before approximate."""

    def precedence(operator: Operator) -> tuple[bool, ...]:
        shared = operator.serves != serves
        return operator.last_resort, isinstance(operator, Decomposition), shared, operator.approximation is not None

    table: dict[str, list[Operator]] = {}
    for operator in (*own, *sorted(built_in(), key=precedence)):
        for op in operator.op_types if serves in operator.serves else ():
            table.setdefault(op, []).append(operator)
    return table
