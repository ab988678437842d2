"""Builds and runs TensorRT or TensorRT-RTX engines through Polygraphy. Running one is untested on hardware."""

import contextlib
import importlib.util
import io
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from onnx import helper

from rewriter.errors import InputError
from rewriter.execute.backend import LoadError, one_line, quiet_polygraphy, serialized
from rewriter.execute.engine_config import FormattedRunner, configure, runtime_for, unknown_layers
from rewriter.frontend import probe
from rewriter.frontend.feeds import Feed, Outputs, is_float
from rewriter.frontend.file import ModelFile
from rewriter.results.verification import BuildProblem
from rewriter.targets import engine_spec
from rewriter.targets.chips import ORIN
from rewriter.targets.dla import DlaTarget
from rewriter.targets.engine_spec import EngineSpec
from rewriter.targets.version import Version
from rewriter.writing import scratch_folder


class BuildError(LoadError):
    def __init__(self, stage: str, problems: list[BuildProblem]) -> None:
        first = problems[0]
        where = f" at node {first.node!r} ({first.op})" if first.node else ""
        super().__init__(f"its {stage} refuses the model{where}: {first.message}")
        self.stage, self.problems = stage, problems


@cache
def tensorrt() -> Any:
    """Returns the installed TensorRT module. Call it before importing Polygraphy's backend, which binds on import."""
    from polygraphy import config

    installed = [name for name in ("tensorrt", "tensorrt_rtx") if importlib.util.find_spec(name)]
    if not installed:
        raise InputError("TensorRT is not installed: `pip install tensorrt-rtx` gives one that builds without a GPU")
    name = installed[-1] if config.USE_TENSORRT_RTX else installed[0]
    config.USE_TENSORRT_RTX = name == "tensorrt_rtx"
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise InputError(f"{name} is installed but does not load ({one_line(error)}): reinstall it") from error


def is_rtx() -> bool:
    return bool(tensorrt().__name__ == "tensorrt_rtx")


def product() -> str:
    return f"{'TensorRT-RTX' if is_rtx() else 'TensorRT'} {tensorrt().__version__}"


def dla_cores() -> int:
    if is_rtx():
        return 0
    from polygraphy.backend.trt import create_network

    with _session():
        return int(create_network()[0].num_DLA_cores)


def require_device(*, dla: bool) -> None:
    """Raises InputError if the GPU or DLA is missing. Without a DLA, Polygraphy would only warn and use the GPU."""
    tensorrt()
    from polygraphy.cuda import Stream

    if dla and not dla_cores():
        raise InputError(f"backend dla is not available: {product()} finds no DLA; `onnx-rewrite kit` tests on a board")
    try:
        with quiet_polygraphy():
            Stream().free()
    except Exception as error:  # OSError without the CUDA runtime, or a Polygraphy error without a device
        raise InputError("backend tensorrt is not available: running an engine needs an NVIDIA GPU and CUDA") from error


def on_the_gpu(spec: EngineSpec) -> EngineSpec:
    """Returns the spec without its DLA core and I/O formats, for a machine without DLA."""
    return replace(spec, dla_core=None, inputs=(), outputs=())


def build_engine(file: ModelFile, feed: Feed, spec: EngineSpec | None = None) -> Any:
    """Returns the serialized engine, with an optimisation profile for exactly this feed. Raises BuildError.

    TensorRT-RTX has no DLA and takes its precision from the graph, so only the layer names in `spec` are checked there.
    """
    trt = tensorrt()
    from polygraphy.backend.trt import CreateConfig, Profile, create_network, engine_bytes_from_network, get_trt_logger
    from polygraphy.exception import PolygraphyException

    with _session() as log:
        # Polygraphy's ONNX loader discards the parser on failure, and with it the names of the failing nodes.
        builder, network = create_network()
        trt.init_libnvinfer_plugins(get_trt_logger(), "")
        parser = trt.OnnxParser(network, get_trt_logger())
        model_path = str(file.folder.resolve() / "model.onnx") if file.folder else None  # where external weights are
        with scratch_folder() as scratch:  # not held during the build, which a signal must be able to stop
            model = serialized(file, scratch)
            parsed = parser.parse_from_file(model) if isinstance(model, str) else parser.parse(model, model_path)
        if not parsed:
            problems = [_parser_problem(parser.get_error(index), file) for index in range(parser.num_errors)]
            raise BuildError("parser", list(dict.fromkeys(problems)) or _logged_problems(log, file))

        profile = Profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            # The parser puts "__" before the name of an input that is also an output.
            value = feed[tensor.name if tensor.name in feed else tensor.name.removeprefix("__")]
            fixed = tuple(np.ravel(value).tolist()) if tensor.is_shape_tensor else np.shape(value)
            profile.add(tensor.name, fixed, fixed, fixed)
        if spec and (unknown := unknown_layers(network, spec)):
            raise BuildError("parser", [BuildProblem(f"the command names a layer {unknown[0]!r} that it did not make")])
        config = CreateConfig(profiles=[profile])(builder, network)
        if spec and not is_rtx():
            configure(trt, network, config, spec)
        try:
            return engine_bytes_from_network((builder, network, parser), config)
        except PolygraphyException as error:
            raise BuildError("builder", _logged_problems(log, file)) from error


class EngineRunner:
    """Wraps Polygraphy's TrtRunner, and rebuilds the engine whenever the input shapes change."""

    def __init__(self, file: ModelFile, spec: EngineSpec | None, *, dla: bool) -> None:
        """Without `spec`, DLA uses the settings of a default rewrite, and the GPU computes in the graph's types."""
        self.file, self.dla = file, dla
        self.spec = on_the_gpu(spec) if spec and not dla else spec
        self.runner: Any = None
        self.runtime: Any = None  # must outlive its engine
        self.key: object = None
        require_device(dla=dla)

    def __del__(self) -> None:
        self.deactivate()

    def deactivate(self) -> None:
        if self.runner:
            self.runner.deactivate()
        self.runner = self.key = None

    def infer(self, feed: Feed) -> Outputs:
        # A short integer input may be a shape tensor, whose values are part of the profile.
        key = [
            (v.shape, v.tobytes() if v.ndim < 2 and v.size <= 8 and not is_float(v) else None) for v in feed.values()
        ]
        with quiet_polygraphy():
            if key != self.key:
                self.deactivate()
                self.runner, self.key = self.start(feed), key
            outputs = self.runner.infer(feed) if isinstance(self.runner, FormattedRunner) else self._infer_linear(feed)
        declared = {value.name: value.type.tensor_type.elem_type for value in self.file.proto.graph.output}
        return {
            name: np.array(outputs[name], helper.tensor_dtype_to_np_dtype(kind) if kind else None)  # buffers are reused
            for name, kind in declared.items()
            if name in outputs
        }

    def _infer_linear(self, feed: Feed) -> Any:
        from polygraphy.datatype import DataType

        # TensorRT casts DOUBLE (and INT64 before version 10) to 32 bits, including in the I/O bindings.
        bindings = self.runner.get_input_metadata(use_numpy_dtypes=False).items()
        narrowed = {
            name: feed[name].astype(DataType.to_dtype(meta.dtype, "numpy"), order="C") for name, meta in bindings
        }
        return self.runner.infer(narrowed, check_inputs=False)

    def start(self, feed: Feed) -> Any:
        from polygraphy.backend.trt import TrtRunner, engine_from_bytes, get_trt_logger

        spec = self.spec
        if self.dla and spec is None:
            target = DlaTarget(ORIN, Version(*map(int, tensorrt().__version__.split(".")[:3])))
            spec = engine_spec.for_file(self.file, target, {name: np.shape(value) for name, value in feed.items()})
        if spec and spec.dla_core is not None:
            self.runtime = runtime_for(tensorrt(), get_trt_logger(), spec.dla_core)
            engine = engine_from_bytes(build_engine(self.file, feed, spec), self.runtime)
        else:
            engine = engine_from_bytes(build_engine(self.file, feed, spec))
        if self.dla and not _uses_dla(engine):
            raise InputError("backend dla fell back to the GPU for the whole model: rewrite it for DLA first")
        if spec and spec.inputs:
            return FormattedRunner(engine, spec)
        runner = TrtRunner(engine, name="dla" if self.dla else "tensorrt")
        runner.activate()
        return runner


def _uses_dla(engine: Any) -> bool:
    layers = engine.create_engine_inspector().get_engine_information(tensorrt().LayerInformationFormat.JSON)
    return bool(re.search(r'"(LayerType|ParameterType)"\s*:\s*"DLA"', layers))


@contextlib.contextmanager
def _session() -> Iterator[io.StringIO]:
    with quiet_polygraphy() as log, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Polygraphy calls deprecated APIs
        try:
            yield log
        except TypeError as error:  # the bindings raise this when they cannot create a builder
            if "nullptr" not in str(error):
                raise
            raise InputError(f"{product()} cannot start without a GPU: tensorrt-rtx builds without one") from error


def _parser_problem(error: Any, file: ModelFile) -> BuildProblem:
    nodes, index = file.proto.graph.node, error.node()
    message = one_line(error.desc())
    if name := getattr(error, "node_name", str)():  # TensorRT 10 and later; the index may refer to a subgraph
        return BuildProblem(message, name, error.node_operator())
    if 0 <= index < len(nodes):
        return BuildProblem(message, probe.label(nodes[index]), nodes[index].op_type)
    return BuildProblem(message)


def _logged_problems(log: io.StringIO, file: ModelFile) -> list[BuildProblem]:
    """Returns the builder's errors, parsed from its log. Layers are matched to ONNX nodes by name."""
    named = {node.name: node.op_type for node in file.proto.graph.node if node.name}
    problems = []
    for line in re.findall(r"\[[E!]\] (.*)", log.getvalue()):
        node = next((word for word in re.split(r"[\s\[\](){},]+|:\s|\.\.\.", line) if word in named), "")
        problems.append(BuildProblem(one_line(line), node, named.get(node, "")))
    return list(dict.fromkeys(problems)) or [BuildProblem("it gives no reason")]
