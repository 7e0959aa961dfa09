"""The bandwidth benchmark: whole MQTT bytes, up and down, until each method reaches float32's accuracy."""

import dataclasses
import itertools
import logging
import math
import multiprocessing
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec

from ...experiment import Task, TaskLike, load_task, prepare
from ...federated.spread import main_metric
from ...foundation import FedlingError, PathLike, did_you_mean
from ..executor import dask_client
from .methods import METHODS, OURS, REFERENCE
from .sweep import WINDOW, BandwidthSweep, MethodResult, TargetMetric
from .trial import Setup

log = logging.getLogger(__name__)

Changes = dict[str, dict[str, Any]]
MIN_TEST_ROWS = 64


class Comparison(msgspec.Struct, frozen=True):
    """Every compression method's result on one variant of a task."""

    variant: str  # which of the swept values, if any
    parameters: int
    metric: str
    target: float
    tuned: dict[str, float]
    seeds: int
    results: list[MethodResult]

    def saving(self, result: MethodResult, *, first_download: bool = True) -> float | None:
        """How many times fewer bytes than float32, when both reached the target."""
        reference = next(other for other in self.results if other.method == REFERENCE)
        if not (reference.reached and result.reached and reference.end and result.end):
            return None
        ours, theirs = (
            end.bytes - (0 if first_download else end.first_download_bytes)
            for end in (result.end, reference.end)
        )
        return theirs / ours


def compare(
    task: TaskLike,
    out: PathLike,
    *,
    methods: Sequence[str] = tuple(METHODS),
    seeds: int = 3,
    rounds: int = 150,
    metric: str | None = None,
    vary: Mapping[str, Sequence[Any]] | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> list[Comparison]:
    """Compare the methods on a task. Finished trials are kept in `out`, so an interrupted sweep resumes.

    float32 is tuned over `rounds`, and every method gets twice as many. `vary` maps keys such as
    "training.local_epochs" to values: a [compression] key adds methods, and any other adds comparisons.
    The workers of a Dask `scheduler` must see the task's files and `out` under the same paths.
    """
    names = list(dict.fromkeys([*map(_method_named, methods), REFERENCE]))
    loaded = load_task(task, training={"rounds": 2 * rounds, "evaluate_every": max(1, rounds // 30)})
    if rounds < WINDOW:
        raise FedlingError(f"A score is the mean of {WINDOW} evaluations, so give at least {WINDOW} rounds.")
    ours = {key: values for key, values in (vary or {}).items() if key.startswith("compression.")}
    others = {key: values for key, values in (vary or {}).items() if key not in ours}
    variants = [(label, load_task(loaded, **changes)) for label, changes in _combinations(others)]
    for _, variant in variants:
        _check_comparable(variant)
    codecs = [(label, load_task(loaded, **changes).compression) for label, changes in _combinations(ours)]

    cache = Path(out).absolute() / "trials"
    cache.mkdir(parents=True, exist_ok=True)
    comparisons = []
    context = multiprocessing.get_context("spawn")  # TensorFlow's threads do not survive a fork
    with ExitStack() as stack:
        if scheduler:
            pool = stack.enter_context(dask_client(scheduler)).get_executor(pure=False)
        else:
            pool = stack.enter_context(ProcessPoolExecutor(jobs, context, initializer=logging.disable))
        try:
            for label, variant in variants:
                setups = _setups(variant, seeds, metric, cache)
                log.info("Tuning float32%s.", f" for {label}" if label else "")
                sweep = pool.submit(
                    BandwidthSweep.set_by_float32, setups, TargetMetric(setups[0].metric), rounds
                ).result()
                if math.isnan(sweep.target):
                    raise FedlingError("float32 diverges on this task. Lower its learning_rate.")
                runs = [(note, _with_compression(sweep, c), OURS) for note, c in codecs if OURS in names]
                runs += [("", sweep, name) for name in names if name != OURS]
                results = []
                for note, future in [(note, pool.submit(one.run, name)) for note, one, name in runs]:
                    result = future.result()
                    results.append(msgspec.structs.replace(result, setting=note or result.setting))
                    log.info(
                        "%s %s the target.", result.method, "reached" if result.reached else "did not reach"
                    )
                parameters = setups[0].prepared.export.bundle.parameters
                comparisons.append(
                    Comparison(
                        label, parameters, sweep.goal.metric, sweep.target, dict(sweep.rates), seeds, results
                    )
                )
        except BaseException:
            for worker in context.active_children():
                worker.kill()
            raise
    return comparisons


def _method_named(name: str) -> str:
    known = {method.lower(): method for method in METHODS}
    if name.lower() not in known:
        raise FedlingError(f"There is no method called {name!r}. {did_you_mean(name, known)}")
    return known[name.lower()]


def _combinations(vary: Mapping[str, Sequence[Any]]) -> Iterator[tuple[str, Changes]]:
    for values in itertools.product(*vary.values()):
        changes: Changes = {}
        for dotted, value in zip(vary, values, strict=True):
            table, _, key = dotted.partition(".")
            changes.setdefault(table, {})[key] = value
        label = ", ".join(f"{key} = {value}" for keys in changes.values() for key, value in keys.items())
        yield label, changes


def _check_comparable(task: Task) -> None:
    if task.topology.kind != "central":
        raise FedlingError(
            f'The benchmark counts the bytes of a coordinator, and kind = "{task.topology.kind}" has none.'
        )
    if task.privacy.is_on:
        raise FedlingError(
            "Private rounds code updates their own way, so no methods can be compared. Remove [privacy]."
        )
    if task.data.test is None:
        raise FedlingError(
            "The benchmark tunes on one half of [data] test and judges on the other. Add a test file."
        )


def _setups(task: Task, seeds: int, metric: str | None, cache: Path) -> list[Setup]:
    prepared = [prepare(load_task(task, training={"seed": task.training.seed + n})) for n in range(seeds)]
    if len(prepared[0].test or ()) < MIN_TEST_ROWS:
        raise FedlingError(
            f"{task.data.test} has too few examples to compare methods. Give it {MIN_TEST_ROWS} or more."
        )
    names = prepared[0].export.bundle.metric_names
    metric = metric or main_metric(names)
    if metric not in names:
        raise FedlingError(f"The model has no metric called {metric!r}. {did_you_mean(metric, names)}")
    return [Setup(one, metric, index == 0, cache) for index, one in enumerate(prepared)]


def _with_compression(sweep: BandwidthSweep, compression: Any) -> BandwidthSweep:
    def changed(setup: Setup) -> Setup:
        task = msgspec.structs.replace(setup.prepared.task, compression=compression)
        return dataclasses.replace(setup, prepared=dataclasses.replace(setup.prepared, task=task))

    return dataclasses.replace(sweep, setups=tuple(map(changed, sweep.setups)))
