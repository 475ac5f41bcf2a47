"""HTTP/2 connections whose streams can be joined in pairs, with flow control from end to end."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from h2 import events
from h2.config import H2Configuration
from h2.connection import ConnectionInputs, H2Connection, H2ConnectionStateMachine
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes

from tidecell.gateway.frontend import keep_alive

Headers = list[tuple[bytes, bytes]]

_STREAM_WINDOW = 2**18
# The connection's window is wide and refilled on receipt, so a stalled stream stalls no other.
_CONNECTION_WINDOW = 2**30
_REFILL_AFTER = 2**20
_MOST_STREAMS = 1000
_LAST_STREAM = 2**30  # Well before the ids run out.
_REPLAYABLE = 2**16
_OVERHEAD = 64  # What a kept part counts for, beyond its bytes.


@dataclass(slots=True)
class Part:
    """Headers, trailers or some data of a stream."""

    content: Headers | bytes
    is_last: bool


class _GracefulStates(H2ConnectionStateMachine):
    """h2 takes GOAWAY for the end of a connection, but the streams that are open may finish."""

    def process_input(self, input_: ConnectionInputs) -> list[events.Event]:
        is_goaway = input_ in (ConnectionInputs.RECV_GOAWAY, ConnectionInputs.SEND_GOAWAY)
        return [] if is_goaway else super().process_input(input_)


class _GracefulConnection(H2Connection):
    def __init__(self, config: H2Configuration) -> None:
        super().__init__(config)
        self.state_machine = _GracefulStates()

    def clear_outbound_data_buffer(self) -> None:
        """h2 calls this on GOAWAY, which would lose frames of the streams that go on."""


class Stream:
    """What it receives waits in `inbox` until its `peer` can take it."""

    def __init__(self, link: "Link", id_: int) -> None:
        self.link, self.id = link, id_
        self.inbox: deque[Part] = deque()
        self.peer: Stream | None = None
        self.has_ended = False  # The other end has sent all that it will.
        self.has_sent = self.has_sent_all = False
        self.reset_with: int | None = None
        self.on_headers: Callable[[Headers, bool], None] = lambda *_: None
        self.on_change: Callable[[], None] = lambda: None  # It was reset, or has sent all.
        self.replay: list[Part] | None = None  # What was passed on, while that is little.
        self._passed = self._uncredited = 0

    def send(self, part: Part) -> Part | None:
        """Returns what the window had no room for."""
        h2, content = self.link.h2, part.content
        self.link.flush_soon()
        if isinstance(content, bytes):
            while True:
                room = min(h2.local_flow_control_window(self.id), h2.max_outbound_frame_size)
                if content and room <= 0:
                    return Part(content, part.is_last)
                chunk, content = content[:room], content[room:]
                h2.send_data(self.id, chunk, end_stream=part.is_last and not content)
                if not content:
                    break
        else:
            h2.send_headers(self.id, content, end_stream=part.is_last)
        self.has_sent = True
        if part.is_last:
            self.has_sent_all = True
            self.on_change()
        return None

    def forward(self) -> None:
        peer, inbox = self.peer, self.inbox
        while inbox and peer and peer.reset_with is None and not peer.link.is_paused:
            part = inbox.popleft()
            try:
                rest = peer.send(part)
            except ProtocolError:
                # h2 has seen it close, in frames whose events are still to be handled.
                inbox.appendleft(part)
                return
            if isinstance(data := part.content, bytes):
                size = len(data) - (len(rest.content) if rest else 0)
                part = Part(data[:size], False) if rest else part
                self._passed += size + _OVERHEAD
                self.credit(size)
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

    def credit(self, size: int) -> None:
        """Let the other end send so much more."""
        self._uncredited += size
        if self._uncredited >= _STREAM_WINDOW // 8 and not self.has_ended:
            with suppress(ProtocolError, KeyError):  # It has just been reset.
                self.link.h2.increment_flow_control_window(self._uncredited, self.id)
            self._uncredited = 0
            self.link.flush_soon()

    def close(self, code: int = ErrorCodes.CANCEL) -> None:
        """Reset it with that code, unless both ends have finished."""
        if self.reset_with is None and not (self.has_ended and self.has_sent_all):
            with suppress(ProtocolError):
                self.link.h2.reset_stream(self.id, code)
            self.link.flush_soon()
        if self.peer:
            self.peer.peer = None
        self.peer, self.on_change, self.on_headers = None, lambda: None, lambda *_: None
        self.link.forget(self)

    def was_reset(self, code: int) -> None:
        if self.reset_with is None:
            self.reset_with = code
            self.on_change()


class Link(asyncio.Protocol):
    """One connection: from a caller if it has `on_request`, and otherwise to a replica."""

    def __init__(
        self,
        on_lost: Callable[["Link"], None],
        on_request: Callable[[Stream, Headers], None] | None = None,
    ) -> None:
        # What is sent was checked as it came in.
        config = H2Configuration(
            client_side=not on_request,
            validate_outbound_headers=False,
            normalize_outbound_headers=False,
            normalize_inbound_headers=False,
        )
        self.h2 = _GracefulConnection(config)
        self.streams: dict[int, Stream] = {}
        self.settled = asyncio.Event()  # The other end has sent its settings, or has gone.
        self.is_paused = self.is_retired = False
        self.remote = ""
        self._on_lost, self._on_request = on_lost, on_request
        self._transport: asyncio.Transport | None = None
        self._will_flush = False
        self._received = 0

    @property
    def has_room(self) -> bool:
        h2 = self.h2
        return not self.is_retired and len(self.streams) < h2.remote_settings.max_concurrent_streams

    def open(self, headers: Headers) -> Stream:
        id_ = self.h2.get_next_available_stream_id()
        self.h2.send_headers(id_, headers)
        self.flush_soon()
        self.is_retired |= id_ > _LAST_STREAM
        stream = self.streams[id_] = Stream(self, id_)
        return stream

    def forget(self, stream: Stream) -> None:
        self.streams.pop(stream.id, None)
        if self.is_retired:
            self.flush_soon()

    def retire(self) -> None:
        """Take no more streams, and close once the last has ended."""
        if self._on_request and not self.is_retired:
            self.h2.close_connection()
        self.is_retired = True
        self.flush_soon()

    def abort(self) -> None:
        if self._transport:
            self._transport.abort()

    def flush_soon(self) -> None:
        """The frames of one turn of the event loop leave in one write."""
        if not self._will_flush:
            self._will_flush = True
            asyncio.get_running_loop().call_soon(self._flush)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.remote = (transport.get_extra_info("peername") or ("",))[0]
        keep_alive(transport)
        settings = self.h2.local_settings
        settings[SettingCodes.MAX_CONCURRENT_STREAMS] = _MOST_STREAMS
        settings[SettingCodes.ENABLE_PUSH] = 0
        settings.acknowledge()  # So that they are in the first frame, and hold at once.
        self.h2.initiate_connection()
        self.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: _STREAM_WINDOW})
        self.h2.increment_flow_control_window(_CONNECTION_WINDOW)
        self.flush_soon()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport, self.is_retired = None, True
        self.settled.set()
        for stream in list(self.streams.values()):
            stream.was_reset(ErrorCodes.CONNECT_ERROR)
        self._on_lost(self)

    def pause_writing(self) -> None:
        self.is_paused = True
        if self._on_request and self._transport:
            # A caller that does not read must not pile up answers to its pings.
            self._transport.pause_reading()

    def resume_writing(self) -> None:
        self.is_paused = False
        if self._transport:
            self._transport.resume_reading()
        self._fill_streams()

    def data_received(self, data: bytes) -> None:
        try:
            happened = self.h2.receive_data(data)
        except ProtocolError:
            self._flush()
            self.abort()
            return
        for event in happened:
            self._handle(event)
        self.flush_soon()

    def _handle(self, event: events.Event) -> None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        match event:
            case events.DataReceived():
                self._received += event.flow_controlled_length
                if self._received >= _REFILL_AFTER:
                    self.h2.increment_flow_control_window(self._received)
                    self._received = 0
                if stream:
                    stream.credit(event.flow_controlled_length - len(event.data))  # Its padding.
                    if event.data or event.stream_ended:
                        _receive(stream, Part(event.data, bool(event.stream_ended)))
            case events.RequestReceived() if self._on_request:
                stream = self.streams[event.stream_id] = Stream(self, event.stream_id)
                if self.is_retired:
                    stream.close(ErrorCodes.REFUSED_STREAM)
                    return
                self._on_request(stream, event.headers)
                if event.stream_ended:
                    _receive(stream, Part(b"", is_last=True))
            case events.ResponseReceived() | events.TrailersReceived() if stream:
                headers, is_last = event.headers, bool(event.stream_ended)
                stream.on_headers(headers, is_last)
                _receive(stream, Part(headers, is_last))
            case events.WindowUpdated() if stream:
                if stream.peer:
                    stream.peer.forward()
            case events.WindowUpdated(stream_id=0) | events.RemoteSettingsChanged():
                self.settled.set()
                self._fill_streams()
            case events.StreamReset() if stream:
                stream.was_reset(event.error_code)
            case events.ConnectionTerminated() if not self._on_request:
                self.is_retired = True
                for each in list(self.streams.values()):
                    if each.id > (event.last_stream_id or 0):
                        each.was_reset(ErrorCodes.REFUSED_STREAM)

    def _fill_streams(self) -> None:
        for stream in list(self.streams.values()):
            if stream.peer:
                stream.peer.forward()

    def _flush(self) -> None:
        self._will_flush, data = False, self.h2.data_to_send()
        if self._transport and not self._transport.is_closing():
            if data:
                self._transport.write(data)
            if self.is_retired and not self.streams:
                self._transport.close()


def _receive(stream: Stream, part: Part) -> None:
    stream.has_ended = part.is_last
    stream.inbox.append(part)
    stream.forward()
