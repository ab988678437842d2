"""The backends that run a model. Runtimes are imported on first use."""

from __future__ import annotations

import contextlib
import io
import re
import tempfile
import warnings
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper

from operators.ir import schemas
from rewriter.errors import InputError
from rewriter.execute import rounding
from rewriter.execute.backend import ExchangeError, LoadError, RunError, one_line, serialized
from rewriter.execute.ceil_pools import with_padding_before_pools
from rewriter.execute.emulator import Arithmetic, emulate
from rewriter.execute.expansion import ExpandingRunner
from rewriter.execute.limited import LimitedRunner
from rewriter.execute.staged import Infer, StagedRunner
from rewriter.execute.unsigned import with_unsigned_weights
from rewriter.frontend import probe
from rewriter.frontend.feeds import Feed, Outputs
from rewriter.frontend.file import ModelFile
from rewriter.frontend.gradients import gradients_in
from rewriter.frontend.protos import all_nodes
from rewriter.frontend.weights import self_contained
from rewriter.targets.engine_spec import EngineSpec

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# ONNX Runtime keeps shape arithmetic on the CPU by design.
SHAPE_ARITHMETIC = frozenset(
    "Add Cast Concat Constant ConstantOfShape Div Equal Floor Gather Mul Range Reshape Shape Slice Squeeze Sub "  # noqa: SIM905
    "Unsqueeze Where".split()
)
UNKNOWN_OPERATOR = "No Op registered|not a registered"
UNSUPPORTED = f"{UNKNOWN_OPERATOR}|NOT_IMPLEMENTED|Exception during initialization|support for domain"
OLDEST_IR_LIMIT = 10  # the newest IR version that every supported ONNX Runtime loads


class Runner:
    """Runs a model on one backend. Unlike Polygraphy's Comparator, it never reshapes or casts a feed to make it fit.

    A run that would pass a limit on work raises LimitError, which is an InputError.
    """

    def __init__(self, file: ModelFile, backend: str, engine: EngineSpec | None = None) -> None:
        self.backend = backend
        self.inputs = [value.name for value in probe.free_inputs(file.proto)]
        self.emulates_fp16 = backend == "fp16"
        self.half_outputs = _half_outputs(file.proto) if self.emulates_fp16 else []
        try:
            self._infer = _start(file, backend, engine)
        except (InputError, LoadError):
            raise
        except Exception as error:  # the runtimes share no base class for their errors
            raise LoadError(one_line(error)) from error

    def infer(self, feed: Feed) -> Outputs:
        feed = {name: feed[name] for name in self.inputs if name in feed}
        feed |= {name: np.asarray(value) for name, value in feed.items() if isinstance(value, np.generic)}
        feed = rounding.widen(feed) if self.emulates_fp16 else feed
        try:
            outputs = self._infer(feed)
        except (InputError, LoadError):
            raise
        except Exception as error:
            raise RunError(one_line(error)) from error
        with np.errstate(over="ignore"):
            return outputs | {name: outputs[name].astype(dtype) for name, dtype in self.half_outputs}


def open_runner(file: ModelFile, backend: str | None = None, engine: EngineSpec | None = None) -> Runner:
    """Returns a runner. By default it uses ONNX Runtime's CPU, or ONNX's reference evaluator for unsupported models."""
    if backend:
        return Runner(file, backend, engine)
    try:
        return Runner(file, "ort-cpu")
    except LoadError as error:
        # An invalid model must not pass on the more lenient interpreter.
        if not (isinstance(error, ExchangeError) or re.search(UNSUPPORTED, str(error))):
            raise
        with contextlib.suppress(LoadError):
            return Runner(file, "reference")
        raise


def require_backends(names: Iterable[str]) -> None:
    """Raises InputError unless each backend is installed and really runs on the device that it names."""
    for name in names:
        if name == "ort-cuda":
            tiny = onnx.parser.parse_model(
                '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (y) {y = Relu(x)}'
            )
            _session(tiny, None, CUDA)
        elif name in ("tensorrt", "dla"):
            from rewriter.execute.engine import require_device

            require_device(dla=name == "dla")


def _half_outputs(model: ModelProto) -> list[tuple[str, np.dtype[Any]]]:
    kinds = {value.name: value.type.tensor_type.elem_type for value in model.graph.output}
    return [
        (name, helper.tensor_dtype_to_np_dtype(kind)) for name, kind in kinds.items() if kind in rounding.HALF_TYPES
    ]


def _start(file: ModelFile, backend: str, engine: EngineSpec | None) -> Infer:
    if backend in ("tensorrt", "dla"):
        from rewriter.execute.engine import EngineRunner

        return LimitedRunner(
            file, lambda whole: EngineRunner(whole, engine, dla=backend == "dla").infer, on_cpu=False
        ).infer
    if gradients_in(file.proto):
        return ExpandingRunner(file, lambda expansion: Runner(expansion, backend, engine).infer).infer
    if backend == "fp16":
        file, backend = emulate(file, Arithmetic(float32_layers=engine.float32 if engine else ())), "ort-cpu"
    if file.host_operators and any(map(file.host_operator, probe.inlined(file).proto.graph.node)):
        return StagedRunner(file, lambda stage: Runner(stage, backend).infer).infer
    if backend == "reference":
        return LimitedRunner(file, _reference_runner, on_cpu=True).infer
    return LimitedRunner(file, lambda variant: _runtime_runner(variant, backend), on_cpu=backend != "ort-cuda").infer


def _runtime_runner(file: ModelFile, backend: str) -> Infer:
    from polygraphy.backend.onnxrt import OnnxrtRunner

    for value in (*probe.free_inputs(file.proto), *file.proto.graph.output):
        if (kind := probe.tensor_type(value.type).elem_type) >= TensorProto.BFLOAT16:
            raise ExchangeError(f"ONNX Runtime exchanges no {TensorProto.DataType.Name(kind)} tensors with NumPy")
    file = with_padding_before_pools(with_unsigned_weights(file))
    provider, folder = CUDA if backend == "ort-cuda" else CPU, file.folder
    threads = 1 if _has_a_race(file.proto) else 0
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            session = _session(serialized(file, Path(scratch)), folder, provider, threads)
        except Exception as error:
            if not re.search("Unsupported model IR version|support for domain|same node name", str(error)):
                raise
            session = _session(serialized(_downgraded(file), Path(scratch)), folder, provider, threads)
    names = probe.output_names(file.proto)
    (runner := OnnxrtRunner(session, name=backend)).activate()

    def infer(feed: Feed) -> Outputs:
        if all(isinstance(value, np.ndarray) for value in feed.values()):
            return dict(runner.infer(feed, check_inputs=False))
        # Polygraphy's runner takes no sequences.
        return dict(zip(names, session.run(None, feed), strict=True))

    weakref.finalize(infer, runner.deactivate)
    return infer


def _has_a_race(model: ModelProto) -> bool:
    """Returns whether the model has a reducing ScatterND, whose threads lose updates that go to the same place."""
    nodes = (node for body in (model.graph, *model.functions) for node in all_nodes(body.node))
    return any(node.op_type == "ScatterND" and any(each.s != b"none" for each in node.attribute) for node in nodes)


def _downgraded(file: ModelFile) -> ModelFile:
    """Returns an equivalent model that older runtimes load: no node names, and a lower IR version and opset."""
    variant = probe.copy_of(probe.inlined(file))
    model = variant.proto
    model.ir_version = min(model.ir_version, OLDEST_IR_LIMIT)
    for node in all_nodes(model.graph.node):
        node.ClearField("name")
    for imported in model.opset_import:
        if imported.domain in ("", "ai.onnx"):
            found = [schemas.find(node.op_type, imported.version) for node in all_nodes(model.graph.node)]
            imported.version = min(imported.version, max([13, *(schema.since_version for schema in found if schema)]))
    return variant


def _session(model: ModelProto | bytes | str, folder: Path | None, provider: str, threads: int = 0) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads  # 0 means one for each core
    # The optimiser would fuse a decomposition back into the operator that it replaced.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # the file's order, so that probes free memory early
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_prepacking", "1")  # prepacking copies memory-mapped weights
    if folder and not isinstance(model, str):
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder.resolve()))
    source = model.SerializeToString() if isinstance(model, ModelProto) else model
    if provider == CPU:
        return ort.InferenceSession(source, options, providers=[CPU], enable_fallback=False)
    return _cuda_session(source, options)


def _cuda_session(source: bytes | str, options: Any) -> Any:
    """Returns a CUDA session, and rejects a fallback to the CPU, which ONNX Runtime only logs. Not run on hardware."""
    import onnxruntime as ort

    missing = "backend ort-cuda is not available: it needs an NVIDIA GPU, onnxruntime-gpu and its CUDA libraries"
    if CUDA not in ort.get_available_providers():
        raise InputError(missing)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    ort.set_default_logger_severity(4)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            session = ort.InferenceSession(source, options, providers=[(CUDA, {"use_tf32": "0"}), CPU])
    finally:
        ort.set_default_logger_severity(2)
    if CUDA not in session.get_providers():
        raise InputError(missing)
    session.disable_fallback()
    parts: list[Any] = getattr(session, "get_provider_graph_assignment_info", list)()  # absent in older releases
    on_cpu = {node.op_type for part in parts if part.ep_name == CPU for node in part.get_nodes()}
    if parts and all(part.ep_name == CPU for part in parts):
        raise InputError("backend ort-cuda fell back to the CPU for the whole model: use ort-cpu")
    if cpu_ops := sorted(op for op in on_cpu - SHAPE_ARITHMETIC if not op.startswith("Memcpy")):
        raise InputError(f"backend ort-cuda fell back to the CPU for {', '.join(cpu_ops)}: use ort-cpu or tensorrt")
    return session


def _reference_runner(file: ModelFile) -> Infer:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(self_contained(file))

    def infer(feed: Feed) -> Outputs:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return dict(zip(evaluator.output_names, evaluator.run(None, feed), strict=True))

    return infer
