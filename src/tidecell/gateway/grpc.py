"""Balancing each gRPC call. Its messages, metadata and trailers pass as they are."""

import asyncio
import re
from contextlib import suppress
from math import inf
from time import monotonic
from urllib.parse import quote

from h2.errors import ErrorCodes
from hpack import NeverIndexedHeaderTuple
from multidict import CIMultiDict

from tidecell.gateway.balancer import Balancer, OverloadedError, Target
from tidecell.gateway.frontend import LAST_REQUESTS, StreamFrontend
from tidecell.gateway.guard import Guard
from tidecell.gateway.http2.headers import Headers
from tidecell.gateway.http2.link import Link
from tidecell.gateway.http2.pool import Pool
from tidecell.gateway.http2.stream import Part, Stream

_DEADLINE_EXCEEDED, _RESOURCE_EXHAUSTED, _INTERNAL, _UNAVAILABLE = 4, 8, 13, 14
_CODE_OF_STATUS = {401: 16, 403: 7}  # UNAUTHENTICATED and PERMISSION_DENIED.
# The codes that OpenTelemetry counts as a server's errors. The others blame the caller.
_FAILURES = frozenset({b"2", b"4", b"12", b"13", b"14", b"15"})
_TIMEOUT = re.compile(r"([0-9]{1,8})([HMSmun])")
_SECONDS_IN = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_NOTICEABLE = 0.005  # A shorter wait is not taken off a call's deadline.
_NEARLY = 0.9  # A caller that gives up after this much of its time has run out of it.


class GrpcFrontend(StreamFrontend):
    """A call counts as one request, which is in flight until its trailers have been passed on."""

    def __init__(self, balancer: Balancer, guard: Guard) -> None:
        super().__init__(balancer)
        self._guard = guard
        self._callers: set[Link] = set()
        self._replicas = Pool()

    def follow_routes(self) -> None:
        self._replicas.keep_only(self.balancer.routes_to)

    def stop_listening(self) -> None:
        super().stop_listening()
        for link in self._callers:
            link.retire()

    async def finish(self) -> None:
        self.follow_routes()
        callers = list(self._callers)
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_REQUESTS):
                for link in callers:
                    await link.lost.wait()
        for link in callers:
            link.abort()
            await link.lost.wait()
        await asyncio.sleep(0)  # For the last frames to the replicas to be written.

    def _accept(self) -> asyncio.BaseProtocol:
        link = Link(self._callers.discard, self._begin)
        self._callers.add(link)
        if not (self._listener and self._listener.is_serving()):
            link.retire()  # It came just as the port closed.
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
        secrets = {field[0] for field in raw if type(field) is NeverIndexedHeaderTuple}
        _Call(stream, headers, secrets, self.balancer, self._replicas).place()


class _Call:
    """A caller's stream, and the replica's stream to which it is joined.

    Their events drive it. It has a task only while it waits, since one for each call is costly.
    """

    def __init__(
        self,
        caller: Stream,
        headers: CIMultiDict[str],
        secrets: set[bytes],
        balancer: Balancer,
        pool: Pool,
    ) -> None:
        """`secrets` names the headers that the caller wants kept out of every table."""
        self._caller, self._headers, self._secrets = caller, headers, secrets
        self._balancer, self._pool = balancer, pool
        self._began = self._sent = monotonic()
        timeout = _TIMEOUT.fullmatch(headers.get("grpc-timeout", ""))
        self._allowed = int(timeout[1]) * _SECONDS_IN[timeout[2]] if timeout else inf
        self._target: Target | None = None
        self._replica: Stream | None = None
        self._pending: asyncio.Task[None] | asyncio.TimerHandle | None = None
        self._is_answered = False
        caller.replay, caller.on_change = [], self._close
        balancer.tally.step(1)

    @property
    def _left(self) -> float:
        return self._began + self._allowed - monotonic()

    @property
    def _is_nearly_late(self) -> bool:
        return self._left <= self._allowed * (1 - _NEARLY) < inf

    def place(self) -> None:
        """Pass it to a replica, at once if one is free and connected."""
        key = self._balancer.key_in(self._headers)
        self._target = self._balancer.try_acquire(key)
        if self._target and (link := self._pool.with_room(self._target)):
            self._join(link)
        else:
            self._pending = asyncio.create_task(self._wait(key))

    def _close(self) -> None:
        """The caller has had its trailers or has gone."""
        if self._replica and not self._is_answered and self._is_nearly_late:
            self._count(failed=True)
        self._leave_replica()
        caller = self._caller
        caller.close(ErrorCodes.NO_ERROR if caller.has_sent_all else ErrorCodes.CANCEL)
        self._balancer.tally.step(-1)

    async def _wait(self, key: int | None) -> None:
        balancer = self._balancer
        patience = min(balancer.route.wait, self._allowed) - (monotonic() - self._began)
        deadline = asyncio.get_running_loop().time() + patience
        try:
            while True:
                self._target = target = self._target or await balancer.acquire(deadline, key)
                try:
                    link = self._pool.with_room(target) or await self._pool.connect(target)
                except OSError:
                    balancer.could_not_reach(target, deadline)
                    balancer.release(target)
                    self._target = None
                else:
                    self._join(link)
                    return
        except OverloadedError as error:
            self._pending = None
            self._fail(_DEADLINE_EXCEEDED if self._left <= _NOTICEABLE else _UNAVAILABLE, error)

    def _join(self, link: Link) -> None:
        caller, headers, left = self._caller, self._headers, self._left
        if self._allowed - left > _NOTICEABLE and left < 1e5:
            headers["grpc-timeout"] = f"{max(1, int(left * 1000))}m"
        head = [(k.lower().encode("latin-1"), v.encode("latin-1")) for k, v in headers.items()]
        if secrets := self._secrets:
            head = [NeverIndexedHeaderTuple(*each) if each[0] in secrets else each for each in head]
        if not link.takes(head):
            self._pending = None
            self._fail(_RESOURCE_EXHAUSTED, "the metadata is larger than a replica takes")
            return
        self._replica = replica = link.open(head)
        self._sent = monotonic()
        replica.on_headers, replica.on_change = self._replica_answered, self._replica_changed
        caller.peer, replica.peer = replica, caller
        self._check_after(self._balancer.route.timeout)
        caller.forward()

    def _leave_replica(self) -> None:
        if self._pending:
            self._pending.cancel()
        if self._replica:
            self._replica.close()
        if self._target:
            self._balancer.release(self._target)
        self._pending = self._replica = self._target = None

    def _check_after(self, seconds: float) -> None:
        self._pending = asyncio.get_running_loop().call_later(seconds, self._check)

    def _check(self) -> None:
        patience = self._balancer.route.timeout
        # A call's own deadline takes the place of the timeout, which runs from the request's end.
        if self._caller.has_ended and not self._is_answered and self._allowed == inf:
            patience -= monotonic() - max(self._sent, self._caller.ended_at)
        if patience <= 0 or self._left <= 0:
            self._count(failed=True)
            self._fail(_DEADLINE_EXCEEDED, "a replica did not answer in time")
        else:
            self._check_after(patience)

    def _replica_answered(self, headers: Headers, is_last: bool) -> None:
        self._count(is_last and dict(headers).get(b"grpc-status", b"2") in _FAILURES)

    def _replica_changed(self) -> None:
        replica, target = self._replica, self._target
        # Once its trailers have come, a reset only says that it will read no more.
        if not (replica and target) or replica.reset_with is None or replica.has_ended:
            return
        if replica.reset_with == ErrorCodes.REFUSED_STREAM and self._caller.replay is not None:
            # The replica has not acted on the call, so it may go again.
            self._balancer.sideline(target)
            self._leave_replica()
            self._caller.rewind()
            self.place()
            return
        self._count(failed=True)
        if replica.fault:
            self._fail(_INTERNAL, f"a replica's answer is faulty: {replica.fault}")
        elif self._is_nearly_late:
            self._fail(_DEADLINE_EXCEEDED, "a replica did not finish in time")
        else:
            self._fail(_UNAVAILABLE, "a replica broke off the call")

    def _count(self, failed: bool) -> None:
        """A call's latency is the time until its first answer."""
        assert self._target
        for tally, since in (self._target.tally, self._sent), (self._balancer.tally, self._began):
            if self._is_answered:
                tally.meter.errors += failed
            else:
                tally.answered(since, failed)
        self._is_answered, self._caller.replay = True, None

    def _fail(self, code: int, cause: object) -> None:
        """The trailers that this sends close the call."""
        _end(self._caller, code, f"{self._balancer.route.name}: {cause}")


def _end(stream: Stream, code: int, message: str) -> None:
    head = [] if stream.has_sent else [(b":status", b"200"), (b"content-type", b"application/grpc")]
    status = [(b"grpc-status", b"%d" % code), (b"grpc-message", quote(message, " /:`").encode())]
    stream.send(Part(head + status, is_last=True))
