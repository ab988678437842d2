"""How each part of a program is built."""

from dataclasses import replace

from rewriter.lower.parts import Role
from rewriter.lower.program import Program
from rewriter.targets import cache, engine_spec
from rewriter.targets.engine_spec import EngineSpec, NetworkMode, Nvinfer
from rewriter.targets.placement import layer_name
from rewriter.targets.version import Version

_BEST_MODE_SINCE = Version(10)  # DeepStream releases with an older TensorRT are not known to have it


def engines(program: Program) -> dict[Role, EngineSpec]:
    job, version = program.job, program.prepared.target.version
    # Only a DLA target has a head or a tail, and its whole model would be built in FP16.
    found = {role: engine_spec.for_gpu(part, version, fp16=True) for role, part in program.parts.items()}
    core = _with_buffers(program)
    nvinfer = None if job.deepstream is None else Nvinfer(frames_per_call(program), _network_mode(program, core))
    return found | {"core": replace(core, standalone=job.standalone, nvinfer=nvinfer)}


def frames_per_call(program: Program) -> int:
    """Returns the batch size of a model with one picture input. An open one counts as in the command."""
    x = program.graph.inputs[0]
    batch = (program.prepared.traced_shapes.get(x.name, x.shape) or (1,))[0]
    return batch if isinstance(batch, int) else 1


def whole_engine(program: Program) -> EngineSpec:
    """Returns the build of all the parts as one engine, which TensorRT can run."""
    if not program.outside:
        return _with_buffers(program)
    pinned = tuple(map(layer_name, program.outside))
    return replace(_core(program), pinned=pinned, float32=engine_spec.float32_layers(program.graph))


def cache_text(program: Program) -> str:
    """Returns the calibration cache, which is empty if the program has none."""
    if program.scales is None or program.job.qdq:
        return ""
    return cache.render(program.scales.values, program.prepared.target.version)


def _network_mode(program: Program, engine: EngineSpec) -> NetworkMode:
    if not engine.int8:
        return NetworkMode.FP16 if engine.fp16 else NetworkMode.FP32
    is_mixed = program.scales and program.scales.fp16
    return NetworkMode.BEST if is_mixed and engine.version >= _BEST_MODE_SINCE else NetworkMode.INT8


def _core(program: Program) -> EngineSpec:
    if program.placement and (dla := program.prepared.dla):
        engine = engine_spec.for_dla(program.core, dla, program.placement, program.job.dla_core)
    else:
        prepared = program.prepared
        engine = engine_spec.for_gpu(program.core, prepared.target.version, program.job.fp16, prepared.traced_shapes)
    # Without a single scale there is nothing to gain from --int8, and TensorRT may refuse the cache.
    has_scales = program.scales and program.scales.values
    return replace(engine, int8=True, cache=cache_text(program) or None) if has_scales else engine


def _with_buffers(program: Program) -> EngineSpec:
    engine = _core(program)
    if ends := program.interface:
        return replace(engine, fallback=bool(program.fallback_reason), inputs=ends.inputs, outputs=ends.outputs)
    return engine
