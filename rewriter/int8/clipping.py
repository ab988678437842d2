"""Chooses each tensor's range by the error that it causes: a narrow one saturates, and a wide one has coarse steps."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from operators.ir import Array, Graph, Tensor
from rewriter.int8 import STEPS, sensitivity
from rewriter.int8.precision import tail_of
from rewriter.int8.statistics import Distribution

_PER_OCTAVE, _OCTAVES, _NARROWEST = 8, 20, 4  # a range is at least 2**-4 of the peak
# Saturation errs to one side and on the values that say most, while rounding errors cancel in the next sum.
_SATURATION_WEIGHT = 8
_UNSEEN = 1.5  # times a channel's peak: what the next sample may bring


class Choice(NamedTuple):
    amax: float
    loss: float


class Analysis(NamedTuple):
    """Of each tensor with finite values: the values as far as its readers see them, and each channel's gain."""

    seen: dict[Tensor, Distribution]
    gains: dict[Tensor, Array]


def analyse(graph: Graph, values: Mapping[Tensor, Distribution]) -> Analysis:
    finite = {x: each for x, each in values.items() if each.is_finite}
    intervals, gains = sensitivity.intervals(graph), sensitivity.gains(graph, finite)
    return Analysis({x: finite[x].clamped(*intervals[x]) for x in gains}, gains)


def ranges(graph: Graph, values: Mapping[Tensor, Distribution]) -> dict[Tensor, tuple[float, float]]:
    """The lowest and highest value that each tensor should hold."""
    seen, gains = analyse(graph, values)
    # Behind the last learned layer, the largest values are the answer.
    answers = {*graph.outputs, *(x for node in tail_of(graph) for x in node.reads)}
    found = {}
    for x, each in values.items():
        amax = np.inf if x not in seen else seen[x].peaks.max() if x in answers else choose(seen[x], gains[x]).amax
        low, high = np.clip((each.low.min(), each.high.max()), -amax, amax)
        found[x] = float(low), float(high)
    return found


def choose(values: Distribution, gain: Array) -> Choice:
    if not (peak := float(values.peaks.max())):
        return Choice(0, 0)
    size = np.concatenate([np.abs(values.value), values.peaks * _UNSEEN]) / peak
    weight = np.concatenate([values.probability * gain[values.channel], gain / values.observations])
    # Bin k ends at the k-th candidate, and the first holds what lies above the peak.
    bins = np.clip(np.floor(-_PER_OCTAVE * np.log2(np.maximum(size, 2.0**-_OCTAVES))) + 1, 0, None).astype(int)
    count, total, squares = (np.bincount(bins, weight * size**power) for power in range(3))
    candidate = np.arange(_PER_OCTAVE * _NARROWEST + 1)[:, None]
    amax = 2 ** (-candidate / _PER_OCTAVE)
    saturation = _SATURATION_WEIGHT * (squares - 2 * amax * total + amax**2 * count)
    rounding = np.minimum(squares, count * (amax / STEPS) ** 2 / 12)
    losses = np.where(np.arange(len(count)) <= candidate, saturation, rounding).sum(1)
    best = int(losses.argmin())
    return Choice(peak * float(amax[best, 0]), peak**2 * float(losses[best]))
