"""Faults in data, told twice: in full to the data's owner, and without the data to anyone else."""

from pathlib import Path

from ...foundation import FedlingError


class DataError(FedlingError):
    """A fault in a user's data. Its `public` text has no value, label or folder, and may leave the device."""

    def __init__(self, message: str, public: str = "The data cannot be read.") -> None:
        super().__init__(message)
        self.public = public


def fault(
    path: Path, cause: str, fix: str, *, at: str = "", found: object = None, hint: str = ""
) -> DataError:
    """Whatever comes from the file's content belongs in `found` or `hint`, which stay private."""
    place = f", {at}" if at else ""
    shown = "" if found is None else f" ({_shortened(found)})"
    name = path.name.encode(errors="backslashreplace").decode()  # which need not be Unicode
    return DataError(
        f"{path}{place}: {cause}{shown}. {fix} {hint}".rstrip(), f"{name}{place}: {cause}. {fix}"
    )


def _shortened(found: object) -> str:
    text = repr(found)
    return text if len(text) <= 120 else f"{text[:117]}..."
