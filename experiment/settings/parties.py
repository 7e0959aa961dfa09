"""[parties]: vertical and transfer learning."""

from .table import Table

CHOICES = {}


class PartiesSettings(Table, frozen=True, kw_only=True):
    pass
