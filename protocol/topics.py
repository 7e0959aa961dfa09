"""Device names, and the MQTT topics that carry a fleet's messages."""

from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote, unquote

from ..foundation import FedlingError
from .frames import GONE
from .node import Address, Publish

MAX_NAME_CHARACTERS = 64


def is_valid_name(name: str) -> bool:
    return 0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable()


def check_name(name: str) -> None:
    if not is_valid_name(name) or name.startswith("@"):
        raise FedlingError(
            f"{name[:80]!r} cannot name a device. Use 1 to {MAX_NAME_CHARACTERS} printable characters, "
            "the first of them not '@'."
        )


def topic_level(name: str) -> str:
    """A name as one topic level: percent-encoding keeps `/`, `+` and `#` plain text."""
    return quote(name, safe="@")


@dataclass(frozen=True)
class Topics:
    """The names of a fleet's MQTT topics, all under one prefix."""

    prefix: str = "fedling"

    @property
    def announcement(self) -> str:
        return f"{self.prefix}/run"

    def up(self, name: str) -> str:
        return f"{self.prefix}/u/{topic_level(name)}"

    def down(self, name: str) -> str:
        return f"{self.prefix}/d/{topic_level(name)}"

    def via(self, worker: str, name: str) -> str:
        """Where a device answers when a worker takes its answer."""
        return f"{self.prefix}/w/{topic_level(worker)}/{topic_level(name)}"

    @property
    def roll_call(self) -> str:
        return f"{self.prefix}/call"

    def report(self, name: str) -> str:
        return f"{self.prefix}/r/{topic_level(name)}"

    def presence(self, name: str) -> str:
        return f"{self.prefix}/p/{topic_level(name)}"

    def between(self, recipient: str, sender: str) -> str:
        return f"{self.prefix}/g/{topic_level(recipient)}/{topic_level(sender)}"

    def sender(self, topic: str, topic_of: Callable[[str], str] | None = None) -> str | None:
        """The node whose up topic, or other topic, this is."""
        name = unquote(topic.rpartition("/")[2])
        return name if is_valid_name(name) and (topic_of or self.up)(name) == topic else None

    # Client ids come from keys, so two nodes that claim one name cannot evict each other for ever.
    def member_address(self, name: str, public_key: bytes, *more: str) -> Address:
        will = Publish(self.up(name), GONE)
        return Address(f"device{public_key[:8].hex()}", (self.announcement, self.down(name), *more), will)

    def peer_address(self, name: str, public_key: bytes) -> Address:
        filters = any_sender(self.presence("_")), any_sender(self.between(name, "_"))
        return Address(
            f"peer{public_key[:8].hex()}", filters, Publish(self.presence(name), GONE, retain=True)
        )

    def coordinator_address(self, epoch: bytes) -> Address:
        return Address(f"server{epoch.hex()}", (self.announcement, any_sender(self.up("_"))))


def any_sender(topic: str) -> str:
    """The filter for this topic and those that differ from it in the last level."""
    return f"{topic.rpartition('/')[0]}/+"
