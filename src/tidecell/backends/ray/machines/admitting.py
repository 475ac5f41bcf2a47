"""The head's side of joining. It runs beside Ray, so machines rejoin while the server is down."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from secrets import token_hex

from aiohttp import web

from tidecell.backends.ray.machines import certificates, checks, invitations, member
from tidecell.backends.ray.machines.enrolment import ROUTE, Admission, Application
from tidecell.backends.ray.machines.member import Member

_LONGEST_REQUEST = 2**14

_log = logging.getLogger(__name__)


def make_credentials(head: Member, address: str) -> None:
    """The authority and the token are made once, and the head's own certificate each time."""
    if not (head.folder / member.TOKEN).exists():
        private, public = certificates.new_key()
        head.write(member.AUTHORITY_KEY, private)
        head.write(member.AUTHORITY, certificates.authority_certificate(private, public))
        head.write(member.TOKEN, token_hex(32))
    private, public = certificates.new_key()
    head.write(member.KEY, private)
    signer = head.read(member.AUTHORITY_KEY)
    head.write(member.CERTIFICATE, certificates.node_certificate(signer, public, address))


@asynccontextmanager
async def admitting(
    head: Member, listener: socket.socket, ray_address: str, nodes: Callable[[], Mapping[str, str]]
) -> AsyncIterator[None]:
    """`nodes` gives the address of each living node by its name, and may block."""
    token, ray = head.read(member.TOKEN), checks.own_facts().ray

    async def admit(request: web.Request) -> web.Response:
        try:
            asked = Application.model_validate_json(await request.read())
            if fault := invitations.fault_in(asked.ticket, token):
                return refusal(request, fault)
            # Whatever was installed since, the Ray that runs is the one to match.
            own = checks.own_facts().model_copy(update={"ray": ray})
            if faults := checks.mismatches(asked.facts, own):
                return refusal(request, "; ".join(faults))
            if clash := _clash(asked, await asyncio.to_thread(nodes)):
                return refusal(request, clash)
            signer = head.read(member.AUTHORITY_KEY)
            certificate = certificates.node_certificate(signer, asked.key, str(asked.address))
        except ValueError:
            return refusal(request, "the head cannot read the request; install the same Tidecell")
        _log.info("admitted %s at %s", asked.name, asked.address)
        given = Admission(
            ray_address=ray_address,
            token=token,
            authority=head.read(member.AUTHORITY),
            certificate=certificate,
        )
        return web.json_response(text=given.model_dump_json())

    def refusal(request: web.Request, why: str) -> web.Response:
        _log.info("refused %s: %r", request.remote, why[:500])
        return web.Response(status=403, text=why)

    app = web.Application(client_max_size=_LONGEST_REQUEST)
    app.router.add_post(ROUTE, admit)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(head.folder / member.AUTHORITY, head.folder / member.AUTHORITY_KEY)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, ssl_context=context).start()
        yield
    finally:
        await runner.cleanup()


def _clash(asked: Application, living: Mapping[str, str]) -> str | None:
    """A machine that was two nodes would give each of its GPUs to two jobs."""
    same = sorted(name for name, address in living.items() if address == str(asked.address))
    if same and not asked.pretends:
        advice = "If it has just restarted or left, wait a minute"
        return f"this machine, at {asked.address}, is in the cluster as {same[0]}. {advice}"
    if asked.name in living:
        advice = "Give another --name or, if that was this machine, wait a minute"
        return f"the cluster has a node named {asked.name}. {advice}"
    return None
