"""Features that cannot be used together. A task that asks for both is refused, with the reason."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from .settings.aggregation import MAX_HELD_DEVICES

if TYPE_CHECKING:
    from .task import Task

_USES: dict[str, Callable[["Task"], object]] = {
    "buffer": lambda task: task.training.buffer,
    "wait_for": lambda task: task.training.wait_for < 1,
    "clusters": lambda task: task.training.clusters,
    "local_layers": lambda task: task.training.local_layers,
    "[data] test": lambda task: task.data.test,
    "a byte budget": lambda task: task.compression.round_budget_bytes or task.compression.day_budget_bytes,
    "dropout": lambda task: task.compression.dropout,
    'algorithm = "fedsgd"': lambda task: task.training.algorithm == "fedsgd",
    "local_epochs, proximal or partial_work": lambda task: (
        task.training.local_epochs > 1 or task.training.proximal or task.training.partial_work
    ),
    "an algorithm of your own": lambda task: ":" in task.training.algorithm,
    "groups": lambda task: task.training.groups,
    "weighting by examples": lambda task: task.training.weighting == "examples",
    'weighting = "agnostic"': lambda task: task.training.weighting == "agnostic",
    "a robust rule": lambda task: task.aggregation.is_robust,
    "drop = true": lambda task: task.aggregation.drop,
    f"over {MAX_HELD_DEVICES} devices a round": lambda task: (
        task.training.devices_per_round > MAX_HELD_DEVICES
    ),
    "wire = false": lambda task: not task.simulation.wire,
    "modelled devices": lambda task: task.simulation.is_modelled,
}

_CONFLICTS = {
    ("buffer", "wait_for"): "a buffered round ends when its buffer is full",
    ("buffer", "clusters"): "a buffer feeds one model",
    ("buffer", "a byte budget"): "a device's work then spans rounds",
    ("buffer", "dropout"): "a late update would be to an earlier sub-model",
    ("buffer", "an algorithm of your own"): "a late answer may be to other work",
    ("buffer", "wire = false"): "without messages no device is late",
    ("clusters", "[data] test"): "no one model is to be tested. Use holdout",
    ("local_layers", "[data] test"): "the coordinator never has those layers. Use holdout",
    ("local_layers", "dropout"): "the devices' own layers would meet missing units",
    ('algorithm = "fedsgd"', "local_epochs, proximal or partial_work"): "FedSGD takes exactly one step",
    ("groups", "weighting by examples"): 'only weighting = "agnostic" has groups',
    (
        "a robust rule",
        'weighting = "agnostic"',
    ): "it leaves out the unusual devices that those weights favour",
    ("a robust rule", f"over {MAX_HELD_DEVICES} devices a round"): "it holds all of a round's updates",
    ("wire = false", "modelled devices"): "those act on messages",
    ("wire = false", "a byte budget"): "a budget counts messages",
}


def check_combinations(task: "Task") -> None:
    for (first, second), reason in _CONFLICTS.items():
        if _USES[first](task) and _USES[second](task):
            raise ValueError(f"{first} cannot be used with {second}, as {reason}")
