"""Names in a sentence that say whose they are, so that each reader is told only theirs (rule 13).

A mention is a marked piece of a string, so it survives being formatted into a longer sentence.
The marks are Unicode noncharacters, which no name can contain.
"""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from tidecell.specs.errors import suggest

OTHERS_WORK = "another tenant's work"
OTHER_TENANT = "another tenant"

_OPEN, _NEXT, _CLOSE = "\ufdd0", "\ufdd1", "\ufdd2"
_FIELD = f"([^{_OPEN}-{_CLOSE}]*)"
_MENTION = re.compile(f"{_OPEN}{_NEXT.join([_FIELD] * 5)}{_CLOSE}")
_REPEATED = re.compile(f"({OTHERS_WORK})(?:, {OTHERS_WORK})+")


class Mention(NamedTuple):
    """One name, whose it is, and what a reader who may not see it is told instead."""

    kind: str  # "work" is whatever belongs to a tenant, and "tenant" is the tenant's own name.
    tenant: str
    namespace: str  # Of pods that something else made.
    name: str
    otherwise: str  # What stands for the name if the reader may not see it.


Sees = Callable[[Mention], bool]


def mention(name: str, tenant: str, otherwise: str = OTHERS_WORK, namespace: str = "") -> str:
    """The name of something of that tenant's, to be put in a reason."""
    return f"{_OPEN}work{_NEXT}{tenant}{_NEXT}{namespace}{_NEXT}{name}{_NEXT}{otherwise}{_CLOSE}"


def mention_tenant(tenant: str) -> str:
    return f"{_OPEN}tenant{_NEXT}{tenant}{_NEXT}{_NEXT}{tenant}{_NEXT}{OTHER_TENANT}{_CLOSE}"


def suggest_tenant(word: str, known: Collection[str]) -> str:
    """A hint about an unknown tenant, which is left out for those who may not see its names."""
    hint = suggest(word, known)
    nearest = next((name for name in known if hint == f"; did you mean {name!r}?"), "")
    return mention(hint, nearest, "")


def has_mentions(text: str) -> bool:
    return _OPEN in text


def mentions_in(text: str) -> list[Mention]:
    return [Mention(*fields) for fields in _MENTION.findall(text)]


def with_names(text: str) -> str:
    """The sentence for a reader who may see everything."""
    return _MENTION.sub(lambda found: found[4], text)


def told(text: str, sees: Sees) -> str:
    """The sentence for one reader."""

    def name_in(found: re.Match[str]) -> str:
        each = Mention(*found.groups())
        return each.name if sees(each) else each.otherwise

    return _REPEATED.sub(r"\1", _MENTION.sub(name_in, text))
