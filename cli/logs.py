"""The log on standard error: plain lines for people, or one JSON object a line for programs."""

import datetime
import json
import logging
import sys

log = logging.getLogger("fedling")


class _Stderr(logging.Handler):
    """Looks up the stream for each line, since the progress display swaps it."""

    def emit(self, record: logging.LogRecord) -> None:
        sys.stderr.write(f"{self.format(record)}\n")
        sys.stderr.flush()


class _Json(logging.Formatter):
    """A record's `fields`, given as `extra`, stand beside the usual ones."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        entry = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


_handler = _Stderr()


def set_up(format: str = "text", level: str = "info") -> None:
    _handler.setFormatter(_Json() if format == "json" else None)
    log.addHandler(_handler)
    log.setLevel(level.upper())
    log.propagate = False
    if format == "json":  # libraries' warnings too
        logging.lastResort = _handler
        logging.captureWarnings(True)
        logging.getLogger("py.warnings").addHandler(_handler)


def is_structured() -> bool:
    return isinstance(_handler.formatter, _Json)


def last_line(message: str) -> str:
    """For a signal handler, which must not write through a stream that it may have interrupted."""
    record = log.makeRecord(log.name, logging.INFO, "", 0, message, (), None)
    return f"{_handler.format(record)}\n" if is_structured() else f"\n{message}\n"
