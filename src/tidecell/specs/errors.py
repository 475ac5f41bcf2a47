"""Errors that are the user's to fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """Bad input. The message names the cause, and nothing was changed."""

    def __init__(self, message: str, subject: tuple[str, str] | None = None) -> None:
        super().__init__(message)
        # The kind and name of the document at fault, so that a caller can add its file and line.
        self.subject = subject


def suggest(word: str, choices: Iterable[str]) -> str:
    """A hint to append to a message about an unknown `word`."""
    known = sorted(choices)
    if nearest := get_close_matches(word[:300].lower(), known, n=1):
        return f"; did you mean {nearest[0]!r}?"
    if not known:
        return "; there are none"
    return f"; expected one of {', '.join(known[:25])}{', ...' if len(known) > 25 else ''}"


def quote(value: object) -> str:
    """A user's value, short enough for a message."""
    text = str(value)
    return repr(text if len(text) <= 60 else f"{text[:57]}...")
