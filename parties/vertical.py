"""Split learning (Vepakomma et al. 2018): each party encodes its columns, and the host's head joins them."""

import numpy as np

from ..foundation import Refusal, digest
from ..models.examples import Examples
from .checkpoint import ModelParts, PartyCheckpoint, PartyRound
from .coding import ACTIVATION_STEP, GRADIENT_STEP, Coding, check_converges
from .party import Party
from .requests import Answer, Ask, BatchStep, Encode, PartyRequest, answer_of

MIN_STEPS = 20  # in a round
_MIN_ROWS = 32
_VALUES_AT_ONCE = 2**18  # of one party's activations outside training


def batches(party: Party, kept: PartyCheckpoint, round: int) -> list[np.ndarray]:
    """Places among the shared people. Every party draws the same, so that they need not be sent."""
    training = party.task.training
    order = np.random.default_rng((training.seed, round)).permutation(kept.training).astype("<i4")
    least = min(MIN_STEPS, kept.training // _MIN_ROWS)  # a small table gets small batches
    return np.array_split(order, max(-(-kept.training // training.batch_size), least))


class EncoderRound:
    """One party's encoder, from one round's start to its end."""

    def __init__(self, party: Party, kept: PartyCheckpoint, parts: ModelParts, round: int) -> None:
        assert party.encoder
        self._party, self._kept, self._parts, self._trainer = party, kept, parts, party.encoder.trainer
        self._round = round
        self._batches = batches(party, kept, self._round)
        self._awaiting: int | None = None  # the batch whose gradient is to come

    def forward(self, batch: int) -> np.ndarray:
        assert self._parts.encoder
        self._awaiting = batch
        return self._trainer.forward(self._parts.encoder.weights, self._x(batch), self._dropout(batch))

    def descend(self, gradient: np.ndarray, rate: float) -> None:
        batch, self._awaiting, encoder = self._awaiting, None, self._parts.encoder
        assert encoder and batch is not None
        found = self._trainer.backward(
            encoder.weights, Examples((self._x(batch),), (gradient,)), self._dropout(batch)
        )
        self._parts.encoder = encoder.stepped(self._trainer, found, rate)

    def answer(self, step: BatchStep) -> Answer:
        task = self._party.task
        if (step.gradient is None) != (self._awaiting is None) or (step.batch or 0) >= len(self._batches):
            raise Refusal("its step is out of order")
        if step.gradient is not None and self._awaiting is not None:
            shape = len(self._batches[self._awaiting]), task.parties.width
            self.descend(Coding(task.compression, GRADIENT_STEP).decode(step.gradient, *shape), step.rate)
        if step.batch is None:
            return ()
        if step.rows != digest(self._batches[step.batch]):
            raise Refusal("it shuffles the rows another way. Install the same numpy at every party")
        rng = self._party.rng("rounding", self._round, step.batch)
        return (Coding(task.compression, ACTIVATION_STEP).encode(self.forward(step.batch), rng),)

    def _x(self, batch: int) -> np.ndarray:
        return self._party.x[self._kept.shared[self._batches[batch]]]

    def _dropout(self, batch: int) -> np.random.Generator:
        return self._party.rng("dropout", self._round, batch)


def embed(party: Party, progress: PartyRound, x: np.ndarray) -> np.ndarray:
    assert party.encoder and progress.encoder
    return party.encoder.trainer.predict(progress.encoder.weights, (x,))[0]


def noisy_labels(party: Party) -> np.ndarray:
    """Randomized response (Warner 1965): a share of the labels is replaced by a uniform draw of a class.

    Values have no classes, so they are replaced by another person's.
    """
    assert party.head
    people, target = party.people, party.head.export.bundle.signature.targets[0]
    replaced = party.lots("replaced", people.keys) < party.task.parties.label_noise
    lots = np.column_stack([party.lots(f"label {n}", people.keys) for n in range(people.y[0].size)])
    match target.kind:
        case "class_id":
            drawn = np.floor(lots * target.classes)
        case "binary":
            drawn = lots < 0.5
        case "one_hot":
            drawn = lots == lots.max(axis=1, keepdims=True)
        case "value":
            known = people.y[people.labelled]
            drawn = known[(lots[:, 0] * len(known)).astype(int)]
    y = people.y.copy()
    y[replaced] = drawn.reshape(y.shape)[replaced]
    return y


async def train_round(
    party: Party, ask: Ask, kept: PartyCheckpoint, progress: PartyRound, rate: float, noisy: np.ndarray
) -> None:
    """One pass over the shared people, then a score on those held out.

    With label noise, the others' gradients come from a decoy of the host's encoder and head, which sees only
    the `noisy` labels. The true ones learn from the same activations, and affect nothing that is sent.
    """
    assert party.head
    task, trainer, round = party.task, party.head.trainer, progress.round + 1
    up, down = Coding(task.compression, ACTIVATION_STEP), Coding(task.compression, GRADIENT_STEP)
    true = _HostParts(party, kept, progress, round)
    decoy = progress.decoy and _HostParts(party, kept, progress.decoy, round, noisy)
    gradients: dict[str, bytes] = {}
    loss_sum = 0.0
    for batch, places in enumerate(batches(party, kept, round)):
        steps = {name: BatchStep(gradients.get(name), rate, batch, digest(places)) for name in party.others}
        found = _decoded(party, await ask(steps, pieces=1), up, len(places))
        told, loss = true.step(batch, kept.shared[places], found, rate)
        if decoy:
            told, _ = decoy.step(batch, kept.shared[places], found, rate)
        rng = party.rng("rounding", round, batch)
        gradients = {name: down.encode(told[name], rng) for name in party.others}
        loss_sum += loss * len(places)
    check_converges(loss_sum)
    await ask({name: BatchStep(gradients[name], rate, None, b"") for name in party.others})
    progress.train_loss = loss_sum / kept.training
    first = kept.training if kept.training < len(kept.shared) else 0
    rows = kept.shared[first:]
    examples = party.people.examples(rows, await activations(party, ask, progress, party.x[rows], first))
    assert progress.head
    progress.metrics = dict(trainer.metrics(trainer.evaluate(progress.head.weights, examples)))


class _HostParts:
    """The head and any encoder of the host, for one round. They learn the true labels, or else `labels`."""

    def __init__(
        self,
        party: Party,
        kept: PartyCheckpoint,
        parts: ModelParts,
        round: int,
        labels: np.ndarray | None = None,
    ) -> None:
        self._party, self._parts, self._round, self._labels = party, parts, round, labels
        self._own = party.encoder and EncoderRound(party, kept, parts, round)

    def step(
        self, batch: int, rows: np.ndarray, found: dict[str, np.ndarray], rate: float
    ) -> tuple[dict[str, np.ndarray], float]:
        """Each party's gradient, of each row's own loss, and the batch's loss."""
        party, parts, own = self._party, self._parts, self._own
        assert party.head and parts.head
        names, joined = _joined(party, found | ({party.name: own.forward(batch)} if own else {}))
        examples = party.people.examples(rows, joined)
        if self._labels is not None:  # without sample weights, which often follow the labels
            examples = Examples((joined,), (self._labels[rows],))
        back = party.head.trainer.backward(
            parts.head.weights, examples, party.rng("head", self._round, batch)
        )
        parts.head = parts.head.stepped(party.head.trainer, back, rate)
        assert back.input_gradient is not None
        gradients = dict(zip(names, np.hsplit(back.input_gradient * len(rows), len(names)), strict=True))
        if own:
            own.descend(gradients[party.name], rate)
        return gradients, back.loss


async def activations(
    party: Party, ask: Ask, progress: PartyRound, x: np.ndarray, first: int = 0
) -> np.ndarray:
    """The head's input for aligned people from `first` on, whose own columns are `x`."""
    blocks, at_once = [], _VALUES_AT_ONCE // party.task.parties.width
    for start in range(0, len(x), at_once):
        block = x[start : start + at_once]
        request: PartyRequest = Encode(first + start, first + start + len(block))
        answers = await ask(dict.fromkeys(party.others, request), pieces=1)
        found = _decoded(party, answers, Coding(party.task.compression, None), len(block))
        found |= {party.name: embed(party, progress, block)} if party.encoder else {}
        blocks.append(_joined(party, found)[1])
    return np.concatenate(blocks)


def _decoded(party: Party, answers: dict[str, Answer], coding: Coding, rows: int) -> dict[str, np.ndarray]:
    found = {}
    for name, (coded,) in answers.items():
        with answer_of(name):
            found[name] = coding.decode(coded, rows, party.task.parties.width)
    return found


def _joined(party: Party, found: dict[str, np.ndarray]) -> tuple[list[str], np.ndarray]:
    """In the order of the task's tables."""
    names = [name for name in party.task.parties.tables if name in found]
    return names, np.hstack([found[name] for name in names])
