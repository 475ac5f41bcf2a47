"""The agent's routes: `POST /sample`, and those of `folders` under `/checkpoints`."""

import asyncio
import hmac
import signal
import socket
from collections.abc import Callable
from pathlib import Path

from aiohttp import web
from pydantic import TypeAdapter, ValidationError

from tidecell.messages.agents import MAX_ROSTER_BYTES, AgentReport, Roster
from tidecell.node.agent.agent import Agent
from tidecell.node.agent.folders import folders_app
from tidecell.specs.quantities import MAX_AMOUNT

_ROSTER, _REPORT = TypeAdapter(Roster), TypeAdapter(AgentReport)
_LAST_CALLS = 2.0  # Seconds for those in flight at a signal.


async def serve(
    agent: Agent,
    listener: socket.socket,
    token_file: Path,
    checkpoints: Path | None,
    ready: Callable[[], None],
) -> None:
    """Until SIGTERM or SIGINT."""

    async def sample(request: web.Request) -> web.Response:
        _authorize(request, token_file)
        report = await agent.sample(_roster_in(await request.read()))
        return web.Response(body=_REPORT.dump_json(report), content_type="application/json")

    stopped = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    app = web.Application(client_max_size=MAX_ROSTER_BYTES)
    app.router.add_post("/sample", sample)
    if checkpoints:
        folders = folders_app(checkpoints, lambda request: _authorize(request, token_file))
        app.add_subapp("/checkpoints", folders)
    runner = web.AppRunner(
        app,
        access_log=None,
        auto_decompress=False,
        handler_cancellation=True,
        shutdown_timeout=_LAST_CALLS,
    )
    try:
        await runner.setup()
        await web.SockSite(runner, listener).start()
        ready()
        await stopped.wait()
        await runner.cleanup()
    finally:
        agent.close()


def _authorize(request: web.Request, token_file: Path) -> None:
    # Read for each call, since the kubelet fills and replaces a Secret's file while we run.
    try:
        token = token_file.read_bytes().strip()
    except OSError:
        token = b""
    if not token:
        raise web.HTTPServiceUnavailable(text="this agent has no token yet\n")
    given = request.headers.get("Authorization", "").encode(errors="surrogateescape")
    if not hmac.compare_digest(given, b"Bearer " + token):
        raise web.HTTPUnauthorized(
            text="the token is missing or wrong\n", headers={"WWW-Authenticate": "Bearer"}
        )


def _roster_in(body: bytes) -> Roster:
    try:
        roster = _ROSTER.validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the body"
        raise web.HTTPBadRequest(text=f"{where}: {first['msg']}\n") from None
    for index, pod in enumerate(roster.pods):
        if not all(0 <= (cpus or 0) <= MAX_AMOUNT for cpus in (pod.cpu_limit, pod.quota)):
            raise web.HTTPBadRequest(text=f"pods.{index}: CPUs go from 0 to {MAX_AMOUNT:,}\n")
    return roster
