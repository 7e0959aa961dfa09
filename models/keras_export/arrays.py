"""The primitives that move, reduce and multiply arrays."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from ..graph import grows
from .expression import (
    Expr,
    Shape,
    binary,
    broadcast,
    common_shape,
    constant,
    is_time_step,
    make,
    reshape,
    sliced_like,
    uniform_value,
    zeros,
)


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with one axis replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def transpose(x: Expr, axes: Iterable[int]) -> Expr:
    axes = tuple(int(axis) % x.rank for axis in axes)
    if x.op == "transpose":
        x, axes = x.inputs[0], tuple(x.attr[axis] for axis in axes)
    shape = [x.shape[axis] for axis in axes]
    moved = [axis for axis in axes if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    if x.op == "broadcast":
        return broadcast(transpose(x.inputs[0], axes), shape)
    return make("transpose", [x], shape, axes, lambda v: v.transpose(axes))


def move_axis(x: Expr, source: int, destination: int) -> Expr:
    axes = [axis for axis in range(x.rank) if axis != source % x.rank]
    axes.insert(destination % x.rank, source)
    return transpose(x, axes)


def flip_matrix(x: Expr) -> Expr:
    return move_axis(x, -1, -2)


def cut(x: Expr, axis: int, start: int, stop: int) -> Expr:
    axis %= x.rank
    shape = resized(x.shape, axis, stop - start)
    if shape == x.shape:
        return x
    if x.op == "slice" and x.attr[0] == axis:
        return cut(x.inputs[0], axis, x.attr[1] + start, x.attr[1] + stop)
    if x.op == "broadcast":
        source = x.inputs[0]
        return broadcast(source if source.shape[axis] == 1 else cut(source, axis, start, stop), shape)
    if x.op == "concat" and x.attr == axis:
        offset = 0
        for part in x.inputs:
            if offset <= start and stop <= offset + part.shape[axis]:
                return cut(part, axis, start - offset, stop - offset)
            offset += part.shape[axis]
    index = (slice(None),) * axis + (slice(start, stop),)
    return make("slice", [x], shape, (axis, start), lambda v: v[index])


def pad(x: Expr, axis: int, before: int, after: int) -> Expr:
    axis %= x.rank
    if before == after == 0:
        return x
    shape = resized(x.shape, axis, before + x.shape[axis] + after)
    if x.size == 0 or uniform_value(x) == 0:
        return zeros(shape)
    if x.op == "pad" and x.attr[0] == axis:
        x, before = x.inputs[0], before + x.attr[1]
    widths = [(0, 0)] * x.rank
    widths[axis] = (before, shape[axis] - before - x.shape[axis])
    return make("pad", [x], shape, (axis, before), lambda v: np.pad(v, widths))


def concat(parts: Sequence[Expr], axis: int) -> Expr:
    axis %= parts[0].rank
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return make("concat", parts, shape, axis, lambda *values: np.concatenate(values, axis))


def stack(parts: Sequence[Expr], axis: int) -> Expr:
    shape = parts[0].shape
    axis %= len(shape) + 1
    if axis == len(shape):
        return concat([reshape(part, (*shape, 1)) for part in parts], axis)
    return reshape(concat(parts, axis), (*shape[:axis], len(parts), *shape[axis:]))


def pick(x: Expr, axis: int, index: int) -> Expr:
    """One entry along an axis, which is dropped. The inverse of `stack`, and as free of reshapes."""
    axis %= x.rank
    if axis == x.rank - 1:
        return reshape(cut(x, axis, index, index + 1), x.shape[:-1])
    inner = x.shape[axis + 1]
    merged = reshape(x, (*x.shape[:axis], x.shape[axis] * inner, *x.shape[axis + 2 :]))
    return cut(merged, axis, index * inner, (index + 1) * inner)


def every(x: Expr, axis: int, start: int, count: int, stride: int) -> Expr:
    """`count` entries along an axis, `stride` apart."""
    if stride == 1 or count <= 1:
        return cut(x, axis, start, start + count)
    first, phase = divmod(start, stride)
    groups = max(x.shape[axis] // stride, first + count)
    spare = groups * stride - x.shape[axis]
    x = pad(x, axis, 0, spare) if spare >= 0 else cut(x, axis, 0, groups * stride)
    phases = reshape(x, resized(x.shape, axis, groups, stride))
    return cut(pick(phases, axis + 1, phase), axis, first, first + count)


def reverse(x: Expr, axis: int) -> Expr:
    axis %= x.rank
    if x.shape[axis] == 1:
        return x
    return make("reverse", [x], x.shape, axis, lambda v: np.flip(v, axis))


def reduce(op: str, x: Expr, axes: Iterable[int]) -> Expr:
    """The "sum" or "max" over some axes, which are kept with size 1."""
    axes = tuple(sorted({axis % x.rank for axis in axes if x.shape[axis] != 1}))
    if not axes:
        return x
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    if x.op == "broadcast":
        source = x.inputs[0]
        copies = math.prod(x.shape[axis] for axis in axes if source.shape[axis] == 1)
        return broadcast(reduce(op, source, axes) * (copies if op == "sum" else 1), shape)
    fold = np.sum if op == "sum" else np.max
    return make(op, [x], shape, axes, lambda v: fold(v, axes, keepdims=True))


def argmax(x: Expr) -> Expr:
    """Over the last axis; the first among equals."""
    return make("argmax", [x], x.shape[:-1], fold=lambda v: v.argmax(-1))


def cumsum(x: Expr, axis: int, exclusive: bool, backwards: bool) -> Expr:
    if not backwards and not exclusive:
        return make("cumsum", [x], x.shape, (axis % x.rank, False, False), lambda v: v.cumsum(axis))
    return make("cumsum", [x], x.shape, (axis % x.rank, exclusive, backwards))


def iota(count: int) -> Expr:
    """0, 1, ..., count - 1."""
    if not grows(count):
        return constant(np.arange(count))
    node = Expr("iota", (), (count,))
    node.key, node.whole, node.low = ("iota", count), True, 0.0
    return node


def matmul(a: Expr, b: Expr) -> Expr:
    if b.rank == 2 and a.rank > 2:
        return reshape(matmul(reshape(a, (-1, a.shape[-1])), b), (*a.shape[:-1], b.shape[1]))
    if is_time_step(a) and b.rank == 2 and not grows(b.size):  # one product for all steps' inputs
        return sliced_like(a, matmul(a.inputs[0], b))
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if any(uniform_value(x) == 0 and other.finite for x, other in ((a, b), (b, a))):
        return zeros(shape)
    a, b = (broadcast(x, (*batch, *x.shape[-2:])) for x in (a, b))
    return make("matmul", [a, b], shape, fold=np.matmul)


def take(table: Expr, indices: Expr) -> Expr:
    """table[g, indices[g, m], :] for a table of shape (groups, entries, width)."""
    shape = (*indices.shape, table.shape[2])
    return make(
        "take", [table, indices], shape, fold=lambda t, i: np.take_along_axis(t, i.astype(int)[..., None], 1)
    )


def scatter(values: Expr, indices: Expr, entries: int) -> Expr:
    """The transpose of `take`: values are added into a table of zeros."""
    if grows(entries):
        hot = binary(
            "equal", reshape(iota(entries), (entries, 1)), reshape(indices, (indices.shape[0], 1, -1))
        )
        return matmul(hot, values)
    return make("scatter", [values, indices], resized(values.shape, 1, entries))
