"""What compression left out of a device's updates, kept until the device knows what became of them."""

import msgspec
import numpy as np


class CarriedError(msgspec.Struct, frozen=True):
    """The remainder as of the last accepted update, and as it will be if the latest is accepted too."""

    run: bytes = b""
    settled_round: int = 0
    settled: np.ndarray | None = None
    pending_round: int = 0
    pending: np.ndarray | None = None

    def settle(self, run: bytes, accepted_round: int) -> "CarriedError":
        """Keep the remainder that belongs to the last update that the coordinator's model holds."""
        known = {self.settled_round: self.settled} if run == self.run else {}
        if run == self.run and self.pending_round:
            known[self.pending_round] = self.pending
        return CarriedError(run, accepted_round, known.get(accepted_round))

    def proposing(self, round: int, remainder: np.ndarray | None) -> "CarriedError":
        return msgspec.structs.replace(self, pending_round=round, pending=remainder)
