"""Keeping score of the devices that seem to lie, and dropping them."""

import logging
from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path

import msgspec

from ..experiment.suspects import FILE, Suspect, changing_suspects
from ..experiment.task.settings.aggregation import AggregationSettings
from ..federated import Accumulator
from ..federated.aggregators.anomaly_detection import (
    SIGNS,
    AnomalyDetector,
    Measures,
    Screening,
    UpdateSketch,
)
from ..quantization import Layout, Model

log = logging.getLogger(__name__)


class AnomalyScores:
    """The evidence against each device over a run, and which devices are ignored or dropped for it."""

    def __init__(self, settings: AggregationSettings, run: Path | None, round: int) -> None:
        """`round` is the last finished one. Without a `run` folder the scores are kept in memory."""
        self._drops, self._run, self._detector = settings.drops, run, AnomalyDetector()
        self._ignores, self._ignored = settings.ignores, set[str]()
        self._measures: dict[str, Measures] = {}  # of this round
        self.suspects: dict[str, Suspect] = {}
        if run and not round:
            (run / FILE).unlink(missing_ok=True)
        with self._changing() as suspects:
            if not self._drops:  # though it may have, before it was resumed
                suspects |= {
                    name: msgspec.structs.replace(one, dropped_in=None) for name, one in suspects.items()
                }
            self._choose_ignored(suspects)

    def screening(self, accumulator: Accumulator, layout: Layout, model: Model) -> Accumulator:
        """The accumulator, with a look at each update to `model` on its way in."""
        # From one sub-model to the next, it is not learning that changes the weights most.
        weights = None if model.grid and model.grid.sub_model else model.weights[: layout.size]

        def examine(group: dict[str, UpdateSketch]) -> None:
            self._measures |= self._detector.measures(group, weights)

        return Screening(accumulator, layout.size, examine, self._ignored)

    def dropped(self) -> Set[str]:
        """As of now, since an operator may have readmitted some."""
        if not self._drops:
            return frozenset()
        with self._changing() as suspects:
            return {name for name, suspect in suspects.items() if suspect.dropped_in is not None}

    def close_round(self, round: int, fleet_size: int, needed: int = 0) -> None:
        """Called before the round's commit. If the round is run again after a crash, it counts once.

        It leaves the `needed` devices, and half of the fleet: past that, nobody knows who the odd ones are.
        """
        with self._changing() as suspects:
            for name, measures in self._measures.items():
                before = suspects.get(name, _BLAMELESS)
                if before.round != round and before.dropped_in is None:
                    suspects[name] = _judged(before, measures, round)
                    if not (suspects[name].score or before.trusted):
                        del suspects[name]
            if self._drops:
                _drop(suspects, round, min(fleet_size // 2, fleet_size - needed))
            self._choose_ignored(suspects)
        self._measures = {}

    def _choose_ignored(self, suspects: dict[str, Suspect]) -> None:
        """They are still drawn and judged, so one that was ignored by mistake clears itself."""
        self._ignored = {
            name
            for name, one in suspects.items()
            if not one.trusted
            and any(one.evidence.get(sign, 0) >= least for sign, least in self._ignores.items())
        }

    @contextmanager
    def _changing(self) -> Iterator[dict[str, Suspect]]:
        if self._run is None:
            yield self.suspects
        else:
            with changing_suspects(self._run) as self.suspects:
                yield self.suspects


_BLAMELESS = Suspect()


def _judged(before: Suspect, measures: Measures, round: int) -> Suspect:
    changed = {
        sign: SIGNS[sign].after(before.evidence.get(sign, 0), value) for sign, value in measures.items()
    }
    evidence = {sign: value for sign in SIGNS if (value := changed.get(sign, before.evidence.get(sign)))}
    worst = max(evidence, key=evidence.__getitem__, default=None)
    score, reason = (evidence[worst], SIGNS[worst].reason) if worst else (0.0, "")
    return msgspec.structs.replace(before, score=score, reason=reason, evidence=evidence, round=round)


def _drop(suspects: dict[str, Suspect], round: int, most: int) -> None:
    room = most - sum(suspect.dropped_in is not None for suspect in suspects.values())
    due = sorted(name for name, suspect in suspects.items() if suspect.standing == "suspected")
    for name in due[: max(room, 0)]:
        suspects[name] = msgspec.structs.replace(suspects[name], dropped_in=round)
        log.warning("Dropped %r in round %d, as %s.", name, round, suspects[name].reason)
