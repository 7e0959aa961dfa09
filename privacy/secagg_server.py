"""The coordinator's half of secure aggregation (Bonawitz et al. 2017)."""

import secrets
import statistics
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from ..foundation import Refusal
from . import masks, shamir
from .modular_vector import ModularVector, VectorShape
from .neighbours import MaskingGraph, cohort_for, least_summed
from .secagg_client import StepName, survivors_claim
from .secagg_messages import AdvertisedKey, Authenticator, CohortKeys, EncryptedShares, bound, read, write

_TAG_BYTES = 16


class TooFew(Exception):
    """Raised when too few devices remain for a secure sum, which is then abandoned."""

    def __init__(self, why: str, cohort: int = 0) -> None:
        super().__init__(why)
        self.cohort = cohort  # the size that its devices' floors ask for, if that was the trouble


@dataclass(frozen=True)
class SecAggRound:
    """One step of SecAgg: whom to ask, what to tell each, and what takes each answer or refuses it."""

    step: StepName
    names: Collection[str]
    payload: Callable[[str], bytes]
    take: Callable[[str, bytes], None]


class SecAggServer:
    """The server of one SecAgg sum: it relays keys and shares, adds masked vectors, and unmasks the total."""

    def __init__(self, authenticator: Authenticator, terms: bytes, shape: VectorShape) -> None:
        self._authenticator, self._terms, self._sum = authenticator, terms, shape.zeros()
        self._adverts: list[AdvertisedKey] = []
        self._cohorts: dict[str, int] = {}  # the smallest that each device joins
        self.unwilling: dict[str, str] = {}  # why, of those left out for that
        self._shares: dict[int, tuple[bytes, dict[int, bytes]]] = {}  # a key, and packets by recipient
        self._survivors: set[int] = set()
        self._signatures: dict[int, bytes] = {}
        self._revealed: dict[int, bytes] = {}
        self._probe = X25519PrivateKey.generate()

    def take_offer(self, name: str, answer: bytes) -> None:
        """Checked here too, so that one bad key does not make all its neighbours refuse."""
        advert, least = read(tuple[AdvertisedKey, int], answer)
        if advert.name != name:
            raise Refusal("its advertised key is another device's")
        advert.verify(self._authenticator, self._terms)
        self._check_key(advert.key)
        self._adverts.append(advert)
        self._cohorts[name] = cohort_for(least)

    @property
    def summed(self) -> list[str]:
        return self._names(self._survivors)

    def admit(self, needed: int) -> None:
        """Leave out those for whom the cohort is too small. `needed` devices must remain."""
        while fussy := [one for one in self._adverts if self._cohorts[one.name] > len(self._adverts)]:
            for advert in fussy:
                self.unwilling[advert.name] = f"its floor requires a cohort of {self._cohorts[advert.name]}"
                self._adverts.remove(advert)
        if len(self._adverts) < needed:
            raise TooFew(
                f"a cohort of {len(self._cohorts)} is too small",
                statistics.median_high(self._cohorts.values()),
            )

    def turns(self) -> Iterator[SecAggRound]:
        """The steps after the keys are advertised. Nothing can be unmasked before the last is taken."""
        secrets.SystemRandom().shuffle(self._adverts)
        self._graph = graph = MaskingGraph(len(self._adverts))
        self._places = {advert.name: place for place, advert in enumerate(self._adverts)}
        self._groups = [graph.group_of(first) for first in range(graph.groups)]
        self._need_enough(range(graph.size))
        self._hashes = [bound([self._adverts[place] for place in group]) for group in self._groups]
        self._context = bound(self._terms, graph.size, self._hashes)
        yield SecAggRound("deal", list(self._places), self._cohort_keys_for, self._take_shares)
        self._need_enough(self._shares)
        yield SecAggRound("mask", self._names(self._shares), self._packets_for, self._take_masked)
        self._need_enough(self._survivors)
        yield SecAggRound("confirm", self.summed, lambda name: write(self._alive(name)), self._take_signature)
        self._need_enough(self._signatures)
        yield SecAggRound("reveal", self._names(self._signatures), self._signatures_for, self._take_revealed)

    def total(self) -> ModularVector:
        self._need_enough(self._revealed, in_all=False)
        total, shape = self._sum, self._sum.shape
        for place, secret in self._secrets():
            if place in self._survivors:
                total.add(masks.own_mask(secret, self._context, shape), -1)
                continue
            key = masks.masking_key(secret, self._context)
            for other in self._graph.neighbours_of(place) & self._survivors:
                total.add(masks.pair_mask(key, self._shares[other][0], self._context, shape), other - place)
        return total

    def _secrets(self) -> Iterator[tuple[int, bytes]]:
        for group in self._groups:
            holders = [place for place in group if place in self._revealed][: self._graph.threshold(group)]
            joined = shamir.combine(
                [group.index(place) for place in holders], [self._revealed[place] for place in holders]
            )
            for number, place in enumerate(place for place in group if place in self._shares):
                yield place, joined[number * shamir.SHARE_BYTES : (number + 1) * shamir.SHARE_BYTES]

    def _need_enough(self, places: Collection[int], *, in_all: bool = True) -> None:
        if in_all and len(places) < (needed := least_summed(self._graph.size)):
            raise TooFew(f"{len(places)} devices were left of the {needed} that its secure sum needs")
        for group in self._groups:
            if (left := sum(place in places for place in group)) < (needed := self._graph.threshold(group)):
                raise TooFew(f"{left} devices were left of the {needed} that its secure sum needs")

    def _names(self, places: Collection[int]) -> list[str]:
        return sorted(self._adverts[place].name for place in places)

    def _check_key(self, key: bytes) -> None:
        masks.agree(self._probe, key, b"probe", b"")

    def _cohort_keys_for(self, name: str) -> bytes:
        place = self._places[name]
        adverts = {other: self._adverts[other] for other in (place, *self._graph.neighbours_of(place))}
        return write(CohortKeys(self._graph.size, self._hashes, adverts))

    def _take_shares(self, name: str, answer: bytes) -> None:
        place, shares = self._places[name], read(EncryptedShares, answer)
        neighbours, group = sorted(self._graph.neighbours_of(place)), self._graph.group_of(place)
        sizes = [_TAG_BYTES + 2 * shamir.SHARE_BYTES * (other in group) for other in neighbours]
        if list(map(len, shares.packets)) != sizes:
            raise Refusal("its shares are misshapen")
        self._check_key(shares.key)
        self._shares[place] = shares.key, dict(zip(neighbours, shares.packets, strict=True))

    def _packets_for(self, name: str) -> bytes:
        place = self._places[name]
        senders = (other for other in self._graph.neighbours_of(place) if other in self._shares)
        return write({other: (self._shares[other][0], self._shares[other][1][place]) for other in senders})

    def _take_masked(self, name: str, answer: bytes) -> None:
        self._sum.add(self._sum.shape.unpack(answer))
        self._survivors.add(self._places[name])

    def _alive(self, name: str) -> list[int]:
        return [place for place in self._graph.group_of(self._places[name]) if place in self._survivors]

    def _take_signature(self, name: str, answer: bytes) -> None:
        place, claim = self._places[name], survivors_claim(self._context, self._alive(name))
        self._authenticator.verify(name, self._adverts[place].certificate, answer, claim)
        self._signatures[place] = answer

    def _signatures_for(self, name: str) -> bytes:
        group = self._graph.group_of(self._places[name])
        signers = [place for place in group if place in self._signatures][: self._graph.threshold(group)]
        return write({place: self._signatures[place] for place in signers})

    def _take_revealed(self, name: str, answer: bytes) -> None:
        place = self._places[name]
        if len(answer) != shamir.SHARE_BYTES * sum(p in self._shares for p in self._graph.group_of(place)):
            raise Refusal("its shares are misshapen")
        self._revealed[place] = answer
