"""What a device remembers across restarts."""

import logging
from pathlib import Path
from typing import TypeVar

import msgspec

from ..foundation import FedlingError, StoredFormat
from ..quantization import Model
from .error_feedback import CarriedError

log = logging.getLogger(__name__)
T = TypeVar("T")


class Holdings(msgspec.Struct, frozen=True):
    model: Model | None = None
    carried: CarriedError = CarriedError()


_ASSETS = StoredFormat("assets", 1, tuple[bytes, ...])
_HOLDINGS = StoredFormat("device state", 1, Holdings)


class StateFolder:
    """All of it can be had again from the coordinator, so a damaged file or a full disk stops nothing."""

    def __init__(self, path: Path) -> None:
        self._assets, self._holdings = path / "assets", path / "state"

    def load(self) -> tuple[tuple[bytes, ...], Holdings]:
        return _read(_ASSETS, self._assets) or (), _read(_HOLDINGS, self._holdings) or Holdings()

    def save_assets(self, blobs: tuple[bytes, ...]) -> None:
        _write(_ASSETS, self._assets, blobs)

    def save(self, holdings: Holdings) -> None:
        _write(_HOLDINGS, self._holdings, holdings)


def _read(stored: StoredFormat[T], path: Path) -> T | None:
    try:
        return stored.read(path) if path.exists() else None
    except FedlingError as error:
        log.warning("%s Starting without it.", error)
        return None


def _write(stored: StoredFormat[T], path: Path, value: T) -> None:
    try:
        stored.write(path, value, private=True)  # a remainder says as much about the data as an update does
    except OSError as error:
        log.warning("Could not save %s: %s. Going on from memory.", path, error.strerror)
