"""What a run with differential privacy may not publish: who took part, and the size of a secret sample."""

import dataclasses
from typing import TypeVar

from msgspec.structs import replace

from ..ledger.writer import LedgerRound
from ..protocol import Traffic
from .live import LiveStatus, RoundProgress
from .run_folder import Checkpoint, RoundRecord, Summary
from .task.settings.privacy import PrivacySettings

T = TypeVar("T", RoundRecord, Checkpoint, LedgerRound, Summary, LiveStatus)


def redacted(value: T, privacy: PrivacySettings) -> T:
    """The value as it may be stored or shown. Bytes and times count as measures of a sample's size."""
    if not privacy.hides_participants:
        return value
    secret = privacy.hides_sample
    match value:
        case RoundRecord() if secret:
            spent = value.privacy and replace(value.privacy, devices=None, epsilon_if_seen=None)
            return replace(
                value,
                refused={},
                privacy=spent,
                invited=0,
                updates=0,
                bytes=Traffic(),
                first_download_bytes=0,
                elapsed_s=0.0,
            )
        case RoundRecord():
            return replace(value, refused={})
        case Checkpoint():
            return replace(value, accepted_rounds={})
        case LedgerRound():
            return dataclasses.replace(value, receipts=None)
        case Summary() if secret:
            up, down, elapsed_s = (
                float(f"{n:.2g}") for n in (value.bytes.up, value.bytes.down, value.elapsed_s)
            )
            rounded = Traffic(int(up), int(down))
            return replace(value, updates=0, float32_payload_bytes=0, bytes=rounded, elapsed_s=elapsed_s)
        case LiveStatus(progress=progress) if secret:
            progress = progress and RoundProgress(progress.round, progress.doing)
            return replace(value, private=True, trouble="", progress=progress, bytes=None)
        case LiveStatus():
            return replace(value, private=True, trouble="")
    return value
