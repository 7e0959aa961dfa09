"""From primitives to TFLite's builtin operators."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..graph import ROWS, Floats, Graph, Input, grows
from .expression import Expr, Shape, in_order, regrouped
from .graph_builder import MAX_RANK, Constants, GraphBuilder, merged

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
_ACTIVATION_OPTION = {"ADD": 0, "SUB": 0, "FULLY_CONNECTED": 0, "CONV_2D": 3, "DEPTHWISE_CONV_2D": 4}
_INT32 = 2


def to_graph(inputs: Sequence[Expr], outputs: Sequence[Expr], constants: Constants) -> Graph:
    return _Lowering(inputs, outputs, constants).graph()


def _operands(node: Expr) -> Sequence[Expr]:
    return node.inputs[:1] if node.op in _ALIASES else node.inputs


def _around(shape: Shape, axis: int) -> Shape:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


class _Lowering(GraphBuilder):
    """A tensor keeps whichever shape made it, and is reshaped only when an operator needs another.

    Every node is lowered, but a transpose that a product absorbs, or a sum fused with its ReLU, is then
    read by nothing and is pruned.
    """

    def __init__(self, inputs: Sequence[Expr], outputs: Sequence[Expr], constants: Constants) -> None:
        super().__init__([Input(x.shape or (1,), x.attr) for x in inputs], constants)
        self._outputs = outputs
        self._tensors: dict[Expr, int] = {}
        self._nodes = in_order(outputs, _operands)
        self._uses = Counter([*outputs, *(x for node in self._nodes for x in _operands(node))])
        for tensor, x in enumerate(inputs):
            self._tensors[x] = tensor if x.attr == "float32" else self.step("CAST", [tensor], x.shape or (1,))

    def graph(self) -> Graph:
        for node in self._nodes:
            if node not in self._tensors:
                self._tensors[node] = self._lower(node)
        outputs: list[int] = []
        for node in self._outputs:
            shape = node.shape or (1,)
            tensor = self._read(node, shape)
            while tensor >= 0 or tensor in outputs:  # each output needs a buffer of its own
                tensor = self.step("RESHAPE", [tensor, self.integers(shape)], shape)
            outputs.append(tensor)
        return self.pruned(outputs)

    def _read(self, node: Expr, shape: Shape | None = None) -> int:
        return self.reshape(self._tensors[node], node.shape if shape is None else shape)

    def _indices(self, node: Expr, shape: Shape) -> int:
        if node.value is not None:
            return self.integers(node.value.ravel().tolist(), shape)
        tensor = self._tensors[node]
        if self.made_by(tensor, "CAST"):
            source = self.maker(tensor)[1][0]
            if getattr(self.about(source), "dtype", None) == "int32":
                return self.reshape(source, shape)
        return self.step("CAST", [self._read(node, shape)], shape, dtype="int32")

    def _lower(self, node: Expr) -> int:
        op = node.op
        if node.value is not None:
            if node.value.dtype == object:
                return self.step("CAST", [self._indices(node, node.shape)], node.shape)
            return self.floats(node.value)
        if op in _ALIASES:
            return self._tensors[node.inputs[0]]
        if (fused := self._fused(node)) is not None:
            return fused
        if op in _SAME_NAME:
            x = self._tensors[node.inputs[0]]
            return self.step(op.upper(), [x], self.about(x).shape)
        if op in _ARITHMETIC or op in ("maximum", "minimum", "pooled", "pow", "greater", "equal", "select"):
            return self._elementwise(node)
        if op in ("sum", "max"):
            return self._reduction(node)
        if op in ("slice", "concat", "reverse", "cumsum"):
            return self._along_axis(node)
        if op in ("conv", "depthwise", "max_pool", "average_pool"):
            return self._windowed(node)
        return getattr(self, f"_lower_{op}")(node)

    def _fused(self, node: Expr) -> int | None:
        """Fold a constant bias or a ReLU into the operator before it, when nothing else reads that."""
        if node.op not in ("add", "relu") or (tensor := self._tensors[node.inputs[0]]) >= 0:
            return None
        source = node.inputs[0]
        while self._uses[source] == 1 and source.op == "reshape":
            source = source.inputs[0]
        if self._uses[source] != 1 or source.op in _ALIASES:
            return None
        operator, operands = self.maker(tensor)
        slot = _ACTIVATION_OPTION.get(operator.builtin)
        if slot is None or operator.options[slot]:
            return None
        if node.op == "relu":
            options = (*operator.options[:slot], _RELU, *operator.options[slot + 1 :])
            return self.step(operator.builtin, operands, operator.shape, options)
        bias, channels = node.inputs[1].value, operator.shape[-1:]
        if bias is None or len(operands) != 3 or operands[2] != self.floats(np.zeros(channels)):
            return None
        if bias.shape[-1:] != channels or (bias.size,) != channels or node.shape != node.inputs[0].shape:
            return None
        operands = (*operands[:2], self.floats(bias.reshape(channels)))
        return self.step(operator.builtin, operands, operator.shape, operator.options)

    def _elementwise(self, node: Expr) -> int:
        shape = node.shape
        shapes = [(1,) * (node.rank - x.rank) + x.shape for x in node.inputs]
        # Work in the shape that the largest operand already has, when the others can follow it.
        held = next((self.about(self._tensors[x]).shape for x in node.inputs if x.size == node.size), shape)
        followed = [s for s in (regrouped(s, shape, held) for s in shapes) if s is not None]
        if len(held) <= MAX_RANK and len(followed) == len(shapes):
            shape, shapes = held, followed
        elif node.rank > MAX_RANK:
            axes = [axis for axis, n in enumerate(shape) if n != 1]
            labels = [tuple(s[axis] == 1 for s in shapes) for axis in axes]
            shape, *shapes = merged([tuple(s[axis] for axis in axes) for s in (shape, *shapes)], labels)
        if any(x.size == node.size for x in node.inputs):  # leading ones then say nothing
            shapes = [s if s == shape else tuple(itertools.dropwhile(lambda n: n == 1, s)) for s in shapes]
        operands = [self._read(x, s) for x, s in zip(node.inputs, shapes, strict=True)]
        if node.op in ("greater", "equal"):
            return self.step("CAST", [self.step(node.op.upper(), operands, shape, dtype="bool")], shape)
        if node.op == "select":
            truth = self.step("CAST", operands[:1], shapes[0], dtype="bool")
            return self.step("SELECT_V2", [truth, *operands[1:]], shape)
        builtin = "MAXIMUM" if node.op == "pooled" else node.op.upper()
        return self.step(builtin, operands, shape, (0,) if node.op in _ARITHMETIC else ())

    def _lower_step(self, node: Expr) -> int:
        """1 where a nonnegative x is not 0: times 2**127, any normal float is at least 1, and is clamped."""
        x = self._tensors[node.inputs[0]]
        shape = self.about(x).shape
        if len(shape) > MAX_RANK:
            x = self.reshape(x, shape := (node.size,))
        return self.step("MUL", [x, self.floats(2.0**127)], shape, (_CLAMP_TO_ONE,))

    def _reduction(self, node: Expr) -> int:
        (x,) = node.inputs
        labels = [axis in node.attr for axis in range(x.rank)]
        shape, result = merged([x.shape, node.shape], labels)
        axes = [axis for axis, n in enumerate(shape) if result[axis] != n]
        builtin = "SUM" if node.op == "sum" else "REDUCE_MAX"
        return self.step(builtin, [self._read(x, shape), self.integers(axes)], result, (1,))

    def _along_axis(self, node: Expr) -> int:
        axis = node.attr if node.op in ("concat", "reverse") else node.attr[0]
        shapes = [x.shape for x in (node, *node.inputs)]
        if node.rank > MAX_RANK:
            shapes, axis = [_around(shape, axis) for shape in shapes], 1
        shape = shapes[0]
        operands = [self._read(x, s) for x, s in zip(node.inputs, shapes[1:], strict=True)]
        if node.op == "concat":
            return self.concatenate(operands, axis)
        if node.op == "reverse":
            return self.step("REVERSE_V2", [*operands, self.integers([axis])], shape)
        if node.op == "cumsum":
            return self.step(
                "CUMSUM", [*operands, self.integers([axis], ())], shape, [*map(int, node.attr[1:])]
            )
        start = [node.attr[1] if n == axis else 0 for n in range(len(shape))]
        sizes = [-1 if n != axis and grows(size) else size for n, size in enumerate(shape)]
        return self.step("SLICE", [*operands, self.integers(start), self.integers(sizes)], shape)

    def _lower_pad(self, node: Expr) -> int:
        """As rows padded at their ends, which XNNPACK does several times faster than an inner axis."""
        (x,), (axis, before) = node.inputs, node.attr
        outer, length, inner = _around(x.shape, axis)
        widths = [0, 0, before * inner, (node.shape[axis] - before - length) * inner]
        operands = [self._read(x, (outer, length * inner)), self.integers(widths, (2, 2))]
        return self.step("PAD", operands, (outer, node.shape[axis] * inner))

    def _lower_transpose(self, node: Expr) -> int:
        return self.transpose(self._read(node.inputs[0]), node.attr)

    def _lower_broadcast(self, node: Expr) -> int:
        """By adding zeros along one axis after another: BROADCAST_TO is a hundred times slower."""
        (x,) = node.inputs
        source, target = x.shape, node.shape
        if node.rank > MAX_RANK:
            axes = [axis for axis, n in enumerate(target) if n != 1]
            source, target = ([shape[axis] for axis in axes] for shape in (source, target))
            source, target = merged([tuple(source), tuple(target)], [n == 1 for n in source])
        tensor, shape = self._read(x, source), list(source)
        for axis in reversed(range(len(target))):
            if shape[axis] != target[axis]:
                shape[axis] = target[axis]
                line = (target[axis], *[1] * (len(target) - axis - 1))
                if grows(target[axis]):
                    zeros = self.step("BROADCAST_TO", [self.floats(0.0), self.integers(line)], line)
                else:
                    zeros = self.floats(np.zeros(line))
                tensor = self.step("ADD", [tensor, zeros], shape, (0,))
        return tensor

    def _lower_rows(self, node: Expr) -> int:
        return self.step("CAST", [self.integers([ROWS], ())], ())

    def _range(self, count: int) -> int:
        return self.step("RANGE", [self.integers([n], ()) for n in (0, count, 1)], (count,), dtype="int32")

    def _lower_iota(self, node: Expr) -> int:
        return self.step("CAST", [self._range(node.size)], node.shape)

    def _lower_softmax(self, node: Expr) -> int:
        shape = (node.size // node.shape[-1], node.shape[-1])
        return self.step("SOFTMAX", [self._read(node.inputs[0], shape)], shape, (1.0,))

    def _lower_argmax(self, node: Expr) -> int:
        x = self._read(node.inputs[0], (node.size, node.inputs[0].shape[-1]))
        found = self.step("ARG_MAX", [x, self.integers([1], ())], (node.size,), (_INT32,), "int32")
        return self.step("CAST", [found], (node.size,))

    def _lower_take(self, node: Expr) -> int:
        table, indices = node.inputs
        if table.shape[0] == 1:
            operands = [self._read(table, table.shape[1:]), self._indices(indices, (indices.size,))]
            return self.step("GATHER", operands, node.shape[1:], (0, 0))
        rank = 2 if table.shape[2] == 1 else 3
        operands = [self._read(table, table.shape[:rank]), self._indices(indices, indices.shape)]
        return self.step("GATHER", operands, node.shape[:rank], (1, 1))

    def _lower_scatter(self, node: Expr) -> int:
        values, indices = node.inputs
        groups, count, width = values.shape
        where, shape = self._indices(indices, (groups * count, 1)), node.shape[1:]
        if groups != 1 and count == width == 1:  # a one-hot matrix, made in the shape that it is used in
            pairs = [self.reshape(self._range(groups), (groups, 1)), where]
            where, shape = self.step("CONCATENATION", pairs, (groups, 2), (1, 0), "int32"), node.shape[:2]
            return self.step(
                "SCATTER_ND", [where, self._read(values, (groups,)), self.integers(shape)], shape
            )
        if groups != 1:
            shape = (groups * node.shape[1], width)
            first = [self.reshape(self._range(groups), (groups, 1)), self.integers([node.shape[1]], ())]
            offsets = self.step("MUL", first, (groups, 1), (0,), "int32")
            where = self.step(
                "ADD", [self._indices(indices, indices.shape), offsets], indices.shape, (0,), "int32"
            )
            where = self.reshape(where, (groups * count, 1))
        updates = self._read(values, (groups * count, width))
        return self.step("SCATTER_ND", [where, updates, self.integers(shape)], shape)

    def _matrices(self, x: Expr, flipped: bool = False) -> int:
        """`x` as one matrix or a stack of them, transposed if asked, undoing a transpose where it can."""
        swap = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
        if flipped and x.op == "transpose" and x.attr == swap:
            return self._matrices(x.inputs[0])
        shape = x.shape if x.rank == 2 else (math.prod(x.shape[:-2]), *x.shape[-2:])
        tensor = self._read(x, shape)
        return self.transpose(tensor, (1, 0) if x.rank == 2 else (0, 2, 1)) if flipped else tensor

    def _lower_matmul(self, node: Expr) -> int:
        a, b = node.inputs
        shape = node.shape if node.rank == 2 else (math.prod(node.shape[:-2]), *node.shape[-2:])
        if node.rank == 2 and isinstance(self.about(self._tensors[b]), Floats):
            operands = [self._matrices(a), self._matrices(b, flipped=True), self.floats(np.zeros(shape[1]))]
            return self.step("FULLY_CONNECTED", operands, shape, (0,))
        swap = (*range(node.rank - 2), node.rank - 1, node.rank - 2)
        a_flipped, b_flipped = (x.op == "transpose" and x.attr == swap for x in (a, b))
        if a_flipped and node.rank == 2 and b.size < a.size and grows(a.shape[1]):
            # A weight's gradient. Only the right operand can be read either way, so transpose the smaller.
            operands = [self._matrices(b, flipped=True), self._matrices(a, flipped=True)]
            return self.transpose(self.step("BATCH_MATMUL", operands, shape[::-1], (0, 0)), (1, 0))
        operands = [self._matrices(a), self._matrices(b, b_flipped)]
        return self.step("BATCH_MATMUL", operands, shape, (0, int(b_flipped)))

    def _windowed(self, node: Expr) -> int:
        same, rows, columns = node.attr
        x = self._read(node.inputs[0])
        sliding = (int(not same), columns.stride, rows.stride)
        if node.op in ("max_pool", "average_pool"):
            return self.step(f"{node.op.upper()}_2D", [x], node.shape, (*sliding, columns.size, rows.size, 0))
        kernel, bias = node.inputs[1], self.floats(np.zeros(node.shape[-1]))
        rest = (0, columns.dilation, rows.dilation)
        if node.op == "conv":
            filters = self.transpose(self._read(kernel), (3, 0, 1, 2))
            return self.step("CONV_2D", [x, filters, bias], node.shape, (*sliding, *rest))
        filters = self._read(kernel, (1, *kernel.shape[:2], node.shape[-1]))
        return self.step(
            "DEPTHWISE_CONV_2D", [x, filters, bias], node.shape, (*sliding, kernel.shape[3], *rest)
        )
