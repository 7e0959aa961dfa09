"""The aggregation rules by name. A rule wraps the aggregator that weighs and averages."""

from collections.abc import Callable
from functools import partial

from .aggregation import Aggregator
from .clipping import Clipped
from .foolsgold import foolsgold
from .krum import krum, multi_krum
from .robust import Robust
from .trimming import median, trimmed_mean

TOLERATED = 0.3  # the share of a round's devices that may lie, for the rules that must be told

# Each takes that aggregator and, optionally, the tolerated share.
RULES: dict[str, Callable[..., Aggregator]] = {
    "clipped_mean": lambda mean, share=TOLERATED: Clipped(mean),
    "mean": lambda mean, share=TOLERATED: mean,
    "median": lambda mean, share=TOLERATED: Robust(Clipped(mean), median),
    "trimmed_mean": lambda mean, share=TOLERATED: Robust(Clipped(mean), partial(trimmed_mean, share=share)),
    "krum": lambda mean, share=TOLERATED: Robust(Clipped(mean), partial(krum, share=share)),
    "multi_krum": lambda mean, share=TOLERATED: Robust(Clipped(mean), partial(multi_krum, share=share)),
    "foolsgold": lambda mean, share=TOLERATED: Robust(Clipped(mean), foolsgold),
}
ROBUST_RULES = ("median", "trimmed_mean", "krum", "multi_krum", "foolsgold")  # they need single updates
