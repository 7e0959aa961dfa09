"""Modelled hardware. The figures are estimates from data sheets; none was measured on a device."""

import math
from dataclasses import dataclass

from ...models.bundle import Bundle
from ...models.graph import with_rows

_RUNTIME_BYTES = 70e6  # Python, numpy and the interpreter
_BYTES_A_WEIGHT = 80


@dataclass(frozen=True)
class Profile:
    """A modelled kind of hardware: its speed, its memory, its battery and its hours online."""

    multiply_adds_per_s: float  # on one core, in the interpreter
    memory_bytes: float  # that training may take
    online_hours: float = 24  # of each day
    charging_hours: float = 24
    battery_wh: float = 0.0
    idle_w: float = 0.0
    training_w: float = 0.0

    def holds(self, bundle: Bundle, data_bytes: int) -> bool:
        return _RUNTIME_BYTES + _BYTES_A_WEIGHT * bundle.size + data_bytes <= self.memory_bytes


PROFILES = {
    "pi-zero-2": Profile(0.5e9, 300e6),
    "pi-4": Profile(2e9, 1.5e9),
    "pi-5": Profile(8e9, 3e9),
    "phone-low": Profile(
        2e9, 250e6, online_hours=16, charging_hours=7, battery_wh=12, idle_w=0.5, training_w=2
    ),
    "phone-high": Profile(
        12e9, 1e9, online_hours=20, charging_hours=7, battery_wh=18, idle_w=0.7, training_w=4
    ),
}


def multiply_adds(bundle: Bundle, graph_name: str) -> float:
    """For each row of a full batch. Any operator but a product counts one for each entry of its result."""
    graph, total = bundle.graphs[graph_name], 0.0
    for operator, operands in graph.wiring():
        shapes = (operator.shape, *map(graph.shape, operands))
        result, *sizes = (math.prod(with_rows(shape, bundle.batch_size)) for shape in shapes)
        if operator.builtin in ("FULLY_CONNECTED", "BATCH_MATMUL"):
            total += math.sqrt(result * sizes[0] * sizes[1])
        elif operator.builtin in ("CONV_2D", "DEPTHWISE_CONV_2D"):
            total += result * sizes[1] / with_rows(operator.shape, bundle.batch_size)[-1]
        else:
            total += result
    return total / bundle.batch_size
