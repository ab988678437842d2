"""Adds to the report of `check` the ways to deploy the model, and the advice on which to take."""

from dataclasses import replace
from pathlib import PurePath

from rewriter.artifacts.command import command_line
from rewriter.frontend.load import ModelSource
from rewriter.intake.problem import Problem
from rewriter.lower.engines import whole_engine
from rewriter.lower.program import Program
from rewriter.phrases import counted
from rewriter.report import wording
from rewriter.report.findings import Assessment
from rewriter.report.speed import milliseconds
from rewriter.results.report import Report
from rewriter.results.timing import ByPrecision, Choice
from rewriter.search.alternatives import Alternative, gain, on_the_gpu, recommended, rewrites, without_qdq
from rewriter.search.forecast import gpu_costs, needs_int8, placed_costs
from rewriter.targets.chips import CHIPS
from rewriter.targets.dla import DlaTarget
from rewriter.targets.sharing import Cost
from rewriter.targets.version import FLOAT16_QDQ_SINCE, STRONGLY_TYPED_SINCE

_LEADS = {"rewritten": "Rewrite it", "--split": "Split it"}


def with_choices(
    report: Report, source: ModelSource, problem: Problem, before: Assessment, program: Program, feasible: bool
) -> Report:
    """`program` is what the job's own options give, and `feasible` says whether it meets their limits."""
    job, dla = problem.job, problem.prepared.dla
    assert dla is not None and before.placement is not None and before.prediction.ms is not None
    as_it_is = Alternative(
        "as it is", placed_costs(problem.original.graph, before.placement, before.prediction.ms, dla)
    )
    ways, gpu = rewrites(problem, program, dla), on_the_gpu(problem, dla)
    precisions = (wording.is_int8(report),) if job.int8 or job.asks_for_dla else (False, True)
    if not job.asks_for_dla and (quantised := without_qdq(source, problem, dla)):
        ways, precisions = [ways[0], *quantised], (True,)
    limit = dla.chip.limits.loadables
    best, int8 = (ways[0], precisions[0]) if job.asks_for_dla else recommended(ways, gpu, precisions, limit)

    options, trtexec = best.options, None
    advice = _against_dla(ways, gpu, precisions) if best is gpu else _advice(best, gpu, int8, limit)
    if best is gpu:
        options = _gpu_options(problem, dla)
    elif int8 and not (job.int8 or needs_int8(problem)):
        with_int8 = ("--int8", "--qdq") if dla.version >= STRONGLY_TYPED_SINCE else ("--int8",)
        if problem.prepared.policy.has_samples:
            options += with_int8
        else:
            slow = milliseconds(best.costs[False].latency())
            advice += f" FP16 takes {slow} ms, so add {' '.join(with_int8)} --load-inputs with real samples."
    elif best is ways[0] and not (
        wording.is_changed(report) or problem.original.pinned or report.before.unparsed_layers
    ):
        best, advice = as_it_is, advice.replace(_LEADS["rewritten"], "Build it as it is")
        trtexec = command_line(PurePath(report.source or "model.onnx"), whole_engine(program))
    # What the parser refuses takes no time in the model as it is, and so must take none in what that is compared with.
    unparsed = replace(gpu, costs=gpu_costs(problem.prepared.model.graph, dla))
    choices = [_choice(as_it_is, unparsed, before), *(_choice(way, gpu, before) for way in (*ways, gpu))]
    if not feasible:
        advice = "These options cannot all be met, so a rewrite with them would fail."
        return replace(report, choices=tuple(choices), advice=advice)
    choices = [replace(each, recommended=True, options=options) if each.name == best.name else each for each in choices]
    return replace(report, choices=tuple(choices), advice=advice, trtexec=trtexec)


def _gpu_options(problem: Problem, dla: DlaTarget) -> tuple[str, ...]:
    job, options = problem.job, ["--target", "tensorrt"]
    if not (job.trt_version or job.jetpack) and dla.version != next(iter(CHIPS.values())).default_version:
        options += ["--trt-version", str(dla.version)]
    if not job.int8 or dla.version >= FLOAT16_QDQ_SINCE:
        options.append("--fp16")
    return (*options, "--qdq") if job.int8 and not job.qdq else tuple(options)


def _choice(way: Alternative, gpu: Alternative, before: Assessment) -> Choice:
    fp16, int8 = way.costs[False], way.costs[True]
    if way.program and (placement := way.program.whole_placement):
        layers, share = placement.gpu_layers, max(1 - way.program.gpu_work / max(before.work, 1), 0)
    elif way is gpu:
        layers, share = before.prediction.layers, 0
    else:
        layers, share = before.prediction.gpu_layers, before.prediction.dla_share
    return Choice(
        name=way.name,
        options=way.options,
        gpu_layers=layers,
        loadables=fp16.loadables,
        dla_share=share if fp16.loadables else 0,
        ms=ByPrecision(fp16.dla_ms, int8.dla_ms),
        gpu_ms=ByPrecision(fp16.gpu_ms, int8.gpu_ms),
        freed_ms=ByPrecision(gpu.costs[False].gpu_ms - fp16.gpu_ms, gpu.costs[True].gpu_ms - int8.gpu_ms),
        latency=ByPrecision(fp16.latency(), int8.latency()),
        busy_latency=ByPrecision(fp16.latency(1), int8.latency(1)),
    )


def _against_dla(ways: list[Alternative], gpu: Alternative, precisions: tuple[bool, ...]) -> str:
    int8, why = precisions[-1], "no part of it would run there"
    if costs := [way.costs[int8] for way in ways if way.costs[int8].loadables]:
        most = min(costs, key=lambda cost: cost.gpu_ms)
        why = f"at best{', in INT8,' if int8 else ''} it {_frees(most, gpu.costs[int8])}"
    return f"DLA is not worth it: {why}. Keep it on the GPU, at {milliseconds(gpu.costs[precisions[0]].latency())} ms."


def _advice(best: Alternative, gpu: Alternative, int8: bool, limit: int) -> str:
    own, alone = best.costs[int8], gpu.costs[int8]
    if not own.loadables:
        return f"With these options nothing runs on DLA. The GPU takes {milliseconds(own.latency())} ms."
    lead = _LEADS.get(best.name, f"Rewrite it with {best.name}")
    advice = f"{lead}{' in INT8' if int8 and '--int8' not in best.options else ''}: that {_frees(own, alone)}."
    if own.loadables > 1:
        advice += f" It has {counted(own.loadables, 'loadable')}, and a DLA core holds {limit}."
    if not gain(best, gpu, int8, limit):
        advice += " DLA is hardly worth it this way, but your options ask for it."
    return advice


def _frees(own: Cost, alone: Cost) -> str:
    freed = alone.gpu_ms - own.gpu_ms
    amount = f"{milliseconds(freed)} ms of the GPU's {milliseconds(alone.gpu_ms)} ms" if freed > 0 else "no GPU time"
    return f"frees {amount}, at a latency of {milliseconds(own.latency())} ms"
