"""Adding up one exchange's answers. The coordinator and its workers do it alike."""

from collections.abc import Callable
from dataclasses import dataclass

from ..federated import Contribution, Order, layout_of
from ..foundation import Refusal
from ..ledger.entries import Credit, Proof, Receipt
from ..models.bundle import Bundle
from ..protocol import Identity, frames
from ..protocol.messages import Decline
from ..protocol.refusal_log import printable
from .endpoint import VerifiedMessage


def receipt_for(incoming: VerifiedMessage, epoch: bytes, exchange: int, examples: int = 0) -> Receipt:
    assert incoming.signed
    proof = Proof(epoch, exchange, incoming.signed.signature)
    return Receipt(Credit(incoming.name, incoming.signed.body_hash, examples, proof), incoming.key)


def unsealed(incoming: VerifiedMessage, identity: Identity, epoch: bytes, exchange: int) -> bytes:
    if len(incoming.parts) != 1:
        raise Refusal("its update is empty")
    context = frames.seal_context(identity.broker.topics.up(incoming.name), epoch, exchange)
    return identity.keys.unseal(incoming.parts[0], context)


@dataclass
class ReplyAccumulator:
    """Unseals, decodes and checks each reply to one order, and passes it to `accumulate`."""

    identity: Identity
    epoch: bytes  # the coordinator's nonce for this start of its process; see `Announce`
    exchange: int
    order: Order
    bundle: Bundle
    accumulate: Callable[[str, Contribution], None]

    def __post_init__(self) -> None:
        self.layout = layout_of(self.bundle)
        self.max_result_bytes = self.order.max_result_bytes(self.bundle)
        self.receipts: dict[str, Receipt] = {}  # of the updates that were added, for the ledger

    def take(self, incoming: VerifiedMessage) -> str | None:
        """Add a device's answer to the sum, or say why not."""
        if isinstance(incoming.message, Decline):
            return printable(incoming.message.reason) or "it declined"
        try:
            contribution = self.order.decode_result(self.unseal(incoming), self.bundle, self.layout)
            self.accumulate(incoming.name, contribution)
        except Refusal as refusal:
            return str(refusal)
        if self.order.work.makes_update:
            self.receipts[incoming.name] = receipt_for(
                incoming, self.epoch, self.exchange, contribution.examples
            )
        return None

    def unseal(self, incoming: VerifiedMessage) -> bytes:
        return unsealed(incoming, self.identity, self.epoch, self.exchange)
