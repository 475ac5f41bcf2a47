"""The writer's steps for users and their tokens."""

import pwd
import secrets
from dataclasses import replace
from hashlib import sha256
from math import inf

from tidecell.messages.access import OWNER, Access, Token, User, UserRole
from tidecell.messages.inputs import Apply
from tidecell.messages.reasons import ForbiddenError, Reason, RefusedError
from tidecell.server.batch import Batch
from tidecell.specs import InputError, Tenant
from tidecell.specs.base import DEFAULT_TENANT, MAX_TENANT_DEPTH
from tidecell.specs.errors import quote, suggest

_MOST_TOKENS = 200  # For each user.


def digest_of(token: str) -> str:
    return sha256(token.encode(errors="replace")).hexdigest()


def bearer_of(digest: str, access: Access, now: float) -> User | None:
    token = access.tokens.get(digest)
    return access.users.get(token.user) if token and _is_live(token, now) else None


def manages(manager: User, user: User) -> bool:
    """Whoever could issue a token for someone has all that someone's rights."""
    if manager.role is UserRole.ADMIN:
        return True
    is_within = bool(user.tenant) and manager.covers(user.tenant)
    is_lesser = user.max_priority >= manager.max_priority and not user.account
    return manager.role is UserRole.TENANT_ADMIN and is_within and is_lesser


def find_user(access: Access, name: str, asker: User) -> User:
    seen = {n: user for n, user in access.users.items() if user == asker or manages(asker, user)}
    if name not in seen:
        message = f"there is no user {quote(name)}{suggest(name, seen)}"
        raise RefusedError(Reason("not_found", message))
    return seen[name]


def put_user(batch: Batch, user: User, manager: User) -> list[str]:
    """Returns the users who lost a token by it."""
    users = batch.access.users
    if not all(manages(manager, each) for each in (user, users.get(user.name, user))):
        raise ForbiddenError(
            f"{manager.name} manages only users within {manager.tenant} who have no account "
            f"and no priority above {manager.max_priority}"
        )
    if user.role is UserRole.ADMIN and user.tenant:
        raise InputError("an admin has the whole cluster; for a subtree, the role is tenant-admin")
    if user.role in (UserRole.MEMBER, UserRole.TENANT_ADMIN) and not user.tenant:
        raise InputError(f"a {user.role} needs a tenant")
    if user.tenant.count("/") >= MAX_TENANT_DEPTH:
        raise InputError(f"{user.tenant} would be over {MAX_TENANT_DEPTH} deep; name a tenant")
    if user.account:
        _check_account(user, batch.access)
    configuration = batch.configuration
    if user.tenant and user.tenant not in configuration.tenant_names():
        batch.accept(Apply(configuration=configuration.applying([Tenant(name=user.tenant)])))
    tokens = batch.access.tokens
    if (old := users.get(user.name)) and _changes_hands(old, user, batch.access):
        tokens = {key: each for key, each in tokens.items() if each.user != user.name}
    return _set_access(batch, users | {user.name: user}, tokens)


def check_personal(batch: Batch, user: User) -> None:
    """A name that happens to be a team's must not make its bearer a member of that team."""
    others = (each.tenant for each in batch.access.users.values() if each.name != user.name)
    beneath = (each.name for each in batch.configuration.tenants if each.name != user.tenant)
    if user.tenant == DEFAULT_TENANT or any(map(user.covers, (*others, *beneath))):
        raise InputError(f"the tenant {user.tenant} is shared; name it or another for {user.name}")


def remove_user(batch: Batch, name: str, manager: User) -> list[str]:
    """Their work goes on, and their tenant stays. Returns the others who lost a token by it."""
    if not manages(manager, find_user(batch.access, name, manager)):
        raise ForbiddenError(f"{manager.name} may not remove {name}")
    users = {each: user for each, user in batch.access.users.items() if each != name}
    tokens = {key: each for key, each in batch.access.tokens.items() if each.user != name}
    return _set_access(batch, users, tokens)


def issue_token(
    batch: Batch, user: User, lifetime: float | None, parent: Token | None = None
) -> tuple[str, Token]:
    """`parent` is the token that asks for it, if a user's does."""
    if user is OWNER:
        raise InputError("the state folder's token is no user's; name a user")
    tokens = {key: each for key, each in batch.access.tokens.items() if _is_live(each, batch.now)}
    if sum(each.user == user.name for each in tokens.values()) >= _MOST_TOKENS:
        raise InputError(f"{user.name} has {_MOST_TOKENS} tokens already; revoke some")
    secret = f"tc_{secrets.token_urlsafe(32)}"
    issuers = tuple(sorted({parent.user, *parent.issuers} - {user.name})) if parent else ()
    expires_at = lifetime and batch.now + lifetime
    if user.identity:
        # Tidecell learns that someone has left a group only when they sign in.
        if user.identity.expires_at <= batch.now:
            raise InputError(f"{user.name} must first sign in through the identity provider")
        expires_at = min(expires_at or inf, user.identity.expires_at)
    token = Token(secrets.token_hex(4), user.name, batch.now, expires_at, issuers)
    batch.access = replace(batch.access, tokens=tokens | {digest_of(secret): token})
    return secret, token


def tokens_for(access: Access, asker: User, now: float) -> list[Token]:
    live = (each for each in access.tokens.values() if _is_live(each, now))
    return [t for t in live if t.user == asker.name or manages(asker, access.users[t.user])]


def revoke_token(batch: Batch, id_: str, asker: User) -> Token:
    found = next((t for t in tokens_for(batch.access, asker, batch.now) if t.id == id_), None)
    if not found:
        raise RefusedError(Reason("not_found", f"there is no token {quote(id_)}"))
    kept = {key: each for key, each in batch.access.tokens.items() if each is not found}
    batch.access = replace(batch.access, tokens=kept)
    return found


def _set_access(batch: Batch, users: dict[str, User], tokens: dict[str, Token]) -> list[str]:
    """A token lasts only while all its issuers could make it again, as they may have a copy."""
    kept = {
        key: token
        for key, token in tokens.items()
        if all(name in users and manages(users[name], users[token.user]) for name in token.issuers)
    }
    ended = (token for key, token in batch.access.tokens.items() if key not in kept)
    losers = {token.user for token in ended if token.user in users and _is_live(token, batch.now)}
    batch.access = Access(users, kept)
    return sorted(losers)


def _changes_hands(old: User, new: User, access: Access) -> bool:
    """Whether someone who could have taken a token of theirs would gain by it."""
    others = (each for each in access.users.values() if each.name != old.name)
    is_outgrown = any(manages(each, old) and not manages(each, new) for each in others)
    return is_outgrown or old.account not in (None, new.account)


def _is_live(token: Token, now: float) -> bool:
    return token.expires_at is None or now < token.expires_at


def _check_account(user: User, access: Access) -> None:
    try:
        uid = pwd.getpwnam(user.account or "").pw_uid
    except (KeyError, ValueError):
        raise InputError(f"this machine has no account {quote(user.account)}") from None
    if not uid and user.role is not UserRole.ADMIN:
        raise InputError("only an admin's work may run as root")
    for other in access.users.values():
        if other.account == user.account and other.name != user.name:
            raise InputError(f"the account {user.account} is that of the user {other.name}")
