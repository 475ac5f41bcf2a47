"""The document that lets people sign in through OpenID Connect."""

import ssl
from collections.abc import Collection
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tidecell.specs.base import Priority, Spec, TenantName, as_list
from tidecell.specs.errors import quote
from tidecell.specs.fields import Seconds

CALLBACK_PATH = "/sign-in/oidc/callback"
CLIENT_SECRET = "TIDECELL_OIDC_CLIENT_SECRET"
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


def check_secure_url(url: str) -> str:
    parts = urlsplit(url)
    is_local = parts.scheme == "http" and parts.hostname in LOOPBACK_HOSTS
    if not (is_local or (parts.scheme == "https" and parts.hostname)):
        raise ValueError(f"{quote(url)} is not an https:// URL")
    return url


def _check_certificates(text: str) -> str:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (ssl.SSLError, TypeError):
        raise ValueError("give the text of a PEM certificate, from -----BEGIN on") from None
    return text


_Text = Annotated[str, Field(min_length=1, max_length=1024)]
_Url = Annotated[_Text, AfterValidator(check_secure_url)]


class GroupMapping(Spec):
    """What the people of one of the provider's groups are in Tidecell."""

    group: _Text
    role: Literal["viewer", "member", "tenant-admin", "admin"] = "member"
    tenant: TenantName | None = None
    max_priority: Priority | None = None

    @model_validator(mode="after")
    def _check_tenant(self) -> Self:
        if self.role == "admin" and self.tenant:
            raise ValueError("an admin has the whole cluster; for a subtree, use tenant-admin")
        if self.role in ("member", "tenant-admin") and not self.tenant:
            raise ValueError(f"a {self.role} needs a tenant")
        return self


class IdentityProvider(Spec):
    """An OpenID Connect provider, and the role and tenant of each of its groups."""

    kind: Literal["IdentityProvider"] = "IdentityProvider"
    name: Literal["default"] = "default"
    issuer: _Url
    client_id: _Text
    groups: Annotated[tuple[GroupMapping, ...], BeforeValidator(as_list), Field(min_length=1)]
    groups_claim: _Text = "groups"
    scopes: Annotated[tuple[_Text, ...], BeforeValidator(as_list)] | None = None
    redirect_url: _Url | None = None
    ca: Annotated[str, Field(min_length=1), AfterValidator(_check_certificates)] | None = None
    session: Annotated[Seconds, Field(gt=0)] = 12 * 3600.0

    @model_validator(mode="after")
    def _check_redirect(self) -> Self:
        if self.redirect_url and urlsplit(self.redirect_url).path != CALLBACK_PATH:
            raise ValueError(f"redirect_url must be this server's address and {CALLBACK_PATH}")
        return self

    @classmethod
    def _hint_for(cls, key: str) -> str:
        if "secret" in key.lower():
            return f"; the client's secret goes in the server's variable {CLIENT_SECRET}"
        return super()._hint_for(key)

    def mapping_for(self, groups: Collection[str]) -> GroupMapping | None:
        """The highest role wins, so that a wide group cannot hide a narrow one. Then the first."""
        ranks = ("admin", "tenant-admin", "member", "viewer")
        own = (each for each in self.groups if each.group in groups)
        return min(own, key=lambda each: ranks.index(each.role), default=None)
