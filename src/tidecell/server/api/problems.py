"""One shape for every error: JSON for a program, and a page for a browser."""

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.exceptions import HTTPException

from tidecell.messages.reasons import QueueFullError
from tidecell.server.api.models import Problem
from tidecell.server.api.redaction import problem_shown_to
from tidecell.server.console.rendering import render
from tidecell.server.writer import UnavailableError, UnsureError
from tidecell.specs import InputError
from tidecell.store import StoreError

_STATUS_OF_CODE = {
    "forbidden": 403,
    "not_found": 404,
    "name_taken": 409,
    "in_use": 409,
    "no_free_place": 409,
    "not_running": 409,
    "key_reused": 422,
    "queue_full": 429,
}
_CODE_OF_STATUS = {404: "not_found", 405: "method_not_allowed", 413: "too_large"}


def handle_problems(app: FastAPI) -> None:
    @app.exception_handler(InputError)
    async def refused(request: Request, error: InputError) -> Response:
        problem = problem_shown_to(request.scope["user"], error)
        wait = {"Retry-After": str(error.retry_after)} if isinstance(error, QueueFullError) else {}
        return _answer(request, _STATUS_OF_CODE.get(problem.code, 400), problem, wait)

    @app.exception_handler(RequestValidationError)
    async def malformed(request: Request, error: RequestValidationError) -> Response:
        # Not FastAPI's own answer, which would echo the request, environment and all.
        fault = error.errors()[0]
        said = "it is required" if fault["type"] == "missing" else fault["msg"]
        text = f"{_key_at(fault['loc'], error.body)}: {said.removeprefix('Value error, ')}"
        return _answer(
            request, 400, Problem(code="bad_input", message=text.encode(errors="replace").decode())
        )

    @app.exception_handler(HTTPException)
    async def turned_away(request: Request, error: HTTPException) -> Response:
        code = _CODE_OF_STATUS.get(error.status_code, "bad_input")
        problem = Problem(code=code, message=error.detail)
        return _answer(request, error.status_code, problem, dict(error.headers or {}))

    @app.exception_handler(StoreError)
    @app.exception_handler(UnavailableError)
    async def unavailable(request: Request, error: Exception) -> Response:
        effect = (
            "it may have been done" if isinstance(error, UnsureError) else "nothing was changed"
        )
        return _answer(request, 503, Problem(code="unavailable", message=f"{error}; {effect}"))


def _key_at(location: Sequence[str | int], body: Any) -> str:
    """As its author would name it, without the parts of the request that only wrap a document."""
    source, *keys = location
    if source != "body":
        return ".".join(map(str, keys))
    if keys[:1] == ["documents"] and len(keys) > 2:
        which = f"document {int(keys[1]) + 1}" * (len(body["documents"]) > 1)
        return ", ".join(filter(None, (which, ".".join(map(str, keys[3:]))))) or str(keys[2])
    keys = keys[1:] if keys[:1] == ["job"] and keys[1:] else keys
    return ".".join(map(str, keys)) if keys and isinstance(keys[0], str) else "the request"


def respond(status: int, problem: Problem, headers: dict[str, str] | None = None) -> Response:
    return Response(problem.model_dump_json(), status, headers, "application/json")


def wants_page(request: Request) -> bool:
    is_browsing = request.method == "GET" and "text/html" in request.headers.get("accept", "")
    return is_browsing and "authorization" not in request.headers


def _answer(
    request: Request, status: int, problem: Problem, headers: dict[str, str] | None = None
) -> Response:
    if wants_page(request):
        return render(request, "problem", status, problem=problem)
    return respond(status, problem, headers)
