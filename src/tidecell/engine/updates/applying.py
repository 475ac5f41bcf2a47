"""Making a change that has passed its checks, and drawing its consequences."""

from tidecell.engine.engine import Engine
from tidecell.engine.lifecycle import arrays, launching, queueing, setbacks, stopping, transitions
from tidecell.engine.scheduling.growth import next_replicas
from tidecell.engine.state.workloads import Workload
from tidecell.engine.updates.checks import Change, check
from tidecell.engine.updates.swapping import swap
from tidecell.messages.events import StayChanged
from tidecell.messages.inputs import Update
from tidecell.messages.reasons import Reason
from tidecell.messages.states import Outcome


def update(engine: Engine, message: Update) -> None:
    for change in check(engine, message):
        _make(engine, change, message.reason)


def _make(engine: Engine, change: Change, reason: Reason) -> None:
    workload, job, awaited = change.workload, change.revision.job, change.revision.awaited
    record, old, is_reshaped = workload.record, workload.record.job, change.is_reshaped
    has_yet_to_launch = workload.replicas and record.running_since is None
    is_deferred_anew = awaited or job.delay != old.delay
    if change.restart or (has_yet_to_launch and (is_reshaped or is_deferred_anew)):
        stopping.stop(engine, workload, Outcome.INTERRUPTED, reason, resumable=True)
    needs_new_turn = is_deferred_anew or old.array_limit != job.array_limit
    if is_reshaped or needs_new_turn:
        queueing.forfeit_place(engine, workload)
    else:
        workload.queue.remove(workload)  # Its line is sorted by what may change.
    workload.queue.growing.pop(workload, None)
    if is_reshaped:
        engine.cluster.constraints.ask_again(workload)
    record.changed = record.changed_with(job)
    swap(engine, workload, change.variant)
    engine.outbox.tell(workload, "updated", reason)
    if awaited:
        transitions.await_jobs(engine, workload, awaited)
    if job.delay != old.delay:
        transitions.delay_until(engine, workload, record.submitted_at + (job.delay or 0))
    if needs_new_turn:
        arrays.leave(engine, workload)
        if job.array_limit and (workload.replicas or workload.leaving):
            arrays.take_turn(engine, workload)
    if job.priority != old.priority:
        _charge_anew(engine, workload)
    if not workload.replicas:
        queueing.enqueue(engine, workload)
        engine.dirty.asks_anew(workload)
        return
    if job.time_limit != old.time_limit and record.running_since is not None:
        record.limit_changed = True
        engine.outbox.actions += launching.limits_of(workload, engine.now)
    _fit_to_range(engine, workload, reason)
    _reconsider(engine, workload)


def _charge_anew(engine: Engine, workload: Workload) -> None:
    """A replica that is leaving is billed as it was."""
    priority, loses = workload.record.job.priority, launching.loss_of(workload)
    engine.outbox.events += (
        StayChanged(engine.now, workload.id, each.attempt, not each.cell, priority, loses)
        for each in workload.replicas
        if each.attempt
    )


def _fit_to_range(engine: Engine, workload: Workload, reason: Reason) -> None:
    """Get its new minimum. Beyond its maximum loans go first, and then the highest indexes."""
    for role in workload.shape.roles if workload.record.setbacks else ():
        setbacks.take_vacancies(workload, role)  # It may need fewer now.
    by_worth = sorted(workload.replicas, key=lambda replica: (not replica.cell, replica.index))
    beyond = [
        replica
        for role in workload.shape.roles
        for replica in [each for each in by_worth if each.role is role][role.most :]
    ]
    stopping.shed(engine, beyond, Outcome.INTERRUPTED)
    roles = workload.shape.roles
    for role in roles:
        lacking = role.fewest - workload.without_need(role) - workload.placed[role.position]
        if lacking > 0:
            indexes = (index for _, index in next_replicas(workload, role, lacking))
            setbacks.add_vacancies(engine, workload, role, indexes)
    if workload.has_seats and any(workload.spare(role, seats=True) < 0 for role in roles):
        stopping.unseat_all(engine, workload, reason)
    if beyond:
        stopping.shrunk(engine, workload, beyond, reason, Outcome.INTERRUPTED)


def _reconsider(engine: Engine, workload: Workload) -> None:
    """It may now grow, take seats, or be evicted on other grounds."""
    queueing.appraise(engine, workload)
    queueing.offer_growth(engine, workload)
    engine.dirty.became_evictable(workload)
    if workload.queue.chain:
        engine.dirty.wake_family(workload.queue.top)
    for replica in workload.replicas:
        if not replica.cell:
            engine.dirty.offer_seats(replica.node)
