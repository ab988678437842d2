"""Measures a draft on the samples once, and then makes INT8 programs of it with any upgrades."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from operators.ir import Tensor
from operators.ir.fp16 import FP16_MAX
from operators.ir.graph import activations
from rewriter.errors import InputError
from rewriter.execute import gains, histograms
from rewriter.execute.accuracy import Evaluator, evaluator_of, tensors_before_selection
from rewriter.execute.backend import RunError
from rewriter.execute.emulator import Arithmetic, emulate
from rewriter.execute.inner import match_moved_tensors
from rewriter.execute.inputs import generate_inputs
from rewriter.execute.ranges import observe
from rewriter.execute.samples import mapped, spread
from rewriter.frontend.export import to_proto
from rewriter.frontend.feeds import Feed
from rewriter.frontend.names import assign_names
from rewriter.intake.problem import Problem
from rewriter.lower.assemble import assemble
from rewriter.lower.decisions import Upgrades
from rewriter.lower.draft import Draft
from rewriter.lower.int8 import STEPS, clipping, copies, explicit, precision
from rewriter.lower.int8.averages import averages_as_convs
from rewriter.lower.int8.channels import Borders
from rewriter.lower.int8.equalise import Equalised, Equaliser
from rewriter.lower.program import Program
from rewriter.lower.quantise import Ranges, labels_of, with_scales
from rewriter.progress import progress
from rewriter.search import by_hand

_TRIAL_SAMPLES = 16
_CLEARLY_BETTER, _NO_WORSE = 0.9, 1.2  # of the squared error
_BY_HAND = "--keep-fp16 asks for it"
_FOR_ACCURACY = "INT8 there costs too much accuracy"


@dataclass(frozen=True, eq=False)
class Quantised:
    """An INT8 program, and what it was made from."""

    program: Program
    calibrator: Calibrator
    upgrades: Upgrades
    ranges: Ranges
    even: Equalised  # the draft's graph after equalising, before it got copies
    twins: Mapping[Tensor, Tensor]  # maps each tensor of that graph to the program's
    steps: Mapping[Tensor, float]  # the steps that those with copies have in effect


class Calibrator:
    def __init__(self, problem: Problem, draft: Draft) -> None:
        self.problem, prepared = problem, problem.prepared
        self.draft = draft = draft.with_graph(averages_as_convs(draft.graph, prepared.dla)) if prepared.dla else draft
        self.labels = labels_of(draft.graph)
        self.by_hand = by_hand.named(problem.job.keep_fp16, prepared.model.graph, draft.graph)
        self.float_program = assemble(prepared, draft)
        self.analysis = self._analysed()
        self._observed: dict[str, tuple[float, float] | None] = {}
        self._untouched = self._quantised(Upgrades(), False)
        ranges = self._untouched.ranges.measured or {}
        if ranges and all(max(-low, high) > FP16_MAX for low, high in ranges.values()):
            name = next(iter(ranges)).name
            raise InputError(f"--int8 found no scale: {name!r} is not finite in FP16. Check --load-inputs.")

    def quantised(self, upgrades: Upgrades) -> Quantised:
        return self._quantised(upgrades, self._equalising_helps)

    @property
    def may_rescale(self) -> bool:
        """Given scales are for the values as they are, which equalising and copies would change."""
        return bool(self.analysis.values) and not self.problem.given.amaxes

    @cached_property
    def equaliser(self) -> Equaliser:
        old = self.float_program
        placement = old.whole_placement
        # A head and a tail keep the model's own weights, and so does whatever else is held on the GPU.
        held = {x for node in old.graph.nodes if node.hold for x in (*node.reads, *node.writes)}
        held.update(x for node in old.outside for x in (*node.reads, *node.writes))
        fixed = {x for x, twin in old.twins.items() if twin in held} | self._kept_in_fp16
        return Equaliser(self.draft.graph, self.analysis, fixed, on_dla=bool(placement), tuned=self.problem.may_tune)

    def in_fp16(self, upgrades: Upgrades) -> set[Tensor]:
        """Returns the draft's tensors that have no scale whatever their range."""
        return self._kept_in_fp16 | {x for x, label in self.labels.items() if label in upgrades.fp16}

    def rounded(self, upgrades: Upgrades) -> set[Tensor]:
        """Returns the draft's tensors that are stored in INT8."""
        old = self._untouched.program
        if old.job.qdq and not old.placement:
            stored = set(explicit.quantised_operands(old.graph, old.int8_layers).values())
            return {x for x, twin in self._untouched.twins.items() if twin in stored} - self.in_fp16(upgrades)
        return set(activations(self.draft.graph)) - self.in_fp16(upgrades)

    @cached_property
    def _kept_in_fp16(self) -> set[Tensor]:
        old = self.float_program
        kept = set(activations(old.graph)) - set(activations(old.core))
        kept.update(precision.kept_in_fp16(old.graph, old.whole_placement))
        return {x for x, twin in old.twins.items() if twin in kept} | self.by_hand

    def _analysed(self) -> clipping.Analysis:
        problem, graph = self.problem, self.draft.graph
        if not (samples := problem.samples.calibration):
            return clipping.Analysis({}, {}, {})
        model = problem.prepared.model.with_graph(graph)
        values = histograms.gather(graph, file := to_proto(model), mapped(samples, self.draft.cut.io_map.map_feed))
        few = spread(samples, gains.RUNS)
        feeds, ends = mapped(few, self.draft.cut.io_map.map_feed), tensors_before_selection(graph, file)
        # The limit is on the rms error unless --metric says otherwise. Without a limit, the task is what counts.
        metric = problem.metric or ("rms" if problem.job.max_error else None)
        if ends or self.draft.cut.output_moves:  # the user's metric is of other tensors
            metric = metric if metric == "rms" else None

        @cache
        def evaluator() -> Evaluator:
            return Evaluator(file, feeds, tensors=ends, metric=metric)

        found = gains.measure(model, values, feeds, lambda index: evaluator().importance(evaluator().want(index)))
        return clipping.analyse(graph, values, found)

    def _quantised(self, upgrades: Upgrades, equalising: bool) -> Quantised:
        even = self._equalised(upgrades, equalising)
        labels, named = labels_of(even.graph), dict(sorted(upgrades.copies))
        wide = {x: _FOR_ACCURACY for x, label in labels.items() if label in upgrades.fp16 or x in even.in_fp16}
        wide |= dict.fromkeys(self.by_hand, _BY_HAND)
        spans = copies.spans(even.graph, self.equaliser.fixed) if named else []
        counts = {
            x: k for span in spans if (k := named.get(labels[span[0]])) and not wide.keys() >= {*span} for x in span
        }
        nodes, wider = copies.with_copies(even.graph.nodes, counts)
        program = self.float_program
        if even.renamed or wider:
            assign_names(graph := even.graph.with_nodes(nodes))
            program = assemble(self.problem.prepared, self.draft.with_graph(graph))
        twins = {x: program.twins[wider.get(x, x)] for x in activations(even.graph)}
        steps = {x: STEPS * gain for x, gain in copies.finer_by(even.graph, counts).items()}
        ranges = self._ranges(
            program, {twins[x]: each for x, each in clipping.ranges(even.graph, even.analysis, steps).items()}
        )
        in_fp16 = {x: _FOR_ACCURACY for x, label in labels_of(program.graph).items() if label in upgrades.fp16}
        program = with_scales(program, ranges, in_fp16 | {twins[x]: why for x, why in wide.items() if x in twins})
        copied = {twins[x]: k for x, k in counts.items()}
        program = replace(program, equalised=len(even.renamed), rescaled=len(even.borders), copies=copied)
        return Quantised(program, self, upgrades, ranges, even, twins, steps)

    def _equalised(self, upgrades: Upgrades, everywhere: bool) -> Equalised:
        if not (everywhere or upgrades.rescaled):
            return Equalised(self.draft.graph, self.analysis, {}, (), ())
        allowed = {x for x, label in self.labels.items() if label in upgrades.rescaled}
        bundles = self.equaliser.bundles(Borders(allowed, self.in_fp16(upgrades)))
        chosen = (bundle for bundle in bundles if everywhere or bundle.entries or bundle.exits)
        return self.equaliser.applied(chosen, self.rounded(upgrades))

    @cached_property
    def _equalising_helps(self) -> bool:
        """Whether equalising measures better. Less in FP16 is worth a little error."""
        if not self.may_rescale:
            return False
        progress("Equalising channels")
        old, new, samples = self._untouched.program, self._quantised(Upgrades(), True).program, self.problem.samples

        def loss(program: Program) -> float:
            tensors = {x.name for x in activations(program.graph)}  # tuning will leave little of the weights' error
            arithmetic = Arithmetic.of(program).only(tensors, weights=not self.problem.may_tune)
            return evaluator.loss(emulate(program.file, arithmetic))

        with suppress(RunError):
            evaluator = evaluator_of(old, samples.few(samples.calibration, _TRIAL_SAMPLES))
            is_quicker = len(new.in_fp16 or ()) < len(old.in_fp16 or ()) and new.ms <= old.ms
            return bool(new.equalised) and loss(new) < loss(old) * (_NO_WORSE if is_quicker else _CLEARLY_BETTER)
        return False

    def _ranges(self, program: Program, measured: dict[Tensor, tuple[float, float]]) -> Ranges:
        feeds = mapped(self.problem.samples.calibration, program.cut.io_map.map_feed)
        added = {x.name: x for x in activations(program.graph) if x not in measured}  # by assembling, as Casts are
        if feeds and (new := added.keys() - self._observed.keys()):
            self._observed |= dict.fromkeys(new) | observe(program.file, feeds, sorted(new))
        measured |= {x: span for name, x in added.items() if (span := self._observed.get(name))}
        return Ranges(measured if feeds else None, *self._given)

    @cached_property
    def _given(self) -> tuple[dict[Tensor, float], dict[Tensor, float]]:
        """The amaxes that were given: of the tensors that kept their name, and of those found by their values."""
        problem, program = self.problem, self.float_program
        if not (amaxes := problem.given.amaxes):
            return {}, {}
        by_name = {x.name: amax for x, amax in amaxes.items() if not x.generated}
        twins = {program.twins[x]: amax for x, amax in amaxes.items() if x in program.twins}
        tensors, truth = activations(program.graph), problem.truth
        kept = {x: twins.get(x) or by_name[x.name] for x in tensors if x in twins or x.name in by_name}

        feed = problem.samples.calibration[0] if problem.samples.all else made_up_input(problem)
        readable = {*feed, *(name for node in truth.proto.graph.node for name in node.output)} - {x.name for x in kept}
        lost = {x: amax for x, amax in amaxes.items() if x.name in readable}
        after = program.file, program.cut.io_map.map_feed(feed)
        try:
            return kept, match_moved_tensors(lost, (truth, feed), [x for x in tensors if x not in kept], after)
        except RunError:  # a plugin; the tensors are then bounded, or listed as FP16
            return kept, {}


def made_up_input(problem: Problem) -> Feed:
    """Returns an input within the given amaxes. It tells which tensors are the same, and never what their range is."""
    feed, amaxes = generate_inputs(problem.truth, 0, problem.input_shapes)[0], problem.given.amaxes
    for x in problem.prepared.model.graph.inputs:
        if x in amaxes and (peak := np.abs(feed[x.name]).max(initial=0)):
            feed[x.name] = np.asarray(feed[x.name] * (amaxes[x] / peak), feed[x.name].dtype)
    return feed
