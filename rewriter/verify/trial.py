"""Runs two models on the same inputs and gives the verdict, for both `compare` and a rewrite's verification."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from operators.ir import Array, Graph
from rewriter.errors import InputError
from rewriter.execute.backend import LoadError, RunError
from rewriter.execute.generation import Generator
from rewriter.execute.measures import distance
from rewriter.execute.runners import Runner, open_runner
from rewriter.execute.workload import LimitError, most_exchanged
from rewriter.frontend import probe
from rewriter.frontend.feeds import Feed, InputShapes, arrays
from rewriter.phrases import counted
from rewriter.results.verification import Comparison
from rewriter.targets.engine_spec import EngineSpec
from rewriter.verify.divergence import describe, locate
from rewriter.verify.judge import Judge
from rewriter.verify.pair import Pair
from rewriter.verify.stated_errors import StatedError
from rewriter.verify.tolerance import HALF, SINGLE, Tolerance, default_tolerance

HALF_BACKENDS = ("fp16", "dla")
ENGINE_BACKENDS = ("tensorrt", "dla")
MOST_PAST_A_LIMIT = 3  # generated samples, one of each style; each may have taken all that the limit allows
NEARLY_CONSTANT = 0.01  # an output proves little if at most this share of its values depends on the inputs


def pinned_shapes(pair: Pair, given: InputShapes) -> dict[str, Sequence[int]]:
    """Returns the input shapes to compare at: the given ones, or else the candidate's static shapes."""
    shapes: dict[str, Sequence[int]] = {}
    for value in probe.free_inputs(pair.candidate.proto) if not pair.map_feed else ():
        shape = probe.declared_shape(value.type)
        if shape is not None and all(isinstance(dim, int) for dim in shape):
            shapes[value.name] = [int(dim) for dim in shape]
    declared = {value.name: probe.declared_shape(value.type) for value in probe.free_inputs(pair.truth.proto)}
    return {name: shape for name, shape in shapes.items() if probe.fits(shape, declared.get(name))} | dict(given)


class Samples:
    """The inputs to compare on, with the reference outputs. Generated inputs that the reference rejects are dropped."""

    def __init__(self, generator: Generator, feeds: Sequence[Feed] | None) -> None:
        self.generator, self.given = generator, feeds
        self.generated: list[Feed] = []  # the generated samples that the reference accepted

    @property
    def feeds(self) -> Sequence[Feed]:
        return self.generated if self.given is None else self.given

    def run(self, truth: Runner) -> Iterator[tuple[Feed, dict[str, Array]]]:
        if self.given is not None:
            for feed in self.given:
                try:
                    yield feed, arrays(truth.infer(feed))
                except RunError as error:
                    next(Samples(self.generator, None).run(truth))  # raises if the runtime is at fault
                    raise InputError(f"the model refuses the given inputs ({error}): check --load-inputs") from error
            return
        errors = []
        past_a_limit: list[LimitError] = []
        for make in (self.generator.samples, self.generator.fallbacks):
            for feed in make():
                try:
                    want = arrays(truth.infer(feed))
                except RunError as error:
                    errors.append(error)
                    continue
                except LimitError as error:  # a made-up value may be a size or a count that no real input is
                    past_a_limit.append(error)
                    if len(past_a_limit) == MOST_PAST_A_LIMIT:
                        break
                    continue
                self.generated.append(feed)
                yield feed, want
            if self.generated:
                return
            if past_a_limit:
                raise past_a_limit[0]
        raise RunError(f"{errors[0]}; if the generated inputs do not suit it, give --load-inputs or --input-shape")


class Sensitivity:
    """Finds the outputs that barely change between samples, since a constant would pass the comparison for them."""

    def __init__(self) -> None:
        self.first: dict[str, Array] | None = None
        self.moved: dict[str, float] = {}  # the largest share of an output's values that a later sample changed

    def add(self, outputs: dict[str, Array]) -> None:
        if self.first is None:
            self.first = {name: value for name, value in outputs.items() if not name.endswith((".length", ".keys"))}
            return
        for name, first in self.first.items():
            if self.moved.get(name, 0) <= NEARLY_CONSTANT:
                self.moved[name] = max(self.moved.get(name, 0), _share_changed(first, outputs.get(name)))

    def outputs(self, moving_at_most: float) -> list[str]:
        return [name for name, share in self.moved.items() if share <= moving_at_most]

    @property
    def warnings(self) -> list[str]:
        if not (constant := self.outputs(0)):
            return []
        names = ", ".join(map(repr, constant[:3])) + (" and others" if constant[3:] else "")
        return [f"Output {names} was the same for all inputs that were tried, so the comparison proves little."]


def _share_changed(first: Array, other: Array | None) -> float:
    if other is None or other.shape != first.shape:
        return 1.0
    return int(np.count_nonzero(distance(first, other) > SINGLE.allowance(first))) / max(first.size, 1)


@dataclass
class Trial:
    pair: Pair
    samples: Samples
    backends: Sequence[str | None] = (None,)  # None means the CPU, on whichever runtime loads the model
    tolerance: Tolerance | None = None  # None selects it from the models' types and the backend
    forgive_nan: bool = False
    graphs: tuple[Graph, Graph] | None = None
    truth_backend: str | None = None
    stated: Mapping[str, StatedError] = field(default_factory=dict)  # error bounds of the approximated tensors
    engine: EngineSpec | None = None  # what the device backends build
    warnings: list[str] = field(default_factory=list)
    sensitivity: Sensitivity = field(default_factory=Sensitivity)
    unsettled: list[str] = field(default_factory=list)  # the outputs that were not within tolerance on every sample

    def run(self) -> Comparison:
        """Returns the verdict, and narrows `pair` to the part of the models that was compared."""
        if faults := self.pair.interface_faults():
            return Comparison("failed", f"The models differ: {'; '.join(faults[:4])}.")
        if self.pair.reordered():
            self.warnings.append("The inputs or outputs are in another order; they were matched by name.")
        pair, obstacle = self.pair.comparable_part()
        if pair is None:
            return Comparison("not verified", f"Not verified: {obstacle}.")
        self.pair = pair
        try:
            judges, count = self.run_samples()
        except _CandidateError as error:
            return Comparison("failed", f"The models differ: the second does not run on {error}")
        except RunError as error:
            return Comparison("not verified", f"Not verified: ONNX Runtime cannot run the original: {error}")
        result = verdict(judges, count, self.warnings, obstacle)
        self.unsettled = [name for judge in judges for name in judge.unsettled]
        for judge in judges:
            if judge.failure and judge.backend in ("ort-cpu", "reference"):
                found = locate(pair, judge.failure[0], judge.tolerance, self.graphs)
                return replace(result, divergence=found, summary=f"{result.summary} {describe(found)}".strip())
        return result

    def again(self, pair: Pair) -> "Trial":
        """Returns a trial of another pair on the CPU, on the samples that this one used."""
        samples = Samples(self.samples.generator, self.samples.feeds)
        return replace(self, pair=pair, samples=samples, backends=[None], warnings=[], sensitivity=Sensitivity())

    def run_samples(self) -> tuple[list[Judge], int]:
        truth = open_runner(self.pair.truth, self.truth_backend)
        entries: list[tuple[Runner, Judge]] = []
        sensitivity, count = self.sensitivity, 0
        most = most_exchanged(self.pair.truth.proto)
        for feed, want in self.samples.run(truth):
            if (size := sum(values.size for values in want.values())) > most:
                raise LimitError(f"the model's outputs have {size:,} values to compare", most, "values")
            count += 1
            sensitivity.add(want)
            entries = entries or [self.open_backend(backend) for backend in self.backends]
            for runner, judge in entries:
                try:
                    got = self.pair.run_candidate(runner.infer, feed)
                except RunError as error:
                    raise _CandidateError(f"{runner.backend}: {error}") from error
                if self.pair.inner:
                    got = {name: values.astype(want[name].dtype) for name, values in got.items()}
                judge.add(feed, want, got)
            if any(judge.failure for _, judge in entries):
                break
        else:
            self.warnings += sensitivity.warnings if self.samples.generator.inputs else []
        if truth.backend != (self.truth_backend or "ort-cpu"):
            self.warnings.append("ONNX Runtime cannot run the original, so ONNX's reference interpreter stood in.")
        return [judge for _, judge in entries], count

    def open_backend(self, backend: str | None) -> tuple[Runner, Judge]:
        try:
            runner = open_runner(self.pair.candidate, backend, self.engine)
        except LoadError as error:
            raise _CandidateError(f"{backend or 'ort-cpu'}: {error}") from error
        is_engine = runner.backend in ENGINE_BACKENDS
        half = runner.backend in HALF_BACKENDS or bool(is_engine and self.engine and self.engine.fp16)
        tolerance = self.tolerance or tolerance_for(self.pair, half)
        return runner, Judge(
            self.pair.truth, runner.backend, tolerance, forgive_nan=self.forgive_nan, stated=self.stated
        )


def tolerance_for(pair: Pair, half: bool) -> Tolerance:
    tolerance = default_tolerance(pair.truth.proto, pair.candidate.proto)
    return HALF if half and tolerance == SINGLE else tolerance


def verdict(judges: Sequence[Judge], count: int, warnings: Iterable[str], obstacle: str = "") -> Comparison:
    outputs = tuple(output for judge in judges for output in judge.outputs)
    notes = dict.fromkeys([*warnings, *(warning for judge in judges for warning in judge.warnings)])
    result = Comparison("passed", "", outputs, count, tuple(notes))
    if failure := next((judge.failure for judge in judges if judge.failure), None):
        return replace(result, status="failed", summary=f"The models differ: {failure[1]}.")
    undecided = [note for judge in judges for note in judge.undecided]
    errors = [output.error for output in outputs if output.passed]
    if not errors:
        reason = obstacle or next(iter(undecided), "the model has no outputs")
        return replace(result, status="not verified", summary=f"Not verified: {reason}.")
    backends = ", ".join(judge.backend for judge in judges)
    evidence = f"on {backends}, {count} {'sample' if count == 1 else 'samples'}: largest error {max(errors):.1e}"
    if obstacle or undecided:
        rest = "What comes before it agrees" if obstacle else "The rest agrees"
        summary = f"Not verified in full: {obstacle or undecided[0]}. {rest} {evidence}."
        return replace(result, status="partial", summary=summary)
    excused = {name: count for judge in judges for name, count in judge.excused.items()}
    apart = f", not counting {counted(sum(excused.values()), 'unstable value')}" if excused else ""
    return replace(result, summary=f"Verified {evidence}{apart}.")


class _CandidateError(Exception):
    """The candidate fails to load or run, although the reference runs."""
