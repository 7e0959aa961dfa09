"""Which announcement a node follows, among those that it may believe.

It keeps to the run it has for as long as that run's coordinator answers. So neither a forged announcement nor
a replayed one can take a device from a live run, and a new run needs no restart of the device.
"""

import math
from collections import deque

from .messages import Announce

PROBATION_S = 3.0


class LeaderTracker:
    """A node's choice of which coordinator to follow, when more than one announces a run."""

    def __init__(self) -> None:
        self.leader: Announce | None = None
        self.has_answered = False
        self.switch_at_s = math.inf
        self._rival: Announce | None = None
        self._past_epochs = deque[bytes](maxlen=16)

    def hear(self, announce: Announce, now_s: float) -> bool:
        """Whether a well-signed announcement is followed at once."""
        leader = self.leader
        if leader and self.has_answered and not leader.finished:
            same_run = (leader.verifying_key, leader.run) == (announce.verifying_key, announce.run)
            if not same_run or (announce.epoch != leader.epoch and announce.epoch in self._past_epochs):
                self._rival, self.switch_at_s = announce, min(self.switch_at_s, now_s + PROBATION_S)
                return False
        self._follow(announce)
        return True

    def answered(self) -> None:
        self.has_answered, self._rival, self.switch_at_s = True, None, math.inf

    def switch(self) -> None:
        """The leader stayed silent through a rival's probation."""
        assert self._rival
        self._follow(self._rival)

    def _follow(self, announce: Announce) -> None:
        if self.leader is None or self.leader.epoch != announce.epoch:
            self.has_answered = False
            self._past_epochs.append(announce.epoch)
        self.leader, self._rival, self.switch_at_s = announce, None, math.inf
