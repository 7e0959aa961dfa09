"""Comparisons, activations and losses, written in the primitives."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from .arrays import iota, reduce, scatter, take
from .expression import (
    Expr,
    binary,
    broadcast,
    common_shape,
    constant,
    known_finite,
    make,
    reshape,
    unary,
    uniform_value,
)


def with_slope(value: Expr, x: Expr, slope: Expr) -> Expr:
    """`value`, whose derivative in `x` is given rather than derived from its parts."""
    return make("slope", [unary("stop", value), x, unary("stop", slope)], value.shape) if x.learns else value


def with_gradient(value: Expr, sources: Sequence[Expr], backward: Callable[[Expr], list[Expr]]) -> Expr:
    """`value`, whose gradient `backward` turns into one for each source."""
    value = unary("stop", value)
    return make("custom", [value, *sources], value.shape, functools.cache(backward))


# Comparisons and selections are arithmetic wherever no infinity can turn 0 * x into NaN. XNNPACK runs
# arithmetic; each GREATER or SELECT would split its graph and run several times slower.


def greater(left: Any, right: Any) -> Expr:
    a, b = unary("stop", constant(left)), unary("stop", constant(right))
    if a.finite and b.finite and (a.value is None or b.value is None):
        return unary("step", unary("relu", a - b))
    return binary("greater", a, b)


def equal(left: Any, right: Any) -> Expr:
    a, b = unary("stop", constant(left)), unary("stop", constant(right))
    if a.finite and b.finite and (a.value is None or b.value is None):
        return negation(unary("step", unary("abs", a - b)))
    return binary("equal", a, b)


def negation(truth: Expr) -> Expr:
    if truth.op == "sub" and uniform_value(truth.inputs[0]) == 1 and truth.inputs[1].shape == truth.shape:
        return truth.inputs[1]
    result = 1 - truth
    result.low = max(result.low, 0.0)
    return result


def select(truth: Expr, if_true: Any, if_false: Any) -> Expr:
    a, b = constant(if_true), constant(if_false)
    shape = common_shape(truth.shape, a.shape, b.shape)
    if (known := uniform_value(truth)) is not None:
        return broadcast(a if known else b, shape)
    if not (a.finite and b.finite):
        return make("select", [truth, a, b], shape)
    value = a * truth + b * negation(truth)
    if not value.learns:
        return value
    # The gradient may be infinite though the values are not, as under sqrt(where(x > 0, x, 0)).
    return with_gradient(value, [a, b], lambda g: [only_where(truth, g), only_where(negation(truth), g)])


def only_where(truth: Expr, gradient: Expr) -> Expr:
    if gradient.finite:
        return gradient * truth
    return make("select", [truth, gradient, constant(0.0)], common_shape(truth.shape, gradient.shape))


def divide_no_nan(a: Expr, b: Expr) -> Expr:
    if b.low > 0:
        return a / b
    is_zero = equal(b, 0)
    divisor = b + is_zero
    result = select(is_zero, 0, known_finite(a / divisor, a, b))
    return known_finite(result, a, b)


def truncate(x: Expr) -> Expr:
    x = unary("stop", x)
    return x if x.whole else unary("floor", unary("abs", x)) * sign(x)


def sign(x: Expr) -> Expr:
    return greater(x, 0) - greater(0, x)


def softmax(x: Expr) -> Expr:
    return make("softmax", [x], x.shape)


def log_softmax(x: Expr) -> Expr:
    shifted = x - unary("stop", reduce("max", x, [-1]))
    exponentials = known_finite(unary("exp", shifted), x)
    total = reduce("sum", exponentials, [-1])
    total.low = max(total.low, 1.0)
    return shifted - known_finite(unary("log", total), x)


def sparse_crossentropy(logits: Expr, labels: Expr) -> Expr:
    """Of (rows, classes) logits. One softmax serves both the loss and its gradient."""
    rows, classes = logits.shape
    z, labels = unary("stop", logits), reshape(labels, (rows, 1))
    p = softmax(z)
    # The largest probability is at least 1 / classes, so its logarithm is safe when the label's is not.
    log_total = reduce("max", z, [1]) - known_finite(unary("log", reduce("max", p, [1])), z)
    if classes <= 64:
        hot = equal(labels, iota(classes))
    else:
        hot = reshape(scatter(broadcast(constant(1.0), (rows, 1, 1)), labels, classes), logits.shape)
    if classes <= 64 and z.finite:
        chosen = reduce("sum", z * hot, [1])
    else:
        chosen = reshape(take(reshape(z, (rows, classes, 1)), labels), (rows, 1))
    return reshape(with_slope(log_total - chosen, logits, p - hot), (rows,))


def log1p(x: Expr) -> Expr:
    """Kahan's correction puts back what rounding 1 + x loses."""
    u = 1 + x
    return with_slope(unary("log", u) - divide_no_nan((u - 1) - x, u), x, 1 / u)


def softplus(x: Expr) -> Expr:
    value = unary("relu", x) + log1p(unary("exp", -unary("abs", x)))
    return with_slope(known_finite(value, x), x, unary("logistic", x))


def elu(x: Expr, alpha: float = 1.0) -> Expr:
    below = known_finite(unary("exp", binary("minimum", x, 0.0)), x)
    positive = greater(x, 0)
    return with_slope(unary("relu", x) + (below - 1) * alpha, x, select(positive, 1.0, below * alpha))


def leaky_relu(x: Expr, alpha: float) -> Expr:
    return x * (greater(x, 0) * (1 - alpha) + alpha)


def relu6(x: Expr) -> Expr:
    value = binary("minimum", unary("relu", x), 6.0)
    return with_slope(value, x, greater(value * (6 - value), 0))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = constant(coefficients[0])
    for coefficient in coefficients[1:]:
        result = result * x + coefficient
    return result


def erf(x: Expr) -> Expr:
    """Abramowitz and Stegun 7.1.26, good to 1.5e-7. The slope is exact."""
    t = 1 / (unary("abs", x) * 0.3275911 + 1)
    bell = known_finite(unary("exp", -(x * x)), x)
    tail = _polynomial(t, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)) * bell
    return with_slope((1 - tail) * sign(x), x, bell * (2 / math.sqrt(math.pi)))
