"""What an operator is: a formula, the code that writes it, and its own test graphs."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Flag, auto
from typing import ClassVar

from operators.base.builder import Builder, Results
from operators.base.case import Case
from operators.base.limits import Limits
from operators.ir.graph import Node


class Serves(Flag):
    DLA = auto()
    TENSORRT = auto()
    BOTH = DLA | TENSORRT
    GRADIENT = auto()  # for any target, before its own rewrites


@dataclass(frozen=True)
class Approximation:
    """Where an inexact form holds and how far off it is there. Tests measure both errors."""

    range: str
    fp32_error: float
    fp16_error: float
    measure: str = "absolute"
    magnifiable: bool = False  # its results near 0 are off by the stated error, and not just in proportion


class Operator(ABC):
    """The first line of a subclass's docstring is its formula, as `ops` and the docs show it."""

    ops: ClassVar[tuple[str, ...]] = ()  # the ONNX operator types; by default, the name of the class
    domains: ClassVar[tuple[str, ...]] = ("",)
    serves: ClassVar[Serves] = Serves.DLA  # cases run on dla-orin if it serves DLA, else on tensorrt
    approximation: ClassVar[Approximation | None] = None
    costly: ClassVar[bool] = False  # far more work than it replaces, so only with --all-dla
    last_resort: ClassVar[bool] = False  # tried after every other operator for the node

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def op_types(self) -> tuple[str, ...]:
        return self.ops or (self.name,)

    @property
    def formula(self) -> str:
        return inspect.cleandoc(type(self).__doc__ or "").partition("\n")[0]

    def matches(self, node: Node) -> bool:
        """Whether a node of one of `op_types` is this operator's business. If so, declining gives the reason."""
        return node.domain in self.domains

    def screen(self, node: Node, limits: Limits) -> None:
        """Declines what no option would help with, so that none is recommended in vain."""
        return

    def error_near_zero(self, node: Node) -> float:
        """The absolute error of the smallest results, which a Log or a Div behind them would magnify."""
        stated = self.approximation
        return stated.fp32_error if stated and stated.magnifiable else 0.0

    @abstractmethod
    def generate(self) -> Iterator[Case]:
        """Ordinary cases, cases at each limit, and cases that must be declined."""


class Decomposition(Operator):
    """Ordinary ONNX maths at any rank, with no thought of layout."""

    @abstractmethod
    def reconstruct(self, node: Node, b: Builder) -> Results:
        """The node's outputs, built from simpler nodes. None stands for an output that cannot be had."""
