"""Sliding windows that the parser lacks. Each tap of a window is one strided Slice."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from operators.base import Builder, Case, Decomposition, Input, Node, Serves, Tensor, ints, require
from operators.base.builder import integers
from operators.base.terms import real
from operators.ir.integers import ceil_div
from operators.ir.kinds import POOLS
from operators.ir.window import windows_of
from operators.tensorrt import ForParser, on
from operators.tensorrt.extents import count_to, extent, extents, filled, product, shaped, vector
from operators.tensorrt.norms import widened

MOST_TAPS = 256
TO_THE_END = np.iinfo(np.int32).max


@dataclass(frozen=True)
class _Window:
    """A window along one axis."""

    axis: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    overhang: int  # what ceil_mode reads past the padding

    def slices(self, b: Builder, padded: Tensor) -> list[Tensor]:
        """Counted from both ends, so that the axis may be open."""
        starts = range(0, self.taps * self.dilation, self.dilation)
        return [b.slice(padded, self.axis, at, at - starts[-1] or TO_THE_END, self.stride) for at in starts]


def _windows(node: Node) -> list[_Window]:
    x, kernel = node.inputs[0], node["kernel_shape"]
    require(sum(kernel) <= MOST_TAPS, f"its window has more than {MOST_TAPS} taps")
    rounds_up = node.get("ceil_mode") and not node.get("auto_pad", "NOTSET").startswith("SAME")
    windows = []
    for axis, w in enumerate(windows_of(node, kernel), 2):
        overhang = 0
        if node.is_op(*POOLS) and x.is_static and not node.get("ceil_mode"):
            require(w.outputs(x.dims[axis]) > 0, "its window exceeds its input")
        if rounds_up and w.stride > 1:
            room = x.length(axis) + w.before + w.after - w.extent
            last = ceil_div(room, w.stride) * w.stride
            overhang = last - room if last < x.length(axis) + w.before else 0  # no window starts in the padding
        windows.append(_Window(axis, w.kernel, w.stride, w.dilation, w.before, w.after, overhang))
    return windows


def _padded(b: Builder, x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    return b.op("Pad", x, [0, 0, *before, 0, 0, *after], value or None) if any((*before, *after)) else x


def _covering(b: Builder, x: Tensor, windows: Sequence[_Window], value: float = 0) -> Tensor:
    return _padded(b, x, [w.before for w in windows], [w.after + w.overhang for w in windows], value)


def _pooled(b: Builder, op: str, padded: Tensor, windows: Sequence[_Window]) -> Tensor:
    for window in windows:
        padded = b.op(op, *window.slices(b, padded))
    return padded


class SlicedMaxPool(ForParser):
    """The Max of the taps. The indices are the window's corner plus the offset of the taps' ArgMax"""

    ops = ("MaxPool",)

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 3, 9, 8)], kernel_shape=[3, 2], dilations=[2, 3], pads=[1, 0, 2, 1])
        yield Case([(1, 2, 10)], kernel_shape=[2], dilations=[2], strides=[3], ceil_mode=1)
        yield Case([(2, 3, 7, 8)], kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_LOWER").giving(2)
        yield Case([(1, 2, 8)], kernel_shape=[2], strides=[4], auto_pad="SAME_UPPER").giving(2).declined("disagree")
        yield Case([(2, 2, 4, 5, 6)], kernel_shape=[2, 2, 2], strides=[2, 1, 2], storage_order=1).giving(2)
        yield Case([Input((1, 1, 4, 4), values=np.ones(16))], kernel_shape=[2, 2], pads=[1, 1, 1, 1]).giving(2)
        text = (
            "(float[N,3,H,W] x) => (float[N,3,A,B] y, int64[N,3,A,B] i) {{ y, i = MaxPool<kernel_shape=[2,3], {}>(x) }}"
        )
        yield Case.graph(text.format("strides=[2,2]"), (2, 3, 6, 7))
        yield Case.graph(text.format("strides=[2,2], ceil_mode=1"), (2, 3, 6, 7)).declined("not static")

    def reconstruct(self, node: Node, b: Builder) -> Sequence[Tensor | None]:
        x, windows = node.inputs[0], _windows(node)
        require(x.numpy_dtype.kind not in "iu", "it pools integers")
        padded = _covering(b, x, windows, -math.inf)
        y = _pooled(b, "Max", padded, windows)
        if len(node.writes) == 1:
            return y, None
        require(math.prod(node["kernel_shape"]) <= MOST_TAPS, f"its window has more than {MOST_TAPS} taps")
        lengths, spatial = extents(b, x), range(2, x.rank)
        steps = [product(b, lengths[axis + 1 :]) for axis in range(x.rank)]
        if node.get("storage_order"):
            steps[2:] = [product(b, lengths[2:axis]) for axis in spatial]
        taps, offsets = [padded], b.constant(0)
        for w in windows:
            taps = [tap for part in taps for tap in w.slices(b, part)]
            offsets = b.unsqueeze(offsets, -1) + steps[w.axis] * (np.arange(w.taps) * w.dilation - w.before)
            steps[w.axis] = steps[w.axis] * w.stride
        best = b.op("ArgMax", b.concat([b.unsqueeze(tap, 0) for tap in taps], 0), axis=0, keepdims=0)
        indices = b.op("Gather", b.reshape(offsets, [-1]), best)
        for axis, step in enumerate(steps):
            indices = indices + count_to(b, extent(b, y, axis), x.rank - 1 - axis) * step
        return y, indices


class SlicedAveragePool(ForParser):
    """The Sum of the taps, over the number that count"""

    ops = ("AveragePool",)

    def generate(self) -> Iterator[Case]:
        for counted in 0, 1:
            dilated = {"kernel_shape": [3, 2], "dilations": [2, 2], "count_include_pad": counted}
            yield Case([(2, 3, 9, 8)], **dilated, pads=[1, 1, 2, 0], strides=[2, 2], ceil_mode=1 - counted).at_opset(19)
        disputed = Case([(1, 2, 7)], kernel_shape=[2], dilations=[2], strides=[3], ceil_mode=1, count_include_pad=1)
        yield disputed.at_opset(19).declined("differently")
        text = (
            "(float[N,3,L] x) => (float[N,3,M] y) { y = AveragePool<kernel_shape=[3], dilations=[2], pads=[1,2]>(x) }"
        )
        yield from on("8.5", Case.graph(text, (2, 3, 9)).at_opset(19))

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        with b.in_float32():  # the sum may overflow where the mean does not
            y = self._mean(node, b, widened(b, node.inputs[0]))
        return b.cast(y, node.inputs[0].dtype)

    def _mean(self, node: Node, b: Builder, x: Tensor) -> Tensor:
        windows = _windows(node)
        counts_padding = node.get("count_include_pad", 0)
        is_disputed = counts_padding and any(w.overhang for w in windows)
        require(not is_disputed, "ONNX Runtime and ONNX's own tests count what ceil_mode adds differently")
        y = _pooled(b, "Sum", _covering(b, x, windows), windows)
        if not any(w.overhang or ((w.before or w.after) and not counts_padding) for w in windows):
            return y / math.prod(node["kernel_shape"])
        ones = filled(b, 1, [1, 1, *extents(b, x)[2:]], x)
        ones = _padded(b, ones, [w.before for w in windows], [w.after for w in windows], counts_padding)
        ones = _padded(b, ones, [0] * len(windows), [w.overhang for w in windows])
        return y / b.op("Max", _pooled(b, "Sum", ones, windows), 1)


class SlicedLpPool(ForParser):
    """sum(|tap|^p)^(1/p), with the powers in float32"""

    ops = ("LpPool",)
    serves = Serves.BOTH

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 4, 8, 8)], kernel_shape=[2, 2], strides=[2, 2], p=1)
        yield Case([(1, 4, 8, 8)], kernel_shape=[2, 2], p=3).declined("FP16's range")
        yield from on(
            "10.3",
            Case([(2, 3, 7, 8)], kernel_shape=[3, 2], strides=[2, 1], auto_pad="SAME_UPPER", p=3),
            Case([(2, 3, 9)], kernel_shape=[3], dilations=[2], pads=[1, 1]).at_opset(18),
            Case([(2, 3, 9)], kernel_shape=[3]),
        )

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, windows, p = node.inputs[0], _windows(node), node["p"]
        if p == 1:
            return _pooled(b, "Sum", _covering(b, b.op("Abs", x), windows), windows)
        with b.in_float32():
            wide = widened(b, x)
            powers = wide * wide if p == 2 else b.op("Pow", b.op("Abs", wide), b.constant(p, wide))
            total = _pooled(b, "Sum", _covering(b, powers, windows), windows)
            root = b.op("Sqrt", total) if p == 2 else b.op("Pow", total, b.constant(1 / p, wide))
        return b.cast(root, x.dtype)


class L2Pool(Decomposition):
    """ReduceL2 of the taps, one axis at a time, for an LpPool with p = 2"""

    ops = ("LpPool",)

    def matches(self, node: Node) -> bool:
        return super().matches(node) and node["p"] == 2

    def generate(self) -> Iterator[Case]:
        yield Case([Input((1, 4, 8, 8), range=(0, 255))], kernel_shape=[3, 3], pads=[1, 1, 1, 1])
        yield Case([(2, 3, 8, 6)], kernel_shape=[2, 2], strides=[2, 2])
        yield Case([(1, 3, 9)], kernel_shape=[3], dilations=[2]).at_opset(18)
        yield Case([(1, 3, 4, 4)], kernel_shape=[1, 1])
        yield Case([(1, 4, 8, 8)], kernel_shape=[2, 2]).using(exact=True).declined("--exact")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        windows = _windows(node)
        y = _covering(b, real(node.inputs[0]), windows)
        for window in windows:
            taps = [b.unsqueeze(tap, 2) for tap in window.slices(b, y)]
            y = b.op("ReduceL2", b.concat(taps, 2), axes=[2], keepdims=0)
        return y


class ScatteredUnpool(ForParser):
    """ScatterElements into flat zeros"""

    ops = ("MaxUnpool",)

    def generate(self) -> Iterator[Case]:
        places = Input((1, 2, 2, 2), np.int64, values=ints(0, 3, 9, 14, 17, 18, 28, 31))
        yield Case([(1, 2, 2, 2), places], kernel_shape=[2, 2], strides=[2, 2])
        yield Case([(1, 2, 2, 2), places, ints(1, 2, 5, 5)], kernel_shape=[2, 2], strides=[2, 2])
        text = """(float[N,3,H,W] x) => (float[N,3,A,B] y) {
            top, places = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
            y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(top, places)
        }"""
        yield Case.graph(text, (2, 3, 4, 6))

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, places, shape = node.inputs[0], node.inputs[1], node.optional(2)
        if shape is None:
            lengths = extents(b, x)
            for w in _windows(node):
                lengths[w.axis] = (lengths[w.axis] - 1) * w.stride + (w.taps - w.before - w.after)
            shape = vector(b, lengths)
        zeros = filled(b, 0, [product(b, [b.take(shape, [axis], 0) for axis in range(x.rank)])], x)
        return b.op("Reshape", b.op("ScatterElements", zeros, b.reshape(places, [-1]), b.reshape(x, [-1])), shape)


class FoldedColumns(ForParser):
    """ConvTranspose with one-hot weights, which puts each tap in its place"""

    ops = ("Col2Im",)
    serves = Serves.BOTH

    def generate(self) -> Iterator[Case]:
        strided = Case([(1, 36, 16), ints(8, 8), ints(3, 3)], strides=[2, 2], pads=[1, 1, 1, 1])
        text = "(float[N,8,9] x, int64[2] size, int64[2] block) => (float[N,2,4,4] y) { y = Col2Im(x, size, block) }"
        yield strided
        yield from on(
            "8.5",
            strided,
            Case([(2, 8, 12), ints(7, 6), ints(2, 2)], strides=[2, 1], dilations=[2, 3], pads=[0, 1, 1, 0]),
            Case([(1, 6, 4), ints(6), ints(3)]),
            Case([(1, 8, 12), ints(3, 4, 3), ints(2, 2, 2)]),
            Case.graph(text, (3, 8, 9), ints(4, 4), ints(2, 2)).at_opset(18),
        )

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, image, block = node.inputs[0], integers(node["image_shape"]), integers(node["block_shape"])
        rank, taps = len(image), int(block.prod())
        require(rank <= 3, f"{rank} spatial axes are more than a convolution has")
        strides, dilations = (integers(node.get(name) or [1] * rank) for name in ("strides", "dilations"))
        before, after = integers(node.get("pads") or [0] * 2 * rank).reshape(2, rank)
        span = (block - 1) * dilations + 1
        steps, unreached = np.divmod(image + before + after - span, strides)
        # Some releases refuse a ConvTranspose that is both strided and dilated, so the kernel holds the gaps.
        kernel = np.zeros((taps, 1, *span))
        places = np.ravel_multi_index(tuple(np.indices(block.tolist()).reshape(rank, taps) * dilations[:, None]), span)
        kernel.reshape(taps, -1)[np.arange(taps), places] = 1
        channels = x.length(1) // taps
        columns = shaped(b, x, [extent(b, x, 0), channels * taps, *(steps + 1).tolist()])
        y = b.op(
            "ConvTranspose", columns, np.concatenate([kernel] * channels), strides=strides.tolist(), group=channels
        )
        y = _padded(b, y, [0] * rank, np.maximum(unreached - after, 0).tolist())
        return b.op("Slice", y, before, before + image, np.arange(2, y.rank)) if before.any() or after.any() else y
