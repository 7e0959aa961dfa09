"""Reverse-mode differentiation of the primitives. Ties and kinks are settled as TensorFlow settles them."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence

from .arrays import (
    concat,
    cumsum,
    cut,
    flip_matrix,
    matmul,
    pad,
    reduce,
    resized,
    reverse,
    scatter,
    take,
    transpose,
)
from .expression import Expr, binary, broadcast, in_order, known_finite, reshape, unary, uniform_value, zeros
from .functions import equal, greater, negation, only_where, select, sign


def gradients(output: Expr, seed: Expr, sources: Sequence[Expr]) -> list[Expr]:
    """The gradient of sum(output * seed) in each source."""
    arriving: dict[Expr, list[Expr]] = defaultdict(list, {output: [seed]})
    found, wanted = {}, set(sources)
    for node in reversed(
        in_order([output], lambda n: [] if n in wanted else [x for x in n.inputs if x.learns])
    ):
        if node not in arriving:
            continue
        gradient = _total(arriving.pop(node))
        if node in wanted:
            found[node] = gradient
        elif node.learns and uniform_value(gradient) != 0:
            for index, x in enumerate(node.inputs):
                if x.learns and (part := _RULES[node.op](node, gradient, index)) is not None:
                    arriving[x].append(_unbroadcast(part, x))
    return [found.get(source) or zeros(source.shape) for source in sources]


def _unbroadcast(gradient: Expr, x: Expr) -> Expr:
    shape = (1,) * (gradient.rank - x.rank) + x.shape
    return reshape(reduce("sum", gradient, [axis for axis, n in enumerate(shape) if n == 1]), x.shape)


def _total(parts: list[Expr]) -> Expr:
    """A sum that does once what a recurrence would do at every step."""
    if len(parts) == 1:
        return parts[0]
    groups: dict[object, list[Expr]] = defaultdict(list)
    for part in parts:
        groups[_kind(part)].append(part)
    terms = []
    for kind, group in groups.items():
        first = group[0]
        if kind is None or len(group) == 1:
            terms += group
        elif first.op == "pad":
            terms += _side_by_side(group)
        elif first.op == "reshape":
            terms.append(reshape(_total([part.inputs[0] for part in group]), first.shape))
        elif first.op == "transpose":
            terms.append(transpose(_total([part.inputs[0] for part in group]), first.attr))
        elif first.op == "sum":
            terms.append(reduce("sum", concat([part.inputs[0] for part in group], 0), first.attr))
        else:
            left = concat([flip_matrix(part.inputs[0]) for part in group], 0)
            terms.append(matmul(flip_matrix(left), concat([part.inputs[1] for part in group], 0)))
    return functools.reduce(operator.add, terms)


def _kind(part: Expr) -> object:
    """Parts of the same kind can be summed before their last operation."""
    if part.op == "pad":
        return "pad", part.attr[0]
    if part.op in ("reshape", "transpose") or (part.op == "sum" and 0 in part.attr):
        return part.op, part.attr, part.inputs[0].shape
    if part.op == "matmul" and part.rank == 2 and part.inputs[0].op == "transpose":
        return "matmul"
    return None


def _side_by_side(padded: list[Expr]) -> list[Expr]:
    """The gradients of slices that do not overlap are joined, not padded and added."""
    axis, shape = padded[0].attr[0], padded[0].shape
    spans: dict[tuple[int, int], list[Expr]] = defaultdict(list)
    for part in padded:
        spans[part.attr[1], part.attr[1] + part.inputs[0].shape[axis]].append(part.inputs[0])
    lanes: list[tuple[int, int, list[Expr]]] = []
    for start, stop in sorted(spans):
        piece = _total(spans[start, stop])
        for index, (first, end, pieces) in enumerate(lanes):
            if end <= start:
                lanes[index] = (first, stop, [*pieces, zeros(resized(shape, axis, start - end)), piece])
                break
        else:
            lanes.append((start, stop, [piece]))
    return [pad(concat(pieces, axis), axis, first, shape[axis] - end) for first, end, pieces in lanes]


def _extremum(node: Expr, g: Expr, index: int) -> Expr:
    """A tie goes to the first operand."""
    a, b = node.inputs
    second = greater(b, a) if node.op == "maximum" else greater(a, b)
    return only_where(second if index else negation(second), g)


def _pooled(node: Expr, g: Expr, index: int) -> Expr:
    """As `_extremum`, in fewer passes."""
    second = g * unary("step", unary("relu", unary("stop", node.inputs[1]) - unary("stop", node.inputs[0])))
    return second if index else g - second


def _largest(node: Expr, g: Expr, _: int) -> Expr:
    """Ties share equally."""
    winners = equal(node.inputs[0], node)
    return winners * known_finite(g / reduce("sum", winners, node.attr), g)


def _power(node: Expr, g: Expr, index: int) -> Expr:
    x, y = node.inputs
    if index == 0:
        return g * y * binary("pow", x, y - 1)
    return g * node * unary("log", select(greater(x, 0), x, 1.0))


def _divide(node: Expr, g: Expr, index: int) -> Expr:
    part = g / node.inputs[1] if index == 0 else -(g * node / node.inputs[1])
    return known_finite(part, g, node)


def _joined(node: Expr, g: Expr, index: int) -> Expr:
    start = sum(x.shape[node.attr] for x in node.inputs[:index])
    return cut(g, node.attr, start, start + node.inputs[index].shape[node.attr])


def _sliced(node: Expr, g: Expr, _: int) -> Expr:
    axis, start = node.attr
    return pad(g, axis, start, node.inputs[0].shape[axis] - start - node.shape[axis])


def _product(node: Expr, g: Expr, index: int) -> Expr:
    a, b = node.inputs
    return matmul(flip_matrix(a), g) if index else matmul(g, flip_matrix(b))


def _flat(node: Expr, g: Expr, _: int) -> None:
    """A staircase passes no gradient."""


def _softmax(node: Expr, g: Expr, _: int) -> Expr:
    return (g - reduce("sum", g * node, [-1])) * node


# Each rule gives what input `i` of node `n` receives from the gradient `g`, before broadcasting is undone.
_RULES: dict[str, Callable[[Expr, Expr, int], Expr | None]] = {
    "abs": lambda n, g, i: g * sign(n.inputs[0]),
    "add": lambda n, g, i: g,
    "broadcast": lambda n, g, i: g,
    "concat": _joined,
    "cos": lambda n, g, i: -g * unary("sin", n.inputs[0]),
    "cumsum": lambda n, g, i: cumsum(g, n.attr[0], n.attr[1], not n.attr[2]),
    "custom": lambda n, g, i: n.attr(g)[i - 1],
    "div": _divide,
    "exp": lambda n, g, i: g * n,
    "log": lambda n, g, i: g / n.inputs[0],
    "logistic": lambda n, g, i: g * (n - n * n),
    "matmul": _product,
    "max": _largest,
    "maximum": _extremum,
    "minimum": _extremum,
    "mul": lambda n, g, i: g * n.inputs[1 - i],
    "pad": lambda n, g, i: cut(g, n.attr[0], n.attr[1], n.attr[1] + n.inputs[0].shape[n.attr[0]]),
    "pooled": _pooled,
    "pow": _power,
    "relu": lambda n, g, i: g * unary("step", n),
    "reshape": lambda n, g, i: reshape(g, n.inputs[0].shape),
    "reverse": lambda n, g, i: reverse(g, n.attr),
    "rsqrt": lambda n, g, i: g * (n * n * n * -0.5),
    "scatter": lambda n, g, i: None if i else take(g, n.inputs[1]),
    "select": lambda n, g, i: only_where(n.inputs[0] if i == 1 else negation(n.inputs[0]), g) if i else None,
    "sin": lambda n, g, i: g * unary("cos", n.inputs[0]),
    "slice": _sliced,
    "slope": lambda n, g, i: g * n.inputs[2],
    "softmax": _softmax,
    "sqrt": lambda n, g, i: g * 0.5 / n,
    "sub": lambda n, g, i: -g if i else g,
    "sum": lambda n, g, i: broadcast(g, n.inputs[0].shape),
    "take": lambda n, g, i: None if i else scatter(g, n.inputs[1], n.inputs[0].shape[1]),
    "tanh": lambda n, g, i: g * (1 - n * n),
    "transpose": lambda n, g, i: transpose(g, sorted(range(n.rank), key=n.attr.__getitem__)),
    **dict.fromkeys(("argmax", "equal", "floor", "greater", "round", "step"), _flat),
}
