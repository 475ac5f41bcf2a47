"""What happens when a replica exits, or fails to.

One that was told to stop only frees its hardware, since its workload was dealt with then. One that
left by itself has succeeded, failed or been lost. Only failure uses up the job's retries, and
only if `role_failures` does not absorb it. An exit also reflects on the node, which is cordoned if
it fails too many launches in a row.
"""

from tidecell.engine.lifecycle import (
    arrays,
    blame,
    damage,
    queueing,
    role_failures,
    setbacks,
    stopping,
    transitions,
    user_holds,
)
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.lifecycle.damage import about
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.workloads import Replica
from tidecell.messages.exit_codes import ending_of
from tidecell.messages.inputs import Cause, Exited
from tidecell.messages.reasons import Facts, Reason
from tidecell.messages.states import Outcome, Phase
from tidecell.specs.quantities import format_seconds, format_size

_LOSSES = {
    Cause.NODE_FAULT: "could not be launched",
    Cause.REFUSED: "could not be bound",
    Cause.NO_IMAGE: "found its image gone",
    Cause.OUT_OF_MEMORY: "was killed as memory ran out",
}
_EXCESSES = {Cause.OVER_MEMORY: "memory", Cause.OVER_DISK: "disk"}
MAX_LOSSES = 6  # In a row, each within `_STEADY_AFTER` of its start.
_STEADY_AFTER = 600.0
_PROMPT = 1.0  # News of an exit that is no older than this is taken to be of now.
# Looking up an enum's member is slow, and every exit needs these.
_EXITED, _NODE_FAULT, _NO_IMAGE = Cause.EXITED, Cause.NODE_FAULT, Cause.NO_IMAGE
_SUCCEEDED = Outcome.SUCCEEDED


def exited(ctx: Context, news: Exited) -> None:
    """News that comes twice, or for an attempt that was given up on, changes nothing."""
    if not (replica := ctx.cluster.attempts.get(news.attempt)):
        return
    workload, node, now = replica.workload, replica.node, ctx.now
    # A time before its launch is from a clock that cannot be trusted.
    at = news.at
    if at is None or not (replica.launched_at or 0.0) <= at < now - _PROMPT:
        at = now
    workload.exited_at = at
    if at > workload.last_exit:
        workload.last_exit = at
    transitions.exit(ctx, replica)
    if news.cause is _NO_IMAGE:
        images, image = ctx.cluster.caches.images, workload.record.job.image_of(replica.role.name)
        images.drop(node.name, images.pin_of(image, workload.images_since))
        ctx.outbox.store_conditions()
    if news.killed:
        _tell_of_kill(ctx, replica)
    if replica.outcome:
        _left_as_told(ctx, replica, replica.outcome, news, at)
    elif news.code == 0 and news.cause is _EXITED:
        _left_with_success(ctx, replica, at)
    else:
        _left_otherwise(ctx, replica, news.cause, news.code, at)
    workload.exited_at = None
    if replica in node.quarantined:
        del node.quarantined[replica]
        message = f"{workload} has exited, so the quarantine on {node.name} is over"
        damage.node_changed(ctx, node, about(node, "quarantine_over", message))
    if news.cause is _NODE_FAULT and not node.condition.cordoned:
        _count_launch_failure(ctx, node)


def give_up(ctx: Context, attempt: str) -> None:
    """Count an attempt as lost, when no news of its exit can come."""
    exited(ctx, Exited(attempt, Cause.LOST, None))


def quarantine(ctx: Context, replica: Replica) -> None:
    """It has not exited, so its GPUs are not used and its job does not run again until it does."""
    node, workload = replica.node, replica.workload
    transitions.quarantine(replica)
    timeout = ctx.cluster.settings.exit_timeout
    gpus = ", ".join(map(str, replica.gpus()))
    message = f"{workload} has not exited {format_seconds(timeout)} after it was killed"
    message += f", so GPU {gpus} of {node.name} is quarantined" if gpus else f" on {node.name}"
    reason = about(node, "quarantined", message, job=workload.public_id)
    stopping.withdraw(ctx, workload.replicas, reason)
    if not workload.replicas:
        queueing.dequeue(ctx, workload)
    transitions.update_state(ctx, workload)
    damage.node_changed(ctx, node, reason, alert=True)


def _count_launch_failure(ctx: Context, node: Node) -> None:
    failures = node.condition.launch_failures = node.condition.launch_failures + 1
    ctx.outbox.store_conditions()
    if failures >= ctx.cluster.settings.max_launch_failures:
        node.condition.cordoned = True
        message = f"{node.name} failed {failures} launches in a row, so it is cordoned"
        reason = about(node, "launch_failures", message, failures=failures)
        damage.node_changed(ctx, node, reason, alert=True)


def _left_with_success(ctx: Context, replica: Replica, at: float) -> None:
    record = replica.workload.record
    ctx.outbox.stay_ended(replica, at, _SUCCEEDED, 0)
    stopping.release(ctx, replica)
    if ctx.histories:
        blame.note_success(ctx, replica, at)
    if record.guest:
        _pod_left(ctx, replica, _SUCCEEDED, 0)
    else:
        _succeeded(ctx, replica, at)
    if ctx.suspects and record.outcome is _SUCCEEDED:
        blame.note_job_succeeded(ctx, replica)


def _left_otherwise(
    ctx: Context, replica: Replica, cause: Cause, code: int | None, at: float
) -> None:
    workload = replica.workload
    if cause is Cause.TIMED_OUT:
        left = workload.time_left(at)
        has_more = workload.record.limit_changed and (left is None or left > _PROMPT)
        outcome = Outcome.INTERRUPTED if has_more else Outcome.TIMED_OUT
    elif cause in (Cause.EXITED, *_EXCESSES):
        outcome = Outcome.FAILED
    elif cause is Cause.REMOVED and workload.record.guest:
        outcome = Outcome.CANCELLED
    else:
        outcome = Outcome.LOST
    ctx.outbox.stay_ended(replica, at, outcome, code)
    if outcome is Outcome.LOST:
        _lost(ctx, replica, cause, at)
        return
    if outcome is Outcome.FAILED and workload.record.job.roles:
        fault = _fault_of(replica, cause, code)
        if role_failures.absorb(ctx, replica, fault, code, at):
            return
    stopping.release(ctx, replica)
    if cause is Cause.EXITED and not workload.fleet:
        blame.note_failure(ctx, replica, ending_of(code))
    if outcome is Outcome.TIMED_OUT:
        stopping.time_out(ctx, workload)
    elif outcome is Outcome.INTERRUPTED:
        reason = Reason("restarted", "its node stopped it at the time limit that it began with")
        stopping.stop(ctx, workload, outcome, reason, [replica], resumable=True)
    elif workload.record.guest:
        _pod_left(ctx, replica, outcome, code)
    else:
        _failed(ctx, replica, cause, code)


def _lost(ctx: Context, replica: Replica, cause: Cause, at: float) -> None:
    """A loss uses no retry. So a job that is lost again and again backs off, and then fails."""
    workload, record = replica.workload, replica.workload.record
    who = "it" if workload.fleet else f"replica {replica.index}"
    who = f"{replica.role.name} {who}" if record.job.roles and not record.guest else who
    message = f"{who} {_LOSSES.get(cause, 'was lost')} on {replica.node.name}"
    reason = about(replica.node, cause.value, message)
    never_ran = cause in (Cause.NODE_FAULT, Cause.REFUSED, Cause.NO_IMAGE)
    is_steady = at - (record.running_since or 0.0) >= _STEADY_AFTER
    losses = 1 if is_steady else record.losses + 1
    if cause is Cause.LOST:
        blame.avoid(workload, replica.node)
    stopping.lose(ctx, replica, reason, resumable=never_ran)
    if never_ran:
        return
    transitions.undo_growth(replica)
    if workload.replicas or record.outcome or workload.fleet or record.guest:
        return
    record.losses = losses
    if losses >= MAX_LOSSES:
        message = f"it was lost soon after each of {losses} starts; the last time, {reason}"
        facts: Facts = reason.facts | {"losses": losses}
        stopping.end(ctx, workload, Outcome.LOST, Reason("lost_too_often", message, facts))
    elif losses > 1:
        transitions.back_off(ctx, workload, 2.0 ** (losses - 2))


def _tell_of_kill(ctx: Context, replica: Replica) -> None:
    workload = replica.workload
    grace = replica.grace if replica.outcome else workload.record.job.grace
    if not grace:
        return
    message = f"{_name_of(replica)} still had a process running after {format_seconds(grace)}"
    if grace < workload.record.job.grace:
        message += ", the most that a borrower gets"
    reason = Reason("grace_ended", message, {"grace": grace, "node": replica.node.name})
    if workload.fleet:
        ctx.outbox.tell_of(workload.fleet, "killed", reason)
    else:
        ctx.outbox.tell(workload, "killed", reason, replicas=[replica])


def _pod_left(ctx: Context, replica: Replica, outcome: Outcome, code: int | None) -> None:
    """The other pods go on, since only their controller knows if they can do without this one."""
    workload, record = replica.workload, replica.workload.record
    record.done += ((replica.role.name, replica.index),)
    if outcome is Outcome.FAILED:
        record.failures, record.exit_code = record.failures + 1, code
    if workload.replicas:
        transitions.update_state(ctx, workload)
    elif record.failures:
        message = f"a pod {ending_of(record.exit_code)}"
        facts: Facts = {"exit_code": record.exit_code or 0}
        stopping.end(ctx, workload, Outcome.FAILED, Reason("failed", message, facts))
    elif outcome is Outcome.CANCELLED:
        stopping.end(ctx, workload, outcome, Reason("removed", "its pod was deleted"))
    else:
        record.exit_code = 0
        stopping.end(ctx, workload, outcome)


def _succeeded(ctx: Context, replica: Replica, at: float) -> None:
    workload, role, record = replica.workload, replica.role, replica.workload.record
    # If it finished before its role shrank, it cannot have taken over the work of those that left.
    if record.shrank_at:
        record.cut_short |= at < dict(record.shrank_at).get(role.name, at)
    is_last = not workload.replicas or not any(
        r.launched_at is not None and (r.role is role or not role.leader) for r in workload.replicas
    )
    if is_last and record.setbacks and setbacks.has_work_pending(workload):
        is_last = not workload.replicas
        record.cut_short |= is_last
    if is_last and record.cut_short:
        message = "a replica was stopped after another had finished, so its work is undone"
        reason = Reason("unfinished", message)
        stopping.stop(ctx, workload, Outcome.PREEMPTED, reason, [replica])
    elif is_last:
        record.exit_code = 0
        stopping.end(ctx, workload, _SUCCEEDED)
    else:
        record.done += ((role.name, replica.index),)
        transitions.update_state(ctx, workload)


def _failed(ctx: Context, replica: Replica, cause: Cause, code: int | None) -> None:
    workload, record = replica.workload, replica.workload.record
    record.failures += 1
    message = _fault_of(replica, cause, code)
    if setbacks.policy_of(workload, replica.role) == "replace":
        message += f", and has failed {setbacks.MAX_CRASHES} times in a row"
    facts: Facts = {"failures": record.failures, "exit_code": code or 0}
    if cause in _EXCESSES:
        facts["resource"] = _EXCESSES[cause]
    if record.failures > record.job.retries:
        record.exit_code = code
        stopping.end(ctx, workload, Outcome.FAILED, Reason("failed", message, facts))
    else:
        message += f"; retry {record.failures} of {record.job.retries}"
        reason = Reason("retry", message, facts)
        stopping.stop(ctx, workload, Outcome.FAILED, reason, [replica], resumable=True)


def _left_as_told(ctx: Context, replica: Replica, told: Outcome, news: Exited, at: float) -> None:
    workload, record = replica.workload, replica.workload.record
    # If it finished its work before the request to stop reached it, it must not run again.
    succeeded = news.cause is Cause.EXITED and news.code == 0 and not workload.fleet
    # But one that asks to be requeued and then exits has more to do.
    succeeded = succeeded and not user_holds.was_requeued(workload)
    finished = succeeded and told in transitions.REVOCABLE and _was_last_to_finish(replica)
    ctx.outbox.stay_ended(replica, at, Outcome.SUCCEEDED if finished else told, news.code)
    if finished and record.outcome in (None, told):
        record.exit_code = 0
        transitions.revoke_outcome(ctx, workload)
        stopping.end(ctx, workload, Outcome.SUCCEEDED)
    elif record.outcome:
        stopping.finish_if_gone(ctx, workload)
    else:
        if replica.phase is Phase.QUARANTINED:
            queueing.retry(ctx, workload)
        if record.held and record.has_turn and not workload.leaving:
            arrays.leave(ctx, workload)
        transitions.update_state(ctx, workload)


def _was_last_to_finish(replica: Replica) -> bool:
    """Note that a stopped replica had succeeded. Returns whether its whole job has."""
    workload, record = replica.workload, replica.workload.record
    if replica.attempt in record.unfinished:
        record.unfinished = tuple(a for a in record.unfinished if a != replica.attempt)
        return not record.unfinished
    return workload.is_single


def _name_of(replica: Replica) -> str:
    is_alone = replica.workload.shape.most == 1
    return "it" if is_alone else f"{replica.role.name} replica {replica.index}"


def _fault_of(replica: Replica, cause: Cause, code: int | None) -> str:
    if cause is Cause.OVER_MEMORY:
        return f"{_name_of(replica)} was killed for memory: {_memory_fault_of(replica)}"
    if cause is Cause.OVER_DISK:
        limit = format_size(dict(replica.role.request.others).get("disk", 0))
        return f"{_name_of(replica)} was killed for disk: its folders held more than its {limit}"
    return f"{_name_of(replica)} {ending_of(code)}"


def _memory_fault_of(replica: Replica) -> str:
    if limit := replica.role.request.memory:
        return f"it used more than its {format_size(limit)}"
    booked = replica.demand.memory >> 20 << 20
    amount = f"only {format_size(booked)}" if booked else "none"
    return f"{replica.node.name} ran out, and {amount} was booked for it; state its `memory`"
