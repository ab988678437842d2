"""The two halves of --int8: gathering scales before the rewrite, and writing them for its result."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath

import numpy as np

from operators.base import Limits
from operators.ir import Graph, Tensor
from operators.ir.kinds import DYNAMICALLY_QUANTISED, STATICALLY_QUANTISED
from rewriter.deploy.dla_io import Cut
from rewriter.errors import InputError
from rewriter.int8 import STEPS, cache, emulate, qdq
from rewriter.int8.calibrate import UNBOUNDED, Scales, calibrate
from rewriter.int8.values import activations, find_again
from rewriter.model.export import to_proto
from rewriter.model.file import Model, ModelFile
from rewriter.model.opsets import settle
from rewriter.phrases import counted
from rewriter.results.deployment import Calibration, Emulation
from rewriter.runtime import probe, rounding
from rewriter.runtime.backend import RunError
from rewriter.runtime.feeds import Feed
from rewriter.runtime.inputs import generate_inputs
from rewriter.runtime.ranges import observe
from rewriter.runtime.runners import open_runner
from rewriter.targets.placement import Placement
from rewriter.targets.version import Version

_EMULATED_SAMPLES = 8


class Int8:
    """`model` is the float model to rewrite, and `reference` the same as a file."""

    def __init__(self, model: Model, limits: Limits, calib: Path | None, has_inputs: bool) -> None:
        self.notices: list[str] = []
        self.shapes = {tensor.name: tensor.dims for tensor in model.graph.inputs if tensor.is_static}
        self.model = model
        self.reference = probe.resized(model.file, self.shapes)
        self.quantised: ModelFile | None = None
        self.given: dict[Tensor, float] = {}
        self.model = model = model.with_graph(qdq.as_qdq(model.graph))
        on_integers = (*STATICALLY_QUANTISED, *DYNAMICALLY_QUANTISED)
        if integer := next((node for node in model.graph.nodes if node.op.startswith(on_integers)), None):
            raise InputError(
                f"{integer.label} is a {integer.op}, which computes on integers. "
                "Give --int8 the float model, or one quantised statically."
            )
        if qdq.has_qdq(model.graph):
            self._remove_qdq(limits)
        if calib:
            self._read_cache(calib)
        if not (self.given or has_inputs):
            raise InputError(
                "--int8 needs a source of scales, and random data is none: "
                "a model with Q/DQ nodes on its activations, --calib FILE, or --load-inputs with real samples."
            )

    def _remove_qdq(self, limits: Limits) -> None:
        removed = qdq.dequantise(self.model.graph, limits.clip_high)
        self.quantised, self.model = self.reference, self.model.with_graph(removed.graph)
        self.reference = to_proto(self.model.with_graph(settle(removed.graph, self.model.opset)))
        self.given = {tensor: removed.amax[tensor] for tensor in activations(removed.graph) if tensor in removed.amax}
        self.notices.append("The Q/DQ nodes were removed first, and the result is compared with that float model.")
        if removed.asymmetric:
            self.notices.append(
                f"The zero point of {counted(len(removed.asymmetric), 'tensor')} is not 0, and DLA has none, so their "
                f"steps are up to twice as coarse. {counted(len(removed.restored), 'Clip')} now saturate as they did. "
                "Quantising symmetrically avoids both."
            )

    def _read_cache(self, path: Path) -> None:
        scales, notices = cache.read(path)
        found = {x: scales[x.name] * STEPS for x in activations(self.model.graph) if x.name in scales}
        if not found:
            raise InputError(f"{path} has a scale for no tensor of this model. Give the cache that was made for it.")
        self.given |= found
        self.notices += notices

    def calibrate(
        self,
        result: ModelFile,
        cut: Cut,
        placement: Placement,
        feeds: Sequence[Feed] | None,
        *,
        version: Version,
        path: PurePath | None,
        emulated: bool,
    ) -> Calibration:
        graph = cut.graph
        by_name = {tensor.name: amax for tensor, amax in self.given.items() if not tensor.generated}
        kept = {
            x: self.given.get(x) or by_name[x.name] for x in activations(graph) if x in self.given or x.name in by_name
        }
        samples = [feeds[index] for index in range(min(len(feeds), _EMULATED_SAMPLES))] if feeds else [self._made_up()]

        def measure(names: Iterable[str]) -> Mapping[str, tuple[float, float]]:
            return observe(result, map(cut.io_map.map_feed, feeds or ()), names)

        moved = self._moved(graph, kept, samples[0], (result, cut.io_map.map_feed(samples[0])))
        scales = calibrate(graph, placement, kept, moved, measure if feeds else None, version)
        if not scales.values and (kept_in_half := next((k for k in scales.fp16 if k.reason == UNBOUNDED), None)):
            raise InputError(
                f"--int8 found no scale: {kept_in_half.tensors[0]!r} is not finite in FP16. Check --load-inputs."
            )
        return Calibration(
            cache=str(path) if path else None,
            text=cache.render(scales.values, version),
            scales=scales.values,
            sources=scales.sources,
            widened=scales.widened,
            fp16=scales.fp16,
            emulation=self._emulate(result, cut, scales, samples, bool(feeds)) if emulated else None,
        )

    def _made_up(self) -> Feed:
        """An input within the given amaxes. It tells which tensors are the same, and never what their range is."""
        feed = generate_inputs(self.reference, 0, self.shapes)[0]
        for tensor in self.model.graph.inputs:
            values = feed[tensor.name]
            if tensor in self.given and (peak := np.abs(values).max(initial=0)):
                feed[tensor.name] = np.asarray(values * (self.given[tensor] / peak), values.dtype)
        return feed

    def _moved(
        self, graph: Graph, kept: Mapping[Tensor, float], feed: Feed, after: tuple[ModelFile, Feed]
    ) -> dict[Tensor, float]:
        names = {tensor.name for tensor in kept}
        readable = {*feed, *(name for node in self.reference.proto.graph.node for name in node.output)}
        lost = {x: amax for x, amax in self.given.items() if x.name not in names and x.name in readable}
        try:
            return find_again(lost, (self.reference, feed), [x for x in activations(graph) if x not in kept], after)
        except RunError:  # a plugin; the tensors are then bounded, or listed as FP16
            return {}

    def _emulate(
        self, result: ModelFile, cut: Cut, scales: Scales, samples: Sequence[Feed], real: bool
    ) -> Emulation | None:
        rounded = emulate.in_int8(result, {name: s for name, s in scales.values.items() if name not in scales.fused})
        try:
            exact, narrow = open_runner(self.reference), open_runner(rounded)
            outputs = emulate.output_errors(
                exact.infer,
                lambda feed: cut.io_map.map_outputs(feed, narrow.infer(rounding.widen(cut.io_map.map_feed(feed)))),
                open_runner(self.quantised).infer if self.quantised else None,
                samples,
            )
            layers = emulate.worst_layers(cut.graph, scales.values, result, rounded, cut.io_map.map_feed(samples[0]))
        except RunError as error:
            self.notices.append(f"INT8 was not emulated, since the model does not run on the CPU: {error}")
            return None
        return Emulation(samples=len(samples), real_inputs=real, outputs=outputs, worst_layers=layers)
