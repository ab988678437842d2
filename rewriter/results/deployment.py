"""What the steps for the board add to a report."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Move:
    """One step of the map between the original's inputs or outputs and the rewritten model's."""

    op: Literal["reshape", "transpose", "astype", "slice", "concatenate", "constant", "multiply"]
    sources: tuple[str, ...]
    result: str
    argument: Any  # the shape; the axes; the type; start, stop and step for each axis; the axis; values and type


@dataclass(frozen=True, kw_only=True)
class Buffer:
    """An input or output as the engine reads or writes it."""

    name: str
    shape: tuple[int | str | None, ...]  # in the model
    format: str  # as trtexec names it
    dtype: str
    layout: str  # of the C array in memory
    memory_shape: tuple[int, ...] | None  # with the padding; None if the shape depends on the data
    bytes: int | None
    scale: float | None  # of an INT8 buffer: a value is its integer times this


@dataclass(frozen=True, kw_only=True)
class StatePair:
    """Two buffers of one layout and scale, to be swapped after each call."""

    output: str
    input: str


@dataclass(frozen=True, kw_only=True)
class Interface:
    """The inputs and outputs that --dla-io gave the model."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    input_moves: tuple[Move, ...]  # from the original's inputs to `inputs`
    output_moves: tuple[Move, ...]  # from `outputs`, and possibly the original's inputs, to the original's outputs
    input_code: tuple[str, ...]  # the same as lines of NumPy, which fill `dla_inputs` from `inputs`
    output_code: tuple[str, ...]  # these fill `outputs` from `dla_outputs`
    states: tuple[StatePair, ...] = ()


@dataclass(frozen=True, kw_only=True)
class SetInput:
    name: str
    shape: tuple[int, ...]
    value: Any  # None if it is large


@dataclass(frozen=True, kw_only=True)
class Resize:
    """An input that was given another shape than the model declared."""

    name: str
    declared: tuple[int, ...]
    shape: tuple[int, ...]
    followed: tuple[str, ...]  # the nodes whose constants held an old size


@dataclass(frozen=True, kw_only=True)
class Edits:
    """How the model that was rewritten, and that the result is compared with, differs from the file."""

    inputs: tuple[str, ...]  # both are empty unless it was cut
    outputs: tuple[str, ...]
    set_inputs: tuple[SetInput, ...]
    resized: tuple[Resize, ...]


@dataclass(frozen=True, kw_only=True)
class DeepStream:
    file: str
    properties: dict[str, str]  # as written
    gains: tuple[float, ...]  # by which the model now multiplies its input's channels, if the deviations differ
