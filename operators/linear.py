"""Linear maps, as MatMul."""

from collections.abc import Iterator

import numpy as np

from operators.base import Builder, Case, Decomposition, Input, Node, Tensor, weights
from operators.terms import real, scaled


class Gemm(Decomposition):
    """alpha * A @ B + beta * C"""

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 12), weights(7, 12), weights(7)], transB=1)
        yield Case([(12, 3), weights(12, 7), weights(3, 1)], transA=1, alpha=0.5, beta=-2.0)
        yield Case([weights(4, 6), (5, 6), (4, 5)], transB=1, alpha=3.0, beta=0.5)
        yield Case([Input((2, 6), np.float16), weights(6, 4).astype(np.float16)])
        yield Case([(3, 6), (6, 4)]).declined("--all-dla")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        left, right = (
            b.transpose(real(x), (1, 0)) if node[flag] else real(x)
            for x, flag in zip(node.inputs, ("transA", "transB"), strict=False)
        )
        product, bias = scaled(left @ right, node["alpha"]), node.optional(2)
        return product if bias is None or node["beta"] == 0 else product + scaled(bias, node["beta"])
