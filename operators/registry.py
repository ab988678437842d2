"""Finds the operators, so that adding one is adding a class."""

import importlib
import inspect
import pkgutil
from functools import cache

import operators
from operators.base import Decomposition, Node, Operator, Serves


@cache
def all_operators() -> tuple[Operator, ...]:
    found: list[Operator] = []
    for info in pkgutil.walk_packages(operators.__path__, "operators."):
        for name, item in vars(importlib.import_module(info.name)).items():
            is_own_class = inspect.isclass(item) and item.__module__ == info.name and not name.startswith("_")
            if is_own_class and issubclass(item, Operator) and not inspect.isabstract(item):
                found.append(item())
    return tuple(found)


@cache
def _by_op_type(serves: Serves) -> dict[str, list[Operator]]:
    def precedence(operator: Operator) -> tuple[bool, ...]:
        shared = operator.serves != serves
        return operator.last_resort, isinstance(operator, Decomposition), shared, operator.approximation is not None

    table: dict[str, list[Operator]] = {}
    for operator in sorted(all_operators(), key=precedence):
        for op in operator.op_types if serves in operator.serves else ():
            table.setdefault(op, []).append(operator)
    return table


def candidates(node: Node, serves: Serves) -> list[Operator]:
    """The operators to try on a node, in order: lowerings, the target's own, shared ones; exact before approximate."""
    return [operator for operator in _by_op_type(serves).get(node.op, ()) if operator.matches(node)]
