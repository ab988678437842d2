"""The warnings and hints that a report gives besides its figures."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from operators.base.budget import LIFT
from operators.ir import Decline, Graph, bounds
from operators.registry import Registry
from rewriter.frontend.edit import set_inputs
from rewriter.job import Job
from rewriter.lower.engines import engines
from rewriter.lower.interface import state
from rewriter.lower.program import Program
from rewriter.phrases import counted, sample
from rewriter.report.findings import Assessment
from rewriter.results.report import Rewrite
from rewriter.targets import memory, work
from rewriter.targets.dla import DlaTarget
from rewriter.targets.engine_spec import STANDALONE_FLAG_SINCE
from rewriter.targets.placement import layer_name
from rewriter.targets.tensorrt import TensorRtTarget

_LARGEST_KNOWN_LOADABLE = 2300  # layers


def of_target(target: DlaTarget | TensorRtTarget, graph: Graph, after: Assessment) -> Iterator[str]:
    if isinstance(target, TensorRtTarget):
        yield from target.notices(graph)
        return
    if refused := [node.label for node in after.placement.unparsed] if after.placement else []:
        yield f"TensorRT {target.version} is not expected to parse {sample(refused)}, not even for the GPU."
    yield from target.notices
    yield from target.parser.notices(graph)


def of_next_steps(original: Graph, after: Assessment, job: Job) -> Iterator[str]:
    """Yields suggestions for options that could improve the result."""
    yield from set_inputs.suggestions(original)
    if job.dla_io and (suggestion := state.suggestion(original, job.states)):
        yield suggestion
    if after.placement and after.placement.gpu_layers and not (job.split or job.standalone):
        sizes = [sum(map(work.operations, loadable)) for loadable in after.placement.loadables]
        if sizes and max(sizes) >= (1 - work.NEGLIGIBLE_SHARE) * sum(sizes):
            yield "--split would move the GPU layers into separate models, and leave one loadable."


def of_ranges(observed: Collection[str], rewrites: Sequence[Rewrite], registry: Registry) -> Iterator[str]:
    """Yields a warning for rewrites that rely on a measured range. `observed` names the nodes that have one."""
    candidates = [item for item in rewrites if item.node in observed and item.operators]
    types = {operator.name: operator.op_types for operator in registry.all}
    # A Div that was rewritten as part of a norm does not depend on a range.
    if names := [item.node for item in candidates if item.op in types[item.operators[0]]]:
        yield (
            f"The rewrite of {sample(names)} is right for the values that --load-inputs showed, with a margin of "
            f"{bounds.MARGIN:g} times. Beyond that, the result may be wrong."
        )


def of_growth(oversized: Mapping[str, Decline], job: Job, after: Assessment) -> Iterator[str]:
    if oversized and job.lifts_budget:
        option = "--all-dla" if job.all_dla else "--strict"
        other = "" if job.all_dla else ", so the model differs from the one written without it"
        why = str(next(iter(oversized.values()))).removesuffix(f": {LIFT}")
        yield f"{option} lifted the budget on growth{other}. {sample(list(oversized))}: {why}."
    largest = max(map(len, after.placement.loadables), default=0) if after.placement else 0
    if largest > _LARGEST_KNOWN_LOADABLE:
        yield f"A loadable has {largest:,} layers. The largest known to build has about {_LARGEST_KNOWN_LOADABLE:,}."


def of_small_loadables(after: Assessment) -> Iterator[str]:
    if not (after.placement and after.prediction.ms) or len(loadables := after.placement.loadables) < 2:
        return
    least = work.NEGLIGIBLE_SHARE * work.operations_on(after.placement.device, "dla", "gpu")
    sizes = sorted(
        zip((sum(map(work.operations, each)) for each in loadables), after.prediction.ms.loadables, strict=True)
    )
    if trips := [ms for size, ms in sizes[:-1] if size < least]:
        yield (
            f"An estimated {sum(trips):.2g} ms goes to launching {counted(len(trips), 'loadable')} with under "
            f"{work.NEGLIGIBLE_SHARE:.0%} of the work each. --max-loadables {len(loadables) - len(trips)} gives that "
            "work to the GPU."
        )


def of_build(program: Program) -> Iterator[str]:
    """Yields what the user must know about the commands."""
    yield from _of_dla_build(program)
    yield from program.notices
    if any(engine.shapes for engine in engines(program).values()):
        other = "every other" if program.prepared.traced_shapes else "each"
        yield f"The command's --shapes sets {other} dynamic dimension to 1. Put in your own sizes."


def _of_dla_build(program: Program) -> Iterator[str]:
    job, placement, target = program.job, program.placement, program.prepared.dla
    if not (placement and target):
        return
    yield from memory.warnings(placement.loadables, target.limits)
    if job.standalone and target.version < STANDALONE_FLAG_SINCE:
        yield (
            "This trtexec takes --safe only where TensorRT's safety runtime is installed. Elsewhere, rebuild it with "
            "the patch from NVIDIA's cuDLA-samples, and give --buildDLAStandalone in place of --safe."
        )
    is_unexpected = job.dla_io or (placement.constant_layers and not placement.gpu_layers)
    if not job.standalone and is_unexpected and (why := program.fallback_reason):
        yield f"The command needs --allowGPUFallback: {why}."
    if by_api := list(map(layer_name, placement.pin_by_api)):
        why = "their names cannot be given to trtexec" if target.pins_by_name else "this trtexec cannot pin layers"
        yield (
            f"{counted(len(by_api), 'layer')} ({sample(by_api)}) would be better on the GPU, but {why}. "
            "Call setDeviceType for those that the JSON report lists in `set_device_type`."
        )
