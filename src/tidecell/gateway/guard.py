"""Who may call a service, and keeping Tidecell's credentials from its replicas."""

import re
import time
from collections.abc import Mapping
from hashlib import sha256
from typing import NamedTuple

from aiohttp import hdrs
from multidict import CIMultiDict

from tidecell.messages.traffic import TOKEN_HEADER, Caller, Route
from tidecell.specs.tenants import is_within

_ISSUED = re.compile(r"tc_[\w-]{43}")  # Any user's token, also one that has not been heard of.
_CONSOLE_COOKIE = "tidecell-"


class Refusal(NamedTuple):
    status: int  # HTTP's.
    text: str


class Guard:
    """It decides from the tokens that the server last sent, so it works while that is down."""

    def __init__(self, asks_for_tokens: bool) -> None:
        self._callers: dict[str, Caller] = {}
        self._asks_for_tokens = asks_for_tokens

    def follow(self, callers: dict[str, Caller], owners_token: str) -> None:
        """The state folder's token is no user's, and may call every service."""
        owner = {_digest_of(owners_token): Caller("", None)} if owners_token else {}
        self._callers = callers | owner

    def can_guard(self, route: Route) -> bool:
        return route.carries_tokens or route.public or not self._asks_for_tokens

    def refusal(self, headers: Mapping[str, str], route: Route) -> Refusal | None:
        """A refusal does not name the service, since its reader may not see that."""
        if route.public or not self._asks_for_tokens:
            return None
        token = headers.get(TOKEN_HEADER) or _bearer_in(headers.get(hdrs.AUTHORIZATION, ""))
        caller = self._callers.get(_digest_of(token)) if token else None
        if not caller or (caller.expires_at and caller.expires_at <= time.time()):
            text = (
                "the token is missing, wrong, expired or revoked. Send one as `Authorization: "
                f"Bearer TOKEN` or `{TOKEN_HEADER}: TOKEN`, or give the service `public: true`"
            )
            return Refusal(401, text)
        if not is_within(route.name.rpartition("/")[0], caller.tenant):
            return Refusal(403, "this is another tenant's service")
        return None

    def remove_credentials(self, headers: CIMultiDict[str]) -> None:
        """With one of them, a replica could act as its caller. The service's own ones stay."""
        headers.popall(TOKEN_HEADER, None)
        for value in headers.popall(hdrs.AUTHORIZATION, ()):
            token = _bearer_in(value)
            if not (_ISSUED.fullmatch(token) or _digest_of(token) in self._callers):
                headers.add(hdrs.AUTHORIZATION, value)
        # A browser sends the console's cookie to every port of the server's host.
        for value in headers.popall(hdrs.COOKIE, ()):
            kept = [c for c in value.split(";") if not c.lstrip().startswith(_CONSOLE_COOKIE)]
            if kept:
                headers.add(hdrs.COOKIE, ";".join(kept).strip(" \t"))


def _bearer_in(authorization: str) -> str:
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _digest_of(token: str) -> str:
    return sha256(token.encode(errors="replace")).hexdigest()
