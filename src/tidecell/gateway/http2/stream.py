"""One stream: what it has received, what it may send, and the peer to which it passes things on."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

from h2.errors import ErrorCodes
from h2.exceptions import FlowControlError, ProtocolError
from hyperframe.frame import RstStreamFrame, WindowUpdateFrame

from tidecell.gateway.http2.headers import Headers, check_response, check_trailers

if TYPE_CHECKING:
    from tidecell.gateway.http2.link import Link

STREAM_WINDOW = 2**18

_WIDEST_WINDOW = 2**31 - 1
_REPLAYABLE = 2**16
_OVERHEAD = 64  # What a kept part counts for, beyond its bytes.
_CRUMB = 2**10  # Waiting data is joined up to this size, so that its bytes bound its memory.


@dataclass(slots=True)
class Part:
    """Headers, trailers or some data of a stream."""

    content: Headers | bytes
    is_last: bool


def _ignore(*_: object) -> None:
    pass


class Stream:
    """What it receives waits in `inbox` until its `peer` can take it."""

    def __init__(self, link: "Link", id_: int, length: int | None = None) -> None:
        """`length` is that of a request's content, if its headers give one."""
        self.link, self.id = link, id_
        self.inbox: deque[Part] = deque()
        self.peer: Stream | None = None
        self.has_ended = False  # The other end has sent all that it will.
        self.ended_at = 0.0
        self.has_sent = self.has_sent_all = False
        self.reset_with: int | None = None
        self.fault: str | None = None  # Why this end reset it.
        self.on_headers: Callable[[Headers, bool], None] = _ignore
        self.on_change: Callable[[], None] = _ignore  # It was reset, or has sent all.
        self.replay: list[Part] | None = None  # What was passed on, while that is little.
        self._awaits_response = not link.is_from_caller
        self._send_window, self._receive_window = link.initial_window, STREAM_WINDOW
        self._length_left = length
        self._passed = self._uncredited = 0

    def receive_headers(self, headers: Headers, is_last: bool) -> None:
        """A response's headers, or trailers. Raises ProtocolError."""
        if not self._awaits_response:
            check_trailers(headers)
            if not is_last:
                raise ProtocolError("trailers must end their stream")
            if self.link.is_from_caller:
                # gRPC's requests have no trailers, and some servers end a connection over them.
                self.receive_data(b"", 0, is_last)
                return
        elif check_response(headers).startswith(b"1"):
            if is_last:
                raise ProtocolError("an interim response cannot end its stream")
            return
        self._awaits_response = False
        self._advance(0, is_last)
        self.on_headers(headers, is_last)
        self.inbox.append(Part(headers, is_last))
        self.forward()

    def receive_data(self, data: bytes, padding: int, is_last: bool) -> None:
        """Raises ProtocolError."""
        if self._awaits_response:
            raise ProtocolError("data came before the headers")
        self._receive_window -= len(data) + padding
        if self._receive_window < 0:
            raise FlowControlError("more data came than the window allows")
        self._advance(len(data), is_last)
        if padding:
            self._credit(padding)
        inbox = self.inbox
        if inbox and isinstance(last := inbox[-1].content, bytes) and len(last) < _CRUMB:
            inbox[-1] = Part(last + data, is_last)
        elif data or is_last:
            inbox.append(Part(data, is_last))
        self.forward()

    def widen(self, change: int) -> None:
        """The other end takes so much more. Raises ProtocolError."""
        self._send_window = widened(self._send_window, change)
        if self.peer:
            self.peer.forward()

    def was_reset(self, code: int) -> None:
        if self.reset_with is None:
            self.reset_with = code
            self.link.forget(self)
            self.on_change()

    def reject(self, fault: str) -> None:
        """Reset it for what it received. Its connection goes on."""
        self.fault = fault
        self.link.send_frame(RstStreamFrame(self.id, ErrorCodes.PROTOCOL_ERROR))
        self.was_reset(ErrorCodes.PROTOCOL_ERROR)

    def send(self, part: Part) -> Part | None:
        """Returns what the windows had no room for."""
        link, content = self.link, part.content
        if isinstance(content, bytes):
            room = max(0, min(self._send_window, link.send_window))
            if len(content) > room:
                if not room:
                    return part
                self.send(Part(content[:room], False))
                return Part(content[room:], part.is_last)
            self._send_window -= len(content)
            link.send_data(self.id, content, part.is_last)
        else:
            link.send_headers(self.id, content, part.is_last)
        self.has_sent = True
        if part.is_last:
            self.has_sent_all = True
            self.on_change()
        return None

    def forward(self) -> None:
        inbox = self.inbox
        while inbox and (peer := self.peer) and peer.reset_with is None and not peer.link.is_paused:
            part = inbox.popleft()
            if (rest := peer.send(part)) is part:
                inbox.appendleft(part)
                return
            if isinstance(data := part.content, bytes):
                size = len(data) - (len(rest.content) if rest else 0)
                part = Part(data[:size], False) if rest else part
                self._passed += size + _OVERHEAD
                self._credit(size)
            if self._passed > _REPLAYABLE:
                self.replay = None
            elif self.replay is not None:
                self.replay.append(part)
            if rest:
                inbox.appendleft(rest)
                return

    def rewind(self) -> None:
        """Put back what was passed on, for another peer."""
        parts, self.replay, self._passed = self.replay or [], [], 0
        self.inbox.extendleft(reversed(parts))
        self._uncredited -= sum(len(p.content) for p in parts if isinstance(p.content, bytes))

    def close(self, code: int = ErrorCodes.CANCEL) -> None:
        """Reset it with that code, unless both ends have finished."""
        if self.reset_with is None and not (self.has_ended and self.has_sent_all):
            self.reset_with = code
            self.link.send_frame(RstStreamFrame(self.id, code))
        if self.peer:
            self.peer.peer = None
        self.peer, self.on_change, self.on_headers = None, _ignore, _ignore
        self.link.forget(self)

    def _advance(self, size: int, is_last: bool) -> None:
        if self.has_ended:
            raise ProtocolError("a stream went on after its end")
        if self._length_left is not None:
            self._length_left -= size
            if self._length_left < 0 or (is_last and self._length_left):
                raise ProtocolError("a request's content is not as long as it said")
        if is_last:
            self.has_ended, self.ended_at = True, monotonic()

    def _credit(self, size: int) -> None:
        """Let the other end send so much more."""
        self._uncredited += size
        if self._uncredited >= STREAM_WINDOW // 8 and not self.has_ended:
            self.link.send_frame(WindowUpdateFrame(self.id, self._uncredited))
            self._receive_window += self._uncredited
            self._uncredited = 0


def widened(window: int, change: int) -> int:
    if window + change > _WIDEST_WINDOW:
        raise FlowControlError("a window cannot be so wide")
    return window + change
