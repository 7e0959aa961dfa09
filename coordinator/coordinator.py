"""The transport over signed messages, which runs a `Training` on real or virtual devices."""

import logging
import math
from collections.abc import Collection, Iterator, Sequence, Set
from dataclasses import replace

from ..foundation import FedlingError
from ..privacy.secagg_messages import Authenticator
from ..protocol import Identity
from ..protocol.node import Action, Event, Publish, Received, Write
from ..protocol.peer_certificates import PeerCertificates
from ..quantization import PatchHistory
from .budget import ByteBudget
from .client_registry import Revoked
from .endpoint import VerifiedMessage
from .model_exchange import ModelExchange
from .node import QUIET_WAIT_S, NodeState, ServerNode, Wait
from .status import StatusCollector
from .training import Training
from .transport import ExchangeResult, Request

log = logging.getLogger(__name__)

SETTLE_S = 1.5  # devices that start together all get into the first draw
MAX_SETTLE_S = 15.0
MAX_DEADLINE_GROWTH = 16


class Coordinator(ServerNode[ModelExchange]):
    """The node that leads a run's devices. Its public coroutines are those of `Transport`."""

    def __init__(
        self,
        training: Training,
        identity: Identity,
        fleet_size: int | None = None,
        revoked: Revoked = frozenset,
        status: StatusCollector | None = None,
        *,
        stay: bool = False,
    ) -> None:
        """`fleet_size` is that of a simulated fleet. With `stay` it only hands out the model, for ever."""
        settings, start = training.task.training, training.checkpoint
        self._whole_fleet = fleet_size or settings.wait_for_devices
        devices = max(self._whole_fleet or 0, len(start.accepted_rounds), settings.devices_per_round)
        super().__init__(identity, revoked, start.run, training.stored_cost, devices)
        self.training, self.fleet_size, self._stay = training, fleet_size, stay
        self.authenticator: Authenticator | None = PeerCertificates(identity)
        self.members, self.cards = self.endpoint.registry.members, self.endpoint.cards
        self._history = PatchHistory(training.assets.basis)
        self._budget = ByteBudget(training.task.compression, training.assets, training.folder)
        self._deadline_growth = 1
        self._joins = self._joins_seen = 0
        self._last_join_s = self._enough_since_s = math.inf
        self.status = status or StatusCollector(training)
        self.status.follow(self, staying=stay)

    async def lead(self) -> None:
        await (self.training.stay(self) if self._stay else self.training.run(self))

    def handle(self, event: Event, now_s: float) -> list[Action]:
        actions = super().handle(event, now_s)
        if outbox := [action for action in actions if isinstance(action, Publish)]:
            self.status.sent(outbox)
            if self._budget.is_unsaved:  # bytes are on disk before they are spent
                return [Write(self._budget.save), *actions]
        return actions

    async def available(self, at_least: int, without: Set[str], including: Collection[str]) -> Sequence[str]:
        await self._in_foreground()
        registry, say_at_s = self.endpoint.registry, self.now_s + QUIET_WAIT_S
        while True:
            online = registry.present() - without if without else registry.present()
            able = self._budget.able(online, self.now_s)
            absent = next((name for name in including if name not in able), None)
            if len(able) >= at_least and not absent:
                say_at_s, look_at_s = math.inf, self._settled_at_s()
                if self.now_s >= look_at_s:
                    return sorted(able)
            elif absent and len(online) >= (self.fleet_size or math.inf):
                raise FedlingError(
                    f"[privacy] key_holder names {absent!r}, which is none of the {len(online)} devices."
                )
            else:
                if self.now_s >= say_at_s:
                    say_at_s = math.inf
                    _say_waiting(at_least, absent, len(online), len(able))
                look_at_s = min(self._budget.next_hour_s(self.now_s), say_at_s)
            await Wait(
                NodeState.WAITING,
                lambda joins=self._joins: self._joins > joins and len(registry.online) >= at_least,
                look_at_s,
            )

    async def exchange(self, request: Request) -> ExchangeResult:
        """`Device.handle` takes each invitation, and `ModelExchange.hear` each answer."""
        result = await self.start(request)
        await Wait(NodeState.EXCHANGING, lambda: all(one.result is not result for one in self.open_exchanges))
        return result

    async def start(self, request: Request) -> ExchangeResult:
        await self._in_foreground()
        query, online = request.query, self.endpoint.registry.present()
        if not (cohort := [name for name in request.cohort if name in online]):
            return ExchangeResult()
        # A device does one thing at a time, so a poll or a delivery ends FedBuff's work in hand.
        if request.draw is None or any(
            not one.result.awaited.isdisjoint(cohort) for one in self.open_exchanges
        ):
            for exchange in list(self.open_exchanges):
                self._close(exchange, cancelled=True)
        self._history.advance(query.aggregation.model, self._held_models())
        number = self._next_number()
        self._budget.begin(number if request.draw is None else (query.info.round, request.draw))
        deadline_s = query.task.training.deadline_s * self._deadline_growth
        request = replace(request, cohort=cohort)
        return self._open(
            ModelExchange(self.endpoint, number, request, self.now_s, deadline_s, self._history, self._budget)
        )

    async def next_change(self, until_s: float = math.inf) -> None:
        await self._in_foreground()
        awaited = self._awaited()
        state = NodeState.EXCHANGING if awaited else NodeState.WAITING
        await Wait(state, lambda: self._joins > self._joins_seen or self._awaited() < awaited, until_s)
        self._joins_seen = self._joins

    def _awaited(self) -> int:
        return sum(len(exchange.result.awaited) for exchange in self.open_exchanges)

    def _settled_at_s(self) -> float:
        self._enough_since_s = min(self._enough_since_s, self.now_s)
        if self.exchanges or len(self.endpoint.registry.online) >= (self._whole_fleet or math.inf):
            return -math.inf
        return min(self._last_join_s + SETTLE_S, self._enough_since_s + MAX_SETTLE_S)

    def _held_models(self) -> Iterator[bytes]:
        """Those that devices hold, or will once they have answered."""
        yield from (member.model for member in self.members.values())
        yield from (one.request.query.aggregation.model.digest for one in self.open_exchanges)

    def _receive(self, event: Received) -> VerifiedMessage | None:
        online = len(self.endpoint.registry.online)
        self.status.received(event, incoming := super()._receive(event))
        if len(self.endpoint.registry.online) > online:
            self._joins, self._last_join_s = self._joins + 1, self.now_s
        return incoming

    def _close(self, exchange: ModelExchange, *, cancelled: bool = False) -> None:
        if self.now_s >= exchange.deadline_at_s and len(exchange.result.accepted) < exchange.request.quorum:
            self._deadline_growth = min(2 * self._deadline_growth, MAX_DEADLINE_GROWTH)
        super()._close(exchange, cancelled=cancelled)


def _say_waiting(needed: int, key_holder: str | None, online: int, able: int) -> None:
    wanted = f"the key's holder, {key_holder!r}" if key_holder else f"{needed} devices"
    spent = f", but {online - able} have spent the day's budget" if able < online else ""
    log.info("Waiting for %s; %d online%s.", wanted, online, spent)
