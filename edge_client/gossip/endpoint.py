"""A peer's side of every conversation: who is present on which broker, signing, verifying and counting."""

import functools
import logging
import math
import os
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from ...experiment.task.settings.gossip import MAX_PEERS
from ...foundation import FedlingError, Refusal
from ...ledger.entries import Signer
from ...protocol import Identity, Traffic, frames
from ...protocol.identity import STAFF_MARK
from ...protocol.keys import seal
from ...protocol.node import Connected, Disconnected, Publish, Received
from ...protocol.refusal_log import RefusalLog
from .messages import BODIES, Entries, Heads, Hello, PeerMessage, Share

log = logging.getLogger(__name__)

ECHO_S = 10.0
REPEAT_S = 1.0
PURPOSES = ("model", "ledger", "membership")


@dataclass(slots=True)
class Contact:
    """What a peer knows of another: its greeting, its key and the brokers that reach it."""

    hello: Hello
    signer: Signer
    brokers: set[int] = field(default_factory=set)
    route: int = 0  # the broker that it was last heard through


@dataclass(frozen=True)
class VerifiedPeerMessage:
    """A frame from a known peer, with its message if it is a signed one."""

    name: str
    frame: frames.Frame  # verified, if it is signed
    message: PeerMessage | None


@functools.lru_cache(maxsize=4096)  # each comes through every broker, and to every peer of a simulation
def _hello_of(name: str, topic: str, payload: bytes, fleet_key: bytes | None) -> tuple[Hello, Signer]:
    signed = frames.parse(payload, BODIES)
    if not isinstance(signed, frames.Signed) or not isinstance(hello := signed.message, Hello):
        raise Refusal("it is no greeting")
    signed.verify(hello.verifying_key, frames.context(topic))
    seal(b"", hello.sealing_key, b"")  # refuses a key that nothing can be sealed to
    signer = Signer(name, hello.verifying_key, hello.card)
    signer.check(fleet_key)
    return hello, signer


class PeerEndpoint:
    """A gossip peer's messaging: it tracks who is present, and signs, verifies and counts frames."""

    def __init__(self, identity: Identity, run: bytes, revoked: Callable[[], Set[str]]) -> None:
        self.identity, self._run, self._topics, self.revoked = identity, run, identity.broker.topics, revoked
        self.session, self.done = os.urandom(8), 0
        self.contacts: dict[str, Contact] = {}  # all that were ever present
        self.present: set[str] = set()
        self.changes = 0  # rises whenever the peers that are present, or their greetings, change
        self.traffic = {purpose: Traffic() for purpose in PURPOSES}
        self.refusals = RefusalLog(log)
        self.address = self._topics.peer_address(identity.name, identity.keys.verifying_key)
        self._own_topic = self._topics.presence(identity.name)
        self._inbound = self._topics.between(identity.name, "")  # what the topics to this peer begin with
        self._outbox: list[Publish] = []
        self._brokers: set[int] = set()
        self._greet_at_s: dict[int, float] = {}
        self._echo_by_s, self._echoed = math.inf, False

    @property
    def wake_at_s(self) -> float:
        return min((self._echo_by_s, *self._greet_at_s.values()))

    def take_outbox(self) -> list[Publish]:
        outbox, self._outbox = self._outbox, []
        return outbox

    def link_changed(self, event: Connected | Disconnected, now_s: float) -> None:
        if isinstance(event, Connected):
            self._brokers.add(event.broker)
            self.traffic["membership"].count_connection(self.address)
            self._greet(event.broker)
            self._echo_by_s = math.inf if self._echoed else now_s + ECHO_S
        else:
            self._brokers.discard(event.broker)
            self._echo_by_s = math.inf
            for name in list(self.present):
                self._absent(name, event.broker)

    def tick(self, now_s: float) -> None:
        if now_s >= self._echo_by_s:  # MQTT 3.1.1 reports success for a publish that the broker discards
            raise FedlingError(
                f"The broker took a message on {self._own_topic} and did not deliver it. "
                "Check that its access rules allow this topic."
            )
        for broker in [broker for broker, at_s in self._greet_at_s.items() if now_s >= at_s]:
            del self._greet_at_s[broker]
            self._greet(broker)

    def greet_all(self) -> None:
        for broker in sorted(self._brokers):
            self._greet(broker)

    def send(
        self, name: str, message: PeerMessage, parts: Sequence[frames.Part] = (), *, everywhere: bool = False
    ) -> None:
        """`everywhere` tries all brokers, since one may have died without a word."""
        context = self.context(name, self.identity.name, self.contacts[name].hello.session)
        self.relay(
            name, frames.signed_frame(self.identity.keys, context, message, parts), message, everywhere
        )

    def relay(
        self, name: str, frame: bytes, message: PeerMessage | None = None, everywhere: bool = False
    ) -> None:
        contact, topic = self.contacts[name], self._topics.between(name, self.identity.name)
        brokers = sorted(contact.brokers, key=lambda broker: (broker != contact.route, broker))
        for broker in brokers if everywhere else brokers[:1]:
            self._outbox.append(Publish(topic, frame, broker=broker))
            self._count(topic, frame, message, sent=True)

    def context(self, recipient: str, sender: str, session: bytes) -> bytes:
        return frames.context(self._topics.between(recipient, sender), self._run, session)

    def receive(self, event: Received, now_s: float) -> VerifiedPeerMessage | None:
        if event.topic.startswith(self._inbound):
            return self._open(event)
        self.traffic["membership"].count_down(event.topic, len(event.payload))
        if event.topic == self._own_topic:
            self._hear_own(event, now_s)
        elif name := self._topics.sender(event.topic, self._topics.presence):
            self._hear_presence(name, event)
        return None

    def _open(self, event: Received) -> VerifiedPeerMessage | None:
        own = self.identity.name
        name = self._topics.sender(event.topic, lambda sender: self._topics.between(own, sender))
        if name is None or name not in self.contacts or name in self.revoked():
            return None  # if its greeting is still on the way, it will ask again
        contact, frame = self.contacts[name], frames.parse(event.payload, BODIES)
        message: Any = None
        if isinstance(frame, frames.Signed):
            frame.verify(contact.hello.verifying_key, self.context(own, name, self.session))
            message, contact.route = frame.message, event.broker
            self._present(name, event.broker)
        self._count(event.topic, event.payload, message, sent=False)
        return VerifiedPeerMessage(name, frame, message)

    def _hear_presence(self, name: str, event: Received) -> None:
        if event.payload in (frames.GONE, b""):
            self._absent(name, event.broker)
            return
        hello, signer = _hello_of(name, event.topic, event.payload, self.identity.fleet_key)
        known = self.contacts.get(name)
        if name.startswith(STAFF_MARK) or (known is None and len(self.contacts) >= MAX_PEERS):
            raise Refusal("it cannot be a peer of this run")
        if hello.run != self._run:
            raise Refusal(
                f"{name!r} runs another task. Peers need the same model, columns, classes, seed, "
                "compression preset, run_name, neighbours and rewire_every"
            )
        if known and known.hello.session != hello.session:
            if known.signer.key != signer.key and not self._displaces(signer, known):
                raise Refusal(f"the name {name!r} belongs to another key")
            if event.retained and known.brokers:
                return  # left on this broker by an earlier start
        if known is None or known.hello.session != hello.session:
            known = self.contacts[name] = Contact(hello, signer)
            self.changes += 1
        self.changes += known.hello.done != hello.done
        known.hello = hello
        self._present(name, event.broker)

    def _displaces(self, signer: Signer, known: Contact) -> bool:
        """An enrolled name belongs to its latest card. Any other belongs to its first key, while present."""
        if self.identity.fleet_key and signer.card and known.signer.card:
            return signer.card.serial > known.signer.card.serial
        return not known.brokers

    def _hear_own(self, event: Received, now_s: float) -> None:
        """Put the greeting back when a stale will or another process has replaced it."""
        if event.payload == self._greeting():
            self._echoed, self._echo_by_s = True, math.inf
            self._greet_at_s.pop(event.broker, None)
            return
        self._greet_at_s.setdefault(event.broker, now_s + REPEAT_S)
        if event.retained and not self._echoed and not self.identity.card and event.payload != frames.GONE:
            other, _ = _hello_of(self.identity.name, event.topic, event.payload, None)
            if other.verifying_key != self.identity.keys.verifying_key:
                raise FedlingError(f"The name {self.identity.name!r} is in use by another peer.")

    def _present(self, name: str, broker: int) -> None:
        self.contacts[name].brokers.add(broker)
        self.changes += name not in self.present
        self.present.add(name)

    def _absent(self, name: str, broker: int) -> None:
        if name in self.present:
            self.contacts[name].brokers.discard(broker)
            if not self.contacts[name].brokers:
                self.present.discard(name)
                self.changes += 1

    def _greeting(self) -> bytes:
        keys = self.identity.keys
        hello = Hello(
            self._run, self.session, keys.verifying_key, keys.sealing_key, self.identity.card, self.done
        )
        return frames.signed_frame(keys, frames.context(self._own_topic), hello)

    def _greet(self, broker: int) -> None:
        self._outbox.append(greeting := Publish(self._own_topic, self._greeting(), True, broker))
        self.traffic["membership"].count_up(greeting.topic, len(greeting.payload))

    def _count(self, topic: str, frame: bytes, message: PeerMessage | None, *, sent: bool) -> None:
        own = self.traffic["ledger" if isinstance(message, Heads | Entries) else "model"]
        entry_bytes = len(message.entry) if isinstance(message, Share) else 0  # which are the ledger's
        if sent:
            own.count_up(topic, len(frame))
            own.up -= entry_bytes
            self.traffic["ledger"].up += entry_bytes
        else:
            own.count_down(topic, len(frame))
            own.down -= entry_bytes
            self.traffic["ledger"].down += entry_bytes
