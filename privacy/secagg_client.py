"""The device's half of secure aggregation (Bonawitz et al. 2017), with the steps against a cheating server.

It lives in memory alone and takes each step once. So a device that restarts has no mask to use again.
"""

from collections.abc import Callable
from typing import Literal, get_args

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from ..foundation import Refusal
from . import masks, shamir
from .modular_vector import ModularVector
from .neighbours import LEAST_SUMMED, MaskingGraph, least_summed
from .secagg_messages import (
    AdvertisedKey,
    Authenticator,
    CohortKeys,
    EncryptedShares,
    Packets,
    Signatures,
    Survivors,
    bound,
    read,
    write,
)

StepName = Literal["deal", "mask", "confirm", "reveal"]
STEPS = get_args(StepName)


class SecAggClient:
    """One device in one SecAgg sum: it advertises a key, shares its secrets, masks, and helps to unmask."""

    def __init__(
        self,
        authenticator: Authenticator,
        terms: bytes,
        vector: Callable[[int], ModularVector],
        least: int = LEAST_SUMMED,
    ) -> None:
        """`terms` names the order and the model. `vector` is told how few devices the sum may hold."""
        self._authenticator, self._terms, self._vector, self._least = authenticator, terms, vector, least
        self._channel_key = X25519PrivateKey.generate()
        self._advert = AdvertisedKey.of(
            authenticator, self._channel_key.public_key().public_bytes_raw(), terms
        )
        self.offer = write((self._advert, least))
        self._steps = list(STEPS)

    @property
    def is_done(self) -> bool:
        return not self._steps

    def take(self, step: str, payload: bytes) -> bytes:
        """The answer to the next step. After a refusal there is no other."""
        steps, self._steps = self._steps, []
        if steps[:1] != [step]:
            raise Refusal("that step of the secure sum is out of turn")
        answer = (self._deal, self._mask, self._confirm, self._reveal)[STEPS.index(step)](payload)
        self._steps = steps[1:]
        return answer

    def _deal(self, payload: bytes) -> bytes:
        self._meet(read(CohortKeys, payload))
        self._own_secret, self._pair_secret = shamir.new_secret(), shamir.new_secret()
        self._masking_key = masks.masking_key(self._pair_secret, self._context)
        key = self._masking_key.public_key().public_bytes_raw()
        shares = shamir.split(self._own_secret + self._pair_secret, len(self._group), self._threshold)
        share_for = dict(zip(self._group, shares, strict=True))
        self._held = {self._place: share_for[self._place]}
        self._channels = {
            place: ChaCha20Poly1305(masks.agree(self._channel_key, advert.key, b"channel", self._context))
            for place, advert in sorted(self._adverts.items())
            if place != self._place
        }
        packets = [
            channel.encrypt(_nonce(self._place), share_for.get(place, b""), key)
            for place, channel in self._channels.items()
        ]
        return write(EncryptedShares(key, packets))

    def _meet(self, cohort: CohortKeys) -> None:
        self._graph, self._adverts = MaskingGraph(cohort.size), cohort.adverts
        places = [place for place, advert in cohort.adverts.items() if advert == self._advert]
        if not places or not 0 <= places[0] < cohort.size:
            raise Refusal("the cohort does not include it")
        self._place, self._group = places[0], self._graph.group_of(places[0])
        self._threshold = self._graph.threshold(self._group)
        if min(self._threshold, cohort.size) < self._least:
            raise Refusal(f"a cohort of {cohort.size} is too small to keep {self._least} devices in the sum")
        if (
            cohort.adverts.keys() != self._graph.neighbours_of(self._place) | {self._place}
            or len({advert.name for advert in cohort.adverts.values()}) < len(cohort.adverts)
            or bound([cohort.adverts[place] for place in self._group]) not in cohort.groups
        ):
            raise Refusal("the cohort is not laid out as the protocol says")
        for advert in cohort.adverts.values():
            try:
                advert.verify(self._authenticator, self._terms)
            except Refusal:
                raise Refusal(
                    f"{advert.name[:64]!r} is no enrolled device, or was shown another model or order"
                ) from None
        self._context = bound(self._terms, cohort.size, cohort.groups)

    def _mask(self, payload: bytes) -> bytes:
        packets = read(Packets, payload)
        for place, (key, packet) in packets.items():
            if place not in self._channels:
                raise Refusal("it was sent shares from outside its neighbours")
            try:
                shares = self._channels[place].decrypt(_nonce(place), packet, key)
            except InvalidTag:
                raise Refusal(f"the shares from {self._adverts[place].name[:64]!r} are forged") from None
            if place in self._group:
                self._held[place] = shares
        self._need_enough(len(self._held))
        vector = self._vector(least_summed(self._graph.size))
        vector.add(masks.own_mask(self._own_secret, self._context, vector.shape))
        for place, (key, _) in packets.items():
            vector.add(
                masks.pair_mask(self._masking_key, key, self._context, vector.shape), place - self._place
            )
        return vector.pack()

    def _confirm(self, payload: bytes) -> bytes:
        self._survivors = set(read(Survivors, payload))
        if self._place not in self._survivors or not self._survivors <= self._held.keys():
            raise Refusal("the list of survivors cannot be true")
        self._need_enough(len(self._survivors))
        self._claim = survivors_claim(self._context, sorted(self._survivors))
        return self._authenticator.sign(self._claim)

    def _reveal(self, payload: bytes) -> bytes:
        """For each member, the share of its own mask if it survived, or else that of its pair masks."""
        signatures = read(Signatures, payload)
        if not signatures.keys() <= self._survivors:
            raise Refusal("the list of survivors is confirmed by others than they")
        self._need_enough(len(signatures))
        for place, signature in signatures.items():
            advert = self._adverts[place]
            self._authenticator.verify(advert.name, advert.certificate, signature, self._claim)
        return b"".join(
            both[: shamir.SHARE_BYTES] if place in self._survivors else both[shamir.SHARE_BYTES :]
            for place, both in sorted(self._held.items())
        )

    def _need_enough(self, count: int) -> None:
        if count < self._threshold:
            raise Refusal(f"only {count} devices are left where the secure sum needs {self._threshold}")


def survivors_claim(context: bytes, survivors: list[int]) -> bytes:
    return bound("survivors", context, survivors)


def _nonce(sender: int) -> bytes:
    """A pair's key seals one packet each way."""
    return sender.to_bytes(12, "little")
