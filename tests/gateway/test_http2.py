"""The gateway's HTTP/2, frame by frame, against the hpack and h2 libraries."""

import asyncio
import random

import hpack
import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import DenialOfServiceError
from h2.settings import SettingCodes
from hyperframe.frame import (
    ContinuationFrame,
    DataFrame,
    GoAwayFrame,
    HeadersFrame,
    PingFrame,
    PushPromiseFrame,
    RstStreamFrame,
    SettingsFrame,
    WindowUpdateFrame,
)

from tidecell.gateway.http2.frames import PREFACE, FrameReader, header_frames
from tidecell.gateway.http2.headers import Decoder, Encoder
from tidecell.gateway.http2.link import Link
from tidecell.gateway.http2.stream import STREAM_WINDOW, Part

pytestmark = pytest.mark.anyio

REQUEST = [(b":method", b"POST"), (b":scheme", b"http"), (b":path", b"/a"), (b":authority", b"b")]
OK = [(b":status", b"200")]
GOODBYE = b"the end"


class Wire(asyncio.Transport):
    """It keeps what a link writes."""

    def __init__(self, link):
        super().__init__({"socket": self})
        self.link, self.written, self.is_closed = link, b"", False
        link.connection_made(self)

    def setsockopt(self, *_):
        pass

    resume_reading = setsockopt

    def is_closing(self):
        return self.is_closed

    def write(self, data):
        self.written += data

    def abort(self):
        self.is_closed = True

    def write_eof(self):
        self.written += GOODBYE

    async def take(self):
        await asyncio.sleep(0)
        written, self.written = self.written, b""
        return written

    async def answers_to(self, *frames):
        self.link.data_received(b"".join(f if type(f) is bytes else f.serialize() for f in frames))
        return list(FrameReader(expects_preface=False).read(await self.take()))


async def from_caller(on_request):
    wire = Wire(Link(lambda _: None, on_request))
    await wire.answers_to(PREFACE, SettingsFrame())
    return wire


def head(headers, id_=1, *flags):
    block = headers if type(headers) is bytes else hpack.Encoder().encode(headers, huffman=False)
    return HeadersFrame(id_, block, flags=["END_HEADERS", *flags])


@pytest.mark.parametrize("ours_encodes", [True, False])
def test_headers_pass_to_and_from_hpack_while_the_table_fills_and_is_resized(ours_encodes):
    draw = random.Random(1)
    ours, theirs = (Encoder(), hpack.Decoder()) if ours_encodes else (Decoder(), hpack.Encoder())
    usual = [(b"k%d" % number, b"") for number in range(90)] + REQUEST
    odd = [(b"long", b"\xff" * size) for size in (127, 900, 4100)]
    odd += [hpack.NeverIndexedHeaderTuple(*usual[0])]
    for size in (4096, 300, 0, 1000):
        if ours_encodes:
            ours.resize_table(size)
            theirs.max_allowed_table_size = size
        else:
            theirs.header_table_size = size
        for number in range(60):
            sent = draw.choices(usual, k=20) + (odd if number % 25 == 24 else [])
            if ours_encodes:
                got = theirs.decode(ours.encode(sent), raw=True)
            else:
                got = ours.decode(theirs.encode(sent, huffman=number % 2))
            assert got == sent
            assert len(sent) == 20 or not got[-1].indexable


def test_a_resized_table_is_first_emptied_since_a_smaller_size_may_have_gone_unseen():
    encoder = Encoder()
    encoder.resize_table(2**20)
    assert encoder.encode([]) == b"\x20\x3f\xe1\x1f"  # The sizes 0 and 4,096.


def test_a_repeated_field_takes_one_byte_unless_it_is_a_secret():
    encoder, secret = Encoder(), [(b"authorization", b"Bearer key")]
    encoder.encode(REQUEST + secret)
    assert len(encoder.encode(REQUEST)) == len(REQUEST)
    assert b"Bearer key" in encoder.encode(secret)


UNFINISHED = HeadersFrame(1, b"")
MALFORMED = {
    ErrorCodes.PROTOCOL_ERROR: {
        "a capital": [head([*REQUEST, (b"A", b"")])],
        "no name": [head([*REQUEST, (b"", b"a")])],
        "a line break": [head([*REQUEST, (b"a", b"b\r\nc: d")])],
        "a blank path": [head([*REQUEST[:2], (b":path", b" "), REQUEST[3]])],
        "a header of HTTP/1": [head([*REQUEST, (b"transfer-encoding", b"")])],
        "another te": [head([*REQUEST, (b"te", b"gzip")])],
        "no method": [head(REQUEST[1:])],
        "a tunnel with a path": [head([(b":method", b"CONNECT"), *REQUEST[1:]])],
        "no host": [head(REQUEST[:3])],
        "two hosts": [head([*REQUEST, (b"host", b"c")])],
        "two paths": [head([*REQUEST, (b":path", b"/b")])],
        "a late pseudo-header": [head([(b"a", b""), *REQUEST])],
        "a status": [head(OK + REQUEST)],
        "no length": [head([*REQUEST, (b"content-length", b"-1")])],
        "too short": [head([*REQUEST, (b"content-length", b"1")], 1, "END_STREAM")],
        "too long": [head([*REQUEST, (b"content-length", b"1")]), DataFrame(1, b"ab")],
        "an even stream": [head(REQUEST, 2)],
        "an idle stream": [DataFrame(1, b"a")],
        "data after the end": [head(REQUEST, 1, "END_STREAM"), DataFrame(1, b"a")],
        "trailers with no end": [head(REQUEST), head([(b"a", b"")])],
        "a pseudo-header in trailers": [head(REQUEST), head(OK, 1, "END_STREAM")],
        "too much padding": [head(REQUEST), b"\0\0\1\0\x08\0\0\0\1\x09"],
        "data amid headers": [UNFINISHED, DataFrame(1)],
        "another stream's continuation": [UNFINISHED, ContinuationFrame(3)],
        "a stray continuation": [ContinuationFrame(1)],
        "a push": [PushPromiseFrame(1, 2)],
        "a setting out of range": [b"\0\0\6\4\0\0\0\0\0\0\2\0\0\0\2"],
    },
    ErrorCodes.COMPRESSION_ERROR: {
        "an index past the table": [head(b"\xbe")],
        "a field cut short": [head(b"\0\1a\5b")],
        "a number with no end": [head(b"\xff" * 100)],
        "bad Huffman code": [head(b"\0\1a\x81\0")],
        "too large a table": [head(b"\x3f\xe2\x1f")],
    },
    ErrorCodes.ENHANCE_YOUR_CALM: {
        "headers that inflate": [head(REQUEST + [(b"a", b"b" * 4000)] * 17)],
        "long continuations": [UNFINISHED, *[ContinuationFrame(1, bytes(2**14))] * 5],
        "many continuations": [UNFINISHED, *[ContinuationFrame(1)] * 65],
    },
    ErrorCodes.FRAME_SIZE_ERROR: {
        "the start of a large frame": [b"\1\0\0\0\0\0\0\0\1"],
        "a short ping": [b"\0\0\1\6\0\0\0\0\0\0"],
    },
    ErrorCodes.FLOW_CONTROL_ERROR: {
        "data past the window": [head(REQUEST), *[DataFrame(1, bytes(2**14))] * 17],
        "too wide a window": [WindowUpdateFrame(0, 2**31 - 1)],
    },
}


async def test_whatever_is_malformed_ends_its_connection_and_begins_no_call():
    begun = []
    for code, cases in MALFORMED.items():
        for name, frames in cases.items():
            wire = await from_caller(lambda *request: begun.append(request))
            codes = [(type(each), each.error_code) for each in await wire.answers_to(*frames)]
            assert (codes, wire.is_closed, begun) == ([(GoAwayFrame, code)], True, []), name
    wire = Wire(Link(lambda _: None, print))
    await wire.answers_to(b"GET / HTTP/1.1\r\n")
    assert wire.is_closed


@pytest.mark.parametrize("frame", [DataFrame(1, b"a"), head(b"\xbe"), head(OK, 3)])
async def test_a_malformed_answer_ends_the_replicas_connection(frame):
    wire = Wire(Link(lambda _: None))
    stream = wire.link.open(REQUEST)
    await wire.take()
    await wire.answers_to(SettingsFrame(), frame)
    assert (wire.is_closed, list(stream.inbox)) == (True, [])


async def test_faulty_headers_in_an_answer_end_only_their_stream_and_the_table_keeps_step():
    wire, encoder = Wire(Link(lambda _: None)), hpack.Encoder()
    await wire.take()
    await wire.answers_to(SettingsFrame())
    faults = [[(b"a", b"b\n")], [(b"A", b"")], [(b"connection", b"")], REQUEST]
    faults += [[(b"a", b"b" * 3000)] * 22, [(b"a", b"b" * 2**17)]]
    # The second time, a field comes from the table.
    for number, fault in enumerate(each for each in faults for _ in range(2)):
        spoiled, sound = wire.link.open(REQUEST), wire.link.open(REQUEST)
        await wire.take()
        late = [(b"late", b"%d" % number)]
        block = encoder.encode(OK + fault + late, huffman=False)
        [reset] = await wire.answers_to(
            header_frames(spoiled.id, block, False),
            DataFrame(spoiled.id, b"a"),
            head(encoder.encode(OK + late), sound.id),
        )
        assert (reset.stream_id, reset.error_code) == (spoiled.id, spoiled.reset_with)
        assert [*spoiled.inbox, *sound.inbox] == [Part(OK + late, False)]


def test_a_huge_value_is_not_decoded_but_empties_the_table():
    decoder = Decoder()
    decoder.decode(b"\x40\1a\1b")
    with pytest.raises(DenialOfServiceError):
        decoder.decode(b"\x40\1a\xff\x81\xff\x07" + b"\xff" * 2**17)  # No Huffman code.
    with pytest.raises(hpack.InvalidTableIndex):
        decoder.decode(b"\xbe")


async def test_a_link_that_cannot_write_takes_no_new_call():
    wire = Wire(link := Link(lambda _: None))
    await wire.take()
    await wire.answers_to(SettingsFrame())
    link.pause_writing()
    assert not link.has_room
    link.resume_writing()
    assert link.has_room
    wire.abort()  # The link hears of it only in the next turn of the event loop.
    assert not link.has_room


async def test_a_call_is_not_begun_if_it_is_cancelled_at_once_or_is_one_too_many():
    begun = []
    wire = await from_caller(lambda stream, _: begun.append(stream.id))
    block = hpack.Encoder().encode(REQUEST)
    requests = [head(block, id_) for id_ in range(3, 2005, 2)]
    cancelled = [head(block), RstStreamFrame(1, ErrorCodes.CANCEL), DataFrame(1, b"late")]
    [refusal] = await wire.answers_to(*cancelled, *requests)
    assert (refusal.stream_id, refusal.error_code) == (2003, ErrorCodes.REFUSED_STREAM)
    assert begun == list(range(3, 2003, 2))


async def test_a_retired_link_finishes_its_streams_and_lets_its_caller_close_first():
    begun = []
    wire = await from_caller(lambda stream, _: begun.append(stream))
    await wire.answers_to(head(REQUEST, 1, "END_STREAM"))
    wire.link.retire()
    goaway, refusal = await wire.answers_to(head(REQUEST, 3))
    assert (goaway.last_stream_id, refusal.error_code) == (1, ErrorCodes.REFUSED_STREAM)
    [stream] = begun
    stream.send(Part(b"answer", is_last=True))
    stream.close()
    assert (await wire.take()).endswith(b"answer" + GOODBYE)
    assert (await wire.answers_to(PingFrame()), wire.is_closed) == ([], False)


class Relay:
    """h2's client and server, with a pair of links between them. Bytes arrive in odd pieces."""

    def __init__(self, **settings):
        self.client, self.server = H2Connection(), H2Connection(H2Configuration(client_side=False))
        self.to_client = Wire(Link(lambda _: None, self._join))
        self.to_server = Wire(Link(lambda _: None))
        self.client.initiate_connection()
        self.server.initiate_connection()
        self.server.update_settings({SettingCodes[k]: v for k, v in settings.items()})

    def _join(self, stream, headers):
        self.stream = stream
        stream.peer = self.to_server.link.open(headers)
        stream.peer.peer = stream
        stream.forward()

    async def settle(self):
        """What the client and the server then saw."""
        seen = []
        for _ in range(3):
            for end, wire in (self.client, self.to_client), (self.server, self.to_server):
                data, at = end.data_to_send(), 0
                for to in (*range(1, 40), *range(40, len(data) + 997, 997)):
                    wire.link.data_received(data[at:to])
                    at = to
                seen += end.receive_data(await wire.take())
        return seen


def data_in(seen):
    return b"".join(each.data for each in seen if isinstance(each, events.DataReceived))


async def test_padding_priorities_long_headers_and_trailers_pass():
    relay, long = Relay(HEADER_TABLE_SIZE=0), [(b"long", b"~" * 17_000)]
    await relay.settle()
    relay.client.ping(b"12345678")
    relay.client.send_headers(1, REQUEST, priority_weight=3)
    relay.client.send_data(1, b"move", pad_length=7, end_stream=True)
    seen = await relay.settle()
    relay.server.send_headers(1, [(b":status", b"100")])
    relay.server.send_headers(1, OK + long)
    relay.server.send_data(1, b"answer")
    relay.server.send_headers(1, [(b"grpc-status", b"0")], end_stream=True)
    seen += await relay.settle()
    heads = [each.headers for each in seen if hasattr(each, "headers")]
    assert heads == [REQUEST, OK + long, [(b"grpc-status", b"0")]]
    assert data_in(seen) == b"moveanswer"
    kinds = [type(each) for each in seen]
    assert (kinds.count(events.StreamEnded), kinds.count(events.PingAckReceived)) == (2, 1)


async def test_a_caller_may_send_only_a_window_more_than_its_replica_takes():
    relay, content = Relay(INITIAL_WINDOW_SIZE=10), random.Random(1).randbytes(STREAM_WINDOW)
    await relay.settle()
    relay.client.send_headers(1, REQUEST)
    for at in range(0, len(content), 2**9):
        relay.client.send_data(1, content[at : at + 2**9])
    assert data_in(await relay.settle()) == content[:10]
    assert relay.client.local_flow_control_window(1) == 0
    assert len(relay.stream.inbox) <= STREAM_WINDOW // 2**10
    # The stream's window falls below nothing, and then opens wider than the connection's.
    relay.server.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 0})
    relay.server.increment_flow_control_window(15, 1)
    assert data_in(await relay.settle()) == content[10:15]
    relay.server.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 2**20})
    assert data_in(await relay.settle()) == content[15 : 2**16 - 1]
    relay.to_server.link.pause_writing()
    relay.server.increment_flow_control_window(2**20)
    assert data_in(await relay.settle()) == b""
    relay.to_server.link.resume_writing()
    assert data_in(await relay.settle()) == content[2**16 - 1 :]
    assert relay.client.local_flow_control_window(1) > STREAM_WINDOW * 7 // 8
