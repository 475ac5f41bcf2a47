"""Whether bookings have the seats that they ask for (rule 11)."""

from bisect import bisect
from dataclasses import replace

from tidecell.engine.engine import Engine
from tidecell.engine.placement.admission import never_serves
from tidecell.engine.state.bookings import Booking, fit, moments_of
from tidecell.engine.state.services import Fleet
from tidecell.messages.reasons import Facts, Reason, RefusedError
from tidecell.specs.quantities import plural


def shortfalls_of(engine: Engine, bookings: list[Booking]) -> dict[str, int]:
    """The most seats that each booking lacks at any time, by its title."""
    cluster, now, found = engine.cluster, engine.outbox.now, dict[str, int]()
    for moment in moments_of(cluster, bookings, now):
        short = fit(moment, now).short
        for fleet, booking in moment.bookings.items():
            lacking = max(
                short.get(booking, 0), booking.replicas - _most_allowed(engine, fleet, booking)
            )
            if lacking > found.get(booking.title, 0):
                found[booking.title] = lacking
    return found


def _most_allowed(engine: Engine, fleet: Fleet, booking: Booking) -> int:
    """How many of its replicas the tenant's limits leave room for."""

    def is_over(replicas: int) -> bool:
        reason = never_serves(engine.cluster, fleet.service, fleet.record.pool, replicas)
        return reason is not None and reason.code == "over_limit"

    if fleet.service.loans_only:
        return 0
    limited = fleet.queue.caps and is_over(booking.replicas)
    return bisect(range(1, booking.replicas), False, key=is_over) if limited else booking.replicas


def check_fit(
    engine: Engine, old: list[Booking], new: list[Booking], subject: tuple[str, str]
) -> None:
    """Refuse new bookings that do not fit, or that would leave an old one shorter."""
    cluster, now = engine.cluster, engine.outbox.now
    for booking in {each.service: each for each in new}.values():
        fleet = cluster.fleets[booking.service]
        reason = never_serves(cluster, fleet.service, fleet.record.pool, booking.replicas)
        if reason and reason.code == "over_limit":
            raise RefusedError(replace(reason, message=f"{booking.title}: {reason}"), subject)
    for moment in moments_of(cluster, old + new, now):
        own = [(fleet, each) for fleet, each in moment.bookings.items() if each in new]
        if not own or not (short := sum(fit(moment, now).short.values())):
            continue
        active = [each for each in old if each.start <= moment.time < each.end]
        before = moments_of(cluster, active, moment.time)
        if (short := short - sum(sum(fit(each, now).short.values()) for each in before)) > 0:
            seats = " and ".join(f"{plural(each.replicas, 'seat')} for {f}" for f, each in own)
            rivals = sorted({b.title for b in moment.bookings.values() if b not in new})
            message = (
                f"{own[0][1].title} needs {seats}, and is {short:,} short beside "
                f"{' and '.join([*rivals, 'the work that cannot be stopped'])}"
            )
            facts: Facts = {"short": short, "time": moment.time}
            raise RefusedError(Reason("booking_shortfall", message, facts), subject)
