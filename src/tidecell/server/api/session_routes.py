"""The routes by which a matchmaker starts and ends the sessions of a service."""

import secrets
from hashlib import sha256
from ipaddress import ip_address
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Header, Query, Request

from tidecell.backends.protocol import Backend
from tidecell.control import Core
from tidecell.messages import inputs
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.services import ServiceRecord
from tidecell.messages.status import SessionStatus
from tidecell.server.api.deployments import find_service, services_within
from tidecell.server.api.models import Page
from tidecell.server.api.parameters import Paging, TheWriter
from tidecell.server.api.service_models import SessionRequest, SessionView
from tidecell.server.api.service_routes import TheServing
from tidecell.server.auth.route_roles import TheUser
from tidecell.server.batch import Batch
from tidecell.specs.errors import quote

router = APIRouter(tags=["services"])

_KEY = "Any text of your own. While its session lasts, a request with it gets that same session."


class _Outcome(NamedTuple):
    session: SessionView
    audited: str


@router.post("/sessions")
async def start_session(
    writer: TheWriter,
    user: TheUser,
    serving: TheServing,
    request: Request,
    asked: SessionRequest,
    idempotency_key: Annotated[
        str | None, Header(min_length=1, max_length=255, description=_KEY)
    ] = None,
) -> SessionView:
    """Take a place on a replica. With none free, the answer is 409, and counts as load."""
    record = find_service(writer.core, asked.service, user.tenant)
    key = ascii((user.name, idempotency_key or secrets.token_hex()))
    id_ = f"{record.id}-{sha256(key.encode()).hexdigest()[:20]}"

    def step(batch: Batch) -> _Outcome:
        batch.accept(inputs.StartSession(record.id, id_, asked.max_length))
        return _outcome(record, batch.core.sessions(record.id, id_)[0], request)

    try:
        return (await writer.perform(step)).session
    except RefusedError as error:
        if error.reason.code == "no_free_place":
            serving.turned_away(record.id)
        raise


@router.delete("/sessions/{session}")
async def end_session(
    writer: TheWriter, user: TheUser, request: Request, session: str
) -> SessionView:
    """Free its place. The replica is told nothing."""

    def step(batch: Batch) -> _Outcome:
        record, status = _find(batch.core, session, user.tenant)
        batch.accept(inputs.EndSession(record.id, session))
        return _outcome(record, status, request)

    return (await writer.perform(step)).session


@router.get("/sessions")
async def list_sessions(
    writer: TheWriter,
    user: TheUser,
    request: Request,
    paging: Paging,
    service: Annotated[str, Query(description="An id, NAME or TENANT/NAME.")],
) -> Page[SessionView]:
    """Those that will reach their `max_length` first come first."""
    record = find_service(writer.core, service, user.tenant)
    page = paging.slice_of(writer.core.sessions(record.id))
    return Page(items=[_view(record, each, request) for each in page.items], next=page.next)


def _find(core: Core, session: str, scope: str) -> tuple[ServiceRecord, SessionStatus]:
    for record in services_within(core, scope):
        if session.startswith(f"{record.id}-") and (found := core.sessions(record.id, session)):
            return record, found[0]
    message = f"there is no session {quote(session)}; it may have ended"
    raise RefusedError(Reason("not_found", message))


def _outcome(record: ServiceRecord, status: SessionStatus, request: Request) -> _Outcome:
    detail = f"{status.id} on replica {status.replica} of {record.document.key}"
    return _Outcome(_view(record, status, request), detail)


def _view(record: ServiceRecord, status: SessionStatus, request: Request) -> SessionView:
    backend: Backend = request.app.state.writer.backend
    address = backend.public_address(status.attempt) or status.address
    host, _, port = (address or ":0").rpartition(":")
    host = host.strip("[]")
    if _is_every_address(host):
        host = request.url.hostname or host  # The caller has reached this machine by that name.
    return SessionView(
        id=status.id,
        host=host,
        port=int(port),
        service=record.document.name,
        tenant=record.document.tenant,
        replica=status.replica,
        ends_at=status.ends_at,
    )


def _is_every_address(host: str) -> bool:
    try:
        return ip_address(host).is_unspecified
    except ValueError:
        return False
