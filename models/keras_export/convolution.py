"""Convolution and pooling over channels-last arrays, as slices and matrix products.

Their gradients then need no rules of their own. TFLite's own kernels, which are fast only with constant
weights and have no gradient, serve where nothing is learned.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .arrays import concat, cut, every, matmul, pad, pick
from .expression import Expr, Shape, constant, in_order, make, placeholder, reshape, unary
from .gradients import gradients


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @classmethod
    def along(cls, length: int, size: int, stride: int, dilation: int, same: bool) -> "Window":
        reach = (size - 1) * dilation + 1
        padding = max((-(-length // stride) - 1) * stride + reach - length, 0) if same else 0
        return cls(size, stride, dilation, padding // 2, padding - padding // 2)

    def count(self, length: int) -> int:
        return (length + self.before + self.after - (self.size - 1) * self.dilation - 1) // self.stride + 1

    def taps(self, x: Expr, axis: int, fill: float = 0.0) -> list[Expr]:
        """What each position of the window sees as it slides."""
        length = x.shape[axis]
        x = pad(x, axis, self.before, self.after)
        if fill:
            border = np.pad(np.zeros(length), (self.before, self.after), constant_values=fill)
            x = x + border.reshape(-1, *[1] * (x.rank - axis - 1))
        return [
            every(x, axis, tap * self.dilation, self.count(length), self.stride) for tap in range(self.size)
        ]


def _output_shape(x: Expr, windows: Sequence[Window], channels: int) -> Shape:
    return (x.shape[0], *(w.count(n) for w, n in zip(windows, x.shape[1:], strict=False)), channels)


def _is_fixed(kernel: Expr) -> bool:
    return all(node.op in ("constant", "reshape") for node in in_order([kernel]))


def _builtin(op: str, x: Expr, windows: Sequence[Window], channels: int, *kernel: Expr) -> Expr:
    """Padding is always SAME's or none, so a flag tells the kernel which."""
    shape = _output_shape(x, windows, channels)
    return make(op, [x, *kernel], shape, (any(w.before or w.after for w in windows), *windows))


def _patches(x: Expr, windows: Sequence[Window]) -> Expr:
    """Each window's contents along the last axis, in the order of a kernel's entries."""
    width = math.prod(w.size for w in windows) * x.shape[-1]
    if len(windows) == 2 and not x.learns and 1 < width <= 64 and x.shape[-1] < 16:
        # Copying a few channels at a time is slower than multiplying by an identity matrix.
        identity = np.eye(width, dtype=np.float32).reshape(windows[0].size, windows[1].size, -1, width)
        return _builtin("conv", x, windows, width, constant(identity))
    for axis in range(len(windows), 0, -1):
        x = concat(windows[axis - 1].taps(x, axis), -1)
    return x


def convolve(x: Expr, kernel: Expr, windows: Sequence[Window]) -> Expr:
    """The kernel's shape is (*window, channels in a group, filters)."""
    width, filters = kernel.shape[-2:]
    if (groups := x.shape[-1] // width) > 1:
        each = filters // groups
        parts = [
            convolve(
                cut(x, -1, g * width, (g + 1) * width), cut(kernel, -1, g * each, (g + 1) * each), windows
            )
            for g in range(groups)
        ]
        return concat(parts, -1)
    if len(windows) == 2 and not x.learns and _is_fixed(kernel):
        return _builtin("conv", x, windows, filters, kernel)
    return matmul(_patches(x, windows), reshape(kernel, (-1, filters)))


def convolve_depthwise(x: Expr, kernel: Expr, windows: Sequence[Window]) -> Expr:
    """The kernel's shape is (height, width, channels, multiplier)."""
    channels, multiplier = kernel.shape[-2:]
    if not x.learns and _is_fixed(kernel):
        return _builtin("depthwise", x, windows, channels * multiplier, kernel)
    if multiplier > 1:
        x = reshape(concat([reshape(x, (*x.shape, 1))] * multiplier, -1), (*x.shape[:-1], -1))
    taps = [tap for row in windows[0].taps(x, 1) for tap in windows[1].taps(row, 2)]
    entries = reshape(kernel, (len(taps), channels * multiplier))
    return functools.reduce(operator.add, (tap * pick(entries, 0, i) for i, tap in enumerate(taps)))


def transposed(linear: Callable[[Expr], Expr], shape: Shape, y: Expr) -> Expr:
    """The transpose of a linear map from arrays of `shape`, applied to `y`: it is the map's gradient."""
    x = placeholder(shape, learns=True)
    return gradients(linear(x), y, [x])[0]


def max_pool(x: Expr, windows: Sequence[Window]) -> Expr:
    if len(windows) == 2 and not x.learns:
        return _builtin("max_pool", x, windows, x.shape[-1])
    source = x.inputs[0] if x.op == "reshape" else x
    if source.op == "relu":  # the same values and gradients, with the ReLU on a fraction of the entries
        return unary("relu", max_pool(reshape(source.inputs[0], x.shape), windows))
    # Last axis first and earlier taps winning: a tie goes to the first in row-major order, as in Keras.
    for axis in range(len(windows), 0, -1):
        taps = windows[axis - 1].taps(x, axis, fill=-1e38)
        x = functools.reduce(lambda a, b: make("pooled", [a, b], a.shape), taps)
    return x


def average_pool(x: Expr, windows: Sequence[Window]) -> Expr:
    """Padding does not count towards an average."""
    if len(windows) == 2 and not x.learns:
        return _builtin("average_pool", x, windows, x.shape[-1])
    for axis, window in enumerate(windows, 1):
        starts = np.arange(window.count(x.shape[axis])) * window.stride - window.before
        inside = np.minimum(starts + window.size, x.shape[axis]) - np.maximum(starts, 0)
        share = 1 / inside.reshape(-1, *[1] * (x.rank - axis - 1))
        x = functools.reduce(operator.add, window.taps(x, axis)) * share
    return x
