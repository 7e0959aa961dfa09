"""TensorFlow's operations on shapes, indices and lists, in the primitives."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..graph import grows
from . import functions as f
from .arrays import (
    concat,
    cut,
    every,
    iota,
    move_axis,
    pad,
    pick,
    reduce,
    reverse,
    scatter,
    stack,
    take,
    transpose,
)
from .expression import Expr, Unsupported, binary, broadcast, constant, reshape, unary, zeros
from .tf_math import Rule, known, known_list, without_attributes


def _sliced(x: Expr, axis: int, span: slice) -> Expr:
    if grows(x.shape[axis]) and span.step not in (1, -1):
        raise Unsupported("skips rows of the batch")
    entries = range(x.shape[axis])[span]
    if entries.step < 0 and entries:
        return reverse(every(x, axis, entries[-1], len(entries), -entries.step), axis)
    return every(x, axis, entries.start if entries else 0, len(entries), entries.step)


def _strided_slice(op: Any, x: Expr, *limits: Expr) -> Expr:
    kinds = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    masks = {kind: op.get_attr(f"{kind}_mask") for kind in kinds}
    count, axis = limits[0].size, 0
    for position, (begin, end, stride) in enumerate(zip(*map(known, limits), strict=True)):
        flags = {kind for kind, mask in masks.items() if mask >> position & 1}
        if "ellipsis" in flags:
            axis = x.rank - sum(not masks["new_axis"] >> later & 1 for later in range(position + 1, count))
        elif "new_axis" in flags:
            x = reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))
            axis += 1
        elif "shrink_axis" in flags:
            x = pick(x, axis, begin % x.shape[axis])
        else:
            span = slice(None if "begin" in flags else begin, None if "end" in flags else end, stride)
            x = _sliced(x, axis, span)
            axis += 1
    return x


def _slice(x: Expr, begin: Expr, size: Expr) -> Expr:
    for axis, (start, length) in enumerate(zip(known(begin), known(size), strict=True)):
        x = cut(x, axis, start, x.shape[axis] if length == -1 else start + length)
    return x


def _split(x: Expr, sizes: list[int], axis: int) -> list[Expr]:
    sizes = [x.shape[axis] - sum(sizes) - 1 if n == -1 else n for n in sizes]
    return [cut(x, axis, *span) for span in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _split_evenly(op: Any, axis: Expr, x: Expr) -> list[Expr]:
    parts = op.get_attr("num_split")
    return _split(x, [x.shape[known(axis)] // parts] * parts, known(axis))


def _unstack(x: Expr, axis: int = 0) -> list[Expr]:
    if grows(x.shape[axis]):
        raise Unsupported("loops over the rows of the batch")
    return [pick(x, axis, index) for index in range(x.shape[axis])]


def padded(x: Expr, widths: Expr, fill: Expr | None = None) -> Expr:
    inside = broadcast(constant(1), x.shape)
    for axis, (before, after) in enumerate(known(widths)):
        x = pad(x, axis, before, after)
        inside = pad(inside, axis, before, after)
    return x if fill is None or (fill.value is not None and not fill.value) else f.select(inside, x, fill)


def _mirror_pad(op: Any, x: Expr, widths: Expr) -> Expr:
    edge = int(op.get_attr("mode") == b"REFLECT")
    for axis, (before, after) in enumerate(known(widths)):
        end = x.shape[axis] - edge
        sides = [reverse(cut(x, axis, *span), axis) for span in ((edge, edge + before), (end - after, end))]
        x = concat([sides[0], x, sides[1]], axis)
    return x


def _tile(x: Expr, multiples: Expr) -> Expr:
    counts = known(multiples)
    apart = reshape(x, [n for size in x.shape for n in (1, size)])
    pairs = list(zip(counts, x.shape, strict=True))
    return reshape(broadcast(apart, [n for pair in pairs for n in pair]), [a * b for a, b in pairs])


def _squeeze(op: Any, x: Expr) -> Expr:
    axes = [axis % x.rank for axis in op.get_attr("squeeze_dims")]
    return reshape(x, [n for axis, n in enumerate(x.shape) if (axis not in axes if axes else n != 1)])


def _expand(x: Expr, axis: Expr) -> Expr:
    at = known_list(axis)[0] % (x.rank + 1)
    return reshape(x, (*x.shape[:at], 1, *x.shape[at:]))


def _reverse(x: Expr, axes: Expr) -> Expr:
    for axis in known_list(axes):
        x = reverse(x, axis)
    return x


def _range(op: Any, *limits: Expr) -> Expr:
    start, stop, step = map(known, limits)
    if not grows(max(abs(start), abs(stop))):
        return constant(np.arange(start, stop, step, dtype=op.outputs[0].dtype.as_numpy_dtype))
    return iota(-((start - stop) // step)) * step + start


def gather(x: Expr, indices: Expr, axis: int, batch_dims: int = 0) -> Expr:
    axis %= x.rank
    batch_dims += indices.rank if batch_dims < 0 else 0
    batch, between, after = x.shape[:batch_dims], x.shape[batch_dims:axis], x.shape[axis + 1 :]
    if indices.value is not None and not indices.shape:
        return pick(x, axis, int(indices.value))
    table = reshape(
        move_axis(x, axis, batch_dims), (math.prod(batch), x.shape[axis], math.prod(between + after))
    )
    found = take(table, reshape(indices, (math.prod(batch), math.prod(indices.shape[batch_dims:]))))
    found = reshape(found, (math.prod(batch), found.shape[1], math.prod(between), math.prod(after)))
    return reshape(transpose(found, (0, 2, 1, 3)), (*batch, *between, *indices.shape[batch_dims:], *after))


def _flat_indices(indices: Expr, shape: tuple[int, ...]) -> Expr:
    """Tuples of coordinates in `shape`, as a row of single numbers."""
    flat = constant(0)
    for axis, size in enumerate(shape):
        flat = flat * size + pick(indices, -1, axis)
    return reshape(flat, (1, flat.size))


def _gather_nd(x: Expr, indices: Expr) -> Expr:
    depth = indices.shape[-1]
    table = reshape(x, (1, math.prod(x.shape[:depth]), math.prod(x.shape[depth:])))
    return reshape(take(table, _flat_indices(indices, x.shape[:depth])), indices.shape[:-1] + x.shape[depth:])


def _scatter_nd(indices: Expr, values: Expr, shape: tuple[int, ...]) -> Expr:
    depth = indices.shape[-1]
    flat = _flat_indices(indices, shape[:depth])
    values = reshape(values, (*flat.shape, math.prod(shape[depth:])))
    return reshape(scatter(values, flat, math.prod(shape[:depth])), shape)


def _segment_sum(values: Expr, segments: Expr, count: Expr) -> Expr:
    """Values with a negative segment are dropped."""
    rest, flat = values.shape[segments.rank :], reshape(segments, (1, segments.size))
    kept = reshape(values, (*flat.shape, math.prod(rest))) * reshape(f.greater(flat, -1), (*flat.shape, 1))
    return reshape(scatter(kept, binary("maximum", flat, 0), known(count)), (known(count), *rest))


def _one_hot(op: Any, indices: Expr, depth: Expr, on: Expr, off: Expr) -> Expr:
    hot = f.equal(reshape(indices, (*indices.shape, 1)), iota(known(depth)))
    return move_axis(f.select(hot, on, off), -1, op.get_attr("axis"))


def _band(x: Expr, below: Expr, above: Expr) -> Expr:
    offset = reshape(iota(x.shape[-2]), (-1, 1)) - iota(x.shape[-1])
    for limit, distance in ((known(below), offset), (known(above), -offset)):
        if limit >= 0:
            x = f.select(f.greater(distance, limit), 0, x)
    return x


def _diagonal(x: Expr, offset: Expr, _: Expr) -> Expr:
    if known_list(offset) != [0]:
        raise Unsupported("takes a diagonal other than the main one")
    size = min(x.shape[-2:])
    square = cut(cut(x, -1, 0, size), -2, 0, size)
    on_diagonal = f.equal(reshape(iota(size), (size, 1)), iota(size))
    return reshape(reduce("sum", f.select(on_diagonal, square, 0), [-1]), square.shape[:-1])


def _overwrite(x: Expr, indices: Expr, values: Expr) -> Expr:
    written = _scatter_nd(indices, broadcast(constant(1.0), values.shape), x.shape)
    return f.select(f.greater(written, 0), _scatter_nd(indices, values, x.shape), x)


def _bucketize(op: Any, x: Expr) -> Expr:
    bounds = np.array(op.get_attr("boundaries"), np.float32)
    return reshape(len(bounds) - reduce("sum", f.greater(bounds, reshape(x, (*x.shape, 1))), [-1]), x.shape)


def _roll(x: Expr, shifts: Expr, axes: Expr) -> Expr:
    for shift, axis in zip(known_list(shifts), known_list(axes), strict=True):
        x = concat(_split(x, [-shift % x.shape[axis], -1], axis)[::-1], axis)
    return x


@dataclass(frozen=True)
class TensorList:
    """The list that a loop reads its steps from and writes them to. It is unrolled away, and never runs."""

    items: tuple[Expr | None, ...]

    def with_item(self, index: int, item: Expr) -> "TensorList":
        items = self.items + (None,) * (index + 1 - len(self.items))
        return TensorList((*items[:index], item, *items[index + 1 :]))

    def stacked(self) -> Expr:
        shape = next(item.shape for item in self.items if item is not None)
        return stack([item or zeros(shape) for item in self.items], 0)


def _reserve(_: Expr, count: Expr) -> TensorList:
    if grows(known(count)):
        raise Unsupported("loops over the rows of the batch")
    return TensorList((None,) * known(count))


def _broadcast_shapes(a: Expr, b: Expr) -> Expr:
    pairs = itertools.zip_longest(known(a)[::-1], known(b)[::-1], fillvalue=1)
    return constant(np.array([max(pair) for pair in pairs][::-1], object))


RULES: dict[str, Rule] = without_attributes(
    {
        "BroadcastArgs": _broadcast_shapes,
        "BroadcastTo": lambda x, shape: broadcast(x, known(shape)),
        "CheckNumerics": lambda x: x,
        "ConcatV2": lambda *xs: concat(xs[:-1], known(xs[-1])),
        "EnsureShape": lambda x: x,
        "ExpandDims": _expand,
        "Fill": lambda shape, value: broadcast(value, known_list(shape)),
        "GatherNd": _gather_nd,
        "Identity": lambda x: x,
        "IdentityN": lambda *xs: list(xs),
        "MatrixBandPart": _band,
        "MatrixDiagPartV3": _diagonal,
        "OnesLike": lambda x: broadcast(constant(1), x.shape),
        "Pad": padded,
        "PadV2": padded,
        "PreventGradient": lambda x: unary("stop", x),
        "Rank": lambda x: constant(x.rank),
        "Reshape": lambda x, shape: reshape(x, known_list(shape)),
        "ReverseV2": _reverse,
        "Roll": _roll,
        "ScatterNd": lambda indices, values, shape: _scatter_nd(indices, values, tuple(known(shape))),
        "Shape": lambda x: constant(np.array(x.shape, object)),
        "ShapeN": lambda *xs: [constant(np.array(x.shape, object)) for x in xs],
        "Size": lambda x: constant(x.size),
        "Slice": _slice,
        "Snapshot": lambda x: x,
        "SplitV": lambda x, sizes, axis: _split(x, known(sizes), known(axis)),
        "TensorListFromTensor": lambda x, _: TensorList(tuple(_unstack(x))),
        "TensorListGetItem": lambda items, index, shape: items.items[known(index)] or zeros(known(shape)),
        "TensorListLength": lambda items: constant(len(items.items)),
        "TensorListReserve": _reserve,
        "TensorListSetItem": lambda items, index, item: items.with_item(known(index), item),
        "TensorListStack": lambda items, _: items.stacked(),
        "TensorScatterAdd": lambda x, indices, values: x + _scatter_nd(indices, values, x.shape),
        "TensorScatterUpdate": _overwrite,
        "Tile": _tile,
        "Transpose": lambda x, axes: transpose(x, known(axes)),
        "UnsortedSegmentSum": _segment_sum,
        "ZerosLike": lambda x: broadcast(constant(0), x.shape),
    }
) | {
    "Bucketize": _bucketize,
    "GatherV2": lambda op, x, indices, axis: gather(x, indices, known(axis), op.get_attr("batch_dims")),
    "MirrorPad": _mirror_pad,
    "OneHot": _one_hot,
    "Pack": lambda op, *xs: stack(xs, op.get_attr("axis")),
    "Range": _range,
    "Split": _split_evenly,
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "Unpack": lambda op, x: _unstack(x, op.get_attr("axis")),
}
