"""Moving a service from one revision to the next in steps, and back if the next is worse."""

from collections.abc import Mapping, Sequence
from math import ceil, floor, inf
from typing import Protocol

from tidecell.messages.inputs import ReplicaSample
from tidecell.messages.reasons import Reason
from tidecell.messages.services import Progress, Revision, ServiceRecord
from tidecell.policies.canary import Evidence, kept_after
from tidecell.specs import Service

_CRASHES = 2
_FEWEST_ERRORS = 3


class Count(Protocol):
    """How many replicas one revision has."""

    members: int
    placed: int
    ready: int


Counts = Mapping[int, Count]


def runs_alike(one: Service, other: Service) -> bool:
    if one.deployment:
        return True  # Its Deployment does the rolling out.
    keys = ("protocol", "probe", "whole_cores", "is_called_directly")
    alike = all(getattr(one, key) == getattr(other, key) for key in keys)
    # Whether loans are allowed outright or by default makes no difference to a running replica.
    first, second = (
        each.replica().model_copy(update={"borrow": each.borrow is not False})
        for each in (one, other)
    )
    return alike and first == second


def _title_of(revision: Revision) -> str:
    version = revision.service.version
    return f"revision {revision.number}" + (f" ({version})" if version else "")


def newest(record: ServiceRecord) -> Revision:
    return record.revision(record.rollout.candidate if record.rollout else record.stable)


def begin(record: ServiceRecord, service: Service, now: float) -> Reason | None:
    """Head for a way of running replicas. Any rollout under way is given up."""
    if runs_alike(newest(record).service, service):
        return None
    stable = record.revision(record.stable)
    record.rollout, record.rolled_back = None, False
    if runs_alike(stable.service, service):
        return _told("abandoned", f"it goes back to {_title_of(stable)}", stable)
    record.last_revision += 1
    candidate = Revision(record.last_revision, service, created_at=now)
    record.revisions.append(candidate)
    share = service.rollout.canary or service.rollout.step
    record.rollout = Progress(candidate.number, share)
    return _told("began", f"{_title_of(candidate)} begins with {share:.0%}", candidate, share)


def duration_of(service: Service) -> float:
    """About how long a rollout takes."""
    plan = service.rollout
    steps = ceil(round((1 - plan.canary) / plan.step, 9))
    canary = service.warmup + plan.canary_time if plan.canary else 0.0
    return canary + steps * (service.warmup + plan.step_time)


def judge(
    record: ServiceRecord, samples: Mapping[int, Sequence[ReplicaSample]], evidence: Evidence
) -> Reason | None:
    """Roll back if the new revision fails more, or is slower, than it may. Samples by revision."""
    progress = record.rollout
    if not progress:
        return None
    service = newest(record).service
    new, old = samples.get(progress.candidate, ()), samples.get(record.stable, ())
    kept = kept_after(requests := sum(each.requests for each in new))
    progress.requests = progress.requests * kept + requests
    progress.errors = progress.errors * kept + sum(each.errors for each in new)
    # What the old revision suffers too is not the new one's doing.
    usual = sum(each.errors for each in old) / max(1.0, sum(each.requests for each in old))
    share = progress.errors / max(1.0, progress.requests)
    if round(progress.errors) >= _FEWEST_ERRORS and share > service.rollout.max_errors + 2 * usual:
        return _roll_back(record, f"{share:.1%} of its requests failed")
    slowness = evidence.weigh(new, old, service.slo.p99)
    return _roll_back(record, slowness) if slowness else None


def advance(record: ServiceRecord, counts: Counts, now: float) -> Reason | None:
    """Take the rollout's next step, if it is due. Returns what happened."""
    progress, candidate = record.rollout, newest(record)
    if not progress:
        return None
    if candidate.crashes >= _CRASHES:
        cause = f": {record.last_fault}".partition(";")[0] if record.last_fault else ""
        return _roll_back(record, f"its replicas keep failing{cause}")
    stable = record.revision(record.stable)
    # With nothing that works to protect, there is no need for care.
    working = counts[stable.number].ready or (counts[stable.number].members and not stable.crashes)
    if not record.wanted and counts[candidate.number].ready < _trials(record):
        return None
    if record.wanted and (working or counts[candidate.number].members):
        if counts[candidate.number].ready < _part(record.wanted, progress.share):
            progress.reached_at = None
            return None
        progress.reached_at = now if progress.reached_at is None else progress.reached_at
        if now < next_step_at(record):
            return None
        # A single replica is all of the service, so its first step is its last.
        if progress.share < 1 and record.wanted > 1:
            progress.share = min(1.0, round(progress.share + candidate.service.rollout.step, 9))
            progress.reached_at = None
            message = f"{_title_of(candidate)} goes on to {progress.share:.0%}"
            return _told("advanced", message, candidate, progress.share)
    record.stable, record.rollout = candidate.number, None
    return _told("completed", f"{_title_of(candidate)} has taken over", candidate, 1.0)


def next_step_at(record: ServiceRecord) -> float:
    progress, plan = record.rollout, newest(record).service.rollout
    if not progress or progress.reached_at is None:
        return inf
    return progress.reached_at + (
        plan.canary_time if progress.share == plan.canary else plan.step_time
    )


def allot(record: ServiceRecord, counts: Counts, idle: int = 0) -> dict[int, int]:
    """The replicas wanted of each revision.

    Old ones stay until new ones are ready. Where there is no room for that, `unavailable` of them
    go first, or else those that are `idle` because they were started for an event yet to come.
    """
    total, progress, new = record.wanted, record.rollout, counts[newest(record).number]
    allowed = max(newest(record).service.rollout.unavailable, idle)
    unplaced = new.members - new.placed
    needed = max(0, total - allowed) if unplaced else total
    wanted = {record.stable: total}
    if progress:
        old, coming = counts[record.stable], _part(total or _trials(record), progress.share)
        share = total - floor(round(total * progress.share, 9))
        # What made room for a new replica is not started again.
        share = min(share, max(old.placed, total - coming)) if allowed else share
        kept = max(share, min(old.members, total - new.ready))
        if allowed and unplaced:
            kept = min(kept, max(0, old.placed - unplaced, needed - new.ready))
        wanted = {record.stable: kept, progress.candidate: coming}
    ready = sum(counts[number].ready for number in wanted)
    for revision in reversed(record.revisions):
        if revision.number not in wanted:
            # A faulty revision stays only while too few others could carry the load.
            dispensable = revision.faulty and 2 * ready >= total
            keep = 0 if dispensable else min(counts[revision.number].ready, needed - ready)
            wanted[revision.number] = max(0, keep)
            ready += wanted[revision.number]
    return wanted


def factors(record: ServiceRecord, weights: Mapping[int, float]) -> dict[int, float]:
    """What to multiply each revision's weights by, given their sums, so that each has its share."""
    found = dict.fromkeys(weights, 1.0)
    for revision in record.revisions:
        if revision.faulty and not revision.wanted:
            found[revision.number] = 0.0
    total = sum(weight * found[number] for number, weight in weights.items())
    new = weights.get(record.rollout.candidate, 0.0) if record.rollout else 0.0
    if record.rollout and 0 < new < total:
        # Never more than its ready replicas can carry.
        share = min(record.rollout.share, new / total)
        found = {number: f * (1 - share) * total / (total - new) for number, f in found.items()}
        found[record.rollout.candidate] = share * total / new
    return found


def _roll_back(record: ServiceRecord, cause: str) -> Reason:
    candidate = newest(record)
    candidate.faulty, record.rollout, record.rolled_back = True, None, True
    if record.loaded_version != record.revision(record.stable).service.version:
        record.loaded_version = None
    record.last_fault = _told(
        "rolled_back", f"{_title_of(candidate)} was rolled back: {cause}", candidate
    )
    return record.last_fault


def _trials(record: ServiceRecord) -> int:
    """A service that has scaled itself to nothing starts one replica, to show that it can."""
    return int(newest(record).service.scales_itself)


def _part(total: int, share: float) -> int:
    return ceil(round(total * share, 9))


def _told(code: str, message: str, revision: Revision, share: float = 0.0) -> Reason:
    return Reason(code, message, {"revision": revision.number, "share": share})
