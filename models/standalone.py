"""A TFLite file for inference, from a bundle and its weights alone. It needs no TensorFlow."""

from collections.abc import Sequence

import numpy as np

from .bundle import Bundle
from .flatbuffer import Flatbuffer
from .graph import Floats, Graph, Operator, with_rows


def standalone_tflite(
    bundle: Bundle, weights: np.ndarray, scaling: Sequence[tuple[np.ndarray, np.ndarray] | None] | None
) -> bytes:
    """It takes one row of raw features. Any random draw of the model is held at its mean."""
    graph, constants = bundle.graphs["predict"], list(bundle.constants)
    leaves, operators = list(graph.leaves), list(graph.operators)

    def constant(values: np.ndarray, shape: tuple[int, ...]) -> Floats:
        constants.append(values.astype("<f4").tobytes())
        return Floats(shape, len(constants) - 1)

    held, rest = graph.inputs[: len(bundle.tensors)], graph.inputs[len(bundle.tensors) :]
    for leaf, values in zip(held, bundle.split(weights), strict=True):
        leaves[leaf] = constant(values, graph.shape(leaf))
    for leaf, draw in zip(rest[len(bundle.signature.inputs) :], bundle.noise.get("predict", ()), strict=True):
        shape = with_rows(graph.shape(leaf), 1)
        leaves[leaf] = constant(np.full(shape, 0.5 if draw.kind == "uniform" else 0), shape)

    steps, operands, scaled_by = [], [], {}
    for leaf, pair in zip(rest, scaling or (), strict=False):
        for builtin, values, operand in zip(("SUB", "DIV"), pair or (), (leaf, -1), strict=False):
            leaves.append(constant(values, (values.size,)))
            operators.append(Operator(builtin, 2, graph.shape(leaf)))
            scaled_by[leaf] = len(steps)
            steps.append(len(operators) - 1)
            operands += [operand, len(leaves) - 1]
    added, start = len(steps), 0
    for step, index in enumerate(graph.steps, added):
        own = graph.operands[start : (start := start + operators[index].arity)]
        operands += [scaled_by[n] - step if n in scaled_by else n for n in own]
    outputs = tuple(n + added + len(leaves) - len(graph.leaves) for n in graph.outputs)
    whole = Graph(tuple(leaves), tuple(operators), (*steps, *graph.steps), tuple(operands), outputs)
    return Flatbuffer(whole, constants).for_rows(1)
