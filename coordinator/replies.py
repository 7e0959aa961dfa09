"""Adding up one exchange's answers. The coordinator and its workers do it alike."""

from dataclasses import dataclass

from ..federated import Accumulator, Order, layout_of
from ..foundation import Refusal
from ..ledger.entries import Credit, Proof, Receipt
from ..models.bundle import Bundle
from ..protocol import Identity, frames
from ..protocol.messages import Decline
from ..protocol.refusal_log import printable
from .endpoint import Heard


def receipt_for(heard: Heard, epoch: bytes, exchange: int, examples: int = 0) -> Receipt:
    if not (heard.signed and heard.signed.pledged):
        return Receipt.unsigned(heard.name, b"".join(heard.parts), examples)
    proof = Proof(epoch, exchange, heard.signed.signature)
    return Receipt(Credit(heard.name, heard.signed.pledged, examples, proof), heard.key)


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
        self.receipts: dict[str, Receipt] = {}  # of the updates that were added, for the ledger

    def take(self, heard: Heard) -> str | None:
        """Add a device's answer to the sum, or say why not."""
        if isinstance(heard.message, Decline):
            return printable(heard.message.reason) or "it declined"
        try:
            contribution = self.order.decode_result(self.unseal(heard), self.bundle, self.layout)
            self.accumulator.accumulate(heard.name, contribution)
        except Refusal as refusal:
            return str(refusal)
        if self.order.work.makes_update:
            self.receipts[heard.name] = self.receipt(heard, contribution.examples)
        return None

    def receipt(self, heard: Heard, examples: int) -> Receipt:
        return receipt_for(heard, self.epoch, self.exchange, examples)

    def unseal(self, heard: Heard) -> bytes:
        if len(heard.parts) != 1:
            raise Refusal("its update is empty")
        context = frames.seal_context(self.identity.broker.topics.up(heard.name), self.epoch, self.exchange)
        return self.identity.keys.unseal(heard.parts[0], context)
