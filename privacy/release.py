"""One use of the differential privacy budget."""

from dataclasses import dataclass


class BudgetSpent(Exception):
    """Raised when another release would exceed the run's epsilon."""


@dataclass(frozen=True)
class Release:
    """The plan for one noisy sum: the devices that are drawn for it, and its noise multiplier."""

    names: list[str]
    multiplier: float  # the noise's deviation over one device's greatest influence
    rate: float = 1.0  # at which they were sampled, if that is secret
    # What a sum of updates is divided by, so that few devices mean no more noise.
    expected: float | None = None
