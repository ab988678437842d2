"""Emulates FP16 on the original and the rewritten model, and finds overflow and lost accuracy."""

import math
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from operators.ir import Graph
from operators.ir.kinds import SELECTIONS
from rewriter.execute.backend import RunError
from rewriter.execute.feedback import fed_back
from rewriter.execute.measures import USELESS, RmsError, relative_rms
from rewriter.execute.runners import open_runner
from rewriter.execute.samples import SampleSets, evenly, mapped, picked
from rewriter.frontend import probe
from rewriter.frontend.feeds import Feed, arrays, is_float
from rewriter.results.verification import HalfError, HalfFault
from rewriter.targets.engine_spec import EngineSpec
from rewriter.verify.divergence import locate_in_half, suspects
from rewriter.verify.overflow import Overflow, find_overflows
from rewriter.verify.pair import Pair

HARMLESS = 5e-3  # an rms error below this is acceptable for any FP16 model
CLEARLY_WORSE = 3.0  # times the original's error
SEVERE, FAR_WORSE = 2e-2, 10.0  # replace HARMLESS and CLEARLY_WORSE as the thresholds for failing
POOR = 5e-2  # an rms error above this gets a warning, even if the original has it too
MAX_SAMPLES = 16  # limit on the user's samples, of which there may be thousands for calibration
MAX_NODES = 20_000  # the emulated model has several times as many nodes
MAX_WEIGHTS = 2**27  # elements; the emulation holds them all in memory, as float32
_MAX_NAMED = 6  # nodes; nobody would type more --skip options
_PROBABILITIES = ("Sigmoid", "Softmax")  # where they are all near 0, FP16 loses them and no harm is done


class HalfCheck(NamedTuple):
    errors: tuple[HalfError, ...] = ()
    warnings: Sequence[str] = ()
    fault: HalfFault | None = None
    overflows: Sequence[Overflow] = ()  # of the rewritten model
    fault_is_overflow: bool = False
    ruined_at: str = ""  # the first tensor that FP16 ruins, if that is the fault


def check_half(
    pair: Pair, samples: SampleSets, real: bool, graphs: tuple[Graph, Graph] | None, engine: EngineSpec | None
) -> HalfCheck:
    """Returns each float output's FP16 error before and after the rewrite. The engine's float32 layers are exact.

    What the original does wrong too is a fault only if the samples are `real`.
    """
    if sum(math.prod(tensor.dims) for tensor in pair.truth.proto.graph.initializer) > MAX_WEIGHTS:
        return HalfCheck(warnings=[f"FP16 was not emulated: the model has more than {MAX_WEIGHTS:,} weights."])
    if len(pair.candidate.proto.graph.node) > MAX_NODES:
        return HalfCheck(warnings=[f"FP16 was not emulated: the model has more than {MAX_NODES:,} nodes."])
    try:
        return _Check(pair, real, graphs, engine).run(samples)
    except RunError as failure:
        return HalfCheck(warnings=[f"FP16 was not emulated: {failure}"])


@dataclass
class _Check:
    pair: Pair
    real: bool
    graphs: tuple[Graph, Graph] | None
    engine: EngineSpec | None

    def run(self, samples: SampleSets) -> HalfCheck:
        pair, feeds, float32 = self.pair, samples.all, self.engine.float32 if self.engine else ()
        overflows = find_overflows(pair.candidate, mapped(feeds, pair.map_feed or dict), float32)
        feeds = picked(feeds, sorted({*evenly(len(feeds), MAX_SAMPLES), *(each.sample for each in overflows)}))
        inner = _read_by_selections(pair)
        errors, worst = self.errors(inner, samples.stream or feeds, pair.states if samples.stream else {})
        found = HalfCheck(tuple(error for error in errors if error.name not in inner), overflows=overflows)

        may_overflow = overflows or any(error.original > POOR for error in errors)
        inherited = find_overflows(pair.truth, feeds) if may_overflow else []
        is_harmed = any(error.rewritten > HARMLESS for error in errors)
        if overflows and not inherited:
            summary = f"In FP16 the rewritten model overflows, first at {overflows[0].where}."
            fault = HalfFault(summary, True, self.rewritten_at(overflows[0]))
        elif overflows and self.real and is_harmed:
            fault = HalfFault(
                f"In FP16 the samples overflow, in the original too, first at {overflows[0].where}.", True
            )
        elif loss := self.accuracy_loss(errors, worst):
            return found._replace(warnings=[loss.summary], fault=loss)
        elif ruin := self.ruin(errors, worst):
            return found._replace(warnings=[ruin[0].summary], fault=ruin[0], ruined_at=ruin[1])
        else:
            return found._replace(warnings=[*self.warnings(found.errors, inherited, bool(overflows))][:1])
        return found._replace(warnings=[fault.summary], fault=fault, fault_is_overflow=True)

    def warnings(self, errors: Sequence[HalfError], inherited: Sequence[Overflow], remains: bool) -> Iterator[str]:
        if remains and self.real:
            yield f"In FP16 the original overflows, first at {inherited[0].where}, but the outputs do not suffer."
        elif remains:
            yield (
                f"In FP16 the original overflows on generated inputs, first at {inherited[0].where}, and so does the "
                "result. Give --load-inputs, so that layers which overflow on real ones are kept in float32."
            )
        elif inherited:
            yield f"In FP16 the original overflows, first at {inherited[0].where}. The result does not."
        for error in errors:
            if min(error.original, error.rewritten) > POOR:
                yield f"In FP16 the original itself has an rms error of {error.original:.1e} on {error.name!r}."

    def errors(
        self, inner: Sequence[str], feeds: Sequence[Feed], states: Mapping[str, str]
    ) -> tuple[list[HalfError], dict[str, Feed]]:
        """Returns the errors of the outputs and the `inner` tensors, and for each the result's worst sample."""
        truth, candidate = self.pair.truth, self.pair.candidate
        if inner:
            truth, candidate = (
                probe.cut(file, [*probe.output_names(file.proto), *inner]) for file in (truth, candidate)
            )
        exact, original = open_runner(truth), fed_back(open_runner(truth, "fp16").infer, states)
        rewritten = fed_back(
            partial(self.pair.run_candidate, open_runner(candidate, "fp16", self.engine).infer), states
        )
        totals = defaultdict[str, tuple[RmsError, RmsError]](lambda: (RmsError(), RmsError()))
        by_sample = defaultdict[str, list[float]](list)
        for feed in feeds:
            before, after = arrays(original(feed)), arrays(rewritten(feed))
            for name, want in arrays(exact.infer(feed)).items():
                if is_float(want):
                    for total, run in zip(totals[name], (before, after), strict=True):
                        total.add(want, run.get(name, np.empty(0)))
                    by_sample[name].append(relative_rms(want, after.get(name, np.empty(0))))
        errors = [HalfError(name, old.value, new.value) for name, (old, new) in totals.items()]
        return errors, {name: feeds[int(np.argmax(each))] for name, each in by_sample.items()}

    def rewritten_at(self, overflow: Overflow) -> tuple[str, ...]:
        """Returns the label of the node whose rewrite overflows."""
        nodes = self.graphs[1].nodes if self.graphs else ()
        return tuple(node.origin.node for node in nodes if node.origin and node.outputs[0].name == overflow.layers[0])

    def accuracy_loss(self, errors: Sequence[HalfError], worst: Mapping[str, Feed]) -> HalfFault | None:
        if not (worse := {each.name: each for each in errors if _is_worse(each.rewritten, each.original)}):
            return None
        feed = worst[max(worse, key=lambda name: worse[name].rewritten)]
        if not (found := locate_in_half(self.pair, feed, self.engine, worse, _is_worse)):
            return None
        tensor, agreeing = found
        reached = probe.downstream(self.pair.truth.proto.graph.node, [tensor])
        errors = [each for each in worse.values() if each.name in reached] or [*worse.values()]
        error, graphs = max(errors, key=lambda each: each.rewritten), self.graphs
        severe = any(each.rewritten > max(FAR_WORSE * each.original, SEVERE) for each in errors)
        skip = (suspects(*graphs, tensor, agreeing)[0] or suspects(*graphs, tensor, set())[0]) if graphs else ()
        summary = (
            f"In FP16 the rewritten model is clearly worse: {error.name!r} has an rms error of "
            f"{error.rewritten:.1e}, against the original's {error.original:.1e}."
        )
        if tensor in worse and len(skip) > _MAX_NAMED:  # it shows only in an output, so the suspects say little
            summary += " The cause was not traced to one layer."
        else:
            summary += f" It starts at layer {self.pair.producer(tensor)!r}."
        if 0 < len(skip) <= _MAX_NAMED and not severe:
            flags = shlex.join(word for node in skip for word in ("--skip", node))
            summary += f" {flags} avoids it, but leaves more on the GPU."
        elif not self.real:
            summary += " Give --load-inputs to measure it on real data."
        return HalfFault(summary, severe, skip)

    def ruin(self, errors: Sequence[HalfError], worst: Mapping[str, Feed]) -> tuple[HalfFault, str] | None:
        """Returns the fault of a result that is useless in FP16, however the original fares, and where it starts."""
        if not (self.real and (useless := {each.name: each for each in errors if each.rewritten > USELESS})):
            return None
        error = max(useless.values(), key=lambda each: each.rewritten)
        found = locate_in_half(
            self.pair, worst[error.name], self.engine, useless, lambda new, old: new > USELESS, _PROBABILITIES
        )
        if not found:
            return None
        summary = (
            f"FP16 ruins this model: {error.name!r} has an rms error of {error.rewritten:.1e}, and "
            f"{error.original:.1e} in the original. It starts at layer {self.pair.producer(found[0])!r}. "
            "Rescale the model there, or cut that part off with --inputs or --outputs."
        )
        return HalfFault(summary, severe=True), found[0]


def _is_worse(rewritten: float, original: float) -> bool:
    return rewritten > max(CLEARLY_WORSE * original, HARMLESS)


def _read_by_selections(pair: Pair) -> list[str]:
    """Returns the inner tensors that a TopK, NMS or NonZero selects from, since noise reorders what it selects."""
    truth, candidate = pair.truth.proto, pair.candidate.proto
    nodes = truth.graph.node
    behind = probe.downstream(nodes, (y for node in nodes if node.op_type in SELECTIONS for y in node.output))
    shared = set(probe.computed(truth)).intersection(probe.computed(candidate)).difference(behind)
    shared -= {*probe.output_names(truth), *probe.output_names(candidate)}
    operands = (x for node in nodes if node.output[0] in behind for x in node.input)
    return list(dict.fromkeys(filter(shared.__contains__, operands)))
