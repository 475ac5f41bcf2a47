"""The smallest change to a waiting job that would start it now.

Each variant of the job is planned by the scheduler's own code and rolled back. Sizes are found by
bisection, and the first change that works is the answer.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tidecell.engine.placement.misfits import largest_below
from tidecell.engine.preemption.limits import goes_before
from tidecell.engine.scheduling.allocation import try_minimum
from tidecell.engine.scheduling.holders import holders_around, yields
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.limits import Cap
from tidecell.engine.state.plan import Plan
from tidecell.engine.state.queues import order_of
from tidecell.engine.state.requests import PRIORITIES, WHOLE, shape_of
from tidecell.engine.state.workloads import Workload, least_usage
from tidecell.messages.reasons import Facts, Reason
from tidecell.specs import Job
from tidecell.specs.quantities import Range, format_seconds, format_size, thousandths

_Change = tuple[str, object, Job]  # A field, its value as a user writes it, and the job with it.


def smallest_change(
    cluster: Cluster, workload: Workload, now: float, has_time: Callable[[], bool]
) -> Reason | None:
    def starts(job: Job) -> bool:
        return has_time() and _would_start(cluster, workload, job, now)

    for field, value, job in _changes(workload, starts):
        if starts(job):
            how = f"without {field}" if value is None else f"with {field}: {value}"
            how += " it would start now"
            if field == "borrow" and (cap := job.loan_grace(cluster.settings.max_loan_grace)):
                how += f", on loan with a grace of only {format_seconds(cap)}"
            facts: Facts = {"field": field, "value": str(value or "")}
            return Reason("change", how, facts)
    return None


def _would_start(cluster: Cluster, workload: Workload, job: Job, now: float) -> bool:
    """A changed job keeps its age, but loses its holds and what it has earned by being first."""
    record = replace(workload.record, job=job, promoted=False, blocked_since=None)
    shape = shape_of(job, workload.online, cluster.inner_levels, record.segment_level)
    variant = Workload(record, shape, workload.queue)
    variant.age, variant.heavy = workload.age, workload.heavy
    variant.constraints = workload.constraints
    if workload in workload.queue.holders and not _is_next(variant, now):
        return False  # Another would become the holder, and might take any room that is free.
    plan = Plan(now)
    for holder in holders_around(workload, seats=True) if workload.queue.chain else ():
        if holder.workload is workload or yields(holder.workload, variant, now):
            for hold in list(holder.workload.holds):
                plan.lift_hold(hold)
    firsts = {cap: cap.first for cap in workload.caps}
    for cap in firsts:
        cap.first = _first_at(cap, variant, now)
    try:
        return try_minimum(cluster, variant, now)[0]
    finally:
        plan.roll_back()
        for cap, first in firsts.items():
            cap.first = first


def _first_at(cap: Cap, variant: Workload, now: float) -> Workload | None:
    """Whose turn it would be at a limit, once the change has had those ahead of it tried again."""
    first = None if cap.first and cap.first.id == variant.id else cap.first
    for queue in (variant.queue, *cap.stalled):
        for head in (line.head for line in queue.waiting.values()):
            is_ahead = all(goes_before(head, other, now) for other in (variant, first) if other)
            if is_ahead and head.id != variant.id and _waits_at(cap, head):
                first = head
    return first


def _waits_at(cap: Cap, workload: Workload) -> bool:
    """Whether that limit blocks it now, and would not if nothing else ran."""
    needs = least_usage(workload, workload.shape.minimum)
    return cap in workload.caps and cap.could_allow(needs) and bool(cap.excess(needs))


def _is_next(variant: Workload, now: float) -> bool:
    """Whether nobody would have a turn for seats before it."""
    heads = (lane.head for queue in variant.queue.top.queues for lane in queue.lanes.values())
    own = order_of(variant, now)
    return all(own < order_of(head, now) for head in heads if head.id != variant.id)


def _changes(workload: Workload, starts: Callable[[Job], bool]) -> Iterator[_Change]:
    """First what costs the job nothing but a preference, then less of it, then more privilege."""
    job = workload.record.job
    resources = job.resources

    def having(**fields: Any) -> Job:
        return job.model_copy(update=fields)

    def using(**fields: Any) -> Job:
        return having(resources=resources.model_copy(update=fields))

    if not workload.takes_loans:
        yield "borrow", "true", having(borrow=True)
    if job.strategy.startswith("strict_"):
        relaxed = job.strategy.removeprefix("strict_")
        yield "strategy", relaxed, having(strategy=relaxed)
    if job.segment:
        for level in _levels_above(workload, workload.shape.segment_within):
            yield "segment_within", level, having(segment_within=level)
        yield "segment", None, having(segment=None, segment_within=None)
    if job.within:
        for level in _levels_above(workload, job.within):
            yield "within", level, having(within=level)
        yield "within", None, having(within=None)
    if job.selector:
        yield "selector", None, having(selector={})
    if resources.gpu_model:
        yield "gpu_model", None, using(gpu_model="")
    low, high = job.replicas
    step = job.segment or 1

    def from_steps(count: int) -> Job:
        return having(replicas=Range(count * step, high))

    if not high % step and (steps := largest_below(low // step, lambda n: starts(from_steps(n)))):
        yield "replicas", Range(steps * step, high), from_steps(steps)
    if resources.cpu and (
        cpu := largest_below(int(resources.cpu + 0.999), lambda n: starts(using(cpu=n)))
    ):
        yield "cpu", cpu, using(cpu=cpu)
    gibibytes = -(-(resources.memory or 0) // 2**30)
    if memory := largest_below(gibibytes, lambda n: starts(using(memory=n * 2**30))):
        yield "memory", format_size(memory * 2**30), using(memory=memory * 2**30)
    if gpus := largest_below(int(resources.gpu), lambda n: starts(using(gpu=n))):
        yield "gpu", gpus, using(gpu=gpus)
    if resources.gpu < 1 and (
        share := largest_below(thousandths(resources.gpu), lambda n: starts(using(gpu=n / WHOLE)))
    ):
        yield "gpu", share / WHOLE, using(gpu=share / WHOLE)
    if workload.priority_class:
        return  # A pod's priority is not a field that can be changed.
    if not workload.may_borrow and workload.takes_loans:
        yield "priority", "P2", having(priority="P2")
    names = list(PRIORITIES)
    for priority in reversed(names[workload.queue.tenant.max_priority : workload.priority]):
        yield "priority", priority, having(priority=priority)


def _levels_above(workload: Workload, level: str) -> list[str]:
    """Smallest first. Some stop at a node, and for those every level of the pool is larger."""
    levels = list(reversed(workload.queue.pool.domains.levels))
    return levels[levels.index(level) + 1 :] if level in levels else levels
