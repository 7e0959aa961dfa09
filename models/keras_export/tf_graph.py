"""Walks a traced TensorFlow function and rebuilds it from the primitives, with its loops unrolled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.ops import get_gradient_function
from tensorflow.python.ops.control_flow_util_v2 import get_func_graph

from ..bundle import Noise
from . import tf_arrays, tf_images, tf_math
from .expression import Expr, Unsupported, broadcast, constant, placeholder, zeros
from .functions import select, with_gradient
from .tf_math import known, known_list

RULES = tf_math.RULES | tf_arrays.RULES | tf_images.RULES

RANDOM_OPERATIONS: dict[str, Literal["uniform", "normal"]] = {
    "RandomStandardNormal": "normal",
    "RandomUniform": "uniform",
    "StatelessRandomNormalV2": "normal",
    "StatelessRandomUniformV2": "uniform",
}
_MAX_LOOP_STEPS = 1024

Values = dict[Any, list[Any]]  # the outputs of each operation


@dataclass(frozen=True)
class Obstacle:
    """A stand-in for a value that cannot be computed. It matters only if an output depends on it."""

    place: str  # the operation's name, which holds the names of the layers around it
    reason: str


class Translator:
    """Turns the operations of a traced TensorFlow function into `Expr` nodes."""

    def __init__(self, steady: bool = False) -> None:
        self._steady = steady  # every random draw gives its mean
        self.noise: list[tuple[Noise, Expr]] = []  # an input for each random draw, in the order drawn
        self._bodies: dict[str, Any] = {}
        self._constants: dict[Any, Expr] = {}

    def call(self, function: Any, arguments: Sequence[Expr | Obstacle]) -> list[Any]:
        """The flat outputs of a concrete function."""
        captured = [
            Obstacle(inner.name, "keeps state in a TensorFlow variable or table rather than a Keras weight")
            if outer.dtype == tf.resource
            else _literal(outer.numpy())
            for outer, inner in function.graph.captures
        ]
        return self._run(function.graph, [*arguments, *captured], "")

    def _run(self, graph: Any, arguments: Sequence[Any], scope: str) -> list[Any]:
        values = {tensor.op: [value] for tensor, value in zip(graph.inputs, arguments, strict=True)}
        for op in graph.get_operations():
            if op in values or not op.outputs:
                continue
            inputs = [values[tensor.op][tensor.value_index] for tensor in op.inputs]
            try:
                result = self._apply(op, inputs, values, f"{scope}/{op.name}")
            except Unsupported as error:
                result = Obstacle(f"{scope}/{op.name}", str(error))
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                result = Obstacle(f"{scope}/{op.name}", f"uses {op.type} in a way that has no rule ({error})")
            if isinstance(result, Obstacle):
                result = [result] * len(op.outputs)
            results = result if isinstance(result, list) else [result]
            missing = Obstacle(f"{scope}/{op.name}", f"uses a side result of {op.type}")
            values[op] = results + [missing] * (len(op.outputs) - len(results))
        return [values[tensor.op][tensor.value_index] for tensor in graph.outputs]

    def _apply(self, op: Any, inputs: list[Any], values: Values, place: str) -> Any:
        kind = op.type
        if kind == "Const":
            if op not in self._constants:
                self._constants[op] = _literal(tf.make_ndarray(op.get_attr("value")))
            return self._constants[op]
        if kind in ("PartitionedCall", "StatefulPartitionedCall"):
            return self._run(self._body(op, "f"), inputs, place)
        if kind in ("While", "StatelessWhile"):
            return self._loop(op, inputs, place)
        if kind in ("If", "StatelessIf"):
            return self._branch(op, inputs[0], inputs[1:], place)
        if kind in RANDOM_OPERATIONS and isinstance(inputs[0], Expr):
            return self._draw(op, inputs)
        if kind == "LogicalAnd" and _finds_negative_zero(op) and isinstance(inputs[0], Expr):
            return broadcast(constant(0), inputs[0].shape)
        if obstacle := next((x for x in inputs if isinstance(x, Obstacle)), None):
            return obstacle
        if kind == "IdentityN" and "_gradient_op_type" in op.node_def.attr:
            return (
                self._custom_gradient(op, inputs, values, place) if any(x.learns for x in inputs) else inputs
            )
        if kind in RULES:
            return RULES[kind](op, *inputs)
        if kind == "StatelessRandomGetKeyCounter":
            raise Unsupported("draws random numbers from a fixed seed; give it a keras.random.SeedGenerator")
        return _folded(op, inputs)

    def _body(self, op: Any, attribute: str) -> Any:
        name = op.get_attr(attribute).name
        if name not in self._bodies:
            # A custom gradient refers to the tensors of the body as it was traced, not of a copy.
            traced = getattr(op, f"_{attribute}_graph", None)
            self._bodies[name] = traced or get_func_graph(op, None, name)
        return self._bodies[name]

    def _loop(self, op: Any, state: list[Any], place: str) -> Any:
        for _ in range(_MAX_LOOP_STEPS + 1):
            (going,) = self._run(self._body(op, "cond"), state, place)
            if isinstance(going, Obstacle):
                return going
            if not known(going):
                return state
            state = self._run(self._body(op, "body"), state, place)
        raise Unsupported(f"loops over more than {_MAX_LOOP_STEPS} steps; shorten or pool the sequence first")

    def _branch(self, op: Any, condition: Any, inputs: list[Any], place: str) -> Any:
        if isinstance(condition, Obstacle):
            return condition
        if condition.value is not None:
            return self._run(
                self._body(op, "then_branch" if condition.value else "else_branch"), inputs, place
            )
        drawn = len(self.noise)
        branches = [self._run(self._body(op, name), inputs, place) for name in ("then_branch", "else_branch")]
        results = [x for branch in branches for x in branch]
        # A branch that is not taken could still put NaN into a gradient, so none may flow through it.
        if len(self.noise) > drawn or not all(isinstance(x, Expr) and not x.learns for x in results):
            raise Unsupported("branches on the data; choose with keras.ops.where instead")
        return [select(condition, a, b) for a, b in zip(*branches, strict=True)]

    def _draw(self, op: Any, inputs: list[Any]) -> Expr | Obstacle:
        seeds = [x for x in inputs[1:] if isinstance(x, Obstacle) and "fixed seed" in x.reason]
        if seeds:
            return seeds[0]
        if self._steady:
            mean = 0.5 if RANDOM_OPERATIONS[op.type] == "uniform" else 0.0
            return broadcast(constant(mean), known_list(inputs[0]))
        node = placeholder(known_list(inputs[0]))
        self.noise.append((Noise(RANDOM_OPERATIONS[op.type], node.shape), node))
        return node

    def _custom_gradient(self, op: Any, inputs: list[Expr], values: Values, place: str) -> list[Any]:
        """The operation's inputs are a function's results, then its arguments. Its gradient is traced too."""
        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in op.outputs]
        try:
            with op.graph.as_default():
                registered: Any = get_gradient_function(op)
                rule = tf.function(lambda *g: registered(op, *g), autograph=False)
                graph = rule.get_concrete_function(*specs).graph
        except Exception as error:
            raise Unsupported(f"has a custom gradient that cannot be traced ({error})") from error
        captured = [
            _literal(outer.numpy()) if hasattr(outer, "numpy") else values[outer.op][outer.value_index]
            for outer, _ in graph.captures
        ]
        given = [index for index, part in enumerate(graph.structured_outputs) if part is not None]

        def backward(result: int, gradient: Expr) -> dict[int, Any]:
            incoming = [gradient if n == result else zeros(x.shape) for n, x in enumerate(inputs)]
            parts = dict(zip(given, self._run(graph, incoming + captured, place), strict=True))
            return {index: part for index, part in parts.items() if inputs[index].learns}

        drawn, results = len(self.noise), []
        for result, x in enumerate(inputs[: min(given, default=len(inputs))]):
            trial = backward(result, placeholder(x.shape))
            obstacle = next((part for part in trial.values() if isinstance(part, Obstacle)), None)
            parts = lambda g, result=result: list(backward(result, g).values())  # noqa: E731
            results.append(obstacle or with_gradient(x, [inputs[index] for index in trial], parts))
        if len(self.noise) > drawn:
            raise Unsupported("draws random numbers in a custom gradient; draw them in the forward pass")
        return results


def _finds_negative_zero(op: Any) -> bool:
    """Keras's argmax reads sign bits to rank -0.0 below 0.0. Devices take the two as equal."""
    is_zero, bits = (tensor.op for tensor in op.inputs)
    for kind in ("Less", "BitwiseAnd", "Bitcast"):
        if bits.type != kind:
            return False
        bits = bits.inputs[0].op
    return (
        is_zero.type == "Equal"
        and is_zero.inputs[0].op is bits
        and tf.get_static_value(is_zero.inputs[1]) == 0
    )


def _literal(value: Any) -> Expr:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise Unsupported("works on text or other values that are not float32, integer or boolean")
    if array.size > 64 and (array == array.flat[0]).all():
        return broadcast(constant(array.flat[0]), array.shape)
    return constant(array)


def _folded(op: Any, inputs: list[Any]) -> list[Expr]:
    """An operation without a rule is harmless when its inputs are constants: TensorFlow computes it now."""
    definition = op.op_def
    fixed = all(isinstance(x, Expr) and x.value is not None and x.value.dtype != object for x in inputs)
    if not fixed or definition.is_stateful or len(definition.input_arg) != len(inputs) or not inputs:
        raise Unsupported(f"uses the operation {op.type}, which has no equivalent among TFLite's builtins")
    inferred = {argument.type_attr for argument in definition.input_arg}
    arguments = {a.name: op.get_attr(a.name) for a in definition.attr if a.name not in inferred}
    for argument, x, tensor in zip(definition.input_arg, inputs, op.inputs, strict=True):
        arguments[argument.name] = tf.constant(x.value.astype(tensor.dtype.as_numpy_dtype))
    return [_literal(result.numpy()) for result in tf.nest.flatten(getattr(tf.raw_ops, op.type)(**arguments))]
