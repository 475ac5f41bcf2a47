"""How well the scheduler has served, over a stretch of time."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass

from tidecell.ledger.figures import percentile
from tidecell.ledger.records import Records
from tidecell.messages.metering import Mark, Query, Sum
from tidecell.messages.status import NodeStatus

_HOUR = 3_600_000


@dataclass(slots=True)
class Spread:
    """In seconds."""

    count: int
    p50: float | None
    p95: float | None
    p99: float | None
    longest: float | None


@dataclass(slots=True)
class Hours:
    """GPU-hours, CPU-hours, and Gi-hours of memory."""

    gpu: float = 0.0
    cpu: float = 0.0
    memory: float = 0.0


@dataclass(slots=True)
class Sla:
    """The scheduler's own service levels."""

    start: float
    end: float
    waits: dict[str, Spread]  # By priority, for each start of a job.
    time_to_scale: Spread  # From a service wanting more replicas until it has them ready.
    evictions: int
    interference: int  # The times that a service was found disturbed.
    lost: Hours
    allocated: Hours
    used: Hours | None  # What was not measured counts as used; None if nothing was.


def sla_for(records: Records, start: float, end: float, tenant: str = "") -> Sla:
    waits: dict[str, list[Mark]] = {}
    for mark in records.marks("wait", start, end, tenant):
        waits.setdefault(mark.priority, []).append(mark)
    sums = records.sums(Query(("held", "used", "over", "spare"), start, end, end, tenant))
    held, over, spare = (
        hours_in(each for each in sums if each.kind == kind) for kind in ("held", "over", "spare")
    )
    used = (max(0.0, h + o - s) for h, o, s in zip(*map(astuple, (held, over, spare)), strict=True))
    return Sla(
        start,
        end,
        {priority: spread_of(waits[priority]) for priority in sorted(waits)},
        spread_of(records.marks("scale", start, end, tenant)),
        len(records.marks("eviction", start, end, tenant)),
        len(records.marks("interference", start, end, tenant)),
        hours_in(records.sums(Query(("lost",), 0.0, end, end, tenant, credited=(start, end)))),
        held,
        Hours(*used) if any(each.kind == "used" for each in sums) else None,
    )


def spread_of(marks: Sequence[Mark]) -> Spread:
    values = sorted(round(each.value, 3) for each in marks)
    return Spread(len(values), *(percentile(values, part) for part in (0.5, 0.95, 0.99, 1)))


def hours_in(sums: Iterable[Sum]) -> Hours:
    total = Hours()
    for each in sums:
        total.gpu += each.amounts.gpu / 1000 / _HOUR
        total.cpu += each.amounts.cpu / 1000 / _HOUR
        total.memory += each.amounts.memory / 1024 / _HOUR
    return total


def fragmentation(nodes: Iterable[NodeStatus]) -> dict[str, float]:
    """For each pool with GPUs, the share of the free ones that are on nodes already in use."""
    free: dict[str, list[float]] = {}
    for node in (node for node in nodes if node.gpu and node.state == "ready"):
        unusable = {*node.broken_gpus, *node.quarantined_gpus, *node.outside_gpus}
        taken = node.gpu_seated + node.gpu_lent
        left = max(0.0, node.gpu - len(unusable) - taken)
        free.setdefault(node.pool, [0.0, 0.0])[bool(taken or node.outside_gpus)] += left
    return {pool: part / (whole + part or 1) for pool, (whole, part) in free.items()}
