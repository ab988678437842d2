"""Proposes the candidates of a search: plain FP16, INT8 in two layouts, mixes of both, and parts of each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

from rewriter.errors import InputError
from rewriter.execute.backend import RunError
from rewriter.execute.measures import USELESS
from rewriter.intake.problem import Problem
from rewriter.lower.assemble import assemble
from rewriter.lower.decisions import Decisions, Upgrades
from rewriter.lower.int8.calibrate import no_scales
from rewriter.lower.int8.coarse import Spread
from rewriter.lower.program import Program
from rewriter.search.calibration import Calibrator
from rewriter.search.candidate import Candidate, best_of
from rewriter.search.coarse_forms import coarse_forms
from rewriter.search.drafts import best_draft
from rewriter.search.evaluate import output_errors
from rewriter.search.ladder import Ladder
from rewriter.search.time_budget import parts_that_fit
from rewriter.search.tune import tune
from rewriter.search.upgrades import Ledger

GOOD_ENOUGH, _MORE_TIME = 0.05, 1.25  # without --max-error and --max-ms, --int8 climbs to this error, in this time
_FOR_BIASES = 1.01  # room for the biases that tuning adds


def require_emulation(problem: Problem, error: RunError) -> None:
    if problem.job.max_error:
        raise InputError(f"--max-error needs a model that the CPU runs ({error}): use --keep-fp16.") from error


class Proposer:
    """Proposes candidates, and remembers what is slow to compute."""

    def __init__(self, problem: Problem, start: Decisions) -> None:
        """Every candidate keeps the decisions in `start`."""
        self.start = start
        self.problem, self.prepared, self.job = problem, problem.prepared, problem.job
        self.fitted, self.compared = problem.samples.tuning_split(problem.may_tune)
        self._tuned: dict[Candidate, Candidate] = {}
        self._calibrator = cache(partial(Calibrator, problem))
        self._candidate = cache(self._quantised)
        self._ladders: dict[tuple[Candidate, float], Ladder] = {}

    def finalists(self, aim: float | None) -> list[Candidate]:
        """Returns the finalists for this limit on the error. Those in INT8 come first, since they win a tie."""
        found: list[Candidate] = []
        for layout in self._layouts_for(aim):
            rivals = [each.time for each in (*found, self._plain) if not each.unmet and each.is_within(aim)]
            if found and layout.timed and layout.timed.estimate.int8 >= min(rivals, default=math.inf):
                continue  # even with no further tensor in FP16 it would not be quicker
            found += dict.fromkeys(self._within_error(self._in_int8(layout), aim, min(rivals, default=math.inf)))
        found = [each for each in found if each.program.uses_int8]
        if not self._may_shrink([*found, self._plain], aim):
            return [*found, self._plain]
        # The best of each kind: all in INT8, where the GPU must take some error away, and mixed.
        kinds = ([each for each in found if _is_upgraded(each) == is_mixed] for is_mixed in (False, True))
        wholes = [best_of(kind, aim) for kind in kinds if kind]
        parts = [part for whole in wholes for part in self._int8_parts(whole, aim) if part.program.uses_int8]
        return [*found, *parts, *self.in_fp16()]

    def climbed(self, start: Candidate) -> Candidate:
        """Returns the quickest candidate that is good enough, or else the most accurate that the time allows."""
        if not (start.quantised and self.problem.samples.all) or start.unmet or not start.is_in_time:
            return start
        if start.error <= GOOD_ENOUGH or start.error == math.inf:
            return self.tuned(start) if self.job.tune else start
        is_plain_a_rival = not self._plain.unmet and start.program.gpu_work == self._plain.program.gpu_work
        deadline = min(self.job.max_ms or _MORE_TIME * start.time, self._plain.time if is_plain_a_rival else math.inf)
        until = deadline if self.job.max_ms else deadline / _FOR_BIASES
        found = [start, *self._climb(start, GOOD_ENOUGH, until)]
        fine = self._layouts[0]
        if start.program.coarse and _forecast(fine) < deadline and not any(each.error <= GOOD_ENOUGH for each in found):
            found += self._climb(self._in_int8(fine), GOOD_ENOUGH, until)
        found = [each for each in (*found, self._plain) if each.is_feasible(None) and each.time <= deadline]
        return best_of(found, max(GOOD_ENOUGH, min(each.error for each in found)))

    def _climb(self, start: Candidate, aim: float, deadline: float) -> Iterator[Candidate]:
        assert start.quantised
        if (start, deadline) not in self._ladders:
            self._ladders[start, deadline] = Ladder(
                start, deadline, partial(self._candidate, start.quantised.calibrator)
            )
        return self._ladders[start, deadline].climb(aim, self.tuned if self.problem.may_tune else None)

    def in_fp16(self) -> list[Candidate]:
        return [self._plain, *self._plain_parts]

    def tuned(self, candidate: Candidate) -> Candidate:
        """Returns the candidate with tuned weights, if they are allowed and measure better."""
        ranges = candidate.quantised.ranges.measured if candidate.quantised else None
        if not (self.problem.may_tune and ranges) or candidate.program.tuned:
            return candidate
        if candidate not in self._tuned:
            tuned = replace(candidate, program=tune(candidate.program, self.fitted, ranges))
            # The biases that tuning adds take a little time.
            deadlines = self.job.max_ms or math.inf, self._plain.time
            is_better = (
                not any(candidate.time <= each < tuned.time for each in deadlines) and tuned.error < candidate.error
            )
            self._tuned[candidate] = tuned if is_better else candidate
        return self._tuned[candidate]

    def explained(self, winner: Candidate, aim: float | None) -> Program:
        """Returns the winner's program. If --int8 ended as plain FP16, its scales say why."""
        if winner.quantised:
            return winner.program
        int8 = self._in_int8(self._layouts_for(aim)[0])
        if not int8.program.uses_int8:
            reason = "no layer that the target takes can have scales"
        elif int8.unmet and not winner.unmet:
            reason = f"INT8 does not meet {int8.unmet[0].flag}"
        elif not int8.is_within(aim):
            reason = "every faster mix with INT8 misses --max-error"
        elif int8.time < winner.time and winner.program is self._plain.program and aim is None:
            reason = f"INT8 would save little time, at an error of {int8.error:.1%}; --max-error can allow that"
        elif winner.program is not self._plain.program:
            reason = "INT8 would fit no more work into --max-ms"
        else:
            reason = f"INT8 would be no quicker, at an estimated {int8.time:.3g} ms"
        return replace(winner.program, scales=no_scales(winner.program.graph, reason))

    @cached_property
    def _plain(self) -> Candidate:
        return self._in_fp16(self.start)

    @cached_property
    def _plain_parts(self) -> list[Candidate]:
        return (
            list(parts_that_fit(self._plain, self._in_fp16, None, {})) if self._may_shrink([self._plain], None) else []
        )

    @cached_property
    def _layouts(self) -> list[Program]:
        """The model with the layouts that suit INT8, and with those that suit FP16, the likely quicker first.

        Some layers stay in FP16 whatever is asked, so either may be the better one to quantise.
        """
        plain = self._plain.program
        if not plain.timed:
            return [plain]
        decisions = replace(self.start, int8_layouts=True)
        other = assemble(self.prepared, best_draft(self.prepared, decisions))
        found = [other] if _outline(other) == _outline(plain) else [other, plain]
        return sorted(found, key=_forecast)

    @cached_property
    def _coarse_layouts(self) -> list[Candidate]:
        """The quickest layout with coarse norms, and with coarse GELUs too, both still in FP16."""
        every = coarse_forms(self.problem, self._layouts[0])
        norms = tuple(pair for pair in every if isinstance(pair[1], Spread))
        base = replace(self.start, int8_layouts=self._layouts[0].draft.decisions.int8_layouts)
        found = (self._in_fp16(replace(base, coarse=forms)) for forms in dict.fromkeys((norms, every)) if forms)
        return [each for each in found if each.program.coarse]

    def _layouts_for(self, aim: float | None) -> list[Program]:
        """A coarse layout must leave most of the error to INT8, unless nothing finer could meet --max-ms."""
        found = list(self._layouts)
        for each in self._coarse_layouts:
            is_needed = min(map(_forecast, found)) > (self.job.max_ms or math.inf)
            if each.error <= (aim or GOOD_ENOUGH) / 2 or (is_needed and each.error <= (aim or USELESS / 2)):
                found.append(each.program)
        return sorted(found, key=_forecast)

    def _in_int8(self, layout: Program) -> Candidate:
        return self._candidate(self._calibrator(layout.draft), Upgrades())

    def _quantised(self, calibrator: Calibrator, upgrades: Upgrades) -> Candidate:
        quantised = calibrator.quantised(upgrades)
        return Candidate(quantised.program, self._error, quantised)

    def _in_fp16(self, decisions: Decisions) -> Candidate:
        return Candidate(assemble(self.prepared, best_draft(self.prepared, decisions)), self._error)

    def _error(self, program: Program) -> float:
        metric = self.problem.metric if self.job.max_error else None  # GOOD_ENOUGH is an rms error
        try:
            return output_errors(self.problem, program, self.compared, metric).limited
        except RunError as error:
            require_emulation(self.problem, error)
            return math.inf

    def _improved(self, candidate: Candidate, aim: float | None) -> Candidate:
        """Tuning is slow, so here it is left to the candidates that need it."""
        return candidate if candidate.is_within(aim) else self.tuned(candidate)

    def _within_error(self, start: Candidate, aim: float | None, deadline: float) -> Iterator[Candidate]:
        """Yields `start` and, if that misses the limit, what the climb towards it measures, up to `deadline`.

        If that ends over --max-ms, the most accurate candidate that is in time follows.
        """
        yield start
        if aim is None or not self._plain.is_within(aim) or start.time > deadline or start.is_within(aim):
            return
        yield from (found := list(self._climb(start, aim, deadline)))
        if self.job.max_ms and start.is_in_time and not any(each.is_feasible(aim) for each in found):
            yield from self._climb(start, aim, self.job.max_ms)

    def _may_shrink(self, wholes: Sequence[Candidate], aim: float | None) -> bool:
        """Returns whether leaving nodes to the GPU is both needed and allowed."""
        job = self.job
        if not job.max_ms or ((job.strict or job.standalone) and not job.split):
            return False
        return not any(each.is_feasible(aim) for each in wholes)

    def _int8_parts(self, whole: Candidate, aim: float | None) -> Iterator[Candidate]:
        assert whole.quantised
        losses = {} if whole.is_within(aim) or not self._plain.is_within(aim) else Ledger(whole.quantised).by_label()
        return parts_that_fit(whole, partial(self._int8_part, whole.quantised.upgrades, aim), aim, losses)

    def _int8_part(self, upgrades: Upgrades, aim: float | None, decisions: Decisions) -> Candidate:
        part = self._quantised(Calibrator(self.problem, best_draft(self.prepared, decisions)), upgrades)
        return self._improved(part, aim) if part.is_in_time else part


def _is_upgraded(candidate: Candidate) -> bool:
    return bool(candidate.quantised and candidate.quantised.upgrades != Upgrades())


def _forecast(layout: Program) -> float:
    return layout.timed.estimate.int8 if layout.timed else 0


def _outline(program: Program) -> list[object]:
    return [(node.op, [x.shape for x in (*node.inputs, *node.outputs)]) for node in program.graph.nodes]
