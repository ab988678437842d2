"""The checks that decide whether a run passes. They only judge, and never change the result."""

from dataclasses import replace

from rewriter.int8.emulate import tolerance_of
from rewriter.model.file import ModelFile
from rewriter.options import Options
from rewriter.phrases import counted
from rewriter.pipeline.board import Finished
from rewriter.pipeline.plan import Plan
from rewriter.progress import progress
from rewriter.report import wording
from rewriter.results.report import Report
from rewriter.results.timing import Timing
from rewriter.results.verification import Build, Comparison
from rewriter.runtime.generation import Generator
from rewriter.runtime.runners import require_backends
from rewriter.targets.engine_spec import EngineSpec
from rewriter.trtexec.kit import KitCase, case_of
from rewriter.verify.stated_errors import StatedError
from rewriter.verify.trial import ENGINE_BACKENDS, Samples


def require_tools(options: Options) -> None:
    """Fail before the work is done if a backend or TensorRT is missing."""
    require_backends(options.backends)
    if options.build:
        from rewriter.runtime.build import require_tensorrt

        require_tensorrt()


def verification(plan: Plan, result: ModelFile, done: Finished) -> Comparison:
    from rewriter.verify.verification import verify

    progress("Verifying")
    pair, tolerance = plan.pair(result), None
    if done.int8 and set(plan.options.backends) & set(ENGINE_BACKENDS):
        tolerance = tolerance_of(pair, done.int8.calibration.scales, kit_case(plan, result, done).feeds)
    return verify(
        pair.truth,
        result,
        feeds=plan.feeds,
        input_shapes=plan.input_shapes,
        backends=plan.options.backends,
        fp16=wording.is_dla(plan.report) or plan.options.fp16,
        graphs=(plan.prepared.graph, plan.model.graph),
        map_feed=pair.map_feed,
        map_outputs=pair.map_outputs,
        stated=_stated_errors(plan),
        engine=done.engine,
        engine_tolerance=tolerance,
    )


def _stated_errors(plan: Plan) -> dict[str, StatedError]:
    """By the tensor of the original that each approximation stands for."""
    results = {node.label: node.outputs[0].name for node in plan.prepared.graph.nodes if node.outputs}
    return {
        results[label]: StatedError(
            used.fp32_error * (used.measure != "relative"), used.fp32_error * (used.measure != "absolute")
        )
        for used in plan.report.approximations
        for label in used.nodes
        if label in results
    }


def kit_case(plan: Plan, result: ModelFile, done: Finished) -> KitCase:
    """Exactly this result, with exactly its build."""
    pair = plan.pair(result)
    samples = Samples(Generator(pair.truth.proto, 0, plan.input_shapes), plan.feeds)
    target = plan.report.target if wording.is_dla(plan.report) else None
    timing = Timing.of(ms, done.engine.int8) if (ms := plan.report.after.ms) else None
    return replace(
        case_of(pair, samples, done.engine), exact=True, target=target, io_map=plan.board.io_map, timing=timing
    )


def build(plan: Plan, file: ModelFile, engine: EngineSpec) -> Build:
    from rewriter.runtime.build import build

    progress("Building with TensorRT")
    shapes = {} if plan.options.dla_io else plan.input_shapes
    return build(file, shapes, engine)


def judged(report: Report, strict: bool, fallback: str = "") -> Report:
    """`fallback` says why a model that is meant to build without GPU fallback will not."""
    failures = {}
    if report.kind == "check" and report.before.refused_layers:
        failures["placement"] = f"As it is, the model {wording.outlook(report, report.before)}."
    if strict and (left := sum(len(group.nodes) for group in report.left)):
        where = "left on the GPU" if wording.is_dla(report) else "that TensorRT is not known to take"
        failures["placement"] = f"--strict: {counted(left, 'layer')} {where}."
    elif strict and fallback:
        failures["placement"] = f"--strict: it needs GPU fallback, since {fallback}."
    comparison = report.verification
    if comparison and comparison.status == "failed":
        failures["verification"] = comparison.summary
    elif strict and not (comparison and comparison.passed):
        failures["verification"] = "--strict: the result was not verified in full."
    elif strict and comparison and comparison.fp16_fault and comparison.fp16_fault.severe:
        failures["verification"] = "--strict: in FP16 the result is far worse than the original."
    if (int8 := report.int8) and int8.max_error and int8.emulation and int8.emulation.error > int8.max_error:
        best = f"{int8.emulation.error:.3g}, with {int8.fp16_share:.0%} of the work in FP16"
        failures["accuracy"] = f"--max-error {int8.max_error:g} is out of reach: the best is {best}."
    if report.build and not report.build.built:
        failures["build"] = report.build.summary
    return replace(report, passed=not failures, failures=failures)
