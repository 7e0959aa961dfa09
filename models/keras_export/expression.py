"""The few primitives that every model is reduced to, so that few need a gradient and a builtin.

Shapes are static, with `ROWS` standing for the batch. At run time every value is float32: truth is 0 or
1, and integers are exact up to 2**24. Nodes are simplified, folded and shared as they are made.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..graph import ROWS, grows, per_row

Shape = tuple[int, ...]

_FOLD_LIMIT = 4096  # larger results are left to the device, so that they do not swell the bundle
_serials = itertools.count()


class Unsupported(Exception):
    """The error for what cannot be lowered to TFLite. Its text ends a sentence about the layer."""


class Expr:
    """A node of a computation. `finite`, `low` and `whole` are certain while the inputs are finite."""

    __array_ufunc__ = None  # so that `array * node` comes to __rmul__

    def __init__(self, op: str, inputs: Sequence["Expr"], shape: Iterable[int], attr: Any = None) -> None:
        self.op, self.inputs, self.attr = op, tuple(inputs), attr
        self.shape: Shape = tuple(map(int, shape))
        self.serial = next(_serials)  # larger than its inputs'
        self.key: Any = self.serial
        self.value: np.ndarray | None = None
        self.learns: bool = op != "stop" and any(x.learns for x in inputs)  # a gradient flows through it
        self.finite: bool = all(x.finite for x in inputs)
        self.low: float = -math.inf
        self.whole = False
        self.users: dict[Any, Expr] = {}

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __add__(self, other: Any) -> "Expr":
        return binary("add", self, other)

    def __sub__(self, other: Any) -> "Expr":
        return binary("sub", self, other)

    def __rsub__(self, other: Any) -> "Expr":
        return binary("sub", other, self)

    def __mul__(self, other: Any) -> "Expr":
        return binary("mul", self, other)

    def __truediv__(self, other: Any) -> "Expr":
        return binary("div", self, other)

    def __rtruediv__(self, other: Any) -> "Expr":
        return binary("div", other, self)

    def __neg__(self) -> "Expr":
        return self * -1

    __radd__, __rmul__ = __add__, __mul__


def placeholder(shape: Iterable[int], *, integer: bool = False, learns: bool = False) -> Expr:
    node = Expr("input", (), shape, "int32" if integer else "float32")
    node.learns, node.whole = learns, integer
    return node


def constant(value: Any) -> Expr:
    """Integers stay exact, as Python's own when they hold `ROWS`, since shapes are computed from them."""
    if isinstance(value, Expr):
        return value
    array = np.asarray(value)
    if array.dtype.kind == "f":
        array = array.astype(np.float32, copy=False)
    elif array.dtype.kind in "biuO":
        array = array.astype(object if np.any(grows(np.abs(array.astype(float)))) else np.int64)
    else:
        raise Unsupported(f"works on {array.dtype} values")
    node = Expr("constant", (), array.shape)
    node.value, floats = array, array.astype(np.float32, copy=False)
    node.finite = bool(np.isfinite(floats).all())
    node.whole = array.dtype.kind != "f" or bool((floats == np.floor(floats)).all())
    node.low = float(floats.min(initial=math.inf)) if array.dtype != object else 0.0
    if array.size <= 64:
        node.key = (array.shape, array.dtype.kind, tuple(array.ravel().tolist()))
    return node


def counted(x: Expr) -> Expr:
    """A constant that holds `ROWS`, as a value computed from the real number of rows. Others are kept."""
    if x.value is None or x.value.dtype != object:
        return x
    slope, rest = np.frompyfunc(per_row, 1, 2)(x.value)
    rows = Expr("rows", (), ())
    rows.key, rows.low, rows.whole = "rows", 1.0, True
    return counted(constant(slope)) * rows + constant(rest)


def uniform_value(x: Expr) -> float | None:
    """The number that fills `x`, when that is known."""
    value = (x.inputs[0] if x.op == "broadcast" else x).value
    if value is None or value.size == 0 or value.size > _FOLD_LIMIT or value.dtype == object:
        return None
    return value.flat[0].item() if (value == value.flat[0]).all() else None


def make(
    op: str,
    inputs: Sequence[Expr],
    shape: Iterable[int],
    attr: Any = None,
    fold: Callable[..., Any] | None = None,
) -> Expr:
    """A node, or the equal one made before, or the constant that `fold` computes from constant inputs."""
    shape = tuple(shape)
    values = [x.value for x in inputs]
    if fold and all(v is not None for v in values) and (math.prod(shape) <= _FOLD_LIMIT or op == "slice"):
        with np.errstate(all="ignore"):
            return constant(fold(*values))
    inputs = [counted(x) for x in inputs]
    owner = max(inputs, key=lambda x: (x.value is None, x.serial))
    key = (op, shape, attr, *(x.key for x in inputs))
    if key not in owner.users:
        owner.users[key] = node = Expr(op, inputs, shape, attr)
        _infer_facts(node)
    return owner.users[key]


_MOVES = {"reshape", "transpose", "slice", "concat", "reverse", "broadcast", "stop", "max"}
_NONNEGATIVE = {"relu", "abs", "exp", "logistic", "sqrt", "rsqrt", "softmax"}
_COUNTS = {"step", "greater", "equal", "argmax"}


def _infer_facts(node: Expr) -> None:
    op, inputs = node.op, node.inputs
    lows = [x.low for x in inputs]
    if op in _MOVES or op in ("add", "sub", "mul", "maximum", "minimum", "sum", "pad", "abs"):
        node.whole = all(x.whole for x in inputs)
    if op in _MOVES or op == "minimum":
        node.low = min(lows)
    elif op in _COUNTS:
        node.low, node.whole, node.finite = 0.0, True, True
    elif op in _NONNEGATIVE or (op == "mul" and inputs[0] is inputs[1]):
        node.low = math.sqrt(lows[0]) if op == "sqrt" and lows[0] > 0 else 0.0
    elif op == "maximum":
        node.low = max(lows)
    elif op in ("floor", "round"):
        node.whole = True
    elif op in ("slope", "custom"):
        node.low, node.finite = lows[0], inputs[0].finite
    elif min(lows) >= 0 and op in ("add", "sum", "mul", "div", "pad"):
        node.low = sum(lows) if op in ("add", "sum") else math.prod(lows) if op == "mul" else 0.0
    if op in ("div", "log", "rsqrt"):
        node.finite &= lows[-1] > 0
    elif op == "sqrt":
        node.finite &= lows[0] >= 0
    elif op in ("exp", "pow"):
        node.finite = False


def known_finite(x: Expr, *sources: Expr) -> Expr:
    """Record that `x`, whatever its parts look like, is finite when its sources are."""
    x.finite |= x.value is None and all(source.finite for source in sources)
    if x.op in ("reshape", "broadcast"):
        known_finite(x.inputs[0], *sources)
    return x


_UNARY: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "abs": np.abs,
    "cos": np.cos,
    "exp": np.exp,
    "floor": lambda x: np.floor(x) if x.dtype.kind == "f" else x,
    "log": np.log,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "round": np.round,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "sqrt": np.sqrt,
    "step": lambda x: x > 0,
    "stop": lambda x: x,
    "tanh": np.tanh,
}
_BINARY: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "add": np.add,
    "div": np.divide,
    "equal": np.equal,
    "greater": np.greater,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "mul": np.multiply,
    "pow": np.power,
    "sub": np.subtract,
}


def is_time_step(x: Expr) -> bool:
    """Whether `x` is one step's rows out of a matrix that holds every step's, as in an unrolled loop."""
    return x.op == "slice" and x.rank == 2 and x.attr[0] == 0 and x.shape[0] == ROWS


def sliced_like(x: Expr, whole: Expr) -> Expr:
    """The same slice as `x` is, of another array."""
    axis = x.attr[0]
    return make("slice", [whole], (*whole.shape[:axis], x.shape[axis], *whole.shape[axis + 1 :]), x.attr)


def unary(op: str, x: Expr) -> Expr:
    if (op == "stop" and not x.learns) or (op in ("floor", "round") and x.whole):
        return x
    if op in ("abs", "relu") and x.low > 0:
        return x
    if x.op == "broadcast":
        return broadcast(unary(op, x.inputs[0]), x.shape)
    if x.op == "reshape":
        return reshape(unary(op, x.inputs[0]), x.shape)
    if op == "logistic" and x.op == "slice" and x.attr[0] == 1 and 4 * x.size == x.inputs[0].size:
        return sliced_like(x, unary(op, x.inputs[0]))  # an LSTM's three gates in one operation
    return make(op, [x], x.shape, fold=_UNARY[op])


def common_shape(*shapes: Shape) -> Shape:
    result = []
    for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        if len(distinct := set(sizes) - {1}) > 1:
            raise Unsupported("needs a fixed number of rows in a batch")
        result.append(distinct.pop() if distinct else 1)
    return tuple(result[::-1])


def regrouped(part: Shape, whole: Shape, target: Shape) -> Shape | None:
    """The shape that broadcasts against `target` as `part` does against its reshape `whole`, if one does."""
    if math.prod(part) == math.prod(whole):
        return target
    pairs = [(p == 1, n) for p, n in zip(part, whole, strict=True) if n != 1]
    runs = [
        [spread, math.prod(n for _, n in run)] for spread, run in itertools.groupby(pairs, lambda p: p[0])
    ]
    result = []
    for size in target:
        if size != 1 and (size == 0 or not runs or runs[0][1] % size):
            return None
        result.append(1 if size == 1 or runs[0][0] else size)
        if size != 1:
            runs[0][1] //= size
            runs = runs[1:] if runs[0][1] == 1 else runs
    return tuple(result)


def binary(op: str, left: Any, right: Any) -> Expr:
    a, b = constant(left), constant(right)
    shape = common_shape(a.shape, b.shape)
    if "broadcast" in (a.op, b.op):
        return broadcast(binary(op, *(x.inputs[0] if x.op == "broadcast" else x for x in (a, b))), shape)
    if op in ("div", "pow") or any(x.value is not None and x.value.dtype.kind == "f" for x in (a, b)):
        a, b = counted(a), counted(b)
    if a.value is None or b.value is None:
        if op in ("add", "mul") and (a.value is not None or a.size < b.size):
            a, b = b, a
        number = uniform_value(b)
        if number == {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}.get(op, math.nan):
            return broadcast(a, shape)
        if op == "mul" and number == 0 and a.finite:
            return zeros(shape)
        if op == "pow" and number in (2, 3):
            return broadcast(a * a if number == 2 else a * a * a, shape)
        if a.op == "reshape" and a.shape == shape and b.size < a.size:
            # Reshapes sink below arithmetic, where they meet and cancel.
            inner = a.inputs[0]
            if (along := regrouped((1,) * (a.rank - b.rank) + b.shape, shape, inner.shape)) is not None:
                return reshape(binary(op, inner, reshape(b, along)), shape)
        if op == "add" and a.rank == 2 and b.shape == a.shape[1:]:
            # A recurrence's bias is added to all steps' inputs at once.
            if is_time_step(a):
                return sliced_like(a, a.inputs[0] + b)
            if a.op == "add" and is_time_step(a.inputs[0]):
                return (a.inputs[0] + b) + a.inputs[1]
        if op == "mul" and a.op == "mul" and math.prod(common_shape(a.inputs[1].shape, b.shape)) < a.size:
            return a.inputs[0] * (a.inputs[1] * b)  # one pass over the large operand, not two
    return make(op, [a, b], shape, fold=_BINARY[op])


def broadcast(x: Expr, shape: Iterable[int]) -> Expr:
    shape = tuple(shape)
    x = x.inputs[0] if x.op == "broadcast" else x
    if x.size == math.prod(shape):
        return reshape(x, shape)
    x = reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    is_shape = x.value is not None and x.value.dtype.kind != "f" and math.prod(shape) <= 64
    return make("broadcast", [x], shape, fold=(lambda v: np.broadcast_to(v, shape)) if is_shape else None)


def zeros(shape: Iterable[int]) -> Expr:
    return broadcast(constant(0.0), shape)


def reshape(x: Expr, shape: Iterable[int]) -> Expr:
    shape = tuple(map(int, shape))
    if -1 in shape:
        shape = tuple(x.size // -math.prod(shape) if n == -1 else n for n in shape)
    if math.prod(shape) != x.size:
        raise Unsupported("needs a fixed number of rows in a batch")
    x = x.inputs[0] if x.op == "reshape" else x
    if shape == x.shape:
        return x
    if x.op == "broadcast":
        source = x.inputs[0]
        if source.size == 1:
            return broadcast(reshape(source, ()), shape)
        if [n for n in shape if n != 1] == [n for n in x.shape if n != 1]:
            kept = (m for m, n in zip(source.shape, x.shape, strict=True) if n != 1)
            return broadcast(reshape(source, [1 if n == 1 else next(kept) for n in shape]), shape)
    return make("reshape", [x], shape, fold=lambda v: v.reshape(shape))


def in_order(
    outputs: Iterable[Expr], follow: Callable[[Expr], Iterable[Expr]] = lambda x: x.inputs
) -> list[Expr]:
    """The nodes that the outputs depend on, each after its inputs."""
    seen = set(outputs)
    waiting = list(seen)
    while waiting:
        fresh = set(follow(waiting.pop())) - seen
        seen |= fresh
        waiting += fresh
    return sorted(seen, key=lambda node: node.serial)
