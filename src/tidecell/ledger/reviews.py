"""What went right or wrong for a service around an event."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

from tidecell.ledger.books import Eviction
from tidecell.ledger.serving import ServiceTotals, durations, replicas_needed, serving_totals
from tidecell.messages.events import Gauge
from tidecell.messages.reasons import Facts, Reason
from tidecell.messages.services import Step
from tidecell.specs.quantities import format_seconds, plural

_EXCESSIVE = 1.5  # Times the replicas that the peak needed.


@dataclass(slots=True)
class Review:
    """The verdicts on one service in one occurrence of an event."""

    event: str
    service: str
    step: Step
    verdicts: list[Reason]
    totals: ServiceTotals  # From its start to its end.
    gauges: list[Gauge]
    evictions: list[Eviction]


def span_shown(step: Step) -> tuple[float, float]:
    """The plan, with a quarter as much again on each side."""
    first = step.grow_at if step.load_at is None else min(step.grow_at, step.load_at)
    margin = (step.shrink_at - first) / 4
    return first - margin, step.shrink_at + margin


def review(
    event: str, service: int, step: Step, gauges: list[Gauge], evictions: list[Eviction], now: float
) -> Review:
    first, last = span_shown(step)
    caused = [each for each in evictions if each.claimant == service and first <= each.time <= last]
    end = min(step.end, now)
    totals = serving_totals(gauges, step.start, end)
    during = [each for each, _ in durations(gauges, step.start, end)]
    since = [each for each in gauges if each.time > step.start]
    verdicts = list(_verdicts(step, during, since, totals, is_over=now >= step.end))
    return Review(event, step.service, step, verdicts, totals, gauges, caused)


def _verdicts(
    step: Step, during: list[Gauge], since: list[Gauge], totals: ServiceTotals, is_over: bool
) -> Iterator[Reason]:
    measured = [g for g in during if g.load is not None and g.capacity and g.ready is not None]
    if not measured:
        loaded = any(gauge.load is not None for gauge in during)
        cause = "states no capacity" if loaded else "was not measured during the event"
        yield Reason("unknown", f"Nothing can be judged, as the service {cause}.")
        return
    top = max(measured, key=replicas_needed)
    need, booked = replicas_needed(top), max(gauge.booked or 0 for gauge in during)
    foreseen = max(ceil((g.forecast or 0.0) / (g.capacity or 1.0)) for g in measured)
    planned = booked or foreseen
    peak = f"the load peaked at {top.load:,.0f}, which needs {plural(need, 'replica')}"
    plan = f"{planned:,} were {'booked' if booked else 'forecast, with nothing approved'}"
    facts: Facts = {"needed": need, "planned": planned}
    lost = f" {totals.unserved:.2%} of the load was unserved." if totals.unserved else ""
    found = []
    if need > planned:
        found.append(
            Reason("forecast_wrong", f"The forecast was wrong: {peak}, and {plan}.{lost}", facts)
        )
    # A booking that was made or raised after the start was not due then.
    due = during[0].booked or min(need, during[0].wanted or 0)
    if (ready := during[0].ready or 0) < due:
        at = next((gauge.time for gauge in since if (gauge.ready or 0) >= due), None)
        never = "never were" if is_over else "are not yet"
        rest = never if at is None else f"were {format_seconds(at - step.start)} later"
        message = f"Scaling was late: {ready:,} of {plural(due, 'replica')} were ready at the start"
        message += f", and the rest {rest}.{'' if found else lost}"
        found.append(Reason("scaling_late", message, facts | {"ready": ready}))
    elif lost and not found:
        message = f"Scaling was late: replicas were still to come when the load rose.{lost}"
        found.append(Reason("scaling_late", message, facts))
    if booked > max(_EXCESSIVE * need, need + 1):
        idle = round(totals.replica_hours - totals.least_replica_hours, 2)
        message = (
            f"The preparation was excessive: {peak}, and {plan}. {idle:,g} replica-hours idled."
        )
        found.append(Reason("excessive", message, facts | {"idle_replica_hours": idle}))
    yield from found or [Reason("as_planned", f"It went to plan: {peak}, and {plan}.", facts)]
