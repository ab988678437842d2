"""The options that shape a model for the board, as steps around the rewrite, and the command that builds the result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from operators.ir import Graph, Tensor
from rewriter.deploy.buffers import choose_buffers
from rewriter.deploy.dla_io import Cut, cut_edges
from rewriter.deploy.half import to_half
from rewriter.errors import InputError
from rewriter.int8.averages import averages_as_convs
from rewriter.model.file import Model, ModelFile
from rewriter.model.names import assign_names
from rewriter.options import Options
from rewriter.phrases import counted, sample
from rewriter.results.deployment import Calibration, Interface
from rewriter.targets import memory
from rewriter.targets.dla import DlaTarget
from rewriter.targets.placement import Placement, layer_name
from rewriter.targets.select import Target
from rewriter.trtexec import command

if TYPE_CHECKING:
    from rewriter.int8.step import Int8
    from rewriter.runtime.feeds import Feed
    from rewriter.verify.pair import MapFeed, MapOutputs


@dataclass(frozen=True, kw_only=True)
class Finished:
    trtexec: str
    notices: tuple[str, ...]
    dla_io: Interface | None = None
    int8: Calibration | None = None
    set_device_type: tuple[str, ...] = ()  # layers that are better on the GPU, and that trtexec cannot pin


class Board:
    """Call `before_rewrite`, `after_rewrite` and `finish`, in this order."""

    def __init__(self, target: Target, options: Options) -> None:
        dla_io, int8 = options.dla_io, options.int8
        if not isinstance(target, DlaTarget) and (dla_io or int8):
            option = "--dla-io" if dla_io else "--int8"
            raise InputError(f"{option} is for DLA. Drop it, or give --target dla-orin or dla-xavier.")
        if int8 and target.version >= command.STRONGLY_TYPED_SINCE:
            raise InputError(
                f"--int8 writes a calibration cache, which TensorRT {target.version} no longer reads. "
                "Use --fp16, or TensorRT 10 on the board."
            )
        self.target, self.options = target, options
        self.map_feed: MapFeed | None = None
        self.map_outputs: MapOutputs | None = None
        self._notices: list[str] = []
        self._int8: Int8 | None = None
        self._twins: dict[Tensor, Tensor] = {}
        self._cut: Cut

    def before_rewrite(self, model: Model, has_inputs: bool) -> Model:
        if not (self.options.int8 and isinstance(self.target, DlaTarget)):
            return model
        from rewriter.int8.step import Int8

        calib = self.options.calib
        self._int8 = Int8(model, self.target.limits, None if calib is None else Path(calib), has_inputs)
        return self._int8.model

    def after_rewrite(self, model: Model) -> Model:
        """The model as it is written, with its names assigned."""
        graph = model.graph
        if self.options.int8 and isinstance(self.target, DlaTarget):
            graph = averages_as_convs(graph, self.target)
        graph = self._in_half(graph) if self.options.fp16 else graph
        assign_names(graph)
        if self.options.dla_io and isinstance(self.target, DlaTarget):
            self._cut = cut_edges(graph, self.target)
            self.map_feed, self.map_outputs = self._cut.map_feed, self._cut.map_outputs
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
        return halved.graph

    def declined(self, reasons: Mapping[Tensor, str]) -> dict[Tensor, str]:
        """The driver's reasons, under the tensors that the written model has."""
        return {self._twins.get(tensor, tensor): reason for tensor, reason in reasons.items()}

    def reference(self, original: ModelFile) -> ModelFile:
        """What the result must equal: the original, without its Q/DQ nodes if --int8 removed them."""
        return self._int8.reference if self._int8 and self._int8.quantised else original

    def finish(
        self,
        result: ModelFile,
        placement: Placement | None,
        feeds: Sequence[Feed] | None,
        output: str | PathLike[str] | None,
    ) -> Finished:
        path = PurePath("model.onnx" if output is None else output)
        graph, target, version = self._cut.graph, self.target, self.target.version
        if placement is None or not isinstance(target, DlaTarget):
            return self._finish_for_gpu(path)
        cache = calibration = None
        if self._int8:
            cache = command.beside(path, ".cache")
            calibration = self._int8.calibrate(
                result,
                self._cut,
                placement,
                feeds,
                version=version,
                path=cache if output else None,
                emulated=self.options.verify,
            )
        fallback = not self.options.dla_io or bool(placement.gpu_layers or placement.edge_layers)
        options = command.precision_options(graph, version, True, cache)
        options += command.dla_options(placement, target.limits, fallback)
        interface = None
        if self.options.dla_io:
            ends = choose_buffers(graph, placement, target.limits, calibration.scales if calibration else {})
            interface = self._cut.describe(*ends)
            inputs, outputs = ([(buffer.dtype, buffer.format) for buffer in side] for side in ends)
            options += command.format_options(inputs, outputs, version)
        by_api = tuple(map(layer_name, placement.pin_by_api))
        return Finished(
            trtexec=command.trtexec(path, options),
            notices=(*self._dla_notices(target, placement, by_api), *self._notices),
            dla_io=interface,
            int8=calibration,
            set_device_type=by_api,
        )

    def _finish_for_gpu(self, path: PurePath) -> Finished:
        graph = self._cut.graph
        open_inputs = {x.name: x.shape for x in graph.inputs if x.shape is not None and not x.is_static}
        shapes = {name: [dim if isinstance(dim, int) else 1 for dim in shape] for name, shape in open_inputs.items()}
        options = command.precision_options(
            graph, self.target.version, self.options.fp16, None
        ) + command.shape_options(shapes)
        reminder = ["In the command, --shapes has 1 for each open dimension: put in your sizes."] if shapes else []
        return Finished(trtexec=command.trtexec(path, options), notices=(*self._notices, *reminder))

    def _dla_notices(self, target: DlaTarget, placement: Placement, by_api: Sequence[str]) -> list[str]:
        notices = [*target.notices, *memory.warnings(placement.loadables, target.limits)]
        is_single = any(node.outputs[0].numpy_dtype == "float32" for node in placement.on("dla"))
        if target.version >= command.STRONGLY_TYPED_SINCE and is_single:
            notices.append(f"TensorRT {target.version} puts only float16 layers on DLA: rewrite with --fp16.")
        if self.options.dla_io and placement.gpu_layers:
            notices.append("Layers are left on the GPU, so the command keeps --allowGPUFallback despite --dla-io.")
        if by_api:
            why = "their names cannot be given to trtexec" if target.pins_by_name else "this trtexec cannot pin layers"
            notices.append(
                f"Better on the GPU: {counted(len(by_api), 'layer')} ({sample(by_api)}), but {why}. "
                "Call setDeviceType for those that the JSON report lists in `set_device_type`."
            )
        return notices + (self._int8.notices if self._int8 else [])
