"""Sliding windows over sensor rows, and the users and groups that they must not span."""

import re

import numpy as np

from .errors import fault
from .rows import Field
from .spelling import could_be_thousands, label_key, tidy


def user_names(field: Field) -> tuple[list[str], np.ndarray]:
    """The distinct users, and each row's place among them."""
    field = _one_per_row(field)
    names = [_user_name(text) for text in field.texts or ()]
    known = np.array([name.lower() not in ("", "nan") for name in names])
    field.require(known[field.values], "the user is missing", "Fill it in or delete the row.")
    spellings: dict[str, str] = {}
    alone = np.array([spellings.setdefault(name.casefold(), name) == name for name in names])
    cause = "two users differ only in letter case"
    field.require(alone[field.values], cause, "Spell them alike if they are one user, or else rename one.")
    distinct, places = np.unique(names, return_inverse=True)
    return distinct.tolist(), places[field.values.ravel()]


def window_rows(
    rows: int, window: int, stride: int, users: np.ndarray | None, group: Field | None
) -> tuple[np.ndarray, np.ndarray]:
    """The rows with each user's brought together, and the places in that order where windows start."""
    order = np.arange(rows) if users is None else np.argsort(users, kind="stable")
    first = np.zeros(rows, bool)
    for codes in (users, None if group is None else _group_codes(group)):
        if codes is not None:
            first[1:] |= np.diff(codes[order]) != 0
    begins = np.concatenate([[0], np.flatnonzero(first)])
    ends = np.append(begins[1:], rows)
    recording, place = np.cumsum(first), np.arange(rows)
    starts = ((place - begins[recording]) % stride == 0) & (place + window <= ends[recording])
    return order, np.flatnonzero(starts)


def _group_codes(field: Field) -> np.ndarray:
    field = _one_per_row(field)
    keys = np.array([label_key(text) for text in field.texts or ()])
    field.require((keys != "")[field.values], "the group is missing", "Fill it in on every row.")
    return np.unique(keys, return_inverse=True)[1][field.values.ravel()]


def _one_per_row(field: Field) -> Field:
    if field.values.size != len(field.values):
        raise fault(field.path, "has several values per row", "Give it one per row.", at=field.title)
    return field.as_text()


def _user_name(text: str) -> str:
    name = tidy(text)
    if re.fullmatch(r"\d\.\d{18}e\+(0\d|1[0-4])", name):  # as numpy.savetxt writes a number
        name = repr(float(name))
    whole, _, fraction = name.replace(",", ".").partition(".")
    return whole if whole.isdigit() and not fraction.strip("0") and not could_be_thousands(name) else name
