"""The figures of one tenant's week."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil

from tidecell.ledger.bills import Bill, bill_for
from tidecell.ledger.periods import DAY, WEEK
from tidecell.ledger.records import Records
from tidecell.ledger.sla import Hours, Sla, Spread, hours_in, sla_for, spread_of
from tidecell.messages.metering import Query, Sum
from tidecell.specs import Prices

_WEEKS_OF_TREND = 8
_MOST_IDLE = 10
_HEADROOM = 1.5  # Over the mean, since peaks are not kept.
_WORTH_TELLING = 0.5  # Of what it holds, unused.
# What idle capacity is worth, to rank workloads: a GPU, a CPU and a Gi of memory.
_WEIGHTS = Hours(gpu=1.0, cpu=1 / 12, memory=1 / 96)


@dataclass(slots=True)
class Day:
    """The GPUs that a tenant used on one day."""

    start: float
    seated: float  # GPU-hours.
    borrowed: float


@dataclass(slots=True)
class Idler:
    """A workload that left its GPUs idle."""

    id: int
    name: str
    tenant: str
    idle: Hours
    suggestion: str  # For each replica.


@dataclass(slots=True)
class Week:
    """All that a weekly report shows."""

    tenant: str
    sla: Sla
    days: list[Day]
    trend: list[tuple[float, Spread]]  # The start of each week up to this one, and its waits.
    bill: Bill
    idlers: list[Idler]
    idle: Hours


def week_of(
    records: Records, prices: Iterable[Prices], tenant: str, end: float, now: float
) -> Week:
    start, days = end - WEEK, []
    for day in range(int(start), int(end), DAY):
        held = records.sums(Query(("held",), day, day + DAY, now, tenant))
        seated, borrowed = (hours_in(s for s in held if s.on_loan == loan).gpu for loan in (0, 1))
        days.append(Day(day, seated, borrowed))
    weeks = [start - back * WEEK for back in reversed(range(_WEEKS_OF_TREND))]
    trend = [(at, spread_of(records.marks("wait", at, at + WEEK, tenant))) for at in weeks]
    query = Query(("used", "spare"), start, end, now, tenant, by_workload=True)
    by_workload: dict[int, list[Sum]] = {}
    for each in records.sums(query):
        by_workload.setdefault(each.workload, []).append(each)
    idlers = sorted(filter(None, map(_idler, by_workload.values())), key=_worth, reverse=True)
    idle = hours_in(each for sums in by_workload.values() for each in sums if each.kind == "spare")
    sla, bill = (
        sla_for(records, start, min(end, now), tenant),
        bill_for(records, prices, Query((), start, end, now, tenant)),
    )
    return Week(tenant, sla, days, trend, bill, idlers[:_MOST_IDLE], idle)


def _idler(sums: list[Sum]) -> Idler | None:
    used = [each for each in sums if each.kind == "used"]
    busy, idle = hours_in(used), hours_in(each for each in sums if each.kind == "spare")
    hours, sizes = sum(each.span for each in used) / 3_600_000, []
    for name, step, unit in (("gpu", 0.05, ""), ("cpu", 0.1, ""), ("memory", 0.25, "Gi")):
        in_use, spare = getattr(busy, name), getattr(idle, name)
        if spare > _WORTH_TELLING * (in_use + spare):
            need = max(1, ceil(round(_HEADROOM * in_use / hours / step, 6))) * step
            need = ceil(need) if name == "gpu" and need > 1 else need
            if need < (held := (in_use + spare) / hours) * 0.99:
                sizes.append(f"{name}: {need:g}{unit} (from {round(held, 2):g}{unit})")
    first = sums[0]
    return (
        Idler(first.workload, first.name, first.tenant, idle, ", ".join(sizes)) if sizes else None
    )


def _worth(idler: Idler) -> float:
    idle = idler.idle
    return idle.gpu * _WEIGHTS.gpu + idle.cpu * _WEIGHTS.cpu + idle.memory * _WEIGHTS.memory
