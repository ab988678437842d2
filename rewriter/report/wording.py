"""The sentences and figures that the terminal and the HTML page share."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rewriter.phrases import by_count, counted
from rewriter.results.report import Approximation, Leftover, Prediction, Report, Rewrite
from rewriter.targets.chips import CHIPS
from rewriter.targets.version import Version

_DEVICES = {name: f"{chip.title}'s DLA" for name, chip in CHIPS.items()}


def is_dla(report: Report) -> bool:
    return report.target in _DEVICES


def is_int8(report: Report) -> bool:
    """Returns whether the result has scales, which it lacks if --int8 ended as plain FP16."""
    return bool(report.int8 and report.int8.scales)


def is_changed(report: Report) -> bool:
    """Returns whether a rewrite gives more than `trtexec` would make of the model as it is."""
    asked = report.edits or report.int8 or report.split or report.dla_io or report.after.pinned
    return bool(report.rewrites or asked or report.options["fp16"] or report.options["deepstream"])


def without_int8(report: Report) -> str:
    """Returns the sentence that opens a summary if --int8 ended as plain FP16; otherwise it is empty."""
    if not report.int8 or report.int8.scales:
        return ""
    precision = "plain FP16" if is_dla(report) or report.options["fp16"] else "the float model"
    return " ".join(f"The result is {precision} despite --int8, because {kept.reason}." for kept in report.int8.fp16)


def target(report: Report) -> str:
    name = f"{_DEVICES[report.target]} with TensorRT" if is_dla(report) else "TensorRT"
    assumed = " (assumed; see --jetpack)" if report.version_assumed else ""
    return f"{name} {report.trt_version}{assumed}"


def figures(report: Report) -> list[tuple[str, str, str]]:
    """Returns each figure's name, and its value before and after."""
    dla = {"GPU layers": "gpu_layers", "loadables": "loadables", "edge layers": "edge_layers", "uncertain": "doubtful"}
    fields = (dla if is_dla(report) else {"refused layers": "refused_layers"}) | {"all layers": "layers"}
    rows = [
        (name, f"{getattr(report.before, key):,}", f"{getattr(report.after, key):,}") for name, key in fields.items()
    ]
    if report.before.macs or report.after.macs:
        rows.append(("MACs", magnitude(report.before.macs), magnitude(report.after.macs)))
    return rows


def magnitude(number: int) -> str:
    for size, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g} {prefix}"
    return str(number)


def outlook(report: Report, prediction: Prediction) -> str:
    """Returns a phrase that says where the model is expected to run."""
    if refused := prediction.unparsed_layers if is_dla(report) else prediction.refused_layers:
        return f"has {counted(refused, 'layer')} that TensorRT {report.trt_version} is not expected to take"
    if not is_dla(report):
        return f"is expected to parse in TensorRT {report.trt_version}"
    if not prediction.loadables:
        return "has no layer that is expected to run on DLA"
    if not Version.parse(report.trt_version).has_dla:
        return f"suits DLA, but TensorRT {report.trt_version} is documented to have none"
    pieces = f"is expected to run on DLA in {counted(prediction.loadables, 'loadable')}"
    return f"{pieces}, with {counted(prediction.gpu_layers, 'layer')} on the GPU" if prediction.gpu_layers else pieces


def kinds(rewrites: Iterable[Rewrite], most: int | None = None) -> str:
    """Returns the rewritten nodes as counts by type. A spelled-out operator counts once."""
    # Of a spelled-out operator's nodes, only the one that its layers are named after has any.
    return by_count((item.form or item.op for item in rewrites if item.layers or not item.form), most) or "nothing"


def means(rewrite: Rewrite) -> str:
    """Returns a phrase that says how a node was rewritten."""
    if rewrite.form:
        return f"as part of {rewrite.form}"
    if rewrite.operators:
        return f"by {rewrite.operators[0]}"
    if rewrite.op == "Gradient":
        return "as its backward pass"
    return "in another form" if rewrite.layers else "no longer needed"


def accuracy(used: Sequence[Approximation]) -> str:
    fp32, fp16 = max(each.fp32_error for each in used), max(each.fp16_error for each in used)
    return f"the error is up to {fp32:.0e}, or {fp16:.0e} in FP16."


def why_left(left: Leftover) -> str:
    declined = left.declined if left.declined != left.reason else ""
    remedy = f"Remedy: {left.remedy}" if left.remedy else ""
    parts = (left.reason, f"Not rewritten: {declined}" if declined else "", remedy)
    return ". ".join(part.rstrip(".") for part in parts if part) + "."


def by_cause(groups: Iterable[Leftover]) -> list[Leftover]:
    """Returns the groups merged by cause and remedy, for a summary. A merged group gives only that cause."""
    alike: dict[tuple[str, str], list[Leftover]] = {}
    for left in groups:
        alike.setdefault((left.declined or left.reason, left.remedy), []).append(left)
    return [parts[0] if len(parts) == 1 else _merged(parts) for parts in alike.values()]


def _merged(parts: Sequence[Leftover]) -> Leftover:
    ops = sum((Counter(part.ops) for part in parts), Counter[str]())
    nodes = tuple(name for part in parts for name in part.nodes)
    return replace(parts[0], ops=ops, nodes=nodes, reason=parts[0].declined or parts[0].reason)
