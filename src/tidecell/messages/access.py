"""Who may do what, and the record of who did."""

from dataclasses import dataclass, field
from enum import StrEnum

from tidecell.specs.base import Priority
from tidecell.specs.tenants import is_within


class UserRole(StrEnum):
    """Each may do all that those before it may."""

    VIEWER = "viewer"
    MEMBER = "member"
    TENANT_ADMIN = "tenant-admin"
    ADMIN = "admin"


def usual_priority(role: UserRole) -> Priority:
    """The highest that such a user has, unless told otherwise."""
    return "P2" if role is UserRole.MEMBER else "P0"


@dataclass(slots=True, frozen=True)
class Identity:
    """Who a user is at the identity provider, as of their last sign-in."""

    issuer: str
    subject: str
    groups: tuple[str, ...]  # Only those that are mapped.
    expires_at: float = 0.0  # No token of theirs outlasts this.

    def is_of(self, other: "Identity") -> bool:
        return (self.issuer, self.subject) == (other.issuer, other.subject)


@dataclass(slots=True, frozen=True)
class User:
    """A person or program, with a role over one part of the tenant tree."""

    name: str
    role: UserRole
    tenant: str = ""  # The top of its subtree; empty for the whole cluster.
    account: str | None = None  # The Unix account that its processes run as.
    max_priority: Priority = "P0"
    identity: Identity | None = None

    def covers(self, tenant: str) -> bool:
        return is_within(tenant, self.tenant)

    def is_at_least(self, role: UserRole) -> bool:
        return list(UserRole).index(self.role) >= list(UserRole).index(role)


# Whoever can read the state folder. No other user can have this name.
OWNER = User("(owner)", UserRole.ADMIN)


@dataclass(slots=True, frozen=True)
class Token:
    """One credential of a user."""

    id: str
    user: str
    created_at: float
    expires_at: float | None
    # The other users who may have a copy: who made it, and who made the token that they used.
    issuers: tuple[str, ...] = ()


@dataclass(slots=True, frozen=True)
class Access:
    """All users and tokens."""

    users: dict[str, User] = field(default_factory=dict)
    tokens: dict[str, Token] = field(default_factory=dict)  # By the SHA-256 of each.


@dataclass(slots=True, frozen=True)
class Deed:
    """One entry of the audit log."""

    time: float
    user: str
    action: str
    target: str
    detail: str = ""
