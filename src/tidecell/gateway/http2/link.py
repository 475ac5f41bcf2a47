"""One connection: its settings, its window and its streams."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from itertools import starmap
from typing import cast

from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes, Settings
from hpack import HPACKError
from hpack.table import table_entry_size
from hyperframe.exceptions import HyperframeError, InvalidFrameError
from hyperframe.frame import (
    Frame,
    GoAwayFrame,
    PingFrame,
    RstStreamFrame,
    SettingsFrame,
    WindowUpdateFrame,
)

from tidecell.gateway.frontend import keep_alive
from tidecell.gateway.http2 import frames
from tidecell.gateway.http2.headers import LARGEST_HEADERS, Decoder, Encoder, Headers, check_request
from tidecell.gateway.http2.stream import STREAM_WINDOW, Stream, widened

_FIRST_WINDOW = 2**16 - 1
# The connection's window is wide and refilled on receipt, so a stalled stream stalls no other.
_CONNECTION_WINDOW = 2**30
_REFILL_AFTER = 2**20
_MOST_STREAMS = 1000
_LAST_STREAM = 2**30  # Well before the ids run out.
_LINGER = 1.0
_SETTINGS: dict[int, int] = {
    SettingCodes.ENABLE_PUSH: 0,
    SettingCodes.INITIAL_WINDOW_SIZE: STREAM_WINDOW,
    SettingCodes.MAX_CONCURRENT_STREAMS: _MOST_STREAMS,
    SettingCodes.MAX_HEADER_LIST_SIZE: LARGEST_HEADERS,
}


class Link(asyncio.Protocol):
    """From a caller if it has `on_request`, and otherwise to a replica.

    Whatever breaks the protocol ends the connection, so nothing malformed reaches a replica's
    connection, which callers share. There, an answer's faulty headers end only their stream.
    """

    def __init__(
        self,
        on_lost: Callable[["Link"], None],
        on_request: Callable[[Stream, Headers], None] | None = None,
    ) -> None:
        self.is_from_caller = on_request is not None
        self.settled = asyncio.Event()  # The other end has sent its settings, or has gone.
        self.lost = asyncio.Event()
        self.is_paused = self.is_retired = False
        self.remote = ""
        self.send_window = self.initial_window = _FIRST_WINDOW
        self._on_lost, self._on_request = on_lost, on_request
        self._transport: asyncio.Transport | None = None
        self._streams: dict[int, Stream] = {}
        self._requests: dict[Stream, Headers] = {}  # Those of the data that is being read.
        self._last_id = -1
        self._most_streams = 0  # That the other end takes.
        self._received = 0
        self._settings = Settings(client=self.is_from_caller)  # The other end's.
        self._decoder, self._encoder = Decoder(), Encoder()
        self._reader = frames.FrameReader(expects_preface=self.is_from_caller)
        self._outbox = [] if self.is_from_caller else [frames.PREFACE]
        self._outbox.append(SettingsFrame(settings=_SETTINGS).serialize())
        self._outbox.append(WindowUpdateFrame(0, _CONNECTION_WINDOW).serialize())
        self._will_flush = self._has_hung_up = False

    @property
    def has_room(self) -> bool:
        # No window holds headers back, so they would pile up for a replica that does not read.
        if self.is_retired or self.is_paused or not self._transport or self._transport.is_closing():
            return False
        return len(self._streams) < self._most_streams

    def takes(self, headers: Headers) -> bool:
        """Some servers end the whole connection over headers that are past their limit."""
        limit = self._settings.max_header_list_size
        return limit is None or sum(starmap(table_entry_size, headers)) <= limit

    def open(self, headers: Headers) -> Stream:
        self._last_id += 2
        self.is_retired |= self._last_id > _LAST_STREAM
        self.send_headers(self._last_id, headers, is_last=False)
        stream = self._streams[self._last_id] = Stream(self, self._last_id)
        return stream

    def forget(self, stream: Stream) -> None:
        self._streams.pop(stream.id, None)
        self._requests.pop(stream, None)
        if self.is_retired:
            self._flush_soon()

    def retire(self) -> None:
        """Take no more streams, and close once the last has ended."""
        if self.is_from_caller and not self.is_retired:
            self._go_away(ErrorCodes.NO_ERROR)
        self.is_retired = True
        self._flush_soon()

    def abort(self) -> None:
        if self._transport:
            self._transport.abort()

    def send_frame(self, frame: Frame) -> None:
        self._send(frame.serialize())

    def send_headers(self, id_: int, headers: Headers, is_last: bool) -> None:
        self._send(frames.header_frames(id_, self._encoder.encode(headers), is_last))

    def send_data(self, id_: int, data: bytes, is_last: bool) -> None:
        self.send_window -= len(data)
        self._send(frames.data_frames(id_, data, is_last))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.remote = (transport.get_extra_info("peername") or ("",))[0]
        keep_alive(transport)
        self._flush_soon()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport, self.is_retired = None, True
        self.settled.set()
        self.lost.set()
        for stream in list(self._streams.values()):
            stream.was_reset(ErrorCodes.CONNECT_ERROR)
        self._on_lost(self)

    def pause_writing(self) -> None:
        self.is_paused = True
        if self.is_from_caller and self._transport:
            # A caller that does not read must not pile up answers to its pings.
            self._transport.pause_reading()

    def resume_writing(self) -> None:
        self.is_paused = False
        if self._transport:
            self._transport.resume_reading()
        self._widen_streams(0)

    def data_received(self, data: bytes) -> None:
        try:
            for frame in self._reader.read(data):
                self._handle(frame)
        except ProtocolError as error:
            self._fail(error.error_code)
        except InvalidFrameError:
            self._fail(ErrorCodes.FRAME_SIZE_ERROR)
        except HyperframeError:
            self._fail(ErrorCodes.PROTOCOL_ERROR)
        except HPACKError:
            self._fail(ErrorCodes.COMPRESSION_ERROR)
        # Only now, so that a request which was cancelled at once costs a replica nothing.
        requests, self._requests = self._requests, {}
        for stream, headers in requests.items():
            if self._on_request:
                self._on_request(stream, headers)

    def _handle(self, frame: frames.Data | frames.HeaderBlock | Frame) -> None:
        match frame:
            case frames.HeaderBlock() if self.is_from_caller:
                self._receive_request(frame)
            case frames.HeaderBlock():
                self._receive_answer(frame)
            case frames.Data():
                self._received += len(frame.data) + frame.padding
                if self._received >= _REFILL_AFTER:
                    self.send_frame(WindowUpdateFrame(0, self._received))
                    self._received = 0
                if stream := self._stream(frame.stream_id):
                    stream.receive_data(frame.data, frame.padding, frame.is_last)
            case WindowUpdateFrame(stream_id=0):
                was_shut = not self.send_window
                self.send_window = widened(self.send_window, frame.window_increment)
                if was_shut:
                    self._widen_streams(0)
            case WindowUpdateFrame() if stream := self._stream(frame.stream_id):
                stream.widen(frame.window_increment)
            case RstStreamFrame() if stream := self._stream(frame.stream_id):
                stream.was_reset(frame.error_code)
            case PingFrame() if "ACK" not in frame.flags:
                self.send_frame(PingFrame(0, frame.opaque_data, flags=["ACK"]))
            case SettingsFrame() if "ACK" not in frame.flags:
                self._follow(frame.settings)
            case GoAwayFrame() if not self.is_from_caller:
                self.retire()
                for each in list(self._streams.values()):
                    if each.id > frame.last_stream_id:
                        each.was_reset(ErrorCodes.REFUSED_STREAM)

    def _stream(self, id_: int) -> Stream | None:
        """None if it has closed, which the other end may not have heard yet."""
        if id_ > self._last_id or id_ % 2 == 0:
            raise ProtocolError("that stream was never opened")
        return self._streams.get(id_)

    def _receive_request(self, block: frames.HeaderBlock) -> None:
        # Those of a stream that has closed are decoded too, since they may change the table.
        id_, headers, is_last = block.stream_id, self._decoder.decode(block.data), block.is_last
        if id_ > self._last_id and id_ % 2:
            request = self._streams[id_] = Stream(self, id_, check_request(headers))
            self._last_id = id_
            if self.is_retired or len(self._streams) > _MOST_STREAMS:
                request.close(ErrorCodes.REFUSED_STREAM)
                return
            self._requests[request] = headers
            if is_last:
                request.receive_data(b"", 0, is_last)
        elif stream := self._stream(id_):
            stream.receive_headers(headers, is_last)

    def _receive_answer(self, block: frames.HeaderBlock) -> None:
        stream = self._stream(block.stream_id)
        try:
            headers = self._decoder.decode(block.data)
            if stream:
                stream.receive_headers(headers, block.is_last)
        except ProtocolError as error:
            if stream:
                stream.reject(str(error))

    def _follow(self, changes: dict[int, int]) -> None:
        settings = self._settings
        # h2 checks each value. It would also keep those that it does not know.
        settings.update({code: changes[code] for code in SettingCodes if code in changes})
        settings.acknowledge()
        self.send_frame(SettingsFrame(flags=["ACK"]))
        if SettingCodes.HEADER_TABLE_SIZE in changes:
            self._encoder.resize_table(settings.header_table_size)
        self._most_streams = settings.max_concurrent_streams
        if change := settings.initial_window_size - self.initial_window:
            self.initial_window += change
            self._widen_streams(change)
        self.settled.set()

    def _widen_streams(self, change: int) -> None:
        for stream in list(self._streams.values()):
            stream.widen(change)

    def _go_away(self, code: int) -> None:
        last_id = max(self._last_id, 0) if self.is_from_caller else 0
        self.send_frame(GoAwayFrame(0, last_id, code))

    def _fail(self, code: int) -> None:
        self._requests.clear()
        self._go_away(code)
        self._flush()
        self.is_retired = True
        self.abort()

    def _send(self, data: bytes) -> None:
        self._outbox.append(data)
        self._flush_soon()

    def _flush_soon(self) -> None:
        """The frames of one turn of the event loop leave in one write."""
        if self._transport and not self._will_flush:
            self._will_flush = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        data, self._outbox, self._will_flush = b"".join(self._outbox), [], False
        if self._transport and not (self._has_hung_up or self._transport.is_closing()):
            if data:
                self._transport.write(data)
            if self.is_retired and not self._streams:
                self._hang_up(self._transport)

    def _hang_up(self, transport: asyncio.Transport) -> None:
        """A caller closes first, or its late frame would draw a reset that may lose an answer."""
        if not self.is_from_caller:
            transport.close()
            return
        self._has_hung_up = True
        with suppress(OSError):  # The other end has already gone.
            transport.write_eof()
        asyncio.get_running_loop().call_later(_LINGER, transport.close)
