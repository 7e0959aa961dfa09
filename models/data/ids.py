"""Ids as people and spreadsheets save them, brought to one spelling so that parties can match them."""

import re
from decimal import Decimal

import numpy as np

from .rows import Field
from .spelling import MISSING, tidy

_KEPT_AS_TEXT = re.compile(r"""="(.*)"|'(.*)""")  # a spreadsheet's two ways to keep leading zeros
_WHOLE = re.compile(r"\+?0*(\d+?)(?:[.,]0+)?")
_GROUPED = re.compile(r"([1-9]\d{0,2}([.,'])\d{3}(?:\2\d{3})*)(?:[.,]00?)?")
_WHOLE_OR_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]000")
_SCIENTIFIC = re.compile(r"(\d)(?:[.,](\d+))?e\+(\d{1,3})")
_EXACT_DIGITS = 15  # of a number that has been a float
_AS_TEXT = "Format the column as text, and export it again from where the ids came from."


def id_keys(field: Field, exact: bool) -> list[str]:
    """What each row's id is matched by. Unless `exact`, case, spaces and number formats do not count."""
    assert field.texts is not None
    keys = []
    # Beside 1,234 it is plain that 1,000 is a thousand.
    groups = any(_GROUPED.fullmatch(t) and not _WHOLE_OR_THOUSANDS.fullmatch(t) for t in field.texts)
    for code, text in enumerate(field.texts):
        try:
            keys.append(_key(text, exact, groups))
        except ValueError as error:
            raise field.fault(field.values == code, *error.args) from None
    return [keys[code] for code in field.values.tolist()]


def _key(text: str, exact: bool, groups_thousands: bool) -> str:
    key = tidy(text).casefold()
    if guarded := _KEPT_AS_TEXT.fullmatch(key):
        key = guarded[1] or guarded[2] or ""
    key = key.replace(" ", "")
    if key in MISSING or key in ("none", "#ref!", "#value!"):
        raise ValueError("an id is missing", "Fill it in or delete the row.")
    if scientific := _SCIENTIFIC.fullmatch(key):
        if int(scientific[3]) > min(len(scientific[2] or ""), _EXACT_DIGITS - 1):
            raise ValueError("an id was saved as a rounded number, so its last digits are lost", _AS_TEXT)
        number = Decimal(key.replace(",", "."))
        key = str(int(number)) if number == int(number) else key
    if exact:
        return text.strip()
    if not groups_thousands and _WHOLE_OR_THOUSANDS.fullmatch(key):
        raise ValueError("an id's mark could be a decimal mark or a thousands separator", _AS_TEXT)
    if grouped := _GROUPED.fullmatch(key):
        return grouped[1].replace(grouped[2], "")
    whole = len(key) < 100 and _WHOLE.fullmatch(key)
    return whole[1] if whole else key


def first_rows(field: Field, keys: list[str], contents: list[np.ndarray]) -> np.ndarray:
    """The first row of each id. A repeat must say the same in every one of `contents`."""
    assert field.lines is not None and field.texts is not None
    seen: dict[str, int] = {}
    first = np.array([seen.setdefault(key, row) for row, key in enumerate(keys)])
    differs = np.zeros(len(first), bool)
    for values in contents:
        differs |= (values != values[first]).reshape(len(first), -1).any(axis=1)
    if differs.any():
        row = int(differs.argmax())
        fix = "Keep one row for each person."
        if field.texts[field.values[row]].strip() != field.texts[field.values[first[row]]].strip():
            fix += " If case, spaces or leading zeros tell people apart, set exact_ids = true in [parties]."
        raise field.fault(differs, f"row {field.lines[first[row]]} has the same id, with other values", fix)
    return np.flatnonzero(first == np.arange(len(first)))
