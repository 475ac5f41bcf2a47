"""One user's stay in one replica: counted, audited, and ended when their right to it ends."""

import resource
import shlex
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from starlette.websockets import WebSocket

from tidecell.messages.access import User
from tidecell.messages.tunnels import Destination, Exec, TunnelError
from tidecell.server.auth.audit import Done
from tidecell.server.entering.relay import Relay
from tidecell.server.entering.targets import Target, check_entering
from tidecell.server.writer import UnavailableError, Writer
from tidecell.specs import InputError
from tidecell.store import StoreError

_MOST_IN_A_REPLICA = 256
_FILES_EACH, _SHARE_OF_FILES = 5, 0.5  # The rest is for scheduling.
_AUDIT_PORT_EVERY = 600.0  # A browser makes many connections.
_LONGEST_DETAIL = 10_000


class Visits:
    """All the tunnels that are open."""

    def __init__(self) -> None:
        self.audited_at: dict[tuple[str, str, int], float] = {}  # By user, attempt and port.
        self._in_attempt, self._of_user = Counter[str](), Counter[str]()

    @contextmanager
    def counting(self, user: str, target: Target) -> Iterator[None]:
        attempt, files = target.replica.attempt, resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if self._in_attempt[attempt] >= _MOST_IN_A_REPLICA:
            raise InputError(f"{target} already has {_MOST_IN_A_REPLICA} commands and connections")
        # A user may hold as many as are still free, so there is always some room for the next.
        free = int(files * _SHARE_OF_FILES) // _FILES_EACH - self._of_user.total()
        if self._of_user[user] >= free:
            raise InputError(
                f"you have {self._of_user[user]} commands and connections in jobs, and the "
                f"server's limit of {files:,} open files allows no more"
            )
        self._in_attempt[attempt] += 1
        self._of_user[user] += 1
        try:
            yield
        finally:
            self._in_attempt -= Counter([attempt])
            self._of_user -= Counter([user])


@dataclass(slots=True)
class Visit:
    """A request to enter, which has been allowed."""

    writer: Writer
    visits: Visits
    user: str
    holder: Callable[[], User | None]  # Whom the request's token now stands for.
    target: Target

    async def carry(self, socket: WebSocket, destination: Destination) -> dict[str, Any]:
        """Returns the last message."""
        target = self.target
        with self.visits.counting(self.user, target):
            self._recheck()
            await self._audit(destination)
            try:
                tunnel = await self.writer.backend.open_tunnel(target.replica, destination)
            except TunnelError as error:
                raise InputError(f"{target} cannot be reached: {error}") from None
            try:
                await socket.send_json({"started": target.place()})
                code = await Relay(socket, tunnel, self._recheck).run()
            except TunnelError as error:
                raise TunnelError(f"the connection to {target} broke: {error}") from None
            finally:
                await tunnel.close()
        return {"exit_code": code}

    def _recheck(self) -> None:
        with suppress(UnavailableError):  # The core is being rebuilt, and the token was checked.
            check_entering(self.holder(), self.target.record, self.writer)

    async def _audit(self, destination: Destination) -> None:
        """It is stored first, so that nobody gets in unseen."""
        replica, now, seen = self.target.replica, time.monotonic(), self.visits.audited_at
        for old in [key for key, at in seen.items() if at < now - _AUDIT_PORT_EVERY]:
            del seen[old]
        if isinstance(destination, Exec):
            key, what = None, shlex.join(destination.command)
        elif (key := (self.user, replica.attempt, destination)) in seen:
            return
        else:
            what = f"port {destination}"
        detail = f"{self.target} on {replica.node}: {what}"
        if (excess := len(detail) - _LONGEST_DETAIL) > 0:
            detail = f"{detail[:_LONGEST_DETAIL]} (and {excess:,} more characters)"
        try:
            await self.writer.perform(lambda _: Done(detail))
        except (StoreError, UnavailableError) as error:
            raise TunnelError(f"the audit log cannot be written: {error}") from None
        if key:
            seen[key] = now
