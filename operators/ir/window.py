"""A sliding window along one axis, as convolutions and pools have it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from operators.ir import Array, Node, require


@dataclass(frozen=True)
class Window:
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding; a negative one crops
    after: int = 0

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def outputs(self, length: int) -> int:
        return (length + self.before + self.after - self.extent) // self.stride + 1

    def positions(self, length: int) -> tuple[Array, Array]:
        """For each output and tap, where it reads, and whether that is inside the input."""
        starts = np.arange(self.outputs(length)) * self.stride - self.before
        positions = np.add.outer(starts, np.arange(self.kernel) * self.dilation)
        return positions, (positions >= 0) & (positions < length)

    def taps(self, span: range) -> Window:
        """The window of some of the taps alone, at the same output positions."""
        before = self.before - span.start * self.dilation
        after = self.after - (self.kernel - span.stop) * self.dilation
        return replace(self, kernel=len(span), before=before, after=after)

    def padded(self, before: int, after: int) -> Window:
        return replace(self, before=before, after=after)


def windows_of(node: Node, kernel: Sequence[int], *, must_agree: bool = True) -> list[Window]:
    """The windows of a Conv or a pool, with `auto_pad` spelled out. `ceil_mode` is left to the pool.

    With `must_agree`, as for a rewrite, it declines a form that runtimes compute differently.
    """
    count, mode = len(kernel), node.get("auto_pad", "NOTSET")
    pads = node.get("pads") if mode == "NOTSET" and node.get("pads") else [0] * 2 * count
    strides, dilations = (node.get(name) or [1] * count for name in ("strides", "dilations"))
    windows = [Window(*values) for values in zip(kernel, strides, dilations, pads[:count], pads[count:], strict=True)]
    if not mode.startswith("SAME"):
        return windows
    same = []
    for axis, window in enumerate(windows, 2):
        unused = (node.inputs[0].length(axis) - 1) % window.stride if window.stride > 1 else 0  # else it may be open
        total = window.extent - 1 - unused
        require(total >= -1 or not must_agree, "runtimes disagree on `auto_pad` where the stride is past the window")
        same.append(window.padded(*both_sides(total, mode)))
    return same


def both_sides(total: int, auto_pad: str) -> tuple[int, int]:
    """A total padding as the amounts before and after. Only SAME_UPPER puts the odd one at the end."""
    total = max(total, 0)
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def attributes(rows: Window, columns: Window) -> dict[str, list[int]]:
    """As ONNX names them, but for the dilations."""
    return {
        "kernel_shape": [rows.kernel, columns.kernel],
        "strides": [rows.stride, columns.stride],
        "pads": [rows.before, columns.before, rows.after, columns.after],
    }


def along(axis: int, window: Window) -> tuple[Window, Window]:
    """The windows for H and W where only the stored `axis` slides."""
    return (window, Window()) if axis == 2 else (Window(), window)
