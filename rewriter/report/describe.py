"""Makes the report of a program. It is made last, and nothing reads it to decide anything."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any, Literal

import numpy as np

from operators.ir import Tensor
from rewriter.artifacts import command
from rewriter.artifacts.files import Files, PartFiles, path_of
from rewriter.frontend.weights import self_contained
from rewriter.intake.problem import Problem
from rewriter.job import OPTIONS, Job, StrPath
from rewriter.lower.draft import OUTSIDE
from rewriter.lower.engines import cache_text, engines
from rewriter.lower.int8 import explicit
from rewriter.lower.min_cut import byte_size
from rewriter.lower.parts import Role
from rewriter.lower.program import Program
from rewriter.report import assess, findings, notices
from rewriter.report.findings import Assessment
from rewriter.results.int8 import Calibration, Emulation
from rewriter.results.report import Part, Report, Split
from rewriter.results.timing import ByPrecision
from rewriter.search import forecast
from rewriter.search.accept import Result
from rewriter.targets import work
from rewriter.targets.placement import layer_name

_IN_MEMORY = "<in memory>"  # stands for arrays and classes that were given in Python


def describe(
    kind: Literal["rewrite", "check"],
    problem: Problem,
    before: Assessment,
    result: Result,
    failures: Mapping[str, str],
    output: StrPath | None = None,
    files: Files | None = None,
) -> Report:
    """`files` is None unless a rewrite has passed."""
    job, prepared, program, outcome = problem.job, problem.prepared, result.program, result.program.draft.outcome
    whole, after = assess.assess_program(program, before)
    declined = {program.twins[y]: reason for y, reason in outcome.declined.items() if y in program.twins}
    forms = findings.rewritten_forms(prepared.model.graph, outcome.graph, prepared.policy)
    rewrites, registry = findings.rewrites(before, whole, forms), prepared.policy.registry
    dla = prepared.dla
    built = _built(program, output, files) if kind == "rewrite" else {role: {} for role in program.parts}
    said = (
        *result.notices,
        *problem.notices,
        *notices.of_target(prepared.target, program.graph, whole),
        *notices.of_next_steps(prepared.model.graph, after, job),
        *outcome.notices,
        *notices.of_growth(outcome.oversized, job, after),
        *notices.of_small_loadables(after),
        *notices.of_ranges(problem.observed, rewrites, registry),
        *notices.of_build(program),
        *(files.notices if files else ()),
    )
    sides = {role: _part(program, role, whole, declined, built[role]) for role in program.parts if role != "core"}
    return Report(
        kind=kind,
        passed=not failures,
        failures=dict(failures),
        source=str(path) if (path := problem.original.file.path) else None,
        target=job.target,
        trt_version=str(prepared.target.version),
        version_assumed=not (job.trt_version or job.jetpack),
        module=job.module or (next(iter(dla.chip.modules)) if dla and not job.dla_clock else None),
        clock_assumed=bool(dla) and not (job.module or job.dla_clock),
        options=_options(job),
        **_with_gpu_times(problem, program, before, after),
        rewrites=rewrites,
        approximations=findings.approximations(outcome.graph, registry),
        left=findings.leftovers(after, declined, with_edges=job.dla_io),
        notices=tuple(dict.fromkeys(said)),
        verification=result.verification,
        build=result.build,
        kit=str(job.kit) if files and job.kit is not None else None,
        set_device_type=tuple(map(layer_name, program.placement.pin_by_api if program.placement else ())),
        edits=problem.edits,
        split=Split(**sides) if job.split else None,
        dla_io=program.interface,
        header=files.header if files else None,
        app=str(job.app) if files and job.app is not None else None,
        deepstream=files.deepstream if files else None,
        int8=_calibration(problem, program, result.emulation, files),
        **built["core"],
    )


def _with_gpu_times(problem: Problem, program: Program, before: Assessment, after: Assessment) -> dict[str, Any]:
    """Returns the report's `before`, `after` and `gpu_ms`."""
    if not ((dla := problem.prepared.dla) and before.placement and before.prediction.ms):
        return {"before": before.prediction, "after": after.prediction}

    def on_gpu(costs: forecast.Costs) -> ByPrecision:
        return ByPrecision(costs[False].gpu_ms, costs[True].gpu_ms)

    as_it_is = forecast.placed_costs(problem.original.graph, before.placement, before.prediction.ms, dla)
    return {
        "before": replace(before.prediction, gpu_ms=on_gpu(as_it_is)),
        "after": replace(after.prediction, gpu_ms=on_gpu(forecast.program_costs(program, dla))),
        "gpu_ms": on_gpu(forecast.gpu_costs(problem.gpu_graph, dla)),
    }


def _options(job: Job) -> dict[str, Any]:
    def recorded(value: object) -> Any:
        if isinstance(value, Mapping):
            return {name: recorded(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(recorded, value))
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return value if isinstance(value, str | int | float | None) else _IN_MEMORY

    values = vars(job) | ({} if isinstance(job.load_inputs, str | os.PathLike | None) else {"load_inputs": _IN_MEMORY})
    return {each.key: not values[name] if each.is_negated else recorded(values[name]) for name, each in OPTIONS.items()}


def _built(program: Program, output: StrPath | None, files: Files | None) -> dict[Role, dict[str, Any]]:
    """Returns, for each part, the fields that name its files and its command."""
    found = {}
    for role, engine in engines(program).items():
        own = files.parts.get(role, PartFiles()) if files else PartFiles()
        line = command.command_line(path_of(role, PurePath("model.onnx" if output is None else output)), engine)
        model = self_contained(program.files[role]) if files and not own.weights else None
        found[role] = {**own._asdict(), "trtexec": line, "model": model}
    return found


def _part(
    program: Program, role: Role, whole: Assessment, declined: Mapping[Tensor, str], built: dict[str, Any]
) -> Part:
    graph, core = program.parts[role], program.core
    # That a node is held outside the core is no reason why DLA would not take it.
    layers = {n: whole.layers[n] for n in graph.nodes if n.hold is not OUTSIDE or whole.layers[n].verdict != "taken"}
    crossing = {*graph.outputs} & {*core.inputs} if role == "head" else {*graph.inputs} & {*core.outputs}
    return Part(
        inputs=tuple(x.name for x in graph.inputs),
        outputs=tuple(y.name for y in graph.outputs),
        ops=dict(Counter(node.op for node in graph.nodes)),
        left=findings.leftovers(replace(whole, layers=layers), declined, with_edges=False),
        bytes=sum(map(byte_size, crossing)),
        **built,
    )


def _calibration(
    problem: Problem, program: Program, emulation: Emulation | None, files: Files | None
) -> Calibration | None:
    if not (scales := program.scales):
        return None
    job = problem.job
    layers = program.placement.on("dla") if program.placement else explicit.weighted_layers(program.graph)
    in_fp16 = sum(work.operations(node) for node in layers if not program.is_int8(node))
    as_written, all_int8 = program.timed, program.timed_with(())
    return Calibration(
        cache=files.cache if files else None,
        text=cache_text(program),
        scales=scales.values,
        sources=scales.sources,
        widened=scales.widened,
        fp16=scales.fp16,
        emulation=emulation,
        samples=len(problem.samples.calibration),
        equalised=program.equalised,
        tuned=program.tuned,
        rescaled=program.rescaled,
        copied=len(program.copies),
        coarse=len(program.coarse),
        qdq=job.qdq,
        fp16_share=in_fp16 / max(sum(map(work.operations, layers)), 1),
        fp16_ms=as_written.estimate.int8 - all_int8.estimate.int8 if as_written and all_int8 else None,
        max_error=job.max_error,
        saved_emulation=str(job.save_emulation) if files and job.save_emulation is not None else None,
    )
