"""[aggregation]: how updates are combined."""

from ...federated import RULES
from .table import Table

CHOICES = {("aggregation", "rule"): list(RULES)}


class AggregationSettings(Table, frozen=True, kw_only=True):
    rule: str = "clipped_mean"
