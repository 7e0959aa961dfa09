"""Our user's mistakes and other nodes' mistakes, kept apart."""

import difflib
from collections.abc import Iterable


class FedlingError(Exception):
    """An error that the user can mend. The message names the file, the place and the fix."""


class Refusal(Exception):
    """The error for bytes from another node that must not be used. It is logged and the run goes on."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or lists the choices when none is near."""
    names = list(choices)
    near = difflib.get_close_matches(word.lower(), names, n=1)
    if near:
        return f"Did you mean {near[0]!r}?"
    return f"Choose from: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}."


def check_version(file: object, found: int, newest: int) -> None:
    """Refuse a stored file that a later release wrote."""
    if not 1 <= found <= newest:
        raise FedlingError(
            f"{file} has format version {found}, and this Fedling reads up to version {newest}. "
            "Upgrade Fedling."
        )
