"""The host's steps before and after training: aligning the parties' rows, and predicting new people."""

import logging

import numpy as np

from ..foundation import FedlingError
from . import transfer, vertical
from .alignment import intersect, offered, overlaps
from .checkpoint import PartyCheckpoint, PartyRound
from .party import Party
from .requests import Align, Ask
from .results import write_predictions

log = logging.getLogger(__name__)

MIN_SHARED = 10


async def align(party: Party, ask: Ask, run: bytes) -> PartyCheckpoint:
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


async def predict(party: Party, ask: Ask, progress: PartyRound) -> None:
    assert party.newcomers and party.head and progress.head
    shared, places = await intersect(party, ask, party.newcomers.keys)
    log.info("Of the %s people to predict, %s.", f"{len(party.newcomers.keys):,}", overlaps(places))
    joined = np.zeros((0, *party.head.export.bundle.signature.inputs[0].shape), np.float32)
    if len(shared):
        await ask({name: Align(places[name][shared].tobytes(), None) for name in party.others})
        joined = await vertical.activations(party, ask, progress, party.scaled(party.newcomers)[shared])
    write_predictions(party, shared, party.head.trainer.predict(progress.head.weights, (joined,))[0], places)
