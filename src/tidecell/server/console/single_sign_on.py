"""The pages that send a browser to the identity provider, and that take it back."""

import secrets
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote as escape
from urllib.parse import unquote, urlencode

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import RedirectResponse

from tidecell.messages.reasons import ForbiddenError
from tidecell.server.api.parameters import TheWriter
from tidecell.server.auth import identities
from tidecell.server.auth.audit import ACTOR
from tidecell.server.auth.users import digest_of
from tidecell.server.console.rendering import render
from tidecell.specs.errors import quote
from tidecell.specs.identity import CALLBACK_PATH, LOOPBACK_HOSTS

if TYPE_CHECKING:
    from tidecell.server.auth.oidc import RelyingParty

router = APIRouter(include_in_schema=False)

_COOKIE = "tidecell-oidc-"  # The state follows it, so that two tabs can sign in at once.
_LASTS = 900
_LONGEST_TARGET = 1500  # A cookie holds 4 KiB.


@router.get("/sign-in/oidc")
async def begin_oidc(
    request: Request, target: Annotated[str, Query(alias="next")] = ""
) -> Response:
    """It ends at the page `next`. With none, it shows a token for `tidecell login`."""
    party, secret = _party_of(request), secrets.token_urlsafe(48)
    back = _redirect_url(request, party)
    answer = RedirectResponse(await party.authorization_url(back, secret), 303)
    kept = escape(target, safe="")
    answer.set_cookie(
        _COOKIE + party.state_of(secret),
        f"{secret}.{kept if len(kept) <= _LONGEST_TARGET else '%2F'}",
        _LASTS,
        path=CALLBACK_PATH,
        secure=back.startswith("https:"),
        httponly=True,
    )
    return answer


@router.get(CALLBACK_PATH)
async def finish_oidc(
    request: Request, writer: TheWriter, state: str = "", code: str = ""
) -> Response:
    party, told = _party_of(request), request.query_params
    secret, _, target = request.cookies.get(_COOKIE + state, "").partition(".")
    if not secret or state != party.state_of(secret):
        message = "that sign-in is over, or began in another browser or at another address"
        raise ForbiddenError(f"{message}; sign in again")
    if not code:
        why = (told.get("error_description") or told.get("error") or "it sent no code")[:500]
        raise ForbiddenError(f"your identity provider did not sign you in: {why}")
    provider = party.provider
    person = await party.person(_redirect_url(request, party), secret, code)
    user = identities.user_for(provider, *person, writer.access)
    ACTOR.set((user.name, "sign_in", provider.issuer))
    token = await writer.perform(lambda batch: identities.sign_in(batch, provider, user))
    await request.app.state.serving.await_tokens()
    if not token:
        own = ", ".join(map(quote, person.groups[:20])) or "none"
        raise ForbiddenError(
            f"no group of yours may use this cluster. By the claim {provider.groups_claim}, "
            f"your groups are: {own}"
        )
    answer: Response
    if target:
        page, _, link = request.app.state.sessions.link_for(digest_of(token)).partition("#")
        answer = RedirectResponse(f"{page}?{urlencode({'next': unquote(target)})}#{link}", 303)
    else:
        answer = render(request, "token", name=user.name, token=token, lasts=provider.session)
    answer.delete_cookie(_COOKIE + state, CALLBACK_PATH)
    return answer


def _party_of(request: Request) -> "RelyingParty":
    if not (provider := request.app.state.writer.core.configuration.identity_provider):
        raise HTTPException(404, "this server has no IdentityProvider; sign in with a token")
    # Authlib takes long to import, and most servers never need it.
    from tidecell.server.auth.oidc import RelyingParty

    return RelyingParty(provider)


def _redirect_url(request: Request, party: "RelyingParty") -> str:
    """Beyond loopback the server has TLS, either its own or a proxy's."""
    url = request.url
    scheme = url.scheme if url.hostname in LOOPBACK_HOSTS else "https"
    return party.provider.redirect_url or f"{scheme}://{url.netloc}{CALLBACK_PATH}"
