"""What a user may declare, document by document."""

import os
import pwd
from collections.abc import Iterable, Sequence
from contextlib import suppress

from tidecell.backends.protocol import AnyKind
from tidecell.control import Core
from tidecell.messages.access import OWNER, User, UserRole
from tidecell.messages.reasons import ForbiddenError
from tidecell.messages.services import EventRecord
from tidecell.specs import AnyDocument, Configuration, Event, Job, QuotaRequest, Runnable, Tenant
from tidecell.specs.base import DEFAULT_TENANT
from tidecell.specs.errors import InputError
from tidecell.specs.profiles import with_profile
from tidecell.specs.services import PRIORITY_OF_TIER

_FIRST_OPEN_PORT = 1024
_FOR_ADMINS = ("pinned", "namespaces", "report")


def claimed(
    document: AnyKind, user: User, configuration: Configuration, can_switch: bool | None
) -> AnyKind:
    """A workload or a request with its profile, its tenant and its submitter filled in."""
    if not isinstance(document, Runnable | QuotaRequest):
        return document
    subject = document.kind, document.name
    stated = document.tenant if "tenant" in document.model_fields_set else None
    update: dict[str, object] = {"tenant": stated or user.tenant or DEFAULT_TENANT}
    if stated and not user.covers(stated):
        message = f"{document.name}: {user.name} may use only {user.tenant} and what is beneath it"
        raise ForbiddenError(message, subject)
    if isinstance(document, QuotaRequest):
        return document.model_copy(update=update)
    work = with_profile(document, configuration.profiles)
    if fault := _fault_in(work, user):
        raise ForbiddenError(f"{document.name}: {fault}", subject)
    starts_processes = can_switch is not None and not getattr(work, "driver", None)
    account = account_for(user, bool(can_switch), configuration) if starts_processes else None
    update |= {"owner": None if user is OWNER else user.name, "account": account}
    return work.model_copy(update=update)  # type: ignore[return-value]


def check_reading_files(
    user: User, job: Job, configuration: Configuration, can_switch: bool | None
) -> None:
    """A job's folder may be a home directory, so users get only what their own jobs can read."""
    if can_switch is None or user.role is UserRole.ADMIN:
        return
    with suppress(ForbiddenError):
        if account_for(user, can_switch, configuration) == job.account:
            return
    account = f"the account {job.account}" if job.account else "Tidecell's own account"
    raise ForbiddenError(f"the files of {job.name} belong to {account}, which is not {user.name}'s")


def check_declaration(
    kind: str, name: str, new: AnyDocument | None, user: User, before: Configuration
) -> None:
    """`new` is None for a deletion."""
    if user.role is UserRole.ADMIN:
        return
    if kind != "Tenant" or not governs(user, name):
        who = "an admin above it" if kind == "Tenant" else "an admin"
        raise ForbiddenError(f"only {who} may change {kind} {name}", (kind, name))
    bare = Tenant(name=name)
    old = next((each for each in before.tenants if each.name == name), bare)
    after = new if isinstance(new, Tenant) else bare
    for key in _FOR_ADMINS:
        if getattr(old, key) != getattr(after, key):
            raise ForbiddenError(f"only an admin may change the {key} of {name}", (kind, name))
    if after.guarantee != old.guarantee:
        check_cells_to_give(user, before, (kind, name))


def governs(user: User, tenant: str) -> bool:
    """Nobody but an admin decides what their own tenant gets."""
    is_above = user.covers(tenant) and tenant != user.tenant
    return user.role is UserRole.ADMIN or (user.role is UserRole.TENANT_ADMIN and is_above)


def check_cells_to_give(user: User, configuration: Configuration, subject: tuple[str, str]) -> None:
    """A tenant that states no guarantee owns whatever its children do, so they would take any.

    Grants do not count, since what was handed down would outlast them.
    """
    own = next((each for each in configuration.tenants if each.name == user.tenant), None)
    if user.role is not UserRole.ADMIN and not (own and (own.guarantee or own.pinned)):
        raise ForbiddenError(f"{user.tenant} has no cells of its own to hand down", subject)


def sees_event(user: User, record: EventRecord) -> bool:
    return all(user.covers(key.rpartition("/")[0]) for key in record.services.values())


def claimed_event(event: Event, user: User, core: Core, beside: Sequence[Runnable]) -> Event:
    """A bare name that other tenants have too is spelled out as the user's own service."""
    services = (*beside, *(each.document for each in core.services() if not each.deleted))
    own = {f"{each.tenant}/{each.name}": each for each in services if user.covers(each.tenant)}
    others = {each.name for each in services if not user.covers(each.tenant)}
    wishes = {}
    for name, wish in event.services.items():
        keys = [key for key, each in own.items() if each.name == name and name in others]
        if len(keys) > 1:
            message = f"event {event.name}: {name!r} could be any of {', '.join(keys)}"
            raise InputError(message, (event.kind, event.name))
        wishes[keys[0] if keys else name] = wish
    event = event.model_copy(update={"services": wishes})
    _check_event(event, user, core, list(own.values()))
    return event


def _check_event(event: Event, user: User, core: Core, own: Sequence[Runnable]) -> None:
    subject = event.kind, event.name
    old = next((each for each in core.calendar() if each.event.name == event.name), None)
    if old and not sees_event(user, old):
        raise ForbiddenError(f"another tenant has an event named {event.name}", subject)
    # A change of its times would move the seats that were booked.
    books = event.approved or (old and old.approved and old.event != event)
    if books and not user.is_at_least(UserRole.TENANT_ADMIN):
        raise ForbiddenError(f"event {event.name} books seats, which takes a tenant admin", subject)
    names = {name for each in own for name in _names_of(each)}
    if user.tenant and (unknown := event.services.keys() - names):
        message = f"event {event.name}: {user.tenant} has no service {min(unknown)!r}"
        raise ForbiddenError(message, subject)
    if books:
        check_sizing(user, (each for each in own if event.services.keys() & _names_of(each)))


def check_sizing(user: User, services: Iterable[Runnable]) -> None:
    """Whoever decides how many replicas a service has uses its priority."""
    for service in services:
        if fault := _priority_fault(service, user):
            raise ForbiddenError(f"{service.name}: {fault}", (service.kind, service.name))


def _names_of(work: Runnable) -> tuple[str, str]:
    return work.name, f"{work.tenant}/{work.name}"


def _priority_fault(work: Runnable, user: User) -> str | None:
    priority = work.priority if isinstance(work, Job) else PRIORITY_OF_TIER[work.tier]
    if priority >= user.max_priority:
        return None
    most = f"the highest priority that {user.name} may use is {user.max_priority}"
    return f"it is {priority}, and {most}"


def _fault_in(work: Runnable, user: User) -> str | None:
    if fault := _priority_fault(work, user):
        return fault
    if isinstance(work, Job) or user.role is UserRole.ADMIN:
        return None
    # The server does each of these with its own rights.
    service = work.as_service()
    if service.adopt and not service.deployment:
        return "only an admin may adopt a process"
    if service.metrics and not service.metrics.url.startswith("/"):
        return "only an admin may give metrics a whole URL"
    if service.reserve and not user.is_at_least(UserRole.TENANT_ADMIN):
        return "a reserve books seats, which takes a tenant admin"
    if service.port and service.port < _FIRST_OPEN_PORT:
        return f"only an admin may take a port below {_FIRST_OPEN_PORT}"
    return None


def account_for(user: User, can_switch: bool, configuration: Configuration) -> str | None:
    """None is the server's own."""
    if user.account and can_switch:
        return user.account
    with suppress(KeyError):
        if user.account and pwd.getpwnam(user.account).pw_uid == os.geteuid():
            return None
    if user.role is UserRole.ADMIN or configuration.settings.share_account:
        return None
    cause = "this server cannot switch accounts" if user.account else f"{user.name} has no account"
    raise ForbiddenError(
        f"{cause}, so the work would run as Tidecell's own and could read everyone's files. "
        "An admin can allow that with share_account: true in Settings"
    )
