"""The settings of an engine build, shared by the printed trtexec command, kits, --build and the device backends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from onnx import TensorProto

from operators.ir import Graph, Tensor
from operators.ir.graph import Dim, substitute
from operators.ir.kinds import CASTS, WEIGHTED
from rewriter.frontend.file import ModelFile
from rewriter.frontend.prepare import prepare
from rewriter.results.deployment import Buffer
from rewriter.targets import memory
from rewriter.targets.dla import DlaTarget
from rewriter.targets.placement import Placement, can_be_named, layer_name, place
from rewriter.targets.select import Target
from rewriter.targets.sparsity import is_sparse
from rewriter.targets.version import STRONGLY_TYPED_SINCE, Version

STANDALONE_FLAG_SINCE = Version(8, 6)  # older trtexec has only --safe, which does not accept dla_hwc4


class NetworkMode(Enum):
    """nvinfer's network-mode, under the names that it gives its engine files."""

    FP32 = 0
    INT8 = 1
    FP16 = 2
    BEST = 3  # INT8 and FP16


class Nvinfer(NamedTuple):
    batch: int
    mode: NetworkMode


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    version: Version
    fp16: bool = False
    int8: bool = False
    sparse: bool = False  # some weights are pruned 2:4
    cache: str | None = None  # the text of the calibration cache
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # the shapes of the dynamic inputs
    dla_core: int | None = None  # None builds for the GPU
    fallback: bool = False
    standalone: bool = False  # a loadable for cuDLA, which TensorRT cannot run
    weight_pool: int | None = None  # in bytes; set only if the default pool is too small
    pinned: tuple[str, ...] = ()  # layers that stay on the GPU
    float32: tuple[str, ...] = ()  # layers that must run in FP32, because FP16 would ruin their results
    inputs: tuple[Buffer, ...] = ()  # the I/O formats; empty if TensorRT is left to reformat
    outputs: tuple[Buffer, ...] = ()
    nvinfer: Nvinfer | None = None  # set if DeepStream runs the engine

    @property
    def is_strongly_typed(self) -> bool:
        return self.version >= STRONGLY_TYPED_SINCE


def for_gpu(
    graph: Graph, version: Version, fp16: bool, traced: Mapping[str, Sequence[Dim]] | None = None
) -> EngineSpec:
    """Returns the settings of a GPU build. Each dynamic dimension is set to 1, unless `traced` has its size."""
    open_inputs = {x.name: x.shape for x in graph.inputs if x.shape is not None and not x.is_static}
    shapes = {
        name: [dim if isinstance(dim, int) else 1 for dim in (traced or {}).get(name, shape)]
        for name, shape in open_inputs.items()
    }
    int8 = _is_quantised(graph)
    return EngineSpec(
        version=version,
        fp16=fp16,
        int8=int8,
        sparse=_has_sparse_weights(graph),
        shapes=shapes,
        float32=float32_layers(graph) if fp16 else (),
    )


def for_dla(graph: Graph, target: DlaTarget, placement: Placement, core: int | None = None) -> EngineSpec:
    """Returns the settings of a DLA build in FP16, with GPU fallback."""
    weights = memory.weight_bytes(placement.loadables)
    return EngineSpec(
        version=target.version,
        fp16=True,
        int8=_is_quantised(graph),
        sparse=target.speed.int8.sparse_gain > 1 and _has_sparse_weights(graph),
        dla_core=int(core or 0),
        fallback=True,
        weight_pool=1 << weights.bit_length() if weights > target.limits.weight_bytes else None,
        pinned=tuple(map(layer_name, placement.pinned)),
        float32=float32_layers(graph),
    )


def for_file(
    file: ModelFile, target: Target, input_shapes: Mapping[str, Sequence[int]], core: int | None = None
) -> EngineSpec:
    """Returns the build settings for a model that is not rewritten in this run."""
    is_dla = isinstance(target, DlaTarget)
    graph = prepare(file, input_shapes=input_shapes, static=is_dla, keep_functions=target.keeps_functions).graph
    if isinstance(target, DlaTarget):
        return for_dla(graph, target, place(graph, target), core)
    return for_gpu(graph, target.version, fp16=False)


def float32_layers(graph: Graph) -> tuple[str, ...]:
    """Returns the names of the layers to force to FP32, as far as trtexec can name them.

    Casts are left out because their type is explicit, and a precision applies only to layers with float outputs.
    """
    held = (
        node for node in graph.nodes if node.hold and node.hold.float32 and not node.is_op(*CASTS, "Shape", "Range")
    )
    return tuple(layer_name(node) for node in held if can_be_named(node) and node.outputs[0].dtype == TensorProto.FLOAT)


def _is_quantised(graph: Graph) -> bool:
    return any(node.is_op("QuantizeLinear", "DequantizeLinear") for node in graph.walk())


def _has_sparse_weights(graph: Graph) -> bool:
    """Weights behind Q/DQ nodes count too, since a symmetric scale keeps their zeros."""
    sources: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        if node.is_op("QuantizeLinear", "DequantizeLinear"):
            sources[node.outputs[0]] = sources.get(node.inputs[0], node.inputs[0])
    return any(is_sparse(substitute(node, sources)) for node in graph.nodes if node.op in WEIGHTED)
