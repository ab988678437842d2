"""Indices that are narrowed, as a segmenter's classes are to a byte a pixel."""

from collections.abc import Iterator

import numpy as np

from operators.base import Builder, Case, Node, Tensor
from operators.ir import bounds
from operators.tensorrt import ForParser
from operators.tensorrt.narrow import CARRIERS, narrowed


class CastOfIndices(ForParser):
    """Cast by way of a type that TensorRT has, with no Mod, where the narrow type holds every index"""

    ops = ("Cast",)

    def matches(self, node: Node) -> bool:
        x, y = node.inputs[0], node.outputs[0]
        if not (super().matches(node) and y.dtype in CARRIERS and x.dtype in bounds.INDEX_TYPES):
            return False
        (low, high), held = bounds.proven(x), np.iinfo(y.numpy_dtype)
        return held.min <= low and high <= held.max

    def generate(self) -> Iterator[Case]:
        for classes in (4, 256):
            yield Case.graph(f"""(float[1,{classes},5,6] x) => (uint8[1,6,5] y) {{
                best = ArgMax<axis=1, keepdims=0>(x)  turned = Transpose<perm=[0,2,1]>(best)
                y = Cast<to=2>(turned) }}""")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        return narrowed(b, node.inputs[0], node["to"])
