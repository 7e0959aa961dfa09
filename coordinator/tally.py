"""Adding up one exchange's answers. The coordinator and its workers do it alike."""

from dataclasses import dataclass

from ..federated import Accumulator, Order, layout_of
from ..foundation import Refusal
from ..models.bundle import Bundle
from ..protocol import Identity, frames
from ..protocol.messages import Decline
from ..protocol.refusal_log import printable
from .switchboard import Heard


@dataclass
class Tally:
    identity: Identity
    epoch: bytes
    exchange: int
    order: Order
    bundle: Bundle
    accumulator: Accumulator

    def __post_init__(self) -> None:
        self.layout = layout_of(self.bundle)
        self.max_result_bytes = self.order.max_result_bytes(self.bundle)

    def take(self, heard: Heard) -> str | None:
        """Add a device's answer to the sum, or say why not."""
        if isinstance(heard.message, Decline):
            return printable(heard.message.reason) or "it declined"
        try:
            contribution = self.order.decode_result(self.unseal(heard), self.bundle, self.layout)
            self.accumulator.accumulate(heard.name, contribution)
        except Refusal as refusal:
            return str(refusal)
        return None

    def unseal(self, heard: Heard) -> bytes:
        if len(heard.parts) != 1:
            raise Refusal("its update is empty")
        context = frames.seal_context(self.identity.broker.topics.up(heard.name), self.epoch, self.exchange)
        return self.identity.keys.unseal(heard.parts[0], context)
