"""Sessions, such as matches: each takes a place on one replica of a service, and keeps it running.

They are stored with their member, so a place and its session are committed together. Three rules
elsewhere protect them. `services` closes a member that it would otherwise retire, `draining` passes
over it, and `stopping.dismiss` holds back the signal of one that is evicted.
"""

from collections import Counter

from tidecell.engine.lifecycle import stopping, transitions
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state import occupancy
from tidecell.engine.state.dirty import Timer
from tidecell.engine.state.services import Fleet
from tidecell.engine.state.workloads import Workload
from tidecell.messages.reasons import Facts, Reason, RefusedError
from tidecell.messages.services import Member
from tidecell.specs.quantities import format_seconds, plural

_UNFIT = {
    "full": "full",
    "unready": "not ready",
    "closing": "closing",
    "loans": "on loan, with less grace than the session's max_length",
}


def holder_of(fleet: Fleet, session: str) -> Workload | None:
    for members in (fleet.members, fleet.leaving):
        for workload, member in members.items():
            if session in member.sessions:
                return workload
    return None


def start(ctx: Context, fleet: Fleet, session: str, length: float | None) -> None:
    """Starting one that is under way changes nothing, so a request can be repeated."""
    if not (terms := fleet.service.sessions):
        raise RefusedError(Reason("no_sessions", f"{fleet} takes no sessions; give it `sessions`"))
    if (length := length or terms.max_length) > terms.max_length:
        message = f"a session of {fleet} lasts at most {format_seconds(terms.max_length)}"
        raise RefusedError(Reason("out_of_range", message, {"seconds": terms.max_length}))
    if not holder_of(fleet, session):
        workload = _choose(fleet, length)
        member = fleet.members[workload]
        member.has_hosted = True
        _set(ctx, workload, member, member.sessions | {session: ctx.now + length})
        ctx.dirty.set(ctx.now + length, Timer.SESSION, workload)


def end(ctx: Context, fleet: Fleet, session: str) -> None:
    if not (workload := holder_of(fleet, session)):
        raise RefusedError(Reason("not_found", f"there is no session {session}; it may have ended"))
    member = workload.record.member
    assert member
    _set(ctx, workload, member, {k: v for k, v in member.sessions.items() if k != session})


def expire(ctx: Context, workload: Workload) -> None:
    """End its sessions that have reached their `max_length`."""
    if (member := workload.record.member) and workload.record.finished_at is None:
        left = {key: until for key, until in member.sessions.items() if until > ctx.now}
        if len(left) < len(member.sessions):
            _set(ctx, workload, member, left)


def end_all(ctx: Context, fleet: Fleet) -> None:
    for workload, member in (fleet.members | fleet.leaving).items():
        if member.sessions:
            _set(ctx, workload, member, {})


def _choose(fleet: Fleet, length: float) -> Workload:
    """The fullest that has a place, so that the others empty. Seats come before loans."""
    revisions = {each.number: each for each in fleet.record.revisions}
    places = {n: r.service.sessions.per_replica for n, r in revisions.items() if r.service.sessions}
    replaced = {member.replaces for _, member in fleet.replacements()}
    unfit, best, best_rank, ideal = list[str](), None, None, None
    for workload, member in fleet.members.items():
        # Most are just like the best so far but younger, and so cannot beat it.
        if (len(member.sessions), member.revision) == ideal and best and workload.id > best.id:
            continue
        if len(member.sessions) >= places.get(member.revision, 0):
            unfit.append("full")
            continue
        if not member.ready:
            unfit.append("unready")
            continue
        (replica,) = workload.replicas
        if member.is_closing or workload.id in replaced or replica.node.condition.is_draining:
            unfit.append("closing")
        elif not replica.cell and length > _grace_on_loan(workload):
            unfit.append("loans")
        else:
            is_sound, is_seated = not revisions[member.revision].faulty, replica.cell is not None
            rank = is_sound, is_seated, len(member.sessions), member.revision, -workload.id
            if best_rank is None or rank > best_rank:
                best, best_rank = workload, rank
                ideal = (len(member.sessions), member.revision) if is_seated else None
    if not best:
        raise RefusedError(_no_place(fleet, Counter(unfit)))
    return best


def _grace_on_loan(workload: Workload) -> float:
    capped = workload.loan_grace
    return workload.record.job.grace if capped is None else capped


def _no_place(fleet: Fleet, unfit: Counter[str]) -> Reason:
    parts = "; ".join(f"{unfit[key]:,} {text}" for key, text in _UNFIT.items() if unfit[key])
    message = f"{fleet} has no free place in its {plural(len(fleet.members), 'replica')}"
    facts: Facts = {key: unfit[key] for key in _UNFIT}
    return Reason("no_free_place", f"{message}: {parts}" if parts else message, facts)


def _set(ctx: Context, workload: Workload, member: Member, sessions: dict[str, float]) -> None:
    fleet, before = workload.fleet, member.sessions
    assert fleet
    member.sessions = sessions
    fleet.recount(workload)
    ctx.outbox.store_sessions(workload)
    if len(sessions) < len(before) and any(each.is_closing for each in fleet.standings()):
        ctx.dirty.reconcile(fleet)  # Another may be the idlest now.
    if bool(sessions) == bool(before):
        return
    occupancy.reprice_loans(workload)
    if fleet.service.scales_itself:
        ctx.outbox.steer(fleet)
    if not sessions and workload.replicas:
        ctx.dirty.became_evictable(workload)
    for replica in () if sessions else workload.leaving:
        if stopping.waits_for_sessions(replica.outcome):
            left = transitions.begin_grace(ctx, replica)
            ctx.outbox.actions.append(stopping.stop_of(replica, left))
