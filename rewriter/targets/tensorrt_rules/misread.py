"""Nodes that the parser accepts without an error, and computes differently."""

from operators.ir import Node
from operators.ir.kinds import POOLS, RECURRENT
from operators.ir.window import windows_of
from operators.tensorrt.spelling import MISREAD_DEFAULTS, is_idle_sum
from rewriter.targets.tensorrt_rules.base import Rules
from rewriter.targets.tensorrt_table import REDUCTIONS
from rewriter.targets.version import Version

GRID_SAMPLE_NAMES_SINCE = Version(11)  # misread up to 10.1 at least, and no 10.x changelog has a fix

rule = Rules()


@rule(*(op for op in REDUCTIONS if op != "ReduceSum"), until=Version(10))
def _axes_as_input(node: Node) -> object:
    return node.optional(1) and "`axes` as an input is ignored, so it would reduce every axis"


@rule("ScatterElements", "ScatterND", until=Version(10))
def _ignored_reduction(node: Node) -> object:
    return node.get("reduction", "none") != "none" and f"reduction={node['reduction']} is ignored: it would overwrite"


@rule("GridSample", until=GRID_SAMPLE_NAMES_SINCE, remedy="export at opset 16 to 19")
def _new_mode_names(node: Node) -> object:
    return node.attrs.get("mode") in ("linear", "cubic") and f"mode={node['mode']} would be read as nearest"


@rule("Resize", until=Version(10))
def _ignored_axes(node: Node) -> object:
    return "axes" in node.attrs and "`axes` is ignored"


@rule(*POOLS, remedy="give it a larger input, or a smaller window")
def _overlong_window(node: Node) -> object:
    if node.get("ceil_mode") or node["auto_pad"].startswith("SAME"):
        return None
    pairs = zip(windows_of(node, node["kernel_shape"]), (node.inputs[0].shape or ())[2:], strict=False)
    is_overlong = any(isinstance(length, int) and window.outputs(length) < 1 for window, length in pairs)
    return is_overlong and "its window is longer than its padded input, so it would give no output"


@rule("Split", until=Version(10))
def _uneven_parts(node: Node) -> object:
    if "num_outputs" not in node.attrs:
        return None
    length = node.inputs[0].shape and node.inputs[0].shape[node["axis"]]
    return (not isinstance(length, int) or length % node["num_outputs"]) and "uneven parts would be rounded down"


@rule(*RECURRENT)
def _batch_first(node: Node) -> object:
    return node.get("layout") and "layout=1 is ignored, so the batch would be taken for the steps"


@rule("GroupNormalization", until=Version(10, 9))
def _scale_per_channel(node: Node) -> object:
    return node.opset >= 21 and "scale and bias would be read per group, not per channel"


@rule(*MISREAD_DEFAULTS)
def _misread_default(node: Node) -> object:
    name = MISREAD_DEFAULTS[node.op]
    return name not in node.attrs and f"`{name}` is not given, and the parser's default is not {node[name]}"


@rule("Shape", until=Version(10))
def _ignored_range(node: Node) -> object:
    return (node.get("start") or "end" in node.attrs) and "`start` and `end` are ignored"


@rule(*REDUCTIONS, until=Version(10))
def _ignored_noop(node: Node) -> object:
    return is_idle_sum(node) and "`noop_with_empty_axes` is ignored"


@rule("ReduceSum", until=Version(10))
def _empty_axes(node: Node) -> object:
    return (axes := node.optional(1)) and axes.shape == (0,) and "empty `axes` would reduce no axis, not all"
