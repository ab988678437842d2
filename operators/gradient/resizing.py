"""Resize where lengths are open. A static one is decomposed into constant matrices."""

from collections.abc import Iterator

from operators.base import Builder, Case, Node, Tensor, floats, ints, require
from operators.base.terms import along
from operators.gradient.rule import Backward
from operators.ir.graph import Operand
from operators.tensorrt.extents import count_to, extent, shaped, vector

_NOT_BY_AXES = ("tf_crop_and_resize", "tf_half_pixel_for_nn")  # these move an axis whose scale is 1 too


class OpenResizeGradient(Backward):
    """For each axis, g @ the matrix that the same Resize makes of an identity matrix"""

    ops = ("Resize",)

    def matches(self, node: Node) -> bool:
        return super().matches(node) and not all(x.is_static for x in (node.inputs[0], node.outputs[0]))

    def generate(self) -> Iterator[Case]:
        text = "(float[N,2,H,W] x, {}[4] s) => (float[N,2,A,B] y) {{ y = Resize<{}>(x, {}) }}"
        x, corners = (2, 2, 3, 4), 'mode="cubic", coordinate_transformation_mode="align_corners"'
        yield Case.graph(text.format("float", 'mode="nearest"', ", s"), x, floats(1, 1, 2, 0.6))
        yield Case.graph(text.format("int64", corners, ", , s"), x, ints(2, 2, 5, 3))
        yield Case.graph(text.format("float", 'mode="linear"', "s"), x, floats(1, 1, 1, 1.7)).at_opset(10)

    def backward(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        x, y = node.inputs[0], node.outputs[0]
        require(
            (mode := node.get("coordinate_transformation_mode")) not in _NOT_BY_AXES, f"{mode} needs static lengths"
        )
        require(node.get("keep_aspect_ratio_policy", "stretch") == "stretch", "an aspect policy needs static lengths")
        axes, scales = [axis % x.rank for axis in node.get("axes") or range(x.rank)], node.get("scales")
        # Opset 10 has no `roi` input, and 11 lets no operand be left out.
        region, opset = ([], 10) if node.opset == 10 else ([None], max(node.opset, 13))
        attrs = node.attrs | {"axes": None}
        for at, axis in enumerate(axes):
            old, new = ((each.shape or ())[axis] for each in (x, y))
            if scales[at] == 1 if scales else old is not None and old == new:
                continue
            length, resized = extent(b, x, axis), extent(b, g, axis)
            same = b.op("Equal", count_to(b, length, 1), count_to(b, length))
            target: list[Operand] = (
                [floats(1, 1, 1, scales[at])] if scales else [None, vector(b, [1, 1, length, resized])]
            )
            identity = b.unsqueeze(b.cast(same, g.dtype), 0, 1)
            matrix = b.op("Resize", identity, *region, *target, opset=opset, **attrs)
            g = along(b, g, axis, b.transpose(shaped(b, matrix, [length, resized]), [1, 0]))
        return g
