"""Finding the people whom all parties hold, and one order for them."""

from collections.abc import Sequence

import numpy as np

from ..foundation import Refusal
from ..privacy.set_intersection import Answerer, Asker
from ..quantization import floats
from .party import Party
from .requests import Answer, Ask, Intersect, answer_of
from .transfer import held_out


def offered(party: Party) -> np.ndarray:
    """The rows whose ids a party brings to the intersection for training."""
    if not party.is_vertical:
        return np.flatnonzero(~held_out(party))
    return np.flatnonzero(party.people.labelled) if party.is_host else np.arange(len(party.people.keys))


async def intersect(party: Party, ask: Ask, keys: Sequence[str]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Those of the host's `keys` that all hold, and each of `keys`' place at each party, or -1.

    The order is secret and random, since that of the host's table may follow its labels.
    """
    asker, places = Asker(keys), {}
    answers = await ask(dict.fromkeys(party.others, Intersect(asker.points)), pieces=2)
    for name in party.others:
        with answer_of(name):
            places[name] = asker.match(*answers[name]).astype("<i4")
    shared = np.flatnonzero(np.min(list(places.values()), axis=0) >= 0)
    lots = party.lots("order", [keys[row] for row in shared.tolist()])
    return shared[np.argsort(lots, kind="stable")], places


def overlaps(places: dict[str, np.ndarray]) -> str:
    return ", ".join(f"{name!r} holds {int((found >= 0).sum()):,}" for name, found in places.items())


class IntersectionServer:
    """Another party's side of the intersections for training and for prediction.

    It blinds its table once for both. The host learns from them what it would by asking for all ids at once.
    """

    def __init__(self, party: Party) -> None:
        self._rows = offered(party)
        self._answerer = Answerer([party.people.keys[row] for row in self._rows])

    def answer(self, request: Intersect) -> Answer:
        return self._answerer.answer(request.points), self._answerer.points

    def rows(self, coded: bytes) -> np.ndarray:
        places = floats(coded, "<i4", len(coded) // 4)
        if not len(places) or places.min() < 0 or places.max() >= len(self._rows):
            raise Refusal("it names people who were not offered")
        return self._rows[self._answerer.rows[places]].astype(np.int32)
