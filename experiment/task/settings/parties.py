"""[parties]: vertical and transfer learning. `docs/vertical.md` describes each key."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ....foundation import FedlingError, did_you_mean
from .table import Table

KINDS = ("vertical", "transfer")
MAX_PARTIES = 32

_Name = Annotated[str, Meta(min_length=1)]
_DEFAULTS: dict[str, dict[str, Any]] = {
    "training": {"rounds": 20, "batch_size": 256, "learning_rate": 0.005, "schedule": "cosine"},
    "data": {"standardize": True, "holdout": 0.2},
}


class PartyTable(Table, frozen=True, kw_only=True):
    """One entry of [parties.tables]: a party's data file, its columns and its encoder."""

    file: _Name
    id: _Name | None = None
    features: tuple[_Name, ...] = ()
    ignore: tuple[_Name, ...] = ()
    encoder: _Name | None = None


class PartiesSettings(Table, frozen=True, kw_only=True):
    """The [parties] table: who takes part, who hosts, and how their rows are matched."""

    tables: dict[str, _Name | PartyTable] = msgspec.field(default_factory=dict)
    host: str | None = None
    id: _Name = "id"
    exact_ids: bool = False
    width: Annotated[int, Meta(ge=1, le=1024)] = 4
    label_noise: Annotated[float, Meta(ge=0, lt=1)] = 0.25
    alignment: Annotated[float, Meta(ge=0, le=1000)] = 1.0
    predict: _Name | None = None

    def table(self, name: str) -> PartyTable:
        if name not in self.tables:
            raise FedlingError(f"[parties.tables] has no party {name!r}. {did_you_mean(name, self.tables)}")
        table = self.tables[name]
        return PartyTable(file=table) if isinstance(table, str) else table


def resolved(tables: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A task file's tables, with the parties' paths made absolute and the defaults of their kind of task."""
    if tables.get("topology", {}).get("kind") not in KINDS:
        return tables

    def absolute(value: Any) -> Any:
        return str(folder / Path(value).expanduser()) if isinstance(value, str) and value else value

    def own(table: Any) -> Any:
        if not isinstance(table, dict):
            return absolute(table)
        return {key: absolute(value) if key in ("file", "encoder") else value for key, value in table.items()}

    parties = dict(tables.get("parties", {}))
    if "predict" in parties:
        parties["predict"] = absolute(parties["predict"])
    if isinstance(parties.get("tables"), dict):
        parties["tables"] = {name: own(table) for name, table in parties["tables"].items()}
    defaults = {name: keys | tables.get(name, {}) for name, keys in _DEFAULTS.items()}
    return tables | defaults | {"parties": parties}
