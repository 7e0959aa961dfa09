"""The aggregation rules by name. A rule wraps the aggregator that weighs and averages."""

from collections.abc import Callable

from .aggregation import Aggregator
from .clipping import Clipped

RULES: dict[str, Callable[[Aggregator], Aggregator]] = {"clipped_mean": Clipped, "mean": lambda mean: mean}
