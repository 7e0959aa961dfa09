"""Federated transfer (after Liu et al. 2020): private encoders into one space, and one head on that space.

Each party learns its own labels, and draws its embeddings of the shared people towards their anchors. Heads
and anchors are means that weigh each party by its labels, so whoever has few follows whoever has many.
"""

from functools import cached_property

import numpy as np

from ..foundation import FedlingError, Refusal
from ..models.examples import Examples
from .checkpoint import ModelPart, PartyCheckpoint, PartyRound
from .coding import ACTIVATION_STEP, GRADIENT_STEP, Coding
from .party import Party
from .requests import Answer, Ask, Merge, Train, answer_of
from .vertical import MIN_STEPS, embed

MAX_ANCHOR_VALUES = 2**24


def held_out(party: Party) -> np.ndarray:
    """These are not offered as shared people either, or another party's label for them would count."""
    return party.people.labelled & (party.lots("order", party.people.keys) < party.task.data.holdout)


class TransferRound:
    """One party's side of one round."""

    def __init__(self, party: Party, kept: PartyCheckpoint, progress: PartyRound) -> None:
        assert party.encoder and party.head and progress.head
        self._party, self._kept, self._progress = party, kept, progress
        self._encoder, self._head = party.encoder.trainer, party.head.trainer
        self._base = progress.head.weights
        self._held = held_out(party)
        self._labelled = party.people.labelled & ~self._held
        self._rng = party.rng("round", progress.round + 1)
        self._changes = Coding(party.task.compression, GRADIENT_STEP)
        self._embeddings = Coding(party.task.compression, ACTIVATION_STEP)

    @cached_property
    def _places(self) -> np.ndarray:
        """Each row's place among the anchors, or -1."""
        places = np.full(len(self._labelled), -1)
        if self._progress.anchors is not None and self._party.task.parties.alignment:
            places[self._kept.shared] = np.arange(len(self._kept.shared))
        return places

    def train(self, rate: float) -> Answer:
        party, progress, size = self._party, self._progress, self._party.task.training.batch_size
        rows = np.flatnonzero(self._labelled | (self._places >= 0))
        steps, losses = -(-len(rows) // size), []
        # A small table is passed over several times, once there are anchors to keep it from overfitting.
        passes = -(-MIN_STEPS // steps) if steps and progress.anchors is not None else min(steps, 1)
        for _ in range(passes):
            losses = [self._step(batch, rate) for batch in np.array_split(self._rng.permutation(rows), steps)]
        labels = int(self._labelled.sum())
        progress.train_loss = sum(losses) / labels if labels else None
        assert progress.head
        return (
            self._changes.encode_change(progress.head.weights - self._base, self._head.bundle, self._rng),
            self._embeddings.encode(embed(party, progress, party.x[self._kept.shared]), self._rng),
            labels.to_bytes(4, "little"),
        )

    def _step(self, rows: np.ndarray, rate: float) -> float:
        party, progress, seed = self._party, self._progress, self._rng.integers(2**63)
        assert progress.encoder and progress.head
        x, labelled, places = party.x[rows], self._labelled[rows], self._places[rows]
        embeddings = self._encoder.forward(progress.encoder.weights, x, np.random.default_rng(seed))
        gradient, loss_sum = np.zeros_like(embeddings), 0.0
        if labels := int(labelled.sum()):
            batch = party.people.examples(rows[labelled], embeddings[labelled])
            found = self._head.backward(progress.head.weights, batch, self._rng)
            assert found.input_gradient is not None
            progress.head, loss_sum = progress.head.stepped(self._head, found, rate), found.loss * labels
            gradient[labelled] = found.input_gradient * labels
        if progress.anchors is not None:
            shared = places >= 0
            gradient[shared] += party.task.parties.alignment * (
                embeddings[shared] - progress.anchors[places[shared]]
            )
        found = self._encoder.backward(
            progress.encoder.weights, Examples((x,), (gradient,)), np.random.default_rng(seed)
        )
        progress.encoder = progress.encoder.stepped(self._encoder, found, rate)
        return loss_sum

    def mean(self, answers: dict[str, Answer]) -> Merge:
        change, anchors, total = np.zeros_like(self._base), np.zeros(self._shape), 0
        for name in sorted(answers):
            with answer_of(name):
                if len(answers[name][2]) != 4:
                    raise Refusal("its count of labels is misshapen")
                total += (labels := int.from_bytes(answers[name][2], "little"))
                change += labels * self._changes.decode_change(answers[name][0], self._head.bundle)
                anchors += labels * self._embeddings.decode(answers[name][1], *self._shape)
        if not total:
            raise FedlingError("No party has labels to train on. Add some, or lower [data] holdout.")
        # Rounded more finely than the answers, so that the two errors do not add up.
        return Merge(
            self._embeddings.encode_change(change / total, self._head.bundle, self._rng),
            self._embeddings.encode(anchors / total, self._rng),
        )

    def merge(self, means: Merge) -> None:
        party, progress = self._party, self._progress
        assert progress.head
        weights = self._base + self._embeddings.decode_change(means.head, self._head.bundle)
        progress.head = ModelPart(self._head.constrained(weights), progress.head.moments)
        progress.anchors = self._embeddings.decode(means.anchors, *self._shape)
        if len(rows := np.flatnonzero(self._held if self._held.any() else self._labelled)):
            examples = party.people.examples(rows, embed(party, progress, party.x[rows]))
            progress.metrics = dict(self._head.metrics(self._head.evaluate(progress.head.weights, examples)))

    @property
    def _shape(self) -> tuple[int, int]:
        return len(self._kept.shared), self._party.task.parties.width


async def train_round(
    party: Party, ask: Ask, kept: PartyCheckpoint, progress: PartyRound, rate: float
) -> None:
    own = TransferRound(party, kept, progress)
    answers = await ask(dict.fromkeys(party.others, Train(rate)), pieces=3)
    means = own.mean(answers | {party.name: own.train(rate)})
    await ask(dict.fromkeys(party.others, means))
    own.merge(means)
