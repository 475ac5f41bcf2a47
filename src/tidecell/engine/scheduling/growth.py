"""Growing elastic workloads into what the minimums leave (rule 7).

They take turns, a step at a time: the highest priority first, then the tenant with the smallest
share, then the smallest workload. Each step tries free hardware before it evicts, and seats before
loans. Once one is refused, so are all that would ask for the same.
"""

from collections.abc import Iterable
from heapq import heapify, heappop, heappush
from itertools import count, islice

from tidecell.engine.lifecycle.context import Context
from tidecell.engine.scheduling.allocation import Allocation
from tidecell.engine.scheduling.settlement import settle
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.queues import Queue
from tidecell.engine.state.requests import Role
from tidecell.engine.state.workloads import Wanted, Workload

_STEP = 16  # A large workload grows in steps of a sixteenth of its size, to save searches.


def grow(ctx: Context, queues: Iterable[Queue]) -> None:
    now = ctx.now
    turns = [_turn(workload, now) for queue in queues for workload in queue.growing]
    heapify(turns)
    refused: set[object] = set()
    while turns:
        _, workload = heappop(turns)
        queue = workload.queue
        if ctx.cluster.constraints.are_stale:
            ctx.dirty.wake(queue)
            continue
        if not workload.can_grow:
            queue.growing.pop(workload, None)
            continue
        cooled = workload.cooled_at(ctx.cluster.settings.resize_cooldown, now)
        if cooled > now:
            ctx.dirty.retry(queue, cooled)
            continue
        kind = _kind(workload)
        if kind not in refused and _step(ctx, workload):
            heappush(turns, _turn(workload, now))
        else:
            refused.add(kind)


def _step(ctx: Context, workload: Workload) -> bool:
    placed = workload.placed
    roles = [role for role in workload.shape.roles if placed[role.position] < role.most]
    roles.sort(key=lambda role: (placed[role.position] - role.fewest) / (role.most - role.fewest))
    # Seats for extras need a seated minimum, or a call-back could strand them.
    ways = [True] if workload.has_seats else []
    if ctx.cluster.settings.lending and workload.may_grow_on_loan:
        ways.append(False)
    for role in roles:
        size = placed[role.position]
        stride = min(size // _STEP, role.most - size)
        for step in (stride, 1) if stride > 1 else (1,):
            wanted = _next_replicas(workload, role, step)
            for evicting in (False, True):
                for seats in ways:
                    allocation = Allocation(ctx.cluster, workload, wanted, Plan(ctx.now), seats)
                    if settle(ctx, allocation, allocation.make(evicting)):
                        return True
    return False


def _kind(workload: Workload) -> object:
    """A key shared by workloads that would all fail to grow if one of them did."""
    shape = workload.shape
    picky = workload.heavy or workload.record.kept_off or workload.is_constrained
    if shape.choosy or shape.together or picky:
        return workload
    requests = tuple(r.request for r in shape.roles if workload.placed[r.position] < r.most)
    return workload.group, requests, workload.has_seats, workload.may_grow_on_loan


def _turn(workload: Workload, now: float) -> tuple[tuple[object, ...], Workload]:
    gpu = sum(workload.placed[role.position] * role.request.gpu for role in workload.shape.roles)
    standing, size = workload.queue.standing(now), len(workload.replicas)
    return (workload.priority, standing, gpu, size, workload.age, workload.id), workload


def _next_replicas(workload: Workload, role: Role, step: int) -> Wanted:
    used = {replica.index for replica in workload.replicas if replica.role is role}
    return tuple((role, i) for i in islice((i for i in count() if i not in used), step))
