"""Refusals go to the log, but a flood of them must not fill the disk."""

import logging
import math

LINES_A_MINUTE = 60


class RefusalLog:
    """A log of refused messages, with a limit on its lines a minute."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._minute_began_s = -math.inf
        self._lines = 0
        self.latest = ""

    def note(self, what: str, why: object, now_s: float) -> None:
        self.latest = f"Refused {what}: {printable(str(why)).rstrip('.')}."
        if now_s - self._minute_began_s >= 60:
            self._minute_began_s, self._lines = now_s, 0
        self._lines += 1
        if self._lines <= LINES_A_MINUTE:
            self._log.warning("%s", self.latest)
        elif self._lines == LINES_A_MINUTE + 1:
            self._log.warning("Further refusals in this minute are not logged.")


def printable(text: str) -> str:
    """Another node's words, unable to move a terminal's cursor or to forge a log line."""
    return "".join(character if character.isprintable() else " " for character in text)
