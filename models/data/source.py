"""A device's data over a long life, while loggers add to it."""

import logging
import os
import time
from dataclasses import dataclass
from pathlib import Path

from ..examples import Examples, Signature
from .errors import DataError
from .files import data_files, kind_of, reading
from .reader import join, read_file
from .settings import Schema

QUIET_S = 600  # a file left alone for this long is finished
_BUFFER_BYTES = 4096  # buffered writers flush multiples of this, wherever in a line that falls

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Reading:
    stamp: tuple[int, ...]
    examples: Examples | None
    partial: bool  # the file's end was left for later


class DataSource:
    """A device's data file or folder. Each `read` gives its examples, and parses only files that changed."""

    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        self._sizes: dict[Path, tuple[int, int]] = {}  # inode and bytes, when last seen
        self._grown: set[Path] = set()
        self._readings: dict[Path, _Reading] = {}
        self._read_as: tuple[Schema, Signature] | None = None
        self._examples: Examples | None = None

    def __reduce__(self) -> tuple[type["DataSource"], tuple[Path]]:
        return DataSource, (self.path,)

    def check(self) -> None:
        """Raise if the path is missing or holds a file of an unknown kind. A folder may still be empty."""
        for file in data_files(self.path):
            with reading(file), file.open("rb"):
                status = file.stat()
            self._sizes.setdefault(file, (status.st_ino, status.st_size))

    def read(self, schema: Schema, signature: Signature) -> Examples:
        """The same object as last time if nothing changed. Its arrays must not be written to."""
        if self._read_as != (schema, signature):
            self._read_as, self._readings, self._examples = (schema, signature), {}, None
        readings: dict[Path, _Reading] = {}
        for file in data_files(self.path):
            try:
                readings[file] = self._current(file, schema, signature)
            except DataError:
                if file == self.path or file.exists():  # else it was rotated away since the listing
                    raise
        same = readings.keys() == self._readings.keys()
        if self._examples is None or not same or any(r is not self._readings[f] for f, r in readings.items()):
            self._examples = None
            self._examples = join(self.path, schema, (r.examples for r in readings.values()))
            self._readings = _sharing(readings, self._examples)
            self._sizes = {file: (r.stamp[0], r.stamp[1]) for file, r in readings.items()}
            self._grown &= readings.keys()
        return self._examples

    def _current(self, file: Path, schema: Schema, signature: Signature) -> _Reading:
        with reading(file):
            status = file.stat()
            recent = abs(time.time() - status.st_mtime) < QUIET_S
            known = self._readings.get(file)
            if known and known.stamp == _stamp(status) and (recent or not known.partial):
                return known
            arrays = kind_of(file) == "arrays"
            growing = recent and not arrays and self._stops_mid_line(file, status)
            try:
                examples = read_file(file, schema, signature, growing=growing).examples
                if growing or arrays or _stamp(file.stat()) == _stamp(status):
                    return _Reading(_stamp(status), examples, growing)
            except DataError as error:
                if growing or arrays or not recent:
                    raise
                # If the fault lies anywhere but in an unfinished last line, this raises it again.
                examples = read_file(file, schema, signature, growing=True).examples
                _log.warning("Leaving out a last line that may be half written. %s", error)
                return _Reading(_stamp(status), examples, True)
            return _Reading(_stamp(status), read_file(file, schema, signature, growing=True).examples, True)

    def _stops_mid_line(self, file: Path, status: os.stat_result) -> bool:
        """Whether there are signs that a last line without an ending is not yet complete."""
        inode, size = self._sizes.get(file, (status.st_ino, status.st_size))
        if inode != status.st_ino or status.st_size < size:
            self._grown.discard(file)
        elif status.st_size > size:
            self._grown.add(file)
        return file in self._grown or status.st_size % _BUFFER_BYTES == 0


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _sharing(readings: dict[Path, _Reading], joined: Examples) -> dict[Path, _Reading]:
    """The readings as views of the joined arrays, so that a folder is not held twice."""
    shared, start = dict(readings), 0
    for file, one in readings.items():
        if one.examples is not None:
            view = joined.take(slice(start, start + len(one.examples)))
            shared[file] = _Reading(
                one.stamp, Examples(view.x, view.y, one.examples.sample_weight), one.partial
            )
            start += len(view)
    return shared
