"""The connections to one service's replicas."""

import asyncio
from collections import defaultdict
from collections.abc import Callable

from tidecell.gateway.balancer import Target
from tidecell.gateway.frontend import CONNECT_PATIENCE
from tidecell.gateway.http2.link import Link
from tidecell.messages.traffic import host_and_port


class Pool:
    """Calls share a connection, up to the replica's limit on streams."""

    def __init__(self) -> None:
        self._links: dict[Target, list[Link]] = {}
        self._connecting: defaultdict[Target, asyncio.Lock] = defaultdict(asyncio.Lock)

    def keep_only(self, is_wanted: Callable[[Target], bool]) -> None:
        """The connections to the others close once their streams have ended."""
        for target in [each for each in self._connecting if not is_wanted(each)]:
            del self._connecting[target]
        for target, links in self._links.items():
            for link in () if is_wanted(target) else links:
                link.retire()

    def with_room(self, target: Target) -> Link | None:
        for link in self._links.get(target, ()):
            if link.has_room:
                return link
        return None

    async def connect(self, target: Target) -> Link:
        """One with room, which another call may just have opened. Raises OSError."""

        def lost(link: Link) -> None:
            if link in (links := self._links.get(target, [])):
                links.remove(link)
            if not links:
                self._links.pop(target, None)

        async with asyncio.timeout(CONNECT_PATIENCE), self._connecting[target]:
            if link := self.with_room(target):
                return link
            address = host_and_port(target.address)
            _, link = await asyncio.get_running_loop().create_connection(
                lambda: Link(lost), *address
            )
            try:
                await link.settled.wait()
                if not link.has_room:
                    raise ConnectionError("it takes no call")
            except BaseException:
                link.abort()
                raise
            self._links.setdefault(target, []).append(link)
            return link
