"""The writer's steps for the users who come from the identity provider."""

import re
from collections.abc import Sequence
from dataclasses import replace

from tidecell.messages.access import OWNER, Access, Identity, User, UserRole, usual_priority
from tidecell.messages.reasons import ForbiddenError
from tidecell.server.auth import users
from tidecell.server.batch import Batch
from tidecell.specs import IdentityProvider
from tidecell.specs.base import is_name


def user_for(
    provider: IdentityProvider,
    subject: str,
    names: Sequence[str],
    groups: Sequence[str],
    access: Access,
) -> User:
    """Only the subject says who it is, since people can often choose their names and addresses."""
    mapped = tuple(sorted({each.group for each in provider.groups}.intersection(groups)))
    identity = Identity(provider.issuer, subject, mapped)
    for user in access.users.values():
        if user.identity and user.identity.is_of(identity):
            return replace(user, identity=identity)
    spelled = (re.sub(r"[^A-Za-z0-9.-]+", "_", name).strip("_.-")[:100] for name in names)
    name = next(filter(is_name, spelled), "user")
    if name in access.users:
        name = f"{name}-{users.digest_of(f'{provider.issuer} {subject}')[:8]}"
    return User(name, UserRole.VIEWER, identity=identity)


def sign_in(batch: Batch, provider: IdentityProvider, user: User) -> str | None:
    """Returns a new token. Someone who is in no mapped group gets none, and loses any others."""
    assert user.identity
    known = batch.access.users.get(user.name)
    is_another = known and not (known.identity and known.identity.is_of(user.identity))
    if is_another or provider != batch.configuration.identity_provider:
        raise ForbiddenError("something changed while you were signing in; try again")
    if not (mapped := _mapped(user, provider)):
        if known:
            _sign_out(batch, {user.name})
        return None
    identity = replace(user.identity, expires_at=batch.now + provider.session)
    user = replace(mapped, account=known.account if known else None, identity=identity)
    users.put_user(batch, user, OWNER)
    return users.issue_token(batch, user, None)[0]


def follow_provider(batch: Batch) -> None:
    """After a change to the provider's document, those whose rights it changes sign in again."""
    provider = batch.configuration.identity_provider
    own = (user for user in batch.access.users.values() if user.identity)
    if changed := {user.name for user in own if _mapped(user, provider) != user}:
        _sign_out(batch, changed)


def _mapped(user: User, provider: IdentityProvider | None) -> User | None:
    """With the rights that its groups give it."""
    if not (provider and user.identity and user.identity.issuer == provider.issuer):
        return None
    if not (mapping := provider.mapping_for(user.identity.groups)):
        return None
    role = UserRole(mapping.role)
    most = mapping.max_priority or usual_priority(role)
    return replace(user, role=role, tenant=mapping.tenant or "", max_priority=most)


def _sign_out(batch: Batch, names: set[str]) -> None:
    """The tokens that they made for others end too, as they may have copies."""
    every, tokens = batch.access.users, batch.access.tokens.items()
    ended = {
        name: replace(user, identity=replace(user.identity, expires_at=0.0))
        for name, user in every.items()
        if name in names and user.identity
    }
    kept = {key: each for key, each in tokens if names.isdisjoint((each.user, *each.issuers))}
    batch.access = Access(every | ended, kept)
