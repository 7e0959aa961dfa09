"""Learning-rate schedules, as a factor for each round."""

import math
from collections.abc import Callable
from dataclasses import dataclass

# Of the rounds already done since the warm-up, and of all those after it.
SHAPES: dict[str, Callable[[int, int], float]] = {
    "constant": lambda _done, _all: 1.0,
    "linear": lambda done, rounds: 1 - done / rounds,
    "cosine": lambda done, rounds: (1 + math.cos(math.pi * done / rounds)) / 2,
    "inverse_sqrt": lambda done, _all: (1 + done) ** -0.5,
}


@dataclass(frozen=True)
class Schedule:
    """A learning-rate schedule: a linear warm-up, and then one of `SHAPES`."""

    shape: str = "constant"
    warmup_rounds: int = 0

    def factor(self, round: int, rounds: int) -> float:
        if round <= self.warmup_rounds:
            return round / (self.warmup_rounds + 1)
        return SHAPES[self.shape](round - self.warmup_rounds - 1, rounds - self.warmup_rounds)
