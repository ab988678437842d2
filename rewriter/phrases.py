"""Counts and lists as messages spell them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def by_count(names: Iterable[str] | Mapping[str, int], most: int | None = None) -> str:
    """How many there are of each name, the commonest first."""
    counts = Counter(names).most_common()
    shown = [f"{count:,} {name}" for name, count in (counts if most == len(counts) - 1 else counts[:most])]
    rest = sum(count for _, count in counts[len(shown) :])
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")


def sample(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
