"""What matchmakers ask of a service's sessions, and what they are told."""

from tidecell.control.deployments import fleet_of
from tidecell.engine.engine import Engine
from tidecell.engine.lifecycle import sessions
from tidecell.engine.state.services import Fleet
from tidecell.messages.inputs import EndSession, StartSession
from tidecell.messages.status import SessionStatus


def take(engine: Engine, message: StartSession | EndSession) -> None:
    fleet = fleet_of(engine, message.service)
    if isinstance(message, StartSession):
        sessions.start(engine, fleet, message.session, message.max_length)
    else:
        sessions.end(engine, fleet, message.session)


def sessions_of(fleet: Fleet, only: str | None) -> list[SessionStatus]:
    holders = [sessions.holder_of(fleet, only)] if only else [*fleet.members, *fleet.leaving]
    found = [
        SessionStatus(id_, member.index, replica.attempt, replica.address, ends_at)
        for workload in holders
        if workload and (member := workload.record.member)
        for replica in (*workload.replicas, *workload.leaving)
        for id_, ends_at in member.sessions.items()
        if only in (None, id_)
    ]
    return sorted(found, key=lambda each: (each.ends_at, each.id))
