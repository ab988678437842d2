"""ONNX Runtime's packed weights, which its 4-bit downloads hold."""

from collections.abc import Iterator

import numpy as np

from operators.base import Array, Builder, Case, Node, Tensor, require, weights
from operators.tensorrt import on
from operators.tensorrt.runtime import FromRuntime, plus

_ROUNDS_TO_INT8 = 4  # the `accuracy_level` at which ONNX Runtime also quantizes the activations


def _unpacked(packed: Array, rows: int, bits: int) -> Array:
    """Each row's numbers, of which a byte holds several, the first in its low bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(packed.reshape(rows, -1, 1) >> shifts & (2**bits - 1)).reshape(rows, -1)


class UnpackedWeights(FromRuntime):
    """MatMul with (weights - zero) * scale as floats, which gives up the saving in size"""

    ops = ("MatMulNBits",)

    def generate(self) -> Iterator[Case]:
        def packed(*shape: int) -> Array:
            return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)

        x, scales, size = (2, 3, 40), weights(5, 3) / 8, {"K": 40, "N": 5, "block_size": 16}
        plain = Case([x, packed(5, 3, 8), scales], bits=4, **size)
        yield plain
        yield from on(
            "8.5",
            Case([x, packed(5, 3, 8), scales, packed(5, 2), None, weights(5)], bits=4, **size),
            Case([x, packed(5, 3, 8), scales, 7 + weights(5, 3)], bits=4, **size),
            Case([x, packed(5, 3, 8), scales], bits=4, accuracy_level=4, **size).declined("INT8"),
            plain,
        )

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, packed, scales = node.inputs[:3]
        zeros, bits, rows, block = node.optional(3), node.get("bits", 4), node["N"], node["block_size"]
        require(all(t.is_constant for t in (packed, scales, zeros) if t), "its weights are computed at run time")
        require(bits in (2, 4, 8) and not node.optional(4), f"its {bits}-bit weights are reordered, or straddle bytes")
        require(node.get("accuracy_level") != _ROUNDS_TO_INT8, "its `accuracy_level` rounds the activations to INT8")
        require(not node.get("weight_prepacked"), "its weights are laid out for a GPU kernel")
        steps = _unpacked(packed.array, rows, bits).reshape(rows, -1, block).astype(np.float32)
        if zeros is None:
            steps -= 2 ** (bits - 1)
        elif zeros.numpy_dtype == np.uint8:
            steps -= _unpacked(zeros.array, rows, bits)[:, : steps.shape[1], None]
        else:
            steps -= zeros.array.reshape(rows, -1, 1)
        matrix = (steps * scales.array.reshape(rows, -1, 1)).reshape(rows, -1)[:, : node["K"]]
        return plus(x @ b.constant(np.ascontiguousarray(matrix.T), scales), node.optional(5))
