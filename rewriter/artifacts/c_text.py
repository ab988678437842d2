"""Writes C: the templates, and names and values as literals. A name from a model appears only in a string."""

import re
from collections.abc import Iterable

import numpy as np

from operators.ir import Array

_MAX_IDENTIFIER = 48
_TAKEN = ("dla_pack", "dla_unpack", "dla_runner")  # with _inputs or _outputs, each is one of our functions


def rendered(name: str, **values: object) -> str:
    """Returns the file of this name. It is filled in from NAME.j2 if there is one, and is otherwise always the same."""
    from jinja2 import Environment, PackageLoader, StrictUndefined  # most runs write no C

    loader = PackageLoader("rewriter.artifacts")
    environment = Environment(
        loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    if f"{name}.j2" not in loader.list_templates():
        return loader.get_source(environment, name)[0]
    return environment.get_template(f"{name}.j2").render(values, braced=braced, included=rendered)


def prefix_for(stem: str) -> str:
    """Returns the word that begins the identifiers of a header with this name."""
    word = identifier(stem)
    return word if word[:1].isalpha() and word not in _TAKEN else f"model_{word}".rstrip("_")


def identifier(name: str) -> str:
    return "_".join(re.findall(r"[A-Za-z0-9]+", name))[:_MAX_IDENTIFIER]


def string(text: str) -> str:
    """Returns a string literal. It escapes anything that could end it, or form a trigraph or a comment."""
    data = text.encode(errors="surrogateescape")
    # The escapes are octal because those have a fixed length.
    return '"' + re.sub(rb"[^\w./:-]|/(?=/)", lambda match: b"\\%03o" % match[0][0], data).decode() + '"'


def braced(fields: Iterable[object]) -> str:
    """Returns an initialiser. A tuple or a list among the fields gets braces of its own."""
    return "{" + ", ".join(braced(each) if isinstance(each, tuple | list) else str(each) for each in fields) + "}"


def constant(values: Array) -> tuple[str, str]:
    """Returns an element type and an initialiser. Unless they are finite floats, the values are given by their bits."""
    if values.dtype == np.float32 and np.isfinite(values).all():
        return "float", braced(f"{value!s}f" for value in values)
    return f"uint{8 * values.itemsize}_t", braced(f"{bits:#x}u" for bits in values.view(f"u{values.itemsize}").tolist())
