"""Checking a run's ledger against what vouches for it: heads, the checkpoint and other peers' chains."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from ..federated.assets import Assets
from ..foundation import FedlingError, PathLike, Refusal, StoredFormat
from ..ledger.chain import CheckedChain
from ..ledger.credit import Claim, DeviceCredit, share_out
from ..ledger.entries import HEAD_BYTES, Entry, Fork, Head, Opening, Signer, head_text
from ..ledger.file import HEAD_FILE, LEDGER_FILE, ChainFile, read_heads
from ..ledger.replicas import ReplicaFolder, chain_name
from ..protocol.identity import COORDINATOR
from ..protocol.refusal_log import printable
from .run_folder import Checkpoint, RunFolder

MAX_PROBLEMS = 50


class LedgerReport(msgspec.Struct, kw_only=True):
    """What `fedling ledger verify` found: whether the ledger is valid, and each device's credit."""

    valid: bool
    problems: list[str]
    notes: list[str]
    entries: int
    chains: int
    rounds: int  # that the run's model holds
    head: str  # of the run's own chain
    heads_checked: int  # that were given
    signers: list[str]
    fleet_keys: list[str]
    exposed: list[str]  # peers that signed two histories
    credits: list[DeviceCredit]


class _PartysRound(msgspec.Struct):
    round: int = 0


class _PartysCheckpoint(msgspec.Struct):
    """As much of it as bears on the ledger."""

    rounds: list[_PartysRound]
    head: Head | None = None


_PARTYS_CHECKPOINT = StoredFormat("party checkpoint", 1, _PartysCheckpoint)


def verify_ledger(
    run: PathLike, heads: Sequence[PathLike] = (), fleet_key: bytes | None = None
) -> LedgerReport:
    """Each of `heads` is a device's state folder, another peer's run folder, or the text `NUMBER:HASH`.

    With a `fleet_key`, every signer must be enrolled in that fleet.
    """
    folder, check = RunFolder(Path(run)), _LedgerCheck(fleet_key)
    if not (folder.path / LEDGER_FILE).is_file():
        raise FedlingError(f"{folder.path / LEDGER_FILE} does not exist, so there is no ledger to verify.")
    own = check.read(ChainFile(folder.path / LEDGER_FILE))
    for place in heads:
        check.expect_all(own, _heads_at(place, own), place)
    tip = check.against_model(own, folder)
    check.changes_of_key(own)
    if own.openings and own.openings[0].signer.name != COORDINATOR:
        rounds = check.replicas(own, ReplicaFolder(folder.path))
    else:
        rounds = (
            [Claim(credit.name, credit.examples, credit.proof is not None) for credit in entry.credits or ()]
            for entry in own.rounds_behind(tip)
        )
    credits = [] if check.problems else share_out(rounds)
    openings = [opening for chain in check.chains for opening in chain.openings]
    return LedgerReport(
        valid=not check.problems and not check.exposed,
        problems=check.problems[:MAX_PROBLEMS],
        notes=list(check.notes),
        entries=sum(len(chain.lines) for chain in check.chains),
        chains=len(check.chains),
        rounds=own.lines[tip - 1].round if tip else 0,
        head=head_text(own.lines[-1].head) if own.lines else "",
        heads_checked=len(heads),
        signers=sorted({f"{printable(one.signer.name)} {one.signer.key.hex()}" for one in own.openings}),
        fleet_keys=sorted({opening.fleet_key.hex() for opening in openings if opening.fleet_key}),
        exposed=sorted(printable(signer.name) for signer in check.exposed.values()),
        credits=credits,
    )


class _LedgerCheck:
    def __init__(self, fleet_key: bytes | None) -> None:
        self._fleet_key = fleet_key
        self.problems: list[str] = []
        self.notes: dict[str, None] = {}
        self.chains: list[CheckedChain] = []
        self.exposed: dict[bytes, Signer] = {}
        self._vouched = defaultdict[CheckedChain, int](int)  # the last entry that a head or checkpoint names

    def read(self, file: ChainFile) -> CheckedChain:
        chain = CheckedChain(file, self._fleet_key)
        self.chains.append(chain)
        if chain.is_private:
            self.notes["The run is private, so its entries name no devices."] = None
        if chain.fault:
            self.problems.append(chain.fault)
        elif file.is_torn():
            self.problems.append(
                f"{file.path} ends in half a line. If a power cut left it, resuming mends it."
            )
        return chain

    def expect(self, chain: CheckedChain, head: Head, whose: str) -> None:
        path, length = chain.file.path, len(chain.lines)
        if chain.holds(head):
            self._vouched[chain] = max(self._vouched[chain], head[0])
        elif not chain.fault:
            self.problems.append(
                f"{whose} is entry {head[0]}, and {path} ends at {length}: its tail was cut."
                if head[0] > length
                else f"{whose} is not entry {head[0]} of {path}: it is rewritten, or another run's."
            )

    def expect_all(self, chain: CheckedChain, held: dict[bytes, list[Head]], place: object) -> None:
        """The latest head, and the older ones that came in this ledger's runs."""
        *older, (_, latest) = ((run, head) for run, heads in held.items() for head in heads)
        self.expect(chain, latest, f"The head of {place}")
        runs, strange = {opening.run for opening in chain.openings}, []
        for run, head in older:
            if run in runs or chain.holds(head):
                self.expect(chain, head, f"An older head of {place}")
            else:
                strange.append(head_text(head))
        if strange:
            note = f"{place} also holds heads that are not in this ledger, such as {strange[-1]}."
            self.notes[f"{note} If it took part in no other run, this one was rewritten."] = None

    def changes_of_key(self, chain: CheckedChain) -> None:
        """Anyone can append entries under a new key and the coordinator's name."""
        self.problems += [
            f"{chain.file.path}, line {number}: the signer's key changes, and no fleet, checkpoint or head "
            "vouches for the new one. If the change is yours, give a head from after it."
            for number in chain.new_keys
            if number > self._vouched[chain] and not chain.fault
        ]

    def against_model(self, chain: CheckedChain, folder: RunFolder) -> int:
        """Returns the number of the entry of the run's model."""
        if chain.lines and (first := chain.lines[0].round):
            self.notes[f"The ledger begins after round {first}."] = None
        checkpoint = self._checkpoint(chain, folder)
        if checkpoint is None or checkpoint.head is None:
            self.notes["No checkpoint names an entry, so the ledger was not compared with a model."] = None
            return len(chain.lines)
        self.expect(chain, checkpoint.head, "The checkpoint's head")
        if not chain.holds(checkpoint.head):
            return len(chain.lines)
        number = checkpoint.head[0]
        if isinstance(checkpoint, Checkpoint) and not checkpoint.centres:
            model = checkpoint.state.model.restored(Assets(checkpoint.assets).basis)
            if model.digest not in chain.lines[number - 1].models:
                self.problems.append(f"The checkpoint's model is not the one that entry {number} names.")
        kept = chain.lineage(number)
        if undone := sum(not one.is_opening and n not in kept for n, one in enumerate(chain.lines, 1)):
            self.notes[f"{undone} rounds are not in the run's model, as after a rollback."] = None
        return number

    def replicas(self, own: CheckedChain, folder: ReplicaFolder) -> Iterable[list[Claim]]:
        """Check the other peers' chains. Returns each round's claims."""
        opening, chains = own.openings[0], {chain_name(own.openings[0].signer.key): own}
        for file in folder.files():
            chain = chains[file.path.stem] = self.read(file)
            for other in chain.openings:
                is_its = chain_name(other.signer.key) == file.path.stem and chain.file != own.file
                if not is_its or (other.run, other.fleet_key) != (opening.run, opening.fleet_key):
                    self.problems.append(f"{file.path} holds a chain of another peer, run or fleet.")
        try:
            if (holdings := folder.holdings()) is None:
                raise Refusal("it is missing")
            holdings.check(opening.signer.key, opening.run)
            for fork in holdings.forks:
                self._expose(fork, opening)
            for name, head in holdings.heads.items():
                if name in chains:
                    self.expect(chains[name], head, "The head that this peer listed")
                else:
                    self.problems.append(f"{folder.file(name).path} is missing.")
        except (FedlingError, Refusal) as error:
            self.problems.append(f"{folder.holdings_file}: {str(error).rstrip('.')}.")
        return [] if self.problems else self._peers_claims(list(chains.values()))

    def _checkpoint(self, chain: CheckedChain, folder: RunFolder) -> Checkpoint | _PartysCheckpoint | None:
        """A party's that names no entry is compared here instead, by its rounds."""
        file = folder.path / "checkpoint"
        try:
            if not (file.is_file() and _is_a_partys(file)):
                return folder.checkpoint()
            if (checkpoint := _PARTYS_CHECKPOINT.read(file)).head:
                return checkpoint
            self._against_party(chain, checkpoint)
        except FedlingError as error:
            self.problems.append(str(error))
        return None

    def _against_party(self, chain: CheckedChain, checkpoint: _PartysCheckpoint) -> None:
        """Where a host's checkpoint names no entry, its ledger may be one round behind."""
        saved = max((one.round for one in checkpoint.rounds), default=0)
        if not chain.fault and (reached := chain.lines[-1].round) < saved - 1:
            self.problems.append(
                f"The checkpoint is of round {saved}, and {chain.file.path} ends at round {reached}: "
                "its tail was cut."
            )

    def _peers_claims(self, chains: list[CheckedChain]) -> Iterable[list[Claim]]:
        published: dict[str, set[bytes]] = defaultdict(set)
        for chain in chains:
            published[chain.openings[0].signer.name].update(
                line.models[0] for line in chain.lines if line.models
            )
        rounds, unconfirmed = defaultdict[int, dict[str, Claim]](dict), 0
        for chain in chains:
            if (signer := chain.openings[0].signer).key in self.exposed:
                continue
            for entry in chain.rounds_behind(len(chain.lines)):
                unconfirmed += sum(
                    credit.update not in published[credit.name] for credit in entry.credits or ()
                )
                if entry.examples:
                    rounds[entry.round][signer.name] = Claim(signer.name, entry.examples, signed=True)
        if unconfirmed:
            note = f"{unconfirmed} models that peers averaged are not in this copy of their makers' chains."
            self.notes[note] = None
        return [list(claims.values()) for claims in rounds.values()]

    def _expose(self, fork: Fork, opening: Opening) -> None:
        first, second = Entry.unpacked(fork.first), Entry.unpacked(fork.second)
        fork.signer.check(opening.fleet_key)
        for entry in (first, second):
            entry.check(fork.signer.key, opening.run)
        if not first.contradicts(second):
            raise Refusal("it accuses a peer of two entries that agree")
        self.exposed[fork.signer.key] = fork.signer


def _is_a_partys(checkpoint: Path) -> bool:
    with checkpoint.open("rb") as file:
        return file.readline(100).startswith(b"fedling party checkpoint ")


def _heads_at(place: PathLike, own: CheckedChain) -> dict[bytes, list[Head]]:
    path = Path(place)
    if holdings := path.is_dir() and ReplicaFolder(path).holdings():
        if own.openings and (head := holdings.heads.get(chain_name(own.openings[0].signer.key))):
            return {b"": [head]}
        raise FedlingError(f"The peer of {path} holds no entry of this peer's chain.")
    path = path / HEAD_FILE if path.is_dir() else path
    if path.is_file() and (held := read_heads(path)):
        return held
    if found := re.fullmatch(rf"([0-9]{{1,14}}):([0-9a-fA-F]{{{2 * HEAD_BYTES}}})", str(place).strip()):
        return {b"": [(int(found[1]), bytes.fromhex(found[2]))]}
    raise FedlingError(
        f"{place} gives no head. Name a device's state folder, its {HEAD_FILE} file, a peer's run folder, "
        "or a head as NUMBER:HASH."
    )
