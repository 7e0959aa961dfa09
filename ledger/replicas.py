"""The other peers' chains in a run folder, and their holder's signed list of what it has."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..foundation import read_json, write_json
from ..protocol import Keys
from ..protocol.keys import verify
from .entries import CHAIN_NAME_BYTES, Entry, Fork, Head, Signature
from .file import ChainFile


class Holdings(msgspec.Struct, frozen=True):
    """A peer's signed list of the chains that it holds, and of the forks that it has seen."""

    heads: dict[str, Head]  # by chain, the holder's own among them
    forks: list[Fork]
    signature: Signature = bytes(64)

    def check(self, key: bytes, run: bytes) -> None:
        verify(key, self.signature, self.content(run))

    def content(self, run: bytes) -> bytes:
        return msgspec.msgpack.encode(("fedling holdings", run, self.heads, self.forks))


def chain_name(key: bytes) -> str:
    return key[:CHAIN_NAME_BYTES].hex()


@dataclass(frozen=True)
class ReplicaFolder:
    """The folder in which a gossip peer keeps its copies of the other peers' chains."""

    run: Path

    @property
    def path(self) -> Path:
        return self.run / "replicas"

    @property
    def holdings_file(self) -> Path:
        return self.path / "holdings.json"

    def file(self, name: str) -> ChainFile:
        return ChainFile(self.path / f"{name}.jsonl")

    def files(self) -> Iterator[ChainFile]:
        return map(ChainFile, sorted(self.path.glob("*.jsonl")))

    def extend(self, name: str, packed: Iterable[bytes]) -> None:
        """Not durably: the neighbours have whatever a power cut loses."""
        self.path.mkdir(exist_ok=True)
        self.file(name).append(map(Entry.unpacked, packed), durable=False)

    def holdings(self) -> Holdings | None:
        return read_json(self.holdings_file, "holdings", 1, Holdings) if self.holdings_file.exists() else None

    def list_holdings(self, heads: dict[str, Head], forks: list[Fork], keys: Keys, run: bytes) -> None:
        self.path.mkdir(exist_ok=True)
        signature = keys.sign(Holdings(heads, forks).content(run))
        write_json(self.holdings_file, "holdings", 1, Holdings(heads, forks, signature))
