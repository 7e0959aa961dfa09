"""The exchanges that take a guarded order from a cohort to the sum of its lanes, under each cover."""

from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ..federated import Order
from ..federated.private.spec import ProtocolStep, terms_of
from ..privacy import ModularVector, VectorShape
from ..privacy.encrypted_sum import MAX_CIPHERTEXT_BYTES, MAX_KEY_BYTES, EncryptedSum
from ..privacy.neighbours import LEAST_SUMMED
from ..privacy.secagg_messages import AdvertisedKey, Authenticator, read, write
from ..privacy.secagg_server import SecAggServer, TooFew
from .quorum import is_absence
from .transport import Audience, ClientSampler, ExchangeResult, Request, Script

T = TypeVar("T")
_STEP_BYTES = 32 * 1024  # the shares for a whole group fit


@dataclass
class Gathering:
    """One attempt. `before_release` is told whose data the sum holds, before anyone can read it."""

    call: Request
    order: Order
    shape: VectorShape
    cohort: list[str]
    needed: int  # answers to the order itself
    before_release: Callable[[Collection[str]], None]
    refused: dict[str, str] = field(default_factory=dict)
    last: ExchangeResult | None = None
    summed: ExchangeResult | None = None  # of the exchange that brought the lanes

    @property
    def is_refused(self) -> bool:
        """All who were asked said no, and for reasons that will not pass."""
        return len(self.refused) == len(self.cohort) >= LEAST_SUMMED and not any(
            map(is_absence, self.refused.values())
        )

    @property
    def devices(self) -> int:
        """Whose lanes are in the sum."""
        return len(self.summed.accepted) if self.summed else 0

    def outcome(self) -> ExchangeResult:
        """Of all its exchanges, as if they were one."""
        assert self.last and self.summed
        refused = {name: why for name, why in self.refused.items() if name not in self.summed.accepted}
        return replace(self.summed, spent=self.last.spent, invited=len(self.cohort), refused=refused)

    def clear(
        self, bits: int, check: Callable[[ModularVector], None] = lambda _lanes: None
    ) -> Generator[Request, ExchangeResult, ModularVector]:
        """Each device's lanes are read, and added in lanes of `bits`."""
        total = replace(self.shape, bits=bits).zeros()

        def take(_name: str, answer: bytes) -> None:
            check(lanes := self.shape.unpack(answer))
            total.add(total.shape.of(*lanes.signed()))

        self.summed = yield from self._work(take)
        self.before_release(self.summed.accepted)
        return total

    def masked(self, authenticator: Authenticator) -> Generator[Request, ExchangeResult, ModularVector]:
        secure = SecAggServer(authenticator, self._terms(), self.shape)
        yield from self._work(secure.take_offer)
        try:
            secure.admit(self.needed)
        finally:
            self.refused |= secure.unwilling
        for turn in secure.turns():
            if turn.step == "reveal":
                self.before_release(secure.summed)
            step = ProtocolStep(turn.step, _STEP_BYTES + self.shape.packed_bytes * (turn.step == "mask"))
            outcome = yield from self._ask(turn.names, Order(step, None, 0), turn.take, turn.payload)
            self.summed = outcome if turn.step == "mask" else self.summed
        return secure.total()

    def encrypted(
        self, authenticator: Authenticator, holder: str
    ) -> Generator[Request, ExchangeResult, ModularVector]:
        def lock(answer: bytes) -> tuple[AdvertisedKey, EncryptedSum]:
            (offer := read(AdvertisedKey, answer)).verify(authenticator, self._terms())
            return offer, EncryptedSum(offer.key, self.shape, len(self.cohort))

        offer, total = yield from self._from_holder(
            holder, ProtocolStep("lock", MAX_KEY_BYTES), self.order.to_bytes(), lock
        )
        payload = write((offer, len(self.cohort)))
        self.summed = yield from self._work(lambda _name, answer: total.add(answer), payload)
        self.before_release(self.summed.accepted)
        step = ProtocolStep("unlock", MAX_CIPHERTEXT_BYTES * total.ciphertexts)
        return (yield from self._from_holder(holder, step, total.payload(), total.lanes_of))

    def _from_holder(
        self, holder: str, step: ProtocolStep, payload: bytes, opened: Callable[[bytes], T]
    ) -> Generator[Request, ExchangeResult, T]:
        answers: list[T] = []
        order = Order(step, None, 0)
        yield from self._ask(
            [holder], order, lambda _, answer: answers.append(opened(answer)), lambda _: payload
        )
        if not answers:
            raise TooFew("the key's holder did not do its part")
        return answers[0]

    def _work(
        self, take: Callable[[str, bytes], None], payload: bytes = b""
    ) -> Generator[Request, ExchangeResult, ExchangeResult]:
        outcome = yield from self._ask(self.cohort, self.order, take, lambda _: payload)
        if len(outcome.accepted) < self.needed or self.is_refused:
            needed, got = max(self.needed, 1), len(outcome.accepted)
            raise TooFew(f"it needs {needed} of its {len(self.cohort)} devices and got {got}")
        return outcome

    def _ask(
        self,
        names: Collection[str],
        order: Order,
        take: Callable[[str, bytes], None],
        payload: Callable[[str], bytes],
    ) -> Generator[Request, ExchangeResult, ExchangeResult]:
        whom = ClientSampler(Audience.NAMED, len(names), frozenset(names).__contains__)
        self.last = yield replace(self.call, whom=whom, script=Script(order, take, payload, self.needed))
        self.refused |= self.last.refused
        return self.last

    def _terms(self) -> bytes:
        return terms_of(self.order.to_bytes(), self.call.assets.blobs, self.call.collect.model.weights)
