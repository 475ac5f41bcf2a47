"""The one filter between the server and its readers: it takes out other tenants' names (rule 13).

Whatever a route returns, a page shows or an error says passes through `shown_to`.
"""

from collections.abc import Callable
from contextvars import ContextVar
from copy import copy
from dataclasses import fields, is_dataclass, replace
from functools import cache, wraps
from inspect import iscoroutinefunction
from typing import Any, TypeVar

from fastapi import APIRouter
from fastapi.requests import HTTPConnection
from fastapi.routing import APIRoute
from pydantic import BaseModel

from tidecell.ledger.books import Eviction
from tidecell.messages import mentions
from tidecell.messages.access import User, UserRole
from tidecell.messages.reasons import Blocker, Reason, RefusedError
from tidecell.messages.status import NodeStatus
from tidecell.server.api.models import DecisionView, JobDetail, Problem, Why
from tidecell.specs import InputError
from tidecell.specs.base import Spec
from tidecell.specs.jobs import DEPENDENCY_KEYS
from tidecell.specs.tenants import is_within

T = TypeVar("T")

_READER = ContextVar[User | None]("reader", default=None)
_UNSEEN: Any = object()  # Stands for a record of another tenant's, and for what holds one.
_PLAIN = frozenset({int, float, bool, type(None)})
# Of a reason with a hidden name, only these facts and the floats are kept. Others may be ids.
_IMPERSONAL = {
    *("ahead", "cell", "exit_code", "failures", "jobs", "largest", "limit", "node", "owned"),
    *("ready", "replica", "replicas", "resource", "revision", "short", "time", "wanted"),
}


def shown_to(user: User | None, value: T) -> T:
    """The value as that user may read it. It is copied where it differs, and never changed."""
    shown: T = _Redactor(user).shown(value)
    if shown is _UNSEEN:
        raise RefusedError(Reason("not_found", "there is no such thing among what you may see"))
    return shown


def problem_shown_to(user: User | None, error: InputError) -> Problem:
    whole = error.reason if isinstance(error, RefusedError) else Reason("bad_input", str(error))
    reason, subject = shown_to(user, whole), error.subject
    # One tenant's change can be refused for what it would do to another's guarantee.
    if subject and subject[0] == "Tenant" and subject[1] not in reason.message and whole.wording:
        subject = None
    return Problem(code=reason.code, message=reason.message, facts=reason.facts, subject=subject)


def note_reader(request: HTTPConnection) -> None:
    """It is called before every route, so that `redacting` knows who asked."""
    _READER.set(request.scope["user"])


def reader() -> User:
    """Who asked, in a route that is only for users."""
    user = _READER.get()
    assert user
    return user


def redacting(router: APIRouter) -> APIRouter:
    """The same routes, with all that they return filtered."""
    filtered = APIRouter()
    for route in map(copy, router.routes):
        assert isinstance(route, APIRoute)
        route.endpoint = _filtering(route.endpoint)
        filtered.routes.append(route)
    return filtered


def _filtering(endpoint: Callable[..., Any]) -> Callable[..., Any]:
    async def in_the_loop(**arguments: Any) -> Any:
        return shown_to(_READER.get(), await endpoint(**arguments))

    def in_a_thread(**arguments: Any) -> Any:
        return shown_to(_READER.get(), endpoint(**arguments))

    return wraps(endpoint)(in_the_loop if iscoroutinefunction(endpoint) else in_a_thread)


class _Redactor:
    def __init__(self, user: User | None) -> None:
        self._user = user

    def shown(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, str):
            return mentions.told(value, self._sees) if mentions.has_mentions(value) else value
        if type(value) in (list, tuple):
            if _PLAIN.issuperset(map(type, value)):
                return value
            return type(value)(each for each in map(self.shown, value) if each is not _UNSEEN)
        if type(value) is dict:
            return {k: v for k, each in value.items() if (v := self.shown(each)) is not _UNSEEN}
        if isinstance(value, Reason):
            return self._reason(value)
        tenant = getattr(value, "tenant", None)
        if isinstance(tenant, str) and not self._covers(tenant):
            return self._anonymous(value)
        if isinstance(value, NodeStatus):
            owners = (each if self._knows(each) else mentions.OTHER_TENANT for each in value.owners)
            return replace(value, owners=list(dict.fromkeys(owners)))
        if isinstance(value, Why) and value.remedy and not self._may_follow(value.remedy):
            value = value.model_copy(update={"remedy": None})
        if isinstance(value, JobDetail) and value.spec.dependencies:
            named = {key: getattr(value.spec, key) for key in DEPENDENCY_KEYS}
            after = {key: tuple(map(self._reference, names)) for key, names in named.items()}
            spec = value.spec.model_copy(update=after)
            value = value.model_copy(update={"spec": spec})
        return self._record(value)

    def _reference(self, job: str) -> str:
        """An admin can make a tenant's job wait for another's `TENANT/NAME`."""
        tenant = job.rpartition("/")[0]
        return mentions.OTHERS_WORK if tenant and not self._covers(tenant) else job

    def _record(self, record: Any) -> Any:
        kind: type = type(record)
        shown = record
        for name in _fields_of(kind):
            old = getattr(record, name)
            if type(old) in _PLAIN or (new := self.shown(old)) is old:
                continue
            if new is _UNSEEN:
                return _UNSEEN
            shown = copy(record) if shown is record else shown
            object.__setattr__(shown, name, new)
        return shown

    def _reason(self, reason: Reason) -> Reason:
        if not reason.wording:
            return reason
        shown = copy(reason)
        shown.wording = ""
        if not all(map(self._sees, mentions.mentions_in(reason.wording))):
            shown.message = mentions.told(reason.wording, self._sees)
            facts = reason.facts.items()
            shown.facts = {k: v for k, v in facts if k in _IMPERSONAL or isinstance(v, float)}
        return shown

    def _anonymous(self, record: Any) -> Any:
        """What is left of another tenant's record. Only the kinds here have anything left."""
        if isinstance(record, Blocker):
            return Blocker(None, mentions.OTHERS_WORK, None, record.priority, record.gpus)
        if isinstance(record, Eviction):
            return replace(record, name=mentions.OTHERS_WORK, tenant="")
        if not isinstance(record, DecisionView):
            return _UNSEEN
        update: dict[str, Any] = {"workload": None, "tenant": None}
        # Its reason is its own tenant's business, unless the reader's work is the cause.
        named = mentions.mentions_in(record.reason.wording) if record.reason else []
        if not any(each.kind == "work" and self._sees(each) for each in named):
            update |= {"reason": None, "message": record.message.partition(": ")[0]}
        return self._record(record.model_copy(update=update))

    def _may_follow(self, remedy: Reason) -> bool:
        if not (self._user and self._user.is_at_least(UserRole.MEMBER)):
            return False
        is_priority = remedy.facts.get("field") == "priority"
        return not (is_priority and str(remedy.facts["value"]) < self._user.max_priority)

    def _sees(self, mention: mentions.Mention) -> bool:
        return (self._knows if mention.kind == "tenant" else self._covers)(mention.tenant)

    def _covers(self, tenant: str) -> bool:
        return bool(self._user and self._user.covers(tenant))

    def _knows(self, tenant: str) -> bool:
        """The names of its ancestors are part of the reader's own tenant's."""
        return self._covers(tenant) or bool(self._user and is_within(self._user.tenant, tenant))


@cache
def _fields_of(kind: type) -> tuple[str, ...]:
    """A document is shown as its author wrote it, and a response is already rendered."""
    if issubclass(kind, BaseModel) and not issubclass(kind, Spec):
        return tuple(kind.model_fields)
    return tuple(each.name for each in fields(kind)) if is_dataclass(kind) else ()
