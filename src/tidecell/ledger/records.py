"""Where figures are read from: the store, or a simulation's memory."""

from collections.abc import Sequence
from typing import Protocol

from tidecell.messages.metering import Amounts, Mark, MarkKind, Query, Sum, Use
from tidecell.specs.tenants import is_within


class Records(Protocol):
    """Stored use and marks, over any stretch of time."""

    def sums(self, query: Query) -> list[Sum]: ...

    def marks(self, kind: MarkKind, start: float, end: float, tenant: str) -> list[Mark]: ...


class Remembered:
    """`Records` that are kept in memory."""

    def __init__(self, uses: Sequence[Use], marks: Sequence[Mark]) -> None:
        self._uses = uses
        self._marks = marks

    def sums(self, query: Query) -> list[Sum]:
        found: dict[tuple[str, str, int, str, str, str, bool], list[float]] = {}
        for use in self._uses:
            end = min(query.end, query.now if use.end is None else use.end)
            span, who = round(1000 * (end - max(query.start, use.start))), use.holder
            credited = query.credited
            if use.kind not in query.kinds or span <= 0 or not is_within(who.tenant, query.tenant):
                continue
            if credited and not credited[0] <= (use.credited_at or 0.0) < credited[1]:
                continue
            own = (who.workload, who.name) if query.by_workload else (0, "")
            key = (use.kind, who.tenant, *own, who.priority, who.gpu_model, use.on_loan)
            totals = found.get(key) or [0.0] * (1 + len(use.amounts))
            found[key] = [
                total + span * each for total, each in zip(totals, (1, *use.amounts), strict=True)
            ]
        return [Sum(*key, span, Amounts(*totals)) for key, (span, *totals) in found.items()]

    def marks(self, kind: MarkKind, start: float, end: float, tenant: str) -> list[Mark]:
        timely = (each for each in self._marks if each.kind == kind and start <= each.time < end)
        return [each for each in timely if is_within(each.tenant, tenant)]
