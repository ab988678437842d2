"""The ways to deploy a model that `check` weighs, and the one that it recommends."""

from dataclasses import dataclass, replace

from rewriter.errors import InputError
from rewriter.frontend.load import ModelSource
from rewriter.intake.problem import Problem, problem_of
from rewriter.lower.program import Program
from rewriter.progress import progress
from rewriter.search.forecast import Costs, gpu_costs, needs_int8, program_costs, sketch
from rewriter.search.limits import unmet_placement
from rewriter.targets.dla import DlaTarget

_LEAST_FREED = 0.15  # of the model's time on the GPU; less is within the error of the estimates
_LATENCY_PER_GPU_MS = 5  # the milliseconds of further latency that one freed millisecond of the GPU is worth
_UNNOTICED_MS = 1
_BUSY = 0.5  # the share of the time for which the GPU is taken to have other work
_SIMPLER = 0.9  # of two ways, the simpler one is taken if it gains this much of what the other does
_FP16_WILL_DO = 0.5  # likewise for FP16, which needs no samples and loses no accuracy


@dataclass(frozen=True)
class Alternative:
    name: str
    costs: Costs
    program: Program | None = None  # None if nothing is rewritten for DLA
    options: tuple[str, ...] = ()  # what to add to the user's command


def rewrites(problem: Problem, program: Program, dla: DlaTarget) -> list[Alternative]:
    """Returns the rewrite that was asked for and, if that leaves layers on the GPU, --split and --all-dla."""
    job = problem.job
    found = [Alternative("--split" if job.split else "rewritten", program_costs(program, dla), program)]
    if not (program.outside or (program.placement and program.placement.gpu_layers)):
        return found
    max_ms = None if job.int8 else job.max_ms  # a sketch is in FP16, and would be cut down to FP16's time
    if not job.split and job.deepstream is None:  # which could not run a head
        progress("Trying --split")
        if not unmet_placement(split := sketch(problem, split=True, max_ms=max_ms)):
            found.append(Alternative("--split", program_costs(split, dla), split, ("--split",)))
    if not job.all_dla:
        progress("Trying --all-dla")
        lifted = sketch(problem, all_dla=True, max_ms=max_ms)
        if lifted.gpu_work < program.gpu_work and not unmet_placement(lifted):
            found.append(Alternative("--all-dla", program_costs(lifted, dla), lifted, ("--all-dla",)))
    return found


def without_qdq(source: ModelSource, problem: Problem, dla: DlaTarget) -> list[Alternative]:
    """Returns the rewrites of a quantised model under --int8, which all run in INT8. Any other model has none."""
    if not needs_int8(problem):
        return []
    progress("Trying --int8")
    try:
        problem = problem_of(source, replace(problem.job, int8=True))
    except InputError:  # its Q/DQ nodes give no scales
        return []
    return [
        Alternative(" ".join(options), dict.fromkeys(way.costs, way.costs[True]), way.program, options)
        for way in rewrites(problem, sketch(problem, max_ms=None), dla)
        for options in [("--int8", *way.options)]
    ]


def on_the_gpu(problem: Problem, dla: DlaTarget) -> Alternative:
    return Alternative("GPU", gpu_costs(problem.gpu_graph, dla), options=("--target", "tensorrt", "--fp16"))


def gain(way: Alternative, gpu: Alternative, int8: bool, loadables: int) -> float:
    """Returns the GPU's milliseconds that a way frees, less its price in latency and in a core's `loadables`."""
    own, alone = way.costs[int8], gpu.costs[int8]
    freed = alone.gpu_ms - own.gpu_ms
    if freed < _LEAST_FREED * alone.gpu_ms:
        return 0
    slower = max(own.latency(_BUSY) - alone.latency(_BUSY) - _UNNOTICED_MS, 0)
    return max(freed * (1 - (own.loadables - 1) / loadables / 2) - slower / _LATENCY_PER_GPU_MS, 0)


def recommended(
    ways: list[Alternative], gpu: Alternative, precisions: tuple[bool, ...], loadables: int
) -> tuple[Alternative, bool]:
    """Returns the best of `ways`, which has the simplest first, and whether in INT8. If none gains, it is the GPU."""
    shares = {
        int8: {way.name: gain(way, gpu, int8, loadables) / (gpu.costs[int8].gpu_ms or 1) for way in ways}
        for int8 in precisions
    }
    best = {int8: max(each.values(), default=0) for int8, each in shares.items()}
    if not any(best.values()):
        return gpu, precisions[0]
    int8 = next(each for each in precisions if best[each] >= _FP16_WILL_DO * max(best.values()))
    return next(way for way in ways if shares[int8][way.name] >= _SIMPLER * best[int8]), int8
