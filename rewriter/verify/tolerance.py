"""How far two values are apart, and how far they may be."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import ModelProto, TensorProto

from operators.ir import Array
from operators.ir.fp16 import FP16_NORMAL
from rewriter.model.protos import all_nodes
from rewriter.runtime.feeds import is_float
from rewriter.runtime.probe import tensor_type


@dataclass(frozen=True)
class Tolerance:
    """An element may differ by `atol + rtol * |expected|`. Integers and booleans may not differ at all."""

    rtol: float
    atol: float | None = None  # None: rtol times the typical size of the output
    jitter: float = 0.0  # relative noise on each layer that counts as rounding; see conditioning.py
    rms: Mapping[str, float] = field(default_factory=dict)  # outputs that are judged by `relative_rms` instead

    def allowance(self, want: Array) -> Array:
        if not is_float(want):
            return np.zeros(want.shape)
        atol = self.rtol * typical_size(want) if self.atol is None else self.atol
        return np.asarray(atol + self.rtol * _finite_size(want))


SINGLE = Tolerance(2e-3, jitter=1e-5)
HALF = Tolerance(2e-2, jitter=2**-10)
BFLOAT = Tolerance(1e-1, jitter=2**-7)


def int8_tolerance(emulated: Mapping[str, float]) -> Tolerance:
    """A device rounds otherwise than we emulate, so single values say little. It may err twice as much overall."""
    return replace(HALF, rms={name: max(error + min(error, 0.25), 5e-2) for name, error in emulated.items()})


def default_tolerance(*models: ModelProto) -> Tolerance:
    """The tolerance for the coarsest type that the models compute in."""
    types = {kind for model in models for kind in _activation_types(model)}
    return BFLOAT if TensorProto.BFLOAT16 in types else HALF if TensorProto.FLOAT16 in types else SINGLE


def _activation_types(model: ModelProto) -> Iterator[int]:
    # A weight that is merely stored in 16 bits, and cast up before use, makes no result coarser.
    graph = model.graph
    stored = {tensor.name: tensor.data_type for tensor in graph.initializer}
    yield from (tensor_type(v.type).elem_type for v in (*graph.input, *graph.output) if v.name not in stored)
    for node in all_nodes(graph.node):
        if node.op_type == "Cast":
            yield from (attribute.i for attribute in node.attribute if attribute.name == "to")
        else:
            yield from (stored[name] for name in node.input if name in stored)


def _finite_size(values: Array) -> Array:
    return np.asarray(np.nan_to_num(np.abs(values.astype(np.float64)), nan=0.0, posinf=0.0))


def _resolution(values: Array) -> float:
    """A size below which the values themselves show that nothing is resolved."""
    if values.dtype == np.float16:
        return FP16_NORMAL
    # Whole multiples of 2^-28 were rounded at size 1, as a saturated Sigmoid's are, however small they look.
    with np.errstate(all="ignore"):
        steps = values.astype(np.float64) * 2**28
    return float(np.finfo(np.float32).tiny) if (np.floor(steps) < steps).any() else 5e-4


def typical_size(values: Array) -> float:
    """The size below which an element is judged by its absolute error."""
    size = np.abs(values.astype(np.float64)).ravel()
    size = size[np.isfinite(size)]
    floor = _resolution(values)
    if not size.size:
        return floor
    peak = size.max()
    if peak >= 1000:  # a mask's -1e4 or -3e38, far from all else, must not hide the errors of the rest
        rest = size[size < 0.99 * peak]
        if rest.size and 0 < rest.max() < peak / 100:
            size, peak = rest, rest.max()
    return max(float(np.median(size)), float(peak) / 1000, floor)


def distance(want: Array, got: Array) -> Array:
    """|difference| of each element: 0 where both are the same NaN or infinity, inf where only one is."""
    if want.dtype.kind in "OSU":
        return np.where(want == got, 0.0, math.inf)
    with np.errstate(all="ignore"):
        a, b = want.astype(np.float64), got.astype(np.float64)
        if not is_float(want):  # float64 cannot tell large integers apart
            return np.where(want == got, 0.0, np.maximum(np.abs(a - b), 1.0))
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        return np.where(same, 0.0, np.nan_to_num(np.abs(a - b), nan=math.inf, posinf=math.inf))


def scaled_error(want: Array, got: Array) -> float:
    """The largest |difference| / (|expected| + typical size). Infinite for integers that differ."""
    apart = distance(want, got)
    if not apart.any():
        return 0.0
    with np.errstate(over="ignore"):
        return float((apart / (_finite_size(want) + typical_size(want))).max()) if is_float(want) else math.inf


def relative_rms(want: Array, got: Array) -> float:
    """Root mean square of the difference, over the spread of the expected values."""
    apart = distance(want, got) if want.shape == got.shape else np.array(math.inf)
    if not apart.any() or np.isinf(apart).any():
        return math.inf if apart.any() else 0.0
    values = want.astype(np.float64)
    values = values[np.isfinite(values)]
    with np.errstate(all="ignore"):
        spread = max(values.std() or np.abs(values).max(), _resolution(want))
        return float(np.nan_to_num(np.sqrt(np.mean(np.square(apart))) / spread, nan=math.inf, posinf=math.inf))
