"""The state machines of a replica and of a workload. No other module moves either.

Theory of operation
-------------------

A *replica* is one process on one node. Events move it between phases, as `PHASES` lists. It is
born PLACED, when a plan gives it hardware, and each launch is a new *attempt*. Once it is told to
stop, its place can be promised to others, but they do not launch until it has exited.

A *workload* is a gang of replicas. A *run* lasts from the launch of its minimum until it is
stopped, and `running_since` is set for just that long. Its state is never chosen. It follows from
its run and its replicas (see `update_state`), and `STATES` lists the changes that can result.

Ending takes two steps. `conclude` sets the outcome, after which the workload is never queued
again. `finish` gives it the final state for that outcome, once its last replica has exited. Only
late news can revoke an outcome in between: the platform refused the eviction, or the job had
already succeeded when it was told to stop.

The other modules decide *whether* something happens. The functions here record that it did: they
set the phase, state, outcome and the times of the run, arm the timers that depend on those, and
mark the record to be stored. A move that is not in the tables is a bug, and fails an assertion.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from math import inf, nextafter
from typing import Literal

from tidecell.engine.lifecycle import arrays, setbacks
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state import occupancy
from tidecell.engine.state.dirty import Timer
from tidecell.engine.state.services import Fleet
from tidecell.engine.state.workloads import Replica, Workload
from tidecell.messages.dependencies import Awaited
from tidecell.messages.reasons import Reason
from tidecell.messages.records import ReplicaRecord, WorkloadRecord
from tidecell.messages.states import FINAL_STATE, FINISHED, Outcome, Phase, State

Event = Literal["launch", "start", "stop", "reprieve", "quarantine", "exit"]

# For each phase, the events that it allows and where they lead. None means that it is gone.
PHASES: dict[Phase, dict[Event, Phase | None]] = {
    Phase.PLACED: {"launch": Phase.LAUNCHED, "stop": None},
    Phase.LAUNCHED: {"start": Phase.RUNNING, "stop": Phase.STOPPING, "exit": None},
    Phase.RUNNING: {"stop": Phase.STOPPING, "exit": None},
    Phase.STOPPING: {"exit": None, "reprieve": Phase.RUNNING, "quarantine": Phase.QUARANTINED},
    Phase.QUARANTINED: {"exit": None},
}

# For each state, those that can follow it. Nothing follows a finished one.
STATES: dict[State, set[State]] = {
    # It has no replica, so it cannot succeed.
    State.WAITING: {State.STARTING, State.FAILED, State.CANCELLED},
    # It has its place, but some of its replicas have yet to start.
    State.STARTING: {State.RUNNING, State.STOPPING, State.WAITING, *FINISHED},
    # It stays RUNNING while it grows or shrinks.
    State.RUNNING: {State.STOPPING, State.WAITING, *FINISHED},
    # Its run is over, but not all have exited. It may have a new place by then, or be reprieved.
    State.STOPPING: {State.WAITING, State.STARTING, State.RUNNING, *FINISHED},
}

REVOCABLE = {Outcome.PREEMPTED, Outcome.INTERRUPTED, Outcome.TIMED_OUT}

# Looking up an enum's member is slow, and every event of every replica needs these.
_WAITING, _STARTING, _RUNNING = State.WAITING, State.STARTING, State.RUNNING
_LAUNCHED, _TIMED_OUT = Phase.LAUNCHED, Outcome.TIMED_OUT


def _move(replica: Replica, event: Event) -> bool:
    """Returns False if the replica is gone. It then keeps its last phase."""
    moves = PHASES[replica.phase]
    assert event in moves, f"replica {replica.position} is {replica.phase}, so cannot {event}"
    if event == "launch":
        replica.workload.unstarted += 1
    elif replica.phase is _LAUNCHED:
        replica.workload.unstarted -= 1
    if phase := moves[event]:
        replica.phase = phase
    return phase is not None


def update_state(ctx: Context, workload: Workload) -> None:
    """Derive the state from the run and the replicas, and have the record stored."""
    record = workload.record
    was = record.state
    if record.finished_at is not None and record.outcome:
        state = FINAL_STATE[record.outcome]
    elif record.running_since is not None:
        state = _STARTING if workload.unstarted and was is not _RUNNING else _RUNNING
    elif workload.leaving:
        state = State.STOPPING
    else:
        state = _STARTING if workload.replicas else _WAITING
    if state is not was:
        assert state in STATES.get(was, ()), f"{workload.id}: {was} to {state}"
        if was is _WAITING:
            _count_waiting(workload, -1)
        elif state is _WAITING:
            _count_waiting(workload, 1)
        if was is _STARTING and record.running_since is not None:
            record.lost_time += ctx.now - record.running_since
        record.state = state
    ctx.outbox.changed[workload] = None


# From submission to running.


def enter(ctx: Context, workload: Workload) -> None:
    """Add a new or restored workload to the cluster. `finish` takes it out."""
    cluster, record = ctx.cluster, workload.record
    cluster.workloads[workload.id] = workload
    if fleet := workload.fleet:
        assert record.member
        fleet.file(workload)
        for until in record.member.sessions.values():
            ctx.dirty.set(until, Timer.SESSION, workload)
    elif not record.guest:
        cluster.names[workload.name] = workload
    if cluster.constraints.in_force:
        cluster.constraints.unknown[workload] = None
    if workload.online:
        workload.queue.pool.online += 1
    if record.state is _WAITING:
        _count_waiting(workload, 1)
    for other in record.after:
        ctx.dependents.setdefault(other, []).append(workload)
    if record.has_turn:
        arrays.take_turn(ctx, workload)
    for _, until in record.kept_off:
        ctx.dirty.set(until, Timer.KEPT_OFF, workload)
    _arm_max_wait(ctx, workload)
    _arm_deferral(ctx, workload)
    if record.running_since is not None:
        _watch_silence(ctx, workload)


def enter_again(ctx: Context, workload: Workload, earlier: WorkloadRecord) -> None:
    """A finished job is rerun. Back ends tell starts and attempts apart, so their numbers go on."""
    workload.record.starts, workload.record.attempts = earlier.starts, earlier.attempts
    enter(ctx, workload)


def begin_waiting(ctx: Context, workload: Workload) -> None:
    """It was released, or its turn in its array has come. Its wait counts from here."""
    workload.record.waiting_since = ctx.now
    update_state(ctx, workload)


def unblock(ctx: Context, workload: Workload, left: Awaited) -> None:
    """A job that it runs after has ended as it should. Its wait in the queue counts from here."""
    record = workload.record
    record.after, record.expects = left
    record.waiting_since = ctx.now
    update_state(ctx, workload)


def await_jobs(ctx: Context, workload: Workload, awaited: Awaited) -> None:
    """It runs after these jobs, in place of those that it had."""
    record = workload.record
    for other in record.after:
        ctx.dependents[other].remove(workload)
    record.after, record.expects = awaited
    for other in record.after:
        ctx.dependents.setdefault(other, []).append(workload)
    _arm_deferral(ctx, workload)


def delay_until(ctx: Context, workload: Workload, moment: float | None) -> None:
    workload.record.delayed_until = moment
    _arm_deferral(ctx, workload)


def place(ctx: Context, workload: Workload, is_first: bool) -> None:
    """It has new PLACED replicas: its minimum if `is_first`, and else more."""
    if is_first:
        _start_clocks(ctx, workload)
    elif workload.newcomers_from is None:
        note_newcomers(ctx, workload)
    ctx.dirty.launches[workload] = None
    update_state(ctx, workload)
    if workload.fleet:
        ctx.outbox.service_changed(workload.fleet)


def place_again(ctx: Context, exited: Replica) -> None:
    """A new replica takes over the place of one that has exited."""
    workload, spot = exited.workload, (exited.node, exited.demand, exited.cards, exited.cell)
    occupancy.vacate(exited, ctx.now)
    occupancy.occupy(Replica(workload, exited.role, exited.index, *spot), ctx.now)
    place(ctx, workload, is_first=False)


def launch(ctx: Context, workload: Workload, replicas: Sequence[Replica]) -> None:
    """Give each replica an attempt. That begins a run, or grows the present one."""
    record, now = workload.record, ctx.now
    del ctx.dirty.launches[workload]
    if not replicas:
        return
    record.awaits, workload.held_by = (), None
    if record.running_since is None:
        _start_clocks(ctx, workload)
        record.running_since, record.promoted, record.blocked_since = now, False, None
        record.starts, record.earlier_time = record.starts + 1, record.run_time
        _watch_silence(ctx, workload)
        if record.started_at is None:
            record.started_at = now
            for dependent in ctx.dependents.get(workload.id, ()):
                if (expects := dependent.record.expects) and expects.need_only_start:
                    ctx.dirty.set(nextafter(now, inf), Timer.DEFERRAL, dependent)
    elif not all(replica.is_replacement for replica in replicas):
        record.resized_at = now
    if record.setbacks:
        setbacks.note_launched(workload, replicas)
    for replica in replicas:
        _move(replica, "launch")
        record.attempts += 1
        replica.attempt, replica.launched_at = f"{workload.public_id}.{record.attempts}", now
        ctx.cluster.attempts[replica.attempt] = replica
    if workload.newcomers_from is not None:
        note_newcomers(ctx, workload)
        if workload.newcomers_from is None:
            # The run began in this same instant, so any of its replicas can be spared at once.
            ctx.dirty.set(now, Timer.NEWCOMERS, workload)
    occupancy.reprice_loans(workload)
    update_state(ctx, workload)


def put_off_launch(ctx: Context, workload: Workload) -> None:
    """Some of its PLACED replicas are left for a later decision."""
    ctx.dirty.launches[workload] = None


def start(ctx: Context, replica: Replica, address: str | None) -> None:
    """The back end has confirmed that the process runs."""
    _move(replica, "start")
    replica.address = address
    update_state(ctx, replica.workload)


# Replicas that leave. The caller updates the workload's state once it has dealt with them all.


def stop(ctx: Context, replica: Replica, outcome: Outcome, grace: float) -> bool:
    """Returns whether there is a process to stop. A replica that never launched is simply gone."""
    if has_process := _move(replica, "stop"):
        replica.outcome, replica.grace, replica.kill_at = outcome, grace, ctx.now + grace
        _await_exit(ctx, replica)
    return has_process


def begin_grace(ctx: Context, replica: Replica) -> float:
    """Its stop has waited for its sessions, which are over. Returns the grace that is left."""
    left = min(max(0.0, (replica.kill_at or 0.0) - ctx.now), replica.workload.record.job.grace)
    replica.grace, replica.kill_at = left, ctx.now + left
    ctx.dirty.set(replica.kill_at + ctx.cluster.settings.exit_timeout, Timer.EXIT, replica)
    return left


def quarantine(replica: Replica) -> None:
    """It has not exited long after it was killed, so its hardware cannot be trusted to be free."""
    _move(replica, "quarantine")
    node = replica.node
    del node.leaving[replica]
    node.quarantined[replica] = node.stock.stale[node] = None


def exit(ctx: Context, replica: Replica) -> None:
    """Its attempt is over."""
    _move(replica, "exit")
    del ctx.cluster.attempts[replica.attempt]
    if replica.outcome:
        _stop_awaiting(replica)
        workload = replica.workload
        if not workload.leaving and workload.last_exit < workload.halted_at:
            # All had exited before they were told to, so the run was shorter than was counted.
            workload.record.run_time -= workload.halted_at - workload.last_exit
            workload.halted_at = workload.last_exit


def reprieve(ctx: Context, workload: Workload, replicas: Sequence[Replica]) -> None:
    """Their eviction was refused, so they run on where they are, on loan."""
    record, now = workload.record, ctx.now
    spared = {(replica.role.name, replica.index) for replica in replicas}
    if record.running_since is None:
        if record.outcome is None:
            record.evictions = max(0, record.evictions - 1)
        revoke_outcome(ctx, workload)
        # A gang of external pods goes on without those whose eviction went through.
        record.done = tuple((role.name, index) for role, index in workload.shape.minimum)
        # The run never really ended, so it dates from its launch and needs no second warm-up.
        began = min(now if r.launched_at is None else r.launched_at for r in replicas)
        record.running_since, record.run_time = began, max(0.0, record.run_time - (now - began))
        if record.started_at is None:
            record.started_at, record.starts = began, 1
        arm_time_limit(ctx, workload)
        _watch_silence(ctx, workload)
    record.done = tuple(each for each in record.done if each not in spared)
    for replica in replicas:
        _move(replica, "reprieve")
        _stop_awaiting(replica)
        replica.outcome = replica.kill_at = None
        occupancy.occupy(replica, now)
        node, dirty = replica.node, ctx.dirty
        dirty.rebound[node] = dirty.shared[node] = dirty.harvests[node] = None
        ctx.outbox.stay_changed(replica)


def recall(ctx: Context, replica: Replica, stored: ReplicaRecord) -> None:
    """Put a restored replica back in the phase that was stored."""
    replica.attempt, replica.phase, replica.outcome = stored.attempt, stored.phase, stored.outcome
    replica.launched_at, replica.kill_at = stored.launched_at, stored.kill_at
    replica.address, replica.grace = stored.address, stored.grace
    if stored.attempt:
        ctx.cluster.attempts[stored.attempt] = replica
    replica.workload.unstarted += stored.phase is Phase.LAUNCHED
    if stored.phase is Phase.PLACED:
        ctx.dirty.launches[replica.workload] = None
    elif stored.phase is Phase.STOPPING:
        _await_exit(ctx, replica)
    elif stored.phase is Phase.QUARANTINED:
        replica.node.quarantined[replica] = replica.workload.leaving[replica] = None


# The end of a run, and of a workload.


def shrink(ctx: Context, workload: Workload, roles: Iterable[str], reason: Reason) -> None:
    """The run goes on with fewer replicas. In `roles`, the others must take over their work."""
    record = workload.record
    at = ctx.now if workload.exited_at is None else workload.exited_at
    times = dict(record.shrank_at)
    times |= {name: max(at, times.get(name, at)) for name in roles}
    record.shrank_at = tuple(sorted(times.items()))
    record.resized_at, record.reason = ctx.now, reason


def undo_growth(lost: Replica) -> None:
    """If the run had grown by this replica, it may try again after that growth's cooldown."""
    record, grew_at = lost.workload.record, lost.launched_at
    if record.running_since is not None and grew_at is not None and grew_at > record.running_since:
        record.resized_at = grew_at


def end_run(ctx: Context, workload: Workload, outcome: Outcome) -> None:
    """It has given up its place. `requeue` or `conclude` must follow."""
    record = workload.record
    if (began := record.running_since) is not None:
        end = ctx.now if workload.exited_at is None else workload.last_exit
        if outcome is _TIMED_OUT and workload.ends_at is not None:
            end = min(end, workload.ends_at)
        workload.halted_at = end = end if end > began else began
        record.run_time += end - began
        if record.state is _STARTING:
            record.lost_time += end - began
        elif outcome in (Outcome.LOST, Outcome.FAILED):
            # It had no chance to save, and nobody knows when it last did.
            record.lost_time += min(end - began, ctx.cluster.settings.eviction_loss)
        if record.lost_time > record.run_time:
            record.lost_time = record.run_time
    record.running_since = record.resized_at = record.setbacks = workload.newcomers_from = None
    record.done = record.awaits = ()
    record.cut_short = record.limit_changed = False
    if ctx.limited_in_silence:
        ctx.limited_in_silence.pop(workload, None)
    if workload.ends_at is not None:
        _disarm_time_limit(workload)
    ctx.dirty.launches.pop(workload, None)


def requeue(
    ctx: Context, workload: Workload, reason: Reason, *, withdrawn: bool, evicted: bool
) -> None:
    """It is to run again. A run that was `withdrawn` does not count as a start."""
    record = workload.record
    if withdrawn:
        record.starts -= 1
        record.started_at = record.started_at if record.starts else None
    record.evictions += evicted
    record.reason, record.waiting_since = reason, ctx.now
    _arm_max_wait(ctx, workload)
    update_state(ctx, workload)


def back_off(ctx: Context, workload: Workload, delay: float) -> None:
    """Put off its next launch. It may be placed meanwhile."""
    member = workload.record.member
    (member or workload.record).not_before = ctx.now + delay
    ctx.dirty.set(ctx.now + delay, Timer.READINESS if member else Timer.BACK_OFF, workload)


def conclude(ctx: Context, workload: Workload, outcome: Outcome, reason: Reason | None) -> None:
    """It will not run again."""
    record = workload.record
    assert record.outcome is None, f"{workload.id} has an outcome already"
    record.outcome, record.reason = outcome, reason
    if fleet := workload.fleet:
        fleet.file(workload)
        fleet.ended.append(workload)
        ctx.dirty.reconcile(fleet)


def revoke_outcome(ctx: Context, workload: Workload) -> None:
    """Late news shows that it was not stopped after all."""
    record = workload.record
    assert record.outcome in (None, *REVOCABLE), f"{workload.id}: {record.outcome} is final"
    had_ended, record.outcome, record.reason = record.outcome, None, None
    if had_ended and (fleet := workload.fleet):
        fleet.file(workload)
        fleet.ended[:] = [each for each in fleet.ended if each is not workload]
        ctx.dirty.reconcile(fleet)


def finish(ctx: Context, workload: Workload) -> None:
    """Give it its final state, and take it out of the cluster."""
    cluster, record = ctx.cluster, workload.record
    assert not workload.leaving, f"{workload.id} still has a process"
    record.finished_at = ctx.now if workload.exited_at is None else workload.last_exit
    update_state(ctx, workload)
    del cluster.workloads[workload.id]
    if fleet := workload.fleet:
        fleet.file(workload)
        ctx.dirty.reconcile(fleet)
    elif not record.guest:
        del cluster.names[workload.name]
    if record.job.array_limit:
        arrays.leave(ctx, workload)
    cluster.constraints.forget(workload)
    if workload.online:
        workload.queue.pool.online -= 1
    ctx.outbox.tell(workload, "finished", record.reason, record.outcome)


def finish_service(ctx: Context, fleet: Fleet) -> None:
    """It was deleted, and its last member has finished."""
    fleet.record.finished_at = ctx.now
    del ctx.cluster.fleets[fleet.record.id]
    ctx.outbox.tell_of(fleet, "finished", fleet.record.reason, Outcome.CANCELLED)


# Timers and counts that follow from the above.


def arm_time_limit(ctx: Context, workload: Workload) -> None:
    """Note when its time limit ends its run, or would end one that began now."""
    began = ctx.now if (since := workload.record.running_since) is None else since
    if (left := workload.time_left(began)) is None:
        return
    # Most launch in the instant that they are placed, and their timer is then set already.
    if workload.ends_at != began + left or workload.ends_at <= ctx.now:
        _disarm_time_limit(workload)
        workload.ends_at = began + left
        insort(workload.queue.pool.ends, (workload.ends_at, workload.id, workload))
        ctx.dirty.set(workload.ends_at, Timer.TIME_LIMIT, workload)


def note_newcomers(ctx: Context, workload: Workload) -> None:
    """A replica that joins a running gang has run only once the instant of its launch is over."""
    record, now = workload.record, ctx.now
    if record.running_since is None or record.guest or workload.online:
        return
    next_instant = nextafter(now, inf)
    since = now if record.running_since < now else next_instant
    launches = {replica.launched_at for replica in workload.replicas}
    has_launched = since in launches
    workload.newcomers_from = since if has_launched or None in launches else None
    if has_launched:
        ctx.dirty.set(next_instant, Timer.NEWCOMERS, workload)


def reset_timers(ctx: Context, workload: Workload) -> None:
    """Its document has changed."""
    _disarm_time_limit(workload)
    if workload.replicas:
        arm_time_limit(ctx, workload)
    ctx.limited_in_silence.pop(workload, None)
    _watch_silence(ctx, workload)
    _arm_max_wait(ctx, workload)


def _disarm_time_limit(workload: Workload) -> None:
    if workload.ends_at is not None:
        ends = workload.queue.pool.ends
        del ends[bisect_left(ends, (workload.ends_at, workload.id))]
        workload.ends_at = None


def _start_clocks(ctx: Context, workload: Workload) -> None:
    """They start when it is placed, and again at its launch, which victims may have delayed."""
    if workload.record.job.time_limit is not None:
        arm_time_limit(ctx, workload)
    if workload.record.promoted:
        workload.record.shielded_until = ctx.now + ctx.cluster.settings.min_run_time


def _arm_max_wait(ctx: Context, workload: Workload) -> None:
    record = workload.record
    if record.job.max_wait is not None and record.started_at is None:
        ctx.dirty.set(record.submitted_at + record.job.max_wait, Timer.MAX_WAIT, workload)


def _arm_deferral(ctx: Context, workload: Workload) -> None:
    record = workload.record
    if record.delayed_until:
        ctx.dirty.set(record.delayed_until, Timer.DEFERRAL, workload)
    if record.expects and record.expects.need_only_start:
        ctx.dirty.set(ctx.now, Timer.DEFERRAL, workload)  # They may have started already.


def _watch_silence(ctx: Context, workload: Workload) -> None:
    if workload.record.job.max_silence and workload.record.running_since is not None:
        ctx.limited_in_silence[workload] = None


def _await_exit(ctx: Context, replica: Replica) -> None:
    assert replica.kill_at is not None
    node = replica.node
    node.leaving[replica] = replica.workload.leaving[replica] = node.stock.stale[node] = None
    ctx.dirty.set(replica.kill_at + ctx.cluster.settings.exit_timeout, Timer.EXIT, replica)


def _stop_awaiting(replica: Replica) -> None:
    replica.node.leaving.pop(replica, None)
    replica.node.stock.stale[replica.node] = None
    del replica.workload.leaving[replica]


def _count_waiting(workload: Workload, step: int) -> None:
    if not workload.fleet:
        for tenant in workload.queue.tenant.lineage:
            tenant.waiting += step
