"""From primitives to TFLite's builtin operators."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..graph import ROWS, Dtype, Floats, Graph, Input, Integers, Operator, per_row
from .expression import Node, Shape, Unsupported, in_order

_SAME_NAME = {
    "abs",
    "cos",
    "exp",
    "floor",
    "log",
    "logistic",
    "relu",
    "round",
    "rsqrt",
    "sin",
    "sqrt",
    "tanh",
}
_ALIASES = {"reshape", "stop", "slope", "custom"}  # their data is their first input's
_ARITHMETIC = {"add", "sub", "mul", "div"}
_RELU, _CLAMP_TO_ONE = 1, 2  # fused activations
_INT32 = 2
_MAX_RANK = 4  # some kernels of tflite-runtime 2.14 take no more
_MAX_JOINED = 4  # nor does XNNPACK concatenate more at once


class Constants:
    """The float constants of a bundle's graphs, each kept once."""

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}

    def add(self, value: np.ndarray) -> int:
        return self._numbers.setdefault(value.astype("<f4").tobytes(), len(self._numbers))

    def contents(self) -> tuple[bytes, ...]:
        return tuple(self._numbers)


def to_graph(inputs: Sequence[Node], outputs: Sequence[Node], constants: Constants) -> Graph:
    return _Lowering(inputs, outputs, constants).graph()


def _operands(node: Node) -> Sequence[Node]:
    return node.inputs[:1] if node.op in _ALIASES else node.inputs


def _merged(shapes: Sequence[Shape], labels: Sequence[object]) -> list[Shape]:
    """The shapes with each run of axes that have equal labels made into one axis."""
    # Two axes that both grow with the rows stay apart, since no size can stand for their product.
    growing = itertools.accumulate(max(sizes) > ROWS // 2 for sizes in zip(*shapes, strict=True))
    keys = [(label, max(count, 1)) for label, count in zip(labels, growing, strict=True)]
    runs = [list(run) for _, run in itertools.groupby(range(len(keys)), keys.__getitem__)]
    return [tuple(math.prod(shape[axis] for axis in run) for run in runs) for shape in shapes]


def _around(shape: Shape, axis: int) -> Shape:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


class _Lowering:
    """Tensors are leaves, numbered from 0, or steps, numbered down from -1.

    Nodes are lowered on demand, so that a transpose absorbed by a product or a bias fused into a
    convolution leaves nothing behind. A tensor keeps whichever shape made it and is reshaped when read.
    """

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node], constants: Constants) -> None:
        self._constants, self._outputs = constants, outputs
        self._leaves: list[Input | Integers | Floats] = [Input(x.shape or (1,), x.attr) for x in inputs]
        self._steps: list[tuple[Operator, tuple[int, ...]]] = []
        self._pending = Constants()
        self._made: dict[object, int] = {}
        self._tensors: dict[Node, int] = {}
        self._nodes = in_order(outputs, _operands)
        self._uses = Counter([*outputs, *(x for node in self._nodes for x in _operands(node))])
        for tensor, x in enumerate(inputs):
            self._tensors[x] = tensor if x.attr == "float32" else self._step("CAST", [tensor], x.shape)

    def graph(self) -> Graph:
        for node in self._nodes:
            if node not in self._tensors:
                self._tensors[node] = self._lower(node)
        outputs: list[int] = []
        for node in self._outputs:
            shape = node.shape or (1,)
            tensor = self._read(node, shape)
            while tensor >= 0 or tensor in outputs:  # each output needs a buffer of its own
                tensor = self._step("RESHAPE", [tensor, self._integers(shape)], shape)
            outputs.append(tensor)
        return self._pruned(outputs)

    def _pruned(self, outputs: list[int]) -> Graph:
        live = {*outputs, *(n for n, leaf in enumerate(self._leaves) if isinstance(leaf, Input))}
        for step in reversed(range(len(self._steps))):
            if ~step in live:
                live.update(self._steps[step][1])
        kept = sorted(live, key=lambda tensor: (tensor < 0, abs(tensor)))
        number = {tensor: n for n, tensor in enumerate(kept)}
        leaves = [self._stored(self._leaves[tensor]) for tensor in kept if tensor >= 0]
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

    def _stored(self, leaf: Input | Integers | Floats) -> Input | Integers | Floats:
        """Only the constants that survive pruning join the bundle."""
        if not isinstance(leaf, Floats):
            return leaf
        value = np.frombuffer(self._pending.contents()[leaf.constant], "<f4")
        return Floats(leaf.shape, self._constants.add(value), leaf.stored, leaf.axes)

    def _leaf(self, leaf: Integers | Floats) -> int:
        if leaf not in self._made:
            self._made[leaf] = len(self._leaves)
            self._leaves.append(leaf)
        return self._made[leaf]

    def _integers(self, values: Sequence[int], shape: Shape | None = None) -> int:
        return self._leaf(Integers((len(values),) if shape is None else shape, tuple(map(int, values))))

    def _floats(self, value: np.ndarray | float) -> int:
        return self._leaf(Floats(np.shape(value), self._pending.add(np.asarray(value))))

    def _step(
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

    def _about(self, tensor: int) -> Input | Integers | Floats | Operator:
        return self._leaves[tensor] if tensor >= 0 else self._steps[~tensor][0]

    def _is(self, tensor: int, builtin: str) -> bool:
        return tensor < 0 and self._steps[~tensor][0].builtin == builtin

    def _reshape(self, tensor: int, shape: Shape) -> int:
        if self._is(tensor, "RESHAPE"):
            tensor = self._steps[~tensor][1][0]
        about = self._about(tensor)
        if about.shape == shape:
            return tensor
        if isinstance(about, Floats):
            return self._leaf(Floats(shape, about.constant, about.stored, about.axes))
        assert not isinstance(about, Integers)
        # With -1 for the rows, a finished model can be resized to any batch.
        open_axes = [axis for axis, n in enumerate(shape) if n > ROWS // 2]
        target = [-1 if [axis] == open_axes else n for axis, n in enumerate(shape)]
        return self._step("RESHAPE", [tensor, self._integers(target)], shape, dtype=about.dtype)

    def _read(self, node: Node, shape: Shape | None = None) -> int:
        return self._reshape(self._tensors[node], node.shape if shape is None else shape)

    def _indices(self, node: Node, shape: Shape) -> int:
        if node.value is not None:
            return self._integers(node.value.ravel().tolist(), shape)
        tensor = self._tensors[node]
        if self._is(tensor, "CAST"):
            source = self._steps[~tensor][1][0]
            if getattr(self._about(source), "dtype", None) == "int32":
                return self._reshape(source, shape)
        return self._step("CAST", [self._read(node, shape)], shape, dtype="int32")

    def _transpose(self, tensor: int, axes: Sequence[int]) -> int:
        about = self._about(tensor)
        result = tuple(about.shape[axis] for axis in axes)
        order = [axis for axis in axes if about.shape[axis] != 1]
        if order == sorted(order):
            return self._reshape(tensor, result)
        if isinstance(about, Floats) and not about.axes:
            return self._leaf(Floats(result, about.constant, about.shape, tuple(axes)))
        if len(axes) > _MAX_RANK:  # axes that stay neighbours move as one
            place = [order.index(axis) - n for n, axis in enumerate(sorted(order))]
            (shape,) = _merged([tuple(about.shape[axis] for axis in sorted(order))], place)
            firsts = [axis for n, axis in enumerate(sorted(order)) if n == 0 or place[n] != place[n - 1]]
            tensor, axes = self._reshape(tensor, shape), [firsts.index(a) for a in order if a in firsts]
            result = tuple(shape[axis] for axis in axes)
        return self._step("TRANSPOSE", [tensor, self._integers(axes)], result)

    def _lower(self, node: Node) -> int:
        op = node.op
        if node.value is not None:
            if node.value.dtype == object:
                return self._step("CAST", [self._indices(node, node.shape)], node.shape)
            return self._floats(node.value)
        if op in _ALIASES:
            return self._tensors[node.inputs[0]]
        if (fused := self._fused(node)) is not None:
            return fused
        if op in _SAME_NAME:
            x = self._tensors[node.inputs[0]]
            return self._step(op.upper(), [x], self._about(x).shape)
        if op in _ARITHMETIC or op in ("maximum", "minimum", "pooled", "pow", "greater", "equal", "select"):
            return self._elementwise(node)
        if op in ("sum", "max"):
            return self._reduction(node)
        if op in ("slice", "pad", "concat", "reverse", "cumsum"):
            return self._along_axis(node)
        if op in ("conv", "depthwise", "max_pool", "average_pool"):
            return self._windowed(node)
        return getattr(self, f"_lower_{op}")(node)

    def _fused(self, node: Node) -> int | None:
        """Fold a constant bias or a ReLU into the operator before it, when nothing else reads that."""
        if node.op not in ("add", "relu") or (tensor := self._tensors[node.inputs[0]]) >= 0:
            return None
        source = node.inputs[0]
        while self._uses[source] == 1 and source.op == "reshape":
            source = source.inputs[0]
        if self._uses[source] != 1 or source.op in _ALIASES:
            return None
        operator, operands = self._steps[~tensor]
        slot = {"ADD": 0, "SUB": 0, "FULLY_CONNECTED": 0, "CONV_2D": 3, "DEPTHWISE_CONV_2D": 4}.get(
            operator.builtin
        )
        if slot is None or operator.options[slot]:
            return None
        if node.op == "relu":
            options = (*operator.options[:slot], _RELU, *operator.options[slot + 1 :])
            return self._step(operator.builtin, operands, operator.shape, options)
        bias, channels = node.inputs[1].value, operator.shape[-1:]
        if bias is None or len(operands) != 3 or operands[2] != self._floats(np.zeros(channels)):
            return None
        if bias.shape[-1:] != channels or (bias.size,) != channels or node.shape != node.inputs[0].shape:
            return None
        operands = (*operands[:2], self._floats(bias.reshape(channels)))
        return self._step(operator.builtin, operands, operator.shape, operator.options)

    def _elementwise(self, node: Node) -> int:
        shape = node.shape
        shapes = [(1,) * (node.rank - x.rank) + x.shape for x in node.inputs]
        # Work in the shape that the largest operand already has, when the others can follow it.
        held = next((self._about(self._tensors[x]).shape for x in node.inputs if x.size == node.size), shape)
        last = held[-1] if held else 1
        if len(held) <= _MAX_RANK and all(
            x.size in (1, node.size) or x.size == s[-1] == last == shape[-1]
            for x, s in zip(node.inputs, shapes, strict=True)
        ):
            shape = held
            shapes = [held if x.size == node.size else (last,) if x.size > 1 else () for x in node.inputs]
        elif node.rank > _MAX_RANK:
            axes = [axis for axis, n in enumerate(shape) if n != 1]
            labels = [tuple(s[axis] == 1 for s in shapes) for axis in axes]
            shape, *shapes = _merged([tuple(s[axis] for axis in axes) for s in (shape, *shapes)], labels)
        operands = [self._read(x, s) for x, s in zip(node.inputs, shapes, strict=True)]
        if node.op in ("greater", "equal"):
            return self._step("CAST", [self._step(node.op.upper(), operands, shape, dtype="bool")], shape)
        if node.op == "select":
            truth = self._step("CAST", operands[:1], shapes[0], dtype="bool")
            return self._step("SELECT_V2", [truth, *operands[1:]], shape)
        builtin = "MAXIMUM" if node.op == "pooled" else node.op.upper()
        return self._step(builtin, operands, shape, (0,) if node.op in _ARITHMETIC else ())

    def _lower_step(self, node: Node) -> int:
        """1 where a nonnegative x is not 0: times 2**127, any normal float is at least 1, and is clamped."""
        x = self._tensors[node.inputs[0]]
        shape = self._about(x).shape
        if len(shape) > _MAX_RANK:
            x = self._reshape(x, shape := (node.size,))
        return self._step("MUL", [x, self._floats(2.0**127)], shape, (_CLAMP_TO_ONE,))

    def _reduction(self, node: Node) -> int:
        (x,) = node.inputs
        labels = [axis in node.attr for axis in range(x.rank)]
        shape, result = _merged([x.shape, node.shape], labels)
        axes = [axis for axis, n in enumerate(shape) if result[axis] != n]
        builtin = "SUM" if node.op == "sum" else "REDUCE_MAX"
        return self._step(builtin, [self._read(x, shape), self._integers(axes)], result, (1,))

    def _along_axis(self, node: Node) -> int:
        axis = node.attr if isinstance(node.attr, int) else node.attr[0]
        shapes = [x.shape for x in (node, *node.inputs)]
        if node.rank > _MAX_RANK:
            shapes, axis = [_around(shape, axis) for shape in shapes], 1
        shape = shapes[0]
        operands = [self._read(x, s) for x, s in zip(node.inputs, shapes[1:], strict=True)]
        if node.op == "concat":
            return self._concatenate(operands, axis)
        if node.op == "reverse":
            return self._step("REVERSE_V2", [*operands, self._integers([axis])], shape)
        if node.op == "cumsum":
            return self._step(
                "CUMSUM", [*operands, self._integers([axis], ())], shape, [*map(int, node.attr[1:])]
            )
        start = [node.attr[1] if n == axis else 0 for n in range(len(shape))]
        if node.op == "slice":
            sizes = [-1 if n != axis and size > ROWS // 2 else size for n, size in enumerate(shape)]
            return self._step("SLICE", [*operands, self._integers(start), self._integers(sizes)], shape)
        widths = [
            n for s, big, small in zip(start, shape, shapes[1], strict=True) for n in (s, big - small - s)
        ]
        return self._step("PAD", [*operands, self._integers(widths, (len(shape), 2))], shape)

    def _concatenate(self, tensors: list[int], axis: int) -> int:
        if len(tensors) > _MAX_JOINED:
            groups = [tensors[n : n + _MAX_JOINED] for n in range(0, len(tensors), _MAX_JOINED)]
            return self._concatenate([self._concatenate(group, axis) for group in groups], axis)
        if len(tensors) == 1:
            return tensors[0]
        shape = list(self._about(tensors[0]).shape)
        shape[axis] = sum(self._about(tensor).shape[axis] for tensor in tensors)
        return self._step("CONCATENATION", tensors, shape, (axis, 0))

    def _lower_transpose(self, node: Node) -> int:
        return self._transpose(self._read(node.inputs[0]), node.attr)

    def _lower_broadcast(self, node: Node) -> int:
        (x,) = node.inputs
        source, shape = _merged([x.shape, node.shape], [n == 1 for n in x.shape])
        return self._step("BROADCAST_TO", [self._read(x, source), self._integers(shape)], shape)

    def _lower_rows(self, node: Node) -> int:
        return self._step("CAST", [self._integers([ROWS], ())], ())

    def _range(self, count: int) -> int:
        return self._step("RANGE", [self._integers([n], ()) for n in (0, count, 1)], (count,), dtype="int32")

    def _lower_iota(self, node: Node) -> int:
        return self._step("CAST", [self._range(node.size)], node.shape)

    def _lower_softmax(self, node: Node) -> int:
        shape = (node.size // node.shape[-1], node.shape[-1])
        return self._step("SOFTMAX", [self._read(node.inputs[0], shape)], shape, (1.0,))

    def _lower_argmax(self, node: Node) -> int:
        x = self._read(node.inputs[0], (node.size, node.inputs[0].shape[-1]))
        found = self._step("ARG_MAX", [x, self._integers([1], ())], (node.size,), (_INT32,), "int32")
        return self._step("CAST", [found], (node.size,))

    def _lower_take(self, node: Node) -> int:
        table, indices = node.inputs
        if table.shape[0] == 1:
            operands = [self._read(table, table.shape[1:]), self._indices(indices, (indices.size,))]
            return self._step("GATHER", operands, node.shape[1:], (0, 0))
        return self._step(
            "GATHER", [self._read(table), self._indices(indices, indices.shape)], node.shape, (1, 1)
        )

    def _lower_scatter(self, node: Node) -> int:
        values, indices = node.inputs
        groups, count, width = values.shape
        where, shape = self._indices(indices, (groups * count, 1)), node.shape[1:]
        if groups != 1:
            shape = (groups * node.shape[1], width)
            first = [self._reshape(self._range(groups), (groups, 1)), self._integers([node.shape[1]], ())]
            offsets = self._step("MUL", first, (groups, 1), (0,), "int32")
            where = self._step(
                "ADD", [self._indices(indices, indices.shape), offsets], indices.shape, (0,), "int32"
            )
            where = self._reshape(where, (groups * count, 1))
        updates = self._read(values, (groups * count, width))
        return self._step("SCATTER_ND", [where, updates, self._integers(shape)], shape)

    def _matrices(self, x: Node, flipped: bool = False) -> int:
        """`x` as one matrix or a stack of them, transposed if asked, undoing a transpose where it can."""
        swap = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
        if flipped and x.op == "transpose" and x.attr == swap:
            return self._matrices(x.inputs[0])
        shape = x.shape if x.rank == 2 else (math.prod(x.shape[:-2]), *x.shape[-2:])
        tensor = self._read(x, shape)
        return self._transpose(tensor, (1, 0) if x.rank == 2 else (0, 2, 1)) if flipped else tensor

    def _lower_matmul(self, node: Node) -> int:
        a, b = node.inputs
        shape = node.shape if node.rank == 2 else (math.prod(node.shape[:-2]), *node.shape[-2:])
        if node.rank == 2 and isinstance(self._about(self._tensors[b]), Floats):
            operands = [self._matrices(a), self._matrices(b, flipped=True), self._floats(np.zeros(shape[1]))]
            return self._step("FULLY_CONNECTED", operands, shape, (0,))
        swap = (*range(node.rank - 2), node.rank - 1, node.rank - 2)
        a_flipped, b_flipped = (x.op == "transpose" and x.attr == swap for x in (a, b))
        if a_flipped and node.rank == 2 and b.size < a.size and a.shape[1] > ROWS // 2:
            # A weight's gradient. Only the right operand can be read either way, so transpose the smaller.
            operands = [self._matrices(b, flipped=True), self._matrices(a, flipped=True)]
            return self._transpose(self._step("BATCH_MATMUL", operands, shape[::-1], (0, 0)), (1, 0))
        operands = [self._matrices(a), self._matrices(b, b_flipped)]
        return self._step("BATCH_MATMUL", operands, shape, (0, int(b_flipped)))

    def _windowed(self, node: Node) -> int:
        same, rows, columns = node.attr
        x = self._read(node.inputs[0])
        sliding = (int(not same), columns.stride, rows.stride)
        if node.op in ("max_pool", "average_pool"):
            return self._step(
                f"{node.op.upper()}_2D", [x], node.shape, (*sliding, columns.size, rows.size, 0)
            )
        kernel, bias = node.inputs[1], self._floats(np.zeros(node.shape[-1]))
        rest = (0, columns.dilation, rows.dilation)
        if node.op == "conv":
            filters = self._transpose(self._read(kernel), (3, 0, 1, 2))
            return self._step("CONV_2D", [x, filters, bias], node.shape, (*sliding, *rest))
        filters = self._read(kernel, (1, *kernel.shape[:2], node.shape[-1]))
        return self._step(
            "DEPTHWISE_CONV_2D", [x, filters, bias], node.shape, (*sliding, kernel.shape[3], *rest)
        )
