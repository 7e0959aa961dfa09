"""The devices of the scale benchmark: the real protocol, keys and TLS, with training done once and reused.

`python -m fedling.firmware_sim.benchmarks.load_generator DATA IDENTITIES FIRST STEP` runs a process of them.
"""

import sys
from pathlib import Path
from typing import Any

from ...edge_client import Device, LocalWork, ModelCache
from ...edge_client.client_update import Declined
from ...edge_client.local_work import StaleBase
from ...federated import Order, StoreModel
from ...federated.order import NO_RESULT
from ...models.data import DataSource
from ...protocol import Identity, MqttDriver
from ...protocol.messages import Invite


class _Copying:
    """The first device of a process to be invited trains. All send its result, each sealed and signed."""

    held = ((), b"")

    def __init__(self, trainer: LocalWork, answers: dict[tuple[bytes, int], bytes]) -> None:
        self._trainer, self._answers = trainer, answers

    def act_as(self, identity: Identity) -> None:
        self._trainer.act_as(identity)

    def answer(self, run: bytes, invite: Invite, *rest: Any) -> bytes | Declined | StaleBase:
        if isinstance(Order.from_bytes(invite.order).work, StoreModel):
            return NO_RESULT
        if (key := (run, invite.round)) not in self._answers:
            if not isinstance(answer := self._trainer.answer(run, invite, *rest), bytes):
                return answer  # it is invited again, as a blank device
            self._answers[key] = answer
        return self._answers[key]

    def save(self) -> None:
        """It keeps nothing."""


def _main(data: str, folder: str, first: str, step: str) -> None:
    identities = [Identity.load(file) for file in sorted(Path(folder).iterdir())[int(first) :: int(step)]]
    trainer, answers = LocalWork("load", DataSource(Path(data)), model_cache=ModelCache()), {}
    devices = [Device(_Copying(trainer, answers), identity) for identity in identities]
    MqttDriver([identity.broker for identity in identities], devices, wait=True).run()


if __name__ == "__main__":
    _main(*sys.argv[1:])
