"""How many devices a round needs, and the words for when it falls short."""

import math
from collections import Counter
from collections.abc import Mapping


def share_of(share: float, count: int) -> int:
    return math.ceil(round(share * count, 6))


def shortfall(round: int, quorum: float, invited: int, refused: Mapping[str, str]) -> str:
    needed, got = share_of(quorum, invited), invited - len(refused)
    return f"Round {round} needs {needed} of its {invited} devices and got {got}. {commonest(refused)}"


def commonest(refused: Mapping[str, str]) -> str:
    reason, count = Counter(refused.values()).most_common(1)[0]
    name = min(name for name, why in refused.items() if why == reason)
    return f"{name!r}{f' and {count - 1} more' if count > 1 else ''}: {reason.rstrip('.')}."
