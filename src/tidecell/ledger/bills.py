"""Pricing use. Money is exact until each line of a tenant's own is rounded to the cent."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from decimal import ROUND_FLOOR, ROUND_HALF_UP, Decimal, localcontext
from math import inf

from tidecell.ledger.records import Records
from tidecell.messages.metering import Query, Sum
from tidecell.specs import Prices
from tidecell.specs.money import ANY_MODEL
from tidecell.specs.tenants import is_within, lineage_of

CREDIT = "eviction credit"
NO_MODEL = "(no model)"  # Such as a MIG slice, on a node that names no model.

_CENT, _QUANTITY = Decimal("0.01"), Decimal("0.000001")
_HOUR = 3_600_000
# For each of a sum's amounts: the unit that it is billed in, and how much of it makes one.
_UNITS = {
    "gpu": ("GPU-hours", 1000 * _HOUR),
    "gpu_memory": ("Gi-hours", 1024 * _HOUR),
    "cpu": ("CPU-hours", 1000 * _HOUR),
    "memory": ("Gi-hours", 1024 * _HOUR),
    "image": ("replica-hours", _HOUR),
    "dataset_cache": ("Gi-hours", 1024 * _HOUR),
    "traffic": ("Gi", 1024 * 1000),
}
_DIGITS = 60


@dataclass(slots=True)
class Line:
    """One item of a bill."""

    item: str  # A resource, a model of GPU, or the credit.
    unit: str
    quantity: Decimal
    amount: Decimal
    unpriced: bool = False  # Some of it is on a GPU that had no price.


@dataclass(slots=True)
class WorkloadCost:
    """What one job or service cost."""

    id: int
    name: str
    gpu_hours: Decimal  # Less those that were credited.
    amount: Decimal
    unpriced: bool = False


@dataclass(slots=True)
class TenantBill:
    """One tenant's part of a bill. `total` includes its descendants."""

    tenant: str
    total: Decimal = Decimal("0.00")  # With its descendants'.
    own: Decimal = Decimal("0.00")  # The sum of its lines, and of its workloads.
    lines: list[Line] = field(default_factory=list)
    workloads: list[WorkloadCost] = field(default_factory=list)


@dataclass(slots=True)
class Bill:
    """What each tenant owes for a stretch of time."""

    start: float
    end: float
    currency: str
    total: Decimal
    tenants: list[TenantBill]  # Parents come before their children.
    unpriced: list[str]  # The models of GPU that were used while they had no price.


@dataclass(slots=True)
class _Charge:
    quantity: Decimal = Decimal()
    amount: Decimal = Decimal()
    unpriced: bool = False


def bill_for(records: Records, prices: Iterable[Prices], query: Query) -> Bill:
    """The query's kinds are ignored."""
    dated = sorted(prices, key=lambda each: each.since)
    lines: dict[str, dict[tuple[str, str], _Charge]] = defaultdict(lambda: defaultdict(_Charge))
    works: dict[str, dict[tuple[int, str], _Charge]] = defaultdict(lambda: defaultdict(_Charge))
    unpriced = set()
    with localcontext(prec=_DIGITS):
        for price, each in _priced(records, dated, query):
            is_credit = each.kind == "lost"
            work = works[each.tenant][each.workload, each.name]
            is_priced = (
                not dated or is_credit or bool(price.gpu.keys() & {each.gpu_model, ANY_MODEL})
            )
            sign = -1 if is_credit else 1
            for resource, quantity, amount in _charges(each, price):
                item = f"{resource} {each.gpu_model}".strip() if resource == "gpu" else resource
                line = lines[each.tenant][
                    (CREDIT, _UNITS["gpu"][0]) if is_credit else (item, _UNITS[resource][0])
                ]
                line.quantity += sign * quantity if resource == "gpu" or not is_credit else 0
                line.amount += sign * amount
                work.quantity += sign * quantity if resource == "gpu" else 0
                work.amount += sign * amount
                if resource == "gpu" and not is_priced:
                    unpriced.add(each.gpu_model or NO_MODEL)
                    line.unpriced = work.unpriced = True
        bills = _bills(lines, query.tenant)
        for tenant, charges in works.items() if query.by_workload else ():
            if tenant in bills:
                bills[tenant].workloads = _shared_out(bills[tenant].own, charges)
    total = sum((each.own for each in bills.values()), Decimal("0.00"))
    ordered = sorted(bills.values(), key=lambda each: each.tenant.split("/"))
    currency = dated[0].currency if dated else ""
    return Bill(query.start, query.end, currency, total, ordered, sorted(unpriced))


def _priced(records: Records, dated: list[Prices], query: Query) -> Iterator[tuple[Prices, Sum]]:
    periods = dated if dated and not dated[0].since.timestamp() else [Prices(), *dated]
    ends = [*(each.since.timestamp() for each in periods[1:]), inf]
    for price, until in zip(periods, ends, strict=True):
        since, end = price.since.timestamp(), min(until, query.end)
        if max(since, query.start) < end:
            charged = replace(query, kinds=("held", "over"), start=max(since, query.start), end=end)
            yield from ((price, each) for each in records.sums(charged))
        if since < end:
            # A credit is on the bill of its eviction, at the prices of the time that was lost.
            lost = replace(
                query, kinds=("lost",), start=since, end=end, credited=(query.start, query.end)
            )
            yield from ((price, each) for each in records.sums(lost))


def _charges(each: Sum, price: Prices) -> Iterator[tuple[str, Decimal, Decimal]]:
    by_priority = next((f for name, f in price.priority.items() if name == each.priority), 1)
    factor = by_priority * (price.loan if each.on_loan else 1)
    for resource, total in zip(_UNITS, each.amounts, strict=True):
        if total:
            rate = getattr(price, resource)
            rate = rate.get(each.gpu_model, rate.get(ANY_MODEL, 0)) if resource == "gpu" else rate
            rate *= factor if resource in ("gpu", "gpu_memory", "cpu", "memory") else 1
            yield (
                resource,
                Decimal(total) / _UNITS[resource][1],
                Decimal(total) * rate / _UNITS[resource][1],
            )


def _bills(lines: dict[str, dict[tuple[str, str], _Charge]], top: str) -> dict[str, TenantBill]:
    bills: dict[str, TenantBill] = {}
    order = [*_UNITS, CREDIT.split()[0]]
    for tenant, charges in lines.items():
        keys = sorted(charges, key=lambda key: (order.index(key[0].split()[0]), key))
        own = [
            Line(
                *key,
                _rounded(charges[key].quantity, _QUANTITY),
                _rounded(charges[key].amount, _CENT),
                charges[key].unpriced,
            )
            for key in keys
        ]
        amount = sum((line.amount for line in own), Decimal("0.00"))
        for name in lineage_of(tenant):
            if is_within(name, top):
                bills.setdefault(name, TenantBill(name)).total += amount
        bills[tenant].own, bills[tenant].lines = amount, own
    return bills


def _shared_out(total: Decimal, charges: dict[tuple[int, str], _Charge]) -> list[WorkloadCost]:
    """The cents that rounding leaves over go to the largest remainders, so that the sum holds."""
    costs = [
        WorkloadCost(
            *key,
            _rounded(each.quantity, _QUANTITY),
            each.amount.quantize(_CENT, ROUND_FLOOR),
            each.unpriced,
        )
        for key, each in sorted(charges.items())
    ]
    spare = int((total - sum(each.amount for each in costs)) / _CENT)
    order = sorted(costs, key=lambda each: each.amount - charges[each.id, each.name].amount)
    for cent in range(abs(spare)):
        turn = cent % len(order)
        order[turn if spare > 0 else ~turn].amount += _CENT.copy_sign(spare)
    return costs


def _rounded(number: Decimal, step: Decimal) -> Decimal:
    # Thirds of an hour leave a hair below a half cent that is exactly one.
    return number.quantize(Decimal("1e-20")).quantize(step, ROUND_HALF_UP) + 0
