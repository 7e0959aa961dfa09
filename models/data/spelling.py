"""Names and numbers as people and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Iterable

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "<na>", "?", "-"})

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u00ad"))
_TYPOGRAPHIC = _INVISIBLE | {0x2212: "-", 0x2013: "-", 0x2018: "'", 0x2019: "'", 0x201C: '"', 0x201D: '"'}
_WHOLE = re.compile(r"\+?(-?)0*(\d+)(?:[.,]0*)?")
_EXPONENT = re.compile(r"[+-]?\d(\.\d+)?e[+-]?\d\d?")
_EITHER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:\d*|[1-9]\d{{0,2}}(?:(?:[{other} ']\d{{3}})+|(?:,\d\d)+,\d{{3}}))"
        rf"(?:[{mark}]\d*)?(?:e[+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def tidy(text: str) -> str:
    """Text without stray spaces, invisible characters or typographic variants."""
    return " ".join(unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHIC).split())


def name_key(name: str) -> str:
    """Equal for spellings of one column name, such as `Heart Rate` and `heart_rate`."""
    return tidy(name.replace("_", " ")).casefold()


def label_key(label: str) -> str:
    """Equal for spellings of one label, such as `Walk` and `walk`, or `1` and `1.0`."""
    key = name_key(label)
    if _EXPONENT.fullmatch(key):  # as numpy.savetxt writes class numbers
        key = repr(float(key))
    whole = _WHOLE.fullmatch(key)
    return key if whole is None else "0" if whole[2] == "0" else whole[1] + whole[2]


def label_number(key: str) -> float | None:
    return parse_number(key.replace(",", "."))


def parse_number(cell: str, mark: str = ".") -> float | None:
    """The value of a cell whose decimal mark is `mark`. Thousands may be grouped."""
    text = tidy(cell).lower()
    if text in ("true", "false"):
        return float(text == "true")
    if not _NUMBER[mark].fullmatch(text):
        return None
    try:
        return float(re.sub("[, ']" if mark == "." else "[. ']", "", text).replace(",", "."))
    except ValueError:
        return None


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark of the first cell that can be read in only one way. `1,234` can be read in two."""
    for cell in cells:
        if ("." in cell or "," in cell) and not could_be_thousands(cell):
            marks = [mark for mark in ".," if parse_number(cell, mark) is not None]
            if len(marks) == 1:
                return marks[0]
    return None


def could_be_thousands(cell: str) -> bool:
    return _EITHER_MARK.fullmatch(tidy(cell)) is not None
