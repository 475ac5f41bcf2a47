"""Elastic workloads grow into what minimums leave, the smallest first (rule 7)."""

from collections.abc import Callable, Iterable
from heapq import heapify, heappop, heappush
from itertools import count, islice

from tidecell.engine.scheduling.allocation import Allocation
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.dirty import Dirty
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.queues import Queue
from tidecell.engine.state.requests import Role
from tidecell.engine.state.workloads import Wanted, Workload

_STEP = 16  # A large workload grows by one replica at a time for each so many that it has.

_Turn = tuple[int, tuple[float, ...], int, int, float, int, Workload]


class Growth:
    def __init__(
        self, cluster: Cluster, dirty: Dirty, settle: Callable[[Allocation, bool], bool]
    ) -> None:
        self._cluster = cluster
        self._dirty = dirty
        self._settle = settle

    def run(self, queues: Iterable[Queue], now: float) -> None:
        turns = [_turn(workload, now) for queue in queues for workload in queue.growing]
        heapify(turns)
        refused: set[object] = set()
        while turns:
            workload = heappop(turns)[-1]
            queue = workload.queue
            if self._cluster.constraints.are_stale:
                self._dirty.wake(queue)
                continue
            if not workload.can_grow:
                queue.growing.pop(workload, None)
                continue
            cooled = workload.cooled_at(self._cluster.settings.resize_cooldown, now)
            if cooled > now:
                self._dirty.retry(queue, cooled)
                continue
            kind = _kind(workload)
            if kind not in refused and self._grow(workload, now):
                heappush(turns, _turn(workload, now))
            else:
                refused.add(kind)

    def _grow(self, workload: Workload, now: float) -> bool:
        placed = workload.placed
        roles = [role for role in workload.shape.roles if placed[role.position] < role.most]
        roles.sort(
            key=lambda role: (placed[role.position] - role.fewest) / (role.most - role.fewest)
        )
        # Seats for extras need a seated minimum, or a call-back could strand them.
        ways = [True] if workload.has_seats else []
        if self._cluster.settings.lending and workload.may_grow_on_loan:
            ways.append(False)
        for role in roles:
            size = placed[role.position]
            stride = min(size // _STEP, role.most - size)
            for step in (stride, 1) if stride > 1 else (1,):
                wanted = _next_replicas(workload, role, step)
                for evicting in (False, True):
                    for seats in ways:
                        allocation = Allocation(self._cluster, workload, wanted, Plan(now), seats)
                        if self._settle(allocation, allocation.make(evicting)):
                            return True
        return False


def _kind(workload: Workload) -> object:
    """Equal for workloads that grow, or fail to, alike."""
    shape = workload.shape
    picky = workload.heavy or workload.record.kept_off or workload.is_constrained
    if shape.choosy or shape.together or picky:
        return workload
    requests = tuple(r.request for r in shape.roles if workload.placed[r.position] < r.most)
    return workload.group, requests, workload.has_seats, workload.may_grow_on_loan


def _turn(workload: Workload, now: float) -> _Turn:
    gpu = sum(
        size * role.request.gpu
        for size, role in zip(workload.placed, workload.shape.roles, strict=True)
    )
    standing = workload.queue.standing(now)
    return (
        workload.priority,
        standing,
        gpu,
        len(workload.replicas),
        workload.age,
        workload.id,
        workload,
    )


def _next_replicas(workload: Workload, role: Role, step: int) -> Wanted:
    used = {replica.index for replica in workload.replicas if replica.role is role}
    return tuple((role, i) for i in islice((i for i in count() if i not in used), step))
