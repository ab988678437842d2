"""The summary of a plan, and the figures that it shares with the HTML page."""

import shlex
from collections.abc import Iterator
from typing import NamedTuple

from rich.table import Table

from rewriter.phrases import counted
from rewriter.report import deployment
from rewriter.report.console import Row, console, show_line, show_rows, show_table, text
from rewriter.report.speed import milliseconds, percent
from rewriter.results.plan import Plan, PlannedModel

HEADINGS = ("model", "fps", "device", "form", "precision", "ms", "at worst", "GPU ms")
_BAR = 30


class Slot(NamedTuple):
    """A stretch of a device's time in one frame period."""

    name: str
    colour: int | None  # None for what is reserved
    share: float
    frames: float
    ms: float


def title(plan: Plan) -> str:
    module = f"{plan.module}{' (assumed; see --module)' if plan.clock_assumed else ''}" if plan.module else plan.target
    return f"{counted(len(plan.models), 'model')} on {module} with TensorRT {plan.trt_version}"


def cells(model: PlannedModel) -> tuple[str, ...]:
    form = "part, split" if model.form == "part" and model.sides else "whole" if model.form == "gpu" else model.form
    ms = milliseconds(model.ms) + ("*" if model.measured else "")
    times = ms, milliseconds(model.latency), milliseconds(model.gpu_ms)
    return model.name, f"{model.fps:g}", model.device, form, model.precision.upper(), *times


def devices(plan: Plan) -> list[str]:
    return [*(f"dla{core}" for core in range(plan.cores)), "gpu"]


def detail(plan: Plan, device: str) -> str:
    if device != "gpu":
        return counted(plan.loadables[device], "loadable")
    return f"with {percent(plan.gpu_reserved)} reserved" if plan.gpu_reserved else ""


def period(plan: Plan) -> float:
    """Returns the milliseconds between two frames of the slowest model."""
    return 1e3 / min((model.fps for model in plan.models), default=1)


def slots(plan: Plan, device: str) -> Iterator[Slot]:
    if device == "gpu" and plan.gpu_reserved:
        yield Slot("reserved", None, plan.gpu_reserved, 1, plan.gpu_reserved * period(plan))
    for index, model in enumerate(plan.models):
        if share := model.load[device]:
            frames = model.fps * period(plan) / 1e3 / (2 if model.device == "both" and device != "gpu" else 1)
            yield Slot(model.name, index, share, frames, share * period(plan) / frames)


def footnote(plan: Plan) -> str:
    measured = " *From a measured time." if any(model.measured for model in plan.models) else ""
    return f'Times are estimates for one frame. "At worst" adds the wait for other models on its device.{measured}'


def rows(plan: Plan) -> Iterator[Row]:
    for name in (model.name for model in plan.models if model.device == "both"):
        yield "Note", "blue", f"{name}: load its engine on each core, and alternate the frames."
    yield from (("Note", "blue", notice) for notice in plan.notices)
    for model in plan.models:
        for heading, line in deployment.rows(model.report) if model.report else ():
            if heading == "Accuracy":
                yield heading, "", f"{model.name}: {line}"
    compared = {model.name: model.report.verification for model in plan.models if model.report}
    if passed := [name for name, each in compared.items() if each and each.passed]:
        yield "Numbers", "green", f"Verified: {', '.join(passed)}."
    for name, each in compared.items():
        if each and each.status not in ("passed", "failed"):
            yield "Numbers", "yellow", f"{name}: {each.summary}"
        elif not each and (plan.script or plan.kit):
            yield "Numbers", "yellow", f"{name}: not verified, since no-verify is set."
    for name, each in compared.items():
        yield from (("Warning", "yellow", f"{name}: {warning}") for warning in (each.warnings if each else ()))
    for check, why in plan.failures.items():
        yield "Failed", "red", why if check == "fit" else f"{check.removeprefix('model ')}: {why}"
    yield from (("To fit", "yellow", remedy) for remedy in plan.remedies)


def show_plan(plan: Plan, command: str) -> None:
    """`command` writes the plan, if this run has not."""
    out = console()
    show_line(out, f"{plan.source}: {title(plan)}", "bold")
    table = Table(box=None, header_style="dim", pad_edge=False)
    for name in HEADINGS:
        table.add_column(name, justify="right" if name in ("fps", *HEADINGS[5:]) else "left", overflow="fold")
    for model in plan.models:
        table.add_row(*map(text, cells(model)))
    out.print()
    show_table(out, table)
    show_line(out, footnote(plan), "dim")
    out.print()
    for device in devices(plan):
        bar = "#" * round(min(plan.load[device], 1) * _BAR)
        show_line(out, f"{device:4}  {bar:.<{_BAR}} {percent(plan.load[device]):>4}  {detail(plan, device)}".rstrip())
    if lines := list(rows(plan)):
        out.print()
        show_rows(out, lines)
    out.print()
    if not plan.passed:
        show_line(out, "No model was written.", "bold red")
        return
    if plan.kit:
        show_line(out, f"To test it, run {plan.kit}/run.sh on the board, and `onnx-rewrite kit compare` here.")
    show_line(out, "Every frame rate is expected to hold, with at least 10% headroom.", "bold green")
    show_line(out, "Wrote the models. Build them on the board:" if plan.script else "To verify and write the models:")
    show_line(out, f"  {shlex.join(['sh', plan.script]) if plan.script else command}", "cyan")
