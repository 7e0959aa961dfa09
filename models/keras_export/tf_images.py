"""TensorFlow's convolution, pooling and resizing operations, in the primitives."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from .arrays import cut, matmul, move_axis, transpose
from .convolution import Window, average_pool, convolve, convolve_depthwise, max_pool, transposed
from .expression import Expr, Shape, Unsupported, constant, reshape
from .tf_arrays import gather, padded
from .tf_math import Rule, known


def _channels_first(op: Any) -> bool:
    return op.get_attr("data_format").startswith(b"NC")


def _spatial(op: Any, values: Sequence[int]) -> Sequence[int]:
    return values[2:] if _channels_first(op) else values[1:-1]


def _windows(op: Any, shape: Shape, sizes: Sequence[int], dilated: bool) -> list[Window]:
    if (padding := op.get_attr("padding")) == b"EXPLICIT":
        raise Unsupported("has explicit padding inside a convolution or pooling")
    strides = _spatial(op, op.get_attr("strides"))
    dilations = _spatial(op, op.get_attr("dilations")) if dilated else [1] * len(strides)
    axes = zip(_spatial(op, shape), sizes, strides, dilations, strict=True)
    return [Window.along(*axis, same=padding == b"SAME") for axis in axes]


def _channels_last(op: Any, x: Expr, apply: Callable[[Expr], Expr]) -> Expr:
    return move_axis(apply(move_axis(x, 1, -1)), -1, 1) if _channels_first(op) else apply(x)


def _convolution(kind: Callable[[Expr, Expr, list[Window]], Expr]) -> Rule:
    def rule(op: Any, x: Expr, kernel: Expr) -> Expr:
        windows = _windows(op, x.shape, kernel.shape[:-2], dilated=True)
        return _channels_last(op, x, lambda x: kind(x, kernel, windows))

    return rule


def _transposed_convolution(op: Any, shape: Expr, kernel: Expr, y: Expr) -> Expr:
    return transposed(lambda x: _convolution(convolve)(op, x, kernel), tuple(known(shape)), y)


def _pooling(kind: Callable[[Expr, list[Window]], Expr]) -> Rule:
    def rule(op: Any, x: Expr) -> Expr:
        sizes = _spatial(op, op.get_attr("ksize"))
        if math.prod(sizes) != math.prod(op.get_attr("ksize")):
            raise Unsupported("pools across rows or channels")
        return _channels_last(op, x, lambda x: kind(x, _windows(op, x.shape, sizes, dilated=False)))

    return rule


def _space_to_batch(_: Any, x: Expr, block: Expr, widths: Expr) -> Expr:
    """How TensorFlow dilates a convolution."""
    blocks, count = known(block), block.size
    x = padded(x, constant([[0, 0], *known(widths)]))
    space, rest = [n // b for n, b in zip(x.shape[1:], blocks, strict=False)], x.shape[count + 1 :]
    x = reshape(
        x, (x.shape[0], *(n for pair in zip(space, blocks, strict=True) for n in pair), math.prod(rest))
    )
    x = transpose(x, (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), 2 * count + 1))
    return reshape(x, (-1, *space, *rest))


def _batch_to_space(_: Any, x: Expr, block: Expr, crops: Expr) -> Expr:
    blocks, count = known(block), block.size
    space, rest = x.shape[1 : count + 1], x.shape[count + 1 :]
    x = reshape(x, (*blocks, -1, *space, math.prod(rest)))
    x = transpose(x, (count, *(n for axis in range(count) for n in (count + 1 + axis, axis)), 2 * count + 1))
    x = reshape(x, (x.shape[0], *(n * b for n, b in zip(space, blocks, strict=True)), *rest))
    for axis, (before, after) in enumerate(known(crops), 1):
        x = cut(x, axis, before, x.shape[axis] - after)
    return x


def _resize(op: Any, x: Expr, size: Expr) -> Expr:
    """Resizing is linear along each axis, so TensorFlow's result on an identity matrix describes it."""
    options = {name: op.get_attr(name) for name in ("align_corners", "half_pixel_centers")}
    for axis, length in enumerate(known(size), 1):
        identity = np.eye(x.shape[axis], dtype=np.float32)[None, :, None, :]
        matrix = getattr(tf.raw_ops, op.type)(images=identity, size=[length, 1], **options).numpy()[0, :, 0]
        if op.type == "ResizeNearestNeighbor":
            x = gather(x, constant(matrix.argmax(1)), axis)
        else:
            x = move_axis(matmul(move_axis(x, axis, -1), constant(matrix.T.copy())), -1, axis)
    return x


def _depth_to_space(op: Any, x: Expr) -> Expr:
    block = op.get_attr("block_size")

    def spread(x: Expr) -> Expr:
        rows, height, width, _ = x.shape
        x = transpose(reshape(x, (rows, height, width, block, -1)), (0, 1, 3, 2, 4))
        return reshape(x, (rows, height * block, width * block, -1))

    return _channels_last(op, x, spread)


RULES: dict[str, Rule] = {
    "AvgPool": _pooling(average_pool),
    "AvgPool3D": _pooling(average_pool),
    "BatchToSpaceND": _batch_to_space,
    "Conv2D": _convolution(convolve),
    "Conv2DBackpropInput": _transposed_convolution,
    "Conv3D": _convolution(convolve),
    "Conv3DBackpropInputV2": _transposed_convolution,
    "DepthToSpace": _depth_to_space,
    "DepthwiseConv2dNative": _convolution(convolve_depthwise),
    "MaxPool": _pooling(max_pool),
    "MaxPool3D": _pooling(max_pool),
    "ResizeBicubic": _resize,
    "ResizeBilinear": _resize,
    "ResizeNearestNeighbor": _resize,
    "SpaceToBatchND": _space_to_batch,
}
