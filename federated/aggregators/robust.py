"""What the robust rules share: they hold a round's updates, bound their L2 norms, and judge them together."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from ...quantization import Delta, Layout, RoundInfo, l2_norm
from ..aggregation import Accumulator, Aggregate, Aggregator, State
from ..contribution import Contribution
from ..upload import Upload

MAX_LENGTH = 2.0  # in typical lengths
OUTRIGHT_LENGTH = 6.0  # in the cohort's median lengths: a longer update is left out, and not just shortened
MAX_GROWTH = 1.5  # of the typical length in a round, so that one cohort with a lying majority cannot set it


@dataclass(frozen=True)
class CohortUpdates:
    """A round's updates as rows, in the order of their devices' names."""

    names: list[str]
    updates: np.ndarray
    state_updates: np.ndarray
    layout: Layout
    memory: State  # the rule's own, from its last round


@dataclass(frozen=True)
class Verdict:
    """A robust rule's decision on one round: how far to trust each update, or what to use instead."""

    trust: np.ndarray  # a factor on each device's weight; 0 leaves it out
    update: np.ndarray | None = None  # for all weights, in place of the mean
    memory: State = field(default_factory=dict)


@dataclass(frozen=True)
class Robust:
    """A Byzantine-robust aggregator: `inner`, over those updates that `judge` trusts."""

    inner: Aggregator
    judge: Callable[[CohortUpdates], Verdict]

    def upload(self, state: State, layout: Layout, pace: RoundInfo) -> Upload:
        return self.inner.upload(state.get("inner", {}), layout, pace)

    def zero(self, state: State, layout: Layout) -> Accumulator:
        return _Holding(self, state, layout)


class _Holding:
    streams = False

    def __init__(self, rule: Robust, state: State, layout: Layout) -> None:
        self._rule, self._state, self._layout = rule, state, layout
        self._held: dict[str, Contribution] = {}

    def accumulate(self, name: str, contribution: Contribution) -> None:
        self._held[name] = contribution

    def partial(self) -> State:
        raise TypeError("a robust rule needs all of a round's updates in one place")

    def merge(self, partial: State) -> None:
        raise TypeError("a robust rule needs all of a round's updates in one place")

    def report(self) -> Aggregate:
        layout, state = self._layout, self._state
        lengths = {name: l2_norm(one.update.values) if one.update else 0 for name, one in self._held.items()}
        most = OUTRIGHT_LENGTH * statistics.median_high(lengths.values()) or np.inf
        names = sorted(name for name in self._held if lengths[name] <= most)
        held = [self._held[name] for name in names]
        before = state.get("typical", (0.0, 0.0, 0.0))
        updates, typical = _bounded([one.update for one in held], layout.size, before[0])
        states = [None if one.state_update is None else Delta.dense(one.state_update) for one in held]
        state_updates, typical_state = _bounded(states, layout.state_size, before[1])
        verdict = self._rule.judge(
            CohortUpdates(names, updates, state_updates, layout, state.get("memory", {}))
        )

        # Of the whole cohort, since liars may be most of the few that a rule keeps. And no multiple of it,
        # so that to claim more examples gains nothing.
        most_weight = _typical([one.weight for one in self._held.values()], before[2])
        inner = self._rule.inner.zero(state.get("inner", {}), layout)
        for row in np.flatnonzero(verdict.trust):
            bounded = replace(held[row], update=Delta.dense(updates[row]), state_update=state_updates[row])
            inner.accumulate(
                names[row],
                replace(bounded, weight=min(bounded.weight, most_weight) * float(verdict.trust[row])),
            )
        aggregate = inner.report()
        left_out = len(self._held) - int(np.count_nonzero(verdict.trust))
        return replace(
            aggregate,
            update=aggregate.update if verdict.update is None else verdict.update.astype(np.float32),
            state={
                "inner": aggregate.state,
                "typical": (typical, typical_state, most_weight),
                "memory": verdict.memory,
            },
            measurements=aggregate.measurements | {"left_out": left_out},
        )


def _bounded(deltas: list[Delta | None], size: int, typical_before: float) -> tuple[np.ndarray, float]:
    """The deltas as rows, none of them much longer than the typical one; and that one's length."""
    lengths = [l2_norm(delta.values) if delta else 0.0 for delta in deltas]
    typical = _typical(lengths, typical_before)
    rows, most = np.zeros((len(deltas), size), np.float32), MAX_LENGTH * typical
    for row, delta, own in zip(rows, deltas, lengths, strict=True):
        if delta:
            row[delta.indices] = (delta.scaled(most / own) if own > most else delta).values
    return rows, typical


def _typical(values: list[float], before: float) -> float:
    """It also falls slowly, or a cohort that sent next to nothing would stall the rounds after it."""
    now = statistics.median_low(values)
    return min(max(now, before / MAX_GROWTH), before * MAX_GROWTH) if before else now


def liars_among(count: int, share: float) -> int:
    """How many of a cohort a rule allows for: the share, rounded up, but always a minority."""
    return min(int(np.ceil(round(share * count, 6))), (count - 1) // 2)
