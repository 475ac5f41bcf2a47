"""Keeping each revision of a service at the number of replicas wanted, as a ReplicaSet does.

Each replica is a workload of its own, called a *member*. One that ends is replaced by a new one,
after a back-off that doubles with each crash in a row. To move a member, its replacement starts
first, and it is stopped only when that is ready. A member with sessions is never retired. It is
*closed* instead: it takes no more, and is retired after its last unless it is wanted again.
"""

from collections.abc import Iterator
from functools import partial
from heapq import heappop, heappush
from itertools import count, filterfalse, islice
from typing import NamedTuple

from tidecell.engine.lifecycle import queueing, stopping, transitions
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state.domains import Domain
from tidecell.engine.state.nodes import Node
from tidecell.engine.state.requests import P0, shape_of
from tidecell.engine.state.services import Fleet
from tidecell.engine.state.workloads import Workload
from tidecell.messages.events import Notice
from tidecell.messages.reasons import Reason
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.services import Member, Revision
from tidecell.messages.states import Outcome
from tidecell.specs import Service
from tidecell.specs.quantities import format_seconds, plural

_SERIAL_BITS = 32  # A member's id is its service's, followed by these bits of its own.
_HEALTHY_AFTER = 60.0  # A replica that has served this long ends a run of crashes.
_CRASHES_TO_ALERT = 5
_LONGEST_BACK_OFF, _LONGEST_FOR_GOLD = 300.0, 30.0


class Membership(NamedTuple):
    """A workload's part in a service, with the service as its own revision has it."""

    fleet: Fleet
    member: Member
    service: Service


def membership(workload: Workload) -> Membership:
    fleet, member = workload.fleet, workload.record.member
    assert fleet
    assert member
    return Membership(fleet, member, fleet.record.revision(member.revision).service)


def reconcile(ctx: Context, fleet: Fleet) -> None:
    """Add and end members until each revision has as many as are wanted."""
    delays = _note_ended(ctx, fleet)
    replaced = _settle_moves(ctx, fleet)
    fleet.drained = _leave_draining_nodes(ctx, fleet)
    closing = set(fleet.drained)
    going = {each for each in replaced | closing if each in fleet.members}
    counts = fleet.census()[1]
    # An adopted Deployment makes its own replicas.
    for revision in () if fleet.service.deployment else fleet.record.revisions:
        number = revision.number
        staying = counts[number].members - sum(fleet.members[w].revision == number for w in going)
        if (surplus := staying - revision.wanted) > 0:
            own = [w for w, m in fleet.members.items() if m.revision == number and w not in going]
            closing |= _retire(ctx, fleet, own, surplus)
        elif surplus < 0:
            _recruit(ctx, fleet, revision, -surplus, delays.get(number, []))
    if closing or any(each.is_closing for each in fleet.standings()):
        _close_only(ctx, fleet, closing)
    # Retiring a replacement leaves the member that it was for to be counted again.
    if not (replaced and fleet.ended):
        ctx.dirty.reconciled(fleet)
    fleet.ended.clear()
    if not fleet.is_ranked:
        _rank(ctx, fleet)
    ctx.outbox.service_changed(fleet)
    if fleet.record.deleted and not (fleet.members or fleet.leaving):
        transitions.finish_service(ctx, fleet)


def replacement_for(ctx: Context, old: Workload) -> Workload:
    """A member to take over once it is ready. It is not in the cluster until it is enrolled."""
    fleet, member, _ = membership(old)
    new = next(_new_members(ctx, fleet, fleet.record.revision(member.revision)))
    membership(new).member.replaces, new.rank, new.constraints = old.id, old.rank, old.constraints
    return new


def new_member(ctx: Context, fleet: Fleet) -> Workload:
    return next(_new_members(ctx, fleet, fleet.record.revision(fleet.record.stable)))


def enrol(ctx: Context, replacement: Workload, reason: Reason) -> None:
    """Begin a move."""
    fleet = membership(replacement).fleet
    _add(ctx, replacement)
    ctx.dirty.reconcile(fleet)
    ctx.outbox.tell_of(fleet, "moving", reason)


def _add(ctx: Context, workload: Workload) -> None:
    transitions.enter(ctx, workload)
    queueing.enqueue(ctx, workload)
    ctx.outbox.store(workload)


def _new_members(ctx: Context, fleet: Fleet, revision: Revision) -> Iterator[Workload]:
    record, now, job = fleet.record, ctx.now, revision.service.replica()
    shape = shape_of(job, online=True)
    for index in filterfalse(fleet.indexes.__contains__, count()):
        record.serial += 1
        id_ = record.id << _SERIAL_BITS | record.serial
        own = WorkloadRecord(id_, job, record.pool, now, online=True, waiting_since=now)
        # Attempts are numbered across the whole service.
        own.attempts, own.member = record.serial - 1, Member(record.id, revision.number, index)
        yield Workload(own, shape, fleet.queue, fleet)


def _recruit(
    ctx: Context, fleet: Fleet, revision: Revision, number: int, delays: list[float]
) -> None:
    for workload in islice(_new_members(ctx, fleet, revision), number):
        if delays and (delay := delays.pop()):
            transitions.back_off(ctx, workload, delay)
        _add(ctx, workload)
    fleet.queue.observe(workload.shape, number)


def _retire(ctx: Context, fleet: Fleet, members: list[Workload], number: int) -> set[Workload]:
    """Returns those that must stay for their sessions."""
    halted = ctx.cluster.paused and not fleet.record.deleted
    chosen = list(islice(_least_needed_first(fleet, members), number))
    for workload in chosen:
        if not (workload.has_sessions or (halted and workload.record.running_since is not None)):
            stopping.end(ctx, workload, Outcome.CANCELLED)
    return {workload for workload in chosen if workload.has_sessions}


def _close_only(ctx: Context, fleet: Fleet, closing: set[Workload]) -> None:
    """The others take sessions again."""
    for workload, member in fleet.members.items():
        if member.is_closing != (workload in closing):
            member.is_closing = not member.is_closing
            fleet.recount(workload)
            ctx.outbox.store(workload)


def _leave_draining_nodes(ctx: Context, fleet: Fleet) -> set[Workload]:
    """Returns the members that stay there for their sessions. Others are started in their place."""
    staying, paused = set(), ctx.cluster.paused
    for workload, member in list(fleet.members.items()) if ctx.draining else ():
        is_host = member.is_closing or (member.sessions and not paused)
        if is_host and any(replica.node.condition.is_draining for replica in workload.replicas):
            if member.sessions or (paused and not fleet.record.deleted):
                staying.add(workload)
            else:
                stopping.end(ctx, workload, Outcome.CANCELLED)
    return staying


def _least_needed_first(fleet: Fleet, members: list[Workload]) -> Iterator[Workload]:
    """Those that serve least go first, and then those of the domain that has most by then."""
    if not (level := fleet.service.spread_over):
        return _by_strategy(fleet, members)
    by_domain: dict[Domain | None, list[Workload]] = {}
    for workload in members:
        domain = next((replica.node.domains.get(level) for replica in workload.replicas), None)
        by_domain.setdefault(domain, []).append(workload)
    order = {
        workload: (_service_by(fleet, workload), gone - len(there), -workload.id)
        for there in by_domain.values()
        for gone, workload in enumerate(_by_strategy(fleet, there))
    }
    return iter(sorted(order, key=order.__getitem__))


def _service_by(fleet: Fleet, workload: Workload) -> tuple[int, ...]:
    member, replica = fleet.members[workload], next(iter(workload.replicas), None)
    busyness = fleet.busyness.get(replica.attempt, 0) if replica else -1
    return len(member.sessions), not member.is_closing, member.ready, busyness, workload.has_seats


def _by_strategy(fleet: Fleet, members: list[Workload]) -> Iterator[Workload]:
    """Among those that serve equally, those that stay keep to the strategy.

    So `pack` empties the node that has fewest, and `spread` thins out whichever has most by then.
    """
    sign, service_by = 1 if fleet.service.strategy == "pack" else -1, partial(_service_by, fleet)

    def entry(there: list[Workload]) -> tuple[tuple[int, ...], int, int, list[Workload]]:
        return service_by(there[-1]), sign * len(there), -there[-1].id, there

    by_node: dict[Node | None, list[Workload]] = {}
    for workload in sorted(members, key=lambda each: (service_by(each), -each.id), reverse=True):
        by_node.setdefault(next((r.node for r in workload.replicas), None), []).append(workload)
    heap = sorted(map(entry, by_node.values()))
    while heap:
        *_, there = heappop(heap)
        yield there.pop()
        if there:
            heappush(heap, entry(there))


def _settle_moves(ctx: Context, fleet: Fleet) -> set[Workload]:
    """Complete or abandon moves. Returns the members that still wait for their replacements."""
    replaced: set[Workload] = set()
    for new, member in fleet.replacements():
        fleet.recount(new)
        old = ctx.cluster.workloads.get(member.replaces or 0)
        if not old or old.record.outcome:
            member.replaces = None
            ctx.outbox.store(new)
        elif member.ready and not ctx.cluster.paused:
            member.replaces = None
            ctx.outbox.store(new)
            stopping.end(ctx, old, Outcome.CANCELLED)
        elif new.replicas or any(replica.node.condition.is_draining for replica in old.replicas):
            replaced.add(old)
        else:
            stopping.end(ctx, new, Outcome.CANCELLED)
    return replaced


def _note_ended(ctx: Context, fleet: Fleet) -> dict[int, list[float]]:
    """Tell of the members that were not retired. Returns the back-offs, by revision."""
    delays: dict[int, list[float]] = {}
    for workload in fleet.ended:
        record = workload.record
        member, cut = membership(workload).member, 0
        if member.sessions and not (
            workload.leaving and stopping.waits_for_sessions(record.outcome)
        ):
            cut, member.sessions = len(member.sessions), {}
            ctx.outbox.store(workload)
        # A game server commonly exits once its match is over.
        is_done = record.outcome is Outcome.SUCCEEDED and member.has_hosted
        if is_done or record.outcome is Outcome.CANCELLED or record.started_at is None:
            continue
        cause = record.reason or Reason("failed", "it exited with code 0", {"exit_code": 0})
        reason = Reason(cause.code, f"{cause}", cause.facts | {"replica": member.index})
        if cut:
            reason.reword(f"{reason}; {plural(cut, 'session')} ended with it")
        if record.outcome in (Outcome.FAILED, Outcome.SUCCEEDED):
            revision = fleet.record.revision(member.revision)
            delay = _back_off(ctx, revision, workload)
            delays.setdefault(member.revision, []).append(delay)
            if delay and not record.guest:
                reason.reword(f"{reason}; the next starts in {format_seconds(delay)}")
            fleet.record.last_fault = reason
            _alert_if_looping(ctx, fleet, revision, cause)
        outcome = Outcome.FAILED if record.outcome is Outcome.SUCCEEDED else record.outcome
        ctx.outbox.tell_of(fleet, "replica_lost", reason, outcome)
    fleet.ended.clear()
    return delays


def _alert_if_looping(ctx: Context, fleet: Fleet, revision: Revision, cause: Reason) -> None:
    if revision.crashes == _CRASHES_TO_ALERT and revision.crashed_at == ctx.now:
        message = f"{fleet} has crashed {revision.crashes} times in a row: {cause}"
        reason = Reason("crash_loop", message, {"service": fleet.record.id})
        if Notice(ctx.now, reason, True) not in ctx.outbox.events:
            ctx.outbox.notice(reason, alert=True)


def _back_off(ctx: Context, revision: Revision, crashed: Workload) -> float:
    """Count a crash, and return how long its replacement must wait."""
    record, member = crashed.record, membership(crashed).member
    if member.was_ready and record.run_time >= revision.service.warmup + _HEALTHY_AFTER:
        revision.crashes = 0
    # Replicas that fall together are one crash.
    if not revision.crashes or (record.started_at or 0.0) >= revision.crashed_at:
        revision.crashes, revision.crashed_at = revision.crashes + 1, ctx.now
    longest = _LONGEST_FOR_GOLD if crashed.priority == P0 else _LONGEST_BACK_OFF
    return min(longest, 2.0 ** min(revision.crashes - 2, 10)) if revision.crashes > 1 else 0.0


def _rank(ctx: Context, fleet: Fleet) -> None:
    """Number the members by age. The oldest make up the minimum, and use the booked seats."""
    fleet.is_ranked = True
    for rank, workload in enumerate(fleet.members):
        if workload.rank != rank:
            workload.rank = rank
            if workload.line:
                ctx.dirty.wake(workload.queue)
