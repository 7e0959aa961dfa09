"""What an operator sees of a coordinator. The coordinator only counts; another thread does the looking.

That thread takes no lock. It reads single values, or copies a collection in one step, so what it sees may be
a message out of date but never stalls a round.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..experiment.live import MAX_DEVICE_ROWS, DeviceRow, LiveStatus, RoundProgress
from ..experiment.redaction import redacted
from ..federated import StoreModel
from ..protocol import Traffic
from ..protocol.identity import WORKERS
from ..protocol.messages import Decline, Status
from ..protocol.node import Publish, Received
from .endpoint import VerifiedMessage
from .model_exchange import ModelExchange
from .node import NodeState, ServerNode
from .training import Training


@dataclass(slots=True)
class _DeviceStats:
    hardware: str = ""
    paused: bool = False
    traffic: Traffic = field(default_factory=Traffic)


class StatusCollector:
    """Counts each device's traffic, and describes the run for the dashboard's live files."""

    def __init__(self, training: Training, before: Iterable[DeviceRow] = ()) -> None:
        """`before` is what an earlier process saw in the same folder."""
        self._training, self._staying = training, False
        self._node: ServerNode[ModelExchange] | None = None  # None where devices are called, not messaged
        self._seen = {
            row.name: _DeviceStats(row.hardware, traffic=Traffic(row.up_bytes, row.down_bytes or 0))
            for row in before
            if row.up_bytes is not None and training.checkpoint.round
        }
        self._by_topic: dict[str, _DeviceStats] = {}
        self._revoked: Iterable[str] = ()
        self._ask_at_s = -math.inf

    def follow(self, node: ServerNode[ModelExchange], *, staying: bool) -> None:
        self._node, self._staying = node, staying

    def received(self, event: Received, incoming: VerifiedMessage | None) -> None:
        """Only a verified message opens an account, so strangers cannot fill the memory."""
        if (seen := self._by_topic.get(event.topic)) is None:
            if incoming is None or incoming.name in WORKERS or self._node is None:
                return
            seen = self._seen.setdefault(incoming.name, _DeviceStats())
            self._by_topic[event.topic] = self._by_topic[self._node.endpoint.topics.down(incoming.name)] = (
                seen
            )
        seen.traffic.count_up(event.topic, len(event.payload))
        if incoming and isinstance(message := incoming.message, Status | Decline):
            seen.paused = message.standing.paused
            seen.hardware = getattr(message, "hardware", "") or seen.hardware

    def sent(self, outbox: Iterable[Publish]) -> None:
        if (node := self._node) and node.now_s >= self._ask_at_s:  # only this thread may read revocations
            self._revoked, self._ask_at_s = node.endpoint.registry.revoked(), node.now_s + 1
        for publish in outbox:
            if seen := self._by_topic.get(publish.topic):
                seen.traffic.count_down(publish.topic, len(publish.payload))

    def live(self) -> LiveStatus:
        training, endpoint = self._training, self._node and self._node.endpoint
        rounds = training.task.training.rounds
        live = LiveStatus(
            state="staying" if self._staying else "running",
            rounds=rounds,
            progress=None if self._staying else self._progress(min(training.checkpoint.round + 1, rounds)),
            trouble=training.trouble,
            online=endpoint and len(endpoint.registry.online),
            joined=endpoint and len(self._seen),
            bytes=endpoint and Traffic(endpoint.traffic.up, endpoint.traffic.down),
        )
        return redacted(live, training.task.privacy)

    def devices(self) -> list[DeviceRow]:
        if self._training.task.privacy.hides_participants:  # even its bytes tell how often a device was drawn
            return []
        last_rounds, node = self._training.checkpoint.accepted_rounds, self._node
        if node is None and not self._seen:
            rounds = itertools.islice(last_rounds.items(), MAX_DEVICE_ROWS)
            return [DeviceRow(name, last_round=number) for name, number in rounds]
        states = dict.fromkeys(node.endpoint.registry.online.copy() if node else (), "online")
        for exchange in node.open_exchanges.copy() if node else ():
            states |= dict.fromkeys(exchange.result.awaited.copy(), "working")
        states |= dict.fromkeys(self._revoked, "revoked")
        return [
            DeviceRow(
                name,
                states.get(name) or ("paused" if seen.paused else "offline"),
                seen.hardware,
                seen.traffic.up,
                seen.traffic.down,
                last_rounds.get(name),
            )
            for name, seen in itertools.islice(self._seen.copy().items(), MAX_DEVICE_ROWS)
        ]

    def _progress(self, number: int) -> RoundProgress:
        node = self._node
        if not (exchanges := node.open_exchanges.copy() if node else []):
            if node and node.state is NodeState.WAITING:
                return RoundProgress(number, "waiting for devices")
            return RoundProgress(
                number, "finishing" if self._training.checkpoint.round >= number else "computing"
            )
        work, results = exchanges[-1].request.query.aggregation.work, [one.result for one in exchanges]
        doing = "training" if work.makes_update else "asking devices"
        return RoundProgress(
            number,
            "handing out the model" if isinstance(work, StoreModel) else doing,
            invited=sum(len(result.invited) for result in results),
            accepted=sum(len(result.accepted) for result in results),
            refused=sum(len(result.refused) for result in results),
        )
