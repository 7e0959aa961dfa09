"""Modelled links. The figures are typical of each kind, not measured."""

import random
from dataclasses import dataclass

PACKET_BYTES = 1400


@dataclass(frozen=True)
class Link:
    """A modelled network link: its rates, its latency and its packet loss."""

    up_bits_per_s: float
    down_bits_per_s: float
    round_trip_s: float
    loss: float = 0.0  # of packets. TCP sends each lost one again, a round trip later

    def seconds(self, up_bytes: float, down_bytes: float, round_trips: int) -> float:
        """On the wire alone, with nothing lost."""
        return (
            8 * (up_bytes / self.up_bits_per_s + down_bytes / self.down_bits_per_s)
            + round_trips * self.round_trip_s
        )

    def sending_s(self, size_bytes: int, direction: str, rng: random.Random) -> float:
        """How long one message keeps its direction of the link busy."""
        lost = sum(rng.random() < self.loss for _ in range(0, size_bytes, PACKET_BYTES))
        sent = size_bytes + lost * min(size_bytes, PACKET_BYTES)
        return self.seconds(*((sent, 0) if direction == "up" else (0, sent)), lost)


LINKS = {
    "NB-IoT": Link(20e3, 25e3, 2.0, 0.03),
    "LTE-M": Link(300e3, 300e3, 0.2, 0.01),
    "3G": Link(500e3, 2e6, 0.15, 0.01),
    "Wi-Fi": Link(10e6, 20e6, 0.02, 0.002),
}
