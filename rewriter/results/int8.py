"""What --int8 adds to a report."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class KeptInHalf:
    """Tensors that have no scale, so that the layers which write or read them run in FP16."""

    reason: str
    tensors: tuple[str, ...]
    layers: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class PartError:
    """Of the indices from `start` up to `stop` along one axis of an output."""

    axis: int
    start: int
    stop: int
    error: float


@dataclass(frozen=True, kw_only=True)
class OutputError:
    """Errors are the root mean square of the difference from the float model, over the output's spread."""

    name: str
    error: float  # of its worst part, if it has parts
    source_error: float | None  # of the Q/DQ model that the scales came from
    parts: tuple[PartError, ...] = ()  # where it mixes probabilities with far larger values
    measure: Literal["top answer", "overlap"] | None = None
    agreement: float | None = None  # with the float model, by that measure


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
    held_out: bool = False  # the samples took no part in calibration

    @property
    def error(self) -> float:
        return max((output.error for output in self.outputs), default=0)


@dataclass(frozen=True, kw_only=True)
class Calibration:
    cache: str | None  # the file, unless no model is written or the scales are in the model
    text: str = field(repr=False, compare=False)
    scales: dict[str, float] = field(repr=False)
    sources: dict[str, int]  # how many scales were "given", "derived" and "measured"
    widened: int  # scales raised to equal a neighbour's
    fp16: tuple[KeptInHalf, ...]
    emulation: Emulation | None
    samples: int = 0  # that it was calibrated on
    equalised: int = 0  # tensors whose channels were evened out
    tuned: int = 0  # layers whose weights were changed
    qdq: bool = False  # the scales are Q/DQ nodes of the model
    fp16_share: float = 0  # of the work, left in FP16
    fp16_ms: float | None = None  # what that adds to DLA's estimated time
    max_error: float | None = None  # as asked for
    saved_emulation: str | None = None
