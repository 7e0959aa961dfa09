"""A run on disk: its checkpoint, its history and its summary."""

import builtins
import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ..federated import LearningState
from ..federated.spread import Spread
from ..foundation import FedlingError, StoredFormat, check_version, locked, write_atomically
from ..ledger.entries import Head
from ..protocol import Identity, Traffic
from ..quantization import Model
from .earlier_rounds import EarlierRounds

_RESCUE = "`fedling rollback` can take the run to an earlier round."
_SPENDING = ("bytes", "first_download_bytes", "elapsed_s", "privacy")  # which only grows
KERAS_FILES = ("model.keras", "model.int8.tflite")  # making them takes TensorFlow
_FINISHED_FILES = ("summary.json", "report.html", "model.tflite", *KERAS_FILES, "clusters")


class PrivacySpent(msgspec.Struct, frozen=True, kw_only=True):
    """How a run protects its devices, and how much of its privacy budget is gone."""

    secure_aggregation: bool = False
    key_holder: str | None = None
    # The rest only with differential privacy.
    epsilon: float | None = None  # so far
    epsilon_if_seen: float | None = None  # against someone who knows who took part in which round
    budget_epsilon: float | None = None
    delta: float | None = None
    noise: str | None = None
    noise_multiplier: float | None = None
    devices: int | None = None  # whose data has counted


class _Versioned(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1


class RoundRecord(_Versioned, frozen=True, kw_only=True):
    """One line of `history.jsonl`: who took part in a round, what it measured and what the run has cost."""

    round: int
    invited: int = 0
    updates: int = 0
    refused: dict[str, str] = {}  # why, by device
    clipped: list[str] = []
    train_loss: float | None = None
    measurements: dict[str, Any] = {}  # the algorithm's own
    metrics: dict[str, float | None] = {}
    bytes: Traffic  # since the run began
    first_download_bytes: int  # the part of them that gave devices their first model
    elapsed_s: float
    privacy: PrivacySpent | None = None


class Resumable(msgspec.Struct, frozen=True, kw_only=True):
    """What the checkpoint of every topology holds."""

    run: bytes
    fingerprint: dict[str, str]  # of the task
    head: Head | None = None  # the last finished round's entry in the ledger


class Checkpoint(Resumable, frozen=True, kw_only=True):
    """All that a run needs to go on from its last finished round."""

    assets: tuple[builtins.bytes, ...]  # the field `bytes` hides the type
    scaled: bool = False
    delivered: bool = False  # its model went to all devices that were online
    rolled_back: bool = False  # and devices have yet to be told
    round: int = 0
    states: list[LearningState]  # one for each cluster; on disk, with their models slimmed
    cluster_of: dict[str, int] = {}
    centres: list[list[float]] = []
    polled: bool = False  # devices were asked for their scores with this model
    spread: Spread | None = None
    accepted_rounds: dict[str, int] = {}  # by device, the last round that holds its update
    updates: int = 0
    bytes: Traffic = msgspec.field(default_factory=Traffic)
    first_download_bytes: int = 0
    elapsed_s: float = 0.0
    privacy: PrivacySpent | None = None

    @property
    def state(self) -> LearningState:
        """The only one, or the largest cluster's."""
        return self.states[0]

    def after(
        self, record: RoundRecord, states: list[LearningState], accepted: Mapping[str, int]
    ) -> "Checkpoint":
        """Of the recorded round. `accepted` has the devices whose updates it holds, with their rounds."""
        return msgspec.structs.replace(
            self,
            round=record.round,
            states=states,
            delivered=False,
            polled=False,
            accepted_rounds={**self.accepted_rounds, **accepted},
            updates=self.updates + record.updates,
            **{key: getattr(record, key) for key in _SPENDING},
        )

    def with_models(self, change: Callable[[Model], Model]) -> "Checkpoint":
        states = [msgspec.structs.replace(state, model=change(state.model)) for state in self.states]
        return msgspec.structs.replace(self, states=states)


class Summary(_Versioned, frozen=True, kw_only=True):
    """`summary.json`: the result of a finished run."""

    rounds: int
    parameters: int
    devices: int
    updates: int
    refused: int
    metrics: dict[str, float | None]
    evaluated_on: str
    int8_metrics: dict[str, float | None]
    spread: Spread | None = None  # over devices, each on its own data
    measurements: dict[str, Any] = {}  # of the last round
    clusters: list[list[str]] = []  # their devices
    privacy: PrivacySpent | None = None
    bytes: Traffic
    float32_payload_bytes: int  # what the same updates and their models come to as bare float32
    elapsed_s: float
    model_hash: str
    features: tuple[tuple[str, ...], ...]  # the columns that each input takes, in order
    classes: tuple[str, ...]  # the labels, in the order of the model's outputs


_CHECKPOINT = StoredFormat("checkpoint", 1, Checkpoint)


@dataclass(frozen=True)
class RunFolder:
    """The files of one run."""

    path: Path

    @property
    def _checkpoint(self) -> Path:
        return self.path / "checkpoint"

    @property
    def _history(self) -> Path:
        return self.path / "history.jsonl"

    @property
    def _undone(self) -> Path:
        return self.path / "undone"

    def lasting(self, coordinator: Identity) -> Identity:
        """With the keys that this folder keeps for a coordinator that is not enrolled."""
        return coordinator.with_keys_in(self.path / "coordinator.key")

    def resume(self, fingerprint: dict[str, str]) -> Checkpoint | None:
        """The last finished round, if this folder holds a run of the same task."""
        if not self._checkpoint.exists():
            if self.earlier.kept():
                raise FedlingError(f"{self._checkpoint} is missing. {_RESCUE}")
            if taken := [name for name in ("model.keras", "model.tflite") if (self.path / name).exists()]:
                raise FedlingError(
                    f"A run in {self.path} would overwrite its {taken[0]}. Choose another folder."
                )
            self._history.unlink(missing_ok=True)
            return None
        try:
            checkpoint = _CHECKPOINT.read(self._checkpoint)
        except FedlingError as error:
            raise FedlingError(f"{error} {_RESCUE if self.earlier.kept() else ''}".strip()) from None
        before = checkpoint.fingerprint
        # A key that the stored run does not name, such as one added since, cannot have changed.
        if changed := [name for name, value in fingerprint.items() if before.get(name, value) != value]:
            if checkpoint.round == 0:
                return None
            raise FedlingError(
                f"{self.path} holds a run of another task: {', '.join(changed)} changed. "
                "Undo the change to resume it, or choose another folder."
            )
        _write_records(self._history, (one for one in self.history() if one.round <= checkpoint.round))
        return checkpoint

    def checkpoint(self) -> Checkpoint | None:
        """As it is stored. Unlike `resume`, this changes nothing."""
        return _CHECKPOINT.read(self._checkpoint) if self._checkpoint.exists() else None

    def commit(self, checkpoint: Checkpoint) -> None:
        """Save the checkpoint atomically."""
        _CHECKPOINT.write(self._checkpoint, checkpoint)

    @property
    def earlier(self) -> EarlierRounds:
        return EarlierRounds(self.path / "rounds")

    def keep_round(self, round: int) -> None:
        """Of the checkpoint that was just committed."""
        self.earlier.add(self._checkpoint, round)
        (self._undone / self._history.name).unlink(missing_ok=True)

    def check_has_rounds(self) -> None:
        if not (self._checkpoint.exists() or self.earlier.kept()):
            raise FedlingError(f"{self.path} holds no run with a finished round.")

    def roll_back(self, round: int) -> None:
        """Make a kept round the last finished one. Later ones stay until the run finishes a new round."""
        self.check_has_rounds()
        with locked(self.path, "coordinator"):
            if round not in (kept := self.earlier.kept()):
                raise FedlingError(
                    f"{self.path} has not kept round {round}. It has: {', '.join(map(str, kept))}."
                )
            now = then = _CHECKPOINT.read(self.earlier.file(round))
            with contextlib.suppress(FedlingError, FileNotFoundError):  # which is one reason to roll back
                now = _CHECKPOINT.read(self._checkpoint)
            spent = {key: getattr(now, key) for key in _SPENDING}
            # Under a new name, so that devices drop what they carry from the rounds that are undone.
            self.commit(msgspec.structs.replace(then, run=os.urandom(8), rolled_back=True, **spent))
            self._set_aside(round)

    def _set_aside(self, round: int) -> None:
        """All that speaks of later rounds, so that nobody ships the model that was undone."""
        self._undone.mkdir(exist_ok=True)
        for name in _FINISHED_FILES:
            if (self.path / name).exists():
                shutil.rmtree(self._undone / name, ignore_errors=True)
                (self.path / name).replace(self._undone / name)
        with contextlib.suppress(FedlingError):  # a damaged history is named when the run resumes
            whole = self._undone / self._history.name  # in case the next rollback is to a later round
            records = _read_records(whole) | _read_records(self._history)
            _write_records(whole, records.values())
            _write_records(self._history, (one for one in records.values() if one.round <= round))

    def record(self, record: RoundRecord) -> None:
        """Add to the history. A later line for the same round replaces the earlier one."""
        with self._history.open("ab") as file:
            file.write(msgspec.json.encode(record) + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def history(self) -> list[RoundRecord]:
        return list(_read_records(self._history).values())

    def write(self, name: str, content: bytes) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path / name, content)

    def write_summary(self, summary: Summary) -> None:
        self.write("summary.json", msgspec.json.format(msgspec.json.encode(summary)) + b"\n")


def _read_records(path: Path) -> dict[int, RoundRecord]:
    content = path.read_bytes() if path.exists() else b""
    whole_lines = content[: content.rfind(b"\n") + 1]  # a power cut may leave half of the last
    try:
        for line in msgspec.json.Decoder(_Versioned).decode_lines(whole_lines):
            check_version(path, line.format, 1)
        records = msgspec.json.Decoder(RoundRecord).decode_lines(whole_lines)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FedlingError(f"{path} is damaged ({error}). Delete it to go on without it.") from None
    return {record.round: record for record in records}


def _write_records(path: Path, records: Iterable[RoundRecord]) -> None:
    write_atomically(path, msgspec.json.Encoder().encode_lines(records))
