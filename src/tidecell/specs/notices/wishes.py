"""A job's `notify`: on which occasions each channel is told."""

from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field

from tidecell.specs.base import Name, as_list
from tidecell.specs.errors import quote

Occasion = Literal["start", "end", "failure", "eviction"]
OCCASIONS: tuple[Occasion, ...] = get_args(Occasion)

_MOST_CHANNELS = 10


def _by_channel(value: object) -> object:
    """`chat` and `chat:start,end` are short for mappings, and a list may have any of these."""
    wishes: dict[object, object] = {}
    for each in value if isinstance(value, list | tuple) else [value]:
        if "://" in str(each):  # The text is not repeated, since it may hold a secret.
            raise ValueError("give a channel's name, not an address; `get channels` lists them")
        if isinstance(each, dict):
            wishes |= each
        elif isinstance(each, str):
            channels, _, occasions = each.partition(":")
            wishes |= dict.fromkeys(map(str.strip, channels.split(",")), occasions)
        else:
            raise ValueError(f"{quote(each)} is not the name of a channel")
    return wishes


def _occasions(value: object) -> object:
    words = as_list(value) or ["end"]
    if not isinstance(words, list | tuple):
        return words
    for word in (each for each in words if each not in (*OCCASIONS, "all")):
        raise ValueError(f"{quote(word)} is not one of {', '.join(OCCASIONS)} or all")
    return [each for each in OCCASIONS if each in words or "all" in words]


Notify = Annotated[
    dict[Name, Annotated[tuple[Occasion, ...], BeforeValidator(_occasions)]],
    Field(max_length=_MOST_CHANNELS),
    BeforeValidator(_by_channel),
]
