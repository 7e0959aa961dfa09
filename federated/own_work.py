"""Client work that a user wrote. A device runs it only if its owner has allowed the file that defines it."""

from collections.abc import Callable
from typing import Annotated

import numpy as np
from msgspec import Meta

from ..foundation import FedlingError, Refusal
from ..foundation.user_code import user_errors
from ..models.bundle import Bundle
from .work import Client, ClientWork, LocalResult

MAX_SUMS = 65_536

_ALLOWED: dict[str, Callable[[Client], LocalResult]] = {}


class OwnWork(ClientWork, frozen=True, tag="own"):
    """Work that calls a user's function, of which only the name crosses the wire."""

    name: str
    sums: Annotated[int, Meta(ge=0, le=MAX_SUMS)]
    trains: bool

    @property
    def makes_update(self) -> bool:
        return self.trains

    def sums_size(self, bundle: Bundle) -> int:
        return self.sums

    def run(self, client: Client) -> LocalResult:
        if self.name not in _ALLOWED:
            raise Refusal(f"its owner has not allowed the work {self.name[:80]!r} with --allow")
        with user_errors(f"{self.name} failed"):
            result = _ALLOWED[self.name](client)
            sums = np.asarray(result.sums, float).ravel()
        update = None if result.update is None else np.asarray(result.update, np.float32)
        if len(sums) != self.sums or (None if update is None else update.shape) != (
            client.weights.shape if self.trains else None
        ):
            wanted = "an update of all weights" if self.trains else "no update"
            raise FedlingError(f"{self.name} must return {self.sums} sums and {wanted}, as it declares.")
        return LocalResult(int(result.examples), sums, update, result.gradient)


def client_work(
    *, sums: int = 2, makes_update: bool = False
) -> Callable[[Callable[[Client], LocalResult]], OwnWork]:
    """Turns a function into work that can be mapped at the clients, and allows it in this process."""
    if not 2 * makes_update <= sums <= MAX_SUMS:
        raise FedlingError(
            f"Work has at most {MAX_SUMS} sums. With an update, two of them are its loss and rows."
        )

    def allow(function: Callable[[Client], LocalResult]) -> OwnWork:
        name = f"{function.__module__.removeprefix('fedling_user_')}.{function.__name__}"
        _ALLOWED[name] = function
        return OwnWork(name, sums, makes_update)

    return allow
