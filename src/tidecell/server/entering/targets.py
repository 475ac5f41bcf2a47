"""Which replica a user means, and whether they may enter it."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from tidecell.messages.access import User, UserRole
from tidecell.messages.reasons import ForbiddenError, Reason, RefusedError
from tidecell.messages.records import ReplicaRecord, WorkloadRecord
from tidecell.messages.states import Phase, State
from tidecell.server.auth.permissions import check_reading_files
from tidecell.server.writer import Writer
from tidecell.specs.errors import InputError, quote, suggest

_TIME_TO_START, _LOOK_EVERY = 30.0, 0.1


@dataclass(slots=True)
class Target:
    """A running replica."""

    record: WorkloadRecord
    replica: ReplicaRecord

    def __str__(self) -> str:
        which = f"{self.replica.role} {self.replica.index} of "
        return which * (self.record.job.most_replicas > 1) + _title(self.record)

    def place(self) -> dict[str, Any]:
        own = self.replica
        return {"job": self.record.id, "role": own.role, "replica": own.index, "node": own.node}


def check_entering(user: User | None, record: WorkloadRecord, writer: Writer) -> None:
    """Whoever enters acts as the job's account, so a tenant admin has no more right than others."""
    job = record.job
    if not (user and user.is_at_least(UserRole.MEMBER) and user.covers(job.tenant)):
        raise ForbiddenError("your token, or your right to this job, has ended")
    if user.role is not UserRole.ADMIN and job.owner != user.name:
        whose = f"{job.owner}'s" if job.owner else "an admin's"
        raise ForbiddenError(f"{_title(record)} is {whose}; only its owner and admins may enter it")
    # The owner may have lost the account since, or be a new user of the same name.
    check_reading_files(user, job, writer.core.configuration, writer.backend.can_switch_accounts)


async def find_target(
    writer: Writer, record: WorkloadRecord, role: str | None, index: int | None
) -> Target:
    """By default the first replica of the leader, or else of the first role.

    It waits a while for one that is starting, since a gang's first replica may ask for its last.
    """
    title, roles = _title(record), record.job.all_roles()
    if record.guest:
        raise InputError(f"Tidecell only schedules {title}; use kubectl")
    if record.job.driver:
        raise InputError(f"{title} is a placement group, and has no process of Tidecell's")
    if role is not None and role not in roles:
        raise InputError(f"{title} has no role {quote(role)}{suggest(role, roles)}")
    role = role or max(roles, key=lambda name: (roles[name].leader, roles[name].replicas.low > 0))
    until = time.monotonic() + _TIME_TO_START
    while True:
        now = writer.core.record(record.id)
        if not now or now.state not in (State.STARTING, State.RUNNING):
            raise _not_running(f"{title} {f'is {now.state}' if now else 'has finished'}")
        # Where one is still leaving, the one that takes its place comes later, and so counts.
        ordered = sorted(now.replicas, key=lambda each: each.outcome is None)
        own = {each.index: each for each in ordered if each.role == role}
        running = [number for number, each in own.items() if each.phase is Phase.RUNNING]
        staying = [number for number, each in own.items() if each.outcome is None]
        replica = own.get(min(staying, default=0) if index is None else index)
        if not replica:
            asked = f"{role} {index}" if index is not None else f"of the role {role}"
            those = f"; those that run are {_span(running)}" if running else ""
            raise _not_running(f"{title} has no replica {asked} just now{those}")
        if replica.phase is Phase.RUNNING:
            return Target(now, replica)
        is_starting = replica.phase in (Phase.PLACED, Phase.LAUNCHED)
        if not is_starting or time.monotonic() > until:
            state = "still starting" if is_starting else "stopping"
            raise _not_running(f"{Target(now, replica)} is {state}")
        await asyncio.sleep(_LOOK_EVERY)


def _not_running(message: str) -> RefusedError:
    return RefusedError(Reason("not_running", message))


def _span(numbers: list[int]) -> str:
    low, high = min(numbers), max(numbers)
    return f"{low}" if low == high else f"from {low} to {high}"


def _title(record: WorkloadRecord) -> str:
    return f"{record.job.name} ({record.id})"
