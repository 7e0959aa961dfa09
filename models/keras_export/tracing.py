"""Traces a Keras model's steps with their state made explicit, and lowers each to a graph."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ...foundation import FedlingError
from ...foundation.user_code import user_errors
from ..bundle import Bundle, Noise, TensorSpec
from ..graph import ROWS, Graph
from .arrays import concat, cut
from .expression import Expr, Unsupported, constant, in_order, placeholder, reshape
from .gradients import gradients
from .graph_builder import Constants
from .interface import Interface
from .lowering import to_graph
from .refusals import refusal
from .source import Part
from .tf_graph import Obstacle, Translator


def call_for_training(model: Any, x: Any) -> Any:
    return model(x, training=True) if model._call_has_training_arg else model(x)


def training_loss(model: Any, x: Any, y: Any, sample_weight: Any) -> Any:
    """The loss exactly as Keras's own train_step computes it."""
    y_pred = call_for_training(model, x)
    return model._compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=sample_weight, training=True)


class Tracer:
    """Traces a Keras model into a bundle's graphs. The model's losses and metrics must be built."""

    def __init__(self, model: Any, interface: Interface) -> None:
        self._model, self._interface = model, interface
        self.constants = Constants()
        self._graphs: dict[str, Graph] = {}
        self._noise: dict[str, tuple[Noise, ...]] = {}
        self._sums = list({id(v): v for v in model.metrics_variables}.values())
        weights = {id(v) for v in model.weights}
        others = {id(v) for v in self._sums}
        self._variables = [v for v in model.variables if id(v) not in others]
        self._seeds = {id(v) for v in self._variables if id(v) not in weights}
        self._before: dict[int, Any] = {}  # each variable's value as the present trace began
        self.held: list[Any] = list(model.trainable_variables)  # the variables in the weight vector

    def bundle(self, batch_size: int, part: Part = "whole") -> Bundle:
        self._train("train")
        if part == "head":
            self._train("backward")
        if part == "encoder":
            self._forward("forward", self._training_outputs)
        self._evaluate()
        names = self._metrics()
        self._forward("predict", self._outputs)
        self._constrain()
        trainable = len(self._model.trainable_variables)
        tensors = tuple(
            TensorSpec(
                "/".join(v.path.split("/")[-2:]),
                tuple(v.shape),
                trainable=index < trainable,
                nonnegative=index >= trainable and bool(re.search("var|stddev", v.name)),
            )
            for index, v in enumerate(self.held)
        )
        return Bundle(
            signature=self._interface.signature,
            batch_size=batch_size,
            tensors=tensors,
            parameters=self._model.count_params(),
            graphs=self._graphs,
            noise=self._noise,
            constants=self.constants.contents(),
            sample_weight_shape=self._interface.sample_weight_shape,
            sums_size=sum(int(np.prod(v.shape)) for v in self._sums),
            metric_names=names,
        )

    def inference(self) -> tuple[Graph, bool]:
        """The model with its present weights as constants, and whether Keras's outputs are random.

        A finished file has no source of noise, so each random draw is held at its mean.
        """
        self.held = []
        x = self._data(targets=False)
        function = self._trace(self._outputs, x)
        _, outputs, noise = self._translate(function, x)
        random = bool(noise) and not set(in_order(outputs)).isdisjoint(node for _, node in noise)
        if random:
            _, outputs, _ = self._translate(function, x, steady=True)
        return self._lower(x, outputs), random

    def _data(self, targets: bool = True) -> list[Expr]:
        signature, weight_shape = self._interface.signature, self._interface.sample_weight_shape
        nodes = [placeholder((ROWS, *x.shape), integer=x.dtype == "int32") for x in signature.inputs]
        if targets:
            nodes += [placeholder((ROWS, *y.shape), integer=y.kind == "class_id") for y in signature.targets]
            nodes += [] if weight_shape is None else [placeholder((ROWS, *weight_shape))]
        return nodes

    def _unpack(self, data: Sequence[Any]) -> tuple[Any, Any, Any]:
        inputs = len(self._interface.signature.inputs)
        targets = inputs + len(self._interface.signature.targets)
        weight = data[targets] if len(data) > targets else None
        return self._interface.pack_x(data[:inputs]), self._interface.pack_y(data[inputs:targets]), weight

    def _trace(self, step: Callable[[Any, list[Any]], list[Any]], data: Sequence[Expr]) -> Any:
        """A function of every variable, then the data. `step` gets the scope that holds the variables."""

        def stateless(values: list[Any], data: list[Any]) -> list[Any]:
            mapping = [*zip(self._variables, values, strict=True)]
            mapping += [(v, tf.zeros(v.shape, v.dtype)) for v in self._sums]
            with keras.StatelessScope(mapping, collect_losses=True) as scope:
                self._before = {id(v): scope.get_current_value(v) for v in self._variables}
                return step(scope, data)

        specs = [tf.TensorSpec([None if n == ROWS else n for n in x.shape], x.attr) for x in data]
        with user_errors(f"The model {self._model.name!r} cannot be traced with an open number of rows"):
            variables = [tf.TensorSpec(v.shape, v.dtype) for v in self._variables]
            return tf.function(
                tf.autograph.experimental.do_not_convert(stateless), autograph=False
            ).get_concrete_function(variables, specs)

    def _translate(
        self, function: Any, data: Sequence[Expr], learning: bool = False, steady: bool = False
    ) -> tuple[list[Expr], list[Expr], list[tuple[Noise, Expr]]]:
        """The nodes for the held variables, the outputs and the noise."""
        trainable = {id(v) for v in self._model.trainable_variables}
        held = {id(v): placeholder(v.shape, learns=learning and id(v) in trainable) for v in self.held}
        arguments = [
            Obstacle(v.path, "uses a random seed as a number")
            if id(v) in self._seeds
            else held.get(id(v)) or constant(v.numpy())
            for v in self._variables
        ]
        translator = Translator(steady)
        outputs = translator.call(function, [*arguments, *data])
        for output in outputs:
            if isinstance(output, Obstacle):
                raise refusal(self._model, output.place, output.reason)
        return list(held.values()), outputs, translator.noise

    def _lower(self, inputs: Sequence[Expr], outputs: Sequence[Expr]) -> Graph:
        try:
            return to_graph(inputs, outputs, self.constants)
        except Unsupported as error:
            raise refusal(self._model, self._model.name, str(error)) from error

    def _add(
        self, name: str, inputs: list[Expr], outputs: list[Expr], noise: list[tuple[Noise, Expr]], *last: Expr
    ) -> None:
        self._graphs[name] = self._lower([*inputs, *(node for _, node in noise), *last], outputs)
        if noise:
            self._noise[name] = tuple(draw for draw, _ in noise)

    def _changed(self, scope: Any) -> list[Any]:
        weights = (v for v in self._variables if id(v) not in self._seeds)
        return [v for v in weights if scope.get_current_value(v) is not self._before[id(v)]]

    def _training_step(self, scope: Any, data: list[Any]) -> list[Any]:
        """Gives the new state and the loss, and finds out which variables are state."""
        loss = training_loss(self._model, *self._unpack(data))
        state = self._changed(scope)
        for v in state:
            if v.trainable or "float" not in v.dtype:
                reason = (
                    "assigns to a trainable or integer weight; keep state in float, non-trainable weights"
                )
                raise refusal(self._model, v.path, reason)
        self.held = [*self._model.trainable_variables, *state]
        return [*map(scope.get_current_value, state), loss]

    def held_variables(self) -> list[Any]:
        """The variables of the weight vector, in its order."""
        if len(self._model.weights) > len(self._model.trainable_variables):
            self._trace(self._training_step, self._data())
        return self.held

    def _train(self, name: str) -> None:
        trainable = self._model.trainable_variables
        data, scale = self._data(), placeholder(())
        x = [placeholder(data[0].shape, learns=True)] if name == "backward" else []
        data[: len(x)] = x
        held, (*state, loss), noise = self._translate(
            self._trace(self._training_step, data), data, learning=True
        )
        if loss.size != 1:
            raise FedlingError("The model's loss is not one number. Give it a reduction other than None.")
        loss = reshape(loss, ())
        found = gradients(loss, scale, [*held[: len(trainable)], *x])
        found[len(trainable) : len(trainable)] = state
        self._add(name, held + data, [*found, loss], noise, scale)

    def _training_outputs(self, _: Any, data: list[Any]) -> list[Any]:
        return [tf.cast(call_for_training(self._model, self._interface.pack_x(data)), tf.float32)]

    def _evaluate(self) -> None:
        # Keras weighs each output's own loss by a number of rows that is unknown while it traces.
        by_batch = {
            id(v) for metric in getattr(self._model._compile_loss, "metrics", ()) for v in metric.variables
        }

        def step(scope: Any, data: list[Any]) -> list[Any]:
            self._model.test_step(self._unpack(data))
            if changed := self._changed(scope):
                raise refusal(
                    self._model, changed[0].path, "changes a weight outside training; check `training`"
                )
            rows = tf.cast(tf.shape(data[0])[0], tf.float32)
            sums = [tf.cast(scope.get_current_value(v), tf.float32) for v in self._sums]
            return [s * rows if id(v) in by_batch else s for v, s in zip(self._sums, sums, strict=True)]

        data = self._data()
        held, sums, noise = self._translate(self._trace(step, data), data)
        self._add("evaluate", held + data, [concat([reshape(s, (s.size,)) for s in sums], 0)], noise)

    def _metrics(self) -> tuple[str, ...]:
        names: list[str] = []

        def step(scope: Any, data: list[Any]) -> list[Any]:
            for variable, value in zip(self._sums, data, strict=True):
                variable.assign(tf.cast(value, variable.dtype))
            results = {}
            for metric in self._model.metrics:
                result = metric.result()
                results |= result if isinstance(result, dict) else {metric.name: result}
            names[:] = results
            return [tf.cast(value, tf.float32) for value in results.values()]

        parts = [placeholder(v.shape) for v in self._sums]
        sums, start, cuts = placeholder((sum(part.size for part in parts),)), 0, []
        for part in parts:
            cuts.append(reshape(cut(sums, 0, start, start := start + part.size), part.shape))
        _, results, _ = self._translate(self._trace(step, parts), cuts)
        self._add("metrics", [sums], results, [])
        return tuple(names)

    def _outputs(self, _: Any, data: list[Any]) -> list[Any]:
        outputs = self._model.predict_step((self._interface.pack_x(data),))
        return [tf.cast(output, tf.float32) for output in keras.tree.flatten(outputs)]

    def _forward(self, name: str, step: Callable[[Any, list[Any]], list[Any]]) -> None:
        x = self._data(targets=False)
        held, outputs, noise = self._translate(self._trace(step, x), x)
        self._add(name, held + x, outputs, noise)

    def _constrain(self) -> None:
        trainable = self._model.trainable_variables
        if not any(v.constraint for v in trainable):
            return

        def step(scope: Any, _: list[Any]) -> list[Any]:
            results = []
            for v in trainable:
                with tf.name_scope(re.sub(r"[^\w/.-]", "_", v.path)):
                    value = scope.get_current_value(v)
                    results.append(v.constraint(value) if v.constraint else value)
            return results

        held, outputs, _ = self._translate(self._trace(step, []), [])
        self._add("constrain", held[: len(trainable)], outputs, [])
