"""Keeping score of the devices that seem to lie, and dropping them."""

import logging
from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path

import msgspec

from ..experiment.settings.aggregation import AggregationSettings
from ..experiment.suspects import FILE, Suspect, changing_suspects
from ..federated import Accumulator
from ..federated.screening import Finding, Screening
from ..quantization import Layout

log = logging.getLogger(__name__)


class Suspicion:
    def __init__(self, settings: AggregationSettings, run: Path | None, round: int) -> None:
        """`round` is the last finished one. Without a `run` folder the scores are kept in memory."""
        self._drops, self._run = settings.drops, run
        self._findings: dict[str, Finding] = {}
        self.suspects: dict[str, Suspect] = {}
        if run and not round:
            (run / FILE).unlink(missing_ok=True)

    def screening(self, accumulator: Accumulator, layout: Layout) -> Accumulator:
        """The accumulator, with a look at each update on its way in."""
        return Screening(accumulator, layout, self._findings.update)

    def dropped(self) -> Set[str]:
        """As of now, since an operator may have readmitted some."""
        if not self._drops:
            return frozenset()
        with self._changing() as suspects:
            return {name for name, suspect in suspects.items() if suspect.dropped_in is not None}

    def close_round(self, round: int, fleet_size: int) -> None:
        """Called before the round's commit. If the round is run again after a crash, it counts once."""
        with self._changing() as suspects:
            for name, finding in self._findings.items():
                before = suspects.get(name, Suspect())
                if before.round == round or before.dropped_in is not None:
                    continue
                score = round_score(finding.applied_to(before.score))
                reason = finding.reason if score > before.score else before.reason
                suspects[name] = msgspec.structs.replace(before, score=score, reason=reason, round=round)
                if not score and not before.trusted:
                    del suspects[name]
            if self._drops:
                self._drop(suspects, round, fleet_size)
        self._findings.clear()

    def _drop(self, suspects: dict[str, Suspect], round: int, fleet_size: int) -> None:
        """At most half of the fleet: past that, it is no longer known who the odd ones are."""
        room = fleet_size // 2 - sum(suspect.dropped_in is not None for suspect in suspects.values())
        due = sorted(name for name, suspect in suspects.items() if suspect.standing == "suspected")
        for name in due[: max(room, 0)]:
            suspects[name] = msgspec.structs.replace(suspects[name], dropped_in=round)
            log.warning("Dropped %r in round %d, as %s.", name, round, suspects[name].reason)

    @contextmanager
    def _changing(self) -> Iterator[dict[str, Suspect]]:
        if self._run is None:
            yield self.suspects
        else:
            with changing_suspects(self._run) as self.suspects:
                yield self.suspects


def round_score(score: float) -> float:
    return round(score, 3)
