"""The run as one federated computation: scale the features, then train, commit and evaluate each round."""

import enum
import math
import os
from collections.abc import Callable, Coroutine
from dataclasses import dataclass

import msgspec
import numpy as np

from ..experiment.assets import Assets, Reading
from ..experiment.preparation import Prepared
from ..experiment.run_folder import Checkpoint, RoundRecord, RunFolder
from ..federated import (
    Accumulator,
    Aggregate,
    ClientWork,
    Collect,
    Evaluate,
    FeatureMoments,
    Keep,
    LearningProcess,
    Order,
    Setting,
    WeightedMean,
    federated_aggregate,
    federated_broadcast,
    federated_map,
    federated_value,
    layout_of,
)
from ..foundation import FedlingError, StoredFormat
from ..models.data import scaling_from
from ..protocol import Traffic
from ..quantization import Pace
from .budget import Budget, Ledger

MAX_DEFAULT_EVALUATIONS = 50
_LEDGER = StoredFormat("budget", 1, Ledger)

# Told of each finished round. Returning True ends the run there.
OnRound = Callable[[RoundRecord], bool | None]


class Audience(enum.Enum):
    COHORT = enum.auto()  # a round's draw
    SURVEY = enum.auto()  # all devices, or a large sample
    ALL = enum.auto()  # each online device that lacks the model; none need answer
    NEWCOMERS = enum.auto()  # the same, for ever, as they come

    @property
    def is_delivery(self) -> bool:
        return self in (Audience.ALL, Audience.NEWCOMERS)


@dataclass(frozen=True)
class Call:
    """One exchange that the computation waits for."""

    round: int
    collect: Collect
    assets: Assets
    audience: Audience
    accepted_rounds: dict[str, int]


@dataclass(frozen=True)
class Spent:
    """What the run has cost since it began."""

    bytes: Traffic
    first_download_bytes: int
    elapsed_s: float


@dataclass(frozen=True)
class Outcome:
    accumulator: Accumulator | None
    invited: int
    accepted: list[str]
    refused: dict[str, str]
    spent: Spent


class Training:
    def __init__(
        self,
        prepared: Prepared,
        process: LearningProcess,
        folder: RunFolder | None,
        fingerprint: dict[str, str],
        on_round: OnRound | None = None,
        *,
        stay: bool = False,
    ) -> None:
        """Start or resume. Without a folder nothing is stored, which suits benchmarks.

        With `stay` it never trains or ends, and hands its model to each device that comes.
        """
        self.settings, self.rule, self._stay = prepared.task.training, prepared.task.aggregation.rule, stay
        self._prepared, self._process, self._folder, self._on_round = prepared, process, folder, on_round
        self.is_modelled = prepared.task.simulation.is_modelled
        self._participation = 1.0
        self._audience = Audience.COHORT
        self._outcome: Outcome | None = None

        stored = folder.resume(fingerprint) if folder else None
        self.checkpoint = stored or self._first_checkpoint(fingerprint)
        self.assets = Assets(self.checkpoint.assets)
        if stored:
            self.checkpoint = stored.with_model(stored.state.model.restored(self.assets.space))
        self._setting = self._setting_for(self.assets)
        self.last_record = folder.record_of(self.checkpoint.round) if folder else None
        self._computation: Coroutine[Collect, Aggregate | None, None] | None = None

    @property
    def least_budget_bytes(self) -> int:
        """What a blank device's first round takes: the assets, running statistics both ways, and headers."""
        return int(1.06 * sum(map(len, self.assets.blobs))) + 9 * self.assets.space.layout.state_size + 1900

    def budget(self) -> Budget:
        limits, path = self._prepared.task.compression, self._folder and self._folder.path / "budget"
        ledger = _LEDGER.read(path) if path and path.exists() else Ledger()
        budget = Budget(
            limits.round_budget_bytes,
            limits.day_budget_bytes,
            ledger,
            lambda new: path and _LEDGER.write(path, new),
        )
        if budget.most_bytes < self.least_budget_bytes:
            raise FedlingError(
                f"A budget of {budget.most_bytes} bytes cannot hold a device's first download of this task. "
                f"Raise the budgets in [compression] to {self.least_budget_bytes} or more."
            )
        return budget

    def open(self, call: Call, participation: float) -> tuple[Order, Accumulator]:
        """Both halves of a call's aggregator, for one attempt at it."""
        if call.collect.work.makes_update:
            self._participation = participation
        aggregator, layout = call.collect.aggregator, self.assets.space.layout
        grid = call.collect.model.grid
        upload = aggregator.upload(call.collect.state, layout, self._pace())
        order = Order(call.collect.work, upload, self.settings.seed, grid and grid.sub_model)  # pyright: ignore[reportArgumentType]
        return order, aggregator.zero(call.collect.state, layout)

    def advance(self, outcome: Outcome | None) -> Call | None:
        """Run on to the next exchange, or to the end."""
        self._outcome, self._computation = outcome, self._computation or self._run()
        aggregate: Aggregate | None = (
            outcome.accumulator.report() if outcome and outcome.accumulator else None
        )
        try:
            collect = self._computation.send(aggregate)
        except StopIteration:
            return None
        # An evaluation draws the next round's cohort, which needs that model in any case.
        return Call(
            self.checkpoint.round + 1, collect, self.assets, self._audience, self.checkpoint.accepted_rounds
        )

    def commit(self, spent: Spent, **changes: object) -> None:
        self.checkpoint = msgspec.structs.replace(self.checkpoint, **vars(spent), **changes)
        if self._folder:
            self._folder.commit(
                self.checkpoint.with_model(self.checkpoint.state.model.slimmed(self.assets.space))
            )

    async def _run(self) -> None:
        if self._stay:
            await self._deliver(Audience.NEWCOMERS)
        deliver_every = self.settings.deliver_every
        if self.checkpoint.rolled_back and deliver_every != 0:
            await self._deliver(Audience.ALL)
        if self._prepared.task.data.standardize and not self.checkpoint.scaled:
            await self._standardize()
        every = self.settings.evaluate_every or math.ceil(self.settings.rounds / MAX_DEFAULT_EVALUATIONS)
        while self.checkpoint.round < self.settings.rounds:
            await self._train_one_round()
            if self.checkpoint.round % every == 0 or self.checkpoint.round == self.settings.rounds:
                await self._evaluate()
            if self._on_round and self.last_record and self._on_round(self.last_record):
                break
            if deliver_every and self.checkpoint.round % deliver_every == 0:
                await self._deliver(Audience.ALL)
        if self.last_record is None or not self.last_record.metrics:
            await self._evaluate()
        if not self.checkpoint.delivered and deliver_every != 0:
            await self._deliver(Audience.ALL)

    async def _deliver(self, audience: Audience) -> None:
        await self._collect(Keep(), audience)
        assert self._outcome
        self.commit(self._outcome.spent, delivered=True, rolled_back=False)

    async def _standardize(self) -> None:
        moments = await self._sum(FeatureMoments(), Audience.SURVEY)
        scaling = scaling_from(moments, self.assets.bundle.signature)
        self.assets = self.assets.with_reading(Reading(self._prepared.schema, scaling))
        assert self._outcome
        self.commit(self._outcome.spent, assets=self.assets.blobs, scaled=True)

    async def _train_one_round(self) -> None:
        state, measurements = await self._process.next(self.checkpoint.state, self._setting)
        outcome, number = self._outcome, self.checkpoint.round + 1
        assert outcome
        self._note(
            RoundRecord(
                round=number,
                invited=outcome.invited,
                updates=len(outcome.accepted),
                refused=outcome.refused,
                clipped=measurements.get("clipped", []),
                train_loss=measurements.get("train_loss"),
                **vars(outcome.spent),
            )
        )
        self.commit(
            outcome.spent,
            round=number,
            state=state,
            delivered=False,
            updates=self.checkpoint.updates + len(outcome.accepted),
            accepted_rounds=self.checkpoint.accepted_rounds | dict.fromkeys(outcome.accepted, number),
        )
        if self._folder:
            self._folder.keep_round(number)

    async def _evaluate(self) -> None:
        """Measure the model that devices really hold: on the test file, or else on the devices."""
        trainer, test, checkpoint = self.assets.trainer, self._prepared.test, self.checkpoint
        if test is None:
            is_last = checkpoint.round >= self.settings.rounds
            sums = await self._sum(Evaluate(), Audience.SURVEY if is_last else Audience.COHORT)
        else:
            sums = trainer.evaluate(checkpoint.state.model.weights, self.assets.reading.scaled(test))
        record = self.last_record or RoundRecord(  # the history was deleted
            round=checkpoint.round,
            invited=0,
            updates=0,
            refused={},
            clipped=[],
            train_loss=None,
            bytes=checkpoint.bytes,
            first_download_bytes=checkpoint.first_download_bytes,
            elapsed_s=checkpoint.elapsed_s,
        )
        self._note(msgspec.structs.replace(record, metrics=trainer.metrics(sums)))

    async def _sum(self, work: ClientWork, audience: Audience) -> np.ndarray:
        return (await self._collect(work, audience)).sums

    async def _collect(self, work: ClientWork, audience: Audience) -> Aggregate:
        self._audience = audience
        results = federated_map(work, federated_broadcast(federated_value(self.checkpoint.state.model)))
        aggregate = await federated_aggregate(results, WeightedMean())
        self._audience = Audience.COHORT
        return aggregate.value

    def _note(self, record: RoundRecord) -> None:
        self.last_record = record
        if self._folder:
            self._folder.record(record)

    def _pace(self) -> Pace:
        adaptive = self._process.finalizer.adaptive
        return Pace(self.checkpoint.round + 1, self.settings.rounds, self._participation, adaptive)

    def _setting_for(self, assets: Assets) -> Setting:
        tensors = assets.bundle.tensors
        nonnegative = np.repeat(
            [tensor.nonnegative for tensor in tensors], [tensor.size for tensor in tensors]
        )
        return Setting(assets.space, np.flatnonzero(nonnegative), self._pace)

    def _first_checkpoint(self, fingerprint: dict[str, str]) -> Checkpoint:
        export = self._prepared.export
        origin, weights = self._process.distributor.origin(
            export.weights, layout_of(export.bundle), export.fresh, self.settings.seed
        )
        assets = Assets.of(export.bundle.to_bytes(), origin, Reading(self._prepared.schema))
        state = self._process.initialize(weights, self._setting_for(assets))
        return Checkpoint(run=os.urandom(8), fingerprint=fingerprint, assets=assets.blobs, state=state)
