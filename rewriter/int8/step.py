"""The steps of --int8: gather the given scales, prepare the rewritten graph, and quantise the result."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from operators.ir import Graph, Node, Tensor
from operators.ir.fp16 import FP16_MAX
from rewriter.deploy.moves import IoMap
from rewriter.errors import InputError
from rewriter.int8 import cache, clipping, emulate, explicit, mixed, precision, statistics
from rewriter.int8.averages import averages_as_convs
from rewriter.int8.calibrate import UNBOUNDED, Constraints, calibrate
from rewriter.int8.equalise import equalise
from rewriter.int8.given import Given
from rewriter.int8.judge import REMEMBERED, Judge, before_selection
from rewriter.int8.scheme import Scheme
from rewriter.int8.values import activations
from rewriter.model.export import to_proto
from rewriter.model.file import Model, ModelFile
from rewriter.options import Options
from rewriter.progress import progress
from rewriter.results.int8 import Calibration, Emulation, OutputError
from rewriter.runtime.backend import RunError
from rewriter.runtime.feeds import Feed
from rewriter.runtime.ranges import observe
from rewriter.runtime.samples import evenly, mapped, picked, spread
from rewriter.targets import work
from rewriter.targets.chips import CHIPS
from rewriter.targets.dla import DlaTarget
from rewriter.targets.engine_spec import STRONGLY_TYPED_SINCE
from rewriter.targets.placement import Placement, place
from rewriter.targets.select import Target
from rewriter.targets.version import Version

_ONE_IN, _FEWEST_ASIDE, _MOST_ASIDE = 5, 2, 64
_TRIAL_SAMPLES = 16
_CLEARLY_BETTER, _NO_WORSE = 0.9, 1.2  # of the squared error
_TRIALS, _TUNED_TRIALS = 10, 2
_BY_HAND, _FOR_THE_LIMIT = "--keep-fp16 names their layers", "they buy the most accuracy for --max-error"
_FLOAT16_QDQ_SINCE = Version(10)


@dataclass(frozen=True)
class Quantised:
    model: ModelFile
    emulated: ModelFile
    calibration: Calibration


class Int8:
    """Rewrite `model`, then call `prepare` and `quantise`."""

    def __init__(self, model: Model, target: Target, options: Options, feeds: Sequence[Feed]) -> None:
        _require_usable(target, options, bool(feeds))
        self.target, self.options = target, options
        self.dla = target if isinstance(target, DlaTarget) else None
        limits = self.dla.limits if self.dla else next(iter(CHIPS.values())).limits
        self.given = Given(model, limits.clip_high, None if options.calib is None else Path(options.calib))
        self.model, self.notices = self.given.model, self.given.notices
        if not (self.given.amaxes or feeds):
            raise InputError(
                "--int8 needs a source of scales, and random data is none: "
                "a model with Q/DQ nodes on its activations, --calib FILE, or --load-inputs with real samples."
            )
        if self.dla and options.qdq:
            self.notices.append(
                f"It is unconfirmed that Q/DQ nodes give INT8 on DLA under TensorRT {target.version}, "
                "and where they must stand: read the build log."
            )
        aside = evenly(len(feeds), min(len(feeds) // _ONE_IN, _MOST_ASIDE))
        aside = aside if len(aside) >= _FEWEST_ASIDE else []
        self.feeds = picked(feeds, sorted(set(range(len(feeds))) - set(aside)))
        self.aside = picked(feeds, aside)
        self._ranges: dict[Tensor, tuple[float, float]] = {}
        self._by_hand: set[Tensor] = set()
        self._equalised = 0

    def prepare(self, model: Model) -> Graph:
        """The rewritten graph, changed in ways that suit INT8 and keep its function."""
        graph = averages_as_convs(model.graph, self.dla) if self.dla else model.graph
        model = model.with_graph(graph)
        file = to_proto(model)
        self._by_hand = mixed.named(self.options.keep_fp16, self.model.graph, graph)
        if not self.feeds:
            return graph
        values = statistics.gather(graph, file, self.feeds)
        self._ranges = clipping.ranges(graph, values)
        if self.given.amaxes:  # they are for the values as they are
            return graph
        progress("Evening out channels")
        plain = self._scheme(model, self._ranges)
        placement = place(graph, self.dla) if self.dla else None
        fixed = {*precision.kept_in_half(graph, placement), *self._by_hand}
        fixed.update(y for node in (placement.on("gpu") if placement else ()) for y in node.writes)
        stored = explicit.quantised_operands(graph, plain.narrow).values() if self.options.qdq else activations(graph)
        even = equalise(graph, values, set(stored) - fixed, fixed, on_dla=bool(self.dla))
        if not even.tensors:
            return graph
        ranges = clipping.ranges(even.graph, even.values)
        to_proto(evened := model.with_graph(even.graph))  # gives the new tensors their names
        if self._is_better(self._scheme(evened, ranges), plain, file):
            self._ranges, self._equalised, graph = ranges, even.tensors, even.graph
        return graph

    def _scheme(self, model: Model, ranges: Mapping[Tensor, tuple[float, float]]) -> Scheme:
        placement = place(model.graph, self.dla) if self.dla else None
        constraints = Constraints(placement, self.target.version, dict.fromkeys(self._by_hand, _BY_HAND))
        return Scheme(model, calibrate(model.graph, constraints, {}, {}, ranges), self.options.qdq)

    def _is_better(self, new: Scheme, old: Scheme, file: ModelFile) -> bool:
        """By measurement. Less in FP16 is worth a little error."""
        try:
            judge = Judge(file, spread(self.feeds, _TRIAL_SAMPLES), tensors=before_selection(old.model.graph, file))
            new_loss, old_loss = (
                judge.loss(
                    # Tuning leaves little of the weights' error.
                    each.rounded_at(to_proto(each.model), activations(each.model.graph), weights=False)
                    if self.options.tune
                    else each.emulated()
                )
                for each in (new, old)
            )
        except RunError:
            return False

        is_narrower = sum(len(kept.tensors) for kept in new.scales.fp16) < sum(len(k.tensors) for k in old.scales.fp16)
        return new_loss < old_loss * (_NO_WORSE if is_narrower else _CLEARLY_BETTER)

    def quantise(
        self,
        model: Model,
        file: ModelFile,
        placement: Placement | None,
        io_map: IoMap,
        *,
        twins: Mapping[Tensor, Tensor],
        tied: Sequence[tuple[Tensor, Tensor]] = (),
        cache_path: PurePath | None,
    ) -> Quantised:
        """`file` is `model`, whose tensors `twins` leads to from the prepared graph's. `tied` ones get equal scales."""
        graph, options, feeds = model.graph, self.options, mapped(self.feeds, io_map.map_feed)
        samples = self.aside or self.feeds or [self.given.made_up_input()]
        kept = self.given.kept(graph)
        moved = self.given.moved(graph, kept, samples[0], (file, io_map.map_feed(samples[0])))
        ranges = {twins.get(x, x): span for x, span in self._ranges.items()}
        later = {x.name: x for x in activations(graph) if x not in ranges} if feeds else {}
        ranges |= {later[name]: span for name, span in observe(file, feeds, later).items()}
        by_hand = {twins.get(x, x): _BY_HAND for x in self._by_hand}

        def untuned(in_half: Iterable[Tensor] = ()) -> Scheme:
            reasons = dict.fromkeys(in_half, _FOR_THE_LIMIT) | by_hand
            constraints = Constraints(placement, self.target.version, reasons, tied)
            return Scheme(model, calibrate(graph, constraints, kept, moved, ranges if feeds else None), options.qdq)

        def finished(scheme: Scheme) -> Scheme:
            finite = {x for x, (low, high) in ranges.items() if max(-low, high) <= FP16_MAX}
            return scheme.tuned_on(feeds, finite) if options.tune else scheme

        first = untuned()
        if not first.scales.values and (lost := next((k for k in first.scales.fp16 if k.reason == UNBOUNDED), None)):
            raise InputError(f"--int8 found no scale: {lost.tensors[0]!r} is not finite in FP16. Check --load-inputs.")
        scheme, emulation = finished(first), None
        if options.verify or options.max_error:
            try:
                judge = self._judge(graph, file, io_map, samples)
                outputs = judge.errors(scheme.emulated())
                if options.max_error and _worst(outputs) > options.max_error:
                    steps = self._steps(first, file, placement, spread(feeds, REMEMBERED))

                    def attempt(count: int) -> tuple[tuple[Scheme, tuple[OutputError, ...]], float]:
                        trial = finished(untuned(x for step in steps[:count] for x in step.tensors))
                        errors = judge.errors(trial.emulated())
                        return (trial, errors), _worst(errors)

                    start, trials = ((scheme, outputs), _worst(outputs)), _TUNED_TRIALS if options.tune else _TRIALS
                    scheme, outputs = mixed.fewest(steps, options.max_error, start, attempt, trials)
                rounded = scheme.rounded(to_proto(scheme.model))
                layers = emulate.worst_layers(graph, scheme.steps, file, rounded, io_map.map_feed(samples[0]))
                emulation = Emulation(
                    samples=len(samples),
                    real_inputs=bool(feeds),
                    held_out=bool(self.aside),
                    outputs=outputs,
                    worst_layers=layers,
                )
            except RunError as error:
                if options.max_error:
                    raise InputError(
                        f"--max-error needs a model that runs on the CPU ({error}): use --keep-fp16."
                    ) from error
                self.notices.append(f"INT8 was not emulated, since the model does not run on the CPU: {error}")
        calibration = replace(self._described(scheme, graph, placement, cache_path), emulation=emulation)
        written = scheme.written() if scheme.tuned or scheme.qdq else file
        return Quantised(written, scheme.emulated() if options.save_emulation else written, calibration)

    def _judge(self, graph: Graph, file: ModelFile, io_map: IoMap, samples: Sequence[Feed]) -> Judge:
        progress("Emulating INT8")
        if tensors := before_selection(graph, file):
            return Judge(file, mapped(samples, io_map.map_feed), tensors=tensors)
        return Judge(self.given.reference, samples, io_map=io_map, source=self.given.quantised)

    def _steps(
        self, scheme: Scheme, file: ModelFile, placement: Placement | None, feeds: Sequence[Feed]
    ) -> list[mixed.Step]:
        graph = scheme.model.graph
        judge = Judge(file, feeds, tensors=before_selection(graph, file))
        costs: dict[Node, float] = {node: work.macs(node) for node in graph.nodes}
        if placement and self.dla:
            costs = {
                node: ms.fp16 - ms.int8 for node, ms in precision.timed(graph, placement, self.dla, ()).layers.items()
            }
        scaled = dict.fromkeys(x for x in activations(graph) if x.name in scheme.scales.values)
        return mixed.ranked(graph, scaled, costs, lambda unit: judge.loss(scheme.rounded_at(file, unit, weights=True)))

    def _described(
        self, scheme: Scheme, graph: Graph, placement: Placement | None, path: PurePath | None
    ) -> Calibration:
        scales, options = scheme.scales, self.options
        layers = placement.on("dla") if placement else explicit.weighted_layers(graph)
        in_half = sum(work.operations(node) for node in layers if not scheme.is_narrow(node))
        fp16_ms = None
        if placement and self.dla:
            wide = {x for x in activations(graph) if x.name not in scales.values}
            mixed_ms, narrow_ms = (
                precision.timed(graph, placement, self.dla, each).estimate.int8 for each in (wide, ())
            )
            fp16_ms = mixed_ms - narrow_ms
        return Calibration(
            cache=str(path) if path and not scheme.qdq else None,
            text="" if scheme.qdq else cache.render(scales.values, self.target.version),
            scales=scales.values,
            sources=scales.sources,
            widened=scales.widened,
            fp16=scales.fp16,
            emulation=None,
            samples=len(self.feeds),
            equalised=self._equalised,
            tuned=scheme.tuned,
            qdq=scheme.qdq,
            fp16_share=in_half / max(sum(map(work.operations, layers)), 1),
            fp16_ms=fp16_ms,
            max_error=options.max_error,
            saved_emulation=None if options.save_emulation is None else str(options.save_emulation),
        )


def _worst(outputs: Iterable[OutputError]) -> float:
    return max((output.error for output in outputs), default=0)


def _require_usable(target: Target, options: Options, has_samples: bool) -> None:
    is_dla, version = isinstance(target, DlaTarget), target.version
    if (options.tune or options.max_error) and not has_samples:
        raise InputError(f"{'--tune' if options.tune else '--max-error'} needs real samples: give --load-inputs.")
    if not options.qdq:
        if version >= STRONGLY_TYPED_SINCE:
            raise InputError(f"--int8 writes a calibration cache, which TensorRT {version} no longer reads. Add --qdq.")
        if not is_dla:
            raise InputError("--int8 writes a calibration cache for DLA. For the GPU, add --qdq.")
    elif is_dla and version < STRONGLY_TYPED_SINCE:
        raise InputError(
            f"Under TensorRT {version}, DLA takes no Q/DQ nodes. Drop --qdq for a cache, or give --target tensorrt."
        )
    elif options.fp16 and version < _FLOAT16_QDQ_SINCE:
        raise InputError(f"TensorRT {version} takes no Q/DQ nodes on float16. Give --fp16 to trtexec, and not here.")
