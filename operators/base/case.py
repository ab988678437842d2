"""Test graphs, as operators describe them."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from operators.ir.graph import Array, Shape


@dataclass(frozen=True)
class Input:
    """A run-time input. Its values are signed and random, or lie in `range`, or are exactly `values`."""

    shape: Shape
    dtype: npt.DTypeLike = np.float32
    range: tuple[float, float] | None = None
    values: Array | None = None


# A bare shape is a float32 Input, an array is a constant, and None leaves out an optional input.
CaseInput: TypeAlias = Shape | Input | Array | np.generic | None


class Case:
    """One node of the operator's type, with these inputs and attributes. The methods return changed copies."""

    def __init__(self, inputs: Sequence[CaseInput], /, **attrs: Any) -> None:
        self.inputs = list(inputs)
        self.attrs = attrs
        self.op: str | None = None  # None: the first of the operator's `ops`
        self.outputs = 1
        self.opset: int | None = None  # None: 17, or the first later opset that has the operator
        self.text: str | None = None
        self.declined_for: str | None = None
        self.options: dict[str, Any] = {}

    @classmethod
    def graph(cls, text: str, *inputs: CaseInput) -> Case:
        """A whole graph in ONNX's text format, `(float[2,3] x) => (float[2,3] y) { ... }`.

        `inputs`, if given, stand for the graph's inputs in order, and may so make some of them constants.
        """
        return cls(inputs)._with(text=text)

    def of(self, op: str) -> Case:
        return self._with(op=op)

    def giving(self, outputs: int) -> Case:
        return self._with(outputs=outputs)

    def at_opset(self, opset: int) -> Case:
        return self._with(opset=opset)

    def using(self, **options: Any) -> Case:
        """Keyword arguments of `rewrite`, such as target="dla-xavier", trt_version="8.5" or all_dla=True."""
        return self._with(options=self.options | options)

    def declined(self, reason: str) -> Case:
        """The node must stay, for a reason that contains this text."""
        return self._with(declined_for=reason)

    def _with(self, **changes: Any) -> Case:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed


def weights(*shape: int) -> Array:
    """A repeatable random constant, scaled so that a layer's outputs are about as large as its inputs."""
    values = np.random.default_rng(shape).standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
    return np.asarray(values, np.float32)


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


def floats(*values: float) -> Array:
    return np.array(values, np.float32)
