"""One exchange as its server sees it: who is still awaited, whom to nudge, and when it closes."""

import abc
import math
from collections import Counter
from collections.abc import Sequence

from ..protocol.frames import Gone
from ..protocol.messages import LATE, Decline, Message, Nudge, Reply, Standing, Status
from ..protocol.node import TimerQueue
from .endpoint import ServerEndpoint, VerifiedMessage
from .transport import ExchangeResult

FIRST_NUDGE_S = 5.0
ABSENCE_GRACE_S = 5.0
MAX_INVITATIONS = 8
MAX_UNANSWERED_NUDGES = 4  # a node that is busy still answers them, so after these it counts as gone


class OpenExchange(abc.ABC):
    """Invites a cohort and hears its answers. A subclass says what invitations and answers hold.

    It closes when `enough` are accepted or all have answered, at the deadline, or soon after the last
    awaited node has left.
    """

    max_reply_bytes: int

    def __init__(
        self,
        endpoint: ServerEndpoint,
        number: int,
        cohort: Sequence[str],
        enough: int,
        now_s: float,
        deadline_s: float,
    ) -> None:
        self.result, self.deadline_at_s = ExchangeResult(cohort, set(cohort)), now_s + deadline_s
        self._endpoint, self._number, self._enough = endpoint, number, enough
        self._invitations, self._unanswered_nudges = Counter[str](), Counter[str]()
        self._absent: set[str] = set()
        self._began_s, self._grace_ends_s = now_s, math.inf
        self._nudges = TimerQueue()

    @abc.abstractmethod
    def _send_invitation(self, name: str, now_s: float) -> None: ...

    @abc.abstractmethod
    def _take_answer(self, incoming: VerifiedMessage, now_s: float) -> None:
        """A `Reply` or a `Decline` of an awaited node. To count it, call `_answered`."""

    @property
    def closes_at_s(self) -> float:
        if not self.result.awaited or len(self.result.accepted) >= self._enough:
            return -math.inf
        if len(self._absent) == len(self.result.awaited):
            return min(self._grace_ends_s, self.deadline_at_s)
        return self.deadline_at_s

    @property
    def wake_at_s(self) -> float:
        return min(self.closes_at_s, self._nudges.next_s)

    def begin(self, now_s: float) -> None:
        self._invite_all(self.result.invited, now_s)

    def tick(self, now_s: float) -> None:
        for name in sorted(self.result.awaited & self._endpoint.registry.revoked()):
            self._answered(name, "it is revoked")
        for name in self._nudges.pop_due(now_s):
            self._nudges.set(name, now_s + max(FIRST_NUDGE_S, now_s - self._began_s))
            if self._endpoint.transfers.receiving(name) or self._nudge(name, now_s):
                if self._unanswered_nudges[name] == MAX_UNANSWERED_NUDGES:
                    self._left(name, now_s)
                self._unanswered_nudges[name] += 1

    def wanted(self, name: str, message: Message) -> int | None:
        return (
            self.max_reply_bytes if name in self.result.awaited and message == Reply(self._number) else None
        )

    def hear(self, incoming: VerifiedMessage, now_s: float) -> None:
        name = incoming.name
        if name not in self.result.awaited or name not in self._invitations:
            return
        self._absent.discard(name)
        del self._unanswered_nudges[name]
        match incoming.message:
            case Gone():
                self._left(name, now_s)
            case Status(standing=Standing(exchange=self._number, answered=answered)):
                if answered:
                    self._ask_again(name, now_s)
            case Status() as status if status.asked or incoming.reconnected:
                self._endpoint.transfers.stop_receiving(name, now_s)
                self._invite_all([name], now_s)
            case Reply(self._number) | Decline(self._number):
                self._take_answer(incoming, now_s)

    def close(self, now_s: float, *, cancelled: bool = False) -> None:
        """Nodes that kept it waiting are not asked again until they have sent a status."""
        result = self.result
        late = [name for name in result.invited if name in result.awaited]
        for name in late:
            self._answered(name, LATE)
        for name in () if cancelled or len(result.accepted) >= self._enough else late:
            self._lose(name, now_s)

    def _invite_all(self, names: Sequence[str], now_s: float) -> None:
        for name in filter(self.result.awaited.__contains__, names):
            if self._invitations[name] == MAX_INVITATIONS:
                self._answered(name, f"it could not use {MAX_INVITATIONS} invitations")
                continue
            self._invitations[name] += 1
            self._nudges.set(name, now_s + FIRST_NUDGE_S)
            self._send_invitation(name, now_s)

    def _answered(self, name: str, refusal: str | None = None) -> None:
        self.result.awaited.remove(name)
        self._absent.discard(name)
        self._nudges.set(name, math.inf)
        if refusal is None:
            self.result.accepted.append(name)
        else:
            self.result.refused[name] = refusal

    def _nudge(self, name: str, now_s: float, *, repeat: bool = False) -> bool:
        """Returns whether one was sent."""
        self._endpoint.send(name, Nudge(self._number, repeat))
        return True

    def _ask_again(self, name: str, now_s: float) -> None:
        """The node says that it has answered. MQTT keeps order, so that answer was lost."""
        if not self._endpoint.transfers.receiving(name):
            self._nudge(name, now_s, repeat=True)

    def _left(self, name: str, now_s: float) -> None:
        self._absent.add(name)
        self._grace_ends_s = now_s + ABSENCE_GRACE_S

    def _lose(self, name: str, now_s: float) -> None:
        self._endpoint.lose(name)
