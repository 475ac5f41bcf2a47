"""The routes of `exec` and `port-forward`. Without an upgrade, each only says where it leads."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Request
from pydantic import BaseModel
from starlette.websockets import WebSocket

from tidecell.messages.reasons import ForbiddenError, Reason, RefusedError
from tidecell.server.api.job_routes import Named
from tidecell.server.api.parameters import TheWriter
from tidecell.server.auth.route_roles import TheUser
from tidecell.server.entering.models import ExecRequest, parsed
from tidecell.server.entering.relay import conclude, first_text
from tidecell.server.entering.targets import check_entering, find_target
from tidecell.server.entering.upgrades import Upgrade, asks_for_upgrade
from tidecell.server.entering.visits import Visit
from tidecell.specs import InputError

_PORT = "0 stands for the replica's TIDECELL_PORT."

router = APIRouter(tags=["jobs"])


class Entered(BaseModel):
    """The replica that a tunnel leads into."""

    job: int
    role: str
    replica: int
    node: str


async def _visit(
    writer: TheWriter,
    user: TheUser,
    named: Named,
    request: Request,
    role: Annotated[str | None, Query(description="By default the leader, or the first.")] = None,
    replica: Annotated[int | None, Query(description="By default the first.", ge=0)] = None,
) -> Visit:
    # Any site's script can open a WebSocket with the browser's cookie.
    if request.scope["cookie"]:
        raise ForbiddenError("a job is entered with a token, and not with the console's sign-in")
    records = await asyncio.to_thread(writer.store.jobs, named, limit=2)
    if not records:
        raise RefusedError(Reason("not_found", "the job has been deleted"))
    check_entering(user, records[0], writer)
    if len(records) > 1:
        example = records[0].job.name
        raise InputError(f"{records[0].array} is an array; name one job of it, such as {example}")
    state, target = request.app.state, await find_target(writer, records[0], role, replica)
    holder = partial(state.keys.holder_of, request.scope["digest"])
    return Visit(writer, state.visits, user.name, holder, target)


TheVisit = Annotated[Visit, Depends(_visit)]


@router.get("/jobs/{job}/exec", response_model=Entered)
async def exec_command(visit: TheVisit, request: Request) -> Entered | Upgrade:
    """A WebSocket whose first message is a command, to be run inside a replica."""

    async def talk(socket: WebSocket) -> dict[str, Any]:
        return await visit.carry(socket, parsed(ExecRequest, await first_text(socket)).as_exec())

    return _answer(request, visit, talk)


@router.get("/jobs/{job}/ports/{port}", response_model=Entered)
async def forward_port(
    visit: TheVisit, request: Request, port: Annotated[int, Path(ge=0, le=65535, description=_PORT)]
) -> Entered | Upgrade:
    """A WebSocket that carries one TCP connection to a port on which a replica listens."""
    own = int((visit.target.replica.address or "").rpartition(":")[2] or 0)
    return _answer(request, visit, lambda socket: visit.carry(socket, port or own))


def _answer(
    request: Request, visit: Visit, talk: Callable[[WebSocket], Awaitable[dict[str, Any]]]
) -> Entered | Upgrade:
    if asks_for_upgrade(request):
        return Upgrade(lambda socket: conclude(socket, talk(socket)))
    return Entered(**visit.target.place())
