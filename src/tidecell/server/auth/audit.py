"""Tying each step of the writer to whoever asked for it."""

from contextvars import ContextVar
from typing import NamedTuple

from tidecell.messages.access import Deed
from tidecell.server.api.models import Change

Actor = tuple[str, str, str]  # A user, an action and its target.

ACTOR = ContextVar[Actor | None]("actor", default=None)

_MOST_NAMED = 50


class Done(NamedTuple):
    """What a step returns if its path alone would not tell the audit log what it did."""

    audited: str


def deed_of(actor: Actor, now: float, result: object) -> Deed | None:
    """None if the step changed nothing."""
    if not isinstance(result, Change):
        detail = getattr(result, "audited", "")
        return None if detail is None else Deed(now, *actor, detail=detail)
    changed = [each for each in result.documents if each.result != "unchanged"]
    if result.dry_run or not changed:
        return None
    names = [
        f"{each.kind} {'/'.join(filter(None, (each.tenant, each.name)))} {each.result}"
        for each in changed[:_MOST_NAMED]
    ]
    rest = [f"{len(changed) - _MOST_NAMED:,} more"] * (len(changed) > _MOST_NAMED)
    return Deed(now, *actor, detail="; ".join(names + rest))
