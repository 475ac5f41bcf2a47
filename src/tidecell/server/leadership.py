"""Waiting to lead, and holding the database's lease from then on."""

import asyncio
import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tidecell.backends.leader_guard import LeaderGuard, uptime
from tidecell.server.clock import boot_id
from tidecell.specs import InputError
from tidecell.store import DeposedError, StoreError
from tidecell.store.lease import LEASE_LASTS, Holding, Lease

_RENEW_EVERY, _LOOK_EVERY = 1.0, 0.25
_MARGIN = 1.5  # For what was sent to the platform to arrive.
# After the database was away, or its clock has jumped, the leader has this long to renew.
_SILENCE = 3.0
_STUCK_AFTER = 120.0  # Far longer than any batch takes.

_log = logging.getLogger(__name__)


class Leadership:
    """This server's part in the election."""

    def __init__(self, lease: Lease, folder: Path, leader_guard: LeaderGuard) -> None:
        self._lease = lease
        self._leader_guard = leader_guard
        # This server has the folder's lock, so an earlier one with the same seat is dead.
        status = folder.stat()
        self._seat = f"{boot_id()} {status.st_dev} {status.st_ino}"
        self._leaving = threading.Event()
        self._fault = ""

    async def win(self, stand_by: Callable[[], None] | None) -> None:
        """`stand_by` is called if another leads. Without it, that raises InputError."""
        seen: Holding | None = None
        since, has_told = 0.0, False
        while True:
            try:
                holding, is_over = await asyncio.to_thread(self._lease.look)
                seen, since = holding, since if holding == seen else uptime()
                is_left = holding.renewed_at is None or holding.seat == self._seat
                is_dead = is_over and (not stand_by or uptime() > since + _SILENCE)
                if (is_left or is_dead) and await asyncio.to_thread(self._take, holding):
                    break
                if not stand_by:
                    raise InputError(f"a server on {holding.host} is already using that database")
                if not has_told:
                    has_told = True
                    _log.info("standing by, while the server on %s leads", holding.host)
                    stand_by()
                self._note("")
            except StoreError as error:
                seen = None
                self._note(str(error))
            await asyncio.sleep(_LOOK_EVERY)
        if has_told:
            _log.info("taking over from the server on %s", holding.host)

    def keep(self, deposed: Callable[[], object]) -> None:
        """From a thread, so that a long batch does not cost the lease. A stuck one does."""
        loop, turned = asyncio.get_running_loop(), threading.Event()

        def renew() -> None:
            turned_at = time.monotonic()
            while not self._leaving.wait(_RENEW_EVERY):
                if turned.is_set():
                    turned.clear()
                    turned_at = time.monotonic()
                if time.monotonic() > turned_at + _STUCK_AFTER:
                    self._note("the server is stuck, and lets its lease run out")
                    continue
                loop.call_soon_threadsafe(turned.set)
                asked_at = uptime()
                try:
                    self._lease.renew()
                except DeposedError:
                    self._leader_guard.until = 0.0
                    with suppress(RuntimeError):  # The loop has closed.
                        loop.call_soon_threadsafe(deposed)
                    return
                except StoreError as error:
                    self._note(str(error))
                except Exception as error:
                    self._note(f"cannot renew the lease: {error!r}")
                else:
                    self._extend(asked_at)
                    self._note("")

        self._renewing = threading.Thread(target=renew, daemon=True)
        self._renewing.start()

    def give_up(self) -> None:
        """So that a standby need not wait."""
        self._leaving.set()
        self._renewing.join(LEASE_LASTS)
        self._leader_guard.until = 0.0
        with suppress(StoreError):
            self._lease.give_up()

    def _take(self, holding: Holding) -> bool:
        asked_at = uptime()
        if is_taken := self._lease.take(holding, socket.gethostname(), self._seat):
            self._leader_guard.term = self._lease.term
            self._leader_guard.previous_term = holding.term
            self._extend(asked_at)
        return is_taken

    def _extend(self, asked_at: float) -> None:
        self._leader_guard.until = asked_at + LEASE_LASTS - _MARGIN

    def _note(self, fault: str) -> None:
        if fault and not self._fault:
            _log.error("alert: %s; trying again", fault)
        elif self._fault and not fault:
            _log.info("the database answers again")
        self._fault = fault
