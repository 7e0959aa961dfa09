"""The run as one federated computation: scale the features, then train, record and evaluate each round."""

import contextlib
import functools
import logging
import math
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from ..experiment import OnRound, Prepared, RoundRecord, RunFolder, Task
from ..experiment.recorder import ModelRecorder
from ..experiment.run_folder import Checkpoint
from ..federated import (
    Aggregate,
    AggregateRequest,
    Aggregator,
    ClientWork,
    Evaluate,
    FeatureMoments,
    LearningProcess,
    LearningState,
    StoreModel,
    WeightedMean,
)
from ..federated.assets import Assets
from ..federated.clustering import ByDevice, DataSketch, HardwareClass
from ..federated.operators import execute
from ..federated.private.dp_mean import Scores
from ..federated.spread import Spread, from_unit, main_metric
from ..federated.work import Score
from ..foundation import FedlingError
from ..ledger.writer import LedgerRound
from ..models.data import feature_moments, scaling_from
from ..privacy.release import BudgetSpent
from ..quantization import Model, RoundInfo
from .anomaly_scores import AnomalyScores
from .clusters import each_cluster, with_devices
from .delivery import Offer, deliver
from .dp import DpSum
from .fedbuff import BufferedSum
from .plain_sum import PlainSum
from .private_sum import PrivateSum
from .rounds import RoundResult, Summation, collect
from .sampling import MAX_SURVEY, ClientSampler
from .transport import Query, RunCost, Transport

log = logging.getLogger(__name__)

PLACING_ROUNDS = 10  # between looks for devices that are in no cluster yet
UNPLACED_S = 1.5  # between such looks, while no device that is online is in a cluster
REVISIT_S = 600.0  # between tries at handing the final model to a device that did not take it


class _NobodyAnswered(Exception):
    """Ends an algorithm's round, where it awaits an aggregate of no devices."""


class Training:
    """One run of a task, new or resumed. A transport awaits its `run`."""

    _transport: Transport

    def __init__(
        self,
        prepared: Prepared,
        process: LearningProcess,
        folder: RunFolder | None,
        fingerprint: dict[str, str],
        on_round: OnRound | None = None,
    ) -> None:
        """Without a folder nothing is stored, which suits benchmarks."""
        self.task, self.folder, self._prepared, self._process = prepared.task, folder, prepared, process
        start = functools.partial(prepared.start, process)
        self.recorder = ModelRecorder(folder, self.task, fingerprint, start, on_round)
        round = self.checkpoint.round
        self.anomaly_scores = AnomalyScores(self.task.aggregation, folder and folder.path, round)
        self._summation = _summation_for(self.task, process, self.anomaly_scores, folder, round)
        self.trouble = ""  # why the round in hand was last tried again

    @property
    def checkpoint(self) -> Checkpoint:
        return self.recorder.checkpoint

    @property
    def assets(self) -> Assets:
        return self.recorder.assets

    @property
    def stored_cost(self) -> RunCost:
        return RunCost(self.checkpoint.bytes, self.checkpoint.first_download_bytes, self.checkpoint.elapsed_s)

    def commit(self, **changes: Any) -> None:
        """Store the checkpoint with these changes, and with all that the run has spent so far."""
        self.recorder.commit(**self._spending(), **changes)

    async def run(self, transport: Transport) -> None:
        self._transport, settings, recorder = transport, self.task.training, self.recorder
        if self.checkpoint.rolled_back and settings.deliver_every != 0:
            await self._deliver()
        if self.task.data.standardize and not self.checkpoint.scaled:
            await self._standardize()
        is_free = self._prepared.test is not None or not self._summation.spends_budget  # to evaluate
        while self.checkpoint.round < settings.rounds and not self._has_stalled():
            if settings.clusters and self.checkpoint.round % PLACING_ROUNDS == 0:
                await self._place_devices()
            try:
                await self._train_one_round()
            except BudgetSpent:
                if not self.checkpoint.updates:
                    raise FedlingError(
                        "This folder's privacy budget is spent, and its model has learned nothing."
                    ) from None
                log.info("Stopping after round %d: the privacy budget is spent.", self.checkpoint.round)
                break
            round = self.checkpoint.round
            if (is_free and recorder.is_evaluated(round)) or round == settings.rounds:
                await self._evaluate()
            if recorder.report():
                break
            if settings.deliver_every and round % settings.deliver_every == 0:
                await self._deliver()
        if recorder.last is None or not recorder.last.metrics:
            await self._evaluate()
        if not self.checkpoint.delivered and settings.deliver_every != 0:
            await self._deliver()
        if not (self.checkpoint.polled or self._summation.spends_budget):
            await self._measure_spread()

    async def stay(self, transport: Transport) -> None:
        """Hand the model to each device that comes, for ever."""
        self._transport = transport
        while True:
            offered, until_s = set[Offer](), transport.now_s + REVISIT_S
            while transport.now_s < until_s:
                await self._offer_models(offered)
                await transport.next_change(until_s)

    async def _train_one_round(self) -> None:
        states, measured, results = list(self.checkpoint.states), [], list[RoundResult]()
        sample = ClientSampler(self.task.training.devices_per_round)
        while not measured:
            for cluster, sampler in enumerate(each_cluster(self.checkpoint, sample)):
                with contextlib.suppress(_NobodyAnswered):
                    states[cluster], measurements = await self._next_state(states[cluster], sampler, results)
                    measured.append(measurements)
            if not (measured or await self._place_devices()):  # all who are online are in no cluster
                await self._transport.next_change(self._transport.now_s + UNPLACED_S)
                await self._transport.in_background()
            states += self.checkpoint.states[len(states) :]
        self._finish_round(states, measured, results)

    async def _next_state(
        self, state: LearningState, sampler: ClientSampler, results: list[RoundResult]
    ) -> tuple[LearningState, dict[str, Any]]:
        """Run the task's algorithm, by default `one_round`. Its sums of updates are added to `results`.

        Each `federated_aggregate` that the algorithm awaits comes back here, to `aggregate`.
        """

        async def aggregate(aggregation: AggregateRequest) -> Aggregate:
            result = await self._collect(aggregation, sampler)
            if result.aggregate is None:
                raise _NobodyAnswered
            if aggregation.work.makes_update:
                results.append(result)
            return result.aggregate

        context = self.assets.context(lambda: self._info(results[-1].participation if results else 1.0))
        return await execute(self._process.next(state, context), aggregate)

    def _finish_round(
        self, states: list[LearningState], measured: list[dict[str, Any]], results: list[RoundResult]
    ) -> None:
        before, transport = self.checkpoint, self._transport
        accepted = {name: round for result in results for name, round in result.accepted.items()}
        losses = [loss for one in measured if math.isfinite(loss := one.pop("train_loss", math.nan))]
        clipped = [name for one in measured for name in one.pop("clipped", [])]
        record = RoundRecord(
            round=before.round + 1,
            invited=sum(result.invited for result in results),
            updates=len(accepted),
            refused={name: why for result in results for name, why in result.refused.items()},
            clipped=clipped,
            train_loss=float(np.mean(losses)) if losses else None,
            measurements=_plain(measured[0] if len(measured) == 1 else {"clusters": measured}),
            **self._spending(),
        )
        fleet_size = len(before.accepted_rounds.keys() | accepted)
        self.anomaly_scores.close_round(record.round, fleet_size, self.task.training.buffer or 0)
        entry = LedgerRound(
            transport.identity,
            transport.cards,
            models=[state.model.digest for state in states],
            receipts=[receipt for result in results for receipt in result.receipts.values()],
            start=[state.model.digest for state in before.states],
        )
        self.recorder.finish_round(record, before.after(record, states, accepted), entry)
        self.trouble = ""
        if self.folder:
            self.folder.keep_round(record.round)

    def _has_stalled(self) -> bool:
        losses = [math.inf if loss is None else loss for loss in self.recorder.losses.values()]
        patience = self.task.training.patience
        if stalled := bool(patience and losses and len(losses) - 1 - losses.index(min(losses)) >= patience):
            log.info("Stopping early: the loss has not improved in %d evaluations.", patience)
        return stalled

    async def _standardize(self) -> None:
        signature = self.assets.bundle.signature
        if self._summation.spends_budget and self._prepared.test:  # which costs the devices nothing
            moments = feature_moments(self._prepared.test, signature)
        else:
            bounded = self.task.aggregation.for_moments(signature) if self._summation.sees_results else None
            result = await self._ask(FeatureMoments(), self.checkpoint.state.model, ClientSampler(), bounded)
            assert result.aggregate
            moments = result.aggregate.sums
        preprocessing = msgspec.structs.replace(
            self.assets.preprocessing, scaling=scaling_from(moments, signature)
        )
        self.recorder.assets = self.assets.with_preprocessing(preprocessing)
        self.commit(assets=self.assets.blobs, scaled=True)

    async def _place_devices(self) -> bool:
        """Put new devices in clusters. Returns whether there were any."""
        settings, placed = self.task.training, len(self.checkpoint.cluster_of)
        by_hardware = settings.clusters == "hardware"
        work = HardwareClass() if by_hardware else DataSketch(settings.learning_rate)
        # All sketches are of the first model, so that a late device's can be set beside the others.
        first = self._prepared.start(self._process)[1].model
        unplaced = ClientSampler(
            among=lambda name: name not in self.checkpoint.cluster_of, needs_quorum=False
        )
        while True:
            sampler = unplaced if self.checkpoint.cluster_of else ClientSampler()
            result = await self._ask(work, first, sampler, ByDevice())
            if result.aggregate:
                self.recorder.checkpoint = with_devices(
                    self.checkpoint, result.aggregate.measurements, by_hardware, settings.cluster_count
                )
            if result.invited < MAX_SURVEY:
                return len(self.checkpoint.cluster_of) > placed

    async def _evaluate(self) -> None:
        """Measure the model that devices really hold: on the test file, or else on the devices."""
        settings, round, more = self.task.training, self.checkpoint.round, {}
        if self._prepared.test is not None:
            metrics = self.assets.metrics(self.checkpoint.state.model.weights, self._prepared.test)
        elif self._summation.spends_budget:
            metrics, more = await self._noisy_metrics()
        else:
            sampler = ClientSampler(MAX_SURVEY if round >= settings.rounds else settings.devices_per_round)
            metrics = self.assets.trainer.metrics(await self._sum(Evaluate(), sampler))
        record = self.recorder.last or RoundRecord(round=round, **self._spending())  # the history was deleted
        more, privacy = record.measurements | more, self._summation.privacy_spent()
        self.recorder.record(
            msgspec.structs.replace(record, metrics=metrics, measurements=more, privacy=privacy)
        )

    async def _noisy_metrics(self) -> tuple[dict[str, float], dict[str, Any]]:
        """The mean over devices, each counting once; for errors, the geometric mean. Then their ranges."""
        try:
            scores = (await self._ask(Scores(), self.checkpoint.state.model, ClientSampler())).aggregate
        except BudgetSpent:
            return {}, {}
        assert scores
        self.commit()
        places = dict(zip(self.assets.bundle.metric_names, scores.sums.tolist(), strict=True))
        margin = 1.96 * scores.measurements["deviation"]
        ranges = {
            name: [float(f"{from_unit(name, at + side):.3g}") for side in (-margin, margin)]
            for name, at in places.items()
        }
        return {name: from_unit(name, at) for name, at in places.items()}, {"95% ranges of the noise": ranges}

    async def _measure_spread(self) -> None:
        """Where devices would have to download the model for this, only a round's worth do."""
        settings, metric = self.task.training, main_metric(self.assets.bundle.metric_names)
        size = settings.devices_per_round if settings.deliver_every == 0 else MAX_SURVEY
        counts = await self._sum(Score(metric), ClientSampler(size, needs_quorum=False))
        self.commit(polled=True, spread=Spread.of(metric, counts))

    async def _deliver(self) -> None:
        await self._offer_models()
        self.commit(delivered=True, rolled_back=False)

    async def _offer_models(self, earlier: set[Offer] | None = None) -> None:
        """A device that is in no cluster yet gets the largest one's model."""
        for model, sampler in self._clusters(ClientSampler(needs_quorum=False), unplaced=0):
            query = await self._query(AggregateRequest(model, StoreModel(), WeightedMean()), sampler)
            await deliver(self._transport, query, earlier)
        await self._transport.in_background()

    async def _sum(self, work: ClientWork, sampler: ClientSampler) -> np.ndarray:
        """Over all clusters, each with its own model."""
        total = np.zeros(work.sums_size(self.assets.bundle))
        for model, share in self._clusters(sampler):
            if aggregate := (await self._ask(work, model, share)).aggregate:
                total += aggregate.sums
        return total

    def _clusters(
        self, sampler: ClientSampler, unplaced: int | None = None
    ) -> list[tuple[Model, ClientSampler]]:
        models = (state.model for state in self.checkpoint.states)
        return list(zip(models, each_cluster(self.checkpoint, sampler, unplaced), strict=True))

    async def _ask(
        self, work: ClientWork, model: Model, sampler: ClientSampler, aggregator: Aggregator | None = None
    ) -> RoundResult:
        return await self._collect(AggregateRequest(model, work, aggregator or WeightedMean()), sampler)

    async def _collect(self, aggregation: AggregateRequest, sampler: ClientSampler) -> RoundResult:
        query = await self._query(aggregation, sampler)
        result = await collect(self._transport, query, self._summation, self._note_trouble)
        await self._transport.in_background()
        return result

    def _note_trouble(self, why: str) -> None:
        self.trouble = why

    async def _query(self, aggregation: AggregateRequest, sampler: ClientSampler) -> Query:
        await self._transport.in_background()  # the list of dropped devices is on disk
        sampler = replace(sampler, without=self.anomaly_scores.dropped())
        accepted = self.checkpoint.accepted_rounds
        return Query(self.task, self._info(), self.assets, aggregation, sampler, accepted, self.recorder.head)

    def _info(self, participation: float = 1.0) -> RoundInfo:
        """An evaluation counts as of the next round, and so draws the cohort that needs its model anyway."""
        adaptive = self._process.finalizer.adaptive
        return RoundInfo(self.checkpoint.round + 1, self.task.training.rounds, participation, adaptive)

    def _spending(self) -> dict[str, Any]:
        return vars(self._transport.cost) | {"privacy": self._summation.privacy_spent()}


def _summation_for(
    task: Task, process: LearningProcess, scores: AnomalyScores, folder: RunFolder | None, round: int
) -> Summation:
    if task.privacy.epsilon:
        return DpSum(task, process.aggregator, folder, round)
    if task.privacy.hides_updates:
        return PrivateSum(task, process.aggregator)
    if task.training.buffer:
        return BufferedSum(scores.screening, task.training.buffer)
    return PlainSum(scores.screening)


def _plain(measurements: dict[str, Any]) -> dict[str, Any]:
    """As they will stand in the history."""
    try:
        return msgspec.json.decode(msgspec.json.encode(measurements, enc_hook=lambda value: value.tolist()))
    except (AttributeError, TypeError):
        raise FedlingError(
            "An algorithm's measurements must be numbers, text, lists, dicts or arrays."
        ) from None
