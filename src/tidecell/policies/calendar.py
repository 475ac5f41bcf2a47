"""An event's plan: when a service grows, loads a version and shrinks, and how far it grows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from math import ceil
from statistics import median

from tidecell.messages.events import Gauge
from tidecell.messages.services import EventRecord, Step
from tidecell.policies.rollouts import duration_of
from tidecell.policies.sizing import DAY, WEEK
from tidecell.specs import Service
from tidecell.specs.quantities import plural
from tidecell.specs.times.local_time import LocalTime

LOOK_BACK = 400 * DAY

_TO_EVICT = 60.0  # For victims to exit, where `lead` would leave no time for that.
_MARGIN = 1.15
_PRECEDENTS = 5
_PERIODS_SEARCHED = 13
_LONGEST_GAP = 3 * 3600  # In history. No load is known through a longer one.

Span = tuple[float, float]
History = Callable[[float, float], Sequence[Gauge]]  # A service's gauges between two times.


@dataclass(slots=True)
class Suggestion:
    """A number of replicas, and what it is based on."""

    replicas: int | None
    basis: str


def steps_of(
    record: EventRecord, name: str, service: Service, since: float, epoch: float
) -> Iterator[Step]:
    """For each occurrence that is not over by `since`. `epoch` is the Unix time of time 0."""
    event = record.event
    lead = event.lead if event.lead > service.warmup else service.warmup + _TO_EVICT
    loading = max(lead / 2, duration_of(service) + _TO_EVICT)
    tail = event.duration + event.hold
    for unix in event.starts(max(0.0, epoch + since - tail), record.applied_at):
        start = unix - epoch
        if start + tail > since:
            version = event.services[name].version
            load_at = start - loading if version else None
            yield Step(name, start - lead, load_at, start, start + event.duration, start + tail)


def past_spans(
    record: EventRecord, others: Iterable[EventRecord], now: float, epoch: float
) -> list[Span]:
    """When this event, and those of its category, have happened."""
    event, spans = record.event, list[Span]()
    for other in others:
        each = other.event
        if each.name == event.name or (event.category and each.category == event.category):
            starts = each.starts(max(0.0, epoch + now - LOOK_BACK), other.applied_at)
            own = ((start - epoch, start - epoch + each.duration) for start in starts)
            spans += takewhile(lambda span: span[1] <= now, own)
    return sorted(spans)


def suggest_replicas(
    service: Service, span: Span, history: History, events: list[Span], now: float, local: LocalTime
) -> Suggestion:
    """The usual peak at that hour, raised as far as any recent event of its kind raised it."""
    capacity = service.load_for_one()
    if not capacity:
        return Suggestion(None, "the service states no capacity")
    usual = _usual(history, span, events, now, local)
    known = ((each, peak) for each in events[::-1] if (peak := _peak(history, each)) is not None)
    precedents = list(islice(known, _PRECEDENTS))
    expected = [] if usual is None else [usual]
    for each, peak in precedents:
        then = _usual(history, each, events, now, local)
        expected.append(usual * peak / then if usual and then else peak)
    if not expected:
        return Suggestion(None, "it has no history at that hour")
    basis = [] if usual is None else [f"its usual peak at that hour is {usual:,.0f}"]
    if precedents:
        earlier = plural(len(precedents), "earlier event")
        basis.append(f"going by {earlier} it may reach {max(expected):,.0f}")
    replicas = max(1, service.replicas.low, ceil(max(expected) * _MARGIN / capacity))
    capped = f"; that needs {replicas:,}, beyond its range" if replicas > service.most else ""
    return Suggestion(min(replicas, service.most), ", and ".join(basis) + capped)


def _usual(
    history: History, span: Span, events: list[Span], now: float, local: LocalTime
) -> float | None:
    """The median peak in the latest weeks with no event then, or else on the latest days."""
    for period in (WEEK, DAY):
        first = max(1, ceil((span[1] - now) / period))
        shifts = (n * period for n in range(first, first + _PERIODS_SEARCHED))
        earlier = ((local.before(span[0], shift), local.before(span[1], shift)) for shift in shifts)
        quiet = (
            each for each in earlier if not any(a < each[1] and each[0] < b for a, b in events)
        )
        peaks = (peak for each in quiet if (peak := _peak(history, each)) is not None)
        if found := list(islice(peaks, _PRECEDENTS)):
            return median(found)
    return None


def _peak(history: History, span: Span) -> float | None:
    gauges = history(span[0] - _LONGEST_GAP, span[1])
    held = [gauge for gauge in gauges if gauge.time <= span[0]][-1:]
    inside = held + [gauge for gauge in gauges if span[0] < gauge.time < span[1]]
    return max((gauge.load for gauge in inside if gauge.load is not None), default=None)
