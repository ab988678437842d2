"""Formats time estimates for the terminal and the HTML report."""

from collections import defaultdict
from typing import NamedTuple

from rewriter.report import wording
from rewriter.results.report import Report
from rewriter.results.timing import Estimate, Timing

_NOTABLE_INT8_SPEEDUP = 2.5
_NOTABLE_SHARE = 0.1  # of DLA's time
_MOST_EXPENSES = 3


class Expense(NamedTuple):
    """The estimated time spent on the original's nodes of one kind, or on something that the result adds."""

    kind: str
    nodes: int
    rewritten: bool
    ms: float
    share: float


def milliseconds(ms: float) -> str:
    return f"{ms:,.0f}" if ms >= 9.95 else f"{round(ms, 6):.2g}"  # a difference of equal sums is 0


def percent(share: float) -> str:
    """Returns the share as a percentage, without rounding it to 0% or 100%."""
    return f"{min(max(share, 0.01), 0.99) if 0 < share < 1 else share:.0%}"


def _with_range(estimate: Estimate, int8: bool) -> str:
    """Returns the estimate that --max-ms limits, and its range."""
    middle, low, high = (milliseconds(ms.at(int8)) for ms in (estimate, estimate.low, estimate.high))
    return f"{middle} ms ({low} to {high})"


def clock(report: Report) -> str:
    assert report.after.ms is not None
    assumed = " assumed; see --module" if report.clock_assumed else ""
    module = f" ({report.module}{assumed})" if report.module else ""
    return f"{report.after.ms.mhz:.0f} MHz{module}"


def summary(report: Report) -> str:
    """Returns the sentences on the estimated time, or "" if nothing runs on DLA."""
    if not (report.after.loadables and (ms := report.after.ms)):
        return ""
    int8, gain = wording.is_int8(report), ms.fp16 / ms.int8
    said = [f"Estimated {_with_range(ms, int8)} in {'INT8' if int8 else 'FP16'} on DLA at {clock(report)}."]
    if not int8 and gain >= _NOTABLE_INT8_SPEEDUP:
        said.append(f"INT8 would be {gain:.0f} times faster, at {milliseconds(ms.int8)} ms.")
    said.append(f"DLA does {percent(report.after.dla_share)} of the work{_left_to_the_gpu(report)}.")
    slow = [each for each in expenses(report) if each.rewritten and each.share >= _NOTABLE_SHARE][:_MOST_EXPENSES]
    if slow:
        shares = ", ".join(f"{each.kind} {percent(each.share)}" for each in slow)
        said.append(f"Much of DLA's time goes to rewritten layers: {shares}.")
    return " ".join(said)


def _left_to_the_gpu(report: Report) -> str:
    if not (report.gpu_ms and report.after.gpu_ms):
        return ""
    left, whole = (milliseconds(ms.at(wording.is_int8(report))) for ms in (report.after.gpu_ms, report.gpu_ms))
    return f", and the GPU's time goes from {whole} to {left} ms"


def expenses(report: Report) -> list[Expense]:
    """Returns the result's time by kind of node, at the requested precision, the slowest first."""
    if not (report.after.loadables and (total := report.after.ms)):
        return []
    int8, kinds = wording.is_int8(report), {item.node: item.form or item.op for item in report.rewrites}
    original = {layer.name: layer.op for layer in report.before.nodes}
    times, nodes = defaultdict[tuple[str, bool], float](float), defaultdict[tuple[str, bool], set[str]](set)
    for layer in report.after.nodes:
        if not (layer.ms and layer.ms.at(int8)):
            continue
        source = layer.origin or layer.name
        if source in kinds:
            key, name = (kinds[source], True), source
        elif original.get(source) == layer.op:
            key, name = (layer.op, False), source
        else:  # such as a Scale layer that INT8 put beside an unchanged node
            key, name = (f"Added {'Scale' if layer.op == 'BatchNormalization' else layer.op} layers", False), layer.name
        times[key] += layer.ms.at(int8)
        nodes[key].add(name)
    rows = [(kind, len(nodes[kind, changed]), changed, ms) for (kind, changed), ms in times.items()]
    rows.append(("Loadable launches and transfers", len(total.loadables), False, sum(total.loadables)))
    return sorted((Expense(*row, row[-1] / total.at(int8)) for row in rows), key=lambda each: -each.ms)


def against_estimate(timing: Timing) -> str:
    estimated = (
        f"{milliseconds(timing.estimated)} ms ({milliseconds(timing.low)} to {milliseconds(timing.high)}) "
        f"at {timing.mhz:.0f} MHz"
    )
    if timing.measured is None:
        return f"DLA's part is estimated at {estimated}."
    return f"Measured {timing.measured:.3g} ms, GPU layers included. DLA's part was estimated at {estimated}."
