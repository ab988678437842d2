"""Holds the expansion of each Gradient against finite differences, before it stands in for the original.

A large tensor is judged along random directions: an error e in a gradient moves the slope along one by about |e|.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from operators.gradient.tape import is_gradient, named
from operators.ir import Array
from rewriter.model.file import ModelFile
from rewriter.model.gradients import gradients_in
from rewriter.phrases import counted
from rewriter.results.verification import Comparison
from rewriter.runtime import probe
from rewriter.runtime.backend import RunError
from rewriter.runtime.differences import Differences, Slopes
from rewriter.runtime.expansion import expanded
from rewriter.runtime.feeds import Feed, InputShapes, is_float
from rewriter.runtime.runners import open_runner
from rewriter.runtime.wide import WideRunner
from rewriter.verify.tolerance import default_tolerance, typical_size

STEPS = (1e-7, 1e-9, 1e-5, 1e-3)  # the smaller one crosses fewer kinks; the larger serve kernels in float32
MOST_SAMPLES, MOST_DIRECTIONS = 3, 8
_WORK = 25_000_000  # elements computed for each Gradient on each sample, unless one direction for each tensor is more
_RESOLUTION = 1e-7  # of a slope, relative to y over x
_NUDGE = 1e-4


@dataclass
class SlopeCheck:
    original: ModelFile
    shapes: InputShapes
    agreed: dict[str, int] = field(default_factory=dict)  # directions, by each output of a Gradient
    undecided: int = 0
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def judged(self, result: Comparison, feeds: Sequence[Feed]) -> Comparison:
        """`result` is that of a comparison with the expansion."""
        if not gradients_in(self.original.proto) or not feeds:
            return result
        try:
            fault = self._fault(feeds[:MOST_SAMPLES])
        except RunError as error:
            return _partial(result, f"no finite differences could be taken ({error})")
        if fault:
            return Comparison("failed", f"The gradient is wrong: {fault}.", samples=result.samples)
        if unsure := [name for name, count in self.agreed.items() if not count]:
            return _partial(result, f"finite differences cannot judge {unsure[0]!r}, for kinks or values not finite")
        if not self.agreed or result.status in ("failed", "not verified"):
            return result
        apart = f"; {self.undecided} more met a kink or a value not finite" if self.undecided else ""
        note = (
            f"The gradient agrees with finite differences in {counted(sum(self.agreed.values()), 'direction')}{apart}."
        )
        return replace(result, summary=f"{result.summary} {note}")

    def _fault(self, feeds: Sequence[Feed]) -> str:
        file = probe.cut(self.original, probe.output_names(self.original.proto))
        nodes = [node for node in file.proto.graph.node if is_gradient(node)]
        if len(nodes) < len(gradients_in(file.proto)):
            raise RunError("a Gradient is inside a subgraph or a function")
        file = probe.inlined(file)
        for node in nodes:
            outputs = {y: x for y, x in zip(node.output, named(node)[1], strict=False) if y}
            claim = expanded(probe.cut(file, list(dict.fromkeys([*node.input, *outputs]))), self.shapes)
            if gradients_in(claim.proto):  # the comparison has said that it stops there
                continue
            runner = open_runner(claim)
            for feed in map(self._nudged, feeds):
                values = feed | runner.infer(feed)
                differences = Differences(file, node, values)
                exact = cache(lambda claim=claim, feed=feed: WideRunner(claim).run(feed))
                share = _WORK // (differences.cost + 1) // len(outputs)
                for output, x in outputs.items():
                    if fault := self._by(differences, x, output, values[output], exact, share):
                        return f"{output!r}, of node {probe.label(node)!r}, {fault}"
        return ""

    def _nudged(self, feed: Feed) -> Feed:
        """Zeros and flat patches sit on kinks, where there is no slope to compare with."""

        def moved(x: Array) -> Array:
            size = np.abs(np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0)) + typical_size(x)
            return np.asarray(x + _NUDGE * size * self.random.random(x.shape), x.dtype)

        return {name: moved(x) if isinstance(x, np.ndarray) and is_float(x) else x for name, x in feed.items()}

    def _by(
        self, differences: Differences, x: str, output: str, claimed: Array, exact: Callable[[], Feed], share: int
    ) -> str:
        if claimed.shape != (shape := differences.values[x].shape):
            return f"has shape {list(claimed.shape)}, expected {list(shape)}"
        self.agreed.setdefault(output, int(not claimed.size))
        rtol = default_tolerance(self.original.proto).rtol
        floor = _RESOLUTION * float(np.linalg.norm(differences.values[differences.y])) / differences.scale(x)
        for where, direction, size in self._directions(claimed, share):
            seen: list[Slopes] = []
            for claims in _claims(claimed, lambda: exact()[output], direction):
                found = [differences.along(x, direction, step) for step in STEPS[len(seen) : len(seen) + 1]]
                seen += found
                allowance = rtol * (abs(claims[0]) + size) + floor
                if any(abs(claim - each.central) <= allowance < np.inf for claim in claims for each in seen):
                    self.agreed[output] += 1
                    break
            else:
                if (slope := _settled(seen, claims[0])) is not None:
                    return f"gives a slope of {claims[0]:.6g} {where}, and finite differences give {slope:.6g}"
                self.undecided += 1
        return ""

    def _directions(self, claimed: Array, affordable: int) -> Iterator[tuple[str, Array, float]]:
        """Each in words, as a tensor, and with the size that a slope along it typically has."""
        if claimed.size <= max(affordable, 1):
            for index in np.ndindex(claimed.shape):
                unit = np.zeros(claimed.shape)
                unit[index] = 1
                yield f"at {list(index)}", unit, typical_size(claimed)
            return
        for _ in range(min(max(affordable, 1), MOST_DIRECTIONS)):
            size = float(np.linalg.norm(claimed.astype(np.float64)))
            yield "along a random direction", self.random.standard_normal(claimed.shape), size


def _claims(claimed: Array, exact: Callable[[], Array], direction: Array) -> Iterator[list[float]]:
    """For each step, the slopes that count as the expansion's. In float32 it may fall on the other side of a kink."""

    def slope(gradient: Array) -> float:
        return float(np.sum(gradient[direction != 0] * direction[direction != 0]))

    yield (claims := [slope(claimed)])
    claims += [slope(exact())] if np.isfinite(claims[0]) else []
    yield from [claims] * len(STEPS[1:])


def _settled(seen: Sequence[Slopes], claim: float) -> float | None:
    """The slope, if both sides of two steps agree on it far better than with the claim."""
    for one, other in itertools.combinations(seen, 2):
        sides = [*one, *other]
        if np.isfinite(sides).all() and not 4 * np.ptp(sides) >= abs(claim - one.central):
            return one.central
    return None


def _partial(result: Comparison, reason: str) -> Comparison:
    if not result.passed:
        return result if result.status == "failed" else replace(result, warnings=(*result.warnings, f"Also, {reason}."))
    return replace(result, status="partial", summary=f"Not verified in full: {reason}. The rest agrees.")
