"""Buffered asynchronous training (FedBuff, Nguyen et al. 2022).

A fixed number of devices is always at work, each on the model of the round in which it was invited. A
round ends once enough updates have come. One that is `s` rounds stale counts `1 / sqrt(1 + s)` times.
"""

import math
from collections import deque
from dataclasses import dataclass, replace

from ..federated import Accumulator, Contribution
from ..ledger.entries import Receipt
from .exchange import OpenExchange
from .transport import ExchangeResult, RunCost


@dataclass
class _Inbox:
    """Stands in for an attempt's accumulator, since the round that its updates will join is not yet known."""

    round: int
    waiting: deque[tuple[str, int, Contribution]]

    def accumulate(self, name: str, contribution: Contribution) -> None:
        self.waiting.append((name, self.round, contribution))


class Buffer:
    def __init__(self, size: int) -> None:
        self.size = size
        self._waiting = deque[tuple[str, int, Contribution]]()
        self._refused: dict[str, str] = {}
        self._receipts: dict[str, Receipt] = {}  # of the updates that wait
        self.attempts: list[OpenExchange] = []
        self.attempt_of: dict[str, OpenExchange] = {}  # the devices at work
        self.invited: set[str] = set()  # for this round; again, they would send the same update

    @property
    def wake_at_s(self) -> float:
        return min((attempt.wake_at_s for attempt in self.attempts), default=math.inf)

    @property
    def engaged(self) -> set[str]:
        """Devices that are at work, or whose update waits."""
        return self.attempt_of.keys() | {name for name, _, _ in self._waiting}

    def inbox(self, round: int) -> _Inbox:
        return _Inbox(round, self._waiting)

    def add(self, attempt: OpenExchange) -> None:
        attempt.replies.receipts = self._receipts
        self.attempts.append(attempt)
        self.attempt_of |= dict.fromkeys(attempt.exchange.invited, attempt)
        self.invited.update(attempt.exchange.invited)

    def sweep(self, now_s: float, *, abandon: bool = False) -> list[OpenExchange]:
        """Release the devices that have answered, and close and return the attempts that are over."""
        over = [attempt for attempt in self.attempts if abandon or now_s >= attempt.exchange.closes_at_s]
        for attempt in over:
            self.attempts.remove(attempt)
            attempt.close(now_s, absent=not abandon)
            self._refused |= attempt.refusals
        self.attempt_of = {
            n: a for n, a in self.attempt_of.items() if n in a.exchange.awaited and a not in over
        }
        return over

    @property
    def is_full(self) -> bool:
        return len(self._waiting) >= self.size

    def drain(self, round: int, accumulator: Accumulator, spent: RunCost) -> ExchangeResult:
        accepted = {}
        for _ in range(self.size):
            name, invited_in, contribution = self._waiting.popleft()
            assert contribution.update is not None and contribution.state_update is not None
            factor = (1 + round - invited_in) ** -0.5
            update, state_update = contribution.update.scaled(factor), factor * contribution.state_update
            accumulator.accumulate(name, replace(contribution, update=update, state_update=state_update))
            accepted[name] = invited_in
        refused = {name: why for name, why in self._refused.items() if name not in accepted}
        self._refused, self.invited = {}, set()
        receipts = {name: self._receipts.pop(name) for name in accepted}
        return ExchangeResult(spent, accumulator, len(accepted) + len(refused), accepted, refused, receipts)
