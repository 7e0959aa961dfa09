"""The run as one federated computation: scale the features, then train, commit and evaluate each round."""

import contextlib
import logging
import math
from collections.abc import Callable, Generator, Mapping
from typing import Any, cast

import msgspec
import numpy as np

from ..experiment.preparation import Prepared
from ..experiment.run_folder import RoundRecord, RunFolder
from ..federated import (
    Accumulator,
    Aggregate,
    AggregateRequest,
    Aggregator,
    ClientWork,
    Evaluate,
    FeatureMoments,
    LearningProcess,
    Order,
    StoreModel,
    WeightedMean,
    federated_aggregate,
    federated_broadcast,
    federated_map,
    federated_value,
)
from ..federated.assets import Assets
from ..federated.clustering import ByDevice, DataSketch, HardwareClass
from ..federated.private.dp_mean import Scores
from ..federated.spread import Spread, from_unit, main_metric
from ..federated.work import Score
from ..foundation import FedlingError
from ..models.data import feature_moments, scaling_from
from ..privacy.release import BudgetSpent
from ..protocol import Identity
from ..protocol.messages import Card
from ..protocol.peer_certificates import PeerCertificates
from ..quantization import Model, RoundInfo
from .anomaly_scores import AnomalyScores
from .beginning import first_checkpoint
from .clusters import each_cluster, with_devices
from .ledger_writer import LedgerWriter
from .private_sum import Guardian
from .transport import MAX_SURVEY, Audience, ClientSampler, ExchangeResult, NobodyAnswered, Request, RunCost

log = logging.getLogger(__name__)

MAX_DEFAULT_EVALUATIONS = 50
MAX_HELD_UPDATES = 64
PILOT_DEVICES = 24  # that go first where a cohort is larger
PLACING_ROUNDS = 10  # between looks for devices that are in no cluster yet

# Told of each finished round. Returning True ends the run there.
OnRound = Callable[[RoundRecord], bool | None]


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
        self.task = prepared.task
        self.settings = prepared.task.training
        self.folder = folder
        self._stay = stay
        self._prepared, self._process, self._on_round = prepared, process, on_round
        self._participation = 1.0
        self._whom = ClientSampler(Audience.DRAW, self.settings.devices_per_round)
        self._outcomes: list[tuple[ClientWork, ExchangeResult]] = []  # since the last round

        stored = folder.resume(fingerprint) if folder else None
        self.checkpoint = stored or first_checkpoint(prepared, process, fingerprint)
        self.assets = Assets(self.checkpoint.assets)
        if stored:
            self.checkpoint = stored.with_models(lambda model: model.restored(self.assets.basis))
        self._setting = self.assets.setting(self._pace)
        self._is_private = self.task.privacy.hides_participants
        self._guardian = (
            Guardian(self.task, process.aggregator, folder, self.checkpoint.round)
            if self.task.privacy.is_on
            else None
        )
        self.ledger = LedgerWriter(folder, self.checkpoint.head, anonymous=self._is_private)
        self.anomaly_scores = AnomalyScores(
            self.task.aggregation, folder and folder.path, self.checkpoint.round
        )
        history = folder.history() if folder else []
        self.last_record = next((record for record in history if record.round == self.checkpoint.round), None)
        self._losses = [record.metrics.get("loss") for record in history if record.metrics]
        self._calls = self._all_calls()

    def sign_as(self, identity: Identity, cards: Mapping[bytes, Card]) -> None:
        """For a driver that reaches devices by messages."""
        self.ledger.sign_as(identity, cards)
        if self._guardian:
            self._guardian.authenticator = PeerCertificates(identity)

    def open(self, call: Request, participation: float) -> tuple[Order, Accumulator]:
        """Both halves of a call's aggregator, for one attempt at it."""
        if call.script:
            return call.script.order, cast(Accumulator, call.script)
        collect, layout = call.collect, self.assets.basis.layout
        accumulator = collect.aggregator.zero(collect.state, layout)
        if collect.work.makes_update:
            self._participation, accumulator = (
                participation,
                self.anomaly_scores.screening(accumulator, layout, collect.model),
            )
        upload = collect.aggregator.upload(collect.state, layout, self._pace())
        return collect.order(self.settings.seed, upload), accumulator

    def needs_pilot(self, accumulator: Accumulator, devices: int) -> bool:
        """Whether a few devices should go first, so that the aggregator need not hold every update."""
        holds_once = not (accumulator.streams or self.task.aggregation.is_robust or self._guardian)
        return holds_once and devices > MAX_HELD_UPDATES

    def advance(self, outcome: ExchangeResult | None) -> Request | None:
        """Run on to the next exchange, or to the end."""
        try:
            return self._calls.send(outcome) if outcome else next(self._calls)
        except StopIteration:
            return None

    def _all_calls(self) -> Generator[Request, ExchangeResult, None]:
        computation, answer = self._run(), None
        while True:
            try:
                collect = (
                    computation.throw(answer) if isinstance(answer, Exception) else computation.send(answer)
                )
            except StopIteration:
                return
            if not isinstance(collect, AggregateRequest):
                raise FedlingError("An algorithm may await only Fedling's federated operators.")
            try:
                answer = (yield from self._calls_for(collect)) or NobodyAnswered()
            except BudgetSpent as spent:
                answer = spent

    def _calls_for(self, collect: AggregateRequest) -> Generator[Request, ExchangeResult, Aggregate | None]:
        # An evaluation draws the next round's cohort, which needs that model in any case.
        number, accepted_rounds = self.checkpoint.round + 1, self.checkpoint.accepted_rounds
        head, dropped = self.ledger.head, self.anomaly_scores.dropped()
        call = Request(number, collect, self.assets, self._whom, accepted_rounds, head, dropped)
        if self._guardian and not isinstance(collect.work, StoreModel):
            guarded = yield from self._guardian.conduct(call)
            outcome, aggregate = guarded.outcome, guarded.aggregate
            if collect.work.makes_update:
                self._participation = guarded.participation
        else:
            outcome = yield call
            aggregate = outcome.accumulator.report() if outcome.accumulator else None
        self._outcomes.append((collect.work, outcome))
        return aggregate

    def commit(self, spent: RunCost | None = None, **changes: object) -> None:
        spent = spent or (self._outcomes[-1][1].spent if self._outcomes else None)
        self.checkpoint = msgspec.structs.replace(
            self.checkpoint,
            privacy=self._guardian and self._guardian.spent(),
            **(vars(spent) if spent else {}),
            **changes,
        )
        if self.folder:
            self.folder.commit(self.checkpoint.with_models(lambda model: model.slimmed(self.assets.basis)))

    async def _run(self) -> None:
        settings = self.settings
        while self._stay:  # with clusters, each gets its turn
            await self._deliver(Audience.NEWCOMERS)
        if self.checkpoint.rolled_back and settings.deliver_every != 0:
            await self._deliver(Audience.ALL)
        if self.task.data.standardize and not self.checkpoint.scaled:
            await self._standardize()
        every = settings.evaluate_every or math.ceil(settings.rounds / MAX_DEFAULT_EVALUATIONS)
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
            is_free = self._prepared.test is not None or not self._is_private
            if (is_free and self.checkpoint.round % every == 0) or self.checkpoint.round == settings.rounds:
                await self._evaluate()
            if self._on_round and self.last_record and self._on_round(self.last_record):
                break
            if settings.deliver_every and self.checkpoint.round % settings.deliver_every == 0:
                await self._deliver(Audience.ALL)
        if self.last_record is None or not self.last_record.metrics:
            await self._evaluate()
        if not self.checkpoint.delivered and settings.deliver_every != 0:
            await self._deliver(Audience.ALL)
        if not (self.checkpoint.polled or self._is_private):
            await self._measure_spread()

    def _has_stalled(self) -> bool:
        losses = [math.inf if loss is None else loss for loss in self._losses]
        patience = self.settings.patience
        if stalled := bool(patience and losses and len(losses) - 1 - losses.index(min(losses)) >= patience):
            log.info("Stopping early: the loss has not improved in %d evaluations.", patience)
        return stalled

    async def _deliver(self, audience: Audience) -> None:
        await self._sum(StoreModel(), audience)
        if audience is Audience.ALL:
            self.commit(delivered=True, rolled_back=False)
        self._outcomes = self._outcomes[-1:]

    async def _standardize(self) -> None:
        model, signature = self.checkpoint.state.model, self.assets.bundle.signature
        if self._is_private and self._prepared.test:  # which costs the devices nothing
            moments = feature_moments(self._prepared.test, signature)
        else:
            aggregator = WeightedMean() if self._guardian else self.task.aggregation.for_moments(signature)
            moments = (
                await self._ask(FeatureMoments(), model, ClientSampler(Audience.DRAW), aggregator)
            ).sums
        scaling = scaling_from(moments, signature)
        self.assets = self.assets.with_preprocessing(
            msgspec.structs.replace(self.assets.preprocessing, scaling=scaling)
        )
        self.commit(assets=self.assets.blobs, scaled=True)

    async def _place_devices(self) -> None:
        """All sketches are of the first model, so that a late device's can be set beside the others."""
        by_hardware = self.settings.clusters == "hardware"
        first = first_checkpoint(self._prepared, self._process, {}).state.model
        work = HardwareClass() if by_hardware else DataSketch(self.settings.learning_rate)
        with contextlib.suppress(NobodyAnswered):
            while True:
                whom = ClientSampler(Audience.DRAW)
                if self.checkpoint.cluster_of:
                    whom = ClientSampler(
                        Audience.POLL, among=lambda name: name not in self.checkpoint.cluster_of
                    )
                sketches = (await self._ask(work, first, whom, ByDevice())).measurements
                self.checkpoint = with_devices(
                    self.checkpoint, sketches, by_hardware, self.settings.cluster_count
                )
                if self._outcomes[-1][1].invited < MAX_SURVEY:
                    break

    async def _train_one_round(self) -> None:
        states, measured, number = list(self.checkpoint.states), [], self.checkpoint.round + 1
        while not measured:
            for cluster, whom in enumerate(
                each_cluster(self.checkpoint, Audience.DRAW, self.settings.devices_per_round)
            ):
                self._whom = whom
                with contextlib.suppress(NobodyAnswered):
                    states[cluster], measurements = await self._process.next(states[cluster], self._setting)
                    measured.append(measurements)
            if not measured:  # all who are online are in no cluster, or are gone
                await self._place_devices()
        self._finish_round(number, states, measured)

    def _finish_round(self, number: int, states: list[Any], measured: list[dict[str, Any]]) -> None:
        trained = [outcome for work, outcome in self._outcomes if work.makes_update]
        accepted = {name: round for outcome in trained for name, round in outcome.accepted.items()}
        losses = [loss for one in measured if math.isfinite(loss := one.pop("train_loss", math.nan))]
        clipped = [name for one in measured for name in one.pop("clipped", [])]
        self._note(
            RoundRecord(
                round=number,
                invited=sum(outcome.invited for outcome in trained),
                updates=len(accepted),
                refused={name: why for outcome in trained for name, why in outcome.refused.items()},
                clipped=clipped,
                train_loss=float(np.mean(losses)) if losses else None,
                measurements=_plain(measured[0] if len(measured) == 1 else {"clusters": measured}),
                **self._spending(),
            )
        )
        receipts = (receipt for outcome in trained for receipt in outcome.receipts.values())
        self.anomaly_scores.close_round(
            number, len(self.checkpoint.accepted_rounds.keys() | accepted), self.settings.buffer or 0
        )
        self.commit(
            round=number,
            head=self.ledger.record(self.checkpoint, (state.model.digest for state in states), receipts),
            states=states,
            delivered=False,
            polled=False,
            updates=self.checkpoint.updates + len(accepted),
            accepted_rounds={} if self._is_private else self.checkpoint.accepted_rounds | accepted,
        )
        self._outcomes = []
        if self.folder:
            self.folder.keep_round(number)

    async def _evaluate(self) -> None:
        """Measure the model that devices really hold: on the test file, or else on the devices."""
        trainer, test, checkpoint = self.assets.trainer, self._prepared.test, self.checkpoint
        more = {}
        if test is not None:
            metrics = trainer.metrics(
                trainer.evaluate(checkpoint.state.model.weights, self.assets.preprocessing.scaled(test))
            )
        elif self._is_private:
            metrics, more = await self._noisy_metrics()
        else:
            size = MAX_SURVEY if checkpoint.round >= self.settings.rounds else self.settings.devices_per_round
            metrics = trainer.metrics(await self._sum(Evaluate(), Audience.DRAW, size))
        record = self.last_record or RoundRecord(
            round=checkpoint.round, **self._spending()
        )  # the history was deleted
        self._note(msgspec.structs.replace(record, metrics=metrics, measurements=record.measurements | more))
        self._losses.append(self.last_record and self.last_record.metrics.get("loss"))

    async def _noisy_metrics(self) -> tuple[dict[str, float], dict[str, Any]]:
        """The mean over devices, each counting once; for errors, the geometric mean. Then their ranges."""
        try:
            scores = await self._ask(
                Scores(), self.checkpoint.state.model, ClientSampler(Audience.DRAW), WeightedMean()
            )
        except BudgetSpent:
            return {}, {}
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
        size = self.settings.devices_per_round if self.settings.deliver_every == 0 else MAX_SURVEY
        metric = main_metric(self.assets.bundle.metric_names)
        self.commit(
            polled=True, spread=Spread.of(metric, await self._sum(Score(metric), Audience.POLL, size))
        )

    async def _sum(self, work: ClientWork, audience: Audience, size: int = MAX_SURVEY) -> np.ndarray:
        """Over all clusters, each with its own model."""
        total = np.zeros(work.sums_size(self.assets.bundle))
        for state, whom in zip(
            self.checkpoint.states, each_cluster(self.checkpoint, audience, size), strict=True
        ):
            with contextlib.suppress(NobodyAnswered):
                total += (await self._ask(work, state.model, whom, WeightedMean())).sums
        return total

    async def _ask(
        self, work: ClientWork, model: Model, whom: ClientSampler, aggregator: Aggregator
    ) -> Aggregate:
        self._whom = whom
        results = federated_map(work, federated_broadcast(federated_value(model)))
        return (await federated_aggregate(results, aggregator)).value

    def _spending(self) -> dict[str, Any]:
        source = self._outcomes[-1][1].spent if self._outcomes else self.checkpoint
        return {key: getattr(source, key) for key in ("bytes", "first_download_bytes", "elapsed_s")}

    def _note(self, record: RoundRecord) -> None:
        self.last_record = record = self._guardian.published(record) if self._guardian else record
        if self.folder:
            self.folder.record(record)

    def _pace(self) -> RoundInfo:
        adaptive = self._process.finalizer.adaptive
        return RoundInfo(self.checkpoint.round + 1, self.settings.rounds, self._participation, adaptive)


def _plain(measurements: dict[str, Any]) -> dict[str, Any]:
    """As they will stand in the history."""
    try:
        return msgspec.json.decode(msgspec.json.encode(measurements, enc_hook=lambda value: value.tolist()))
    except (AttributeError, TypeError):
        raise FedlingError(
            "An algorithm's measurements must be numbers, text, lists, dicts or arrays."
        ) from None
