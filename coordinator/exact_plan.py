"""One attempt at a hidden sum without noise: an ordinary draw, on a grid that the cohort shares."""

from collections.abc import Collection, Generator

from ..experiment.task.task import Task
from ..federated import Aggregate
from ..federated.aggregation import State
from ..federated.private.secagg_quantizer import SecAggQuantizer
from ..foundation import digest
from ..privacy import ModularVector
from .secagg import Gathering
from .transport import ExchangeResult, Request

BITS_A_WEIGHT = 4.0


class ExactPlan:
    def __init__(
        self, task: Task, call: Request, cohort: list[str], attempt: int, state: State, *, clips: bool
    ) -> None:
        self._call, self._state = call, state
        self.cohort = cohort
        self.asked: float = len(cohort)
        self.scheme = SecAggQuantizer()
        if call.collect.work.makes_update:
            compression = task.compression
            bits = BITS_A_WEIGHT / compression.coarseness if compression.preset == "auto" else 32
            seed = digest(f"{task.training.seed} {call.round} {attempt}".encode())
            self.scheme = SecAggQuantizer.planned(
                state, call.assets.bundle, len(cohort), bits, seed, clips=clips
            )
        self.is_pilot = call.collect.work.makes_update and not self.scheme.step

    def before_release(self, names: Collection[str]) -> None:
        """There is no budget to pay from."""

    def in_clear(self, gathering: Gathering) -> Generator[Request, ExchangeResult, ModularVector]:
        """What the hidden sum would be, for a simulation without messages."""
        return (yield from gathering.clear(self.scheme.bits))

    def aggregate(self, gathering: Gathering, total: ModularVector) -> Aggregate:
        work, bundle = self._call.collect.work, self._call.assets.bundle
        return self.scheme.aggregate(work, total, gathering.devices, len(self.cohort), bundle, self._state)
