"""[aggregation]: how updates are combined, and what becomes of devices that seem to lie."""

from typing import Annotated

from msgspec import Meta

from ....federated import RULES, Aggregator, WeightedMean
from ....federated.aggregators.bounded_moments import BoundedMoments
from ....federated.aggregators.rules import ROBUST_RULES, TOLERATED
from ....models.examples import Signature
from .table import Table

CHOICES = {("aggregation", "rule"): list(RULES)}

MAX_HELD_DEVICES = 1000  # in a round of a robust rule
TOLD_RULES = ("trimmed_mean", "krum", "multi_krum", "foolsgold_krum")


class AggregationSettings(Table, frozen=True, kw_only=True):
    """The [aggregation] table: the rule, the share of attackers that it allows for, and any dropping."""

    rule: str = "clipped_mean"
    tolerate: Annotated[float, Meta(gt=0, lt=0.5)] | None = None
    drop: bool | None = None

    def __post_init__(self) -> None:
        if self.tolerate and self.rule not in TOLD_RULES:
            raise ValueError(f"tolerate belongs to the rules {', '.join(TOLD_RULES)}. Remove it")

    @property
    def is_robust(self) -> bool:
        """Whether the rule holds a round's updates and compares them."""
        return self.rule in ROBUST_RULES

    @property
    def drops(self) -> bool:
        return self.is_robust if self.drop is None else self.drop

    @property
    def ignores(self) -> dict[str, float]:
        """By sign, the evidence from which a device's updates are left out, though it is not dropped."""
        if self.drops:
            return {"contrary": 0.7, "stale": 0.5}
        return {"contrary": 0.7} if self.rule == "clipped_mean" and self.drop is None else {}

    def around(self, mean: Aggregator) -> Aggregator:
        """The rule, if it is a built-in one."""
        return RULES[self.rule](mean, self.tolerate or TOLERATED)

    def for_moments(self, signature: Signature) -> Aggregator:
        """What adds up the sums from which features are scaled."""
        if self.rule == "mean":
            return WeightedMean()
        return BoundedMoments(signature, (self.tolerate or TOLERATED) if self.is_robust else 0.0)
