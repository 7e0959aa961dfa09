"""A peer's checkpoint and history, and the metrics that go into them."""

from collections.abc import Callable, Iterable

import msgspec
import numpy as np

from ...experiment import OnRound, RoundRecord, RunFolder
from ...experiment.recorder import ModelRecorder
from ...experiment.run_folder import Checkpoint
from ...federated import LearningState
from ...ledger.entries import Head
from .learner import GossipPlan, Learner


class GossipRecorder(ModelRecorder):
    """The recorder of a peer, or of a simulated fleet of them."""

    def __init__(
        self,
        folder: RunFolder,
        plan: GossipPlan,
        fingerprint: dict[str, str],
        on_round: OnRound | None,
        is_ready: Callable[[], bool] = lambda: True,
    ) -> None:
        """A checkpoint stays in memory unless `is_ready` says that all which it depends on is on disk."""
        super().__init__(
            folder, plan.task, fingerprint, lambda: (plan.assets, plan.first), on_round, gossip_run=plan.run
        )
        self._plan, self._is_ready = plan, is_ready

    def finish_peer_round(
        self, record: RoundRecord, state: LearningState, names: list[str], head: Head
    ) -> None:
        """`names` are the peers whose work went into the round, and `head` is its entry in the own chain."""
        assets = self._plan.assets.with_preprocessing(self._plan.assets_for(state).preprocessing)
        checkpoint = self.checkpoint.after(record, [state], dict.fromkeys(names, record.round))
        self.finish_round(record, msgspec.structs.replace(checkpoint, assets=assets.blobs, head=head))

    def store(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        if self._is_ready():
            super().store(checkpoint)


def metrics_of(
    plan: GossipPlan, state: LearningState, learners: Iterable[Learner]
) -> dict[str, float | None]:
    """Of the published model: on the test file, or else on these learners' data."""
    if plan.prepared.test is not None:
        return dict(plan.assets_for(state).metrics(state.model.weights, plan.prepared.test))
    return dict(
        plan.assets.trainer.metrics(np.sum([learner.evaluate(state) for learner in learners], axis=0))
    )
