"""Modelled links. The figures are typical of each kind, not measured."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Link:
    up_bits_per_s: float
    down_bits_per_s: float
    round_trip_s: float

    def seconds(self, up_bytes: float, down_bytes: float, round_trips: int) -> float:
        return (
            8 * (up_bytes / self.up_bits_per_s + down_bytes / self.down_bits_per_s)
            + round_trips * self.round_trip_s
        )


LINKS = {
    "NB-IoT": Link(20e3, 25e3, 2.0),
    "LTE-M": Link(300e3, 300e3, 0.2),
    "3G": Link(500e3, 2e6, 0.15),
    "Wi-Fi": Link(10e6, 20e6, 0.02),
}
