"""What may leave a device: its floor, its own privacy budget, and its part in SecAgg and encrypted sums."""

import math
from collections.abc import Callable
from pathlib import Path

from ..federated import Order
from ..federated.private.dp_mean import DpMean
from ..federated.private.spec import PrivacySpec, ProtocolStep
from ..foundation import FedlingError, Refusal, StoredFormat
from ..privacy import ModularVector, VectorShape
from ..privacy.encrypted_sum import MAX_ENCRYPTED_TERMS, EncryptedSum, KeyHolder
from ..privacy.neighbours import LEAST_SUMMED
from ..privacy.noise import gaussian_delta
from ..privacy.secagg_client import SecAggClient
from ..privacy.secagg_messages import AdvertisedKey, read, write
from ..protocol import Identity
from ..protocol.keys import verify
from ..protocol.peer_certificates import PeerCertificates, Verify

_SPENT = StoredFormat("device budget", 1, float)


class PolicyViolation(Exception):
    """A device's refusal to give anything for an order. The coordinator is told why."""


class PrivacyPolicy:
    """A device's side of privacy: it enforces its owner's floor, and masks or encrypts its results."""

    def __init__(self, identity: Identity, folder: Path | None, verify: Verify = verify) -> None:
        self._floor, self._certificates = identity.floor, PeerCertificates(identity, verify)
        self._file, self._spent = folder and folder / "privacy", 0.0
        self._secagg: SecAggClient | None = None
        self._holder: KeyHolder | None = None

    @property
    def has_budget(self) -> bool:
        return self._floor.epsilon is not None

    def permit(self, order: Order) -> None:
        """Before any data is read."""
        privacy = order.privacy
        if self._floor.secure_aggregation and not (privacy and privacy.protocol == "masked"):
            raise PolicyViolation(
                "it requires secure aggregation. Set secure_aggregation = true under [privacy]"
            )
        self._spent_after(privacy)

    def protect(
        self, privacy: PrivacySpec, terms: bytes, shape: VectorShape, packed: bytes, payload: bytes
    ) -> bytes:
        """What to answer in place of the packed vector."""
        if privacy.protocol == "encrypted":
            advertised, devices = read(tuple[AdvertisedKey, int], payload)
            advertised.verify(self._certificates, terms)
            if not 0 < devices <= MAX_ENCRYPTED_TERMS:
                raise Refusal("its cohort is too large to be encrypted")
            packed = EncryptedSum(advertised.key, shape, devices).encrypt(shape.unpack(packed))
        if privacy.protocol != "masked":
            self._debit(privacy)
            return packed

        def vector(least_summed: int) -> ModularVector:
            self._debit(privacy)
            own, scheme = shape.unpack(packed), privacy.scheme
            if isinstance(scheme, DpMean) and scheme.noise == "shared":
                return scheme.with_noise(own, least_summed)
            return own

        least = self._floor.min_summed if self._floor.secure_aggregation else LEAST_SUMMED
        self._secagg = SecAggClient(self._certificates, terms, vector, least)
        return self._secagg.offer

    def take(self, step: ProtocolStep, payload: bytes, terms_for: Callable[[bytes], bytes]) -> bytes:
        try:
            if step.name == "lock":  # its payload is the order that the key is for
                self._holder = KeyHolder()
                return write(
                    AdvertisedKey.of(self._certificates, self._holder.public_key, terms_for(payload))
                )
            if step.name == "unlock" and self._holder:
                holder, self._holder = self._holder, None
                return holder.decrypt(payload)
            if step.name == "unlock" or self._secagg is None:
                raise Refusal("it has restarted since this sum began")
            return self._secagg.take(step.name, payload)
        except Refusal as refusal:
            raise PolicyViolation(str(refusal)) from None
        finally:
            if self._secagg and self._secagg.is_done:
                self._secagg = None

    def _spent_after(self, privacy: PrivacySpec | None) -> float:
        if (epsilon := self._floor.epsilon) is None:
            return 0.0
        if not (privacy and isinstance(privacy.scheme, DpMean) and privacy.scheme.noise == "local"):
            raise PolicyViolation(
                f'it requires noise = "local" under [privacy], with an epsilon of at most {epsilon:g}'
            )
        try:
            before = _SPENT.read(self._file) if self._file and self._file.exists() else self._spent
        except (FedlingError, OSError):
            raise PolicyViolation("it cannot read how much of its privacy budget is left") from None
        spent = before + privacy.scheme.multiplier**-2
        if not math.isfinite(spent) or gaussian_delta(epsilon, spent) > self._floor.delta:
            raise PolicyViolation(f"this round would exceed its own privacy budget, epsilon {epsilon:g}")
        return spent

    def _debit(self, privacy: PrivacySpec) -> None:
        self._spent = self._spent_after(privacy)
        try:
            if self._spent and self._file:
                _SPENT.write(self._file, self._spent, private=True)
        except OSError:
            raise PolicyViolation("it cannot record what this round takes of its privacy budget") from None
