"""What a device needs to train a model, and what an export adds to it: the initial weights."""

import lzma
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np

from ..foundation import FedlingError, PathLike, Refusal, write_atomically
from .examples import Signature
from .graph import ROWS, Graph, with_rows

_BUNDLE_MAGIC = b"FDB"
_EXPORT_MAGIC = b"FDX"
_VERSION = 1
_MAX_BYTES = 128 * 2**20  # of a bundle, unpacked
_LZMA = [{"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": 2**20, "lc": 1, "lp": 0, "pb": 0}]

Shape = tuple[Annotated[int, msgspec.Meta(ge=0)], ...]


class TensorSpec(msgspec.Struct, frozen=True, array_like=True):
    """The name and shape of one tensor in a model's weight vector."""

    name: str
    shape: Shape
    trainable: bool
    nonnegative: bool = False  # a moving variance, which aggregation must not push below zero

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Noise(msgspec.Struct, frozen=True, array_like=True):
    """A graph input that is drawn afresh for each batch: uniform on [0, 1), or standard normal."""

    kind: Literal["uniform", "normal"]
    shape: Shape


class Bundle(msgspec.Struct, frozen=True, array_like=True):
    """A model without its trainable weights. Those are one flat float32 vector, laid out as `tensors`.

    | Graph | Inputs | Outputs |
    |---|---|---|
    | train | tensors, x, y, sample weight, noise, scale | scale * gradients, new state, loss |
    | evaluate | tensors, x, y, sample weight, noise | what the batch adds to the metrics' sums |
    | metrics | sums | one tensor for each of `metric_names` |
    | predict | tensors, x, noise | the model's outputs |
    | constrain (if any tensor has a constraint) | trainable tensors | the same, constrained |
    | forward (of an encoder) | tensors, x, noise | its outputs while training |
    | backward (of a head) | as train | as train, with the gradient of x before the loss |

    A scalar goes in or out with the shape (1,), since the interpreter gives no view of a scalar.
    """

    signature: Signature
    batch_size: Annotated[int, msgspec.Meta(ge=1)]
    tensors: tuple[TensorSpec, ...]  # the trainable ones, then the state that training changes
    parameters: int
    graphs: dict[str, Graph]
    noise: dict[str, tuple[Noise, ...]]  # by graph
    constants: tuple[bytes, ...]  # float32, shared by the graphs; the frozen weights are among them
    sample_weight_shape: Shape | None  # of one row's weights; None when the loss takes none
    sums_size: int
    metric_names: tuple[str, ...]

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    @property
    def trainable_size(self) -> int:
        return sum(tensor.size for tensor in self.tensors if tensor.trainable)

    def split(self, weights: np.ndarray) -> list[np.ndarray]:
        """Views of a weight vector, one for each tensor, in its shape."""
        if weights.shape != (self.size,):
            raise ValueError(f"expected a vector of {self.size} weights, not shape {weights.shape}")
        views, start = [], 0
        for tensor in self.tensors:
            views.append(weights[start : (start := start + tensor.size)].reshape(tensor.shape))
        return views

    def to_bytes(self) -> bytes:
        plain = msgspec.msgpack.encode(self)
        packed = lzma.compress(plain, lzma.FORMAT_RAW, filters=_LZMA)
        return _BUNDLE_MAGIC + bytes([_VERSION]) + _checksum(plain) + packed

    @classmethod
    def from_bytes(cls, data: bytes) -> "Bundle":
        if data[:3] != _BUNDLE_MAGIC or len(data) < 8:
            raise Refusal("not a model bundle")
        if data[3] != _VERSION:
            raise Refusal(f"the bundle has format {data[3]}, and this Fedling reads format {_VERSION}")
        try:
            unpacker = lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=_LZMA)
            plain = unpacker.decompress(data[8:], _MAX_BYTES)
            if not unpacker.eof or unpacker.unused_data or _checksum(plain) != data[4:8]:
                raise ValueError("it is cut short, altered or too large")
            bundle = msgspec.msgpack.decode(plain, type=cls)
            bundle._check()
        except (lzma.LZMAError, msgspec.DecodeError, ValueError) as error:
            raise Refusal(f"the bundle is corrupt: {error}") from error
        return bundle

    def _check(self) -> None:
        """The graphs must be well formed, and take and give what the tables promise."""
        for graph in self.graphs.values():
            graph.check(self.constants, self.batch_size)
        held = [tensor.shape for tensor in self.tensors]
        x = [(ROWS, *spec.shape) for spec in self.signature.inputs]
        y = [(ROWS, *spec.shape) for spec in self.signature.targets]
        if self.sample_weight_shape is not None:
            y.append((ROWS, *self.sample_weight_shape))
        noise = {name: [draw.shape for draw in draws] for name, draws in self.noise.items()}
        expected = {
            "train": ([*held, *x, *y, *noise.get("train", ()), ()], [*held, ()]),
            "evaluate": ([*held, *x, *y, *noise.get("evaluate", ())], [(self.sums_size,)]),
            "metrics": ([(self.sums_size,)], None),
            "predict": ([*held, *x, *noise.get("predict", ())], None),
        }
        if "constrain" in self.graphs:
            trainable = [tensor.shape for tensor in self.tensors if tensor.trainable]
            expected["constrain"] = (trainable, trainable)
        if "forward" in self.graphs:
            expected["forward"] = ([*held, *x, *noise.get("forward", ())], None)
        if "backward" in self.graphs:
            expected["backward"] = (expected["train"][0], [*held, *x, ()])
        for name, sides in expected.items():
            if (graph := self.graphs.get(name)) is None:
                raise ValueError(f"it has no {name} graph")
            for tensors, shapes in zip((graph.inputs, graph.outputs), sides, strict=True):
                found = [with_rows(graph.shape(tensor), self.batch_size) for tensor in tensors]
                if shapes is not None and found != [
                    with_rows(shape or (1,), self.batch_size) for shape in shapes
                ]:
                    raise ValueError(f"its {name} graph does not fit its tables")
        if len(self.graphs["metrics"].outputs) != len(self.metric_names):
            raise ValueError("its metrics graph does not fit its tables")


class _ExportFile(msgspec.Struct, array_like=True):
    bundle: bytes
    weights: bytes
    fresh: tuple[bool, ...]


@dataclass(frozen=True)
class Export:
    """A bundle with its initial weights, as `fedling export` writes it."""

    bundle: Bundle
    weights: np.ndarray
    fresh: tuple[bool, ...]  # by tensor: certainly an initializer's draw, with nothing learned in it

    def save(self, path: PathLike) -> None:
        content = _ExportFile(self.bundle.to_bytes(), self.weights.astype("<f4").tobytes(), self.fresh)
        body = msgspec.msgpack.encode(content)
        try:
            write_atomically(Path(path), _EXPORT_MAGIC + bytes([_VERSION]) + _checksum(body) + body)
        except OSError as error:
            raise FedlingError(f"{path}: cannot write the export: {error.strerror}.") from error

    @classmethod
    def load(cls, path: PathLike) -> "Export":
        try:
            data = Path(path).read_bytes()
        except OSError as error:
            raise FedlingError(f"{path}: cannot read the export: {error.strerror}.") from error
        try:
            if data[:8] != _EXPORT_MAGIC + bytes([_VERSION]) + _checksum(data[8:]):
                raise ValueError("it is damaged, or of another kind or version")
            content = msgspec.msgpack.decode(data[8:], type=_ExportFile)
            bundle = Bundle.from_bytes(content.bundle)
            weights = np.frombuffer(content.weights, "<f4").astype(np.float32)
            if len(weights) != bundle.size or len(content.fresh) != len(bundle.tensors):
                raise ValueError("its weights do not fit its bundle")
        except (Refusal, msgspec.DecodeError, ValueError) as error:
            raise FedlingError(
                f"{path}: not a usable export ({error}). Run `fedling export` again."
            ) from error
        return cls(bundle, weights, content.fresh)


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
