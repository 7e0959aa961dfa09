"""What a keyboard's user has written: a plain text file on the device, with a message on each line."""

import threading
import unicodedata
from pathlib import Path

from ..foundation import FedlingError, write_atomically
from ..models.data import Schema
from ..models.data.files import read_lines
from ..models.data.reader import join
from ..models.data.text import text_examples
from ..models.examples import Examples, Signature
from ..models.keyboard.words import STOPS, is_word, split

MAX_MESSAGE_CHARACTERS = 10_000
MAX_STORED_BYTES = 2**20  # some 180,000 words


class TypedText:
    """The user's stored messages, which are also the device's training data. Any thread may use it."""

    def __init__(self, file: Path) -> None:
        self.file, self._lock = file, threading.Lock()
        self.messages = self._stored()

    def add(self, text: str) -> str:
        """Returns the message as it was stored."""
        if len(text) > MAX_MESSAGE_CHARACTERS:
            raise FedlingError(f"A message may have {MAX_MESSAGE_CHARACTERS:,} characters. Send it in parts.")
        message = " ".join("".join(" " if unicodedata.category(c) == "Cc" else c for c in text).split())
        if not _has_words(message):
            raise FedlingError("There is no word in that message.")
        with self._lock:
            messages = (*self._stored(), message)
            if sum(len(line.encode()) + 1 for line in messages) > MAX_STORED_BYTES:
                raise FedlingError("The stored text has reached 1 MiB. Erase some to make room.")
            self._store(messages)
        return message

    def erase(self, message: str | None = None) -> None:
        """Every copy of one message, or else all."""
        with self._lock:
            self._store(() if message is None else tuple(kept for kept in self._stored() if kept != message))

    def _stored(self) -> tuple[str, ...]:
        """Read before each change, since its owner may edit or delete the file."""
        lines = read_lines(self.file, text=True) if self.file.exists() else ()
        return tuple(line.strip() for line in lines if _has_words(line))

    def _store(self, messages: tuple[str, ...]) -> None:
        try:
            if messages:
                write_atomically(self.file, *(f"{line}\n".encode() for line in messages), private=True)
            else:
                self.file.unlink(missing_ok=True)
        except OSError as error:
            raise FedlingError(f"Cannot write {self.file}: {error.strerror}.") from None
        self.messages = messages

    def read(self, schema: Schema, signature: Signature) -> Examples:
        """A message ends a sentence, with or without a full stop."""
        text = "\n".join(line if line[-1] in STOPS else f"{line} ." for line in self.messages)
        return join(self.file, schema, [text_examples(self.file, text, schema, signature)])


def _has_words(text: str) -> bool:
    return any(map(is_word, split(text)))
