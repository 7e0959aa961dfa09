"""The devices that the coordinator knows, what they hold, and which are online."""

from collections.abc import Callable, Set
from dataclasses import dataclass

from ..foundation import Refusal
from ..protocol import Identity
from ..protocol.identity import STAFF_MARK, WORKERS
from ..protocol.messages import Dismiss, Message, Rejoin, Standing, Status

MAX_MEMBERS = 2_000_000
REMEMBERED_SESSIONS = 64

Revoked = Callable[[], Set[str]]  # asked often, so that a revocation takes effect at once


class JoinRefused(Refusal):
    """A refusal that the device is told of, since the same status would be refused again."""

    def __init__(self, why: str, answer: Message | None = None) -> None:
        super().__init__(why)
        self.answer = answer or Dismiss(why)


@dataclass(slots=True)
class Member:
    """A device or worker that has joined: its keys, its session and what it holds."""

    verifying_key: bytes
    sealing_key: bytes = b""
    serial: int = 0
    session: bytes = b""
    counter: int = -1
    connections: int = 0
    assets: tuple[bytes, ...] = ()
    model: bytes = b""
    old_sessions: tuple[bytes, ...] = ()


class ClientRegistry:
    """The nodes that have joined this server, as their verified statuses describe them."""

    def __init__(self, identity: Identity, revoked: Revoked) -> None:
        self._identity, self.revoked = identity, revoked
        self.members: dict[str, Member] = {}
        self.online: set[str] = set()  # devices that may be drawn
        self.workers: set[str] = set()  # those that are online

    def present(self) -> set[str]:
        """The devices that are online, now that any which were revoked have been removed."""
        self.online -= (revoked := self.revoked())
        self.workers -= revoked
        return self.online

    def admit(self, name: str, status: Status) -> int | None:
        """Take in a verified status. Returns the connections made since the last, or None for a repeat."""
        if name in self.revoked():
            raise JoinRefused(f"{name!r} is revoked")
        member = self.members.get(name)
        if member is None or member.verifying_key != status.verifying_key:
            member = self.members[name] = self._newcomer(name, status, member)
        if status.session in member.old_sessions:
            raise JoinRefused("its status is a replay", Rejoin())
        if status.session != member.session:
            if member.session:
                member.old_sessions = (*member.old_sessions, member.session)[-REMEMBERED_SESSIONS:]
            member.session, member.counter, member.connections = status.session, -1, 0
        if status.counter <= member.counter:
            return None
        connections = max(status.connections - member.connections, 0)
        member.counter, member.connections = status.counter, status.connections
        self.note(name, status.standing)
        return connections

    def note(self, name: str, standing: Standing) -> None:
        member, present = self.members[name], self.workers if name in WORKERS else self.online
        member.assets, member.model = standing.assets, standing.model
        (present.discard if standing.paused else present.add)(name)

    def _newcomer(self, name: str, status: Status, holder: Member | None) -> Member:
        """An enrolled name belongs to its latest card. Any other belongs to its first key, while online."""
        card = status.card
        if name.startswith(STAFF_MARK) and not (name in WORKERS and card):
            raise Refusal("it is neither a device nor a worker")
        self._identity.check(name, status.verifying_key, card)
        if self._identity.fleet_key is None:
            if name in self.online:
                raise JoinRefused(f"the name {name!r} is in use by another device")
        elif holder and card and card.serial < holder.serial:
            raise JoinRefused(f"{name!r} has been renewed, and this is an older identity file")
        if holder is None and len(self.members) >= MAX_MEMBERS:
            raise Refusal(f"the fleet already has {MAX_MEMBERS} devices")
        return (
            Member(status.verifying_key, card.sealing_key, card.serial)
            if card
            else Member(status.verifying_key)
        )
