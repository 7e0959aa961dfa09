"""Collects TFLite operators into a `Graph`, each once, leaving out those that no output needs."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ..graph import Dtype, Floats, Graph, Input, Integers, Operator, grows, per_row
from .expression import Shape, Unsupported

MAX_RANK = 4  # some kernels of tflite-runtime 2.14 take no more
_MAX_JOINED = 4  # nor does XNNPACK concatenate more at once


class Constants:
    """The float constants of a bundle's graphs, each kept once."""

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}

    def add(self, value: np.ndarray) -> int:
        return self._numbers.setdefault(value.astype("<f4").tobytes(), len(self._numbers))

    def contents(self) -> tuple[bytes, ...]:
        return tuple(self._numbers)


def merged(shapes: Sequence[Shape], labels: Sequence[object]) -> list[Shape]:
    """The shapes with each run of axes that have equal labels made into one axis."""
    # Two axes that both grow with the rows stay apart, since no size can stand for their product.
    growing = itertools.accumulate(grows(max(sizes)) for sizes in zip(*shapes, strict=True))
    keys = [(label, max(count, 1)) for label, count in zip(labels, growing, strict=True)]
    runs = [list(run) for _, run in itertools.groupby(range(len(keys)), keys.__getitem__)]
    return [tuple(math.prod(shape[axis] for axis in run) for run in runs) for shape in shapes]


class GraphBuilder:
    """Builds a `Graph` step by step.

    Tensors are leaves, numbered from 0 with the inputs first, or steps, numbered down from -1.
    """

    def __init__(self, inputs: Sequence[Input], constants: Constants) -> None:
        self._constants, self._pending = constants, Constants()
        self._leaves: list[Input | Integers | Floats] = list(inputs)
        self._steps: list[tuple[Operator, tuple[int, ...]]] = []
        self._made: dict[object, int] = {}

    def maker(self, tensor: int) -> tuple[Operator, tuple[int, ...]]:
        """The operator that computes a step, and its operands."""
        return self._steps[~tensor]

    def pruned(self, outputs: list[int]) -> Graph:
        live = {*outputs, *(n for n, leaf in enumerate(self._leaves) if isinstance(leaf, Input))}
        for step in reversed(range(len(self._steps))):
            if ~step in live:
                live.update(self._steps[step][1])
        kept = sorted(live, key=lambda tensor: (tensor < 0, abs(tensor)))
        number = {tensor: n for n, tensor in enumerate(kept)}
        pending = self._pending.contents()
        leaves = [self._stored(self._leaves[tensor], pending) for tensor in kept if tensor >= 0]
        operators: dict[Operator, int] = {}
        steps, operands = [], []
        for tensor in kept[len(leaves) :]:
            operator, reads = self._steps[~tensor]
            steps.append(operators.setdefault(operator, len(operators)))
            operands += [number[x] if x >= 0 else number[x] - number[tensor] for x in reads]
        for part in (*leaves, *operators):
            if any(abs(n) >= 2**31 for size in part.shape for n in per_row(size)):
                raise Unsupported("has a size that does not grow in step with the number of rows")
        return Graph(
            tuple(leaves), tuple(operators), tuple(steps), tuple(operands), tuple(number[x] for x in outputs)
        )

    def _stored(self, leaf: Input | Integers | Floats, pending: Sequence[bytes]) -> Input | Integers | Floats:
        """Only the constants that survive pruning join the bundle."""
        if not isinstance(leaf, Floats):
            return leaf
        value = np.frombuffer(pending[leaf.constant], "<f4")
        return Floats(leaf.shape, self._constants.add(value), leaf.stored, leaf.axes)

    def leaf(self, leaf: Integers | Floats) -> int:
        if leaf not in self._made:
            self._made[leaf] = len(self._leaves)
            self._leaves.append(leaf)
        return self._made[leaf]

    def integers(self, values: Sequence[int], shape: Shape | None = None) -> int:
        return self.leaf(Integers((len(values),) if shape is None else shape, tuple(map(int, values))))

    def floats(self, value: np.ndarray | float) -> int:
        return self.leaf(Floats(np.shape(value), self._pending.add(np.asarray(value))))

    def step(
        self,
        builtin: str,
        operands: Sequence[int],
        shape: Sequence[int],
        options: Sequence[int | float] = (),
        dtype: Dtype = "float32",
    ) -> int:
        step = (Operator(builtin, len(operands), tuple(shape), tuple(options), dtype), tuple(operands))
        if step not in self._made:
            self._made[step] = ~len(self._steps)
            self._steps.append(step)
        return self._made[step]

    def about(self, tensor: int) -> Input | Integers | Floats | Operator:
        return self._leaves[tensor] if tensor >= 0 else self._steps[~tensor][0]

    def made_by(self, tensor: int, builtin: str) -> bool:
        return tensor < 0 and self._steps[~tensor][0].builtin == builtin

    def reshape(self, tensor: int, shape: Shape) -> int:
        if self.made_by(tensor, "RESHAPE"):
            tensor = self._steps[~tensor][1][0]
        about = self.about(tensor)
        if about.shape == shape:
            return tensor
        if isinstance(about, Floats):
            return self.leaf(Floats(shape, about.constant, about.stored, about.axes))
        assert not isinstance(about, Integers)
        # With -1 for the rows, a finished model can be resized to any batch.
        open_axes = [axis for axis, n in enumerate(shape) if grows(n)]
        target = [-1 if [axis] == open_axes else n for axis, n in enumerate(shape)]
        return self.step("RESHAPE", [tensor, self.integers(target)], shape, dtype=about.dtype)

    def transpose(self, tensor: int, axes: Sequence[int]) -> int:
        about = self.about(tensor)
        result = tuple(about.shape[axis] for axis in axes)
        order = [axis for axis in axes if about.shape[axis] != 1]
        if order == sorted(order):
            return self.reshape(tensor, result)
        if isinstance(about, Floats) and not about.axes:
            return self.leaf(Floats(result, about.constant, about.shape, tuple(axes)))
        if len(axes) > MAX_RANK:  # axes that stay neighbours move as one
            place = [order.index(axis) - n for n, axis in enumerate(sorted(order))]
            (shape,) = merged([tuple(about.shape[axis] for axis in sorted(order))], place)
            firsts = [axis for n, axis in enumerate(sorted(order)) if n == 0 or place[n] != place[n - 1]]
            tensor, axes = self.reshape(tensor, shape), [firsts.index(a) for a in order if a in firsts]
            result = tuple(shape[axis] for axis in axes)
        return self.step("TRANSPOSE", [tensor, self.integers(axes)], result)

    def concatenate(self, tensors: list[int], axis: int) -> int:
        if len(tensors) > _MAX_JOINED:
            groups = [tensors[n : n + _MAX_JOINED] for n in range(0, len(tensors), _MAX_JOINED)]
            return self.concatenate([self.concatenate(group, axis) for group in groups], axis)
        if len(tensors) == 1:
            return tensors[0]
        shape = list(self.about(tensors[0]).shape)
        shape[axis] = sum(self.about(tensor).shape[axis] for tensor in tensors)
        return self.step("CONCATENATION", tensors, shape, (axis, 0))
