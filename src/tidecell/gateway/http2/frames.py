"""Frames from bytes, and bytes from frames.

hyperframe handles all but plain DATA and HEADERS frames. A call has ten of those, and hyperframe's
objects for them would nearly double its cost.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from h2.exceptions import DenialOfServiceError, FrameTooLargeError, ProtocolError
from hyperframe.frame import ContinuationFrame, DataFrame, Frame, HeadersFrame, PushPromiseFrame

from tidecell.gateway.http2.headers import LARGEST_HEADERS

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

_LARGEST = 2**14  # Every end takes a frame of this size.
_HEAD = struct.Struct("!BHBBL")  # The length in two pieces, the type, the flags and the stream.
_DATA, _HEADERS, _CONTINUATION = 0, 1, 9
_END_STREAM, _END_HEADERS = 1, 4
_ID_BITS = 2**31 - 1
# A replica's error may quote a whole request. It is read to its end, to spare the other calls.
_LARGEST_FROM_A_REPLICA = 2**24
_SMALLEST_FRAGMENT = 2**10  # What a frame of a block counts for, so that empty ones have a limit.


@dataclass(slots=True)
class Data:
    """A DATA frame. Its padding counts against the windows."""

    stream_id: int
    data: bytes
    is_last: bool
    padding: int = 0


@dataclass(slots=True)
class HeaderBlock:
    """A HEADERS frame, with its CONTINUATION frames."""

    stream_id: int
    data: bytes
    is_last: bool


class FrameReader:
    """It holds at most one unfinished frame and one unfinished block of headers."""

    def __init__(self, expects_preface: bool) -> None:
        self._preface = PREFACE if expects_preface else b""  # What is still to come of it.
        self._rest = b""
        self._block: HeaderBlock | None = None
        self._fragments: list[bytes] = []
        self._largest_block = LARGEST_HEADERS if expects_preface else _LARGEST_FROM_A_REPLICA
        self._room = 0

    def read(self, received: bytes) -> Iterator[Data | HeaderBlock | Frame]:
        """Raises ProtocolError or HyperframeError."""
        if preface := self._preface:
            if not preface.startswith(received[: len(preface)]):
                raise ProtocolError("that is not HTTP/2")
            self._preface, received = preface[len(received) :], received[len(preface) :]
        data, at = self._rest + received, 0
        while (start := at + _HEAD.size) <= len(data):
            high, length, kind, flags, id_ = _HEAD.unpack_from(data, at)
            if high or length > _LARGEST:
                raise FrameTooLargeError("a frame is too large")
            if (end := start + length) > len(data):
                break
            shape = None if self._block else (kind, flags & ~_END_STREAM)
            if shape == (_DATA, 0):
                yield Data(id_ & _ID_BITS, data[start:end], bool(flags & _END_STREAM))
            elif shape == (_HEADERS, _END_HEADERS):
                yield HeaderBlock(id_ & _ID_BITS, data[start:end], bool(flags & _END_STREAM))
            elif frame := self._parse(memoryview(data)[at:end]):
                yield frame
            at = end
        self._rest = data[at:]

    def _parse(self, whole: memoryview) -> Data | HeaderBlock | Frame | None:
        """None while a block of headers is unfinished."""
        frame, length = Frame.parse_frame_header(whole[: _HEAD.size])
        frame.parse_body(whole[_HEAD.size :])
        id_, block = frame.stream_id, self._block
        match frame:
            case ContinuationFrame() if block and block.stream_id == id_:
                self._fragments.append(frame.data)
                self._room -= max(len(frame.data), _SMALLEST_FRAGMENT)
                if self._room < 0:
                    raise DenialOfServiceError("the headers are too large")
            case _ if block or isinstance(frame, ContinuationFrame | PushPromiseFrame):
                raise ProtocolError("that frame has no place here")
            case HeadersFrame():
                self._block = block = HeaderBlock(id_, b"", "END_STREAM" in frame.flags)
                self._fragments, self._room = [frame.data], self._largest_block - len(frame.data)
            case DataFrame():
                return Data(id_, frame.data, "END_STREAM" in frame.flags, length - len(frame.data))
            case _:
                return frame
        if "END_HEADERS" not in frame.flags:
            return None
        block.data, self._block, self._fragments = b"".join(self._fragments), None, []
        return block


def data_frames(id_: int, data: bytes, is_last: bool) -> bytes:
    if len(data) > _LARGEST:
        first = _frame(_DATA, 0, id_, data[:_LARGEST])
        return first + data_frames(id_, data[_LARGEST:], is_last)
    return _frame(_DATA, _END_STREAM * is_last, id_, data)


def header_frames(id_: int, block: bytes, is_last: bool) -> bytes:
    frames, kind, flags = b"", _HEADERS, _END_STREAM * is_last
    while len(block) > _LARGEST:
        frames += _frame(kind, flags, id_, block[:_LARGEST])
        block, kind, flags = block[_LARGEST:], _CONTINUATION, 0
    return frames + _frame(kind, flags | _END_HEADERS, id_, block)


def _frame(kind: int, flags: int, id_: int, body: bytes) -> bytes:
    return _HEAD.pack(0, len(body), kind, flags, id_) + body
