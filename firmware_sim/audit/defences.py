"""The defences that an audit compares: the task, with other [privacy] and [compression] keys."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from ...experiment import Task, load_task
from ...foundation import FedlingError

DEFAULT_EPSILON = 8.0


@dataclass(frozen=True)
class Defence:
    name: str
    title: str
    seen: str
    privacy: dict[str, Any] = field(default_factory=dict)
    compressed: bool = True
    sees_sum: bool = False  # the observer has the cohort's aggregate, and no single update
    same_run_as: str | None = None  # where two observers watch one run

    @property
    def run(self) -> str:
        return self.same_run_as or self.name

    @property
    def sees_noise(self) -> bool:
        return "noise" in self.privacy and (self.sees_sum or self.privacy["noise"] == "local")

    def applied_to(self, task: Task, epsilon: float) -> Task:
        """Raises if the task's other features cannot be combined with it."""
        tables = msgspec.to_builtins(task)
        privacy = self.privacy
        if "noise" in privacy:
            privacy = (tables["privacy"] if tables["privacy"].get("epsilon") else {}) | privacy
            privacy |= {"epsilon": epsilon}
        compression = tables["compression"] if task.compression.preset == "auto" else {}
        return _rebuilt(
            tables
            | {"privacy": privacy, "compression": compression if self.compressed else {"preset": "none"}}
        )

    def is_in(self, task: Task) -> bool:
        own = msgspec.to_builtins(task.privacy)
        mode = (bool(own["secure_aggregation"]), own.get("epsilon") and own.get("noise"))
        if mode != (self.privacy.get("secure_aggregation", False), self.privacy.get("noise")):
            return False
        return bool(self.privacy) or self.compressed == (task.compression.preset == "auto")


_CENTRAL = {"noise": "central", "secure_aggregation": False}
FLOAT32 = Defence("float32", "float32", "each device's exact update", compressed=False)
DEFENCES = {
    defence.name: defence
    for defence in (
        FLOAT32,
        Defence("compressed", "auto compression", "each device's decoded update"),
        Defence("secure_sum", "secure sum", "the cohort's sum", {"secure_aggregation": True}, sees_sum=True),
        Defence("central", "central noise, coordinator", "each device's update, before any noise", _CENTRAL),
        Defence(
            "central_released",
            "central noise, others",
            "the cohort's sum with noise, from which the next model is made",
            _CENTRAL,
            sees_sum=True,
            same_run_as="central",
        ),
        Defence(
            "shared",
            "shared noise",
            "the cohort's sum, with every device's share of the noise",
            {"noise": "shared", "secure_aggregation": True},
            sees_sum=True,
        ),
        Defence(
            "local",
            "local noise",
            "each device's update, with its own noise",
            {"noise": "local", "secure_aggregation": False},
        ),
    )
}
CONTROL = Defence(
    "control", "control", "float32, but of other rows than those that are scored", compressed=False
)


def auditable(task: Task) -> tuple[Task, list[str]]:
    """The task in rounds that close, with one model and an ideal fleet; and the keys that this set aside."""
    if task.topology.kind not in ("central", "gossip"):
        raise FedlingError(
            f'An audit attacks updates to one shared model, and kind = "{task.topology.kind}" sends none.'
        )
    tables, dropped = msgspec.to_builtins(task), []
    for table, keys in {
        "training": ("buffer", "clusters", "cluster_count", "patience"),
        "compression": ("round_budget_bytes", "day_budget_bytes"),
    }.items():
        dropped += [key for key in keys if tables[table].pop(key)]
    dropped += [f"[{name}]" for name in ("topology", "simulation") if _is_set(getattr(task, name))]
    return _rebuilt(tables | {"topology": {}, "gossip": {}, "simulation": {"wire": False}}), dropped


def _is_set(table: msgspec.Struct) -> bool:
    return table != type(table)()


def _rebuilt(tables: dict[str, Any]) -> Task:
    try:
        return load_task(msgspec.convert(tables, Task))
    except msgspec.ValidationError as error:
        raise FedlingError(str(error).partition(" - at ")[0]) from None
