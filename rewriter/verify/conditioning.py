"""Tells a wrong result from one that rounding alone can move as far.

An ArgMax at a near-tie, a value beside a threshold and a sum that cancels all change when the order of additions
does. So where two models differ, the first is run again with a little noise on each layer. An element is excused
only by as much as that very element moves.
"""

import itertools
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from onnx import NodeProto, TensorProto, helper

from operators.base.graph import Array
from rewriter.model.load import ModelFile
from rewriter.model.protos import all_nodes
from rewriter.verify import probe, rounding
from rewriter.verify.generation import MOVES
from rewriter.verify.inputs import Feed
from rewriter.verify.runners import RunError, Runner, open_runner
from rewriter.verify.tolerance import arrays, distance

RUNS = 24  # a true tie flips in every other run, so this many miss none
TRIAL_RUNS = 4  # enough to see that a widespread difference is not noise
MARGIN = 2.0
UNSTABLE_SHARE = 0.25  # an output of which more is unstable cannot show that two models agree
RANKING_JITTER = 2e-4  # what errors of a passing size can do to the operands of a comparison

RANKING = frozenset(
    "ArgMax ArgMin TopK Hardmax NonMaxSuppression Greater GreaterOrEqual Less LessOrEqual ThresholdedRelu".split()  # noqa: SIM905
)
EXACT = (
    MOVES
    | RANKING
    | frozenset(
        "Concat Pad Where Equal Max Min Relu Abs Neg Sign Floor Ceil Round Clip MaxPool ReduceMax ReduceMin NonZero "  # noqa: SIM905
        "GatherElements GatherND DepthToSpace SpaceToDepth Shape Size IsNaN IsInf".split()
    )
)


class Noise:
    """A model's outputs when each layer that rounds is off by up to `jitter`, relatively."""

    def __init__(self, file: ModelFile, jitter: float) -> None:
        self.file, self.jitter = file, jitter
        self.feed: Feed | None = None
        self.seen: list[dict[str, Array]] = []

    def excuse(self, feed: Feed, name: str, want: Array, got: Array, allowance: Array) -> bool | None:
        """Whether noise explains how `got` differs. None if the output is too unstable to tell."""
        apart = distance(want, got) if want.shape == got.shape else None
        movement = np.zeros(want.shape)
        for count, outputs in enumerate(self.runs(feed), 1):
            noisy = outputs.get(name)
            if noisy is None or noisy.shape != want.shape:
                return None
            if apart is None:
                continue
            movement = np.maximum(movement, distance(want, noisy))
            left = np.count_nonzero(apart > allowance + MARGIN * movement)
            if not left:
                return True if np.mean(movement > allowance) <= UNSTABLE_SHARE else None
            if count == TRIAL_RUNS and left > max(16, int(np.count_nonzero(movement > allowance))):
                break
        return False

    def runs(self, feed: Feed) -> Iterator[dict[str, Array]]:
        if feed is not self.feed:
            self.feed, self.seen = feed, []
        try:
            for index in range(RUNS if self.jitter else 0):
                if index == len(self.seen):
                    self.seen.append(arrays(self.runner.infer(rounding.widen(feed))))
                yield self.seen[index]
        except RunError:
            return  # without noisy runs nothing is excused

    @cached_property
    def ranked(self) -> set[str]:
        nodes = all_nodes(probe.inlined(self.file).proto.graph.node)
        return {name for node in nodes if node.op_type in RANKING for name in node.input}

    @cached_property
    def runner(self) -> Runner:
        file = probe.inlined(self.file)
        inexact = [node for node in file.proto.graph.node if node.op_type not in EXACT]
        noisy = {name for node in inexact for name in (*node.input, *node.output)}
        seeds = itertools.count()

        def activation(name: str, source: str, target: str) -> list[NodeProto]:
            if name in self.ranked:
                return _jittered(source, target, max(self.jitter, RANKING_JITTER), next(seeds))
            return _jittered(source, target, self.jitter, next(seeds)) if name in noisy else []

        return open_runner(rounding.stored(file, activation))


def _jittered(source: str, target: str, size: float, seed: int) -> list[NodeProto]:
    """x (1 + noise), but for whole numbers, which are counts, indices and masks more often than rounded results."""
    floor, broken, flag, noise, change, factor = (f"{target}::{part}" for part in "abcdef")
    return [
        helper.make_node("Floor", [source], [floor]),
        helper.make_node("Less", [floor, source], [broken]),
        helper.make_node("Cast", [broken], [flag], to=TensorProto.FLOAT),
        helper.make_node("RandomUniformLike", [source], [noise], low=-size, high=size, seed=float(7919 * seed % 2**24)),
        helper.make_node("Mul", [noise, flag], [change]),
        *rounding.chain(change, factor, ("Add", 1)),
        helper.make_node("Mul", [source, factor], [target]),
    ]
