"""One round of one peer: average with the neighbours, train, and publish.

It is CHOCO-SGD (Koloskova et al. 2019), with the coordinator's model publisher as compressor. A peer keeps
its weights at full precision, and moves them by the differences between *published* models. Neighbours thus
move by opposite amounts, and rounding never shifts the fleet's average.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from ...experiment import Prepared
from ...federated import Aggregate, Evaluate, FeatureMoments, LearningState, Order, RoundContext
from ...federated.assets import Assets
from ...federated.contribution import Contribution
from ...federated.upload import Upload
from ...federated.work import ClientWork
from ...foundation import FedlingError, Refusal, digest
from ...ledger.entries import Entry
from ...models.data import DataError, Scaling, Source, scaling_from
from ...quantization import Delta, Float32Codec, Model, RoundInfo
from ..client_update import DIVERGED, ClientTask, ClientUpdateFn, Declined, client_update
from ..hardware import hardware_class

SCALING_ROUNDS = 20  # in which peers also average their feature sums
_MOMENTS_FACTOR = 1024  # so that an average of counts stays above 1
# What peers must agree on. The rest of a task is each one's own choice.
_AGREED = (
    "the model",
    "the columns, classes or vocabulary",
    "[training] seed",
    "[compression] preset",
    "[gossip] run_name",
    "[gossip] neighbours",
    "[gossip] rewire_every",
)


class GossipPlan:
    """What all peers of a run have in common. Those of one process share it."""

    def __init__(self, prepared: Prepared, peers_here: int = 1) -> None:
        self.prepared, self.task, self.process = prepared, prepared.task, prepared.task.process()
        self.rounds = prepared.task.training.rounds
        self.fingerprint = prepared.fingerprint()
        self.run = digest(msgspec.msgpack.encode([self.fingerprint[key] for key in _AGREED]))
        self.assets, self.first = prepared.start(self.process, roomy=peers_here > 1)
        self.models = weakref.WeakValueDictionary[bytes, Model]()  # decoded ones, by digest
        self.checked = functools.lru_cache(32 * peers_here)(self._checked)

    def context(self, round: int) -> RoundContext:
        return self.assets.context(lambda: RoundInfo(round, self.rounds, 1.0))

    def scaling(self, state: LearningState) -> Scaling | None:
        if "moments" in state.own:
            with contextlib.suppress(FedlingError):  # no data has been heard of yet
                return scaling_from(state.own["moments"], self.assets.bundle.signature)
        return None

    def assets_for(self, state: LearningState) -> Assets:
        """With a peer's own scaling. They share their interpreters, and their blobs are the unscaled ones."""
        if (scaling := self.scaling(state)) is None:
            return self.assets
        assets = copy.copy(self.assets)
        vars(assets)["preprocessing"] = msgspec.structs.replace(self.assets.preprocessing, scaling=scaling)
        return assets

    def _checked(self, packed: bytes, key: bytes) -> Entry:
        entry = Entry.unpacked(packed)
        entry.check(key, self.run)
        if len(entry.models) != 1:
            raise Refusal("its entry names no single model")
        return entry


@dataclass(frozen=True)
class NeighbourModel:
    """What a neighbour has published."""

    round: int
    model: Model
    moments: np.ndarray | None = None


@dataclass(frozen=True)
class LocalRound:
    """What one round has made of a peer's model."""

    state: LearningState
    examples: int = 0  # that it trained on
    train_loss: float | None = None
    declined: str = ""  # why it did not train, in a round for training
    clipped: tuple[str, ...] = ()


class Learner:
    """A peer's learning, apart from its messages."""

    def __init__(
        self, name: str, plan: GossipPlan, data: Source, update_fn: ClientUpdateFn = client_update
    ) -> None:
        self._name, self._plan, self._data, self._update_fn = name, plan, data, update_fn
        self._hardware = hardware_class()
        self.pause: str | None = None  # why its policy allows no training now

    def first_state(self) -> LearningState:
        plan, state = self._plan, self._plan.first
        if not plan.task.data.standardize:
            return state
        own = self._work(FeatureMoments(), state, state.weights, 0)
        size = FeatureMoments().sums_size(plan.assets.bundle)
        return state.with_own(
            moments=np.zeros(size) if isinstance(own, Declined) else _MOMENTS_FACTOR * own.sums
        )

    def step(self, state: LearningState, round: int, theirs: Mapping[str, NeighbourModel]) -> LocalRound:
        plan = self._plan
        if round <= SCALING_ROUNDS:
            state = self._with_moments(state, theirs)
        towards = self._towards(state, theirs)
        update = towards.update * np.float32(len(theirs) / (len(theirs) + 1))  # pyright: ignore[reportOptionalOperand]
        learned = LocalRound(state, clipped=tuple(towards.measurements.get("clipped", ())))
        if round <= plan.task.gossip.training_rounds(plan.rounds):
            work = plan.process.client_work.scheduled(plan.process.client_schedule.factor(round, plan.rounds))
            own = Declined(f"it paused, as {self.pause}") if self.pause else None
            own = own or self._work(work, state, state.weights + update, round)
            if isinstance(own, Declined):
                learned = replace(learned, declined=own.reason)
            else:
                assert own.update is not None and own.state_update is not None
                update = update + np.append(own.update.values, own.state_update)
                loss = float(own.sums[0] / max(own.sums[1], 1))
                learned = replace(learned, examples=own.examples, train_loss=loss)
        return self._published(learned, replace(towards, update=update), round)

    def catch_up(self, state: LearningState, round: int, theirs: Mapping[str, NeighbourModel]) -> LocalRound:
        """Take the neighbours' place in the run. Its own weights are too old to count."""
        fresh = msgspec.structs.replace(state, weights=state.model.weights, aggregator={}, distributor={})
        learned = LocalRound(self._with_moments(fresh, theirs, own=False))
        learned = self._published(learned, replace(self._towards(fresh, theirs), state={}), round)
        # That leap says nothing of how finely to publish, so the steps start from the next round's movement.
        small = {key: 0.01 * value for key, value in learned.state.distributor.items()}
        return replace(learned, state=msgspec.structs.replace(learned.state, distributor=small))

    def evaluate(self, state: LearningState) -> np.ndarray:
        """The sums of the metrics on its own held-out rows."""
        own = self._work(Evaluate(), state, state.model.weights, 0)
        return np.zeros(self._plan.assets.bundle.sums_size) if isinstance(own, Declined) else own.sums

    def _towards(self, state: LearningState, theirs: Mapping[str, NeighbourModel]) -> Aggregate:
        """The rule's verdict on the differences from this peer's published model to its neighbours'."""
        layout, own = self._plan.assets.basis.layout, state.model.weights
        if not theirs:
            return Aggregate(0, np.zeros(2), np.zeros_like(own), state.aggregator)
        accumulator = self._plan.process.aggregator.zero(state.aggregator, layout)
        for name, one in sorted(theirs.items()):
            change, of_state = np.split(one.model.weights - own, [layout.size])
            accumulator.accumulate(name, Contribution(1, np.zeros(2), Delta.dense(change), of_state, 1))
        return accumulator.report()

    def _published(self, learned: LocalRound, aggregate: Aggregate, round: int) -> LocalRound:
        try:
            state, _ = self._plan.process.finalize(learned.state, aggregate, self._plan.context(round))
        except FedlingError:
            return LocalRound(learned.state, declined=DIVERGED)
        return replace(learned, state=state)

    def _with_moments(
        self, state: LearningState, theirs: Mapping[str, NeighbourModel], *, own: bool = True
    ) -> LearningState:
        known = {name: one.moments for name, one in theirs.items() if one.moments is not None}
        if "moments" not in state.own or not known:
            return state
        known |= {self._name: state.own["moments"]} if own else {}
        plan = self._plan
        total = plan.task.aggregation.for_moments(plan.assets.bundle.signature).zero(
            {}, plan.assets.basis.layout
        )
        for name, moments in known.items():
            total.accumulate(name, Contribution(1, moments))
        return state.with_own(moments=total.report().sums / len(known))

    def _work(
        self, work: ClientWork, state: LearningState, weights: np.ndarray, round: int
    ) -> Contribution | Declined:
        plan, assets = self._plan, self._plan.assets_for(state)
        order = Order(work, Upload(Float32Codec()), plan.task.training.seed)  # pyright: ignore[reportArgumentType]
        try:
            examples = self._data.read(assets.preprocessing.schema, assets.bundle.signature)
            client_task = ClientTask(self._name, round, order, weights, examples, self._hardware)
            if isinstance(worked := self._update_fn(client_task, assets), Declined):
                return worked
            return order.decode_result(worked.coded, assets.bundle, assets.basis.layout)
        except (DataError, Refusal) as error:
            return Declined(str(error).rstrip("."))
