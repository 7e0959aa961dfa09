"""The defences that an audit compares: the task, with other [privacy] and [compression] keys."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from ...experiment import Task, load_task
from ...foundation import FedlingError

DEFAULT_EPSILON = 8.0


@dataclass(frozen=True)
class Defence:
    """A setting of privacy and compression, and what an observer sees of a round under it."""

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
        tables, privacy = msgspec.to_builtins(task), self.privacy
        if privacy.get("noise"):
            privacy = privacy | {"epsilon": epsilon, "delta": task.privacy.delta, "clip": task.privacy.clip}
        compression = tables["compression"] if task.compression.preset == "auto" else {}
        compression = compression if self.compressed else {"preset": "none"}
        return _rebuilt(tables | {"privacy": privacy, "compression": compression})

    def is_in(self, task: Task) -> bool:
        own = _as_written(task)
        return (self.privacy, self.compressed) == (own.privacy, own.compressed)


def _as_written(task: Task) -> Defence:
    settings = task.privacy
    keys = {
        "secure_aggregation": settings.secure_aggregation,
        "key_holder": settings.key_holder,
        "noise": settings.epsilon and settings.noise_added,
    }
    seen = "the cohort's sum" if settings.hides_updates else "each device's update"
    privacy, compressed = {key: on for key, on in keys.items() if on}, task.compression.preset == "auto"
    return Defence("own", "the task's own", seen, privacy, compressed, settings.hides_updates)


def defences_for(task: Task) -> dict[str, Defence]:
    """The usual ones, and the task's own if it is none of them."""
    is_usual = any(defence.is_in(task) for defence in DEFENCES.values())
    return DEFENCES if is_usual else DEFENCES | {"own": _as_written(task)}


_CENTRAL, _MASKED = {"noise": "central"}, {"secure_aggregation": True}
FLOAT32 = Defence("float32", "float32", "each device's exact update", compressed=False)
DEFENCES = {
    defence.name: defence
    for defence in (
        FLOAT32,
        Defence("compressed", "auto compression", "each device's decoded update"),
        Defence(
            "exact_sum", "secure sum, 32 bits", "the cohort's sum", _MASKED, compressed=False, sees_sum=True
        ),
        Defence("secure_sum", "secure sum", "the cohort's sum, compressed", _MASKED, sees_sum=True),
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
        Defence("local", "local noise", "each device's update, with its own noise", {"noise": "local"}),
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
    dropped += ["wait_for"] if tables["training"].pop("wait_for") < 1 else []
    tables["training"]["evaluate_every"] = task.training.rounds  # the audit scores the final models itself
    dropped += [f"[{name}]" for name in ("topology", "simulation") if _is_set(getattr(task, name))]
    return _rebuilt(tables | {"topology": {}, "gossip": {}, "simulation": {"wire": False}}), dropped


def _is_set(table: msgspec.Struct) -> bool:
    return table != type(table)()


def _rebuilt(tables: dict[str, Any]) -> Task:
    try:
        return load_task(msgspec.convert(tables, Task))
    except msgspec.ValidationError as error:
        raise FedlingError(str(error).partition(" - at ")[0]) from None
