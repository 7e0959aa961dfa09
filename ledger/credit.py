"""What each device has earned: every round shares out one point, by the examples that its devices claim."""

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from ..protocol.refusal_log import printable

CAP = 3  # on a claim of examples, in the round's median claims


class Claim(NamedTuple):
    """The number of examples that a device claims for one update."""

    name: str
    examples: int
    signed: bool  # by the device itself


class DeviceCredit(msgspec.Struct):
    """One device's contributions to a run, and its share of the credit."""

    name: str
    updates: int = 0
    signed: int = 0  # of them, by the device itself
    examples: int = 0  # as claimed, over all its updates
    credit: float = 0.0  # each round shares out 1
    share: float = 0.0


def share_out(rounds: Iterable[Sequence[Claim]]) -> list[DeviceCredit]:
    """The best earner first."""
    devices: dict[str, DeviceCredit] = {}
    for claims in filter(None, rounds):
        cap = CAP * statistics.median_low(claim.examples for claim in claims)
        # Where examples are hidden, the round is shared out evenly.
        weights = [min(claim.examples, cap) if cap else 1 for claim in claims]
        total = sum(weights)
        for claim, weight in zip(claims, weights, strict=True):
            if claim.name not in devices:
                devices[claim.name] = DeviceCredit(printable(claim.name))
            device = devices[claim.name]
            device.updates += 1
            device.signed += claim.signed
            device.examples += claim.examples
            device.credit += weight / total
    total = sum(device.credit for device in devices.values())
    for device in devices.values():
        device.share = device.credit / total
    return sorted(devices.values(), key=lambda device: (-device.credit, device.name))
