"""Noting which of a run's replicas are being replaced or were given up, and when to stop trying.

Each replica has its own count of crashes. The first is made good at once, and the next after 1 s,
2 s, 4 s and so on.
"""

from collections.abc import Iterable
from dataclasses import replace

from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state.dirty import Timer
from tidecell.engine.state.requests import Role
from tidecell.engine.state.workloads import Replica, Workload, key_of
from tidecell.messages.records import Setbacks
from tidecell.specs.jobs import OnFailure

MAX_CRASHES = 8  # In a row, each within `STEADY_AFTER` of its launch.
STEADY_AFTER = 120.0


def policy_of(workload: Workload, role: Role) -> OnFailure:
    """Tidecell cannot make another's pod again, nor one bundle of a placement group."""
    record = workload.record
    return "restart" if record.guest or record.job.driver else record.job.on_failure_of(role.name)


def must_succeed(workload: Workload, role: Role) -> bool:
    return role.leader or not any(each.leader for each in workload.shape.roles)


def crashes_with(replica: Replica, at: float) -> int:
    """Its crashes in a row, if it has ended then. One that never launched has not crashed."""
    before = _of(replica.workload).crashes.get(replica.key, 0)
    if replica.launched_at is None:
        return before
    return 1 if at - replica.launched_at >= STEADY_AFTER else before + 1


def back_off(ctx: Context, replica: Replica, crashes: int) -> float:
    """Note that it is to be replaced. Returns how long the replacement is put off."""
    workload, key = replica.workload, replica.key
    old, delay = _of(workload), 2.0 ** (crashes - 2) if crashes > 1 else 0.0
    due = ctx.now + delay if replica.launched_at is not None else old.replacing.get(key, ctx.now)
    counts = old.crashes | {key: crashes}
    workload.record.setbacks = replace(old, crashes=counts, replacing=old.replacing | {key: due})
    if due > ctx.now:
        ctx.dirty.set(due, Timer.BACK_OFF, workload)
    return max(0.0, due - ctx.now)


def add_vacancies(ctx: Context, workload: Workload, role: Role, indexes: Iterable[int]) -> None:
    """The next decision finds them places, or else stops the gang (rule 7)."""
    old = _of(workload)
    vacant = (*old.vacant, *((role.name, index) for index in indexes))
    workload.record.setbacks = replace(old, vacant=tuple(sorted(vacant)))
    ctx.dirty.refill(workload)
    ctx.outbox.store(workload)


def take_vacancies(workload: Workload, role: Role) -> list[int]:
    old = _of(workload)
    others = tuple(each for each in old.vacant if each[0] != role.name)
    workload.record.setbacks = replace(old, vacant=others)
    return [index for name, index in old.vacant if name == role.name]


def give_up(workload: Workload, role: Role, indexes: Iterable[int]) -> None:
    old, gone = _of(workload), [(role.name, index) for index in indexes]
    keys = {key_of(*each) for each in gone}
    replacing = {key: due for key, due in old.replacing.items() if key not in keys}
    given_up = tuple(sorted((*old.given_up, *gone)))
    workload.record.setbacks = replace(old, replacing=replacing, given_up=given_up)


def due_among(ctx: Context, workload: Workload, placed: list[Replica]) -> list[Replica]:
    """Those that no back-off keeps from launching."""
    replacing = _of(workload).replacing
    return [replica for replica in placed if replacing.get(replica.key, 0.0) <= ctx.now]


def note_launched(workload: Workload, replicas: Iterable[Replica]) -> None:
    old, keys = _of(workload), {replica.key for replica in replicas}
    replacing = {key: due for key, due in old.replacing.items() if key not in keys}
    workload.record.setbacks = replace(old, replacing=replacing)


def has_work_pending(workload: Workload) -> bool:
    """Whether a replica that must succeed is still to be launched again."""
    if not (setbacks := workload.record.setbacks):
        return False
    names = {name for name, _ in setbacks.vacant}
    names.update(replica.role.name for replica in workload.replicas if replica.is_replacement)
    return any(must_succeed(workload, r) for r in workload.shape.roles if r.name in names)


def resume(ctx: Context, workload: Workload) -> None:
    """Set its timers again, after a rebuild."""
    setbacks = _of(workload)
    for due in {due for due in setbacks.replacing.values() if due > ctx.now}:
        ctx.dirty.set(due, Timer.BACK_OFF, workload)
    if setbacks.vacant:
        ctx.dirty.refill(workload)


def _of(workload: Workload) -> Setbacks:
    return workload.record.setbacks or Setbacks()
