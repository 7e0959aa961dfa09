"""What every table of the task file is made of."""

from typing import Annotated

import msgspec
from msgspec import Meta

Rate = Annotated[float, Meta(gt=0, le=1e6)]
Whole = Annotated[int, Meta(ge=1, le=10_000_000)]
Bytes = Annotated[int, Meta(ge=1, le=2**40)]
Shape = tuple[Whole, ...]


class Table(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base of the task file's tables, which are immutable and refuse unknown keys."""


def given_keys(table: msgspec.Struct) -> list[str]:
    """The keys that are not at their defaults."""
    return [
        key.name
        for key in msgspec.structs.fields(table)
        if getattr(table, key.name)
        != (key.default if key.default_factory is msgspec.NODEFAULT else key.default_factory())
    ]
