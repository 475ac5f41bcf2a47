"""Growing elastic workloads into what the minimums leave (rule 7).

They take turns, a step at a time: the highest priority first, then the tenant with the smallest
share, then the smallest workload. Each step tries free hardware before it evicts, and seats before
loans. Once one is refused, so are all that would ask for the same. One that has been refused looks
for free hardware again only when some has opened, and evicts only if there is a donor for it.
"""

from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush
from itertools import count, islice

from tidecell.engine.lifecycle.context import Context
from tidecell.engine.scheduling.allocation import Allocation
from tidecell.engine.scheduling.growth_chances import Chances
from tidecell.engine.scheduling.settlement import settle
from tidecell.engine.scheduling.share_reviews import may_compare_shares
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.queues import UNTRIED, Queue
from tidecell.engine.state.requests import Role
from tidecell.engine.state.workloads import Wanted, Workload

_STEP = 16  # A large workload grows in steps of a sixteenth of its size, to save searches.


def grow(ctx: Context, queues: Iterable[Queue]) -> None:
    now, chances, turns = ctx.now, Chances(ctx), []
    for queue in queues:
        if queue.is_doubted:
            queue.forget_failures()
        turns += [_turn(each, now) for each in _due_in(ctx, queue, chances)]
    heapify(turns)
    refused: dict[object, int] = {}  # The stamp of each kind's failure.
    while turns:
        _, workload = heappop(turns)
        queue = workload.queue
        if ctx.cluster.constraints.are_stale:
            ctx.dirty.wake(queue)
        elif _is_ready(ctx, workload):
            kind = _kind(workload)
            if kind not in refused and _step(ctx, workload, chances):
                chances = Chances(ctx)
                heappush(turns, _turn(workload, now))
            else:
                queue.growing[workload] = refused.setdefault(kind, queue.growing[workload])


def _is_ready(ctx: Context, workload: Workload) -> bool:
    if not workload.can_grow:
        workload.queue.growing.pop(workload, None)
        return False
    cooled = workload.cooled_at(ctx.cluster.settings.resize_cooldown, ctx.now)
    if cooled > ctx.now:
        ctx.dirty.retry(workload.queue, cooled)
    return cooled <= ctx.now


def _due_in(ctx: Context, queue: Queue, chances: Chances) -> Iterator[Workload]:
    """Those that are worth a step. The others count as having failed just now."""
    growing, pool, compares = queue.growing, queue.pool, None
    for workload, failed in list(growing.items()):
        if not _is_ready(ctx, workload):
            continue
        is_idle = failed != UNTRIED and not workload.caps and chances.is_too_large(workload)
        if is_idle and compares is None:
            compares = may_compare_shares(ctx, queue)
        if (compares or not is_idle) and next(_tries(ctx, workload, chances), None):
            yield workload
        else:
            growing[workload] = pool.openings.count


def _tries(ctx: Context, workload: Workload, chances: Chances) -> Iterator[tuple[bool, bool]]:
    """Whether to evict, and whether to ask for seats, for each attempt that could succeed."""
    # Seats for extras need a seated minimum, or a call-back could strand them.
    ways = [True] if workload.has_seats else []
    if ctx.cluster.settings.lending and workload.may_grow_on_loan:
        ways.append(False)
    for seats in ways:
        if workload.caps or chances.has_opening(workload, seats):
            yield False, seats
    queue = workload.queue
    if queue.growing[workload] == UNTRIED or may_compare_shares(ctx, queue):
        for seats in ways:
            if chances.has_donor(workload, seats):
                yield True, seats


def _step(ctx: Context, workload: Workload, chances: Chances) -> bool:
    placed, queue, pool = workload.placed, workload.queue, workload.queue.pool
    roles = [
        role for role in workload.shape.roles if placed[role.position] < workload.most_of(role)
    ]
    roles.sort(
        key=lambda role: (placed[role.position] - role.fewest) / (role.most - role.fewest or 1)
    )
    tries, stamp = list(_tries(ctx, workload, chances)), pool.openings.count
    for role in roles:
        size, segment = placed[role.position], workload.shape.segment or 1
        least = segment - size % segment
        stride = (min(size + size // _STEP, workload.most_of(role)) // segment) * segment - size
        for step in (stride, least) if stride > least else (least,):
            wanted = next_replicas(workload, role, step)
            for evicting, seats in tries:
                allocation = Allocation(ctx.cluster, workload, wanted, Plan(ctx.now), seats)
                if seats and pool.needed:
                    allocation.shun(pool.needed)
                if settle(ctx, allocation, made := allocation.make(evicting)):
                    queue.growing[workload] = UNTRIED
                    return True
                if made or allocation.booking:
                    stamp = UNTRIED  # No opening will tell when its data or its booking changes.
    queue.growing[workload] = stamp
    return False


def _kind(workload: Workload) -> object:
    """A key shared by workloads that would all fail to grow if one of them did."""
    shape = workload.shape
    picky = workload.heavy or workload.record.kept_off or workload.is_constrained
    if shape.choosy or shape.together or picky:
        return workload
    requests = tuple(
        r.request for r in shape.roles if workload.placed[r.position] < workload.most_of(r)
    )
    return workload.group, requests, workload.has_seats, workload.may_grow_on_loan


def _turn(workload: Workload, now: float) -> tuple[tuple[object, ...], Workload]:
    gpu = sum(workload.placed[role.position] * role.request.gpu for role in workload.shape.roles)
    standing, size = workload.queue.standing(now), len(workload.replicas)
    return (workload.priority, standing, gpu, size, workload.age, workload.id), workload


def next_replicas(workload: Workload, role: Role, step: int) -> Wanted:
    used = {replica.index for replica in workload.replicas if replica.role is role}
    used.update(workload.absent(role))
    used.update(index for name, index in workload.record.done if name == role.name)
    return tuple((role, i) for i in islice((i for i in count() if i not in used), step))
