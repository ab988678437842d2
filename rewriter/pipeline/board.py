"""The options that shape a model for the board, as steps around the rewrite, and the command that builds the result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import PurePath
from typing import TYPE_CHECKING

from operators.ir import Graph, Tensor
from rewriter.deploy.buffers import choose_buffers
from rewriter.deploy.dla_io import Cut, cut_edges
from rewriter.deploy.half import to_half
from rewriter.deploy.moves import IoMap
from rewriter.errors import InputError
from rewriter.model.file import Model, ModelFile
from rewriter.model.names import assign_names
from rewriter.options import Options
from rewriter.phrases import counted, sample
from rewriter.results.deployment import Interface
from rewriter.targets import engine_spec, memory
from rewriter.targets.dla import DlaTarget
from rewriter.targets.engine_spec import STRONGLY_TYPED_SINCE, EngineSpec
from rewriter.targets.placement import Placement, fallback_reason, layer_name
from rewriter.targets.select import Target
from rewriter.trtexec import command

if TYPE_CHECKING:
    from rewriter.int8.step import Int8, Quantised
    from rewriter.runtime.feeds import Feed


@dataclass(frozen=True, kw_only=True)
class Finished:
    model: ModelFile  # as it is written: under --tune and --qdq, no longer the one that is verified
    engine: EngineSpec
    notices: tuple[str, ...]
    dla_io: Interface | None = None
    int8: Quantised | None = None
    set_device_type: tuple[str, ...] = ()  # layers that are better on the GPU, and that trtexec cannot pin


class Board:
    """Call `before_rewrite`, `after_rewrite` and `finish`, in this order."""

    def __init__(self, target: Target, options: Options) -> None:
        if options.dla_io and not isinstance(target, DlaTarget):
            raise InputError("--dla-io is for DLA. Drop it, or give --target dla-orin or dla-xavier.")
        self.target, self.options = target, options
        self.io_map: IoMap | None = None
        self._notices: list[str] = []
        self._int8: Int8 | None = None
        self._twins: dict[Tensor, Tensor] = {}
        self._cut: Cut

    def before_rewrite(self, model: Model, feeds: Sequence[Feed]) -> Model:
        if not self.options.int8:
            return model
        from rewriter.int8.step import Int8

        self._int8 = Int8(model, self.target, self.options, feeds)
        return self._int8.model

    def after_rewrite(self, model: Model) -> Model:
        """The model as it is written, with its names assigned."""
        graph = self._int8.prepare(model) if self._int8 else model.graph
        graph = self._in_half(graph) if self.options.fp16 else graph
        assign_names(graph)
        if self.options.dla_io and isinstance(self.target, DlaTarget):
            self._cut = cut_edges(graph, self.target)
            self.io_map = self._cut.io_map
        else:
            self._cut = Cut(graph, graph, (), ())
        return model.with_graph(self._cut.graph)

    def _in_half(self, graph: Graph) -> Graph:
        halved = to_half(graph)
        self._twins = halved.twins
        if halved.saturated:
            self._notices.append(f"Values beyond float16's range were set to 65504 in {sample(halved.saturated)}.")
        if halved.left:
            self._notices.append(f"Left in float32, between Casts: {sample(halved.left)}.")
        if wide := [node.label for node in graph.nodes if node.hold and node.hold.float32]:
            self._notices.append(f"Kept in float32, since FP16 would ruin their indices or squares: {sample(wide)}.")
        return halved.graph

    def declined(self, reasons: Mapping[Tensor, str]) -> dict[Tensor, str]:
        """The driver's reasons, under the tensors that the written model has."""
        return {self._twins.get(tensor, tensor): reason for tensor, reason in reasons.items()}

    def reference(self, original: ModelFile) -> ModelFile:
        """What the result must equal: the original, without its Q/DQ nodes if --int8 removed them."""
        return self._int8.given.reference if self._int8 and self._int8.given.quantised else original

    def finish(
        self, model: Model, result: ModelFile, placement: Placement | None, output: str | PathLike[str] | None
    ) -> Finished:
        """`result` is `model` as a file."""
        graph, target, version = self._cut.graph, self.target, self.target.version
        int8 = None
        if self._int8:
            cache = None if output is None else command.beside(PurePath(output), ".cache")
            int8 = self._int8.quantise(model, result, placement, self._cut.io_map, twins=self._twins, cache_path=cache)
            self._notices += self._int8.notices
        written = int8.model if int8 else result
        if placement is None or not isinstance(target, DlaTarget):
            engine = _with_scales(engine_spec.for_gpu(graph, version, self.options.fp16), int8)
            reminder = ["In the command, --shapes has 1 for each open dimension: put in your sizes."]
            notices = *self._notices, *reminder * bool(engine.shapes)
            return Finished(model=written, engine=engine, notices=notices, int8=int8)
        engine = _with_scales(engine_spec.for_dla(graph, target, placement), int8)
        interface = None
        if self.options.dla_io:
            scales = int8.calibration.scales if int8 and not self.options.qdq else {}
            interface = self._cut.describe(*choose_buffers(graph, placement, target.limits, scales))
            needs_fallback = bool(fallback_reason(graph, placement))
            engine = replace(engine, fallback=needs_fallback, inputs=interface.inputs, outputs=interface.outputs)
        by_api = tuple(map(layer_name, placement.pin_by_api))
        return Finished(
            model=written,
            engine=engine,
            notices=(*self._dla_notices(target, placement, by_api), *self._notices),
            dla_io=interface,
            int8=int8,
            set_device_type=by_api,
        )

    def _dla_notices(self, target: DlaTarget, placement: Placement, by_api: Sequence[str]) -> list[str]:
        notices = [*target.notices, *memory.warnings(placement.loadables, target.limits)]
        is_single = any(node.outputs[0].numpy_dtype == "float32" for node in placement.on("dla"))
        if target.version >= STRONGLY_TYPED_SINCE and is_single:
            notices.append(f"TensorRT {target.version} puts only float16 layers on DLA: rewrite with --fp16.")
        if (self.options.dla_io or placement.constant_layers) and (why := fallback_reason(self._cut.graph, placement)):
            notices.append(f"The command needs --allowGPUFallback: {why}.")
        if by_api:
            why = "their names cannot be given to trtexec" if target.pins_by_name else "this trtexec cannot pin layers"
            notices.append(
                f"Better on the GPU: {counted(len(by_api), 'layer')} ({sample(by_api)}), but {why}. "
                "Call setDeviceType for those that the JSON report lists in `set_device_type`."
            )
        return notices


def _with_scales(engine: EngineSpec, int8: Quantised | None) -> EngineSpec:
    return replace(engine, int8=True, cache=int8.calibration.text or None) if int8 else engine
