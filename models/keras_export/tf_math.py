"""TensorFlow's arithmetic operations, in the primitives."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..graph import grows, per_row
from . import functions as f
from .arrays import (
    argmax,
    concat,
    cumsum,
    cut,
    flip_matrix,
    iota,
    matmul,
    move_axis,
    pick,
    reduce,
    take,
    transpose,
)
from .expression import Expr, Unsupported, binary, broadcast, constant, counted, reshape, unary

# A rule takes the operation, for its attributes, and its inputs. It gives one output or a list.
Rule = Callable[..., Any]


def known(x: Expr) -> Any:
    """The value of a shape, an axis or a count, as Python numbers."""
    if x.op == "broadcast" and x.inputs[0].value is not None and x.size < 2**20:
        return np.broadcast_to(x.inputs[0].value, x.shape).tolist()
    if x.value is None:
        raise Unsupported("has a shape or a loop that depends on the data")
    return x.value.tolist()


def known_list(x: Expr) -> list[int]:
    return known(reshape(x, (x.size,)))


def _cast(op: Any, x: Expr) -> Expr:
    target = op.outputs[0].dtype
    if target.is_bool:
        return f.negation(f.equal(x, 0)) if not op.inputs[0].dtype.is_bool else x
    if target.is_floating:
        if target.size < 4:
            raise Unsupported(f"computes in {target.name}, where devices use float32")
        x = counted(x)
        return x if x.value is None else constant(x.value.astype(np.float32))
    if not target.is_integer:
        raise Unsupported(f"works on {target.name} values")
    if x.value is not None and x.value.dtype.kind == "f":
        return constant(x.value.astype(np.int64))
    return f.truncate(x) if op.inputs[0].dtype.is_floating else x


def _floor_divide(_: Any, a: Expr, b: Expr) -> Expr:
    if a.value is not None and b.value is not None and b.value.all() and a.whole and b.whole:
        pairs = [(int(n), int(d)) for n, d in np.broadcast(a.value, b.value)]
        if any(n % d if grows(abs(d)) else per_row(n)[0] % d for n, d in pairs):
            raise Unsupported("divides the number of rows into parts; treat the rows of a batch alike")
        return constant(a.value // b.value)
    quotient = unary("floor", a / b)
    if a.whole and b.whole:  # a vector unit's division may fall just short of a whole quotient
        return quotient + f.equal(a - quotient * b, b)
    return quotient


def _product(x: Expr, axes: list[int]) -> Expr:
    for axis in axes:
        if x.shape[axis] > 256:
            raise Unsupported("multiplies more than 256 values together")
        if x.shape[axis] == 0:
            return broadcast(constant(1), [1 if n == axis else size for n, size in enumerate(x.shape)])
        x = functools.reduce(operator.mul, (cut(x, axis, n, n + 1) for n in range(x.shape[axis])))
    return x


def _mean(x: Expr, axes: list[int]) -> Expr:
    count = counted(constant(math.prod(x.shape[axis] for axis in axes)))
    return reduce("sum", x, axes) * (1 / count)


def _reduction(over: Callable[[Expr, list[int]], Expr]) -> Rule:
    def rule(op: Any, x: Expr, listed: Expr) -> Expr:
        axes = sorted({axis % x.rank for axis in known_list(listed)}) if x.rank else []
        result = over(x, axes)
        if op.get_attr("keep_dims"):
            return result
        return reshape(result, [n for axis, n in enumerate(x.shape) if axis not in axes])

    return rule


def _matmul(*flags: str) -> Rule:
    def rule(op: Any, *pair: Expr) -> Expr:
        return matmul(
            *(flip_matrix(x) if op.get_attr(flag) else x for x, flag in zip(pair, flags, strict=True))
        )

    return rule


def _einsum(op: Any, *operands: Expr) -> Expr:
    equation = op.get_attr("equation").decode()
    terms = equation.replace("->", ",").split(",")
    spans = [x.rank - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands, strict=False)]
    *terms, result = (
        term.replace("...", "0123456789"[max(spans) - span : max(spans)])
        for term, span in zip(terms, [*spans, max(spans)], strict=True)
    )
    if any(len(set(term)) != len(term) for term in (*terms, result)):
        raise Unsupported(f"takes a diagonal in einsum {equation!r}")
    sizes = {
        c: max(x.shape[t.index(c)] for t, x in zip(terms, operands, strict=True) if c in t)
        for c in "".join(terms)
    }

    def arranged(x: Expr, term: str, *groups: list[str]) -> Expr:
        """With the letters that are in no group summed out, and each group as one axis."""
        order = [term.index(c) for group in groups for c in group]
        unused = [axis for axis in range(len(term)) if axis not in order]
        x = transpose(reduce("sum", broadcast(x, [sizes[c] for c in term]), unused), order + unused)
        return reshape(x, [math.prod(sizes[c] for c in group) for group in groups])

    if len(operands) == 1:
        return arranged(operands[0], terms[0], *([c] for c in result))
    a, b = terms
    batch = [c for c in result if c in a and c in b]
    inner = [c for c in a if c in b and c not in result]
    left, right = ([c for c in term if c in result and c not in batch] for term in terms)
    stacked = [batch] if batch else []
    product = matmul(
        arranged(operands[0], a, *stacked, left, inner), arranged(operands[1], b, *stacked, inner, right)
    )
    letters = batch + left + right
    return transpose(reshape(product, [sizes[c] for c in letters]), [letters.index(c) for c in result])


def _top_k(_: Any, x: Expr, k: Expr) -> list[Expr]:
    """The best remaining entry, k times. Equals come in their own order."""
    if known(k) > 64:
        raise Unsupported("sorts more than 64 values")
    values, indices, left = [], [], binary("maximum", unary("stop", x), -3e38)
    for _ in range(known(k)):
        indices.append(reshape(argmax(left), (*x.shape[:-1], 1)))
        hot = f.equal(indices[-1], iota(x.shape[-1]))
        values.append(reduce("sum", f.select(hot, x, 0.0), [-1]))
        left = f.select(hot, -3.4e38, left)
    return [concat(values, -1), concat(indices, -1)]


def _in_top_k(_: Any, scores: Expr, labels: Expr, k: Expr) -> Expr:
    rows, classes = scores.shape
    valid = binary("minimum", unary("relu", labels), classes - 1)
    own = take(reshape(scores, (rows, classes, 1)), reshape(valid, (rows, 1)))
    better = reduce("sum", f.greater(scores, pick(own, 2, 0)), [1])
    return f.greater(k, reshape(better, (rows,))) * f.equal(valid, labels)


def _crossentropy(_: Any, logits: Expr, labels: Expr) -> list[Expr]:
    """As in TensorFlow, the slope is softmax - labels even where the labels do not sum to 1."""
    z = unary("stop", logits)
    loss = -reduce("sum", labels * f.log_softmax(z), [1])
    slope = f.softmax(z) - labels
    through_logits = f.with_slope(unary("stop", loss) * 0, logits, slope)
    return [reshape(loss + through_logits, logits.shape[:1])]


def _bias_add(op: Any, x: Expr, bias: Expr) -> Expr:
    channels_first = op.get_attr("data_format") == b"NCHW"
    return x + (reshape(bias, (-1, *[1] * (x.rank - 2))) if channels_first else bias)


def _is_nan(x: Expr) -> Expr:
    return broadcast(constant(0), x.shape) if x.finite else f.negation(binary("equal", x, x))


def _is_finite(x: Expr) -> Expr:
    return f.greater(math.inf, unary("abs", x))


def _at_least(a: Expr, b: Expr) -> Expr:
    return f.negation(f.greater(b, a)) if a.finite and b.finite else f.greater(a, b) + f.equal(a, b)


def _select_rows(truth: Expr, a: Expr, b: Expr) -> Expr:
    return f.select(reshape(truth, truth.shape + (1,) * (a.rank - truth.rank)), a, b)


def _expm1(x: Expr) -> Expr:
    half = unary("tanh", x * 0.5)  # exact near 0, where exp(x) - 1 is not
    return half * (unary("exp", x) + 1)


def _square(x: Expr) -> Expr:
    return x * x


_PLAIN: dict[str, Callable[..., Expr]] = {
    "Add": operator.add,
    "AddN": lambda *xs: functools.reduce(operator.add, xs),
    "AddV2": operator.add,
    "ArgMax": lambda x, axis: argmax(move_axis(x, known(axis), -1)),
    "ArgMin": lambda x, axis: argmax(move_axis(-x, known(axis), -1)),
    "Ceil": lambda x: -unary("floor", -x),
    "ClipByValue": lambda x, low, high: binary("maximum", binary("minimum", x, high), low),
    "Cosh": lambda x: (unary("exp", x) + unary("exp", -x)) * 0.5,
    "DivNoNan": f.divide_no_nan,
    "Elu": f.elu,
    "Equal": f.equal,
    "Erf": f.erf,
    "Erfc": lambda x: 1 - f.erf(x),
    "Expm1": _expm1,
    "FloorMod": lambda a, b: a - _floor_divide(None, a, b) * b,
    "Greater": f.greater,
    "GreaterEqual": _at_least,
    "IsFinite": _is_finite,
    "IsInf": lambda x: f.equal(unary("abs", x), math.inf),
    "IsNan": _is_nan,
    "Less": lambda a, b: f.greater(b, a),
    "LessEqual": lambda a, b: _at_least(b, a),
    "Log1p": f.log1p,
    "LogSoftmax": f.log_softmax,
    "LogicalAnd": operator.mul,
    "LogicalNot": f.negation,
    "LogicalOr": functools.partial(binary, "maximum"),
    "Maximum": functools.partial(binary, "maximum"),
    "Minimum": functools.partial(binary, "minimum"),
    "Mul": operator.mul,
    "MulNoNan": lambda a, b: f.select(f.equal(b, 0), 0.0, a) * b,
    "Neg": operator.neg,
    "NotEqual": lambda a, b: f.negation(f.equal(a, b)),
    "Pow": functools.partial(binary, "pow"),
    "RealDiv": operator.truediv,
    "Reciprocal": lambda x: 1 / x,
    "Relu6": f.relu6,
    "Select": _select_rows,
    "SelectV2": f.select,
    "Selu": lambda x: f.elu(x, 1.6732632423543772) * 1.0507009873554805,
    "Sigmoid": functools.partial(unary, "logistic"),
    "Sign": f.sign,
    "Sinh": lambda x: (_expm1(x) - _expm1(-x)) * 0.5,
    "Softmax": f.softmax,
    "Softplus": f.softplus,
    "Softsign": lambda x: x / (unary("abs", x) + 1),
    "SparseSoftmaxCrossEntropyWithLogits": f.sparse_crossentropy,
    "Square": _square,
    "SquaredDifference": lambda a, b: _square(a - b),
    "StopGradient": functools.partial(unary, "stop"),
    "Sub": operator.sub,
    "Tan": lambda x: unary("sin", x) / unary("cos", x),
    "Xlogy": lambda x, y: x * unary("log", f.select(f.equal(x, 0), 1.0, y)),
} | {
    name: functools.partial(unary, name.lower())
    for name in ("Abs", "Cos", "Exp", "Floor", "Log", "Relu", "Round", "Rsqrt", "Sin", "Sqrt", "Tanh")
}


def without_attributes(functions: dict[str, Callable[..., Any]]) -> dict[str, Rule]:
    return {name: lambda _, *xs, function=function: function(*xs) for name, function in functions.items()}


RULES: dict[str, Rule] = without_attributes(_PLAIN) | {
    "All": _reduction(lambda x, axes: f.equal(reduce("sum", f.negation(x), axes), 0)),
    "Any": _reduction(lambda x, axes: f.greater(reduce("sum", x, axes), 0)),
    "BatchMatMul": _matmul("adj_x", "adj_y"),
    "BatchMatMulV2": _matmul("adj_x", "adj_y"),
    "BatchMatMulV3": _matmul("adj_x", "adj_y"),
    "BiasAdd": _bias_add,
    "Cast": _cast,
    "Cumsum": lambda op, x, axis: cumsum(x, known(axis), op.get_attr("exclusive"), op.get_attr("reverse")),
    "Einsum": _einsum,
    "FloorDiv": _floor_divide,
    "InTopKV2": _in_top_k,
    "LeakyRelu": lambda op, x: f.leaky_relu(x, op.get_attr("alpha")),
    "MatMul": _matmul("transpose_a", "transpose_b"),
    "Max": _reduction(functools.partial(reduce, "max")),
    "Mean": _reduction(_mean),
    "Min": _reduction(lambda x, axes: -reduce("max", -x, axes)),
    "Prod": _reduction(_product),
    "SoftmaxCrossEntropyWithLogits": _crossentropy,
    "Sum": _reduction(functools.partial(reduce, "sum")),
    "TopKV2": _top_k,
}
