"""The task under audit, with each device's rows split into three parts."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from ...experiment import Prepared, Task, prepare
from ...foundation import FedlingError, digest
from ...models.data import Schema, Source, device_sources
from ...models.examples import Examples, Signature, concatenate
from ..virtual_fleet import check_data

if TYPE_CHECKING:
    from .differentiable import Differentiable

SET_ASIDE = 0.15  # of a device's rows, once as outsiders and once for the attacker
POOLED_DEVICES = 200
POOLED_ROWS = 4000
KEPT, OUTSIDE, ATTACKERS = range(3)


@dataclass(frozen=True)
class RowSubset:
    """One part of a device's rows. The split is random, so only training can make parts differ."""

    whole: Source
    seed: tuple[int, ...]
    part: int

    def read(self, schema: Schema, signature: Signature) -> Examples:
        examples = self.whole.read(schema, signature)
        order = np.random.default_rng(self.seed).permutation(len(examples))
        aside = max(1, round(SET_ASIDE * len(order))) if len(order) >= 3 else 0
        attackers, outside, kept = np.split(order, [aside, 2 * aside])
        return examples.take((kept, outside, attackers)[self.part])


class AuditedTask:
    """A task whose devices' rows are split into those trained on, outsiders and the attacker's own."""

    def __init__(self, task: Task) -> None:
        self.task, self.seed = task, task.training.seed
        self._sources = device_sources(task.data, self.seed)
        prepared = prepare(task)
        check_data(prepared, self._sources)
        # The audit sets rows aside itself, and has to know that a device trains on all the others.
        self.prepared: Prepared = dataclasses.replace(
            prepared, schema=msgspec.structs.replace(prepared.schema, holdout=0.0)
        )
        self.devices = len(self._sources)
        self.schema, self.bundle = self.prepared.schema, prepared.export.bundle
        self.signature = self.bundle.signature
        shuffled = np.random.default_rng(self.seed).permutation(sorted(self._sources)).tolist()
        wanted = max(POOLED_DEVICES, 2 * task.training.devices_per_round)
        self.names = [name for name in shuffled[:wanted] if len(self.rows(name, OUTSIDE))]
        if len(self.names) < 2:
            raise FedlingError("An audit needs two devices or more, with at least three rows each.")

    def sources(self, part: int) -> dict[str, Source]:
        return {name: self._part(name, part) for name in self._sources}

    def rows(self, name: str, part: int) -> Examples:
        """Unscaled, and in random order."""
        return self._part(name, part).read(self.schema, self.signature)

    def pooled(self, part: int, names: list[str] | None = None) -> Examples:
        """A bounded sample of that part of many devices."""
        names = (self.names if names is None else names)[:POOLED_DEVICES]
        each = POOLED_ROWS // len(names)
        return concatenate([self.rows(name, part).take(slice(each)) for name in names])

    @cached_property
    def attackers_rows(self) -> Examples:
        """Data like the fleet's that no audited run trains on."""
        rows = self.pooled(ATTACKERS)
        return rows.take(np.random.default_rng(self.seed).permutation(len(rows)))

    @cached_property
    def differentiable(self) -> "Differentiable":
        from ...models.keras_export import load_model

        model = load_model(self.task.model_source())  # which imports TensorFlow quietly
        from .differentiable import Differentiable

        return Differentiable(model, self.task.model_source().input_shapes, self.bundle)

    def class_name(self, number: int) -> str:
        return self.schema.classes[number] if number < len(self.schema.classes) else str(number)

    def _part(self, name: str, part: int) -> RowSubset:
        return RowSubset(self._sources[name], (self.seed, *digest(name.encode())), part)
