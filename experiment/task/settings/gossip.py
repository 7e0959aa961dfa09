"""[gossip]: peers without a coordinator."""

from typing import Annotated

from msgspec import Meta

from .table import Table, Whole

MAX_PEERS = 3000  # one message lists the heads of all their chains


class GossipSettings(Table, frozen=True, kw_only=True):
    """The [gossip] table: the peers' graph, the closing rounds, and the faults to simulate."""

    run_name: Annotated[str, Meta(max_length=200)] = ""
    neighbours: Annotated[int, Meta(ge=2, le=32, multiple_of=2)] = 4
    rewire_every: Whole = 10
    closing_rounds: Annotated[int, Meta(ge=0, le=10_000_000)] | None = None
    brokers: Annotated[int, Meta(ge=1, le=8)] = 1
    lost_brokers: Annotated[int, Meta(ge=0, le=7)] = 0
    lost_peers: Annotated[float, Meta(ge=0, le=0.5)] = 0.0
    late_peers: Annotated[float, Meta(ge=0, le=0.5)] = 0.0

    def __post_init__(self) -> None:
        if self.lost_brokers >= self.brokers:
            raise ValueError("lost_brokers would leave no broker. Raise brokers")

    def training_rounds(self, rounds: int) -> int:
        """In the rest, peers only average, so that they end on nearly one model."""
        closing = (
            min(max(rounds // 12, 2), 8, rounds // 2) if self.closing_rounds is None else self.closing_rounds
        )
        return max(rounds - closing, 1)
