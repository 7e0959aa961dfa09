"""A whole run as the host leads it: align, train, predict and finish."""

import copy
import logging
from dataclasses import dataclass

import msgspec
import numpy as np

from ..coordinator import OnRound
from ..federated import Schedule
from ..foundation import FedlingError
from ..protocol import Traffic
from . import transfer, vertical
from .alignment import intersect, offered, overlaps
from .checkpoint import PartyCheckpoint, PartyRound, read_checkpoint
from .party import Party
from .requests import Align, Ask, Finish, Open, PartyRequest, Plan, Save
from .results import record_round, write_predictions

log = logging.getLogger(__name__)

MIN_SHARED = 10


@dataclass
class Meter:
    """What the run has cost since it began. The host's node keeps it up to date."""

    traffic: Traffic
    elapsed_s: float

    def read(self) -> tuple[Traffic, float]:
        return copy.copy(self.traffic), self.elapsed_s


def run_plan(party: Party, run: bytes, meter: Meter, on_round: OnRound | None) -> Plan[None]:
    """It begins at the last checkpoint, so after any party's restart it is simply begun again."""
    training, kept = party.task.training, read_checkpoint(party.folder.path)
    done = kept.round if kept else 0
    yield _all(party, Open(run, done, party.terms, done < training.rounds))
    if not (kept and done):
        kept = yield from _align(party, run)
    progress = kept.rounds[-1]
    noisy = vertical.noisy_labels(party) if progress.decoy and done < training.rounds else party.people.y
    for round in range(done + 1, training.rounds + 1):
        rate = training.learning_rate * Schedule(training.schedule).factor(round, training.rounds)
        if party.is_vertical:
            yield from vertical.train_round(party, kept, progress, rate, noisy)
        else:
            yield from transfer.train_round(party, kept, progress, rate)
        progress.round, (progress.bytes, progress.elapsed_s) = round, meter.read()
        yield _all(party, Save(progress.bytes, progress.elapsed_s))
        record = record_round(party, progress)
        msgspec.structs.replace(kept, rounds=(progress,)).write(party.folder.path)
        if on_round and on_round(record):
            break
    if party.newcomers:
        yield from _predict(party, progress)
    progress.bytes, progress.elapsed_s = meter.read()
    yield _all(party, Finish(progress.bytes, progress.elapsed_s))
    msgspec.structs.replace(kept, rounds=(progress,)).write(party.folder.path)


def _all(party: Party, request: PartyRequest) -> Ask:
    return Ask(dict.fromkeys(party.others, request))


def _align(party: Party, run: bytes) -> Plan[PartyCheckpoint]:
    assert party.head
    rows, settings = offered(party), party.task.parties
    keys = [party.people.keys[row] for row in rows]
    shared, places = yield from intersect(party, keys)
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
    yield Ask({name: Align(places[name][shared].tobytes(), training, head) for name in party.others})
    return kept


def _predict(party: Party, progress: PartyRound) -> Plan[None]:
    assert party.newcomers and party.head and progress.head
    shared, places = yield from intersect(party, party.newcomers.keys)
    log.info("Of the %s people to predict, %s.", f"{len(party.newcomers.keys):,}", overlaps(places))
    joined = np.zeros((0, *party.head.export.bundle.signature.inputs[0].shape), np.float32)
    if len(shared):
        yield Ask({name: Align(places[name][shared].tobytes(), None) for name in party.others})
        joined = yield from vertical.activations(party, progress, party.scaled(party.newcomers)[shared])
    write_predictions(party, shared, party.head.trainer.predict(progress.head.weights, (joined,))[0], places)
