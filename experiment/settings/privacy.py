"""[privacy]: what the coordinator may learn."""

from .table import Table

CHOICES = {("privacy", "secure_aggregation"): [False]}


class PrivacySettings(Table, frozen=True, kw_only=True):
    secure_aggregation: bool = False
