"""How long DLA is estimated to take, and how long it took."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ByPrecision:
    fp16: float
    int8: float

    def at(self, int8: bool) -> float:
        return self.int8 if int8 else self.fp16


@dataclass(frozen=True)
class Estimate(ByPrecision):
    """Milliseconds for one batch on one core, with the trips to the GPU but not the GPU layers' own time."""

    low: ByPrecision
    high: ByPrecision
    bytes: ByPrecision  # that DLA reads and writes
    passes: int
    loadables: tuple[float, ...]  # what each costs besides its layers
    mhz: float


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One way to deploy a model."""

    name: str
    gpu_layers: int
    loadables: int
    dla_share: float
    ms: ByPrecision


@dataclass(frozen=True, kw_only=True)
class Timing:
    """An estimate, beside what a board measured."""

    estimated: float
    low: float
    high: float
    mhz: float
    measured: float | None = None  # trtexec's median, which includes the GPU layers

    @classmethod
    def of(cls, estimate: Estimate, int8: bool) -> "Timing":
        return cls(
            estimated=estimate.at(int8), low=estimate.low.at(int8), high=estimate.high.at(int8), mhz=estimate.mhz
        )
