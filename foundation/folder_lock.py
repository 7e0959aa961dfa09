"""One process at a time in a folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import FedlingError


@contextmanager
def locked(folder: Path, user: str) -> Iterator[None]:
    """Make `folder` and hold it. The system lets go when the process dies, however it dies."""
    folder.mkdir(parents=True, exist_ok=True)
    with os.fdopen(os.open(folder / ".lock", os.O_RDONLY | os.O_CREAT, 0o644)) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FedlingError(
                f"Another {user} is using {folder}. Stop it, or choose another folder."
            ) from None
        for left_by_a_crash in folder.glob(".*.partial"):
            left_by_a_crash.unlink()
        yield
