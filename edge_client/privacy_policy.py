"""What may leave a device, and under what cover: its floor, its own budget, and its part in hidden sums."""

import math
from collections.abc import Callable
from pathlib import Path

from ..federated import Order
from ..federated.private.dp_mean import PrivateMean
from ..federated.private.spec import Guard, Step
from ..foundation import FedlingError, Refusal, StoredFormat
from ..privacy import Lanes, LaneShape
from ..privacy.encrypted_sum import MAX_ENCRYPTED_TERMS, EncryptedSum, KeyHolder
from ..privacy.neighbours import LEAST_SUMMED
from ..privacy.noise import gaussian_delta
from ..privacy.secagg_client import Summand
from ..privacy.secagg_messages import Offer, read, write
from ..protocol import Identity
from ..protocol.keys import verify
from ..protocol.peer_certificates import Badges, Verify

_SPENT = StoredFormat("device budget", 1, float)


class Withheld(Exception):
    """Why the device gives nothing. The coordinator is told."""


class Discretion:
    def __init__(self, identity: Identity, folder: Path | None, verify: Verify = verify) -> None:
        self._floor, self._badges = identity.floor, Badges(identity, verify)
        self._file, self._spent = folder and folder / "privacy", 0.0
        self._summand: Summand | None = None
        self._holder: KeyHolder | None = None

    @property
    def has_budget(self) -> bool:
        return self._floor.epsilon is not None

    def permit(self, order: Order) -> None:
        """Before any data is read."""
        guard = order.guard
        if self._floor.secure_aggregation and not (guard and guard.cover == "masked"):
            raise Withheld("it requires secure aggregation. Set secure_aggregation = true under [privacy]")
        self._spent_after(guard)

    def cover(self, guard: Guard, terms: bytes, shape: LaneShape, packed: bytes, letter: bytes) -> bytes:
        """What to answer in place of the packed lanes."""
        if guard.cover == "encrypted":
            offer, devices = read(tuple[Offer, int], letter)
            offer.verify(self._badges, terms)
            if not 0 < devices <= MAX_ENCRYPTED_TERMS:
                raise Refusal("its cohort is too large to be encrypted")
            packed = EncryptedSum(offer.key, shape, devices).encrypt(shape.unpack(packed))
        if guard.cover != "masked":
            self._debit(guard)
            return packed

        def lanes(least_summed: int) -> Lanes:
            self._debit(guard)
            own, scheme = shape.unpack(packed), guard.scheme
            if isinstance(scheme, PrivateMean) and scheme.noise == "shared":
                return scheme.with_noise(own, least_summed)
            return own

        least = self._floor.min_summed if self._floor.secure_aggregation else LEAST_SUMMED
        self._summand = Summand(self._badges, terms, lanes, least)
        return self._summand.offer

    def take(self, step: Step, letter: bytes, terms_for: Callable[[bytes], bytes]) -> bytes:
        try:
            if step.name == "lock":  # its letter is the order that the key is for
                self._holder = KeyHolder()
                return write(Offer.of(self._badges, self._holder.public_key, terms_for(letter)))
            if step.name == "unlock" and self._holder:
                holder, self._holder = self._holder, None
                return holder.decrypt(letter)
            if step.name == "unlock" or self._summand is None:
                raise Refusal("it has restarted since this sum began")
            return self._summand.take(step.name, letter)
        except Refusal as refusal:
            raise Withheld(str(refusal)) from None
        finally:
            if self._summand and self._summand.is_done:
                self._summand = None

    def _spent_after(self, guard: Guard | None) -> float:
        if (epsilon := self._floor.epsilon) is None:
            return 0.0
        if not (guard and isinstance(guard.scheme, PrivateMean) and guard.scheme.noise == "local"):
            raise Withheld(
                f'it requires noise = "local" under [privacy], with an epsilon of at most {epsilon:g}'
            )
        try:
            before = _SPENT.read(self._file) if self._file and self._file.exists() else self._spent
        except (FedlingError, OSError):
            raise Withheld("it cannot read how much of its privacy budget is left") from None
        spent = before + guard.scheme.multiplier**-2
        if not math.isfinite(spent) or gaussian_delta(epsilon, spent) > self._floor.delta:
            raise Withheld(f"this round would exceed its own privacy budget, epsilon {epsilon:g}")
        return spent

    def _debit(self, guard: Guard) -> None:
        self._spent = self._spent_after(guard)
        try:
            if self._spent and self._file:
                _SPENT.write(self._file, self._spent, private=True)
        except OSError:
            raise Withheld("it cannot record what this round takes of its privacy budget") from None
