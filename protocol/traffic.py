"""The sizes of whole MQTT 3.1.1 packets at QoS 1, as they cross a device's link."""

import math

import msgspec

from .node import Address

_ACK_BYTES = 4  # PUBACK and CONNACK
_MOST_HEADER_BYTES = 130  # a frame's signature and message, or those of a reply and its sealing
_CHUNKING_SHARE = 0.02


def _packet_bytes(body_bytes: int) -> int:
    length_bytes = max(1, -(-body_bytes.bit_length() // 7))
    return 1 + length_bytes + body_bytes


def _text_bytes(text: str) -> int:
    return 2 + len(text.encode())


def publish_bytes(topic: str, payload_bytes: int) -> int:
    return _packet_bytes(_text_bytes(topic) + 2 + payload_bytes)


def exchange_bytes(topic: str, payload_bytes: int) -> int:
    """A publish and its acknowledgement."""
    return publish_bytes(topic, payload_bytes) + _ACK_BYTES


def most_bytes(topic: str, parts_bytes: int) -> int:
    """An upper bound on one side's traffic for a signed message with parts, however they are chunked."""
    return exchange_bytes(topic, _MOST_HEADER_BYTES + parts_bytes) + math.ceil(_CHUNKING_SHARE * parts_bytes)


def room_for_parts(topic: str, allowed_bytes: float) -> float:
    """The inverse of `most_bytes`."""
    return (allowed_bytes - most_bytes(topic, 0) - 4) / (1 + _CHUNKING_SHARE)


class Traffic(msgspec.Struct):
    """A count of the bytes that devices send (`up`) and receive (`down`)."""

    up: int = 0
    down: int = 0

    @property
    def total(self) -> int:
        return self.up + self.down

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.up + other.up, self.down + other.down)

    def count_up(self, topic: str, payload_bytes: int) -> None:
        self.up += publish_bytes(topic, payload_bytes)
        self.down += _ACK_BYTES

    def count_down(self, topic: str, payload_bytes: int) -> None:
        self.down += publish_bytes(topic, payload_bytes)
        self.up += _ACK_BYTES

    def count_connection(self, address: Address) -> None:
        """CONNECT and SUBSCRIBE, and their answers."""
        will = address.will
        will_bytes = _text_bytes(will.topic) + 2 + len(will.payload) if will else 0
        self.up += _packet_bytes(10 + _text_bytes(address.client_id) + will_bytes)
        self.up += _packet_bytes(2 + sum(_text_bytes(topic) + 1 for topic in address.subscriptions))
        self.down += _ACK_BYTES + _packet_bytes(2 + len(address.subscriptions))
