"""Who may change, hold, release or rerun a job."""

from tidecell.messages.access import OWNER, Access, User, UserRole
from tidecell.messages.reasons import ForbiddenError
from tidecell.messages.records import Held, WorkloadRecord
from tidecell.server.auth import permissions
from tidecell.specs import Configuration, InputError, Job


def may_change(user: User, record: WorkloadRecord) -> bool:
    is_own = record.job.owner == user.name and user.is_at_least(UserRole.MEMBER)
    return is_own or user.is_at_least(UserRole.TENANT_ADMIN)


def check_changing(user: User, record: WorkloadRecord) -> None:
    if not may_change(user, record):
        whose = f"{record.job.owner}'s" if record.job.owner else "an admin's"
        rule = f"{user.name} is a {user.role}, and may change only their own jobs"
        raise ForbiddenError(f"{title_of(record)} is {whose}; {rule}")
    if record.guest:
        raise InputError(
            f"Tidecell only schedules {title_of(record)}; change its pods with kubectl"
        )
    if record.job.driver:
        raise InputError(f"{title_of(record)} is a placement group, which is its Ray program's")


def held_by(user: User, record: WorkloadRecord) -> Held:
    """A hold on somebody else's job cannot be undone by a lesser role."""
    role = UserRole.MEMBER if is_owner(user, record.job) else user.role
    return Held("" if user is OWNER else user.name, role)


def check_releasing(user: User, record: WorkloadRecord) -> None:
    if (held := record.held) and not user.is_at_least(held.needs):
        who = held.by or "an admin"
        raise ForbiddenError(f"{who} holds {title_of(record)}, so that needs the role {held.needs}")


def check_rerunning(
    record: WorkloadRecord, access: Access, configuration: Configuration, can_switch: bool | None
) -> None:
    """It runs as it did, so its owner must still be allowed that."""
    job = record.job
    if job.owner is None:
        return
    owner = access.users.get(job.owner)
    if not (owner and owner.covers(job.tenant) and owner.is_at_least(UserRole.MEMBER)):
        raise ForbiddenError(f"{title_of(record)} is {job.owner}'s, who may no longer run it")
    if can_switch is None:
        return
    if permissions.account_for(owner, can_switch, configuration) != job.account:
        raise ForbiddenError(f"the account of {job.owner} has changed since {title_of(record)}")


def is_owner(user: User, job: Job) -> bool:
    return (job.owner or OWNER.name) == user.name


def title_of(record: WorkloadRecord) -> str:
    return f"{record.job.name} ({record.id})"
