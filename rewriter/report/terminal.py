"""The summary of a rewrite, which fits one screen, and the rows that `check` shares with it."""

import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rewriter.phrases import by_count
from rewriter.report import deployment, speed, wording
from rewriter.report.console import Row, console, grid, show_line, show_rows
from rewriter.results.report import Part, Report

_MOST_KINDS, _MOST_GROUPS, _MOST_NOTICES = 6, 5, 6
_MOST_LINES = 14  # the figures and the command take the other 10 lines of a 24-line screen


def show_rewrite(report: Report, retry: str | None = None) -> None:
    """Prints the summary of a rewrite. `retry` is a command that may get past a failed check."""
    out = console()
    show_head(out, report)
    for groups in range(_MOST_GROUPS, 0, -1):  # drop reasons until it fits, since `check` shows them all
        rows = [*_changes(report), *left_in_brief(report, groups), *notices(report)]
        rows += [*_time(report), *_numbers(report), *build(report)]
        said = {line for _, _, line in rows}
        rows += [("Failed", "red", line) for line in report.failures.values() if line not in said]
        if len(out.render_lines(grid(rows))) <= _MOST_LINES:
            break
    show_rows(out, rows)
    out.print()
    if report.passed:
        show_line(out, f"Wrote {report.output}, which {wording.outlook(report, report.after)}.", "bold green")
        needed = " and ".join(
            filter(None, (report.weights, report.int8.cache if report.int8 and report.int8.scales else None))
        )
        parts = report.split.parts if report.split else {}
        if report.header:
            show_line(out, f"Wrote {report.header}, which packs and unpacks its buffers for cuDLA.")
        if report.app:
            readme = PurePath(report.app, "README.md")
            show_line(out, f"Wrote a C project for cuDLA, which was not run on hardware. See {readme}.")
        if report.kit:
            show_line(out, f"To test it, run {report.kit}/run.sh on the board, and `onnx-rewrite kit compare` here.")
        show_command(out, f"Build it on the board{_in_the_same_folder(needed)}:", _build_command(report))
        for role, part in parts.items():
            beside = _in_the_same_folder(part.weights)
            lead = f"Wrote {part.output}, which runs {'before' if role == 'head' else 'after'} it. Build it{beside}:"
            show_command(out, lead, _build_command(part))
    else:
        show_line(out, "No model was written.", "bold red")
        show_command(out, "To leave the nodes at fault as they are:", retry)


def _in_the_same_folder(files: str | None) -> str:
    return f", with {files} in the same folder" if files else ""


def _build_command(built: Report | Part) -> str | None:
    return shlex.join(["sh", built.script]) if built.script else built.trtexec


def show_title(out: Console, report: Report) -> None:
    if fallback := wording.without_int8(report):
        show_line(out, fallback, "bold yellow")
    show_line(out, f"{report.source} for {wording.target(report)}", "bold")


def show_head(out: Console, report: Report, after: str = "after") -> None:
    show_title(out, report)
    names, old, new = zip(*wording.figures(report), strict=True)
    table = Table("", box=None, header_style="dim", pad_edge=False)
    for name in names:
        table.add_column(name, justify="right")
    table.add_row(Text("before", "bold"), *old)
    table.add_row(Text(after, "bold"), *new, style="bold")
    out.print("", table, "", sep="\n")


def show_command(out: Console, lead: str, command: str | None) -> None:
    if command:
        show_line(out, lead)
        show_line(out, f"  {command}", "cyan")  # never broken into lines, so that it can be pasted


def _changes(report: Report) -> Iterator[Row]:
    yield "Rewritten", "", wording.kinds(report.rewrites, _MOST_KINDS)
    yield from approximations(report)
    yield from ((heading, "", line) for heading, line in deployment.rows(report))


def approximations(report: Report) -> Iterator[Row]:
    if used := report.approximations:
        yield "Approximate", "", f"{', '.join(each.operator for each in used)}: {wording.accuracy(used)}"


def left_in_brief(report: Report, most: int) -> Iterator[Row]:
    groups = wording.by_cause(report.left)
    for left in groups[:most]:
        name = f" ({left.nodes[0]})" if len(left.nodes) == 1 else ""
        yield "Left", "yellow", f"{by_count(left.ops, _MOST_KINDS)}{name}: {wording.why_left(left)}"
    if rest := sum((Counter(left.ops) for left in groups[most:]), Counter[str]()):
        yield "Left", "yellow", f"{by_count(rest, _MOST_KINDS)}: `check --verbose` says why."


def notices(report: Report) -> Iterator[Row]:
    for notice in report.notices[:_MOST_NOTICES]:
        yield "Note", "blue", notice
    if rest := report.notices[_MOST_NOTICES:]:
        yield "Note", "blue", f"A --report lists {len(rest):,} more."


def _time(report: Report) -> Iterator[Row]:
    if estimate := speed.summary(report):
        yield "Time", "", estimate


def _numbers(report: Report) -> Iterator[Row]:
    if comparison := report.verification:
        style = {"passed": "green", "failed": "red"}.get(comparison.status, "yellow")
        yield "Numbers", style, comparison.summary
        for warning in comparison.warnings:
            yield "Warning", "yellow", warning
    else:
        yield "Numbers", "yellow", "Not verified: --no-verify is set."


def build(report: Report) -> Iterator[Row]:
    if build := report.build:
        style = "green" if build.built else "red"
        yield "Build", style, build.summary
        for problem in build.problems[:_MOST_GROUPS]:
            yield "Build", style, f"{problem.op} {problem.node}: {problem.message}" if problem.node else problem.message
