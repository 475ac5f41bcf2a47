"""What stands before every route: the token, the size limit, and one shape for all errors."""

import hmac
import time

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tidecell.messages.access import OWNER
from tidecell.messages.reasons import QueueFullError, RefusedError
from tidecell.server.models import Problem
from tidecell.server.users import bearer_of, digest_of
from tidecell.server.writer import UnavailableError, Writer
from tidecell.specs import InputError
from tidecell.specs.archives import MAX_ARCHIVE_BYTES
from tidecell.store import StoreError

MAX_REQUEST_BYTES = 32 * 2**20

_STATUS_OF_CODE = {
    "forbidden": 403,
    "not_found": 404,
    "name_taken": 409,
    "in_use": 409,
    "queue_full": 429,
}
_CODE_OF_STATUS = {404: "not_found", 405: "method_not_allowed", 413: "too_large"}


class Gate:
    """It runs before the body is read, so a stranger costs nothing."""

    def __init__(self, app: ASGIApp, token: str, writer: Writer) -> None:
        self._app = app
        self._owners = digest_of(token)
        self._writer = writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        digest = scope["digest"] = digest_of(token if scheme.lower() == "bearer" else "")
        is_owner = hmac.compare_digest(digest, self._owners)
        scope["user"] = OWNER if is_owner else bearer_of(digest, self._writer.access, time.time())
        if not scope["user"]:
            message = "the token is missing, wrong, expired or revoked"
            problem = Problem(code="unauthorized", message=message)
            await _respond(401, problem, {"WWW-Authenticate": "Bearer"})(scope, receive, send)
            return
        size, is_archive = 0, scope["path"].startswith("/v1/archives/")
        most = MAX_ARCHIVE_BYTES if is_archive else MAX_REQUEST_BYTES

        async def receive_within_limit() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > most:
                raise HTTPException(413, f"a request is at most {most // 2**20} MiB")
            return message

        await self._app(scope, receive_within_limit, send)


def guard(app: FastAPI, token: str, writer: Writer) -> None:
    app.add_middleware(Gate, token=token, writer=writer)

    @app.exception_handler(InputError)
    async def refused(_: Request, error: InputError) -> Response:
        problem = Problem(code="bad_input", message=str(error), subject=error.subject)
        if isinstance(error, RefusedError):
            problem.code, problem.facts = error.reason.code, error.reason.facts
        wait = {"Retry-After": str(error.retry_after)} if isinstance(error, QueueFullError) else {}
        return _respond(_STATUS_OF_CODE.get(problem.code, 400), problem, wait)

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        # Not FastAPI's own answer, which would echo the request, environment and all.
        fault = error.errors()[0]
        text = f"{'.'.join(map(str, fault['loc']))}: {fault['msg'].removeprefix('Value error, ')}"
        return _respond(
            400, Problem(code="bad_input", message=text.encode(errors="replace").decode())
        )

    @app.exception_handler(HTTPException)
    async def turned_away(_: Request, error: HTTPException) -> Response:
        code = _CODE_OF_STATUS.get(error.status_code, "bad_input")
        problem = Problem(code=code, message=error.detail)
        return _respond(error.status_code, problem, dict(error.headers or {}))

    @app.exception_handler(StoreError)
    @app.exception_handler(UnavailableError)
    async def unavailable(_: Request, error: Exception) -> Response:
        return _respond(503, Problem(code="unavailable", message=f"{error}; nothing was changed"))


def _respond(status: int, problem: Problem, headers: dict[str, str] | None = None) -> Response:
    return Response(problem.model_dump_json(), status, headers, "application/json")
