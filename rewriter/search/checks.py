"""Verifies and builds the chosen program. These checks only judge, and never change the result."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from operators.ir.kinds import RANDOM
from rewriter.execute.accuracy import tensors_before_selection
from rewriter.execute.backend import RunError
from rewriter.execute.build import require_tensorrt
from rewriter.execute.build_process import isolated_build
from rewriter.execute.chain import Chain
from rewriter.execute.generation import Generator
from rewriter.execute.runners import open_runner, require_backends
from rewriter.execute.samples import spread
from rewriter.frontend import probe
from rewriter.frontend.feeds import arrays, is_float
from rewriter.frontend.protos import all_nodes
from rewriter.intake.problem import Problem
from rewriter.job import Job
from rewriter.lower.engines import engines, whole_engine
from rewriter.lower.parts import Role
from rewriter.lower.program import Program
from rewriter.progress import progress
from rewriter.results.verification import Build, Comparison
from rewriter.targets import engine_spec
from rewriter.verify.pair import Pair
from rewriter.verify.precision import HalfCheck
from rewriter.verify.stated_errors import StatedError
from rewriter.verify.tolerance import int8_tolerance
from rewriter.verify.trial import ENGINE_BACKENDS, Samples, Trial
from rewriter.verify.verification import verify

_INNER_SAMPLES, _DEVICE_SAMPLES = 3, 8


def require_tools(job: Job) -> None:
    """Fails before the work is done if a backend or TensorRT is missing."""
    require_backends(job.backends)
    if job.build:
        require_tensorrt()


def verification(problem: Problem, program: Program, half: HalfCheck) -> Comparison:
    progress("Verifying")
    job = problem.job
    # The CPU proves the float model. A device gets the very model that is written, which is judged as INT8.
    on_device = [name for name in job.backends if name in ENGINE_BACKENDS and whole_engine(program).int8 and job.int8]
    comparison = on_cpu(problem, program, [name for name in job.backends if name not in on_device])
    if comparison.status not in ("failed", "not verified"):
        warnings = (*comparison.warnings, *half.warnings)
        comparison = replace(comparison, fp16=half.errors, fp16_fault=half.fault, warnings=warnings)
    if on_device and comparison.status != "failed":
        comparison = _with_devices(comparison, problem, program, on_device)
    if program.tuned and comparison.status != "failed":
        comparison = replace(comparison, summary=f"{comparison.summary} That was before tuning the weights.")
    return (
        _with_parts(comparison, problem, program) if program.outside and comparison.status != "failed" else comparison
    )


def on_cpu(problem: Problem, program: Program, further: Sequence[str] = ()) -> Comparison:
    """Compares the float model with the truth on the CPU, and on any `further` backends."""
    pair = problem.pair(program, program.file)
    return verify(
        pair.truth,
        pair.candidate,
        feeds=problem.samples.all,
        input_shapes=problem.input_shapes,
        backends=further,
        graphs=(problem.prepared.model.graph, program.graph),
        map_feed=pair.map_feed,
        map_outputs=pair.map_outputs,
        stated=_stated_errors(program),
        engine=whole_engine(program),
    )


def _with_devices(so_far: Comparison, problem: Problem, program: Program, backends: Sequence[str]) -> Comparison:
    pair, samples = problem.pair(program, program.written), _samples(problem, _DEVICE_SAMPLES)
    feeds = [feed for feed, _ in samples.run(open_runner(pair.truth))]
    tolerance = int8_tolerance(pair, program.scales.values if program.scales and not problem.job.qdq else {}, feeds)
    found = Trial(pair, Samples(samples.generator, feeds), backends, tolerance, engine=whole_engine(program)).run()
    outputs, warnings = (*so_far.outputs, *found.outputs), (*so_far.warnings, *found.warnings)
    status = so_far.status if found.passed else found.status
    return replace(
        so_far, status=status, summary=f"{so_far.summary} {found.summary}", outputs=outputs, warnings=warnings
    )


def _samples(problem: Problem, most: int) -> Samples:
    return Samples(Generator(problem.truth.proto, 0, problem.input_shapes), spread(problem.samples.all, most) or None)


def _stated_errors(program: Program) -> dict[str, StatedError]:
    """Returns each approximation's error, by the tensor of the original that it stands for."""
    results = {node.label: node.outputs[0].name for node in program.prepared.model.graph.nodes if node.outputs}
    origins = dict.fromkeys(node.origin for node in program.draft.graph.walk() if node.origin)
    return {
        results[origin.node]: StatedError(
            0 if used.measure == "relative" else used.fp32_error, 0 if used.measure == "absolute" else used.fp32_error
        )
        for name, used in program.prepared.policy.registry.approximate.items()
        for origin in origins
        if name in origin.operators and origin.node in results
    }


def _with_parts(whole: Comparison, problem: Problem, program: Program) -> Comparison:
    """Adds what only a split program needs checked to `whole`, the comparison of all its parts as one model."""
    pair, samples = problem.pair(program, program.file), _samples(problem, _INNER_SAMPLES)
    if fault := _chain_fault(pair, samples, program):
        return replace(whole, status="failed", summary=f"The parts, run one after the other, differ: {fault}.")
    # A tail that selects may pass on little or nothing of what DLA computed.
    shared = set(probe.computed(pair.truth.proto)) - set(probe.output_names(pair.truth.proto))
    if not (
        whole.passed
        and (names := [name for name in tensors_before_selection(program.graph, program.file) if name in shared])
    ):
        return whole
    inner = Pair(probe.cut(pair.truth, names), probe.cut(program.file, names), pair.map_feed, inner=True)
    deeper = Trial(inner, samples, forgive_nan=not problem.samples.all, stated=_stated_errors(program)).run()
    if deeper.passed:
        note = f"The largest error before the tail's NMS or other selection is {deeper.largest_error:.1e}."
        return replace(whole, summary=f"{whole.summary} {note}")
    return deeper if deeper.status == "failed" else whole


def _chain_fault(pair: Pair, samples: Samples, program: Program) -> str:
    """The parts hold the very nodes of the whole, so they must give the very same values."""
    files, whole = program.files, program.written
    try:
        feed, _ = next(Samples(samples.generator, samples.given).run(open_runner(pair.truth)))
        want = arrays(open_runner(whole).infer(feed := pair.map_feed(feed) if pair.map_feed else feed))
    except RunError:  # the comparison has said so
        return ""
    try:
        got = arrays(Chain(files).infer(feed))
    except RunError as error:
        return f"one does not run: {error}"
    # Within one model, the CPU does not round between float16 layers.
    ends = (value.type.tensor_type.elem_type for file in files.values() for value in file.proto.graph.output)
    is_random = any(node.op_type in RANDOM for node in all_nodes(whole.proto.graph.node))
    is_exact = TensorProto.FLOAT16 not in ends and not is_random
    for name, values in want.items():
        if name not in got or got[name].dtype != values.dtype:
            return f"output {name!r} is missing or of another type"
        if is_exact and not np.array_equal(got[name], values, equal_nan=is_float(values)):
            return f"output {name!r} has other values"
    return ""


def build_program(problem: Problem, program: Program) -> Build:
    """Returns the build of the first part that fails, or else the core's."""
    progress("Building with TensorRT")
    shapes = {} if problem.job.dla_io else problem.input_shapes
    builds = {role: isolated_build(program.files[role], shapes, engine) for role, engine in engines(program).items()}
    role: Role = next((each for each in builds if not builds[each].built), "core")
    if len(builds) == 1:
        return builds[role]
    if not builds[role].built:
        return replace(builds[role], summary=f"The {role}: {builds[role].summary}")
    others = " and the ".join(other for other in builds if other != "core")
    return replace(builds[role], summary=f"{builds[role].summary} It also builds the {others}.")


def build_original(problem: Problem) -> Build:
    progress("Building with TensorRT")
    file, shapes = problem.original.file, problem.input_shapes
    engine = engine_spec.for_file(file, problem.prepared.target, shapes, problem.job.dla_core)
    return isolated_build(file, shapes, replace(engine, pinned=()))
