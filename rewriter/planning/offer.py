"""The forms that one model can take. Each is a forecast until the plan picks it, and only then is it searched for."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rewriter.intake.problem import Problem, problem_of
from rewriter.job import OPTIONS, Job
from rewriter.job.board_file import Member
from rewriter.lower.program import Program
from rewriter.planning.loads import FULL, Demand, Form
from rewriter.planning.measured import Measured, scaled
from rewriter.results.plan import FormKind
from rewriter.search import forecast
from rewriter.search.accept import Result, unmet_limits, unsound_in_fp16
from rewriter.search.limits import unmet_placement
from rewriter.search.search import search
from rewriter.targets.dla import DlaTarget
from rewriter.targets.sharing import Cost
from rewriter.targets.version import FLOAT16_QDQ_SINCE

_PARTS = 8  # sizes, evenly up to a whole core
_PART_MARGIN = 0.97  # leaves the largest part room for what the other core costs it
_LEAST_FREED = 0.1  # of the model's time on the GPU, for a part to be worth its trouble
_FOR_THE_GPU = {name: vars(Job())[name] for name, each in OPTIONS.items() if each.dla_only} | {"target": "tensorrt"}


class Offer:
    """Remembers what is slow to compute, and which forms have turned out to fail."""

    def __init__(self, member: Member, measured: Measured) -> None:
        self.member, self.measured = member, measured
        self.problem = problem_of(member.input, member.job)
        assert self.problem.prepared.dla is not None
        self.job, self.dla = self.problem.job, self.problem.prepared.dla
        self.results: dict[Form, tuple[Problem, Result]] = {}
        self.faults: list[str] = []  # why forms were withdrawn
        self._sketches = {self.job.split: forecast.sketch(self.problem, max_ms=None)}
        placement = self._sketches[self.job.split].placement
        if self._may_split and placement and (placement.gpu_layers or unmet_placement(self._sketches[False])):
            self._sketch(split=True)
        if all(map(unmet_placement, self._sketches.values())):
            unmet = unmet_placement(self._sketches[self.job.split])[0]
            self.faults.append(f"{unmet.flag}: {unmet.message}")
        if forecast.needs_int8(self.problem):
            self.faults.append("Its Q/DQ nodes keep it off DLA. Set int8 = true, which turns them into a cache.")
        self.forms = self.forecasts(self.dla, self.job.int8)

    def demand(self, forms: list[Form]) -> Demand:
        may_alternate = not self.job.states and self.job.deepstream is None
        return Demand(self.member.fps, forms, self.member.max_latency, self.job.dla_core, may_alternate)

    def forecasts(self, dla: DlaTarget, with_int8: bool) -> list[Form]:
        """Returns the forms other than smaller parts, on any module."""
        precisions, forms = (True, False) if with_int8 else (False,), list[Form]()
        for split, program in self._sketches.items():
            costs = forecast.program_costs(program, dla)
            for int8 in precisions if costs[False].loadables and not unmet_placement(program) else ():
                if costs[int8].dla_ms <= (self.job.max_ms or costs[int8].dla_ms):
                    forms.append(Form(self._kind_of(program), int8, self._corrected(costs[int8], int8), split))
                elif self.job.max_ms and split == self._parts_are_split:
                    forms += self._part(self.job.max_ms, int8, dla)
        if not (self.job.strict or self.job.dla_io):
            forms += [self.on_the_gpu(dla, int8) for int8 in precisions]
        return forms

    def on_the_gpu(self, dla: DlaTarget, int8: bool) -> Form:
        cost = forecast.gpu_costs(self.problem.gpu_graph, dla)[int8]
        return Form("gpu", int8, self._corrected(cost, int8))

    def add_parts(self) -> None:
        """Offers parts of several sizes, in the best precision that the model has."""
        int8 = any(form.int8 for form in self.forms if form.kind != "gpu")
        if (split := self._parts_are_split) is None or unmet_placement(whole := self._sketch(split)):
            return
        most = min(FULL * 1e3 / self.member.fps, self.member.max_latency or float("inf")) * _PART_MARGIN
        alone = self.on_the_gpu(self.dla, int8).cost
        ms = forecast.program_costs(whole, self.dla)[int8].dla_ms
        most = min(most / self._dla_factor(int8), self.job.max_ms or ms, ms * _PARTS / (_PARTS + 1))
        gpu_ms = (1 - _LEAST_FREED) * alone.gpu_ms
        for size in range(1, _PARTS + 1) if most else ():
            for part in self._part(float(f"{most * size / _PARTS:.3g}"), int8, self.dla):
                if part.cost.gpu_ms < gpu_ms:  # a larger part has to free more
                    self.forms.append(part)
                    gpu_ms = part.cost.gpu_ms

    def realise(self, form: Form, room_ms: float | None = None) -> None:
        """Runs the search for a forecast, and puts the real form in its place, or withdraws it if that fails.

        INT8 spends some time on accuracy, which `room_ms` limits, so that one search is enough.
        """
        is_limited = room_ms and form.int8 and not form.max_ms and True not in self.measured.dla
        max_ms = min(room_ms, self.job.max_ms or room_ms) if room_ms and is_limited else form.max_ms
        problem, place = self._problem_for(replace(form, max_ms=max_ms)), self.forms.index(form)
        result = search(problem, measure=self.job.verify)
        program, failures = result.program, unmet_limits(result)
        fault = next(iter(failures.values()), unsound_in_fp16(result))
        if not fault and program.placement and not program.placement.loadables:
            fault = "no layer is expected to run on DLA."
        if fault:
            self.faults.append(f"Not {_described(form)}: {fault}")
            is_ruined = form.int8 and "accuracy" in failures and not self.job.max_error
            self.forms = [
                each for each in self.forms if each is not form and not (is_ruined and each.int8 and _alike(each, form))
            ]
            return
        int8 = program.uses_int8
        if form.kind == "gpu":
            cost = forecast.gpu_costs(self.problem.gpu_graph, self.dla)[int8]
        else:
            cost = forecast.program_costs(program, self.dla)[program.scales is not None]
        cost = self._corrected(cost, int8, is_measured_form=self._is_as_asked(form))
        kind = self._kind_of(program) if max_ms else form.kind
        self.forms[place] = real = replace(form, kind=kind, int8=int8, cost=cost, max_ms=max_ms)
        self.results[real] = problem, result

    def is_measured(self, form: Form) -> bool:
        if form.kind == "gpu":
            return form.int8 in self.measured.gpu
        return form.int8 in self.measured.dla and self._is_as_asked(form)

    def _kind_of(self, program: Program) -> FormKind:
        if program.gpu_work > self._sketches[program.job.split].gpu_work:
            return "part"
        return "split" if program.outside else "whole"

    def _is_as_asked(self, form: Form) -> bool:
        return form.kind != "gpu" and form.split == self.job.split and form.max_ms in (None, self.job.max_ms)

    @property
    def _may_split(self) -> bool:
        """Whether it may be split unasked. That would get round --strict, and nvinfer runs no head."""
        return self.member.may_split and not (self.job.split or self.job.strict) and self.job.deepstream is None

    @property
    def _parts_are_split(self) -> bool | None:
        """A part stays one engine if its other layers can be pinned to the GPU. None means that there are no parts."""
        if not self.job.split and self.dla.pins_by_name and not (self.job.strict or self.job.standalone):
            return False
        return True if self.job.split or self._may_split else None

    def _sketch(self, split: bool) -> Program:
        if split not in self._sketches:
            self._sketches[split] = forecast.sketch(self.problem, split=split, max_ms=None)
        return self._sketches[split]

    def _part(self, max_ms: float, int8: bool, dla: DlaTarget) -> Iterator[Form]:
        split = bool(self._parts_are_split)
        if cost := forecast.part_cost(self._sketch(split), dla, max_ms, int8):
            yield Form("part", int8, self._corrected(cost, int8), split, max_ms)

    def _gpu_factor(self, int8: bool) -> float:
        if not self.measured.gpu:
            return 1
        return self.measured.gpu_factor(forecast.gpu_costs(self.problem.gpu_graph, self.dla), int8)

    def _dla_factor(self, int8: bool) -> float:
        if not self.measured.dla:
            return 1
        asked = forecast.program_costs(self._sketches[self.job.split], self.dla)[int8]
        asked = replace(asked, dla_ms=min(asked.dla_ms, self.job.max_ms or asked.dla_ms))
        return self.measured.dla_factor(scaled(asked, gpu=self._gpu_factor(int8)), int8)

    def _corrected(self, cost: Cost, int8: bool, is_measured_form: bool = False) -> Cost:
        """Scales an estimate by as much as the measured times differ from theirs."""
        cost = scaled(cost, gpu=self._gpu_factor(int8))
        return scaled(cost, dla=self.measured.dla_factor(cost, int8) if is_measured_form else self._dla_factor(int8))

    def _problem_for(self, form: Form) -> Problem:
        precision = {} if form.int8 else forecast.WITHOUT_INT8
        if form.kind != "gpu":
            max_ms = form.max_ms or self.job.max_ms
            return forecast.with_options(self.problem, **precision, split=form.split, max_ms=max_ms)
        version = {} if self.job.jetpack else {"trt_version": str(self.dla.version)}
        types = {"qdq": form.int8, "fp16": not form.int8 or self.dla.version >= FLOAT16_QDQ_SINCE}
        options: dict[str, Any] = _FOR_THE_GPU | precision | version | types
        return problem_of(self.member.input, replace(self.job, **options))


def _alike(first: Form, second: Form) -> bool:
    return (first.kind == "gpu") == (second.kind == "gpu")


def _described(form: Form) -> str:
    where = {"whole": "whole on DLA", "split": "split", "part": "in part on DLA", "gpu": "on the GPU"}[form.kind]
    return f"{where} in {'INT8' if form.int8 else 'FP16'}"
