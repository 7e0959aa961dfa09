"""One exchange as its host sees it: who is still awaited, whom to nudge, and when it closes."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from .node import TimerQueue

FIRST_NUDGE_S = 5.0
ABSENCE_GRACE_S = 5.0
MAX_INVITATIONS = 8
MAX_UNANSWERED_NUDGES = 4  # a node that is busy still answers them, so after these it counts as gone


class Exchange:
    """It closes when everyone has answered, at the deadline, or soon after the last awaited node left."""

    def __init__(
        self, number: int, invited: Sequence[str], now_s: float, deadline_s: float, enough: int | None = None
    ) -> None:
        """It also closes once `enough` have been accepted."""
        self.enough = enough or len(invited)
        self.number = number
        self.invited = tuple(invited)
        self.accepted: list[str] = []
        self.refused: dict[str, str] = {}
        self.awaited = dict.fromkeys(invited, 0)  # the invitations that each was sent
        self._started_s = now_s
        self._deadline_at_s = now_s + deadline_s
        self._absent: set[str] = set()
        self._grace_ends_s = math.inf
        self._nudges = TimerQueue()
        self._unanswered = Counter[str]()

    @property
    def closes_at_s(self) -> float:
        if not self.awaited or len(self.accepted) >= self.enough:
            return -math.inf
        if len(self._absent) == len(self.awaited):
            return min(self._grace_ends_s, self._deadline_at_s)
        return self._deadline_at_s

    @property
    def wake_at_s(self) -> float:
        return min(self.closes_at_s, self._nudges.next_s)

    def timed_out(self, now_s: float) -> bool:
        return now_s >= self._deadline_at_s

    def invite(self, name: str, now_s: float) -> bool:
        """Note an invitation, unless the node has had too many."""
        if self.awaited[name] == MAX_INVITATIONS:
            self.answer(name, f"it could not use {MAX_INVITATIONS} invitations")
            return False
        self.awaited[name] += 1
        self._nudges.set(name, now_s + FIRST_NUDGE_S)
        return True

    def answer(self, name: str, refusal: str | None = None) -> None:
        del self.awaited[name]
        self._absent.discard(name)
        self._nudges.set(name, math.inf)
        if refusal is None:
            self.accepted.append(name)
        else:
            self.refused[name] = refusal

    def left(self, name: str, now_s: float) -> None:
        if name in self.awaited:
            self._absent.add(name)
            self._grace_ends_s = now_s + ABSENCE_GRACE_S

    def heard(self, name: str) -> None:
        self._absent.discard(name)
        del self._unanswered[name]

    def due_nudges(self, now_s: float) -> Iterator[str]:
        for name in self._nudges.pop_due(now_s):
            self._nudges.set(name, now_s + max(FIRST_NUDGE_S, now_s - self._started_s))
            yield name

    def nudged(self, name: str, now_s: float) -> None:
        if self._unanswered[name] == MAX_UNANSWERED_NUDGES:
            self.left(name, now_s)
        self._unanswered[name] += 1
