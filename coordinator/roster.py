"""The devices that the coordinator knows, what they hold, and who is drawn for a round."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from ..foundation import Refusal
from ..protocol.messages import Status

MAX_MEMBERS = 2_000_000
REMEMBERED_SESSIONS = 64


class NameTaken(Refusal):
    pass


@dataclass(slots=True)
class Member:
    verifying_key: bytes
    session: bytes = b""
    counter: int = -1
    connections: int = 0
    assets: tuple[bytes, ...] = ()
    model: bytes = b""
    old_sessions: deque[bytes] = field(default_factory=lambda: deque(maxlen=REMEMBERED_SESSIONS))


class Roster:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self.online: set[str] = set()

    def admit(self, name: str, status: Status) -> int | None:
        """Take in a verified status. Returns the connections made since the last, or None for a repeat.

        A name belongs to the key that first used it, for as long as that device stays online.
        """
        member = self.members.get(name)
        if member is None or member.verifying_key != status.verifying_key:
            if name in self.online:
                raise NameTaken(f"the name {name!r} is in use by another device")
            if len(self.members) >= MAX_MEMBERS:
                raise Refusal(f"the fleet already has {MAX_MEMBERS} devices")
            member = self.members[name] = Member(status.verifying_key)
        if status.session in member.old_sessions:
            raise Refusal("its status is a replay")
        if status.session != member.session:
            member.old_sessions.append(member.session)
            member.session, member.counter, member.connections = status.session, -1, 0
        if status.counter <= member.counter:
            return None
        connections = max(status.connections - member.connections, 0)
        member.counter, member.connections = status.counter, status.connections
        member.assets, member.model = status.assets, status.model
        self.online.add(name)
        return connections

    def draw(self, count: int, *seed: int) -> list[str]:
        """A uniform sample of the online devices. It depends on their names, not on when they came."""
        names = sorted(self.online)
        picks = np.random.default_rng(seed).choice(len(names), min(count, len(names)), replace=False)
        return [names[pick] for pick in sorted(picks)]
