"""One simulated run of the bandwidth benchmark. It runs only as far as it is read, and is cached on disk."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from ... import quantization
from ...coordinator import Coordinator, Training
from ...experiment import Prepared, RoundRecord, Task
from ...foundation import FedlingError, digest, write_atomically
from ...models.data import Source, device_sources
from ..virtual_fleet import check_data, in_memory_coordinator, virtual_devices
from ..virtual_network import IN_MEMORY, VirtualNetwork
from .methods import METHODS, OURS

_BLOCK_ROWS = 16


class Point(msgspec.Struct, frozen=True):
    """One evaluation, with what had been spent by then."""

    round: int
    test: float | None
    validation: float | None
    up_bytes: int
    down_bytes: int
    first_download_bytes: int
    updates: int


class _Curve(msgspec.Struct):
    points: list[Point] = []
    ended: bool = False


@dataclass(frozen=True)
class Setup:
    """A prepared task for one seed, and how its trials are run."""

    prepared: Prepared
    metric: str
    validate: bool
    cache: Path

    @cached_property
    def sources(self) -> Mapping[str, Source]:
        return device_sources(self.prepared.task.data, self.prepared.task.training.seed)

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        test = self.prepared.test
        assert test
        test_digest = digest(*(array.tobytes() for array in test.x + test.y)).hex()
        contents = {
            key: value for key, value in self.prepared.fingerprint().items() if not key.startswith("[")
        }
        return contents | check_data(self.prepared, self.sources) | {"test": test_digest}


def _changed_keys(task: Task, method: str) -> dict[str, object]:
    """Keys at their defaults are left out, so that a new key in Fedling does not void finished trials."""
    tables = ["training", "aggregation", "simulation", *(["compression"] if method == OURS else [])]
    return {
        key.name: value
        for table in (getattr(task, name) for name in tables)
        for key in msgspec.structs.fields(table)
        if (value := getattr(table, key.name)) != key.default
    }


class Trial:
    """One run of a compression method at one setting and seed, simulated only as far as it is read."""

    def __init__(self, setup: Setup, method: str, setting: float, rates: Mapping[str, float]) -> None:
        """`rates` are [training] keys that replace the task's."""
        self._setup, self._method, self._setting = setup, method, setting
        task = setup.prepared.task
        self._task = msgspec.structs.replace(task, training=msgspec.structs.replace(task.training, **rates))
        # Fedling's own codec is the thing under test, so its trials also depend on its code.
        code = sorted(Path(quantization.__file__).parent.glob("*.py")) if method == OURS else []
        keys = _changed_keys(self._task, method)
        identity = setup.fingerprint, keys, method, setting, setup.metric, setup.validate
        name = digest(msgspec.json.encode(identity), *(path.read_bytes() for path in code))
        self._path = setup.cache / f"{name.hex()}.json"
        self._curve = (
            msgspec.json.decode(self._path.read_bytes(), type=_Curve) if self._path.exists() else _Curve()
        )
        self._running: tuple[VirtualNetwork, Coordinator] | None = None
        self._points: list[Point] = []

    def point(self, index: int) -> Point | None:
        """The evaluation of this number, or None when the run ends or diverges before it."""
        if index >= len(self._curve.points) and not self._curve.ended:
            try:
                self._running = self._running or self._start()
                network, coordinator = self._running
                network.run(lambda: index < len(self._points) or coordinator.finished)
                self._curve = _Curve(self._points, ended=index >= len(self._points))
            except FedlingError:
                self._curve = _Curve(self._points, ended=True)
            write_atomically(self._path, msgspec.json.encode(self._curve))
        return self._curve.points[index] if index < len(self._curve.points) else None

    def _start(self) -> tuple[VirtualNetwork, Coordinator]:
        setup, held = self._setup, self._setup.prepared.test
        assert held
        # Alternate blocks of the test data tune and judge, so that nothing is tuned on what judges it.
        tunes = np.arange(len(held)) // _BLOCK_ROWS % 2 == 0
        validation = held.take(np.flatnonzero(tunes))
        prepared = dataclasses.replace(
            setup.prepared, task=self._task, test=held.take(np.flatnonzero(~tunes))
        )

        def note(record: RoundRecord) -> None:
            if not record.metrics:
                return
            checkpoint, validated = training.checkpoint, None
            if setup.validate:
                validated = training.assets.metrics(checkpoint.state.model.weights, validation)[setup.metric]
            spent = (record.bytes.up, record.bytes.down, record.first_download_bytes, checkpoint.updates)
            self._points.append(Point(record.round, record.metrics[setup.metric], validated, *spent))

        build = METHODS[self._method].build
        training = Training(prepared, self._task.process(build and build(self._setting)), None, {}, note)
        coordinator = in_memory_coordinator(training, len(setup.sources))
        network = VirtualNetwork()
        for node in (coordinator, *virtual_devices(self._task, setup.sources, IN_MEMORY)):
            network.connect(node)
        return network, coordinator
