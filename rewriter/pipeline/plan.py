"""Load, prepare, rewrite, place: the steps that `rewrite` and `check` share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from onnx import helper

from operators.ir.decline import WeightDecline
from rewriter.driver import selection
from rewriter.driver.growth import BUDGET_KEY, budget_for
from rewriter.driver.policy import Outcome, Policy
from rewriter.driver.run import run
from rewriter.model.file import Model, ModelFile
from rewriter.model.load import ModelSource, load
from rewriter.model.names import assign_names
from rewriter.model.prepare import prepare
from rewriter.options import Options
from rewriter.own_operators import registry_with, with_references
from rewriter.pipeline import assess, choices, evidence, time_budget
from rewriter.pipeline.board import Board
from rewriter.progress import progress
from rewriter.report import findings, notices
from rewriter.report.findings import Assessment
from rewriter.results.report import Report
from rewriter.runtime import probe
from rewriter.runtime.feeds import Feed
from rewriter.runtime.inputs import load_inputs, notices_of
from rewriter.runtime.pictures import Preprocessing
from rewriter.targets.dla import DlaTarget
from rewriter.targets.placement import Placement
from rewriter.targets.select import Target, target_of
from rewriter.verify.pair import Pair


@dataclass(frozen=True)
class Plan:
    """A rewritten model, not yet verified or written."""

    options: Options
    original: ModelFile
    prepared: Model
    model: Model
    input_shapes: Mapping[str, Sequence[int]]  # as given or pinned
    feeds: Sequence[Feed] | None
    placement: Placement | None  # for a DLA target
    board: Board
    before: Assessment
    policy: Policy
    report: Report

    def pair(self, result: ModelFile) -> Pair:
        """The result beside what it must equal."""
        truth, io_map = probe.resized(self.board.reference(self.original), self.input_shapes), self.board.io_map
        return Pair(truth, result, io_map.map_feed, io_map.map_outputs) if io_map else Pair(truth, result)


def plan(source: ModelSource, options: Options, kind: Literal["rewrite", "check"]) -> Plan:
    registry = registry_with(options.operators)
    progress("Loading")
    original = with_references(load(source), registry)
    target = target_of(options, str(original.proto.producer_name))
    board, is_dla = Board(target, options), isinstance(target, DlaTarget)
    progress("Preparing")
    prepared = prepare(
        original,
        input_shapes=options.input_shapes,
        static=is_dla,
        keep_functions=target.keeps_functions,
        registry=registry,
    )
    # Without the types of a plugin's results, nothing behind it could be rounded as a device would.
    hosted = (
        y for node in prepared.graph.nodes if node.source and original.host_operator(node.source) for y in node.writes
    )
    original = probe.with_types(
        original, (helper.make_tensor_value_info(y.name, y.dtype, None) for y in hosted if y.dtype)
    )
    only, skip = selection.narrowing(options.only, options.skip, original.proto, prepared.graph, registry)
    shapes = {**options.input_shapes, **{x.name: x.dims for x in prepared.graph.inputs if x.is_static}}
    pictures = Preprocessing.of(options)
    feeds = None if options.load_inputs is None else load_inputs(options.load_inputs, original, shapes, pictures)
    before = assess.as_it_is(prepared, target, registry)
    prepared = board.before_rewrite(prepared, feeds or ())
    observed = evidence.gather(prepared.graph, board.reference(original), feeds or ()) if is_dla else set()

    progress("Rewriting")
    budget = budget_for(prepared.graph, prepared.metadata, options.lifts_budget)
    policy = Policy(
        registry, options.exact, options.all_dla, only, skip, budget, has_samples=bool(feeds), int8=options.int8
    )
    outcome = _rewritten(prepared, target, policy, options)
    model = board.after_rewrite(prepared.with_graph(outcome.graph))
    if not budget.lifted and any(isinstance(reason, WeightDecline) for reason in outcome.oversized.values()):
        model = model.with_metadata(BUDGET_KEY, str(budget.values))
    after = assess.as_rewritten(model.graph, target, before)
    forms = findings.rewritten_forms(prepared.graph, outcome.graph, policy)
    rewrites = findings.rewrites(before, after, forms)
    report = Report(
        kind=kind,
        passed=True,
        failures={},
        source=str(original.path) if original.path else None,
        output=None,
        target=target.name,
        trt_version=str(target.version),
        version_assumed=not (options.trt_version or options.jetpack),
        module=_module(target, options),
        clock_assumed=is_dla and not (options.module or options.dla_clock),
        before=before.prediction,
        after=after.prediction,
        rewrites=rewrites,
        approximations=findings.approximations(outcome.graph, registry),
        left=findings.leftovers(after, board.declined(outcome.declined), with_edges=options.dla_io),
        notices=(
            *notices_of(feeds, pictures),
            *model.notices,
            *notices.of_target(target, model.graph, after),
            *outcome.notices,
            *notices.of_growth(outcome.oversized, options, after),
            *notices.of_small_loadables(after),
            *notices.of_ranges(observed, rewrites, registry),
        ),
    )
    return Plan(options, original, prepared, model, shapes, feeds, after.placement, board, before, policy, report)


def _rewritten(prepared: Model, target: Target, policy: Policy, options: Options) -> Outcome:
    rewritten = partial(run, target=target, policy=policy, opset=target.opset_for(prepared.opset))
    if options.max_ms and isinstance(target, DlaTarget):
        return time_budget.within(options.max_ms, options.int8, prepared.graph, rewritten, target, policy)
    return rewritten(prepared.graph)


def _module(target: Target, options: Options) -> str | None:
    if options.dla_clock or not isinstance(target, DlaTarget):
        return None
    return options.module or next(iter(target.chip.modules))


def with_choices(planned: Plan) -> Report:
    report, target = planned.report, planned.board.target
    if not isinstance(target, DlaTarget):
        return report
    found = [choices.choice("as it is", report.before), choices.choice("rewritten", report.after)]
    if report.after.gpu_layers and not planned.policy.all_dla:
        progress("Trying --all-dla")
        policy = replace(planned.policy, all_dla=True, budget=replace(planned.policy.budget, lifted=True))
        graph = _rewritten(planned.prepared, target, policy, planned.options).graph
        assign_names(graph)
        lifted = choices.choice("--all-dla", assess.as_rewritten(graph, target, planned.before).prediction)
        found += [lifted] * (lifted.dla_share > found[1].dla_share)
    advice = choices.advice(found[0], found[1], found[2] if found[2:] else None, bool(report.rewrites))
    return replace(report, choices=tuple(found), advice=advice)
