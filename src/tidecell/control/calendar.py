"""Events, reserves and windows as bookings, sizes and caps, which depend on the time alone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, takewhile
from math import inf

from tidecell.control.seats import check_fit, shortfalls_of
from tidecell.engine.engine import Engine
from tidecell.engine.scheduling import pulling
from tidecell.engine.state.bookings import Booking
from tidecell.engine.state.services import Fleet
from tidecell.messages.events import Gauge
from tidecell.messages.mentions import OTHERS_WORK, mention
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.services import EventRecord, Step
from tidecell.messages.status import Proposal
from tidecell.policies import rollouts
from tidecell.policies.calendar import LOOK_BACK, Suggestion, past_spans, steps_of, suggest_replicas
from tidecell.specs import Event
from tidecell.specs.errors import quote, suggest
from tidecell.specs.quantities import plural
from tidecell.specs.tenants import lineage_of
from tidecell.specs.times.local_time import LocalTime

_OCCURRENCES_BOOKED = 60
_STEPS_KEPT = 400
_PULL_AHEAD = 1800.0  # Before a service begins to grow for an event.


@dataclass(slots=True)
class Floor:
    """The fewest replicas that an event has a service keep."""

    replicas: int
    event: str
    title: str
    start: float


class Calendar:
    """The events, and the bookings and floors that follow from them just now."""

    def __init__(self, records: Iterable[EventRecord], epoch: float) -> None:
        self.records = {record.event.name: record for record in records}  # Replaced, not changed.
        self.epoch = epoch
        self.changed = False
        self.floors: dict[int, Floor] = {}  # By service.
        self.next_edge = -inf
        self.short: dict[str, int] = {}  # The seats that bookings lack, as last told.

    def copy(self) -> "Calendar":
        """A copy to try changes on. Its next `refresh` works out the bookings and floors again."""
        copy = Calendar(self.records.values(), self.epoch)
        copy.changed, copy.short = self.changed, self.short
        return copy

    def add(self, engine: Engine, event: Event) -> None:
        now, old = engine.outbox.now, self.records.get(event.name)
        services = {name: str(_fleet_named(engine, name, event)) for name in event.services}
        if len(set(services.values())) < len(services):
            raise _refusal(event, "named_twice", "it names one service twice")
        if old and (old.event, old.services) == (event, services):
            return
        record = EventRecord(event, self.epoch + now, services)
        replicas = None
        if event.approved:
            replicas = {name: wish.replicas or 0 for name, wish in event.services.items()}
        if old:
            record.loaded, record.changed_at = old.loaded, self.epoch + now
            # An occurrence that is under way goes on by the new document, unless that moves it.
            record.past = self.begun(engine, event.name)[-_STEPS_KEPT:]
            if old.event.start == event.start:
                record.applied_at = old.applied_at
            if (old.services, _stated(old.event)) == (services, _stated(event)):
                replicas = replicas or old.approved
        self._store(record)
        if replicas and self._is_ahead(engine, record):
            self.approve(engine, event.name, replicas)
        elif old and old.approved and not replicas:
            message = f"event {event.name} asks for something else, so it is no longer approved"
            engine.outbox.notice(Reason("unapproved", message, {"event": event.name}), alert=True)

    def remove(self, name: str) -> None:
        del self.records[self.named(name).event.name]
        self.changed, self.next_edge = True, -inf

    def named(self, name: str) -> EventRecord:
        if name not in self.records:
            raise RefusedError(Reason("not_found", f"there is no Event {quote(name)}"))
        return self.records[name]

    def approve(self, engine: Engine, name: str, replicas: dict[str, int]) -> None:
        record = replace(self.named(name), approved=replicas)
        event, fleets = record.event, _fleets(engine)
        if not self._is_ahead(engine, record):
            raise _refusal(event, "over", "it is over, or its services are gone")
        for service, count in replicas.items():
            if not (fleet := fleets.get(record.services[service])):
                raise _refusal(event, "unknown_service", f"service {service} has been deleted")
            if count > fleet.service.most:
                message = f"{service} has at most {fleet.service.most:,} replicas, not {count:,}"
                raise _refusal(event, "over_maximum", message)
            if fleet.service.loans_only:
                raise _refusal(
                    event, "loans_only", f"{service} has loans_only, so it books no seats"
                )
        others = [each for each in self.records.values() if each.event.name != name]
        new = list(self._bookings_of(engine, [record]))
        old = self._with_reserves(engine, others)
        check_fit(engine, old, new, (event.kind, name))
        self._store(record)
        message = f"event {name} is approved, and its seats are booked"
        engine.outbox.notice(Reason("approved", message, {"event": name}))

    def check_reserve(self, engine: Engine, fleet: Fleet) -> None:
        every = self._with_reserves(engine, self.records.values())
        new = [each for each in _reserves(engine) if each.service == fleet.record.id]
        subject = (fleet.record.document.kind, fleet.service.name)
        check_fit(engine, [each for each in every if each not in new], new, subject)

    def check_bookings(self, engine: Engine, changed: tuple[str, str] | None = None) -> None:
        """Tell of bookings that have lost seats. If a document's change took them, refuse that."""
        bookings = self._with_reserves(engine, self.records.values())
        before, self.short = self.short, shortfalls_of(engine, bookings)
        for title, short in self.short.items():
            if short > before.get(title, 0):
                verb = "would be" if changed else "is"
                message = f"{title} {verb} short of {plural(short, 'seat')} that it has booked"
                reason = Reason("booking_shortfall", message, {"short": short})
                if changed:
                    raise RefusedError(reason, changed)
                engine.outbox.notice(reason, alert=True)

    def propose(
        self, engine: Engine, name: str, history: Callable[[int, float, float], Sequence[Gauge]]
    ) -> list[Proposal]:
        record, now, found = self.named(name), engine.outbox.now, []
        for fleet, steps in self._plans(engine, record, now):
            for step in islice(steps, 1):
                stated = record.event.services[step.service].replicas
                chosen = Suggestion(stated, "as the event says")
                if not stated:
                    past = past_spans(record, self.records.values(), now, self.epoch)
                    own = partial(history, fleet.record.id)
                    local = LocalTime(fleet.service.timezone or record.event.timezone, self.epoch)
                    span = step.start, step.end
                    chosen = suggest_replicas(fleet.service, span, own, past, now, local)
                booked, basis = (record.approved or {}).get(step.service), chosen.basis
                if booked:
                    basis = "as approved"
                    if not stated and chosen.replicas not in (None, booked):
                        basis += f"; {chosen.replicas} would be suggested now"
                replicas = booked or chosen.replicas
                found.append(Proposal(fleet.record.id, step, replicas, basis, chosen.replicas))
        return found

    def coming(self, engine: Engine, name: str, until: float) -> list[tuple[int, Step]]:
        return [
            (fleet.record.id, step)
            for fleet, steps in self._plans(engine, self.named(name), engine.outbox.now)
            for step in takewhile(lambda step: step.grow_at <= until, steps)
        ]

    def begun(self, engine: Engine, name: str) -> list[tuple[int, Step]]:
        """A schedule that repeats says nothing of the time before it was applied."""
        now, record = engine.outbox.now, self.named(name)
        since = now - LOOK_BACK
        if record.event.repeats:
            since = max(since, (record.changed_at or record.applied_at) - self.epoch)
        current = [
            (fleet.record.id, step)
            for fleet, steps in self._plans(engine, record, since)
            for step in takewhile(lambda step: step.start <= now, steps)
            if step.end > since
        ]
        every = {(service, step.start): (service, step) for service, step in record.past + current}
        return sorted(every.values(), key=lambda each: each[1].start)

    def refresh(self, engine: Engine) -> None:
        """Bring bookings, floors and windows up to now. They then hold until `next_edge`."""
        now = engine.outbox.now
        bookings = self._with_reserves(engine, self.records.values())
        edges = [time for booking in bookings for time in (booking.start, booking.end)]
        self.floors = {}
        for record in [each for each in self.records.values() if each.approved]:
            for fleet, steps in self._plans(engine, record, now):
                for step in islice(steps, 1):
                    edges.append(step.load_at or inf)
                    self._follow(engine, fleet, record, step)
                    if fleet.service.runtime:
                        edges.append(pull_at := step.grow_at - _PULL_AHEAD)
                        if pull_at <= now < step.start:
                            pulling.pull_ahead(engine, fleet, rollouts.newest(fleet.record))
        opened = []
        for window in engine.cluster.configuration.windows.values():
            for unix in islice(window.starts(max(0.0, self.epoch + now - window.duration)), 3):
                start = unix - self.epoch
                if start <= now < start + window.duration:
                    opened.append(window.name)
                edges += [start, start + window.duration]
        engine.book(bookings)
        self.check_bookings(engine)
        engine.open_windows(opened)
        self.next_edge = min((edge for edge in edges if edge > now), default=inf)
        for fleet in engine.cluster.fleets.values():
            engine.outbox.steer(fleet)

    def _follow(self, engine: Engine, fleet: Fleet, record: EventRecord, step: Step) -> None:
        now, event = engine.outbox.now, record.event
        assert record.approved
        replicas = min(record.approved[step.service], fleet.service.most)
        floor = self.floors.get(fleet.record.id)
        if step.grow_at <= now and replicas > (floor.replicas if floor else 0):
            self.floors[fleet.record.id] = Floor(
                replicas, event.name, _title(record, "an event"), step.start
            )
        loaded, version = self.records[event.name].loaded, event.services[step.service].version
        is_due = step.load_at is not None and step.load_at <= now
        # Only once, or a later occurrence would undo whatever has been shipped since.
        if version and is_due and loaded.get(step.service) != version:
            self._store(replace(record, loaded=loaded | {step.service: version}))
            fleet.record.loaded_version = version
            engine.outbox.store_service(fleet)
            service = rollouts.newest(fleet.record).service.model_copy(update={"version": version})
            if reason := rollouts.begin(fleet.record, service, now):
                reason.reword(f"{reason}, for {_title(record, 'an event')}")
                engine.outbox.tell_of(fleet, "rollout", reason)

    def _is_ahead(self, engine: Engine, record: EventRecord) -> bool:
        """Whether an occurrence is not over yet, for some service that still exists."""
        return any(next(steps, None) for _, steps in self._plans(engine, record, engine.outbox.now))

    def _store(self, record: EventRecord) -> None:
        self.records[record.event.name] = record
        self.changed, self.next_edge = True, -inf

    def _plans(
        self, engine: Engine, record: EventRecord, since: float
    ) -> Iterator[tuple[Fleet, Iterator[Step]]]:
        fleets = _fleets(engine)
        for name, key in record.services.items():
            if fleet := fleets.get(key):
                yield fleet, steps_of(record, name, fleet.service, since, self.epoch)

    def _with_reserves(self, engine: Engine, records: Iterable[EventRecord]) -> list[Booking]:
        return [*_reserves(engine), *self._bookings_of(engine, records)]

    def _bookings_of(self, engine: Engine, records: Iterable[EventRecord]) -> Iterator[Booking]:
        for record in records:
            if not (approved := record.approved):
                continue
            title = _title(record)
            for fleet, steps in self._plans(engine, record, engine.outbox.now):
                for step in islice(steps, _OCCURRENCES_BOOKED):
                    replicas = min(approved[step.service], fleet.service.most)
                    yield Booking(fleet.record.id, replicas, title, step.grow_at, step.shrink_at)


def _title(record: EventRecord, otherwise: str = OTHERS_WORK) -> str:
    """The event's name as a mention, shown only to readers who may see all its services."""
    above = [set(lineage_of(key)[1:]) for key in record.services.values()]
    tenant = max(set.intersection(*above), key=len, default="") if above else ""
    return mention(f"event {record.event.name}", tenant, otherwise)


def _stated(event: Event) -> dict[str, tuple[int | None, str | None]]:
    return {name: (wish.replicas, wish.version) for name, wish in event.services.items()}


def _fleets(engine: Engine) -> dict[str, Fleet]:
    return {str(f): f for f in engine.cluster.fleets.values() if not f.record.deleted}


def _fleet_named(engine: Engine, name: str, event: Event) -> Fleet:
    fleets = _fleets(engine)
    found = [key for key, fleet in fleets.items() if name in (key, fleet.service.name)]
    if len(found) > 1:
        choices = ", ".join(f"{fleets[key]}" for key in found)
        raise _refusal(event, "ambiguous", f"{quote(name)} could be any of {choices}")
    if not found:
        # The hint draws on every tenant's services, so it belongs to the root.
        hint = mention(suggest(name, [fleet.service.name for fleet in fleets.values()]), "", "")
        raise _refusal(event, "unknown_service", f"there is no service {quote(name)}{hint}")
    return fleets[found[0]]


def _reserves(engine: Engine) -> Iterator[Booking]:
    for fleet in _fleets(engine).values():
        if fleet.service.reserve:
            yield Booking(fleet.record.id, fleet.service.reserve, f"the reserve of {fleet}")


def _refusal(event: Event, code: str, message: str) -> RefusedError:
    return RefusedError(Reason(code, f"event {event.name}: {message}"), (event.kind, event.name))
