"""The server's side of inviting machines, and of removing those that have joined."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from ray.exceptions import RayError

from tidecell.backends.ray.links import GoneError, Link
from tidecell.backends.ray.machines.invitations import invite
from tidecell.backends.ray.machines.member import Member
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.specs import InputError
from tidecell.specs.errors import quote, suggest

_PATIENCE, _LOOK_EVERY = 30.0, 0.1


@dataclass(eq=False, repr=False)
class Roster:
    """The machines of a Ray that Tidecell started."""

    _head: Member
    _address: str
    _links: dict[str, Link]
    _awaited_on: Callable[[str], dict[int, str]]

    def invitation(self, lifetime: float) -> str:
        return invite(self._head, self._address, lifetime)

    async def remove(self, node: str, now: bool) -> None:
        if not (link := self._links.get(node)):
            message = f"no machine named {quote(node)} is running{suggest(node, self._links)}"
            raise RefusedError(Reason("not_found", message))
        try:
            asking = link.try_call("leave", self._awaited_on(node), now)
            refusal = await asyncio.wait_for(asking, _PATIENCE)
        except (GoneError, RayError, TimeoutError):
            raise InputError(f"{node} does not answer; run `tidecell leave` on it") from None
        if refusal:
            raise RefusedError(Reason("in_use", refusal))
        link.has_left = True
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                while not link.is_gone:
                    await asyncio.sleep(_LOOK_EVERY)
