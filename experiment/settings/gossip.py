"""[gossip]: peers without a coordinator."""

from .table import Table

CHOICES = {}


class GossipSettings(Table, frozen=True, kw_only=True):
    pass
