"""Whether jobs may be changed so, and what that would do to those that run."""

from collections import Counter
from dataclasses import dataclass
from math import inf

from tidecell.engine.engine import Engine
from tidecell.engine.lifecycle import setbacks
from tidecell.engine.placement.admission import check_fits
from tidecell.engine.scheduling import refilling
from tidecell.engine.scheduling.growth import next_replicas
from tidecell.engine.state.bookings import Guard
from tidecell.engine.state.cells import Span
from tidecell.engine.state.requests import P1
from tidecell.engine.state.workloads import Workload
from tidecell.engine.updates.swapping import swap, variant_of
from tidecell.messages.changeable import is_in_place
from tidecell.messages.inputs import Revision, Update
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.specs import Job
from tidecell.specs.quantities import Range, format_seconds, plural


@dataclass(slots=True)
class Change:
    """A revision that has passed its checks."""

    workload: Workload
    revision: Revision
    variant: Workload
    restart: str = ""  # Why its run cannot go on, if that is so.

    @property
    def is_reshaped(self) -> bool:
        """Whether it asks for another place, or with other rights."""
        old, new = self.workload, self.variant
        return (old.shape, old.group, old.takes_loans) != (new.shape, new.group, new.takes_loans)

    def warning(self) -> Reason | None:
        workload, variant = self.workload, self.variant
        if self.restart:
            message = f"{_title(workload)} is stopped and started again, since {self.restart}"
            return Reason("restarted", message, {"job": workload.id})
        is_lent = workload.loans and not workload.has_seats and workload.may_borrow
        if is_lent and not variant.may_borrow and workload.record.running_since is not None:
            message = f"{_title(workload)} runs on loan, and can be called back until it has seats"
            return Reason("on_loan", message, {"job": workload.id})
        return None


def check(engine: Engine, message: Update) -> list[Change]:
    """Raises RefusedError, with nothing changed, unless all of them may be made."""
    changes = [_checked(engine, revision) for revision in message.revisions]
    if engine.cluster.moments:
        _check_bookings(engine, changes)
    return changes


def _checked(engine: Engine, revision: Revision) -> Change:
    workload, job = engine.workload(revision.workload), revision.job
    record, runs = workload.record, workload.record.running_since is not None
    if record.outcome:
        raise _refusal(workload, "it is ending")
    if (runs or workload.leaving) and (key := _first_not_in_place(record.job, job)):
        advice = "hold it first" if runs else "wait until it has stopped"
        raise _refusal(workload, f"its {key} can change only while it waits; {advice}")
    for needed in revision.awaited.after if revision.awaited else ():
        # That keeps dependencies free of cycles.
        if needed >= workload.id or needed not in engine.cluster.workloads:
            raise _refusal(workload, "it can run only after jobs that were submitted before it")
    change = Change(workload, revision, variant_of(engine.cluster, workload, job))
    if change.is_reshaped:
        check_fits(engine.cluster, change.variant, ("Job", job.name))
    if job.priority != record.job.priority and _shares_a_gpu(workload):
        message = "it shares a GPU, which only work of one priority may; hold it first"
        raise _refusal(workload, message)
    if job.time_limit != record.job.time_limit:
        _check_time_limit(engine, change)
    if runs and job.replicas_by_role() != record.job.replicas_by_role():
        change.restart = _why_restarted(change)
        if not change.restart:
            _check_minimum(engine, change)
    return change


def _first_not_in_place(old: Job, new: Job) -> str | None:
    return next((key for key in old.differences(new) if not is_in_place(key)), None)


def _shares_a_gpu(workload: Workload) -> bool:
    """Whether a card that it has a fraction of would then serve two priorities (rule 9)."""
    if any(replica.demand.sharer for replica in workload.leaving):
        return True
    if workload.record.running_since is None:
        return False
    sharing, own = [r for r in workload.replicas if r.demand.sharer], Counter[object]()
    for replica in sharing:
        own[replica.node, replica.cards] += replica.demand.share
    for replica in sharing:
        node, cell, [card] = replica.node, replica.cell, replica.cards
        if isinstance(cell, Span) or any(card in other.cards for other in node.leaving):
            return True
        # A cell's room also has what is held there for work that waits.
        uses = [node.room.cards[card], *([cell.room.cards[card - cell.offset]] if cell else [])]
        if any(use.share != own[node, replica.cards] for use in uses):
            return True
    return False


def _check_time_limit(engine: Engine, change: Change) -> None:
    workload, limit = change.workload, change.revision.job.time_limit
    left = change.variant.time_left(engine.now)
    if limit and left is not None and left <= 0:
        message = f"it has run for {format_seconds(limit - left)}, which is over that time_limit"
        raise _refusal(workload, message)
    began, ends_at = workload.record.running_since, workload.ends_at
    if began is None or ends_at is None:
        return
    held, end = workload.queue.pool.held, inf if left is None else engine.now + left
    for holder in (held.get(space) for replica in workload.replicas for space in replica.spaces):
        # Otherwise a short limit would be a way past the queue (rule 8).
        if holder and holder.until is not None and ends_at <= holder.until < end:
            first, since = holder.workload, holder.workload.record.blocked_since
            if since is not None and since < began and first.priority <= workload.priority:
                most = format_seconds(
                    (workload.record.job.time_limit or 0) + holder.until - ends_at
                )
                message = f"it went ahead of {first} since it would end in time"
                raise _refusal(workload, f"{message}, so its time_limit can be at most {most}")


def _why_restarted(change: Change) -> str:
    workload, shape = change.workload, change.variant.shape
    old, new = workload.record.job, change.revision.job
    for was, role in zip(workload.shape.roles, shape.roles, strict=True):
        if (was.fewest, was.most) == (role.fewest, role.most):
            continue
        is_wider = role.fewest < was.fewest or role.most > was.most
        if new.needs_rendezvous and (is_wider or not old.needs_rendezvous):
            return "torchrun keeps the range of sizes that it began with"
        is_rigid = not workload.shape.elastic and (workload.shape.most > 1 or not shape.elastic)
        if is_rigid and setbacks.policy_of(workload, was) == "restart":
            return "its replicas were told their ranks and their number"
        if shape.segment and (was.most == 1 or not workload.shape.elastic):
            return "its segments were laid out for its size"
    return ""


def _check_minimum(engine: Engine, change: Change) -> None:
    """It runs on, so it must be able to have its new minimum at once (rule 7)."""
    workload = change.workload
    for was, role in zip(workload.shape.roles, change.variant.shape.roles, strict=True):
        lacking = role.fewest - workload.without_need(was) - workload.placed[was.position]
        loans = workload.placed[was.position] - workload.seated[was.position]
        if workload.has_seats and not change.variant.may_borrow and lacking > -loans < 0:
            raise _refusal(workload, "its new minimum would be on loan, which it may not be")
        wanted = next_replicas(workload, was, max(0, lacking))
        if wanted and not refilling.has_room(engine.cluster, workload, wanted, engine.now):
            grows = Range(role.fewest - lacking, role.most)
            message = f"there is no room for {plural(lacking, 'more replica')} now"
            raise _refusal(workload, f"{message}; with {grows} it would grow when there is")


def _check_bookings(engine: Engine, changes: list[Change]) -> None:
    """Seats that become firm, or stay for longer, may not break a booking (rule 11)."""
    firm = [c for c in changes if c.workload.has_seats and c.variant.priority <= P1]
    firm = [c for c in firm if not c.restart and c.workload.record.running_since is not None]
    by_length = sorted(firm, key=lambda change: change.variant.time_left(engine.now) or inf)
    longest = {change.variant.queue.top: change for change in by_length}
    guards = [(c, Guard(engine.cluster, c.variant, engine.now)) for c in longest.values()]
    originals = [variant_of(engine.cluster, c.workload, c.workload.record.job) for c in firm]
    for change in firm:
        swap(engine, change.workload, change.variant)
    broken = next((change for change, guard in guards if guard.broken()), None)
    for change, original in zip(firm, originals, strict=True):
        swap(engine, change.workload, original)
    if broken:
        message = "it could then not be stopped, and its seats are booked for an event"
        raise _refusal(broken.workload, message)


def _title(workload: Workload) -> str:
    return workload.mention(f"{workload.record.job.name} ({workload.id})")


def _refusal(workload: Workload, why: str) -> RefusedError:
    message = f"{_title(workload)} cannot be changed so: {why}"
    return RefusedError(Reason("cannot_change", message, {"job": workload.id}))
