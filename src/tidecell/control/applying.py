"""Applying all of some documents or none. Only a changed configuration can need a rebuild."""

from collections.abc import Iterator
from contextlib import contextmanager

from tidecell.control import deployments
from tidecell.control.calendar import Calendar
from tidecell.control.promises import check_promised
from tidecell.control.rebuilding import Rebuild, carry_outbox_over
from tidecell.engine import joining
from tidecell.engine.engine import Engine
from tidecell.messages.inputs import Apply
from tidecell.messages.reasons import RefusedError
from tidecell.specs import Service


def needs_rebuild(engine: Engine, message: Apply) -> bool:
    new = message.configuration
    if new is None or new == engine.cluster.configuration:
        return False
    # Joining cannot be undone, so it is only for a message that nothing else could get refused.
    return message != Apply(configuration=new) or not joining.is_enough(engine.cluster, new)


def apply(
    engine: Engine, calendar: Calendar, message: Apply, begun: Rebuild | None
) -> tuple[Engine, Calendar]:
    """Returns the engine and calendar to go on with. After RefusedError the old ones are intact."""
    old, new = engine.cluster.configuration, message.configuration
    if new is None or new == old:
        if not (message.deployments or message.events):
            _submit(engine, message)
            return engine, calendar
        with _services_restored_if_refused(engine, message):
            return engine, _take_documents(engine, calendar, message, is_reconfigured=False)
    if not needs_rebuild(engine, message):
        joining.join(engine, new)
        return engine, _take_documents(engine, calendar, message, is_reconfigured=True)
    rebuilt = (begun if begun and begun.configuration == new else Rebuild(engine, new)).finish()
    calendar = _take_documents(rebuilt, calendar, message, is_reconfigured=True)
    carry_outbox_over(engine, rebuilt)
    return rebuilt, calendar


def _take_documents(
    engine: Engine, old: Calendar, message: Apply, is_reconfigured: bool
) -> Calendar:
    calendar, fleets = old.copy(), engine.cluster.fleets
    altered = [each.document for each in message.deployments if each.id in fleets]
    if altered:
        calendar.check_bookings(engine)  # So that only what this change costs is blamed on it.
    for deployment in message.deployments:
        before = _reserved(fleets[deployment.id].service) if deployment.id in fleets else None
        fleet = deployments.deploy(engine, deployment)
        if before != _reserved(fleet.service):
            calendar.check_reserve(engine, fleet)
    for event in message.events:
        calendar.add(engine, event)
    # A new configuration may cost bookings their seats (rule 12), but a service's change may not.
    at_fault = altered[0] if altered and not is_reconfigured else None
    calendar.check_bookings(engine, (at_fault.kind, at_fault.name) if at_fault else None)
    _submit(engine, message)
    for deployment in message.deployments:
        engine.service_changed(fleets[deployment.id])
    return calendar


def _submit(engine: Engine, message: Apply) -> None:
    if message.promised:
        check_promised(engine, message.promised)
    engine.submit(message.submissions)


@contextmanager
def _services_restored_if_refused(engine: Engine, message: Apply) -> Iterator[None]:
    fleets, outbox = engine.cluster.fleets, engine.outbox
    known = [fleets[each.id] for each in message.deployments if each.id in fleets]
    before = [(fleet, fleet.record.copy(), fleet.service) for fleet in known]
    count, mark = len(fleets), outbox.mark()
    try:
        yield
    except RefusedError:
        while len(fleets) > count:
            fleets.popitem()
        for fleet, record, service in before:
            fleet.record, fleet.service = record, service
        outbox.roll_back(mark)
        raise


def _reserved(service: Service) -> object:
    """All that decides whether its reserve fits."""
    return service.reserve, service.resources, service.selector
