"""Trains, evaluates and runs a bundle on the stock TFLite interpreter."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..foundation import FedlingError, Refusal
from .bundle import Bundle
from .examples import Examples
from .flatbuffer import Flatbuffer
from .graph import Graph, with_rows
from .interpreter import open_interpreter

# An interpreter serves one graph at one number of rows. Opening one takes milliseconds, and each holds
# its own activations. A device's budget has room for a few small ones, or one large one at a time.
_DEVICE_BUDGET_BYTES = 12 * 2**20
_OPERATOR_BYTES = 8 * 2**10  # what the interpreter and XNNPACK keep for each


@dataclass(frozen=True)
class Fit:
    """The weights after some steps of SGD, and the loss along the way."""

    weights: np.ndarray
    loss_sum: float  # over steps, of the batch's loss times its rows
    rows: int
    steps: int


class _Session:
    """One graph at one number of rows. `inputs[i]()` is a view of the interpreter's own buffer."""

    def __init__(self, bundle: Bundle, name: str, file: Flatbuffer, rows: int) -> None:
        graph = bundle.graphs[name]
        try:
            self._interpreter = open_interpreter(file.for_rows(rows))
        except (ValueError, RuntimeError) as error:
            raise Refusal(f"the interpreter rejects the bundle's {name} graph: {error}") from error
        self.rows, self.footprint_bytes = rows, _footprint_bytes(graph, rows)
        self.inputs = [self._interpreter.tensor(tensor) for tensor in graph.inputs]
        self.outputs = [self._interpreter.tensor(tensor) for tensor in graph.outputs]
        self._noise = [(draw.kind, with_rows(draw.shape, rows)) for draw in bundle.noise.get(name, ())]

    def write(self, arrays: Sequence[np.ndarray], start: int = 0) -> None:
        for slot, array in enumerate(arrays, start):
            self.inputs[slot]()[...] = array

    def draw(self, rng: np.random.Generator) -> list[np.ndarray]:
        return [
            rng.random(shape, np.float32) if kind == "uniform" else rng.standard_normal(shape, np.float32)
            for kind, shape in self._noise
        ]

    def run(self, arrays: Sequence[np.ndarray], start: int = 0) -> None:
        """With these as the inputs from number `start` on. The others stay as they were."""
        self.write(arrays, start)
        try:
            self._interpreter.invoke()
        except RuntimeError as error:
            raise FedlingError(
                f"The model cannot run on this data; are all class numbers and ids in range? ({error})"
            ) from error


class Trainer:
    """Runs a bundle's graphs. It keeps nothing that affects a result; use it from one thread at a time."""

    def __init__(self, bundle: Bundle, memory_bytes: int = _DEVICE_BUDGET_BYTES) -> None:
        """`memory_bytes` is roughly how much may go to interpreters that are kept open between uses."""
        self.bundle, self._memory_bytes = bundle, memory_bytes
        self._trainable = sum(tensor.trainable for tensor in bundle.tensors)
        self._files: dict[str, Flatbuffer] = {}
        self._sessions: dict[tuple[str, int], _Session] = {}

    def fit(
        self,
        weights: np.ndarray,
        examples: Examples,
        batches: Iterable[np.ndarray],
        learning_rate: float,
        *,
        proximal: float = 0.0,
        rng: np.random.Generator,
    ) -> Fit:
        """One step of plain SGD for each batch of row numbers. `proximal` is FedProx's mu."""
        start = self.bundle.split(np.asarray(weights, np.float32))
        result = np.array(weights, np.float32)
        parts = self.bundle.split(result)
        columns = self._columns(examples)
        pull, scale = np.float32(learning_rate * proximal), np.array(learning_rate, np.float32)
        session, loss_sum, rows, steps = None, 0.0, 0, 0

        def collect() -> None:
            for part, held in zip(parts, session.inputs if session else (), strict=False):
                part[...] = held()

        # Between steps the weights stay in the interpreter's input buffers and are updated in place.
        with np.errstate(all="ignore"):  # a diverged model is returned as it is, for the caller to judge
            for batch in batches:
                if session is None or session.rows != len(batch):
                    collect()
                    session = None  # so that its memory can go to the next
                    session = self._session("train", len(batch))
                    session.write(parts)
                session.run([*(column[batch] for column in columns), *session.draw(rng), scale], len(parts))
                self._descend(session, start, pull)
                loss_sum += float(session.outputs[-1]()[0]) * len(batch)
                rows += len(batch)
                steps += 1
        collect()
        return Fit(result, loss_sum, rows, steps)

    def _descend(self, session: _Session, start: list[np.ndarray], pull: np.float32) -> None:
        for slot, anchor in enumerate(start):
            tensor, output = session.inputs[slot](), session.outputs[slot]()
            if slot >= self._trainable:
                tensor[...] = output
                continue
            if pull:
                tensor -= pull * (tensor - anchor)
            tensor -= output
        if "constrain" in self.bundle.graphs:
            constrain = self._session("constrain", 1)
            constrain.run([held() for held in session.inputs[: self._trainable]])
            session.write([output() for output in constrain.outputs])

    def gradients(
        self, weights: np.ndarray, batch: Examples, rng: np.random.Generator
    ) -> tuple[np.ndarray, float]:
        """The flat gradient of the trainable tensors, and the loss."""
        session = self._session("train", len(batch))
        session.run([*self.bundle.split(weights), *self._columns(batch), *session.draw(rng), np.ones(())])
        gradient = np.concatenate([output().ravel() for output in session.outputs[: self._trainable]])
        return gradient, float(session.outputs[-1]()[0])

    def evaluate(
        self, weights: np.ndarray, examples: Examples, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """The state of Keras's metrics after these rows. The states of several devices add up."""
        sums = np.zeros(self.bundle.sums_size, np.float64)
        for (increase,) in self._sweep("evaluate", weights, self._columns(examples), rng):
            sums += increase
        return sums

    def metrics(self, sums: np.ndarray) -> dict[str, float]:
        """Values by Keras's names. A metric with a value for each class gives their mean."""
        session = self._session("metrics", 1)
        with np.errstate(all="ignore"):
            session.run([sums])
            values = [float(output().mean()) for output in session.outputs]
        return dict(zip(self.bundle.metric_names, values, strict=True))

    def predict(
        self, weights: np.ndarray, x: tuple[np.ndarray, ...], rng: np.random.Generator | None = None
    ) -> tuple[np.ndarray, ...]:
        """`rng` matters only to a model that draws random numbers outside training."""
        _check_shapes(x, [spec.shape for spec in self.bundle.signature.inputs])
        graph = self.bundle.graphs["predict"]
        no_rows = [np.empty(with_rows(graph.shape(tensor), 0), np.float32) for tensor in graph.outputs]
        return tuple(map(np.concatenate, zip(no_rows, *self._sweep("predict", weights, x, rng), strict=True)))

    def _sweep(
        self, name: str, weights: np.ndarray, columns: Sequence[np.ndarray], rng: np.random.Generator | None
    ) -> Iterator[list[np.ndarray]]:
        """Run a graph over all rows, in order, yielding each batch's outputs."""
        parts, session = self.bundle.split(weights), None
        rng = rng or np.random.default_rng(0)
        for start in range(0, len(columns[0]), self.bundle.batch_size):
            batch = [column[start : start + self.bundle.batch_size] for column in columns]
            if session is None or session.rows != len(batch[0]):
                session = None  # so that its memory can go to the next
                session = self._session(name, len(batch[0]))
                session.write(parts)
            session.run([*batch, *session.draw(rng)], len(parts))
            yield [output().copy() for output in session.outputs]

    def _columns(self, examples: Examples) -> list[np.ndarray]:
        """The arrays that a graph takes after the weights."""
        signature, shape = self.bundle.signature, self.bundle.sample_weight_shape
        columns = [*examples.x, *examples.y]
        _check_shapes(columns, [spec.shape for spec in (*signature.inputs, *signature.targets)])
        weight = examples.sample_weight
        if shape is None:
            if weight is not None:
                raise FedlingError("This model's loss takes no sample weights. Leave them out of the data.")
            return columns
        if weight is None:
            weight = np.ones(len(examples), np.float32)
        if weight.shape not in ((len(examples),), (len(examples), *shape)):
            raise FedlingError(
                f"Sample weights of shape {weight.shape} do not fit: give one for each row"
                + (f", or {shape} for each row." if shape else ".")
            )
        return [*columns, weight.reshape(weight.shape + (1,) * (1 + len(shape) - weight.ndim))]

    def _session(self, name: str, rows: int) -> _Session:
        if not 1 <= rows <= self.bundle.batch_size:
            raise ValueError(f"a batch has 1 to {self.bundle.batch_size} rows, not {rows}")
        session = self._sessions.pop((name, rows), None)
        if session is None:
            room = self._memory_bytes - _footprint_bytes(self.bundle.graphs[name], rows)
            while self._sessions and sum(kept.footprint_bytes for kept in self._sessions.values()) > room:
                del self._sessions[next(iter(self._sessions))]  # the least recently used
            if name not in self._files:
                self._files[name] = Flatbuffer(self.bundle.graphs[name], self.bundle.constants)
            session = _Session(self.bundle, name, self._files[name], rows)
        self._sessions[name, rows] = session
        return session


def _footprint_bytes(graph: Graph, rows: int) -> int:
    """An estimate: the leaves and their gradients, and a few of the largest activations."""
    leaves, results = (
        [math.prod(with_rows(part.shape, rows)) for part in parts]
        for parts in (graph.leaves, graph.operators)
    )
    return 4 * (2 * sum(leaves) + 4 * max(results, default=0)) + _OPERATOR_BYTES * len(graph.steps)


def _check_shapes(arrays: Sequence[np.ndarray], shapes: list[tuple[int, ...]]) -> None:
    if [array.shape[1:] for array in arrays] != shapes or len({len(array) for array in arrays}) != 1:
        found = [array.shape for array in arrays]
        raise FedlingError(f"The model takes equally many rows of shapes {shapes}, not arrays of {found}.")
