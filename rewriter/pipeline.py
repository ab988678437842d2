"""Load, prepare, rewrite, place: the steps that `rewrite` and `check` share."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Literal, TypeAlias

from onnx import ModelProto

from operators.base import Graph
from rewriter import selection
from rewriter.driver.policy import Policy
from rewriter.driver.run import run
from rewriter.model.load import ModelFile, load
from rewriter.model.names import assign_names
from rewriter.model.prepare import Model, prepare
from rewriter.report import findings
from rewriter.results import Prediction, Report
from rewriter.targets.dla import DlaTarget
from rewriter.targets.placement import place
from rewriter.targets.tensorrt import TensorRtTarget

StrPath: TypeAlias = str | PathLike[str]
Target: TypeAlias = DlaTarget | TensorRtTarget

progress = logging.getLogger("rewriter").info


@dataclass(frozen=True, kw_only=True)
class Request:
    """What decides the result."""

    source: StrPath | ModelProto
    target: Target
    version_assumed: bool
    input_shapes: Mapping[str, Sequence[int]]
    exact: bool
    all_dla: bool
    only: Iterable[str]
    skip: Iterable[str]


@dataclass(frozen=True)
class Plan:
    """A rewritten model, not yet verified or written."""

    original: ModelFile
    model: Model
    report: Report


def plan(request: Request, kind: Literal["rewrite", "check"]) -> Plan:
    target = request.target
    progress("Loading")
    original = load(request.source)
    policy = _policy(request, original)
    progress("Preparing")
    model = prepare(
        original,
        input_shapes=request.input_shapes,
        static=isinstance(target, DlaTarget),
        keep_functions=target.keeps_functions,
    )
    before, old_layers = _predict(model.graph, target, pin=False)
    progress("Rewriting")
    outcome = run(model.graph, target, policy, target.opset_for(model.opset))
    assign_names(outcome.graph)
    after, new_layers = _predict(outcome.graph, target, pin=True)
    report = Report(
        kind=kind,
        passed=True,
        failures={},
        source=original.path and str(original.path),
        output=None,
        target=target.name,
        trt_version=str(target.version),
        version_assumed=request.version_assumed,
        before=before,
        after=after,
        rewrites=findings.rewrites(old_layers, new_layers),
        approximations=findings.approximations(outcome.graph),
        left=findings.leftovers(new_layers, outcome),
        notices=tuple(model.notices),
    )
    return Plan(original, model.with_graph(outcome.graph), report)


def _policy(request: Request, original: ModelFile) -> Policy:
    if not (request.only or request.skip):
        return Policy(request.exact, request.all_dla)
    nodes = list(selection.all_nodes(original.proto))
    types = selection.operator_names() | {node.op_type for node in nodes}
    labels = {node.name or next(filter(None, node.output), "") for node in nodes}
    return Policy(
        request.exact,
        request.all_dla,
        selection.resolve(request.only, types, "--only: there is no operator", "`onnx-rewrite ops` lists them."),
        selection.resolve(
            request.skip, types | labels, "--skip: there is no operator or node", "An HTML report lists the nodes."
        ),
    )


def _predict(graph: Graph, target: Target, pin: bool) -> tuple[Prediction, findings.Layers]:
    if isinstance(target, DlaTarget):
        return findings.predict_dla(place(graph, target, pin), graph)
    return findings.predict_parser(graph, target)
