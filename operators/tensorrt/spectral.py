"""Fourier transforms of a static length, as constant matrices."""

from collections.abc import Iterator

import numpy as np

from operators.base import Array, Builder, Case, Node, Serves, Tensor, require, weights
from operators.tensorrt import ForParser, on
from operators.tensorrt.extents import extents, shaped

LONGEST = 4096  # the matrix grows with the square


def _basis(length: int, given: int, parts: int, *, inverse: bool, onesided: bool) -> Array:
    """The transform of each unit input, with axes (position, real or imaginary, result, real or imaginary)."""
    require(max(length, given) <= LONGEST, f"length {max(length, given)} is above {LONGEST}")
    units = np.eye(given)[:, None, :] * np.array([1, 1j])[:parts, None]
    if inverse and onesided:
        return np.fft.irfft(units, length)[..., None]
    results = (np.fft.ifft if inverse else np.fft.fft)(units, length)[..., : length // 2 + 1 if onesided else None]
    return np.stack([results.real, results.imag], -1)


class FourierMatrix(ForParser):
    """MatMul with a matrix of cosines and sines"""

    ops = ("DFT",)
    serves = Serves.BOTH

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 16, 1)], onesided=1)
        yield from on(
            "10.3",
            Case([(2, 10, 3, 2)], inverse=1),
            Case([(2, 3, 10, 1), np.array(16), np.array(-2)], onesided=1).at_opset(20),
            Case([(2, 3, 10, 2), np.array(8)]).at_opset(20),
            Case.graph("(float[N,12,1] x) => (float[N,12,2] y) { y = DFT(x) }"),
            Case.graph("(float[2,L,1] x) => (float[2,L,2] y) { y = DFT(x) }").declined("not static"),
            Case([(1, 2 * LONGEST, 1)]).declined("above 4096"),
        )

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x = node.inputs[0]
        x = b.move_axis(x, axis := node.get("axis", -2) % x.rank, -2)
        given, parts, inverse, onesided = x.length(-2), x.length(-1), node["inverse"], node["onesided"]
        length = node.get("dft_length", 2 * (given - 1) if inverse and onesided else given)
        basis = _basis(int(np.reshape(length, ())), given, parts, inverse=inverse, onesided=onesided)
        leading = extents(b, x)[:-2]
        y = shaped(b, x, [*leading, given * parts]) @ basis.reshape(given * parts, -1)
        return b.move_axis(shaped(b, y, [*leading, *basis.shape[2:]]), -2, axis)


class FourierConv(ForParser):
    """A strided Conv whose kernels are windowed cosines and sines"""

    ops = ("STFT",)
    serves = Serves.BOTH

    def generate(self) -> Iterator[Case]:
        text = "(float[N,L,1] x, int64 step, float[8] w) => (float[N,F,5,2] y) { y = STFT(x, step, w) }"
        yield Case([(1, 64, 1), np.array(8), weights(16)], onesided=1)
        yield from on(
            "10.3",
            Case([(2, 40, 2), np.array(3), None, np.array(10)], onesided=0),
            Case.graph(text, (2, 30, 1), np.array(4), weights(8)),
        )
        yield from on("11.1", Case([(1, 40, 1), np.array(5), (12,)], onesided=1))

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, window = node.inputs[0], node.optional(2)
        x = b.unsqueeze(x, 2) if x.rank == 2 else x
        length, parts = window.length(0) if window else int(np.reshape(node["frame_length"], ())), x.length(2)
        basis = _basis(length, length, parts, inverse=False, onesided=node["onesided"])
        kernels = b.constant(basis.reshape(length, parts, -1).T, x)
        step = int(np.reshape(node["frame_step"], ()))
        y = b.op("Conv", b.transpose(x, [0, 2, 1]), kernels * window if window else kernels, strides=[step])
        y = b.transpose(y, [0, 2, 1])
        return shaped(b, y, [*extents(b, y)[:2], *basis.shape[2:]])
