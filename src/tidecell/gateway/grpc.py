"""Balancing each gRPC call. Its messages, metadata and trailers pass as they are."""

import asyncio
import re
from collections import defaultdict
from contextlib import suppress
from math import inf
from time import monotonic
from urllib.parse import quote

from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from multidict import CIMultiDict

from tidecell.gateway.balancer import Balancer, OverloadedError, Target
from tidecell.gateway.frontend import CONNECT_PATIENCE, StreamFrontend
from tidecell.gateway.guard import Guard
from tidecell.gateway.http2 import Headers, Link, Part, Stream
from tidecell.messages.traffic import host_and_port

_DEADLINE_EXCEEDED, _UNAVAILABLE = 4, 14
_CODE_OF_STATUS = {401: 16, 403: 7}  # UNAUTHENTICATED and PERMISSION_DENIED.
# The codes that OpenTelemetry counts as a server's errors. The others blame the caller.
_FAILURES = frozenset({b"2", b"4", b"12", b"13", b"14", b"15"})
_TIMEOUT = re.compile(r"([0-9]{1,8})([HMSmun])")
_SECONDS_IN = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_NOTICEABLE = 0.005  # A shorter wait is not taken off a call's deadline.
_NEARLY = 0.9  # A caller that gives up after this much of its time has run out of it.


class _CallError(Exception):
    """The gateway ends the call itself, with a code and a cause."""


class _Call:
    """A caller's stream, with what the gateway knows of its progress."""

    def __init__(self, stream: Stream, headers: CIMultiDict[str]) -> None:
        self.stream, self.headers = stream, headers
        self.began = monotonic()
        timeout = _TIMEOUT.fullmatch(headers.get("grpc-timeout", ""))
        self.allowed = int(timeout[1]) * _SECONDS_IN[timeout[2]] if timeout else inf

    @property
    def left(self) -> float:
        return self.began + self.allowed - monotonic()

    def head(self) -> Headers:
        if self.allowed - self.left > _NOTICEABLE and self.left < 1e5:
            self.headers["grpc-timeout"] = f"{max(1, int(self.left * 1000))}m"
        return [(k.lower().encode("latin-1"), v.encode("latin-1")) for k, v in self.headers.items()]


class GrpcFrontend(StreamFrontend):
    """A call counts as one request, which is in flight until its trailers have been passed on."""

    def __init__(self, balancer: Balancer, guard: Guard) -> None:
        super().__init__(balancer)
        self._guard = guard
        self._callers: set[Link] = set()
        self._replicas: dict[Target, list[Link]] = {}
        self._connecting: defaultdict[Target, asyncio.Lock] = defaultdict(asyncio.Lock)

    def follow_routes(self) -> None:
        for target in [each for each in self._connecting if not self.balancer.routes_to(each)]:
            del self._connecting[target]
        for target, links in self._replicas.items():
            for link in () if self.balancer.routes_to(target) else links:
                link.retire()

    def stop_listening(self) -> None:
        super().stop_listening()
        for link in self._callers:
            link.retire()

    async def finish(self) -> None:
        self.follow_routes()
        await super().finish()
        await asyncio.sleep(0)  # For the last frames to be written.

    def _accept(self) -> asyncio.BaseProtocol:
        link = Link(self._callers.discard, self._begin)
        self._callers.add(link)
        return link

    def _begin(self, stream: Stream, raw: Headers) -> None:
        headers = CIMultiDict([(k.decode("latin-1"), v.decode("latin-1")) for k, v in raw])
        # Before it is counted, so that a stranger's call scales and wakes nothing.
        if refusal := self._guard.refusal(headers, self.balancer.route):
            _end(stream, _CODE_OF_STATUS[refusal.status], refusal.text)
            stream.close(ErrorCodes.NO_ERROR)
            return
        self._guard.remove_credentials(headers)
        forwarded = [*headers.getall("x-forwarded-for", ()), stream.link.remote]
        headers["x-forwarded-for"] = ", ".join(forwarded)
        stream.replay = []
        task = self._start(self._handle(_Call(stream, headers)))
        # Not in the task, which does not run at all if its caller cancels at once.
        task.add_done_callback(
            lambda _: stream.close(
                ErrorCodes.NO_ERROR if stream.has_sent_all else ErrorCodes.CANCEL
            )
        )

        def changed() -> None:
            if stream.reset_with is not None or stream.has_sent_all:
                task.cancel()

        stream.on_change = changed

    async def _handle(self, call: _Call) -> None:
        """It is cancelled once the call is over, whichever end finishes it."""
        balancer = self.balancer
        balancer.tally.step(1)
        try:
            await self._serve(call)
        except OverloadedError as error:
            code = _DEADLINE_EXCEEDED if call.left <= _NOTICEABLE else _UNAVAILABLE
            _end(call.stream, code, f"{balancer.route.name}: {error}")
        except _CallError as error:
            _end(call.stream, error.args[0], f"{balancer.route.name}: {error.args[1]}")
        finally:
            balancer.tally.step(-1)

    async def _serve(self, call: _Call) -> None:
        balancer = self.balancer
        deadline = asyncio.get_running_loop().time() + min(balancer.route.wait, call.left)
        while True:
            target = await balancer.acquire(deadline, balancer.key_in(call.headers))
            try:
                await self._exchange(call, target, await self._link_to(target))
            except OSError:
                # The replica has not acted on the call, so it may go again.
                target.tally.meter.errors += 1
                balancer.sideline(target)
            finally:
                balancer.release(target)

    async def _exchange(self, call: _Call, target: Target, link: Link) -> None:
        """Returns if the call is to go again on another connection."""
        caller, replica, sent = call.stream, link.open(call.head()), monotonic()
        tallies = ((target.tally, sent), (self.balancer.tally, call.began))
        was_reset, is_answered = asyncio.Event(), False

        def count(failed: bool) -> None:
            nonlocal is_answered
            for tally, since in tallies:
                if is_answered:
                    tally.meter.errors += failed
                else:
                    tally.answered(since, failed)
            is_answered, caller.replay = True, None

        def changed() -> None:
            # Once its trailers have come, a reset only says that it will read no more.
            if replica.reset_with is not None and not replica.has_ended:
                was_reset.set()

        replica.on_headers = lambda headers, is_last: count(is_last and _has_failed(headers))
        replica.on_change = changed
        caller.peer, replica.peer = replica, caller
        try:
            caller.forward()
            while not was_reset.is_set():
                with suppress(TimeoutError):
                    async with asyncio.timeout(self.balancer.route.timeout):
                        await was_reset.wait()
                # A call's own deadline takes the place of the service's timeout.
                is_due = caller.has_ended and not is_answered and call.allowed == inf
                if not was_reset.is_set() and (is_due or call.left <= 0):
                    count(failed=True)
                    raise _CallError(_DEADLINE_EXCEEDED, "a replica did not answer in time")
            if replica.reset_with == ErrorCodes.REFUSED_STREAM and caller.replay is not None:
                caller.rewind()
                self.balancer.sideline(target)
                return
            count(failed=True)
            if call.left <= call.allowed * (1 - _NEARLY) < inf:
                raise _CallError(_DEADLINE_EXCEEDED, "a replica did not finish in time")
            raise _CallError(_UNAVAILABLE, "a replica broke off the call")
        except asyncio.CancelledError:
            if not is_answered and call.left <= call.allowed * (1 - _NEARLY) < inf:
                count(failed=True)
            raise
        finally:
            replica.close()

    async def _link_to(self, target: Target) -> Link:
        """Raises OSError. Calls share a connection, up to the replica's limit on streams."""

        def with_room() -> Link | None:
            return next((each for each in self._replicas.get(target, ()) if each.has_room), None)

        def lost(link: Link) -> None:
            if link in (links := self._replicas.get(target, [])):
                links.remove(link)
            if not links:
                self._replicas.pop(target, None)

        if link := with_room():
            return link
        async with asyncio.timeout(CONNECT_PATIENCE), self._connecting[target]:
            if link := with_room():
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
            self._replicas.setdefault(target, []).append(link)
            return link


def _has_failed(trailers: Headers) -> bool:
    return next((value for name, value in trailers if name == b"grpc-status"), b"2") in _FAILURES


def _end(stream: Stream, code: int, message: str) -> None:
    head = [] if stream.has_sent else [(b":status", b"200"), (b"content-type", b"application/grpc")]
    status = [(b"grpc-status", b"%d" % code), (b"grpc-message", quote(message, " /:`").encode())]
    with suppress(ProtocolError):  # Its caller has just reset it.
        stream.send(Part(head + status, is_last=True))
