"""What many routes take: the writer, and a place in a paged list or a log."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends, Query, Request

from tidecell.messages.access import User
from tidecell.server.api.followers import Followers
from tidecell.server.api.models import DecisionView, Page
from tidecell.server.api.views import decision_view
from tidecell.server.auth.route_roles import TheUser
from tidecell.server.writer import Writer

MAX_PAGE = 1000
T = TypeVar("T")

Cursor = Annotated[int, Query(ge=0, le=2**53, description="`next` of the page before.")]
LogCursor = Annotated[
    int, Query(ge=-(2**53), le=2**53, description="`next`, or else -N for the last N bytes of it.")
]
FollowerKey = Annotated[
    str | None,
    Query(max_length=64, description="Any key of yours, for which unread output is kept."),
]


@dataclass(slots=True)
class _Paging:
    cursor: Cursor = 0
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 200

    def slice_of(self, items: Sequence[T]) -> Page[T]:
        end = self.cursor + self.limit
        return Page(items=list(items[self.cursor : end]), next=end if end < len(items) else None)

    def page_of(self, items: list[T], key: Callable[[T], int | None]) -> Page[T]:
        """For items that were read from the cursor on, one more than the limit."""
        shown = items[: self.limit]
        return Page(items=shown, next=key(shown[-1]) if len(items) > self.limit else None)


async def _writer(request: Request) -> Writer:
    writer: Writer = request.app.state.writer
    return writer


async def _followers(request: Request) -> Followers:
    followers: Followers = request.app.state.followers
    return followers


def follower_named(user: User, key: str) -> str:
    return f"{user.name} {key}"


async def _follower(user: TheUser, follower: FollowerKey = None) -> str | None:
    return follower_named(user, follower) if follower else None


TheFollowers = Annotated[Followers, Depends(_followers)]
TheFollower = Annotated[str | None, Depends(_follower)]
Paging = Annotated[_Paging, Depends()]
TheWriter = Annotated[Writer, Depends(_writer)]


def decisions_page(
    writer: Writer, workload: int | None, paging: Paging, scope: str = ""
) -> Page[DecisionView]:
    story = writer.store.story(workload, paging.cursor, paging.limit + 1, scope)
    return paging.page_of([decision_view(*each) for each in story], lambda view: view.id)
