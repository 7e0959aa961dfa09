"""The aggregation rules by name. A rule wraps the aggregator that weighs and averages."""

from collections.abc import Callable
from functools import partial

from ..aggregation import Aggregator
from .clipping import Clipped
from .foolsgold import foolsgold, foolsgold_krum
from .krum import krum, multi_krum
from .robust import CohortUpdates, Robust, Verdict
from .trimming import median, trimmed_mean

TOLERATED = 0.3  # the share of a round's devices that may lie, for the rules that must be told

# Those that need single updates, by the tolerated share.
_JUDGES: dict[str, Callable[[float], Callable[[CohortUpdates], Verdict]]] = {
    "median": lambda _share: median,
    "trimmed_mean": lambda share: partial(trimmed_mean, share=share),
    "krum": lambda share: partial(krum, share=share),
    "multi_krum": lambda share: partial(multi_krum, share=share),
    "foolsgold": lambda _share: foolsgold,
    "foolsgold_krum": lambda share: partial(foolsgold_krum, share=share),
}
ROBUST_RULES = tuple(_JUDGES)


def _robust(name: str, mean: Aggregator, share: float = TOLERATED) -> Aggregator:
    return Robust(Clipped(mean), _JUDGES[name](share))


# Each takes that aggregator and, optionally, the tolerated share.
RULES: dict[str, Callable[..., Aggregator]] = {
    "clipped_mean": lambda mean, _share=None: Clipped(mean),
    "mean": lambda mean, _share=None: mean,
    **{name: partial(_robust, name) for name in _JUDGES},
}
