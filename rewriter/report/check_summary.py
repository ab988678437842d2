"""What `check` prints: what is refused, the choices side by side, and one recommendation."""

import math
from collections.abc import Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rewriter.phrases import by_count, counted, sample
from rewriter.report import deployment, speed, terminal, wording
from rewriter.report.console import Row, console, ruled_table, show_line, show_rows, show_table, text
from rewriter.results.report import Layer, Report
from rewriter.results.timing import ByPrecision

_SCREEN_LINES, _MOST_KINDS = 24, 4
_SHORT_LIST = 3  # so many reasons are always shown


def show_check(report: Report, command: str | None, verbose: bool = False) -> None:
    """`command` carries out the recommendation. Unless `verbose` is set, long lists give way to their totals."""
    out = console()
    fewest = 0 if len(_refused(report)) > _SHORT_LIST else 1
    for most in (None,) if verbose else (None, *range(_SHORT_LIST, fewest - 1, -1)):
        with out.capture() as captured:
            _show(out, report, command, verbose, most)
        widths = (Text.from_ansi(line).cell_len for line in captured.get().splitlines())
        if sum(math.ceil(width / out.width) or 1 for width in widths) <= _SCREEN_LINES:
            break
    _show(out, report, command, verbose, most)


def _show(out: Console, report: Report, command: str | None, verbose: bool, most: int | None) -> None:
    """`most` limits the reasons that are given for what is left. With None, all lists are in full."""
    if verbose or not report.choices:
        terminal.show_head(out, report, after="rewritten")
    else:
        terminal.show_title(out, report)
    groups, rows = _refused(report), list[Row]()
    if groups and (most is None or len(groups) <= _SHORT_LIST):
        show_table(out, _refused_table(groups))
        out.print()
    elif groups:
        kinds = by_count((op for (op, _, _), names in groups.items() for _ in names), _MOST_KINDS)
        rows.append(("Refused", "yellow", f"{kinds}. --verbose says why."))
    rows += [(heading, "", line) for heading, line in deployment.rows(report)]
    if most is None:
        rows += [*terminal.approximations(report), *_left(report)]
    else:
        inexact = ", ".join(used.operator for used in report.approximations)
        rows += [("Approximate", "", inexact)] if inexact else []
        rows += terminal.left_in_brief(report, most)
    failures = {check: why for check, why in report.failures.items() if check != "build"}
    as_it_is = f"As it is, the model {wording.outlook(report, report.before)}."
    as_it_is = failures.pop("placement") if report.before.refused_layers else as_it_is
    if most == 0 and report.notices:
        rows.append(("Note", "blue", f"--verbose shows {counted(len(report.notices), 'note')}."))
    else:
        rows += terminal.notices(report)
    rows += terminal.build(report)
    if rows := [*rows, *(("Would fail", "red", why) for why in failures.values())]:
        show_rows(out, rows)
        out.print()

    show_line(out, as_it_is, "bold red" if report.before.refused_layers else "bold green")
    if report.choices:
        _show_choices(out, report)
        show_line(out, report.advice, "bold")
        if command and not failures:
            show_line(out, f"  {command}", "cyan")
    elif wording.is_changed(report) and not failures:
        terminal.show_command(out, f"Rewritten, it {wording.outlook(report, report.after)}:", command)


def _show_choices(out: Console, report: Report) -> None:
    def both(ms: ByPrecision) -> str:
        return " / ".join(speed.milliseconds(max(each, 0)) for each in (ms.fp16, ms.int8))

    table = Table("", box=None, header_style="dim", pad_edge=False, padding=(0, 0, 0, 2))
    for name in ("GPU layers", "loadables", "latency, ms", "if GPU busy", "GPU ms freed"):
        table.add_column(name, justify="right")
    for each in report.choices:
        times = map(both, (each.latency, each.busy_latency, each.freed_ms))
        style = "bold" if each.recommended else ""
        table.add_row(Text(each.name), f"{each.gpu_layers:,}", str(each.loadables), *times, style=style)
    show_table(out, table)
    show_line(out, f"Times are estimates for FP16 / INT8, with DLA at {speed.clock(report)}.", "dim")
    out.print()


def _left(report: Report) -> Iterator[Row]:
    for left in report.left:
        yield "Left", "yellow", f"{by_count(left.ops)} ({sample(left.nodes)}): {wording.why_left(left)}"


def _refused(report: Report) -> dict[tuple[str, str, str], list[str]]:
    """Returns the original's refused layers, by their type, the reason, and what became of them."""
    rewrites = {item.node: item for item in report.rewrites}
    edge = {layer.name for layer in report.after.nodes if layer.device == "edge"}
    left = {name for group in report.left for name in group.nodes}

    def fate(layer: Layer) -> str:
        if layer.name not in left and (item := rewrites.get(layer.name)):
            return wording.means(item)
        return "an edge layer" if layer.name in edge else "no"

    groups: dict[tuple[str, str, str], list[str]] = {}
    for layer in report.before.nodes:
        if layer.device == "gpu" and layer.verdict != "taken":
            groups.setdefault((layer.op, layer.reason, fate(layer)), []).append(layer.name)
    return groups


def _refused_table(groups: dict[tuple[str, str, str], list[str]]) -> Table:
    table = ruled_table()
    table.add_column("", justify="right")
    for heading in ("refused", "why", "rewritten"):
        table.add_column(heading, overflow="fold")
    for (op, reason, outcome), names in sorted(groups.items(), key=lambda group: -len(group[1])):
        example = f"{names[0]}, ..." if len(names) > 1 else names[0]
        why = text(reason).append("\n").append(text(example, "dim"))
        table.add_row(f"{len(names):,}", text(op), why, text(outcome, "yellow" if outcome == "no" else "green"))
    return table
