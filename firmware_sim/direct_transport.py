"""The quickest driver of a training: devices are called, not messaged, and exist only once they are drawn.

Work, codecs and aggregation are the real ones, and so is the resulting model. There are no signatures,
sealing or frames, so its bytes are payloads alone.
"""

import dataclasses
import functools
import time
from collections.abc import Mapping

import numpy as np

from ..coordinator import Training
from ..coordinator.client_registry import draw_from_sorted
from ..coordinator.quorum import MAX_REFUSED_ATTEMPTS, lacking, share_of, shortfall
from ..coordinator.training import PILOT_DEVICES
from ..coordinator.transport import Audience, ExchangeResult, Request, RunCost
from ..edge_client.client_update import ClientTask, Declined, EncodedResult, client_update
from ..edge_client.error_feedback import ErrorFeedback
from ..edge_client.hardware import hardware_class
from ..federated import Accumulator, Order
from ..foundation import FedlingError, Refusal
from ..ledger.entries import Receipt
from ..models.data import Source
from ..protocol import Traffic
from ..quantization import PatchHistory
from .executor import Executor

AT_ONCE = 16  # devices, so that memory stays flat in the cohort's size


class DirectTransport:
    def __init__(self, training: Training, sources: Mapping[str, Source], executor: Executor) -> None:
        self._training, self._sources, self._executor = training, sources, executor
        self._names, self._history = sorted(sources), PatchHistory(training.assets.basis)
        self._held: dict[str, tuple[tuple[bytes, ...], bytes]] = {}  # the digests of assets and model
        self._carried: dict[str, ErrorFeedback] = {}
        self._own: dict[str, np.ndarray] = {}
        self._receipts: dict[str, Receipt] = {}  # of the last cohort
        start = training.checkpoint
        self._bytes, self._first_bytes = Traffic(start.bytes.up, start.bytes.down), start.first_download_bytes
        self._began_s = time.monotonic() - start.elapsed_s

    def run(self) -> RunCost:
        outcome = None
        while call := self._training.advance(outcome):
            outcome = ExchangeResult(self._spent()) if call.whom.audience.is_delivery else self._answer(call)
        return self._spent()

    def _spent(self) -> RunCost:
        return RunCost(
            Traffic(self._bytes.up, self._bytes.down), self._first_bytes, time.monotonic() - self._began_s
        )

    def _answer(self, call: Request) -> ExchangeResult:
        settings, whom = self._training.settings, call.whom
        names = list(filter(whom.among, self._names)) if whom.among else self._names
        names = [name for name in names if name not in call.dropped] if call.dropped else names
        if len(names) < whom.least:
            raise FedlingError(lacking(whom.least, len(names)))
        if call.is_census:
            return ExchangeResult(self._spent(), online=frozenset(names))
        self._history.advance(call.collect.model, {model for _, model in self._held.values()})
        cohort, refused = [], {}
        for attempt in range(MAX_REFUSED_ATTEMPTS):
            if not (cohort := draw_from_sorted(names, whom.size, settings.seed, call.round, attempt)):
                return ExchangeResult(self._spent())
            order, accumulator = self._training.open(call, len(cohort) / len(names))
            if self._training.needs_pilot(accumulator, len(cohort)):
                pilot = draw_from_sorted(cohort, PILOT_DEVICES, settings.seed, attempt)
                if len(self._ask(call, pilot, order, accumulator)) < len(pilot):
                    collect = dataclasses.replace(call.collect, state=accumulator.report().state)
                    order, accumulator = self._training.open(
                        dataclasses.replace(call, collect=collect), len(cohort) / len(names)
                    )
            refused = self._ask(call, cohort, order, accumulator)
            accepted = {name: call.round for name in cohort if name not in refused}
            if whom.audience is not Audience.DRAW or len(accepted) >= share_of(settings.quorum, len(cohort)):
                return ExchangeResult(
                    self._spent(),
                    accumulator if accepted else None,
                    len(cohort),
                    accepted,
                    refused,
                    self._receipts,
                )
        raise FedlingError(
            f"{shortfall(call.round, settings.quorum, len(cohort), refused)} Finished rounds are kept."
        )

    def _ask(
        self, call: Request, cohort: list[str], order: Order, accumulator: Accumulator
    ) -> dict[str, str]:
        """Returns the refusals."""
        assets, run, refused = call.assets, self._training.checkpoint.run, {}
        self._receipts = {}

        def work(name: str) -> tuple[EncodedResult, Receipt] | Declined:
            examples = self._sources[name].read(assets.preprocessing.schema, assets.bundle.signature)
            carried = (
                self._carried[name].settle(run, call.accepted_rounds.get(name, 0))
                if name in self._carried
                else None
            )
            weights, own = call.collect.model.weights, self._own.get(name)
            client_task = ClientTask(
                name, call.round, order, weights, examples, carried, own, hardware_class(), np.inf
            )
            if isinstance(
                worked := (self._executor.update_fn or client_update)(client_task, assets), Declined
            ):
                return worked
            return worked, Receipt.unsigned(name, worked.coded, worked.examples)  # hashed on all cores

        for start in range(0, len(cohort), AT_ONCE):
            names = cohort[start : start + AT_ONCE]
            for name, answer in zip(
                names, self._executor.run([functools.partial(work, name) for name in names]), strict=True
            ):
                self._count_download(name, call)
                try:
                    if isinstance(answer, Declined):
                        raise Refusal(answer.reason)
                    worked, receipt = answer
                    self._bytes.up += len(worked.coded)
                    self._remember(name, call.round, worked)
                    accumulator.accumulate(
                        name, order.decode_result(worked.coded, assets.bundle, assets.basis.layout)
                    )
                    self._receipts[name] = receipt
                except Refusal as refusal:
                    refused[name] = str(refusal)
        return refused

    def _count_download(self, name: str, call: Request) -> None:
        assets, model = self._held.get(name, ((), b""))
        count = len(self._history.patch_from(model).content) + sum(map(len, call.assets.missing_from(assets)))
        self._bytes.down += count
        self._first_bytes += 0 if model else count
        self._held[name] = call.assets.digests, call.collect.model.digest

    def _remember(self, name: str, round: int, worked: EncodedResult) -> None:
        if worked.remainder is not None:
            self._carried.setdefault(name, ErrorFeedback()).propose(
                self._training.checkpoint.run, round, worked.remainder
            )
        if worked.own is not None:
            self._own[name] = worked.own
