"""Which files hold data, and their lines."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from .errors import fault

Kind = Literal["arrays", "table", "text"]

MAX_FILE_BYTES = 2**31
MAX_TEXT_BYTES = 2**26
MAX_LINE_CHARACTERS = 2**22
MAX_VALUES = 2**29  # in one array, before or after conversion: 2 GiB as float32

_KINDS: dict[str, Kind] = {".npz": "arrays", ".csv": "table", ".tsv": "table", ".txt": "text"}
_NOT_DATA = re.compile(
    r"\..*|~\$.*|.*~|#.*#|.*\.(md|tmp|part|partial|bak|swp|lock)|.*:zone\.identifier"
    r"|(readme|licen[cs]e)(\.txt)?|thumbs\.db|desktop\.ini|icon\r"
    r"|__macosx|__pycache__|lost\+found|\$recycle\.bin|system volume information",
    re.IGNORECASE,
)
_SAVE_AS_UTF8 = 'Save it with the encoding UTF-8 (in a spreadsheet, as "CSV UTF-8").'


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the system's complaints about `path` into ours."""
    try:
        yield
    except FileNotFoundError:
        raise fault(path, "no such file or folder", "Check the path.") from None
    except OSError as error:
        raise fault(
            path, f"cannot be read: {error.strerror}", "Check the path and its permissions."
        ) from None
    except UnicodeDecodeError:
        raise fault(path, "not UTF-8 text", _SAVE_AS_UTF8) from None


def kind_of(path: Path) -> Kind:
    kind = _KINDS.get(path.suffix.lower())
    if kind is None or not path.is_file():
        with reading(path):
            path.stat()
        raise fault(
            path,
            "not a kind of data file that can be read",
            "Save it as .npz, .csv, .tsv or .txt, or move it out of the data folder.",
        )
    return kind


def entries(folder: Path) -> list[Path]:
    """A folder's files and folders, without those that systems and editors leave behind."""
    with reading(folder):
        return sorted(path for path in folder.iterdir() if not _NOT_DATA.fullmatch(path.name))


def data_files(path: Path) -> list[Path]:
    """The file itself, or every data file under a folder, in the same order on every machine."""
    files: list[Path] = []
    seen: set[Path] = set()  # links may lead in a circle
    pending = [path]
    with reading(path):
        while pending:
            entry = pending.pop()
            if not entry.is_dir():
                kind_of(entry)
                files.append(entry)
            elif entry.resolve() not in seen:
                seen.add(entry.resolve())
                pending += reversed(entries(entry))
    return files


def check_size(path: Path, size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise fault(
            path,
            f"holds {size_bytes >> 20:,} MiB, and the limit is {limit_bytes >> 20:,} MiB",
            "Split it into smaller files.",
        )


def check_values(path: Path, values: int) -> None:
    if values > MAX_VALUES:
        raise fault(
            path,
            f"its examples would hold {values:,} values, and the limit is {MAX_VALUES:,}",
            "Use fewer rows or, for windows, a longer `stride`.",
        )


def read_lines(path: Path, *, growing: bool = False, text: bool = False) -> Iterator[str]:
    """Lines with their endings. A `growing` file's unfinished last line, or word of `text`, is left out."""
    longest = MAX_TEXT_BYTES if text else MAX_LINE_CHARACTERS
    with reading(path), path.open(encoding="utf-8-sig", newline="") as file:
        check_size(path, path.stat().st_size, MAX_TEXT_BYTES if text else MAX_FILE_BYTES)
        try:
            while line := file.readline(longest + 1):
                if len(line) > longest:
                    raise fault(path, f"a line is over {longest:,} characters long", "Write one row a line.")
                if "\0" in line:
                    raise fault(path, "not UTF-8 text: it holds zero bytes", _SAVE_AS_UTF8)
                if growing and line[-1] not in "\r\n":
                    if text:
                        yield line[: line.rfind(" ") + 1]
                    return
                yield line
        except UnicodeDecodeError as error:
            if not (growing and error.reason == "unexpected end of data"):
                raise
