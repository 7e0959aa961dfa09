"""A TFLite graph in the compact form that crosses the wire, with the number of rows left open."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec

# Stands for the number of rows in every shape: `3 * ROWS + 1` is 49 in a batch of 16. It is a prime
# beyond int32, so no real size can be mistaken for it.
ROWS = 8_589_934_609

_MAX_ELEMENTS = 2**29  # of one tensor: 2 GB of float32


def per_row(size: int) -> tuple[int, int]:
    """(a, b) such that `size` means a * rows + b."""
    slope = (size + ROWS // 2) // ROWS
    return slope, size - slope * ROWS


def grows(size: Any) -> Any:
    """Whether a size, or each of an array of them, grows with the number of rows."""
    return size > ROWS // 2


def with_rows(shape: Sequence[int], rows: int) -> tuple[int, ...]:
    return tuple(slope * rows + rest for slope, rest in map(per_row, shape))


class Builtin(NamedTuple):
    """An operator's numbers in TFLite's schema."""

    code: int
    options: int = 0
    version: int = 1


# All that a bundle can ask a device to run. tflite-runtime 2.14 has every one.
BUILTINS = {
    "ABS": Builtin(101),
    "ADD": Builtin(0, 11),
    "ARG_MAX": Builtin(56, 40),
    "AVERAGE_POOL_2D": Builtin(1, 5),
    "BATCH_MATMUL": Builtin(126, 101),
    "BROADCAST_TO": Builtin(130, version=2),
    "CAST": Builtin(53),
    "CONCATENATION": Builtin(2, 10),
    "CONV_2D": Builtin(3, 1),
    "COS": Builtin(108),
    "CUMSUM": Builtin(128, 102),
    "DEPTHWISE_CONV_2D": Builtin(4, 2, version=2),
    "DIV": Builtin(42, 29),
    "EQUAL": Builtin(71),
    "EXP": Builtin(47),
    "FLOOR": Builtin(8),
    "FULLY_CONNECTED": Builtin(9, 8),
    "GATHER": Builtin(36, 23),
    "GREATER": Builtin(61),
    "LOG": Builtin(73),
    "LOGISTIC": Builtin(14),
    "MAXIMUM": Builtin(55),
    "MAX_POOL_2D": Builtin(17, 5),
    "MINIMUM": Builtin(57),
    "MUL": Builtin(18, 21),
    "PAD": Builtin(34),
    "POW": Builtin(78),
    "RANGE": Builtin(96),
    "REDUCE_MAX": Builtin(82, 27),
    "RELU": Builtin(19),
    "RESHAPE": Builtin(22),
    "REVERSE_V2": Builtin(105),
    "ROUND": Builtin(116),
    "RSQRT": Builtin(76),
    "SCATTER_ND": Builtin(122),
    "SELECT_V2": Builtin(123),
    "SIN": Builtin(66),
    "SLICE": Builtin(65),
    "SOFTMAX": Builtin(25, 9),
    "SQRT": Builtin(75),
    "SUB": Builtin(41, 28),
    "SUM": Builtin(74, 27),
    "TANH": Builtin(28),
    "TRANSPOSE": Builtin(39),
}

Dtype = Literal["float32", "int32", "bool"]


class Input(msgspec.Struct, frozen=True, array_like=True, tag=0):
    """A tensor that the caller supplies each time that a graph runs."""

    shape: tuple[int, ...]
    dtype: Dtype = "float32"


class Integers(msgspec.Struct, frozen=True, array_like=True, tag=1):
    """An int32 constant, such as a shape, whose values may depend on the number of rows."""

    shape: tuple[int, ...]
    values: tuple[int, ...]


class Floats(msgspec.Struct, frozen=True, array_like=True, tag=2):
    """One of the bundle's constants, read as `stored`, transposed by `axes` and reshaped to `shape`.

    A frozen kernel is thus sent once, however many graphs use it and in whichever layouts.
    """

    shape: tuple[int, ...]
    constant: int
    stored: tuple[int, ...] = ()
    axes: tuple[int, ...] = ()


class Operator(msgspec.Struct, frozen=True, array_like=True):
    """A builtin with one result. Unrolled loops repeat the same few, so each is listed once."""

    builtin: str
    arity: int
    shape: tuple[int, ...]
    options: tuple[int | float, ...] = ()  # the fields of its options table, in the schema's order
    dtype: Dtype = "float32"


class Graph(msgspec.Struct, frozen=True, array_like=True):
    """A TFLite graph as a list of steps. Tensors are numbered leaves first, then one for each step."""

    leaves: tuple[Input | Integers | Floats, ...]
    operators: tuple[Operator, ...]
    steps: tuple[int, ...]  # indices into `operators`
    # Each step's operands in turn: a leaf's number, or minus the distance back to an earlier step.
    operands: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def inputs(self) -> list[int]:
        return [number for number, leaf in enumerate(self.leaves) if isinstance(leaf, Input)]

    def shape(self, tensor: int) -> tuple[int, ...]:
        step = tensor - len(self.leaves)
        return self.leaves[tensor].shape if step < 0 else self.operators[self.steps[step]].shape

    def wiring(self) -> list[tuple[Operator, list[int]]]:
        """Each step's operator and the numbers of the tensors that it reads."""
        wired, start = [], 0
        for tensor, index in enumerate(self.steps, len(self.leaves)):
            operator = self.operators[index]
            operands = self.operands[start : start + operator.arity]
            wired.append((operator, [n if n >= 0 else tensor + n for n in operands]))
            start += operator.arity
        return wired

    def check(self, constants: Sequence[bytes], rows: int) -> None:
        """Raise ValueError unless the graph is well formed for batches of up to `rows`."""
        for part in (*self.leaves, *self.operators):
            shape = with_rows(part.shape, rows)
            _require(len(shape) <= 8 and min(shape, default=0) >= 0, "a shape")
            _require(math.prod(shape) <= _MAX_ELEMENTS, "a tensor's size")
        for leaf in self.leaves:
            if isinstance(leaf, Integers):
                _require(len(leaf.values) == math.prod(leaf.shape), "an integer constant")
                _require(all(abs(n) < 2**31 for n in with_rows(leaf.values, rows)), "an integer constant")
            elif isinstance(leaf, Floats):
                _require(0 <= leaf.constant < len(constants), "a constant's number")
                _require(len(constants[leaf.constant]) == 4 * math.prod(leaf.shape), "a constant's size")
                _require(sorted(leaf.axes) == list(range(len(leaf.stored))), "a constant's layout")
                _require(not leaf.axes or math.prod(leaf.stored) == math.prod(leaf.shape), "a constant")
        for operator in self.operators:
            _require(operator.builtin in BUILTINS and operator.arity > 0, "an operator")
            _require(all(abs(option) < 2**31 for option in operator.options), "an operator's options")
        _require(all(0 <= index < len(self.operators) for index in self.steps), "a step")
        start = 0
        for step, index in enumerate(self.steps):
            operands = self.operands[start : (start := start + self.operators[index].arity)]
            _require(all(-step <= n < len(self.leaves) for n in operands), "an operand")
        _require(start == len(self.operands), "the number of operands")
        _require(all(0 <= n - len(self.leaves) < len(self.steps) for n in self.outputs), "an output")


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"{what} is out of range")
