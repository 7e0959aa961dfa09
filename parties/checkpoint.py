"""What a party keeps between rounds. None of it leaves the party."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ..experiment.run_folder import Resumable
from ..foundation import FedlingError, StoredFormat
from ..models.data import Scaling
from ..models.optimizers import Adam
from ..models.split_trainer import Backward, SplitTrainer
from ..protocol import Traffic
from .coding import check_converges


class ModelPart(msgspec.Struct, frozen=True):
    """An encoder's or a head's weights, with Adam's moments."""

    weights: np.ndarray
    moments: dict[str, Any] = {}

    def stepped(self, trainer: SplitTrainer, found: Backward, rate: float) -> "ModelPart":
        check_converges(found.gradient)
        moments, change = Adam(rate).step(self.moments, -found.gradient)
        weights = np.concatenate([self.weights[: len(change)] + change, found.state], dtype=np.float32)
        return ModelPart(trainer.constrained(weights), moments)


class ModelParts(msgspec.Struct, kw_only=True):
    """The parts of the model that one party holds."""

    encoder: ModelPart | None = None  # None at a host that has only labels
    head: ModelPart | None = None


class PartyRound(ModelParts, kw_only=True):
    """A party's parts and measurements as of one round."""

    round: int = 0
    decoy: ModelParts | None = (
        None  # vertical: the host's parts that learn noisy labels and give the gradients
    )
    anchors: np.ndarray | None = None  # transfer: the shared people's mean embeddings
    train_loss: float | None = None
    metrics: dict[str, float | None] = {}
    bytes: Traffic = msgspec.field(default_factory=Traffic)
    elapsed_s: float = 0.0


class PartyCheckpoint(Resumable, frozen=True, kw_only=True):
    """All that a party needs to go on from its last finished round."""

    secret: bytes
    scaling: Scaling
    classes: tuple[str, ...]
    shared: np.ndarray  # this party's row of each person whom all hold, in their common order
    training: int
    # The host commits a round after the others have, so they also keep the one before.
    rounds: tuple[PartyRound, ...]

    @property
    def round(self) -> int:
        return self.rounds[-1].round

    def write(self, folder: Path) -> None:
        _FILE.write(folder / "checkpoint", self, private=True)


_FILE = StoredFormat("party checkpoint", 1, PartyCheckpoint)


def read_checkpoint(folder: Path) -> PartyCheckpoint | None:
    if (folder / "checkpoint").exists():
        return _FILE.read(folder / "checkpoint")
    for name in ("model.keras", "model.tflite", "encoder.tflite", "predictions.csv"):
        if (folder / name).exists():
            raise FedlingError(f"A run in {folder} would overwrite its {name}. Choose another folder.")
    return None
