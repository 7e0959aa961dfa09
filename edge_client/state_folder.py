"""What a device remembers across restarts, and keeps ready for its application."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from ..federated.assets import Assets
from ..foundation import FedlingError, StoredFormat, digest
from ..quantization import Model
from .error_feedback import ErrorFeedback

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class StoredModel:
    """The model that a device holds, with its assets and any personal weights."""

    assets: Assets
    model: Model
    round: int  # the rounds of training that the model has had
    own: np.ndarray | None = None  # weights whose local layers are this device's
    tuned: np.ndarray | None = None  # the model, fine-tuned on this device's data

    @property
    def weights(self) -> np.ndarray:
        """Those that suit this device best."""
        if self.tuned is not None:
            return self.tuned
        if personal := self.assets.preprocessing.personal:
            return personal.with_own(self.assets.bundle, self.model.weights, self.own)
        return self.model.weights


class _ModelFile(msgspec.Struct):
    assets: str  # the name of the file of those that it goes with
    model: Model  # slimmed
    round: int
    own: np.ndarray | None
    tuned: np.ndarray | None


class _Residual(msgspec.Struct):
    run: bytes
    round: int
    values: np.ndarray


_ASSETS = StoredFormat("assets", 1, tuple[bytes, ...])
_MODEL = StoredFormat("model", 1, _ModelFile)
_REMAINDER = StoredFormat("remainder", 1, _Residual)


def _file_name(assets: Assets) -> str:
    return f"assets-{digest(*assets.digests).hex()}"


class StateFolder:
    """A device's model and error feedback on disk.

    A run goes on without any of it, so a damaged file or a full disk stops nothing. Replacing `model`
    switches to a new model and its assets at once, so a reader always finds a whole pair.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.model_file = path, path / "model"
        self._saved = ("", b"")  # the assets' file and the model's digest

    def load_model(self, known: Assets | None = None) -> StoredModel | None:
        if (stored := self._read(_MODEL, "model")) is None:
            return None
        if known is None or _file_name(known) != stored.assets:
            if (blobs := self._read(_ASSETS, stored.assets)) is None:
                return None
            known = Assets(blobs, roomy=False)
        model = stored.model.restored(known.basis)
        self._saved = stored.assets, model.digest
        return StoredModel(known, model, stored.round, stored.own, stored.tuned)

    def load_residuals(self) -> ErrorFeedback:
        residuals = (self._read(_REMAINDER, path.name) for path in self.path.glob("remainder-*"))
        return ErrorFeedback({(r.run, r.round): r.values for r in residuals if r})

    def save(self, stored: StoredModel, feedback: ErrorFeedback) -> None:
        """Write the model and the latest residual. The one before it is on disk already."""
        # Private, since a residual says as much about the data as an update does.
        try:
            self._save_model(stored)
            self._keep_only("remainder-*", {f"remainder-{round}" for _, round in feedback.residuals})
            for (run, round), values in list(feedback.residuals.items())[-1:]:
                path = self.path / f"remainder-{round}"
                _REMAINDER.write(path, _Residual(run, round, values), private=True, durable=False)
        except OSError as error:
            log.warning("Could not save %s: %s. Going on from memory.", error.filename, error.strerror)

    def _save_model(self, stored: StoredModel) -> None:
        name = _file_name(stored.assets)
        if self._saved == (name, stored.model.digest) and not stored.assets.preprocessing.personal:
            return
        if self._saved[0] != name:
            _ASSETS.write(self.path / name, stored.assets.blobs, private=True)
        _MODEL.write(
            self.model_file,
            _ModelFile(
                name, stored.model.slimmed(stored.assets.basis), stored.round, stored.own, stored.tuned
            ),
            private=True,
        )
        if self._saved[0] != name:
            self._keep_only("assets-*", {name})
        self._saved = name, stored.model.digest

    def _keep_only(self, pattern: str, names: set[str]) -> None:
        for path in self.path.glob(pattern):
            if path.name not in names:
                path.unlink()

    def _read(self, form: StoredFormat[T], name: str) -> T | None:
        try:
            return form.read(self.path / name)
        except FileNotFoundError:
            return None
        except FedlingError as error:
            log.warning("%s Going on without it.", error)
            return None
