"""What a browser may reach before it is signed in, and signing in and out."""

from functools import cache
from typing import Annotated
from zlib import crc32

from fastapi import APIRouter, Header, HTTPException, Request, Response
from fastapi.responses import JSONResponse

from tidecell.messages.reasons import ForbiddenError
from tidecell.server.api.models import RequestBody
from tidecell.server.api.parameters import TheWriter
from tidecell.server.auth.sessions import KEY_HEADER, LASTS, Sessions
from tidecell.server.auth.users import digest_of
from tidecell.server.console.rendering import assets, render

router = APIRouter(include_in_schema=False)

_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


class Credential(RequestBody):
    """A token or a one-time code to sign in with."""

    secret: str  # A token, or the code of a link.


@router.get("/static/{name}")
async def get_asset(name: str, if_none_match: Annotated[str, Header()] = "") -> Response:
    if name not in assets():
        raise HTTPException(404, "there is no such file")
    content, tag = _read(name)
    if if_none_match == tag:
        return Response(status_code=304)
    headers = {"ETag": tag, "Cache-Control": "no-cache"}
    return Response(content, headers=headers, media_type=_TYPES[name.rpartition(".")[2]])


@router.get("/sign-in")
async def show_sign_in(request: Request, writer: TheWriter) -> Response:
    has_provider = writer.core.configuration.identity_provider is not None
    target = request.query_params.get("next") or "/"
    return render(request, "sign_in", has_provider=has_provider, target=target)


@router.post("/sign-in")
async def sign_in(request: Request, credential: Credential) -> Response:
    # Another site cannot set a header, and so cannot sign this browser in as someone else.
    if KEY_HEADER not in request.headers:
        raise ForbiddenError("that did not come from the console's own page")
    sessions: Sessions = request.app.state.sessions
    secret = credential.secret.strip()
    digest = sessions.redeem(secret) or digest_of(secret)
    if not request.app.state.keys.holder_of(digest):
        raise ForbiddenError("that link has been used or has expired, or that token is not valid")
    cookie, key = await sessions.begin(digest, request.scope["cookie"])
    answer = JSONResponse({"key": key})
    is_secure = request.headers.get("origin", "").startswith("https:")
    answer.set_cookie(
        sessions.cookie_name, cookie, LASTS, httponly=True, samesite="lax", secure=is_secure
    )
    return answer


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    sessions: Sessions = request.app.state.sessions
    if cookie := request.scope["cookie"]:
        await sessions.end(cookie)
    answer = JSONResponse({})
    answer.delete_cookie(sessions.cookie_name, httponly=True)
    return answer


@cache
def _read(name: str) -> tuple[bytes, str]:
    content = assets()[name].read_bytes()
    return content, f'"{crc32(content):08x}"'
