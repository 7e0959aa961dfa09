"""Which coordinator a device follows, when it has no enrolled identity to tell it.

It keeps to the one it has for as long as that one answers. So a forged announcement cannot take a device
from a live run, and a new run needs no restart of the device.
"""

import math

from ..protocol.messages import Announce

PROBATION_S = 3.0


class Allegiance:
    def __init__(self) -> None:
        self.leader: Announce | None = None
        self.has_answered = False
        self.switch_at_s = math.inf
        self._rival: Announce | None = None

    def hear(self, announce: Announce, now_s: float) -> bool:
        """Whether a well-signed announcement is followed at once."""
        leader = self.leader
        if (
            leader
            and self.has_answered
            and not leader.finished
            and leader.verifying_key != announce.verifying_key
        ):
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
        self.leader, self._rival, self.switch_at_s = announce, None, math.inf
