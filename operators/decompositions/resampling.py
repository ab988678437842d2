"""A static Resize as one constant linear map for each axis.

Coordinates are computed in float32 and in ONNX Runtime's order of operations, which decides the ties of `nearest`.
"""

import math
from dataclasses import dataclass

import numpy as np

from operators.base import Array, Decline, Node, require

_HALF = np.float32(0.5)
_AMBIGUOUS = "ONNX Runtime and the standard compute this Resize differently"


@dataclass(frozen=True)
class _Axis:
    old: int
    new: int
    scale: np.float32
    roi: tuple[float, float]


@dataclass(frozen=True)
class Filter:
    """What each output along one axis is made of. Unlike its matrix, this does not grow with the axis's square."""

    inputs: int
    taps: Array  # (outputs, k) positions in the input
    weights: Array  # (outputs, k), in float64

    def matrix(self, outputs: range | None = None, inputs: range | None = None) -> Array:
        """Of shape (outputs, inputs), or the block of it that holds all the taps of some outputs."""
        rows, columns = outputs or range(len(self.taps)), inputs or range(self.inputs)
        matrix = np.zeros((len(rows), len(columns)))
        np.add.at(matrix, (np.arange(len(rows))[:, None], self.taps[rows] - columns.start), self.weights[rows])
        return matrix

    def reads(self, outputs: range) -> range:
        return range(self.taps[outputs].min(), self.taps[outputs].max() + 1)

    def apply(self, values: Array) -> Array:
        return np.asarray((values[self.taps] * self.weights).sum(1))


def axis_filters(node: Node) -> dict[int, Filter]:
    """For each axis that a Resize or Upsample changes, the linear map that it applies."""
    filters = cropping_filters(node)
    is_linear = not node.get("extrapolation_value") or all(each.weights.any(axis=1).all() for each in filters.values())
    require(is_linear, "it fills what lies outside the crop with a value other than 0")
    return filters


def cropping_filters(node: Node) -> dict[int, Filter]:
    """The same, leaving `extrapolation_value` to the caller: it belongs wherever all weights are zero."""
    axes = _changed_axes(node)
    keeps_shape = all(axis.old == axis.new for axis in axes.values())
    require(not (axes and keeps_shape), _AMBIGUOUS)  # ONNX Runtime would copy its input
    return {index: _axis_filter(node, axis) for index, axis in axes.items()}


def _changed_axes(node: Node) -> dict[int, _Axis]:
    x = node.inputs[0]
    axes = [axis % x.rank for axis in node.get("axes") or range(x.rank)]
    crops = node.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    roi = (crops and node.get("roi")) or [0.0] * len(axes) + [1.0] * len(axes)
    rois = dict(zip(axes, zip(roi[: len(axes)], roi[len(axes) :], strict=True), strict=True))
    if scales := node.get("scales"):
        require(all(ends == (0, 1) for ends in rois.values()), _AMBIGUOUS)
        factors = {axis: np.float32(scale) for axis, scale in zip(axes, scales, strict=True) if scale != 1}
        sizes = {axis: int(scale * np.float32(x.length(axis))) for axis, scale in factors.items()}
    else:
        sizes = _sizes(node, axes)
        factors = {axis: np.float32(size) / np.float32(x.length(axis)) for axis, size in sizes.items()}
        if (policy := node.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            require(len(sizes) == len(axes), "a shape is not static")
            common = (min if policy == "not_larger" else max)(factors.values())
            factors = dict.fromkeys(axes, common)
            sizes = {axis: int(common * np.float32(x.length(axis)) + _HALF) for axis in axes}
        require(all(factors.get(axis, 1) != 1 or rois[axis] == (0, 1) for axis in axes), _AMBIGUOUS)
    require(all(sizes.values()), "its output is empty")
    return {a: _Axis(x.length(a), sizes[a], factors[a], rois[a]) for a in sorted(sizes) if factors[a] != 1}


def _sizes(node: Node, axes: list[int]) -> dict[int, int]:
    """The lengths asked for. Sizes that are computed from an open batch still show in the inferred shape."""
    x, y, sizes = node.inputs[0], node.outputs[0], node.optional(3)
    if sizes is not None and sizes.is_constant:
        return dict(zip(axes, sizes.array.tolist(), strict=True))
    if x.shape is None or y.shape is None or node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Decline("`sizes` is computed at run time")
    return {axis: y.length(axis) for axis in axes if x.shape[axis] is None or x.shape[axis] != y.shape[axis]}


def _axis_filter(node: Node, axis: _Axis) -> Filter:
    at = _coordinates(node, axis)
    if node["mode"] == "nearest":
        taps, weights = _nearest(node, at, axis)[:, None], np.ones((axis.new, 1))
    else:
        taps, weights = _filter(node, at.astype(np.float64), axis)
    if node.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        weights[(at < 0) | (at > axis.old - 1)] = 0
    return Filter(axis.old, np.clip(taps, 0, axis.old - 1).astype(np.int64), weights)


def _coordinates(node: Node, axis: _Axis) -> Array:
    """Where in the input each output element lies."""
    x = np.arange(axis.new, dtype=np.float32)
    old, new, last = np.float32(axis.old), np.float32(axis.new), np.float32(axis.old - 1)
    start, end = np.float32(axis.roi[0]), np.float32(axis.roi[1])
    steps = np.float32(max(axis.new - 1, 1))
    at: Array
    match mode := node.get("coordinate_transformation_mode", "asymmetric"):
        case "asymmetric":
            at = x / axis.scale
        case "pytorch_half_pixel" if axis.new == 1:
            at = x
        case "half_pixel" | "pytorch_half_pixel":
            at = (x + _HALF) / axis.scale - _HALF
        case "half_pixel_symmetric":
            offset = old * _HALF * (np.float32(1) - new / (axis.scale * old))
            at = (float(offset) + (x.astype(np.float64) + 0.5) / float(axis.scale) - 0.5).astype(np.float32)
        case "tf_half_pixel_for_nn":
            at = (x + _HALF) / axis.scale
        case "align_corners":
            # The standard divides by the length before it is rounded, and ONNX Runtime by the rounded one.
            require(math.isclose(axis.scale * old, new, rel_tol=1e-5), _AMBIGUOUS)
            at = x * last / steps
        case "tf_crop_and_resize" if axis.new == 1:
            at = x + _HALF * (start + end) * last
        case "tf_crop_and_resize":
            at = start * last + x * (end - start) * last / steps
        case _:
            raise Decline(f"the coordinate mode {mode} is not known")
    return at


def _nearest(node: Node, at: Array, axis: _Axis) -> Array:
    before_opset_11 = "ceil" if axis.scale < 1 else "floor"
    is_tie = np.abs(at - np.floor(at) - _HALF) <= 1e-6
    roundings: dict[str, Array] = {
        "floor": np.floor(at),
        "ceil": np.ceil(at),
        "round_prefer_floor": np.where(is_tie, np.floor(at), np.round(at)),
        "round_prefer_ceil": np.where(is_tie, np.ceil(at), np.round(at)),
    }
    mode = node.get("nearest_mode", before_opset_11)
    require(mode in roundings, f"the nearest mode {mode} is not known")
    return roundings[mode]


def _filter(node: Node, at: Array, axis: _Axis) -> tuple[Array, Array]:
    """The input positions that each output reads, some past the border, and their weights."""
    require(node["mode"] in ("linear", "cubic"), f"the mode {node['mode']} is not known")
    shrink = min(float(axis.scale), 1.0) if node.get("antialias") else 1.0
    radius = math.ceil((2 if node["mode"] == "cubic" else 1) / shrink)
    taps = np.floor(at)[:, None] + np.arange(1 - radius, radius + 1)
    d = np.abs(taps - at[:, None]) * shrink
    weights = cubic_weights(d, node["cubic_coeff_a"]) if node["mode"] == "cubic" else np.maximum(1 - d, 0)
    if node.get("exclude_outside"):
        inside = weights * ((taps >= 0) & (taps < axis.old))
        weights = np.where(inside.any(axis=1, keepdims=True), inside, weights)
    return taps, weights / weights.sum(axis=1, keepdims=True)


def cubic_weights(d: Array, a: float) -> Array:
    """Keys' kernel at these distances."""
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return np.where(d < 1, near, far * (d < 2))
