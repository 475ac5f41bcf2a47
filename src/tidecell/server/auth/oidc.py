"""The authorization code flow of OpenID Connect, with PKCE. Authlib speaks the protocol."""

import os
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client.errors import MismatchingIssuerError
from authlib.integrations.starlette_client import OAuth
from joserfc.errors import JoseError

from tidecell.server.auth.users import digest_of
from tidecell.specs import IdentityProvider, InputError
from tidecell.specs.identity import CLIENT_SECRET, check_secure_url

_ENDPOINTS = ("authorization_endpoint", "token_endpoint", "jwks_uri")
_NAME_CLAIMS = ("preferred_username", "email", "sub")


class Person(NamedTuple):
    """What the provider says of whoever has signed in."""

    subject: str
    names: list[str]  # The best first.
    groups: list[str]


class RelyingParty:
    """Each sign-in has one secret, which its browser keeps. The state and nonce derive from it.

    One is made for each request, so a key that the provider has withdrawn is never trusted.
    """

    def __init__(self, provider: IdentityProvider) -> None:
        self.provider = provider
        tls = _trusting(provider.ca)
        self._client: Any = OAuth().register(
            "provider",
            client_id=provider.client_id,
            client_secret=os.environ.get(CLIENT_SECRET, "").strip() or None,
            server_metadata_url=f"{provider.issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={"code_challenge_method": "S256", "verify": tls, "timeout": 10},
        )

    @staticmethod
    def state_of(secret: str) -> str:
        return digest_of(f"state {secret}")[:32]

    async def authorization_url(self, redirect_url: str, secret: str) -> str:
        async with self._discovered() as metadata:
            # Dex and Okta give groups only for this scope, and others refuse a scope they lack.
            wanted = ["profile", "email"]
            wanted += ["groups"] * ("groups" in metadata.get("scopes_supported", ()))
            scopes = wanted if self.provider.scopes is None else self.provider.scopes
            asked = await self._client.create_authorization_url(
                redirect_url,
                scope=" ".join(dict.fromkeys(("openid", *scopes))),
                state=self.state_of(secret),
                nonce=_nonce_of(secret),
                code_verifier=secret,
            )
            return str(asked["url"])

    async def person(self, redirect_url: str, secret: str, code: str) -> Person:
        client, provider = self._client, self.provider
        async with self._discovered() as metadata:
            token = await client.fetch_access_token(redirect_url, code=code, code_verifier=secret)
            audience = {"aud": {"essential": True, "value": provider.client_id}}
            claims = await client.parse_id_token(token, _nonce_of(secret), audience)
            if claims is None:
                raise ValueError("it sent no ID token")
            if provider.groups_claim not in claims and metadata.get("userinfo_endpoint"):
                check_secure_url(metadata["userinfo_endpoint"])
                claims = await client.userinfo(token=token | {"userinfo": claims}) | claims
        groups = claims.get(provider.groups_claim)
        if provider.groups_claim == "email" and claims.get("email_verified") not in (True, "true"):
            raise InputError("your identity provider has not verified your email address")
        return Person(
            str(claims["sub"]),
            [str(claims[each]) for each in _NAME_CLAIMS if claims.get(each)],
            [str(each) for each in (groups if isinstance(groups, list) else [groups]) if each],
        )

    @asynccontextmanager
    async def _discovered(self) -> AsyncIterator[dict[str, Any]]:
        issuer = self.provider.issuer
        try:
            metadata = await self._client.load_server_metadata()
            for each in _ENDPOINTS:
                check_secure_url(str(metadata.get(each)))
            methods = metadata.get("token_endpoint_auth_methods_supported") or []
            if self._client.client_secret and methods and "client_secret_basic" not in methods:
                self._client.client_kwargs["token_endpoint_auth_method"] = "client_secret_post"
            yield metadata
        except MismatchingIssuerError:
            raise InputError(f"the discovery document of {issuer} names another issuer") from None
        except (httpx2.HTTPError, AuthlibBaseError, JoseError, ValueError, TypeError) as error:
            cause = str(error).partition("\n")[0].rstrip(": ") or "it did not answer"
            raise InputError(f"cannot sign in through {issuer}: {cause}") from None


@lru_cache(maxsize=1)
def _trusting(ca: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cadata=ca)


def _nonce_of(secret: str) -> str:
    return digest_of(f"nonce {secret}")
