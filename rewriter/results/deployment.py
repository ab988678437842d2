"""What the steps for the board add to a report."""

from dataclasses import dataclass, field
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


@dataclass(frozen=True, kw_only=True)
class KeptInHalf:
    """Tensors that have no scale, so that the layers which write or read them run in FP16."""

    reason: str
    tensors: tuple[str, ...]
    layers: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class OutputError:
    """Errors are the root mean square of the difference from the float model, over the output's spread."""

    name: str
    error: float
    source_error: float | None  # of the Q/DQ model that the scales came from


@dataclass(frozen=True, kw_only=True)
class LayerError:
    layer: str
    added: float  # by how much the relative error of its result exceeds that of its operands


@dataclass(frozen=True, kw_only=True)
class Emulation:
    """What INT8 costs in accuracy, by rounding on the CPU."""

    samples: int
    real_inputs: bool
    outputs: tuple[OutputError, ...]
    worst_layers: tuple[LayerError, ...]


@dataclass(frozen=True, kw_only=True)
class Calibration:
    cache: str | None  # the file, unless no model is written
    text: str = field(repr=False, compare=False)
    scales: dict[str, float] = field(repr=False)
    sources: dict[str, int]  # how many scales were "given", "derived" and "measured"
    widened: int  # scales raised to equal a neighbour's
    fp16: tuple[KeptInHalf, ...]
    emulation: Emulation | None
