"""Reads the names that --only, --skip and selftest are given."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

import onnx

from operators.registry import all_operators
from rewriter.errors import InputError


def operator_names() -> set[str]:
    """Operators by class or by ONNX type, and the standard types that have no operator."""
    ours = {name for operator in all_operators() for name in (operator.name, *operator.op_types)}
    return ours | {schema.name for schema in onnx.defs.get_all_schemas()}


def resolve(given: str | Iterable[str], known: Collection[str], complaint: str, hint: str) -> frozenset[str]:
    """The names, each of which must be known. One that is not known as a whole may be a comma-separated list."""
    names: set[str] = set()
    for text in [given] if isinstance(given, str) else given:
        for name in [text] if text in known else map(str.strip, text.split(",")):
            if name not in known:
                raise InputError(f"{complaint} {name!r}. {_suggestion(name, known) or hint}")
            names.add(name)
    return frozenset(names)


def _suggestion(name: str, known: Collection[str]) -> str:
    by_lower_case = {candidate.lower(): candidate for candidate in sorted(known)}
    close = get_close_matches(name.lower(), by_lower_case, n=3, cutoff=0.7)
    return f"Did you mean {' or '.join(repr(by_lower_case[match]) for match in close)}?" if close else ""
