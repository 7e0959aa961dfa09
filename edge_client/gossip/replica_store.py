"""A peer in its run folder: the usual checkpoint and history, and its replica of the ledger."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterable

import msgspec
import numpy as np

from ...experiment import RoundRecord, RunFolder
from ...experiment.run_folder import Checkpoint
from ...federated import LearningState
from ...foundation import FedlingError, Refusal
from ...ledger.entries import Entry, Head
from ...ledger.file import LEDGER_FILE, ChainFile
from ...ledger.replicas import ReplicaFolder, chain_name
from ...protocol import Keys, Traffic
from .learner import GossipPlan, Learner
from .replica import Replica

log = logging.getLogger(__name__)

MAX_DEFAULT_EVALUATIONS = 50


def is_evaluated(plan: GossipPlan, round: int) -> bool:
    every = plan.task.training.evaluate_every or math.ceil(plan.rounds / MAX_DEFAULT_EVALUATIONS)
    return round % every == 0 or round >= plan.rounds


def metrics_of(
    plan: GossipPlan, state: LearningState, learners: Iterable[Learner]
) -> dict[str, float | None]:
    """Of the published model: on the test file, or else on these learners' data."""
    trainer, test = plan.assets.trainer, plan.prepared.test
    if test is None:
        return dict(trainer.metrics(np.sum([learner.evaluate(state) for learner in learners], axis=0)))
    return dict(
        trainer.metrics(
            trainer.evaluate(state.model.weights, plan.assets_for(state).preprocessing.scaled(test))
        )
    )


def total(traffic: Iterable[Traffic]) -> Traffic:
    ups, downs = zip(*((one.up, one.down) for one in traffic), strict=True)
    return Traffic(sum(ups), sum(downs))


def checkpoint_after(
    before: Checkpoint,
    plan: GossipPlan,
    state: LearningState,
    record: RoundRecord,
    names: Iterable[str],
    head: Head,
) -> Checkpoint:
    """`names` are the peers whose work went into the round."""
    return msgspec.structs.replace(
        before,
        assets=plan.assets.with_preprocessing(plan.assets_for(state).preprocessing).blobs,
        round=record.round,
        head=head,
        states=[state],
        accepted_rounds=before.accepted_rounds | dict.fromkeys(names, record.round),
        updates=before.updates + record.updates,
        bytes=record.bytes,
        elapsed_s=record.elapsed_s,
    )


def first_checkpoint(plan: GossipPlan, fingerprint: dict[str, str]) -> Checkpoint:
    return Checkpoint(run=plan.run, fingerprint=fingerprint, assets=plan.assets.blobs, states=[plan.first])


def commit(folder: RunFolder, plan: GossipPlan, checkpoint: Checkpoint) -> None:
    folder.commit(checkpoint.with_models(lambda model: model.slimmed(plan.assets.basis)))


class ReplicaStore:
    """A replica on disk."""

    def __init__(self, folder: RunFolder, keys: Keys, run: bytes) -> None:
        self._own, self._others = ChainFile(folder.path / LEDGER_FILE), ReplicaFolder(folder.path)
        self._keys, self._run, self._own_name = keys, run, chain_name(keys.verifying_key)
        self._written: dict[str, int] = {}

    def clear(self) -> None:
        """Of a run that stopped before its first checkpoint."""
        for file in (self._own, *self._others.files()):
            file.path.unlink(missing_ok=True)

    def load(self, replica: Replica) -> None:
        """A damaged chain of another peer is fetched again. Its own must be whole."""
        for file in (self._own, *self._others.files()):
            try:
                if file.mended():
                    self._load(replica, file)
            except Refusal as refusal:
                if file is self._own:
                    raise FedlingError(
                        f"{file.path} is damaged or another key's ({refusal}). "
                        "Restore it, or choose another folder."
                    ) from None
                log.warning("Fetching %s again, as %s.", file.path, refusal)
                file.path.unlink()
        with contextlib.suppress(FedlingError, Refusal):
            holdings = self._others.holdings()
            replica.take((), holdings.forks if holdings else ())

    def require(self, replica: Replica, head: Head) -> None:
        """Its own chain must hold the checkpoint's `head`, and any later one that this folder has listed."""
        heads = [head]
        with contextlib.suppress(FedlingError):
            holdings = self._others.holdings()
            heads += filter(None, [holdings.heads.get(self._own_name)] if holdings else ())
        for one in heads:
            if not ((entry := replica.own.at(one[0])) and entry.head == one):
                raise FedlingError(
                    f"{self._own.path} is missing or cut short: it lacks entry {one[0]}. Going on would sign "
                    "a second history, for which the others leave a peer out. Restore it; each other peer "
                    f"has a copy as replicas/{self._own_name}.jsonl."
                )

    def writer(self, replica: Replica) -> Callable[[Entry | None], None]:
        """What stores the replica as it is now, and then a new entry of its own. It may run on any thread."""
        chains = {name.hex(): chain for name, chain in replica.chains.items() if chain.last or chain.fork}
        news = {name: chain.packed[self._written.get(name, 0) :] for name, chain in chains.items()}
        heads = {name: chain.last.head for name, chain in chains.items() if chain.last}
        forks = [chain.fork for chain in chains.values() if chain.fork]
        self._written |= {name: head[0] for name, head in heads.items()}

        def write(entry: Entry | None) -> None:
            self._own.append([*map(Entry.unpacked, news.pop(self._own_name, ())), *filter(None, [entry])])
            if entry:
                self._written[self._own_name], heads[self._own_name] = entry.number, entry.head
            for name, packed in news.items():
                if packed:
                    self._others.extend(name, packed)
            self._others.list_holdings(heads, forks, self._keys, self._run)

        return write

    def _load(self, replica: Replica, file: ChainFile) -> None:
        name = self._own_name if file is self._own else file.path.stem
        packed = [e.packed for e in file.entries()]
        replica.take([(bytes.fromhex(name) if file is self._own else b"", packed)], ())
        if not any(key.hex() == name and chain.packed == packed for key, chain in replica.chains.items()):
            raise Refusal("its entries do not follow one another")
        self._written[name] = len(packed)
