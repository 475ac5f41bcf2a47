"""Finding the jobs that ids, names and patterns stand for."""

from collections.abc import Collection
from dataclasses import replace
from fnmatch import fnmatchcase

from tidecell.messages.access import User, UserRole
from tidecell.messages.reasons import ForbiddenError, Reason, RefusedError
from tidecell.messages.states import FINISHED, State
from tidecell.server.api.names import find_jobs
from tidecell.server.job_changes.models import JobSelection
from tidecell.specs.errors import quote, suggest
from tidecell.store import JobFilter, Store
from tidecell.store.listings import Listed


def select(
    store: Store, wanted: JobSelection, user: User, states: Collection[State], must_find: bool
) -> list[Listed]:
    """Those in one of the `states`, by id. With `must_find`, a name that has none is refused."""
    asked = set(states).intersection(wanted.states or states)
    if not asked:
        message = f"that is only for jobs that are {_either(states)}"
        raise RefusedError(Reason("wrong_state", message))
    found: dict[int, Listed] = {}
    for reference in wanted.jobs:
        if is_pattern(reference):
            named = _matching(store, reference, _owner_meant(wanted, user), user, asked)
        else:
            named = _named(store, reference, wanted.user, user)
        suitable = [each for each in named if each.state in asked]
        if not (suitable or wanted.states or reference == "*"):
            _refuse_if_meant(reference, named, wanted.user, must_find)
        found |= {each.id: each for each in suitable}
    return [found[id_] for id_ in sorted(found)]


def check_user(store: Store, name: str, reader: User, users: Collection[User]) -> None:
    """A misspelt name must not pass for a user with no jobs. One who has left may have some."""
    known = {each.name for each in users if reader.covers(each.tenant)} | {reader.name}
    if name not in known and not store.jobs(JobFilter(tenant=reader.tenant, user=name), limit=1):
        message = f"there is no user {quote(name)}{suggest(name, known)}"
        raise RefusedError(Reason("not_found", message))


def is_pattern(reference: str) -> bool:
    return not set("*?[").isdisjoint(reference)


def _named(store: Store, reference: str, owner: str | None, user: User) -> list[Listed]:
    """A name means its latest job, which need not be that of the user who was asked for."""
    wanted = find_jobs(store, reference, user.tenant, user.tenant)
    named = store.listed(wanted)
    if owner and named and not store.jobs(replace(wanted, user=owner), limit=1):
        first = named[0]
        who = first.array if named[1:] else f"{first.name} ({first.id})"
        raise RefusedError(Reason("not_found", f"{who} is not {owner}'s", {"job": first.id}))
    return named


def _matching(
    store: Store, reference: str, owner: str, user: User, states: set[State]
) -> list[Listed]:
    """As with a name, only the latest job of each name counts."""
    tenant, _, pattern = reference.rpartition("/")
    wanted = JobFilter(tenant=user.tenant, user=owner)
    if states.isdisjoint(FINISHED):
        wanted = replace(wanted, states=states)
    listed = store.listed(wanted, pattern)
    latest = {(each.tenant, each.name): each for each in listed}
    return [
        each
        for each in (latest.values() if states <= FINISHED else listed)
        if fnmatchcase(each.tenant, tenant or "*")
        and (fnmatchcase(each.name, pattern) or fnmatchcase(each.array or each.name, pattern))
    ]


def _owner_meant(wanted: JobSelection, user: User) -> str:
    name = wanted.user or user.name
    if name != user.name and not user.is_at_least(UserRole.TENANT_ADMIN):
        raise ForbiddenError(f"{user.name} is a {user.role}, whose patterns match their own jobs")
    return name


def _refuse_if_meant(reference: str, named: list[Listed], whose: str | None, must: bool) -> None:
    if is_pattern(reference):
        owner = f"{whose}'s" if whose else "yours"
        message = f"{quote(reference)} matches no job of {owner} that this applies to"
        raise RefusedError(Reason("not_found", message))
    if must and named:
        first = named[0]
        who = f"all of {first.array}" if named[1:] else f"{first.name} ({first.id})"
        has_finished = first.state in FINISHED
        fault = "has finished; `rerun` queues it again" if has_finished else "has yet to finish"
        raise RefusedError(Reason("wrong_state", f"{who} {fault}", {"job": first.id}))


def _either(states: Collection[State]) -> str:
    *others, last = (state.value for state in State if state in states)
    return f"{', '.join(others)} or {last}"
