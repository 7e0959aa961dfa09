"""[parties]: vertical and transfer learning. `docs/vertical.md` describes each key."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Meta

from ....foundation import FedlingError, did_you_mean
from ....protocol.topics import is_valid_name
from .table import Table

if TYPE_CHECKING:
    from ..task import Task

KINDS = ("vertical", "transfer")
MAX_PARTIES = 32
CHOICES = {}

_Name = Annotated[str, Meta(min_length=1)]
_DEFAULTS: dict[str, dict[str, Any]] = {
    "training": {"rounds": 20, "batch_size": 256, "learning_rate": 0.005, "schedule": "cosine"},
    "data": {"standardize": True, "holdout": 0.2},
}
# Every key of the other tables that parties heed. Any other is refused, so that none is silently dropped.
_HEEDED = {
    "model": ("source", "size", "outputs", "custom_objects"),
    "data": ("label", "classes", "decimal", "standardize", "holdout"),
    "training": ("rounds", "batch_size", "learning_rate", "schedule", "seed"),
    "compression": ("preset", "coarseness"),
    "topology": ("kind",),
    "simulation": ("lost_messages", "crashes"),
}
_WHY_NOT = {
    "data": "each party reads one table, named in [parties.tables]",
    "privacy": "that hides one update in a sum of many, and parties exchange values for single rows",
    "aggregation": "every party is needed, so none can be outvoted",
}
_ONLY_FOR = {"label_noise": "vertical", "predict": "vertical", "alignment": "transfer"}


class PartyTable(Table, frozen=True, kw_only=True):
    file: _Name
    id: _Name | None = None
    features: tuple[_Name, ...] = ()
    ignore: tuple[_Name, ...] = ()
    encoder: _Name | None = None


class PartiesSettings(Table, frozen=True, kw_only=True):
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


def check(task: "Task") -> None:
    """Raise ValueError for what parties cannot do, and for their keys in another kind of task."""
    kind, parties = task.topology.kind, task.parties
    for key in _given(parties):
        if kind not in KINDS or _ONLY_FOR.get(key, kind) != kind:
            kinds = '" or "'.join([_ONLY_FOR[key]] if key in _ONLY_FOR else KINDS)
            raise ValueError(f'[parties] {key} belongs to [topology] kind = "{kinds}"')
    if kind not in KINDS:
        return
    for table in (field.name for field in msgspec.structs.fields(task) if field.name != "parties"):
        for key in _given(getattr(task, table)):
            if key not in _HEEDED.get(table, ()):
                why = _WHY_NOT.get(table, "it is for a fleet of devices that share one model")
                raise ValueError(f'[{table}] {key} cannot be used with kind = "{kind}", as {why}')
    if not 2 <= len(parties.tables) <= MAX_PARTIES:
        raise ValueError(f'[parties.tables] must list 2 to {MAX_PARTIES} parties, as in bank = "bank.csv"')
    for name in parties.tables:
        if not is_valid_name(name) or name[0] in "@." or "/" in name:
            raise ValueError(
                f"{name[:80]!r} cannot name a party. Use up to 64 printable characters without '/', "
                "the first of them not '@' or '.'"
            )
    if parties.host not in parties.tables:
        who = "holds the labels" if kind == "vertical" else "averages the shared part"
        raise ValueError(f"[parties] host must name the party that {who}: {', '.join(parties.tables)}")


def _given(table: msgspec.Struct) -> list[str]:
    """The keys that are not at their defaults."""
    return [
        key.name
        for key in msgspec.structs.fields(table)
        if getattr(table, key.name)
        != (key.default if key.default_factory is msgspec.NODEFAULT else key.default_factory())
    ]
