"""What a party's folder holds for its user: the history, the models, predictions and the summary."""

import csv
import io
from collections.abc import Sequence

import numpy as np

from ..experiment import OnRound, RoundRecord, Summary
from ..experiment.recorder import Recorder
from ..experiment.report import write_report
from ..foundation import FedlingError
from ..foundation.spreadsheets import as_text
from ..ledger.writer import LedgerWriter
from ..models.keras_export import joined_files
from ..models.standalone import standalone_tflite
from .checkpoint import PartyCheckpoint, PartyRound, read_checkpoint
from .party import Party
from .transfer import held_out

PREDICTIONS = "predictions.csv"


class PartyRecorder(Recorder[PartyCheckpoint]):
    """The recorder of one party. Only the host's has a ledger."""

    def __init__(self, party: Party, on_round: OnRound | None, ledger: LedgerWriter | None = None) -> None:
        super().__init__(party.folder, party.task, on_round, ledger)
        self._path = party.folder.path

    def store(self, checkpoint: PartyCheckpoint) -> None:
        checkpoint.write(self._path)


def round_record(party: Party, progress: PartyRound) -> RoundRecord:
    return RoundRecord(
        round=progress.round,
        invited=len(party.task.parties.tables),
        updates=len(party.task.parties.tables),
        train_loss=progress.train_loss,
        metrics=progress.metrics,
        bytes=progress.bytes,
        first_download_bytes=0,
        elapsed_s=progress.elapsed_s,
    )


def write_predictions(
    party: Party, rows: np.ndarray, outputs: np.ndarray, places: dict[str, np.ndarray]
) -> None:
    """A line for each person to predict, in their table's order. Those whom a party lacks get no outputs."""
    assert party.newcomers and party.head
    width = int(np.prod(outputs.shape[1:]))
    names = [f"output_{n}" for n in range(width)] if width > 1 else ["output"]
    names = party.classes if len(party.classes) == width else names
    found = dict(zip(rows.tolist(), outputs.reshape(len(rows), width), strict=True))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(as_text, [party.columns.id, *names, "unknown_to"]))
    for row, own in enumerate(party.newcomers.ids):
        values = [f"{value:.7g}" for value in found[row]] if row in found else [""] * width
        lacking = " ".join(name for name, place in places.items() if place[row] < 0)
        writer.writerow([as_text(own), *values, as_text(lacking)])
    party.folder.write(PREDICTIONS, text.getvalue().encode())


def finish(party: Party, others: Sequence[Party] = ()) -> Summary:
    """Write the party's files. A simulation gives the host the `others`, which have been finished."""
    kept, names = _kept(party), list(party.task.parties.tables)
    last, parties = kept.rounds[-1], len(names)
    feeding = sorted([party, *others], key=lambda p: names.index(p.name)) if party.is_vertical else [party]
    modelled = [p for p in feeding if p.encoder]
    has_every_part = others or not party.is_vertical
    for name, content in _model_files(party, last, modelled if has_every_part else []).items():
        party.folder.write(name, content)
    networks = [network for network in (*(p.encoder for p in modelled), party.head) if network]
    measurements = {"shared_people": len(kept.shared)}
    summary = Summary(
        rounds=last.round,
        parameters=sum(network.export.bundle.parameters for network in networks),
        devices=parties,
        updates=parties * last.round,
        refused=0,
        metrics=last.metrics,
        evaluated_on=_evaluated_on(party, kept),
        int8_metrics={},
        measurements=measurements | {p.name: m for p in others if (m := _kept(p).rounds[-1].metrics)},
        bytes=last.bytes,
        float32_payload_bytes=_float32_bytes(party, kept),
        elapsed_s=round(last.elapsed_s, 3),
        model_hash=party.model_hash(last).hex(),
        features=tuple(p.columns.features for p in modelled),
        classes=party.classes,
    )
    if last.metrics:
        write_report(party.folder, summary)
    party.folder.write_summary(summary)
    return summary


def _kept(party: Party) -> PartyCheckpoint:
    kept = read_checkpoint(party.folder.path)
    if not (kept and kept.round):
        raise FedlingError(
            f"The run has finished without {party.name!r}. Is it in the host's [parties.tables]?"
        )
    return kept


def _model_files(party: Party, last: PartyRound, joined: Sequence[Party]) -> dict[str, bytes]:
    """The party's own parts and, if `joined` has the parties whose encoders feed the head, the whole."""
    files = {}
    if party.encoder and last.encoder:
        bundle = party.encoder.export.bundle
        files["encoder.tflite"] = standalone_tflite(bundle, last.encoder.weights, party.scaling.arrays())
    if party.head and last.head:
        files["head.tflite"] = standalone_tflite(party.head.export.bundle, last.head.weights, None)
        encoders = {
            p.name: (p.encoder.source, part.weights)
            for p in joined
            if p.encoder and (part := _kept(p).rounds[-1].encoder)
        }
        if encoders:
            scaling = [p.scaling.arrays()[0] for p in joined]
            files |= joined_files(encoders, (party.head.source, last.head.weights), scaling)
    return files


def _evaluated_on(party: Party, kept: PartyCheckpoint) -> str:
    held = len(kept.shared) - kept.training if party.is_vertical else int(held_out(party).sum())
    whose = "shared people" if party.is_vertical else f"people of {party.name}"
    return f"{held:,} held-out {whose}" if held else f"the {whose} that were trained on"


def _float32_bytes(party: Party, kept: PartyCheckpoint) -> int:
    """Of what the rounds exchange, without the intersection or any header."""
    values = party.task.parties.width * (len(kept.shared) + kept.training)
    if party.head and not party.is_vertical:
        values += 2 * party.head.export.bundle.size
    return 4 * values * len(party.others) * kept.round
