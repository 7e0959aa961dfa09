"""Client sampling: which of the available devices are asked."""

import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass

import numpy as np

MAX_SURVEY = 1000  # of a larger fleet a survey takes a sample, and a delivery goes in turns


@dataclass(frozen=True)
class ClientSampler:
    """How many devices a query asks, and of which. `Summation.sample` draws them accordingly."""

    size: int = MAX_SURVEY
    among: Callable[[str], bool] | None = None  # such as one cluster, of which nobody may be online
    needs_quorum: bool = True  # if not, the query is a poll: it is asked once, and nobody need answer
    without: Set[str] = frozenset()  # devices that were dropped for lying


@dataclass(frozen=True)
class Cohort:
    """The devices that were sampled for one attempt."""

    names: Sequence[str]
    participation: float  # their share of those that were available


def draw(names: Sequence[str], count: int, *seed: int) -> list[str]:
    """A uniform sample. The `names` are sorted, so it does not depend on when devices came."""
    picks = np.random.default_rng(seed).choice(len(names), min(count, len(names)), replace=False)
    return [names[pick] for pick in sorted(map(int, picks))]


def share_of(share: float, count: int) -> int:
    return math.ceil(round(share * count, 6))
