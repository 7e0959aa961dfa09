"""For the user's own program on a device: predict with the fleet's latest model, and add examples."""

import fcntl
import io
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ..foundation import FedlingError, PathLike, write_atomically
from ..models.data.reader import read_file
from ..models.inference import TfliteModel
from ..models.keyboard import Keyboard
from ..models.standalone import standalone_tflite
from .state_folder import StateFolder, StoredModel

SHARD_BYTES = 256 * 1024  # examples are added to one file until it is this large


class LocalModel:
    """The latest model in a device's state folder, for an application to predict with.

    It follows the agent's state folder from any process of the same user. Use it from one thread.
    """

    def __init__(self, state: PathLike, data: PathLike | None = None) -> None:
        """`data` is the agent's data folder, and is needed only to add examples."""
        self._folder, self._data = StateFolder(Path(state)), None if data is None else Path(data)
        self._stored: StoredModel | None = None
        self._stamp: tuple[int, ...] = ()
        self._keyboard: Keyboard | None = None
        self._keyboard_of: StoredModel | None = None

    @property
    def ready(self) -> bool:
        """Whether the device has been given a model yet."""
        return self._latest() is not None

    @property
    def round(self) -> int:
        """The rounds of training that the model has had."""
        return self._required().round

    @property
    def classes(self) -> tuple[str, ...]:
        """The labels, in the order of the model's outputs."""
        return self._required().assets.preprocessing.schema.classes

    def predict(self, *inputs: ArrayLike) -> tuple[np.ndarray, ...]:
        """For rows of raw features, an array for each of the model's outputs."""
        stored = self._required()
        specs, scaling = stored.assets.bundle.signature.inputs, stored.assets.preprocessing.scaling
        x = tuple(np.asarray(rows, spec.dtype) for rows, spec in zip(inputs, specs, strict=False))
        if len(inputs) != len(specs) or any(
            rows.shape[1:] != spec.shape or not rows.ndim for rows, spec in zip(x, specs, strict=True)
        ):
            raise FedlingError(
                f"The model takes rows of shapes {[spec.shape for spec in specs]}, "
                f"not arrays of {[np.shape(rows) for rows in inputs]}."
            )
        return stored.assets.trainer.predict(stored.weights, scaling.scaled(x) if scaling else x)

    def keyboard(self) -> Keyboard:
        """One with the latest model. It keeps what it has learned while the vocabulary lasts."""
        stored = self._required()
        if stored is not self._keyboard_of:
            if not (words := stored.assets.preprocessing.schema.words):
                raise FedlingError("The fleet's model is no keyboard: its task has no `public` text.")
            model = TfliteModel(standalone_tflite(stored.assets.bundle, stored.weights, None))
            if self._keyboard and self._keyboard.vocabulary.words == words:
                self._keyboard.model = model
            else:
                self._keyboard = Keyboard.of(model, words)
            self._keyboard_of = stored
        assert self._keyboard
        return self._keyboard

    def add_examples(
        self, x: ArrayLike | tuple[ArrayLike, ...], y: ArrayLike | tuple[ArrayLike, ...]
    ) -> None:
        """Store rows and their labels for the next round. A tuple gives several inputs or outputs.

        Once there is a model, examples that do not fit it are refused.
        """
        if self._data is None or not self._data.is_dir():
            raise FedlingError("To add examples, give the agent a folder as its data, and name it here too.")
        arrays = _named("x", x) | _named("y", y)
        if (
            any(a.dtype.hasobject or not a.ndim for a in arrays.values())
            or len(set(map(len, arrays.values()))) > 1
        ):
            raise FedlingError("Examples are arrays of numbers or text, with equally many rows in each.")
        with (self._data / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._check(arrays, self._data / ".new.npz")
            shards = sorted(self._data.glob("added-" + 6 * "[0-9]" + ".npz"))
            joined = _joined(shards[-1], arrays) if shards else None
            number = int(shards[-1].stem[-6:]) + (joined is None) if shards else 0
            write_atomically(self._data / f"added-{number:06}.npz", _archive(joined or arrays), private=True)

    def _check(self, arrays: dict[str, np.ndarray], trial: Path) -> None:
        if stored := self._latest():
            write_atomically(trial, _archive(arrays), private=True, durable=False)
            try:
                read_file(trial, stored.assets.preprocessing.schema, stored.assets.bundle.signature)
            except FedlingError as error:
                raise FedlingError(str(error).replace(str(trial), "The new examples")) from None
            finally:
                trial.unlink()

    def _required(self) -> StoredModel:
        if (stored := self._latest()) is None:
            raise FedlingError(
                f"{self._folder.path} holds no model yet. It comes with the device's first round."
            )
        return stored

    def _latest(self) -> StoredModel | None:
        for _ in range(3):  # the agent may remove the assets of a model that has just been read
            try:
                status = self._folder.model_file.stat()
            except FileNotFoundError:
                break
            if (stamp := (status.st_ino, status.st_mtime_ns, status.st_size)) == self._stamp:
                break
            if stored := self._folder.load_model(self._stored.assets if self._stored else None):
                self._stored, self._stamp = stored, stamp
        return self._stored


def _named(letter: str, arrays: ArrayLike | tuple[ArrayLike, ...]) -> dict[str, np.ndarray]:
    if isinstance(arrays, tuple):
        return {f"{letter}{index}": np.asarray(array) for index, array in enumerate(arrays)}
    return {letter: np.asarray(arrays)}


def _joined(shard: Path, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray] | None:
    """The shard's arrays with these added, if it has room and holds the same kind."""

    def kinds(named: dict[str, np.ndarray]) -> dict[str, object]:
        return {name: (array.shape[1:], array.dtype.kind) for name, array in named.items()}

    if shard.stat().st_size >= SHARD_BYTES:
        return None
    with np.load(shard) as archive:
        stored = dict(archive)
    if kinds(stored) != kinds(arrays):
        return None
    return {name: np.concatenate([stored[name], arrays[name]]) for name in stored}


def _archive(arrays: dict[str, np.ndarray]) -> bytes:
    np.savez(content := io.BytesIO(), **arrays)  # pyright: ignore[reportArgumentType]
    return content.getvalue()
