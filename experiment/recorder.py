"""Storing finished rounds, for every topology: a line of history, a ledger entry, then the checkpoint.

The checkpoint comes last, so a round counts only once it is whole. A run that resumes repeats any later one.
"""

import abc
import math
import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

from ..federated import LearningState
from ..federated.assets import Assets
from ..ledger.entries import Head
from ..ledger.writer import LedgerRound, LedgerWriter
from .redaction import redacted
from .run_folder import Checkpoint, Resumable, RoundRecord, RunFolder
from .task.task import Task

MAX_DEFAULT_EVALUATIONS = 50

# Told of each finished round. Returning True ends the run there.
OnRound = Callable[[RoundRecord], bool | None]


C = TypeVar("C", bound=Resumable)


class Recorder(abc.ABC, Generic[C]):
    """Writes a run's rounds into its folder. A subclass stores one kind of checkpoint."""

    def __init__(
        self, folder: RunFolder | None, task: Task, on_round: OnRound | None, ledger: LedgerWriter | None
    ) -> None:
        self.last: RoundRecord | None = None  # as it stands in the history
        self.losses: dict[int, float | None] = {}  # by evaluated round
        self._folder, self._task, self._on_round, self._ledger = folder, task, on_round, ledger

    @abc.abstractmethod
    def store(self, checkpoint: C) -> None: ...

    @property
    def head(self) -> Head | None:
        return self._ledger and self._ledger.head

    def finish_round(self, record: RoundRecord, checkpoint: C, entry: LedgerRound | None = None) -> C:
        """Returns the checkpoint with its head. Without an `entry`, the ledger is left alone."""
        self.record(record)
        if entry and self._ledger:
            head = self._ledger.enter(checkpoint.run, record.round, redacted(entry, self._task.privacy))
            checkpoint = msgspec.structs.replace(checkpoint, head=head)
        self.store(checkpoint)
        return checkpoint

    def record(self, record: RoundRecord) -> None:
        """Add a line to the history. One for the same round, as after its evaluation, replaces the last."""
        self.last = redacted(record, self._task.privacy)
        if record.metrics:
            self.losses[record.round] = record.metrics.get("loss")
        if self._folder:
            self._folder.record(self.last)

    def report(self) -> bool:
        """Tell `on_round` of the last round. Returns whether it wants the run to end."""
        return bool(self._on_round and self.last and self._on_round(self.last))

    def is_evaluated(self, round: int) -> bool:
        settings = self._task.training
        every = settings.evaluate_every or math.ceil(settings.rounds / MAX_DEFAULT_EVALUATIONS)
        return round % every == 0 or round >= settings.rounds


class ModelRecorder(Recorder[Checkpoint]):
    """The recorder of a coordinator or a gossip peer. It resumes the run that its folder holds, if any."""

    def __init__(
        self,
        folder: RunFolder | None,
        task: Task,
        fingerprint: dict[str, str],
        start: Callable[[], tuple[Assets, LearningState]],
        on_round: OnRound | None,
        *,
        gossip_run: bytes | None = None,
    ) -> None:
        """`start` gives a new run's assets and state. Peers share a run's name, but not a ledger file."""
        stored = folder and folder.resume(fingerprint)
        self.resumed = stored is not None
        if stored:
            self.assets = Assets(stored.assets)
            self.checkpoint = stored.with_models(lambda model: model.restored(self.assets.basis))
        else:
            self.assets, state = start()
            run = gossip_run or os.urandom(8)
            self.checkpoint = Checkpoint(
                run=run, fingerprint=fingerprint, assets=self.assets.blobs, states=[state]
            )
        round, head = self.checkpoint.round, self.checkpoint.head
        ledger = LedgerWriter(folder.path, round, head) if folder and not gossip_run else None
        super().__init__(folder, task, on_round, ledger)
        history = folder.history() if folder else []
        self.last = next((one for one in history if one.round == round), None)
        self.losses = {one.round: one.metrics.get("loss") for one in history if one.metrics}

    def commit(self, **changes: Any) -> None:
        self.store(msgspec.structs.replace(self.checkpoint, **changes))

    def store(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = redacted(checkpoint, self._task.privacy)
        if self._folder:
            self._folder.commit(self.checkpoint.with_models(lambda model: model.slimmed(self.assets.basis)))
