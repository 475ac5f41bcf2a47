"""The Lease that keeps a second server off the cluster, where both would bind the same pods.

As in client-go's leader election, another's Lease is over once this server has seen it unchanged
for its duration, so no two clocks are compared. That wait is skipped where the holder is known to
have stopped: it is the run before this one in the same state folder, or on the same database.
"""

import asyncio
import logging
import socket
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from secrets import token_hex
from typing import Any

import msgspec

from tidecell.backends.kubernetes.client.api import Api, ApiError, UnreachableError
from tidecell.backends.kubernetes.vocabulary import HOME, SCHEDULER
from tidecell.backends.leader_guard import LeaderGuard, uptime
from tidecell.specs import InputError

_LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{HOME}/leases"
_TITLE = f"the Lease {HOME}/{SCHEDULER}"
_DURATION, _RENEW_EVERY, _LOOK_EVERY = 15, 2.0, 0.25
_RENEW_DEADLINE = 10.0  # The rest of the duration is for what was sent to arrive.
_TO_GIVE_UP = 2.0

_Lease = dict[str, Any]

_log = logging.getLogger(__name__)


class ClusterLease:
    """This server's hold on the Lease."""

    def __init__(self, api: Api, leader_guard: LeaderGuard, folder: Path, identity: str) -> None:
        """`api` must not wait for that guard, since only this can renew it."""
        self._api = api
        self._leader_guard = leader_guard
        self._file = folder / "lease"
        self._identity = identity
        self._holder = ""
        self._held: _Lease | None = None  # As this server last wrote it.
        self._renewing: asyncio.Task[None] | None = None

    async def take(self) -> None:
        """Keeps it until `give_up`. Raises InputError if a server that is alive holds it."""
        run = f"{self._identity}-{self._leader_guard.term or token_hex(4)}"
        self._holder = f"{socket.gethostname()}_{run}"
        try:
            while not await self._write(await self._await_free()):
                await asyncio.sleep(_LOOK_EVERY)
        except UnreachableError as error:
            raise InputError(f"cannot read the cluster at {self._api.url}: {error}") from None
        except ApiError as error:
            advice = "; is deploy/rbac.yaml of this version applied?" * (error.code in (403, 404))
            raise InputError(f"cannot take {_TITLE} at {self._api.url}: {error}{advice}") from None
        with suppress(OSError):  # Without it, the next start only waits for the Lease to run out.
            self._file.write_text(self._note_of(run))
        self._renewing = asyncio.create_task(self._keep())

    async def give_up(self) -> None:
        """So that the next server need not wait."""
        self._leader_guard.lease_until = 0.0
        if self._renewing:
            self._renewing.cancel()
            await asyncio.wait([self._renewing])
            self._leader_guard.lease_until = 0.0
            with suppress(ApiError, UnreachableError, TimeoutError):
                async with asyncio.timeout(_TO_GIVE_UP):
                    if (lease := await self._read()) and _holder_of(lease) == self._holder:
                        del lease["spec"]["holderIdentity"]
                        await self._api.ask("PUT", f"{_LEASES}/{SCHEDULER}", lease)
        await self._api.close()

    async def _await_free(self) -> _Lease | None:
        first, since = None, uptime()
        while (lease := await self._read()) and (holder := _holder_of(lease)):
            if holder == self._holder or self._is_predecessor(holder):
                break
            if not first:
                first, since = lease["spec"], uptime()
                _log.info("waiting for %s, which %s holds, to run out", _TITLE, holder)
            if lease["spec"].get("renewTime") != first.get("renewTime"):
                raise InputError(
                    f"another server schedules the cluster at {self._api.url}: {holder} holds "
                    f"{_TITLE}. Stop it first, or share its PostgreSQL database to stand by"
                )
            if uptime() > since + lease["spec"].get("leaseDurationSeconds", _DURATION):
                break
            await asyncio.sleep(_LOOK_EVERY)
        return lease

    def _is_predecessor(self, holder: str) -> bool:
        run = holder.rpartition("_")[2]
        if self._leader_guard.term:
            return run == f"{self._identity}-{self._leader_guard.previous_term}"
        with suppress(OSError, ValueError):
            return self._file.read_text() == self._note_of(run)
        return False

    def _note_of(self, run: str) -> str:
        """A volume keeps its inodes on another node, but a copy of the folder does not."""
        return f"{run} {self._file.parent.stat().st_ino}\n"

    async def _keep(self) -> None:
        has_failed = False
        while True:
            await asyncio.sleep(_RENEW_EVERY)
            try:
                async with asyncio.timeout(_RENEW_DEADLINE):
                    while not await self._write(self._held):
                        self._held = await self._read()
                        if (holder := _holder_of(self._held)) not in ("", self._holder):
                            self._leader_guard.depose(f"the cluster: {holder} holds {_TITLE}")
                            return
            except Exception as error:  # Whatever went wrong, only another try can mend it.
                if not has_failed:
                    told = "alert: cannot renew %s, and nothing is changed without it: %s"
                    _log.error(told, _TITLE, str(error) or "no answer came in time")
                has_failed = True
            else:
                if has_failed:
                    _log.info("%s is renewed again", _TITLE)
                has_failed = False

    async def _read(self) -> _Lease | None:
        try:
            return msgspec.json.decode(
                await self._api.ask("GET", f"{_LEASES}/{SCHEDULER}"), type=_Lease
            )
        except ApiError as error:
            if error.code != 404:
                raise
        return None

    async def _write(self, seen: _Lease | None) -> bool:
        """Whether it was still as seen, and is now this server's."""
        asked_at, now = uptime(), datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = dict(seen.get("spec", {})) if seen else {}
        if _holder_of(seen) != self._holder:
            spec |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        # A leader that has lost its database must not keep the cluster from the one that has it.
        if asked_at < self._leader_guard.until:
            spec["renewTime"] = now
        spec |= {"holderIdentity": self._holder, "leaseDurationSeconds": _DURATION}
        lease = (seen or {"metadata": {"name": SCHEDULER}}) | {"spec": spec}
        method, path = ("PUT", f"{_LEASES}/{SCHEDULER}") if seen else ("POST", _LEASES)
        try:
            self._held = msgspec.json.decode(await self._api.ask(method, path, lease))
        except ApiError as error:
            if error.code == 409 or (seen and error.code == 404):
                return False
            raise
        if spec.get("renewTime") == now:
            self._leader_guard.lease_until = asked_at + _RENEW_DEADLINE
        return True


def _holder_of(lease: _Lease | None) -> str:
    return str((lease or {}).get("spec", {}).get("holderIdentity") or "")
