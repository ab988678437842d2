"""Warns of what FP16 storage will do to a model and to its rewritten form."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from onnx import TensorProto, numpy_helper

from operators.ir.fp16 import FP16_MAX
from rewriter.model.file import ModelFile
from rewriter.results.verification import HalfError
from rewriter.runtime import probe, rounding
from rewriter.runtime.backend import RunError
from rewriter.runtime.feeds import Feed, Outputs, arrays, is_float
from rewriter.runtime.ranges import Watch
from rewriter.runtime.runners import open_runner
from rewriter.verify.pair import Pair
from rewriter.verify.tolerance import relative_rms

HARMLESS = 5e-3  # an rms error that no FP16 model is blamed for
CLEARLY_WORSE = 3.0  # times the original's error
POOR = 5e-2  # an rms error worth a word even in the original
MAX_NODES = 20_000  # the emulation has seven times as many
MAX_WEIGHTS = 2**27  # elements; the emulation holds them all in memory, as float32


def check_half(pair: Pair, feeds: Sequence[Feed]) -> tuple[tuple[HalfError, ...], list[str]]:
    """Each float output's error in FP16, before and after, and the warnings."""
    if sum(math.prod(tensor.dims) for tensor in pair.truth.proto.graph.initializer) > MAX_WEIGHTS:
        return (), [f"FP16 was not emulated: the model has more than {MAX_WEIGHTS:,} weights."]
    if len(pair.candidate.proto.graph.node) > MAX_NODES:
        return (), [f"FP16 was not emulated: the model has more than {MAX_NODES:,} nodes."]
    try:
        original, rewritten = _Emulation(pair.truth), _Emulation(pair.candidate)
        errors, worst = _errors(pair, original, rewritten, feeds)
        overflows = {"original": original.overflow, "rewritten model": rewritten.overflow}
        warnings = [f"In FP16 the {which} overflows, first at {where}." for which, where in overflows.items() if where]
        if worse := [error for error in errors if _is_worse(error.rewritten, error.original)]:
            error = max(worse, key=lambda error: error.rewritten)
            layer = _first_worse_layer(pair, worst[error.name]) or pair.producer(error.name)
            warnings.append(
                f"In FP16 the rewritten model is clearly worse: output {error.name!r} has an rms error of "
                f"{error.rewritten:.1e}, against the original's {error.original:.1e}. It starts at layer {layer!r}."
            )
    except RunError as failure:
        return (), [f"FP16 was not emulated: {failure}"]
    poor = [error for error in errors if min(error.original, error.rewritten) > POOR]
    if poor and not warnings:
        warnings.append(f"In FP16 the original itself has an rms error of {poor[0].original:.1e} on {poor[0].name!r}.")
    return errors, warnings


def _is_worse(rewritten: float, original: float) -> bool:
    return rewritten > max(CLEARLY_WORSE * original, HARMLESS)


class _Emulation:
    """A model with every tensor stored as FP16, which notes how large each layer's result is before that."""

    def __init__(self, file: ModelFile) -> None:
        self.file = probe.inlined(file)
        half = rounding.stored(self.file, rounding.half_activation, rounding.half_weight)
        graph = half.proto.graph
        inputs = probe.free_inputs(half.proto)
        self.inputs = [value.name for value in inputs if value.type.tensor_type.elem_type == TensorProto.FLOAT]
        self.constants = rounding.float_constants(graph)
        rounded = [name for node in graph.node for name in node.output if name.endswith(rounding.EXACT)]
        self.watch = Watch(half, [*self.inputs, *rounded])
        self.overflow: str | None = None

    def infer(self, feed: Feed) -> Outputs:
        self.watch.ranges.clear()
        outputs = self.watch.infer(rounding.widen(feed))
        self.overflow = self.overflow or self.first_overflow()
        return outputs

    def first_overflow(self) -> str | None:
        """Where a finite result is first past FP16's range, and how far."""
        peaks = {name.removesuffix(rounding.EXACT): max(-low, high) for name, (low, high) in self.watch.ranges.items()}
        for name in self.inputs:
            if FP16_MAX < peaks.get(name, 0) < math.inf:
                return f"input {name!r}, which reaches {peaks[name]:.3g}"
        for node in self.file.proto.graph.node:
            peak = max((peaks.get(name, 0.0) for name in node.output), default=0.0)
            # A mask is meant to saturate, and so is a sum with it.
            if FP16_MAX < peak < math.inf and not (
                peak < 2 * FP16_MAX and any(peaks.get(name, 0) >= FP16_MAX or self.is_mask(name) for name in node.input)
            ):
                return f"layer {probe.label(node)!r} ({node.op_type}), which reaches {peak:.3g}"
        return None

    def is_mask(self, name: str) -> bool:
        if name not in self.constants:
            return False
        return bool(
            (np.abs(numpy_helper.to_array(self.constants[name], str(self.file.folder or ""))) >= FP16_MAX).any()
        )


def _errors(
    pair: Pair, original: _Emulation, rewritten: _Emulation, feeds: Iterable[Feed]
) -> tuple[tuple[HalfError, ...], dict[str, Feed]]:
    """Each output's largest errors, and the sample on which the rewritten model had its own."""
    exact = open_runner(pair.truth)
    errors: dict[str, HalfError] = {}
    worst = {}
    for feed in feeds:
        runs = arrays(original.infer(feed)), pair.run_candidate(rewritten.infer, feed)
        for name, want in arrays(exact.infer(feed)).items():
            if is_float(want):
                before, after = (relative_rms(want, run.get(name, np.empty(0))) for run in runs)
                known = errors.get(name, HalfError(name, 0.0, -1.0))
                if after > known.rewritten:
                    worst[name] = feed
                errors[name] = HalfError(name, max(before, known.original), max(after, known.rewritten))
    return tuple(errors.values()), worst


def _first_worse_layer(pair: Pair, feed: Feed) -> str | None:
    for name, [(want, _), (before, after)] in pair.inner_values(feed, None, "fp16"):
        if is_float(want) and _is_worse(relative_rms(want, after), relative_rms(want, before)):
            return pair.producer(name)
    return None
