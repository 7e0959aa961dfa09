"""Error feedback: the residual that compression left out of an update is added to the device's next."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class ErrorFeedback:
    """By run and round: the remainder after the last accepted update, and after the latest one."""

    remainders: dict[tuple[bytes, int], np.ndarray] = field(default_factory=dict)

    def settle(self, run: bytes, accepted_round: int) -> np.ndarray | None:
        """Keep only the remainder of the last update that the coordinator's model holds, and return it."""
        settled = self.remainders.get((run, accepted_round))
        self.remainders = {} if settled is None else {(run, accepted_round): settled}
        return settled

    def propose(self, run: bytes, round: int, remainder: np.ndarray) -> None:
        self.remainders[run, round] = remainder
