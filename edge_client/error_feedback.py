"""Error feedback: the residual that compression left out of an update is added to the device's next.

This file keeps residuals between rounds, and `Upload.encode` adds them. `auto` asks for error feedback only
where devices are drawn often.
"""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class ErrorFeedback:
    """By run and round: the residual after the last accepted update, and after the latest one."""

    residuals: dict[tuple[bytes, int], np.ndarray] = field(default_factory=dict)

    def settle(self, run: bytes, accepted_round: int) -> np.ndarray | None:
        """Keep only the residual of the last update that the coordinator's model holds, and return it."""
        settled = self.residuals.get((run, accepted_round))
        self.residuals = {} if settled is None else {(run, accepted_round): settled}
        return settled

    def propose(self, run: bytes, round: int, residual: np.ndarray) -> None:
        self.residuals[run, round] = residual
