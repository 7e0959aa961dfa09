"""What one update costs the coordinator, from its frame to the sum."""

import time
from dataclasses import dataclass

import numpy as np

from ...coordinator.endpoint import take_frame
from ...coordinator.replies import ReplyAccumulator
from ...federated import Clipped, Compressed, LocalResult, LocalSgd, Order, WeightedMean, layout_of
from ...models.bundle import Export
from ...models.examples import Examples
from ...models.trainer import Trainer
from ...protocol import Identity, Keys, frames
from ...protocol.identity import COORDINATOR
from ...protocol.keys import seal
from ...protocol.messages import Reply
from ...protocol.transfers import Transfers
from ...quantization import RoundInfo, auto
from ..virtual_network import IN_MEMORY

_DISTINCT = 16  # devices that really train
_CASES = {
    "often": RoundInfo(50, 100, 1.0),
    "rarely": RoundInfo(50, 100, 0.1),
    "rarely, with Adam": RoundInfo(50, 100, 0.1, adaptive=True),
}


@dataclass(frozen=True)
class Intake:
    """How fast a coordinator takes in updates, under one setting of the codec."""

    case: str
    update_bytes: float
    updates_per_cpu_s: float


def intake(exported: Export, data: Examples, updates: int = 1000) -> list[Intake]:
    """Parsing, checking the signature, unsealing, decoding, clipping and adding, for each case of `auto`."""
    bundle, layout, rng = exported.bundle, layout_of(exported.bundle), np.random.default_rng(0)
    trainer, results = Trainer(bundle), []
    for _ in range(_DISTINCT):
        batches = np.array_split(rng.permutation(len(data)), -(-len(data) // bundle.batch_size))
        fit = trainer.fit(exported.weights, data, batches, 0.05, rng=rng)
        results.append(
            LocalResult(len(data), np.array([fit.loss_sum, fit.rows]), fit.weights - exported.weights)
        )

    coordinator = Identity(COORDINATOR, Keys.generate(), IN_MEMORY)
    device, epoch = Keys.generate(), bytes(8)
    aggregator, state, measured = Compressed(Clipped(WeightedMean()), auto().uplink), {}, []
    for case, round_info in [("", _CASES["often"]), *_CASES.items()]:  # the first sets the caps
        count = updates if case else _DISTINCT
        order = Order(LocalSgd(0.05), aggregator.upload(state, layout, round_info), 0)
        coded = [order.encode_result(result, None, layout, rng)[0] for result in results]
        replies = []
        for number in range(count):
            topic = IN_MEMORY.topics.up(name := f"device-{number}")
            sealed = seal(
                coded[number % _DISTINCT], coordinator.keys.sealing_key, frames.seal_context(topic, epoch, 1)
            )
            replies.append(
                (name, frames.signed_frame(device, frames.context(topic, epoch), Reply(1), [sealed]))
            )

        accumulator = aggregator.zero(state, layout)
        total = ReplyAccumulator(coordinator, epoch, 1, order, bundle, accumulator.accumulate)
        transfers, began_s = Transfers(), time.process_time()
        for name, frame in replies:
            context = frames.context(IN_MEMORY.topics.up(name), epoch)
            incoming = take_frame(
                name, frames.parse(frame), device.verifying_key, context, transfers, lambda *_: 2**20, 0
            )
            if refusal := total.take(incoming):
                raise RuntimeError(refusal)
        state = accumulator.report().state
        rate = count / (time.process_time() - began_s)
        measured.append(Intake(case, float(np.mean(list(map(len, coded)))), rate))
    return measured[1:]
