"""Passing datagrams between each caller's address and one replica.

It uses sockets directly, since asyncio's transports drop empty datagrams and cannot choose the
address that an answer comes from.
"""

import asyncio
import socket
import sys
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address
from time import monotonic
from typing import Any

from tidecell.gateway.balancer import Balancer, OverloadedError, Target
from tidecell.gateway.frontend import Frontend
from tidecell.messages.traffic import host_and_port

_LARGEST = 2**16
_BATCH = 64  # Datagrams read from one socket before the others have their turn.
_HELD = 2**16  # Bytes kept for a flow that waits for a replica, with _OVERHEAD for each datagram.
_OVERHEAD = 256
_LONGEST_SILENCE = 30.0
_UNANSWERED = 10.0  # After which a replica that has left the routes is taken to be gone.
_RECEIVE_BUFFER = 2**22
_IP_PKTINFO = 8  # Linux's. Python names it from 3.12.

_Ancillary = list[tuple[int, int, bytes]]


@dataclass(slots=True)
class _Flow:
    """The datagrams of one caller's address, until both sides have been silent for a while."""

    caller: Any
    source: _Ancillary  # Makes answers come from the address that the caller wrote to.
    active_at: float
    held: deque[bytes] = field(default_factory=deque)
    held_size: int = 0
    replica: socket.socket | None = None
    last_sent: bytes | None = None
    unanswered_since: float | None = None
    broken: asyncio.Event = field(default_factory=asyncio.Event)

    def send(self, data: bytes) -> None:
        if not self.replica or self.broken.is_set():
            if self.held_size < _HELD:
                self.held.append(data)
                self.held_size += len(data) + _OVERHEAD
            return
        try:
            self.replica.send(data)
        except ConnectionRefusedError:
            self.refused()
            self.send(data)
        except OSError:
            pass  # It is dropped, as a full router would drop it.
        else:
            self.last_sent = data
            self.unanswered_since = self.unanswered_since or monotonic()

    def refused(self) -> None:
        """Nothing listened for the last datagram, so it can go to another replica."""
        self.broken.set()
        if self.last_sent is not None:
            self.held.appendleft(self.last_sent)
            self.last_sent = None


class UdpFrontend(Frontend):
    """A flow counts as one request, which is in flight until it falls silent."""

    def __init__(self, balancer: Balancer) -> None:
        super().__init__(balancer)
        self._port: socket.socket | None = None
        self._flows: dict[Any, _Flow] = {}

    async def listen(self, host: str, port: int) -> None:
        listener = _socket_for(host)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER)
            if listener.family == socket.AF_INET6:
                listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            if ip_address(host).is_unspecified and sys.platform == "linux":
                if listener.family == socket.AF_INET:
                    listener.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)
                else:
                    listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
            listener.bind((host, port))
        except OSError:
            listener.close()
            raise
        self._port = listener
        asyncio.get_running_loop().add_reader(listener, self._from_callers, listener)

    def stop_listening(self) -> None:
        """Flows end too, since their answers left by this port."""
        if self._port:
            asyncio.get_running_loop().remove_reader(self._port)
            self._port.close()
        self._port, self._flows = None, {}
        for task in self._tasks:
            task.cancel()

    def _from_callers(self, listener: socket.socket) -> None:
        for _ in range(_BATCH):
            try:
                data, arrival, _, caller = listener.recvmsg(_LARGEST, 64)
            except OSError:
                return
            if not (flow := self._flows.get(caller)):
                flow = self._flows[caller] = _Flow(caller, _source_for(arrival), 0.0)
                self._start(self._handle(flow))
            flow.active_at = monotonic()
            flow.send(data)

    def _from_replica(self, flow: _Flow, replica: socket.socket) -> None:
        for _ in range(_BATCH):
            try:
                data = replica.recv(_LARGEST)
            except BlockingIOError:
                return
            except OSError:
                flow.refused()
                return
            flow.active_at, flow.unanswered_since = monotonic(), None
            if self._port:
                with suppress(OSError):
                    self._port.sendmsg([data], flow.source, 0, flow.caller)

    async def _handle(self, flow: _Flow) -> None:
        balancer, flows, loop = self.balancer, self._flows, asyncio.get_running_loop()
        balancer.tally.step(1)
        try:
            while flow.held:
                target = await balancer.acquire(loop.time() + balancer.route.wait)
                try:
                    await self._carry(flow, target)
                except OSError:
                    flow.broken.set()
                finally:
                    if flow.broken.is_set():
                        target.tally.meter.errors += 1
                        balancer.sideline(target)
                    balancer.release(target)
                # What is held may be refused for ever, long after its caller has gone.
                if monotonic() - flow.active_at > balancer.route.wait:
                    break
        except OverloadedError:
            pass
        finally:
            del flows[flow.caller]
            balancer.tally.step(-1)

    async def _carry(self, flow: _Flow, target: Target) -> None:
        """Until the flow falls silent or the replica has gone."""
        loop, address = asyncio.get_running_loop(), host_and_port(target.address)
        with _socket_for(address[0]) as replica:
            await loop.sock_connect(replica, address)
            loop.add_reader(replica, self._from_replica, flow, replica)
            held, flow.held, flow.held_size = flow.held, deque(), 0
            flow.replica, flow.unanswered_since = replica, None
            flow.broken.clear()
            try:
                for data in held:
                    flow.send(data)
                await self._watch(flow, target)
            finally:
                flow.replica = None
                loop.remove_reader(replica)

    async def _watch(self, flow: _Flow, target: Target) -> None:
        began = monotonic()
        while not flow.broken.is_set():
            now, silence = monotonic(), min(self.balancer.route.timeout, _LONGEST_SILENCE)
            left = max(began, flow.active_at) + silence - now
            # A host that has gone refuses nothing, and its caller would write to it for ever.
            is_ignored = now - (flow.unanswered_since or now) > _UNANSWERED
            if left <= 0 or (is_ignored and not self.balancer.routes_to(target)):
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(min(left, _UNANSWERED / 2)):
                    await flow.broken.wait()


def _socket_for(host: str) -> socket.socket:
    made = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM)
    made.setblocking(False)
    return made


def _source_for(arrival: _Ancillary) -> _Ancillary:
    """For IPv4 the interface is left out, so that the routing table chooses it."""
    return [
        (level, kind, bytes(4) + data[4:] if level == socket.IPPROTO_IP else data)
        for level, kind, data in arrival
    ]
