"""Taking replicas off their hardware, and shrinking, stopping or ending their workloads.

A replica leaves in two steps. `release` frees its place, so that plans can give that to others,
and `dismiss` tells its process to exit. Its workload is then `shrunk` if it keeps its minimum. If
not, `stop` queues it again, or `end` gives it an outcome.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import inf, nextafter

from tidecell.engine.lifecycle import queueing, setbacks, transitions
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state import occupancy
from tidecell.engine.state.dirty import Timer
from tidecell.engine.state.eviction_cost import Victim
from tidecell.engine.state.requests import P3, Role
from tidecell.engine.state.workloads import MAX_BOUNCES, Replica, Workload, in_order, is_shared
from tidecell.messages.actions import Stop
from tidecell.messages.dependencies import ruled_out
from tidecell.messages.reasons import Reason
from tidecell.messages.states import Outcome, Phase
from tidecell.specs.quantities import format_seconds


def release(ctx: Context, replica: Replica) -> None:
    """Free a replica's place. Its process may still run."""
    cell = replica.cell
    occupancy.vacate(replica, ctx.now)
    replica.cell = None
    for freed in cell.members if cell else (None,):
        ctx.dirty.freed(replica.node, freed)
    if cell and occupancy.is_releasable(cell):
        cell.unbind()
    if replica.node.pool.waiting_on_fair_share and is_shared(replica.workload, cell):
        ctx.dirty.share_changed(replica.workload.queue)
    for cap in replica.workload.caps:
        ctx.dirty.relieve(cap)


def dismiss(ctx: Context, replica: Replica, outcome: Outcome, grace: float) -> None:
    """Tell a released replica to exit. Nothing launches on its hardware until it has."""
    member = replica.workload.record.member
    if member and member.sessions and waits_for_sessions(outcome):
        # The end of its last session sends the signal. On loan, that is within its grace.
        longest = max(member.sessions.values())
        extra = longest - ctx.now if longest > ctx.now + grace else 0.0
        transitions.stop(ctx, replica, outcome, grace + extra)
    elif transitions.stop(ctx, replica, outcome, grace):
        ctx.outbox.actions.append(stop_of(replica, grace))


def waits_for_sessions(outcome: Outcome | None) -> bool:
    """An eviction does. A replica that has failed, or lost its hardware, has lost them already."""
    return outcome is Outcome.PREEMPTED


def shrunk(
    ctx: Context,
    workload: Workload,
    replicas: Sequence[Replica],
    reason: Reason,
    outcome: Outcome = Outcome.SHRUNK,
) -> None:
    """Note that a gang goes on without some released replicas."""
    launched = [r for r in replicas if r.launched_at is not None or r.is_replacement]
    if not workload.replicas:
        if (launched or setbacks.has_work_pending(workload)) and not workload.record.guest:
            # The others have finished, but the work of these is undone.
            why = Outcome.PREEMPTED if outcome is Outcome.SHRUNK else outcome
            stop(ctx, workload, why, reason, launched)
        else:
            end(ctx, workload, Outcome.SUCCEEDED)
        return
    if outcome is Outcome.SHRUNK and _has_lost_its_run(workload, launched, ctx.now):
        stop(ctx, workload, Outcome.PREEMPTED, reason, launched)
        return
    if launched:
        workload.record.cut_short |= any(_is_irreplaceable(replica) for replica in launched)
        roles = {replica.role.name for replica in launched if _must_succeed(replica)}
        transitions.shrink(ctx, workload, roles, reason)
        ctx.outbox.tell(workload, "shrank", reason, outcome, launched)
    occupancy.reprice_loans(workload)
    if not workload.loans:
        workload.queue.remove(workload)
    queueing.offer_growth(ctx, workload)
    transitions.update_state(ctx, workload)


def stop(
    ctx: Context,
    workload: Workload,
    outcome: Outcome,
    reason: Reason,
    gone: Sequence[Replica] = (),
    resumable: bool = False,
) -> None:
    """Stop a whole gang, and queue it again.

    A job that ran ends instead if it is P3 or says `requeue: false`, unless this stop is
    `resumable`. `gone` are replicas of it that were already released.
    """
    record, now = workload.record, ctx.now
    # A start that is withdrawn in the same instant never happened.
    withdrawn = record.running_since == now and outcome is Outcome.PREEMPTED
    ran = record.running_since is not None and not withdrawn
    # A bound pod cannot move. A service gets a new member, which need not wait for this to exit.
    for_good = (record.running_since is not None) if record.guest else bool(workload.fleet)
    runs_once = workload.priority == P3 or not record.job.requeue
    if for_good or (runs_once and ran and not resumable):
        end(ctx, workload, outcome, reason)
        return
    workload.bounces = workload.bounces + 1 if workload.bounced_at == now else 1
    workload.bounced_at = now
    if workload.bounces == MAX_BOUNCES:
        message = f"{workload} lost its place {MAX_BOUNCES} times at once: {reason}"
        ctx.outbox.notice(Reason("unsettled", message, {"job": workload.id}), alert=True)
    replicas = [*gone, *workload.replicas]
    _halt(ctx, workload, outcome)
    evicted = ran and outcome not in (Outcome.FAILED, Outcome.INTERRUPTED)
    transitions.requeue(ctx, workload, reason, withdrawn=withdrawn, evicted=evicted)
    ctx.outbox.tell(workload, "stopped", reason, outcome, replicas)
    queueing.enqueue(ctx, workload)


def end(ctx: Context, workload: Workload, outcome: Outcome, reason: Reason | None = None) -> None:
    """End a workload for good. It finishes once its last replica has exited."""
    if workload.record.outcome is None:
        if workload.record.running_since is None and outcome is Outcome.CANCELLED:
            workload.record.earlier_time = workload.record.run_time  # Its last run is lost too.
        _halt(ctx, workload, outcome)
        transitions.conclude(ctx, workload, outcome, reason)
        finish_if_gone(ctx, workload)


def expire(ctx: Context, workload: Workload) -> bool:
    """End a job whose `max_wait` is over, if it has never had a place. Returns whether it did."""
    record = workload.record
    if record.outcome or record.started_at is not None or workload.replicas:
        return False
    if (most := record.job.max_wait) is None or ctx.now < record.submitted_at + most:
        return False  # It has been changed since the timer was set.
    if ctx.cluster.constraints.are_stale:
        # Placing is suspended, so it has not had its chance yet.
        ctx.dirty.set(nextafter(ctx.now, inf), Timer.MAX_WAIT, workload)
        return False
    message = f"it did not start within its max_wait of {format_seconds(most)}"
    end(ctx, workload, Outcome.EXPIRED, Reason("max_wait", message, {"seconds": most}))
    return True


def time_out(ctx: Context, workload: Workload) -> None:
    limit = workload.record.job.time_limit or 0.0
    message = f"it reached its time limit of {format_seconds(limit)}"
    end(ctx, workload, Outcome.TIMED_OUT, Reason("time_limit", message, {"seconds": limit}))


def remove(ctx: Context, victim: Victim, reason: Reason) -> None:
    """Stop or shrink a victim that no plan evicts, as a drain does. It may have gone already."""
    workload = victim.workload
    if not any(replica in workload.replicas for replica in victim.replicas):
        return
    if victim.stops:
        stop(ctx, workload, Outcome.PREEMPTED, reason)
    else:
        shed(ctx, victim.replicas)
        shrunk(ctx, workload, victim.replicas, reason)


def lose(
    ctx: Context, replica: Replica, reason: Reason, resumable: bool = False, kill: bool = False
) -> None:
    """A blameless replica is lost, and takes its segment. The gang keeps its minimum or nothing."""
    workload, role = replica.workload, replica.role
    seated = replica.cell is not None
    others = [each for each in workload.segment_of(replica) if each is not replica]
    spare = workload.spare(role, seated) > len(others)
    # A replica on loan can stand in for a lost seat, but the minimum is then all loans.
    may_stand_in = not spare and seated and workload.may_borrow
    stands_in = may_stand_in and workload.spare(role, False) > len(others)
    release(ctx, replica)
    if kill:
        dismiss(ctx, replica, Outcome.LOST, 0.0)
    # Replicas that have yet to launch keep no gang alive.
    runs = workload.record.running_since is None or _runs_enough(workload, role, others)
    if not ((spare or stands_in) and runs):
        if not _await_new_place(ctx, replica, reason):
            stop(ctx, workload, Outcome.LOST, reason, [replica], resumable=resumable)
        return
    shed(ctx, others)
    if stands_in:
        unseat_all(ctx, workload, reason)
    shrunk(ctx, workload, [replica, *others], reason, Outcome.LOST)


def is_not_alone(replica: Replica) -> bool:
    """Whether others carry on its part: of its role, or any that must succeed as it must."""
    workload, role = replica.workload, replica.role
    roles = [role] if not _must_succeed(replica) or role.leader else list(workload.shape.roles)
    vacant = workload.record.setbacks.vacant if workload.record.setbacks else ()
    others = (r for r in workload.replicas if r is not replica and r.role in roles)
    has_others = any(r.launched_at is not None or r.is_replacement for r in others)
    return has_others or any(name == each.name for name, _ in vacant for each in roles)


def withdraw(ctx: Context, replicas: Iterable[Replica], reason: Reason) -> None:
    """Take their places from those of the replicas that have yet to launch."""
    for replica in in_order(replicas):
        # Losing one may have stopped the whole gang.
        if replica.phase is Phase.PLACED and replica in replica.workload.replicas:
            lose(ctx, replica, reason)


def make_way(ctx: Context, replicas: Sequence[Replica], reason: Reason) -> None:
    """These replicas run already, so withdraw any that were placed on their hardware."""
    for node in dict.fromkeys(replica.node for replica in replicas):
        for other in reversed([r for r in node.replicas() if r.phase is Phase.PLACED]):
            if other in other.workload.replicas and not occupancy.fit(replicas, node):
                lose(ctx, other, reason)


def unseat_all(ctx: Context, workload: Workload, reason: Reason) -> None:
    """Turn its seats into loans, on the same hardware."""
    for replica in workload.replicas:
        if cell := replica.cell:
            occupancy.reseat(replica, None, ctx.now)
            for freed in cell.members:
                ctx.dirty.freed(replica.node, freed)
            if occupancy.is_releasable(cell):
                cell.unbind()
            ctx.outbox.stay_changed(replica)
    ctx.outbox.tell(workload, "unseated", reason)


def finish_if_gone(ctx: Context, ended: Workload) -> None:
    """Finish it if no replica is left to exit, and queue or cancel the jobs that run after it."""
    # This is a list and not recursion, since a chain of dependencies can be long.
    ending = [ended]
    for workload in ending:
        if workload.leaving:
            transitions.update_state(ctx, workload)
            continue
        transitions.finish(ctx, workload)
        for dependent in ctx.dependents.pop(workload.id, ()):
            if dependent.record.outcome:
                continue
            has_succeeded = workload.record.outcome is Outcome.SUCCEEDED
            awaited, news = dependent.record.awaited, {workload.id: has_succeeded}
            if awaited.ruled_out_by(news) is None:
                transitions.unblock(ctx, dependent, awaited.without(news))
                queueing.enqueue(ctx, dependent)
            else:
                name = workload.mention(workload.record.job.name)
                reason = ruled_out(name, workload.id, has_succeeded)
                transitions.conclude(ctx, dependent, Outcome.CANCELLED, reason)
                ending.append(dependent)


def _await_new_place(ctx: Context, lost: Replica, reason: Reason) -> bool:
    """Have a released replica replaced alone, if its role allows. A segment moves only whole."""
    workload, role = lost.workload, lost.role
    goes_on = workload.replicas and workload.record.running_since is not None
    if not goes_on or workload.shape.segment or setbacks.policy_of(workload, role) == "restart":
        return False
    crashes = setbacks.crashes_with(lost, ctx.now)
    if crashes >= setbacks.MAX_CRASHES:
        return False
    setbacks.back_off(ctx, lost, crashes)
    setbacks.add_vacancies(ctx, workload, role, [lost.index])
    if lost.launched_at is not None:
        ctx.outbox.tell(workload, "replica_lost", reason, Outcome.LOST, [lost])
    if not workload.loans:
        workload.queue.remove(workload)
    transitions.update_state(ctx, workload)
    return True


def shed(ctx: Context, replicas: Iterable[Replica], outcome: Outcome = Outcome.SHRUNK) -> None:
    for replica in replicas:
        release(ctx, replica)
        dismiss(ctx, replica, outcome, replica.workload.record.job.grace)


def _halt(ctx: Context, workload: Workload, outcome: Outcome) -> None:
    """Release and dismiss every replica, and leave every line."""
    queue = workload.queue
    if workload.replicas or workload.leaving or workload.record.unfinished:
        _dismiss_all(ctx, workload, outcome)
    transitions.end_run(ctx, workload, outcome)
    queueing.dequeue(ctx, workload)
    if workload in queue.growing:
        del queue.growing[workload]


def _dismiss_all(ctx: Context, workload: Workload, outcome: Outcome) -> None:
    record, fleet = workload.record, workload.fleet
    grace = record.job.grace
    if fleet and record.member and record.member.was_ready and outcome is Outcome.CANCELLED:
        # Nobody is evicting it, so its requests have all the time that they are allowed.
        service = fleet.service
        grace = grace + service.drain + (service.timeout if service.gateway else 0)
    is_undone = record.cut_short or setbacks.has_work_pending(workload)
    for replica in list(workload.replicas):
        release(ctx, replica)
        dismiss(ctx, replica, outcome, grace)
    if not workload.is_single and record.running_since is not None:
        stopped = (r for r in workload.leaving if r.outcome is outcome and _must_succeed(r))
        record.unfinished = () if is_undone else tuple(sorted(r.attempt for r in stopped))


def stop_of(replica: Replica, grace: float) -> Stop:
    fleet, member = replica.workload.fleet, replica.workload.record.member
    drain = fleet.service.drain if fleet and member and member.was_ready else None
    return Stop(replica.attempt, replica.node.name, grace, drain, replica.workload.record.job.grace)


def _has_lost_its_run(workload: Workload, gone: Sequence[Replica], now: float) -> bool:
    """Whether its minimum is left only in replicas that have yet to run, and so know nothing."""
    record = workload.record
    if workload.online or record.guest or record.running_since in (None, now):
        return False
    ran = Counter(r.role for r in workload.replicas if r.launched_at not in (None, now))
    roles = {replica.role for replica in gone if replica.launched_at != now}
    return any(ran[role] + workload.without_need(role) < role.fewest for role in roles)


def _is_irreplaceable(replica: Replica) -> bool:
    """Once a replica of its role has finished, the rest can no longer share its work out anew."""
    done = replica.workload.record.done
    return _must_succeed(replica) and any(name == replica.role.name for name, _ in done)


def _must_succeed(replica: Replica) -> bool:
    return setbacks.must_succeed(replica.workload, replica.role)


def _runs_enough(workload: Workload, role: Role, without: list[Replica]) -> bool:
    own = (r for r in workload.replicas if r.role is role and r not in without)
    running = sum(r.launched_at is not None or r.is_replacement for r in own)
    return running + workload.without_need(role) >= role.fewest
