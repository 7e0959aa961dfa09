"""Handing out a model: which devices lack it, and which of them have had their turn."""

import math
from collections.abc import Mapping

from .client_registry import Member
from .transport import MAX_SURVEY, Audience, Request

REVISIT_S = 600.0  # between tries at handing the final model to a device that did not take it


class Visits:
    def __init__(self) -> None:
        self._made: set[tuple[str, bytes, int]] = set()  # by the delivery in hand
        self._revisit_at_s = -math.inf

    def begin(self, call: Request) -> None:
        """Of any call. Only the delivery to newcomers goes on from one call to the next."""
        if call.whom.audience is not Audience.NEWCOMERS:
            self._made = set()

    def next_turn(
        self, call: Request, candidates: set[str], members: Mapping[str, Member], now_s: float
    ) -> list[str]:
        if now_s >= self._revisit_at_s and call.whom.audience is Audience.NEWCOMERS:
            self._made, self._revisit_at_s = set(), now_s + REVISIT_S
        wanted = call.assets.digests, call.collect.model.digest
        behind = {name for name in candidates if (members[name].assets, members[name].model) != wanted}
        if (
            call.assets.preprocessing.personal and call.whom.audience is Audience.ALL
        ):  # each tunes its own copy
            behind |= candidates - {name for name, *_ in self._made}
        # A budget's short patch changes what a device holds, and so earns it another turn.
        visits = {(name, members[name].model, members[name].connections) for name in behind}
        turn = sorted(visits - self._made)[:MAX_SURVEY]
        self._made.update(turn)
        return [name for name, *_ in turn]
