"""What the steps for the board add to a report."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Move:
    """One step of the map between the original's inputs or outputs and the rewritten model's."""

    op: Literal["reshape", "transpose", "astype", "slice", "concatenate", "constant"]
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
class Interface:
    """The inputs and outputs that --dla-io gave the model."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    input_moves: tuple[Move, ...]  # from the original's inputs to `inputs`
    output_moves: tuple[Move, ...]  # from `outputs`, and possibly the original's inputs, to the original's outputs
    input_code: tuple[str, ...]  # the same as lines of NumPy, which fill `dla_inputs` from `inputs`
    output_code: tuple[str, ...]  # these fill `outputs` from `dla_outputs`
