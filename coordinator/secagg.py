"""The exchanges that add up a cohort's integer vectors: by secure aggregation, encrypted, or in the clear."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, TypeVar

from ..federated import Order
from ..federated.private.dp_mean import DpMean
from ..federated.private.spec import ProtocolStep, SumProtocol, terms_of
from ..privacy import ModularVector, VectorShape
from ..privacy.encrypted_sum import MAX_CIPHERTEXT_BYTES, MAX_KEY_BYTES, EncryptedSum
from ..privacy.neighbours import LEAST_SUMMED, least_summed
from ..privacy.secagg_messages import AdvertisedKey, read, write
from ..privacy.secagg_server import SecAggServer, TooFew
from .rounds import is_absence, require_quorum
from .transport import ExchangeResult, Query, Request, Transport

T = TypeVar("T")
_STEP_BYTES = 32 * 1024  # the shares for a whole group fit


@dataclass
class ClearSum:
    """Reads each device's vector and adds it. Without messages, it stands in for the sums that hide them."""

    name: ClassVar[SumProtocol] = "clear"
    transport: Transport
    query: Query
    order: Order
    cohort: Sequence[str]
    needed: int  # answers to the order itself
    before_release: Callable[[Collection[str]], None]  # told whose data the sum holds, before anyone reads it
    refused: dict[str, str] = field(default_factory=dict)  # in any step
    summed: ExchangeResult = field(default_factory=ExchangeResult)  # of the step that brought the vectors

    @property
    def is_refused(self) -> bool:
        """All who were asked said no, and for reasons that will not pass."""
        everyone = len(self.refused) == len(self.cohort) >= LEAST_SUMMED
        return everyone and not any(map(is_absence, self.refused.values()))

    async def total(self) -> ModularVector:
        assert self.order.privacy
        scheme, shape = self.order.privacy.scheme, self._shape
        stands_in = self.query.task.privacy.hides_updates
        total = replace(shape, bits=scheme.bits if stands_in else 32).zeros()

        def take(_name: str, answer: bytes) -> None:
            vector = shape.unpack(answer)
            if isinstance(scheme, DpMean) and not stands_in:
                scheme.check(vector)
            total.add(total.shape.of(*vector.signed()))

        self.summed = await self._work(take)
        self.before_release(self.summed.accepted)
        if isinstance(scheme, DpMean) and scheme.noise == "shared":  # as the devices' shares would add up
            scheme.with_noise(total, least_summed(len(self.summed.accepted)) / len(self.summed.accepted))
        return total

    async def _work(self, take: Callable[[str, bytes], None], payload: bytes = b"") -> ExchangeResult:
        """The step in which the cohort does the order's work."""
        answers = await self._step(self.cohort, self.order, take, lambda _: payload)
        needed = max(self.needed, self.is_refused)
        # With none to spare, since each try at a private sum may cost budget.
        require_quorum(len(answers.accepted), needed, len(self.cohort), self.refused, spare=0)
        return answers

    async def _step(
        self,
        names: Collection[str],
        order: Order,
        take: Callable[[str, bytes], None],
        payload: Callable[[str], bytes],
    ) -> ExchangeResult:
        request = Request(
            self.query,
            sorted(names),
            order,
            lambda name, answer: take(name, answer.opaque),
            payload=payload,
            needed=self.needed,
            quorum=self.query.quorum_of(len(names)),
        )
        answers = await self.transport.exchange(request)
        await self.transport.in_background()
        self.refused |= answers.refused
        return answers

    @property
    def _shape(self) -> VectorShape:
        assert self.order.privacy
        return self.order.privacy.scheme.shape(self.order.work, self.query.assets.bundle)

    def _terms(self) -> bytes:
        return terms_of(self.order.to_bytes(), self.query.assets.blobs, self.query.aggregation.model.weights)


class SecAggSum(ClearSum):
    """Secure aggregation (SecAgg, Bonawitz et al. 2017): masks hide each vector, and cancel in the total."""

    name = "masked"

    async def total(self) -> ModularVector:
        assert self.transport.authenticator
        server = SecAggServer(self.transport.authenticator, self._terms(), self._shape)
        await self._work(server.take_offer)
        try:
            server.admit(self.needed)
        finally:
            self.refused |= server.unwilling
        for turn in server.turns():
            if turn.step == "reveal":
                self.before_release(server.summed)
            step = ProtocolStep(turn.step, _STEP_BYTES + self._shape.packed_bytes * (turn.step == "mask"))
            answers = await self._step(turn.names, Order(step, None, 0), turn.take, turn.payload)
            self.summed = answers if turn.step == "mask" else self.summed
        return server.total()


class HomomorphicSum(ClearSum):
    """Devices encrypt their vectors for the key's holder, which decrypts only the total."""

    name = "encrypted"

    async def total(self) -> ModularVector:
        def lock(answer: bytes) -> tuple[AdvertisedKey, EncryptedSum]:
            assert self.transport.authenticator
            (key := read(AdvertisedKey, answer)).verify(self.transport.authenticator, self._terms())
            return key, EncryptedSum(key.key, self._shape, len(self.cohort))

        key, total = await self._ask_holder(ProtocolStep("lock", MAX_KEY_BYTES), self.order.to_bytes(), lock)
        self.summed = await self._work(
            lambda _name, answer: total.add(answer), write((key, len(self.cohort)))
        )
        self.before_release(self.summed.accepted)
        step = ProtocolStep("unlock", MAX_CIPHERTEXT_BYTES * total.ciphertexts)
        return await self._ask_holder(step, total.payload(), total.lanes_of)

    async def _ask_holder(self, step: ProtocolStep, payload: bytes, opened: Callable[[bytes], T]) -> T:
        holder, answers = self.query.task.privacy.key_holder, list[T]()
        assert holder
        order = Order(step, None, 0)
        await self._step([holder], order, lambda _, answer: answers.append(opened(answer)), lambda _: payload)
        if not answers:
            raise TooFew("the key's holder did not do its part")
        return answers[0]
