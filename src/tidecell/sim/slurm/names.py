"""Slurm's names, made into ones that Tidecell accepts."""

import re
import unicodedata
from collections.abc import Iterable

_LENGTH = 60


def valid_name(text: str) -> str:
    """As near as a name can come to it, which may be empty."""
    letters = (c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    return re.sub(r"[^A-Za-z0-9._]+", "-", "".join(letters))[:_LENGTH].strip("._-")


def distinct_names(texts: Iterable[str], fallback: str) -> dict[str, str]:
    """A name for each text, different in more than case. Valid ones have the first claim."""
    names: dict[str, str] = {}
    taken: dict[str, int] = {}
    for text in sorted(set(texts), key=lambda text: (valid_name(text) != text, text)):
        name = stem = valid_name(text) or fallback
        while name.lower() in taken:
            taken[stem.lower()] += 1
            name = f"{stem}-{taken[stem.lower()]}"
        names[text], taken[name.lower()] = name, 1
    return names
