"""The HTML report: one file that needs no network."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import PurePath
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from rewriter.phrases import by_count, counted, sample
from rewriter.report import deployment, plan, speed, wording
from rewriter.report.console import printable
from rewriter.results.plan import Plan
from rewriter.results.report import Layer, Prediction, Report
from rewriter.results.verification import Comparison


class Stretch(NamedTuple):
    """Layers that follow one another on one device."""

    kind: str
    loadable: int | None
    start: int
    layers: int
    macs: int
    ms: float  # estimated, in FP16
    span: str


def render(result: Report | Comparison | Plan) -> str:
    environment = Environment(
        loader=PackageLoader("rewriter.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.globals.update(wording=wording, speed=speed, counted=counted, by_count=by_count, sample=sample)
    if isinstance(result, Comparison):
        return environment.get_template("comparison.html.j2").render(comparison=result)
    if isinstance(result, Plan):
        return environment.get_template("plan.html.j2").render(
            plan=result, figures=plan, title=PurePath(result.source).name
        )
    sides = {"before": result.before, "after": result.after}
    return environment.get_template("report.html.j2").render(
        report=result,
        comparison=result.verification,
        board=deployment.rows(result),
        title=PurePath(result.source or "model").name,
        stretches={side: list(_stretches(result, prediction)) for side, prediction in sides.items()},
        loadables=list(_loadables(result.after)),
        rows={side: list(_rows(result, side, prediction)) for side, prediction in sides.items()},
    )


def _shown(prediction: Prediction) -> list[Layer]:
    return [layer for layer in prediction.nodes if layer.device != "constant"]


def _kind(report: Report, layer: Layer) -> str:
    if not wording.is_dla(report):
        return layer.verdict
    return "pinned" if layer.device == "gpu" and layer.verdict == "taken" else layer.device


def _stretch(kind: str, loadable: int | None, start: int, layers: list[Layer]) -> Stretch:
    span = layers[0].name if len(layers) == 1 else f"{layers[0].name} to {layers[-1].name}"
    ms = sum(layer.ms.fp16 for layer in layers if layer.ms)
    return Stretch(kind, loadable, start, len(layers), sum(layer.macs for layer in layers), ms, span)


def _stretches(report: Report, prediction: Prediction) -> Iterator[Stretch]:
    start = 0
    for (kind, loadable), layers in groupby(_shown(prediction), lambda layer: (_kind(report, layer), layer.loadable)):
        yield (stretch := _stretch(kind, loadable, start, list(layers)))
        start += stretch.layers


def _loadables(prediction: Prediction) -> Iterator[Stretch]:
    on_dla = sorted((layer for layer in prediction.nodes if layer.loadable), key=lambda layer: layer.loadable or 0)
    for number, layers in groupby(on_dla, lambda layer: layer.loadable):
        yield _stretch("dla", number, 0, list(layers))


def _rows(report: Report, side: str, prediction: Prediction) -> Iterator[list[str]]:
    """Yields the rows of the node table: name, type, kind, place, reason and rewrite."""
    rewrite_notes = {
        name: f"Not rewritten: {left.declined}" for left in report.left if left.declined for name in left.nodes
    }
    if side == "before":
        for item in report.rewrites:
            size = f", into {counted(item.layers, 'layer')}" if item.layers else ""
            rewrite_notes[item.node] = wording.means(item) + size
    for layer in _shown(prediction):
        time = f", {layer.ms.at(wording.is_int8(report)):.2g} ms" if layer.ms else ""
        uncertain = ", uncertain" if layer.tier == "C" else ""
        place = f"loadable {layer.loadable}{uncertain}{time}" if layer.loadable else ""
        reason = ". ".join(filter(None, (layer.reason, layer.remedy)))
        rewrite = rewrite_notes.get(layer.name) or (f"from {layer.origin}" if layer.origin else "")
        yield [printable(cell) for cell in (layer.name, layer.op, _kind(report, layer), place, reason, rewrite)]
