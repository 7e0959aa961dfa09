"""What a device remembers across restarts."""

import logging
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from ..experiment.assets import Assets
from ..foundation import FedlingError, StoredFormat
from ..quantization import Model
from .error_feedback import CarriedError

log = logging.getLogger(__name__)
T = TypeVar("T")


class _StoredModel(msgspec.Struct):
    assets: tuple[bytes, ...]  # the digests of those that it goes with
    model: Model  # slimmed


class _Remainder(msgspec.Struct):
    run: bytes
    round: int
    values: np.ndarray


_ASSETS = StoredFormat("assets", 1, tuple[bytes, ...])
_MODEL = StoredFormat("model", 1, _StoredModel)
_REMAINDER = StoredFormat("remainder", 1, _Remainder)


class StateFolder:
    """A run goes on without any of it, so a damaged file or a full disk stops nothing."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def load(self) -> tuple[Assets, Model | None, CarriedError]:
        assets = Assets(self._read(_ASSETS, "assets") or (), roomy=False)
        stored, model = self._read(_MODEL, "model"), None
        if stored and stored.assets == assets.digests:
            model = stored.model.restored(assets.space)
        remainders = (self._read(_REMAINDER, path.name) for path in self._path.glob("remainder-*"))
        return assets, model, CarriedError({(r.run, r.round): r.values for r in remainders if r})

    def save_assets(self, assets: Assets) -> None:
        self._write(_ASSETS, "assets", assets.blobs)

    def save(self, assets: Assets, model: Model, carried: CarriedError) -> None:
        """Write the model and the latest remainder. The one before it is on disk already."""
        self._write(_MODEL, "model", _StoredModel(assets.digests, model.slimmed(assets.space)))
        kept = {f"remainder-{round}" for _, round in carried.remainders}
        for path in self._path.glob("remainder-*"):
            if path.name not in kept:
                path.unlink()
        for (run, round), values in list(carried.remainders.items())[-1:]:
            self._write(_REMAINDER, f"remainder-{round}", _Remainder(run, round, values))

    def _read(self, stored: StoredFormat[T], name: str) -> T | None:
        try:
            return stored.read(self._path / name) if (self._path / name).exists() else None
        except FedlingError as error:
            log.warning("%s Starting without it.", error)
            return None

    def _write(self, stored: StoredFormat[T], name: str, value: T) -> None:
        try:
            # Private, since a remainder says as much about the data as an update does.
            stored.write(self._path / name, value, private=True, durable=False)
        except OSError as error:
            log.warning("Could not save %s: %s. Going on from memory.", self._path / name, error.strerror)
