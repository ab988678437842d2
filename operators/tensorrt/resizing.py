"""The forms of Resize and of grid sampling that the parser lacks."""

import itertools
from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from operators.base import Builder, Case, Input, Node, Tensor, floats, ints, require, weights
from operators.base.case import CaseInput
from operators.base.terms import along
from operators.decompositions.resampling import Filter, cropping_filters
from operators.tensorrt import ForParser, on
from operators.tensorrt.extents import extent, extents, shaped, vector
from operators.tensorrt.norms import widened

_LARGEST_MATRIX = 1 << 22


class ResizeOfEveryAxis(ForParser):
    """The same Resize without `axes`, with a size or a scale for every axis"""

    ops = ("Resize",)

    def matches(self, node: Node) -> bool:
        return (
            super().matches(node)
            and "axes" in node.attrs
            and node["keep_aspect_ratio_policy"] == "stretch"
            and node["coordinate_transformation_mode"] not in ("tf_crop_and_resize", "half_pixel_symmetric")
            and not node["antialias"]
        )

    def generate(self) -> Iterator[Case]:
        text = """(float[N,2,H,6] x) => (float[N,2,A,B] y) {{
            sizes = Shape<end=2>(x)  scales = Cast<to=1>(sizes)  y = Resize<mode="linear", axes=[3,2]>(x, {}) }}"""
        yield from (Case.graph(text.format(rest), (3, 2, 4, 6)).at_opset(18) for rest in (", scales", ", , sizes"))

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, sizes = node.inputs[0], node.optional(3)
        parts = extents(b, x) if sizes else [b.constant([1.0])] * x.rank
        for index, axis in enumerate(node["axes"]):
            parts[axis] = b.take(sizes or node.inputs[2], [index], 0)
        operands = (None, vector(b, parts)) if sizes else (vector(b, parts),)
        return b.op("Resize", x, None, *operands, opset=node.opset, **(node.attrs | {"axes": None}))


class ResizeByMatrices(ForParser):
    """One constant matrix for each axis, or a Gather where each row picks one element"""

    ops = ("Resize", "Upsample")

    def generate(self) -> Iterator[Case]:
        x = (1, 2, 9, 12)
        crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "axes": [3, 2], "extrapolation_value": 7.0}
        for case in (
            Case([x, None, floats(1, 1, 0.4, 0.6)], mode="linear", antialias=1),
            Case([x, None, None, ints(1, 2, 4, 15)], mode="cubic", antialias=1, exclude_outside=1),
            Case([x, floats(0.3, -0.2, 1.2, 0.7), None, ints(5, 6)], mode="linear", **crop),
            Case([x, None, None, ints(5, 5)], axes=[2, 3], keep_aspect_ratio_policy="not_smaller"),
            Case(
                [x, None, floats(1, 1, 2.3, 0.7)], mode="linear", coordinate_transformation_mode="half_pixel_symmetric"
            ),
        ):
            yield case.at_opset(19)
        yield Case([Input(x, np.int32, (2**30, 2**30 + 99)), None, floats(1, 1, 2, 0.5)])
        text = '(float[N,2,H,W] x, float[4] s) => (float[N,2,A,B] y) { y = Resize<mode="linear", antialias=1>(x, , s) }'
        yield Case.graph(text.replace("H,W", "9,12"), x, floats(1, 1, 0.5, 0.5)).at_opset(18)
        yield Case.graph(text, x, floats(1, 1, 0.5, 0.5)).at_opset(18).declined("not static")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        y, filters = node.inputs[0], cropping_filters(node)
        inside = np.array(True)
        for axis, each in filters.items():
            if node["mode"] == "nearest":
                y = b.take(y, each.taps[:, 0], axis)
            else:
                require(y.numpy_dtype.kind not in "iub", "it interpolates integers, which runtimes round differently")
                y = _filtered(b, y, axis, each)
            if not (rows := each.weights.any(axis=1)).all():
                inside = inside & rows.reshape(-1, *[1] * (y.rank - 1 - axis))
        return y if inside.all() else b.op("Where", inside, y, node["extrapolation_value"])


def _filtered(b: Builder, x: Tensor, axis: int, each: Filter) -> Tensor:
    """A long axis gathers its taps, since its matrix would be almost all zeros."""
    if each.inputs * len(each.taps) <= _LARGEST_MATRIX:
        return along(b, x, axis, each.matrix().T)
    weights = each.weights.reshape(*each.taps.shape, *[1] * (x.rank - axis - 1))
    return b.sum(b.take(x, each.taps, axis) * weights, [axis + 1], keepdims=False)


class GatheredGrid(ForParser):
    """A weighted sum of one Gather for each corner of the cell"""

    ops = ("GridSample",)

    def matches(self, node: Node) -> bool:
        return super().matches(node) and len(node.inputs[0].shape or ()) != 4

    def generate(self) -> Iterator[Case]:
        operands: list[CaseInput] = [(2, 3, 4, 5, 6), Input((2, 3, 2, 4, 3), range=(-1.6, 1.6))]
        for padding, corners in itertools.product(("zeros", "border", "reflection"), (0, 1)):
            yield Case(operands, padding_mode=padding, align_corners=corners).at_opset(20)
        yield Case(operands, mode="nearest").at_opset(20)
        text = "(float[N,3,D,H,W] x, float[N,A,B,C,3] g) => (float[N,3,A,B,C] y) { y = GridSample(x, g) }"
        yield Case.graph(text, *operands).at_opset(20)

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, grid = node.inputs
        require("cubic" not in node["mode"], "cubic sampling is written only for rank 4")
        require(x.numpy_dtype.kind not in "iub", "it samples integers")
        batch, channels, *lengths = extents(b, x)
        points = shaped(b, widened(b, grid), [batch, 1, -1, len(lengths)])
        corners = [(b.constant(0), b.constant(1, points))]
        for axis, length in enumerate(lengths):
            sides = self._sides(node, b, b.take(points, len(lengths) - 1 - axis, 3), b.cast(length, points.dtype))
            corners = [(at * length + index, weight * share) for at, weight in corners for index, share in sides]
        flat, spread = shaped(b, x, [batch, channels, -1]), vector(b, [1, channels, 1])
        terms = [
            b.op("GatherElements", flat, b.op("Expand", at, spread), axis=2) * b.cast(weight, x.dtype)
            for at, weight in corners
        ]
        return shaped(b, b.op("Sum", *terms), [batch, channels, *extents(b, grid)[1:-1]])

    def _sides(self, node: Node, b: Builder, unit: Tensor, length: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The elements that a coordinate in [-1, 1] reads along one axis, with their weights."""
        last = length - 1
        low, span = (0.0, last) if node["align_corners"] else (-0.5, length)
        at = (unit + 1) * 0.5 * span
        if node["padding_mode"] == "reflection":
            period = b.op("Max", span * 2, 1)
            at = b.op("Abs", at - b.op("Round", at / period) * period)
        at = at + low
        if node["padding_mode"] != "zeros":
            at = b.op("Min", b.op("Max", at, 0), last)
        if node["mode"] == "nearest":
            sides = [(b.op("Round", at), b.constant(1, at))]
        else:
            floor = b.op("Floor", at)
            sides = [(floor, floor + 1 - at), (floor + 1, at - floor)]
        clamped = [(b.op("Min", b.op("Max", index, 0), last), index, share) for index, share in sides]
        return [(b.cast(c, TensorProto.INT64), b.op("Where", b.op("Equal", c, i), s, 0)) for c, i, s in clamped]


class SampledDeformConv(ForParser):
    """GridSample at every tap, then a 1x1 Conv"""

    ops = ("DeformConv",)

    def generate(self) -> Iterator[Case]:
        masked: list[CaseInput] = [(2, 4, 6, 7), weights(6, 2, 3, 2), (2, 24, 3, 6), weights(6), (2, 12, 3, 6)]
        yield Case(masked, group=2, offset_group=2, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 1, 1])
        plain = Case([(1, 3, 5, 5), weights(4, 3, 3, 3), (1, 18, 3, 3)])
        yield from on("8.5", plain)
        yield from on("10.0", plain.at_opset(20))

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, w, offset = node.inputs[:3]
        require(x.rank == 4, f"rank {x.rank} is not 4")
        groups, taps, channels = node["offset_group"], w.length(2) * w.length(3), x.length(1)
        size, out = np.array([x.length(2), x.length(3)]), [offset.length(2), offset.length(3)]
        strides, dilations = (np.array(node.get(name) or [1, 1]) for name in ("strides", "dilations"))
        tap_at = np.indices(w.dims[2:]).reshape(2, taps).T * dilations - (node.get("pads") or [0, 0])[:2]
        rest = tap_at[:, None] + np.indices(out).reshape(2, -1).T * strides
        moves = b.transpose(shaped(b, offset, [-1, taps, 2, out[0] * out[1]]), [0, 1, 3, 2])
        grid = b.take(moves * (2 / size) + ((2 * rest + 1) / size - 1), [1, 0], 3)
        # Left at its default in the newer opset, the mode is never written under the name that is misread.
        samples = b.op("GridSample", shaped(b, x, [-1, channels // groups, *size.tolist()]), grid, opset=20)
        if mask := node.optional(4):
            samples = samples * shaped(b, mask, [-1, 1, taps, out[0] * out[1]])
        columns = shaped(b, samples, [extent(b, x, 0), channels * taps, *out])
        return b.op("Conv", columns, b.reshape(w, [w.length(0), -1, 1, 1]), node.optional(3), group=node["group"])
