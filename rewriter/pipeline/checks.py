"""The checks that decide whether a run passes. They only judge, and never change the result."""

from dataclasses import replace

from rewriter.model.file import ModelFile
from rewriter.options import Options
from rewriter.phrases import counted
from rewriter.pipeline.plan import Plan, progress
from rewriter.report import wording
from rewriter.results.report import Report
from rewriter.results.verification import Build, Comparison
from rewriter.runtime.runners import require_backends


def require_tools(options: Options) -> None:
    """Fail before the work is done if a backend or TensorRT is missing."""
    require_backends(options.backends)
    if options.build:
        from rewriter.runtime.build import require_tensorrt

        require_tensorrt()


def verification(plan: Plan, result: ModelFile) -> Comparison:
    from rewriter.verify.verification import verify

    progress("Verifying")
    return verify(
        plan.board.reference(plan.original),
        result,
        feeds=plan.feeds,
        input_shapes=plan.input_shapes,
        backends=plan.options.backends,
        fp16=wording.is_dla(plan.report) or plan.options.fp16,
        graphs=(plan.prepared.graph, plan.model.graph),
        map_feed=plan.board.map_feed,
        map_outputs=plan.board.map_outputs,
    )


def build(plan: Plan, file: ModelFile) -> Build:
    from rewriter.runtime.build import build

    progress("Building with TensorRT")
    shapes = {} if plan.options.dla_io else plan.input_shapes
    return build(file, shapes, dla=wording.is_dla(plan.report))


def judged(report: Report, strict: bool) -> Report:
    failures = {}
    if report.kind == "check" and report.before.refused_layers:
        failures["placement"] = f"As it is, the model {wording.outlook(report, report.before)}."
    if strict and (left := sum(len(group.nodes) for group in report.left)):
        where = "left on the GPU" if wording.is_dla(report) else "that TensorRT is not known to take"
        failures["placement"] = f"--strict: {counted(left, 'layer')} {where}."
    comparison = report.verification
    if comparison and comparison.status == "failed":
        failures["verification"] = comparison.summary
    elif strict and not (comparison and comparison.passed):
        failures["verification"] = "--strict: the result was not verified in full."
    if report.build and not report.build.built:
        failures["build"] = report.build.summary
    return replace(report, passed=not failures, failures=failures)
