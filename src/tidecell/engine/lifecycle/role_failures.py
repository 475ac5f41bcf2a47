"""Going on after a replica has failed, if its role says `replace` or `ignore`.

A replacement keeps the place of the one that failed, so the gang holds its minimum meanwhile.
"""

from tidecell.engine.lifecycle import blame, setbacks, stopping, transitions
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state.capacity import CLOSED, mask_of
from tidecell.engine.state.workloads import Replica
from tidecell.messages.reasons import Facts, Reason
from tidecell.messages.states import Outcome
from tidecell.specs.quantities import format_seconds


def absorb(ctx: Context, replica: Replica, fault: str, code: int | None, at: float) -> bool:
    """The replica has exited, and still has its place. Returns False if the gang has failed."""
    policy = setbacks.policy_of(replica.workload, replica.role)
    if policy == "restart":
        return False
    facts: Facts = {"replica": replica.index, "exit_code": code or 0, "node": replica.node.name}
    crashes = setbacks.crashes_with(replica, at)
    if policy == "replace" and crashes < setbacks.MAX_CRASHES:
        return _replace(ctx, replica, crashes, fault, facts)
    if not _can_do_without(replica, is_ignored=policy == "ignore"):
        return False
    if policy == "replace":
        blame.note_failure(ctx, replica, f"kept failing with code {code}")
        message = f"{fault}, and has failed {crashes} times in a row, so it is given up"
        reason = Reason("crash_loop", message, facts | {"failures": crashes})
    else:
        reason = Reason("ignored", f"{fault}, and the job goes on without it", facts)
    _go_on_without(ctx, replica, reason)
    return True


def _replace(ctx: Context, replica: Replica, crashes: int, fault: str, facts: Facts) -> bool:
    workload, node = replica.workload, replica.node
    blocked = node.room.blocked
    if blocked == CLOSED or blocked & mask_of(replica.cards) or node.overdrawn:
        # Nothing new starts there, so it is as if its place had been lost.
        stopping.lose(ctx, replica, Reason("failed", fault, facts), resumable=True)
        return True
    delay = setbacks.back_off(ctx, replica, crashes)
    transitions.place_again(ctx, replica)
    message = f"{fault}, and is replaced{f' in {format_seconds(delay)}' if delay else ''}"
    reason = Reason("replaced", message, facts | {"failures": crashes})
    ctx.outbox.tell(workload, "replica_lost", reason, Outcome.FAILED, [replica])
    return True


def _can_do_without(replica: Replica, is_ignored: bool) -> bool:
    workload, role = replica.workload, replica.role
    if not setbacks.must_succeed(workload, role):
        return is_ignored or stopping.is_not_alone(replica)
    if not is_ignored:
        return False
    needed = {each.name for each in workload.shape.roles if setbacks.must_succeed(workload, each)}
    has_succeeded = any(name in needed for name, _ in workload.record.done)
    return has_succeeded or stopping.is_not_alone(replica)


def _go_on_without(ctx: Context, replica: Replica, reason: Reason) -> None:
    workload, record = replica.workload, replica.workload.record
    is_last = setbacks.must_succeed(workload, replica.role) and not stopping.is_not_alone(replica)
    stopping.release(ctx, replica)
    setbacks.give_up(workload, replica.role, [replica.index])
    ctx.outbox.tell(workload, "replica_lost", reason, Outcome.FAILED, [replica])
    if is_last or not workload.replicas:
        if record.cut_short or setbacks.has_work_pending(workload) or not is_last:
            stopping.stop(ctx, workload, Outcome.FAILED, reason, resumable=True)
        else:
            record.exit_code = 0
            stopping.end(ctx, workload, Outcome.SUCCEEDED)
    elif not workload.loans:
        workload.queue.remove(workload)
