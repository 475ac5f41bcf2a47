"""The routes for users, their tokens, and the audit log."""

import pwd
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Annotated, TypeVar

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from tidecell.messages.access import OWNER, Token, User, UserRole, usual_priority
from tidecell.messages.reasons import ForbiddenError
from tidecell.server.api.models import Page, RequestBody
from tidecell.server.api.parameters import Paging, TheWriter
from tidecell.server.auth import users
from tidecell.server.auth.route_roles import TheUser
from tidecell.server.batch import Batch
from tidecell.specs import InputError
from tidecell.specs.base import Name, Priority, TenantName
from tidecell.specs.fields import Seconds

router = APIRouter(tags=["access"])

T = TypeVar("T")


class UserRequest(RequestBody):
    """A user to add or change."""

    role: UserRole = UserRole.MEMBER
    tenant: TenantName | None = Field(
        None, description="By default, a member gets one of their name."
    )
    account: Annotated[str, Field(max_length=256)] | None = Field(
        None,
        description="By default the Unix account of their name, if there is one. Empty is none.",
    )
    max_priority: Priority | None = Field(None, description="By default P2 for a member, else P0.")


class UserView(BaseModel):
    """A user and their role."""

    name: str
    role: UserRole
    tenant: str = Field(description="Empty for the whole cluster.")
    account: str | None
    max_priority: Priority

    @property
    def audited(self) -> str:
        return ", ".join(f"{key} {value}" for key, value in self if value)


class ChangedUser(UserView):
    """A user, and the tokens that the change revoked."""

    revoked: list[str] = Field(description="The users who lost a token by this change.")


class SelfView(UserView):
    """The user who is asking, and the token that they used."""

    token: str | None = Field(description="The id of the token that asked.")


class TokenRequest(RequestBody):
    """A token to make."""

    user: Name | None = Field(None, description="By default, whoever asks.")
    expires: Annotated[Seconds, Field(gt=0)] | None = Field(None, description="From now.")


class TokenView(BaseModel):
    """A token, without its secret."""

    id: str
    user: str
    created_at: float
    expires_at: float | None

    @property
    def audited(self) -> str:
        return f"token {self.id} of {self.user}"


class NewToken(TokenView):
    """A token with its secret, which is shown only once."""

    token: str = Field(description="It is never shown again.")


class LinkView(BaseModel):
    """A link that signs a browser in to the console."""

    path: str
    local_url: str = Field(description="The server's address on its own machine.")


class DeedView(BaseModel):
    """One entry of the audit log."""

    id: int
    time: float
    user: str
    action: str
    target: str
    detail: str


@router.get("/self")
async def get_self(user: TheUser, request: Request) -> SelfView:
    token = _token_of(request)
    return SelfView(**asdict(user), token=token.id if token else None)


@router.get("/users")
async def list_users(writer: TheWriter, user: TheUser, paging: Paging) -> Page[UserView]:
    every = (each for _, each in sorted(writer.access.users.items()))
    return paging.slice_of([UserView(**asdict(u)) for u in every if user.covers(u.tenant)])


@router.put("/users/{name}")
async def put_user(user: TheUser, name: Name, asked: UserRequest, request: Request) -> ChangedUser:
    """Add a user, or replace what is known of one. Their tenant is declared if it is new."""
    is_member, account = asked.role is UserRole.MEMBER, asked.account
    if account is None and user.role is UserRole.ADMIN:
        with suppress(KeyError):
            account = pwd.getpwnam(name).pw_name
    own = "/".join(filter(None, (user.tenant, name))) if is_member else user.tenant
    most = asked.max_priority or max(usual_priority(asked.role), user.max_priority)
    new = User(name, asked.role, asked.tenant or own, account or None, most)

    def step(batch: Batch) -> ChangedUser:
        old, put = batch.access.users.get(name), new
        if old and old.identity and users.manages(user, old):
            if asked.model_dump(exclude_unset=True, exclude_none=True).keys() - {"account"}:
                raise InputError(
                    f"{name} has the rights of their groups; only an account can be set"
                )
            put = replace(old, account=new.account)
        elif is_member and not asked.tenant:
            users.check_personal(batch, new)
        return ChangedUser(**asdict(put), revoked=users.put_user(batch, put, user))

    return await _change_access(request, step)


@router.delete("/users/{name}")
async def delete_user(user: TheUser, name: str, request: Request) -> ChangedUser:
    """Their tokens go too, and those that they made for others. Their work goes on."""

    def step(batch: Batch) -> ChangedUser:
        found = users.find_user(batch.access, name, user)
        return ChangedUser(**asdict(found), revoked=users.remove_user(batch, name, user))

    return await _change_access(request, step)


@router.get("/tokens")
async def list_tokens(writer: TheWriter, user: TheUser, paging: Paging) -> Page[TokenView]:
    found = users.tokens_for(writer.access, user, time.time())
    return paging.slice_of([TokenView(**asdict(each)) for each in found])


@router.post("/tokens")
async def create_token(user: TheUser, asked: TokenRequest, request: Request) -> NewToken:
    """One that is made with a token that expires lasts no longer than that."""

    def step(batch: Batch) -> NewToken:
        parent = batch.access.tokens.get(request.scope["digest"])
        if user is not OWNER and not (parent and batch.access.users[parent.user] == user):
            raise ForbiddenError(f"the rights of {user.name} changed while this request waited")
        holder = users.find_user(batch.access, asked.user, user) if asked.user else user
        left = parent.expires_at - batch.now if parent and parent.expires_at else None
        lifetime = min(filter(None, (asked.expires, left)), default=None)
        secret, token = users.issue_token(batch, holder, lifetime, parent)
        return NewToken(**asdict(token), token=secret)

    return await _change_access(request, step)


@router.delete("/tokens/{token}")
async def revoke_token(user: TheUser, token: str, request: Request) -> TokenView:
    return await _change_access(
        request, lambda batch: TokenView(**asdict(users.revoke_token(batch, token, user)))
    )


@router.post("/console-links")
async def create_link(request: Request) -> LinkView:
    """It signs one browser in as whoever asks, and lasts a day or until the server stops."""
    sessions = request.app.state.sessions
    return LinkView(path=sessions.link_for(request.scope["digest"]), local_url=sessions.local_url)


@router.get("/audit")
def list_audit(writer: TheWriter, paging: Paging) -> Page[DeedView]:
    """Every change that anyone has asked for, oldest first."""
    found = writer.store.deeds(paging.cursor, paging.limit + 1)
    return paging.page_of([DeedView(id=id_, **asdict(d)) for id_, d in found], lambda d: d.id)


async def _change_access(request: Request, step: Callable[[Batch], T]) -> T:
    """The change holds at the gateway too, by the time that its asker is answered."""
    result: T = await request.app.state.writer.perform(step)
    await request.app.state.serving.await_tokens()
    return result


def _token_of(request: Request) -> Token | None:
    found: Token | None = request.app.state.writer.access.tokens.get(request.scope["digest"])
    return found
