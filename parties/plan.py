"""A whole run as the host leads it: align, train, predict and finish."""

import logging
from typing import Protocol

import msgspec
import numpy as np

from ..coordinator.transport import RunCost
from ..federated import Schedule
from ..foundation import FedlingError
from . import transfer, vertical
from .alignment import intersect, offered, overlaps
from .checkpoint import PartyCheckpoint, PartyRound, read_checkpoint
from .party import Party
from .requests import Align, Ask, Finish, Open, Save
from .results import PartyRecorder, write_predictions

log = logging.getLogger(__name__)

MIN_SHARED = 10


class Leader(Protocol):
    """What the plan needs of the host's node."""

    run: bytes
    cost: RunCost
    recorder: PartyRecorder

    @property
    def ask(self) -> Ask: ...

    def finish_round(self, checkpoint: PartyCheckpoint) -> PartyCheckpoint: ...


async def run_plan(party: Party, host: Leader) -> None:
    """It begins at the last checkpoint, so after any party's restart it is simply begun again."""
    training, kept = party.task.training, read_checkpoint(party.folder.path)
    done, run, ask = kept.round if kept else 0, host.run, host.ask
    await ask(dict.fromkeys(party.others, Open(run, done, party.terms, done < training.rounds)))
    if not (kept and done):
        kept = await _align(party, ask, run)
    progress = kept.rounds[-1]
    noisy = vertical.noisy_labels(party) if progress.decoy and done < training.rounds else party.people.y
    for round in range(done + 1, training.rounds + 1):
        rate = training.learning_rate * Schedule(training.schedule).factor(round, training.rounds)
        if party.is_vertical:
            await vertical.train_round(party, ask, kept, progress, rate, noisy)
        else:
            await transfer.train_round(party, ask, kept, progress, rate)
        progress.round, progress.bytes, progress.elapsed_s = round, host.cost.bytes, host.cost.elapsed_s
        await ask(dict.fromkeys(party.others, Save(progress.bytes, progress.elapsed_s)))
        kept = host.finish_round(msgspec.structs.replace(kept, rounds=(progress,)))
        if host.recorder.report():
            break
    if party.newcomers:
        await _predict(party, ask, progress)
    progress.bytes, progress.elapsed_s = host.cost.bytes, host.cost.elapsed_s
    await ask(dict.fromkeys(party.others, Finish(progress.bytes, progress.elapsed_s)))
    msgspec.structs.replace(kept, rounds=(progress,)).write(party.folder.path)


async def _align(party: Party, ask: Ask, run: bytes) -> PartyCheckpoint:
    assert party.head
    rows, settings = offered(party), party.task.parties
    keys = [party.people.keys[row] for row in rows]
    shared, places = await intersect(party, ask, keys)
    found = f"Of the {len(keys):,} people that {party.name!r} brings, {overlaps(places)}"
    if len(shared) < MIN_SHARED:
        raise FedlingError(
            f"{found}, so {len(shared)} are shared, and training needs {MIN_SHARED}. "
            "Check that each party's `id` column has the same kind of id, with the same prefix and dashes."
        )
    log.info("%s. All hold %s.", found, f"{len(shared):,}")
    training, head = len(shared), b""
    if party.is_vertical:
        training -= round(party.task.data.holdout * len(shared))
    elif len(shared) * settings.width > transfer.MAX_ANCHOR_VALUES:
        raise FedlingError(f"{len(shared):,} shared people are too many for this [parties] width. Lower it.")
    else:
        head = party.head.export.weights.astype("<f4").tobytes()
    kept = party.begin(run, rows[shared].astype(np.int32), training)
    kept.write(party.folder.path)
    await ask({name: Align(places[name][shared].tobytes(), training, head) for name in party.others})
    return kept


async def _predict(party: Party, ask: Ask, progress: PartyRound) -> None:
    assert party.newcomers and party.head and progress.head
    shared, places = await intersect(party, ask, party.newcomers.keys)
    log.info("Of the %s people to predict, %s.", f"{len(party.newcomers.keys):,}", overlaps(places))
    joined = np.zeros((0, *party.head.export.bundle.signature.inputs[0].shape), np.float32)
    if len(shared):
        await ask({name: Align(places[name][shared].tobytes(), None) for name in party.others})
        joined = await vertical.activations(party, ask, progress, party.scaled(party.newcomers)[shared])
    write_predictions(party, shared, party.head.trainer.predict(progress.head.weights, (joined,))[0], places)
