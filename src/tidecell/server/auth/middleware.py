"""What stands before every route: the host's name, the token or cookie, and the size limit."""

import re
import time
from collections.abc import Collection
from ipaddress import ip_address
from urllib.parse import quote as escape

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tidecell.messages.access import OWNER, User
from tidecell.server.api.models import Problem
from tidecell.server.api.problems import respond, wants_page
from tidecell.server.auth import job_tokens
from tidecell.server.auth.sessions import KEY_HEADER, Sessions, is_same
from tidecell.server.auth.users import bearer_of, digest_of
from tidecell.server.writer import UnavailableError, Writer
from tidecell.specs.archives import MAX_ARCHIVE_BYTES
from tidecell.specs.errors import quote
from tidecell.specs.quantities import format_size
from tidecell.store import StoreError

MAX_REQUEST_BYTES = 32 * 2**20
_MAX_STRANGERS_BYTES = 4096
_OPEN = re.compile(r"/sign-in(/oidc(/callback)?)?|/static/[a-z.]+")
_HOST = re.compile(r"\[?(.*?)\]?\.?(?::[0-9]*)?$", re.DOTALL)


class Keys:
    """Whom each token stands for."""

    def __init__(self, owners_token: str, writer: Writer) -> None:
        self._owners = digest_of(owners_token)
        self._writer = writer

    def holder_of(self, digest: str) -> User | None:
        if is_same(digest, self._owners):
            return OWNER
        return bearer_of(digest, self._writer.access, time.time())

    def submitter_of(self, token: str) -> User | None:
        """Whom a job's own token stands for."""
        writer = self._writer
        try:
            record = writer.job_tokens.job_of(token, writer.core.record)
        except (StoreError, UnavailableError):
            return None
        return job_tokens.submitter_of(record.job, writer.access, time.time()) if record else None


class AuthMiddleware:
    """It runs before the body is read, so a stranger costs nothing."""

    def __init__(
        self, app: ASGIApp, keys: Keys, sessions: Sessions, names: Collection[str]
    ) -> None:
        self._app = app
        self._keys = keys
        self._sessions = sessions
        self._names = {"localhost", *(name.lower() for name in names)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if refusal := self._admit(Request(scope)):
            await refusal(scope, receive, send)
            return
        size, is_archive = 0, scope["path"].startswith("/v1/archives/")
        most = MAX_ARCHIVE_BYTES if is_archive else MAX_REQUEST_BYTES
        most = most if scope["user"] else _MAX_STRANGERS_BYTES

        async def receive_within_limit() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > most:
                raise HTTPException(413, f"that request is over its limit of {format_size(most)}")
            return message

        await self._app(scope, receive_within_limit, send)

    def _admit(self, request: Request) -> Response | None:
        scope, headers = request.scope, request.headers
        if not self._is_ours(host := _HOST.sub(r"\1", headers.get("host", "localhost"), 1).lower()):
            message = f"this server is not {quote(host)}; `tidecell up --allow-host` names it"
            return respond(421, Problem(code="foreign_host", message=message))
        scheme, _, token = headers.get("authorization", "").partition(" ")
        cookie = (
            None
            if scheme.lower() == "bearer"
            else request.cookies.get(self._sessions.cookie_name, "")
        )
        digest = digest_of(token) if cookie is None else self._sessions.digest_in(cookie)
        scope["digest"], scope["cookie"] = digest, cookie
        scope["user"] = self._keys.holder_of(digest) if digest else None
        scope["is_job"] = not scope["user"] and cookie is None
        if scope["is_job"]:
            scope["user"] = self._keys.submitter_of(token)
        if _OPEN.fullmatch(scope["path"]):
            return None
        if not scope["user"] and wants_page(request):
            target = escape(scope["path"]) + "?" + scope["query_string"].decode("latin-1")
            return RedirectResponse(f"/sign-in?next={escape(target.rstrip('?'), safe='')}", 303)
        if not scope["user"]:
            message = "the token is missing, wrong, expired or revoked"
            problem = Problem(code="unauthorized", message=message)
            return respond(401, problem, {"WWW-Authenticate": "Bearer"})
        if cookie and request.method != "GET" and not self._is_from_console(request, cookie):
            message = "that did not come from this browser's console; sign in again"
            return respond(403, Problem(code="cross_site", message=message))
        return None

    def _is_from_console(self, request: Request, cookie: str) -> bool:
        key = request.headers.get(KEY_HEADER)
        # Another site cannot set a header at all. To sign out needs no more, so that a browser can
        # do it on a new port, where it has the cookie but not the key.
        if request.scope["path"] == "/sign-out":
            return key is not None
        return self._sessions.is_key_of(key or "", cookie)

    def _is_ours(self, host: str) -> bool:
        """Another site can point its own name at this server, but not an address."""
        try:
            return host in self._names or bool(ip_address(host))
        except ValueError:
            return False
