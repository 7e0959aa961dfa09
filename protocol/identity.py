"""Who a node is: its keys, the fleet's signature on them, and the file that holds both."""

import stat
from pathlib import Path

import msgspec

from ..foundation import FedlingError, PathLike, Refusal, read_json, write_json
from .broker import Broker
from .floor import Floor
from .keys import Keys, verify
from .messages import Card, Key

# No device's name begins with this mark.
STAFF_MARK = "@"
COORDINATOR = "@coordinator"
OPERATOR = "@operator"
MAX_WORKERS = 64


def worker_name(number: int) -> str:
    return f"@worker-{number}"


WORKERS = frozenset(worker_name(number) for number in range(1, MAX_WORKERS + 1))


def _card_content(name: str, verifying_key: bytes, sealing_key: bytes, serial: int) -> bytes:
    return msgspec.msgpack.encode(("fedling card", name, verifying_key, sealing_key, serial))


def issue_card(issuer: Keys, name: str, keys: Keys, serial: int = 0) -> Card:
    content = _card_content(name, keys.verifying_key, keys.sealing_key, serial)
    return Card(keys.sealing_key, serial, issuer.sign(content))


def check_card(fleet_key: bytes | None, name: str, verifying_key: bytes, card: Card | None) -> None:
    """Refuse a key unless that fleet enrolled it under that name. Without a fleet, any will do."""
    if fleet_key is None:
        return
    try:
        if card is None:
            raise Refusal
        verify(fleet_key, card.signature, _card_content(name, verifying_key, card.sealing_key, card.serial))
    except Refusal:
        raise Refusal(f"this fleet has not enrolled its key as {name!r}") from None


class Identity(msgspec.Struct, frozen=True):
    """A node's name, secret keys and broker and, if it is enrolled, its fleet's word for them."""

    name: str
    keys: Keys
    broker: Broker
    fleet_key: Key | None = None  # verifies cards. Without it, any peer is believed
    card: Card | None = None
    floor: Floor = Floor()

    @classmethod
    def unenrolled(cls, name: str, broker: Broker) -> "Identity":
        """With new keys, for a broker on loopback or in memory."""
        return cls(name, Keys.generate(), broker)

    @classmethod
    def given(cls, file: PathLike | None, broker: str | None, name: str | None, usage: str) -> "Identity":
        """From a command's options: either an identity file, or a broker on loopback and a name."""
        if file and not (broker or name):
            return cls.load(file)
        if broker and name is not None and not file:
            return cls.unenrolled(name, Broker.on_loopback(broker))
        raise FedlingError(usage)

    def with_keys_in(self, file: Path) -> "Identity":
        """A node that is not enrolled keeps its keys in a file, so that it is the same after a restart."""
        return self if self.fleet_key else msgspec.structs.replace(self, keys=Keys.kept_in(file))

    def with_card(self) -> "Identity":
        """A node that is not enrolled signs its own, only to pass on the key that others seal for."""
        return msgspec.structs.replace(self, card=self.card or issue_card(self.keys, self.name, self.keys))

    def check(self, name: str, verifying_key: bytes, card: Card | None) -> None:
        """Refuse a peer's key unless this fleet enrolled it under that name."""
        check_card(self.fleet_key, name, verifying_key, card)

    def save(self, path: Path) -> None:
        # A Fedling that reads only version 1 would ignore a floor.
        write_json(path, "identity", 2 if self.floor else 1, self, private=True)

    @classmethod
    def load(cls, path: PathLike) -> "Identity":
        path = Path(path)
        identity = read_json(path, "identity", 2, cls)
        try:
            if identity.fleet_key is None:
                raise Refusal
            identity.check(identity.name, identity.keys.verifying_key, identity.card)
        except Refusal:
            raise FedlingError(f"{path} was altered: its fleet did not sign this name and key.") from None
        _make_private(path)
        return identity


def _make_private(path: Path) -> None:
    """Copying a file often opens it to all users."""
    if path.stat().st_mode & (stat.S_IROTH | stat.S_IWOTH | stat.S_IRGRP | stat.S_IWGRP):
        try:
            path.chmod(0o600)
        except OSError:
            raise FedlingError(f"Other users can read the keys in {path}. Run: chmod 600 {path}") from None
