"""The scales that come with a model: from its Q/DQ nodes, or from a calibration cache."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from operators.ir import Graph, Tensor
from operators.ir.graph import activations
from operators.ir.kinds import DYNAMICALLY_QUANTISED, STATICALLY_QUANTISED
from rewriter.errors import InputError
from rewriter.frontend import dynamic_quantisation, qdq
from rewriter.frontend.file import Model
from rewriter.job import Job
from rewriter.lower.int8 import STEPS
from rewriter.lower.int8.equalise import EQUALISED
from rewriter.phrases import counted, sample
from rewriter.targets import cache
from rewriter.targets.chips import CHIPS
from rewriter.targets.dla import DlaTarget
from rewriter.targets.select import Target
from rewriter.targets.version import FLOAT16_QDQ_SINCE, STRONGLY_TYPED_SINCE

_TENSORRTS_OWN = ("(Unnamed Layer", "ONNXTRT_")  # how the tensors begin that the parser adds


@dataclass(frozen=True)
class Given:
    model: Model  # the float model to rewrite
    amaxes: Mapping[Tensor, float] = field(default_factory=dict)
    had_qdq: bool = False
    notices: tuple[str, ...] = ()


def given_scales(model: Model, target: Target, job: Job, has_samples: bool) -> Given:
    """Removes the model's Q/DQ nodes, and reads --calib. Raises InputError if --int8 cannot work."""
    _require_usable(target, job, has_samples)
    floats = dynamic_quantisation.as_float(model.graph)
    was_dynamic = floats is not model.graph
    graph, amaxes, notices = qdq.as_qdq(floats), dict[Tensor, float](), list[str]()
    on_integers = (*STATICALLY_QUANTISED, *DYNAMICALLY_QUANTISED)
    if integer := next((node for node in graph.nodes if node.op.startswith(on_integers)), None):
        raise InputError(
            f"{integer.label} is a {integer.op}, which computes on integers. "
            "Give --int8 the float model, or one quantised statically."
        )
    if had_qdq := qdq.has_qdq(graph):
        limits = target.limits if isinstance(target, DlaTarget) else next(iter(CHIPS.values())).limits
        removed = qdq.dequantise(graph, limits.clip_high)
        graph, notices = removed.graph, list(_removal_notices(removed))
        amaxes = {x: removed.amax[x] for x in activations(graph) if x in removed.amax}
    if was_dynamic:
        notices.append("The dynamically quantised layers became float ones, and the result is compared with those.")
    if job.calib is not None:
        scales, of_cache = cache.read(Path(job.calib))
        _require_fit(str(job.calib), scales.keys(), graph)
        found = {x: scales[x.name] * STEPS for x in activations(graph) if x.name in scales}
        amaxes, notices = amaxes | found, notices + of_cache
    if not (amaxes or has_samples):
        raise InputError(
            "--int8 needs a source of scales, and random data is none: "
            "a model with Q/DQ nodes on its activations, --calib FILE, or --load-inputs with real samples."
        )
    if isinstance(target, DlaTarget) and job.qdq:
        notices.append(
            f"It is unconfirmed that these Q/DQ nodes give INT8 on DLA under TensorRT {target.version}. "
            "Check that in the build log."
        )
    return Given(model.with_graph(graph), amaxes, had_qdq or was_dynamic, tuple(notices))


def _require_fit(path: str, entries: Collection[str], graph: Graph) -> None:
    """Refuses a cache for another model. One may still cover only a part of this model, or more than a cut of it."""
    names = {x.name for x in activations(graph)}
    known = names | {x.name for node in graph.nodes for x in (*node.reads, *node.writes)}
    unknown = [name for name in entries if name not in known and not name.startswith(_TENSORRTS_OWN)]
    if any(EQUALISED in name and name.partition(EQUALISED)[0] in known for name in unknown):
        raise InputError(
            f"{path} is the cache of a rewritten model, whose equalised tensors hold other values. "
            "Build that model with it, or calibrate this one again with --load-inputs."
        )
    found = names.intersection(entries)
    if not found or (2 * len(found) < len(names) and len(found) < len(unknown)):
        others = f", and its others are for {sample(unknown)}" if unknown else ""
        raise InputError(
            f"{path} has a scale for {len(found) or 'none'} of this model's {counted(len(names), 'tensor')}{others}. "
            "Give the cache that was made for this model, not for a rewrite or another export of it."
        )


def _removal_notices(removed: qdq.Dequantised) -> Iterator[str]:
    yield "The Q/DQ nodes were removed first, and the result is compared with that float model."
    if removed.asymmetric:
        yield (
            f"The zero point of {counted(len(removed.asymmetric), 'tensor')} is not 0, and DLA has none, so their "
            f"steps are up to twice as coarse. Added {counted(len(removed.restored), 'Clip')} where the model relied "
            "on saturation. Quantising symmetrically avoids both."
        )


def _require_usable(target: Target, job: Job, has_samples: bool) -> None:
    is_dla, version = isinstance(target, DlaTarget), target.version
    needing = {"--tune": job.tune, "--max-error": job.max_error, "--metric": job.metric}
    if not has_samples and (flag := next(filter(needing.get, needing), None)):
        raise InputError(f"{flag} needs real samples: give --load-inputs.")
    if not job.qdq:
        if version >= STRONGLY_TYPED_SINCE:
            raise InputError(f"--int8 writes a calibration cache, which TensorRT {version} no longer reads. Add --qdq.")
        if not is_dla:
            raise InputError("--int8 writes a calibration cache for DLA. For the GPU, add --qdq.")
    elif is_dla and version < STRONGLY_TYPED_SINCE:
        raise InputError(
            f"Under TensorRT {version}, DLA takes no Q/DQ nodes. Drop --qdq for a cache, or give --target tensorrt."
        )
    elif job.fp16 and version < FLOAT16_QDQ_SINCE:
        raise InputError(f"TensorRT {version} takes no Q/DQ nodes on float16. Give --fp16 to trtexec, and not here.")
