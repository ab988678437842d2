"""The terminal, on which names from a model stay text."""

from rich.console import Console
from rich.text import Text


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def printable(value: object) -> str:
    """The value with control characters, which could drive a terminal or break XML, written as escapes."""
    string = str(value)
    if string.isprintable():
        return string
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in string)


def text(value: object, style: str = "") -> Text:
    return Text(printable(value), style)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
