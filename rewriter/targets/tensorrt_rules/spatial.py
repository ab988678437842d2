"""The convolutions, pools, resizes and pads that the parser refuses."""

from operators.ir import Node
from operators.ir.kinds import CONVS, POOLS
from rewriter.targets.tensorrt_rules.base import MAKE_STATIC, Rules
from rewriter.targets.version import Version

rule = Rules()


@rule(*POOLS)
def _dilated(node: Node) -> object:
    return max(node.get("dilations") or [1]) > 1 and f"dilations {node['dilations']} are above 1"


@rule("LpPool", "LpNormalization")
def _norm_order(node: Node) -> object:
    return node["p"] not in (1, 2) and f"p is {node['p']}, not 1 or 2"


@rule("LpPool")
def _single_axis(node: Node) -> object:
    return len(node["kernel_shape"]) == 1 and "a single spatial axis is not supported"


@rule(*POOLS)
def _pool_rank(node: Node) -> object:
    return len(node["kernel_shape"]) > 3 and f"{len(node['kernel_shape'])} spatial axes are more than 3"


@rule("Resize", remedy=MAKE_STATIC)
def _resize_attributes(node: Node) -> object:
    if (mode := node.get("coordinate_transformation_mode")) in ("tf_crop_and_resize", "half_pixel_symmetric"):
        return f"the coordinate mode {mode} is not supported"
    if (policy := node.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
        return f"the aspect policy {policy} is not supported"
    if node.get("antialias"):
        return "antialias is not supported"
    if "axes" in node.attrs and node.optional(3) and not node.inputs[0].is_static:
        return "`axes` with `sizes` needs a static shape"
    scales = node.optional(2)
    return "axes" in node.attrs and scales and not scales.is_constant and "`axes` needs constant scales"


@rule("Resize", "Upsample")
def _resized_axes(node: Node) -> object:
    x, y = node.inputs[0], node.outputs[0]
    innermost = {"linear": 3, "cubic": 2}.get(node["mode"], x.rank)
    pairs = list(zip(x.shape or (), y.shape or (), strict=False))[:-innermost]
    changed = any(isinstance(old, int) and isinstance(new, int) and old != new for old, new in pairs)
    return changed and f"{node['mode']} interpolation works on the last {innermost} axes only"


@rule("GridSample")
def _grid_rank(node: Node) -> object:
    return node.inputs[0].rank != 4 and f"rank {node.inputs[0].rank} is not 4"


@rule("Conv", until=Version(10, 4))
def _unstated_kernel(node: Node) -> object:
    is_computed = not all(x.is_constant for x in node.reads[1:])
    return is_computed and "kernel_shape" not in node.attrs and "computed weights need `kernel_shape`"


@rule(*CONVS, *POOLS, since=Version(10))
def _pads_with_auto_pad(node: Node) -> object:
    return "pads" in node.attrs and node["auto_pad"].startswith("SAME") and "it has both `pads` and `auto_pad`"


@rule("Pad", until=Version(10))
def _wrap(node: Node) -> object:
    return node["mode"] == "wrap" and "mode=wrap is not supported"


@rule("Pad", until=Version(8, 6))
def _pad_axes(node: Node) -> object:
    return node.optional(3) and "`axes` is not supported"


@rule("DeformConv")
def _deform_geometry(node: Node) -> object:
    pads = node.get("pads") or []
    if node.inputs[0].rank > 4:
        return f"rank {node.inputs[0].rank} is above 4"
    return pads[: len(pads) // 2] != pads[len(pads) // 2 :] and f"pads {pads} are not symmetric"
