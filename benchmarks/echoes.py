"""Callers and replicas that echo a message in each protocol, with as little work as it allows.

A library such as grpcio takes several times a proxy's CPU for each message. On two cores the
latencies would then be those of the wait for a core.

As a script, with a kind of message as its argument, it is the replica.
"""

import asyncio
import os
import re
import socket
import struct
import sys
from base64 import b64encode
from hashlib import sha1
from itertools import chain, count, cycle

import hpack

MOVE = bytes(range(64))
HTTP_ANSWER = b"HTTP/1.1 200 OK\r\nContent-Length: 64\r\n\r\n" + MOVE

MASK = b"mask"
WEBSOCKET_MOVE = b"\x82\xc0" + MASK + bytes(a ^ b for a, b in zip(MOVE, cycle(MASK)))
WEBSOCKET_SALT = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
UPGRADE = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 4, 6, 8
END_STREAM, ACK, END_HEADERS = 1, 1, 4
FRAME_HEAD = struct.Struct("!xHBBL")
GRPC_MOVE = struct.pack("!xL", len(MOVE)) + MOVE
GRPC = ("content-type", "application/grpc")


def frame(kind, flags, stream, body=b""):
    return FRAME_HEAD.pack(len(body), kind, flags, stream) + body


# These windows outlast any run. A proxy's own never fill, with one message in flight.
OPENING = frame(SETTINGS, 0, 0, struct.pack("!HL", 4, 2**30))
OPENING += frame(WINDOW_UPDATE, 0, 0, struct.pack("!L", 2**30))


def compressed(*heads):
    """Each in turn, without end. After one turn they point into the table, as real ones do."""
    encode = hpack.Encoder().encode
    return chain([encode(each) for each in heads], cycle([encode(each) for each in heads]))


class Frames:
    """Reads HTTP/2, and answers its settings and pings."""

    def __init__(self, write, skipped=0):
        self.write, self.skipped, self.rest = write, skipped, b""

    def read(self, data):
        data, at = self.rest + data, self.skipped
        while (start := at + FRAME_HEAD.size) <= len(data):
            length, kind, flags, stream = FRAME_HEAD.unpack_from(data, at)
            if start + length > len(data):
                break
            at = start + length
            if kind in (DATA, HEADERS):
                yield kind, stream, data[start:at], flags & END_STREAM
            elif kind in (SETTINGS, PING) and not flags & ACK:
                self.write(frame(kind, ACK, 0, data[start:at] if kind == PING else b""))
        self.rest, self.skipped = data[at:], max(0, at - len(data))


class Replica(asyncio.Protocol, asyncio.DatagramProtocol):
    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.transport.write(data)

    def datagram_received(self, data, address):
        self.transport.sendto(data, address)


class HttpReplica(Replica):
    def data_received(self, data):
        self.transport.write(HTTP_ANSWER)


class WebSocketReplica(Replica):
    def data_received(self, data):
        if data.startswith(b"GET"):
            key = re.search(rb"(?i)Sec-WebSocket-Key: (\S+)", data)[1]
            proof = b64encode(sha1(key + WEBSOCKET_SALT).digest())
            head = b"HTTP/1.1 101 Switching Protocols\r\n%bSec-WebSocket-Accept: %b\r\n\r\n"
            self.transport.write(head % (UPGRADE, proof))
        elif data[:2] == WEBSOCKET_MOVE[:2]:
            move = int.from_bytes(data[6:]) ^ int.from_bytes(data[2:6] * 16)
            self.transport.write(b"\x82\x40" + move.to_bytes(64))
        else:
            self.transport.close()


class GrpcStreamReplica(Replica):
    answers = ([(":status", "200"), GRPC],)

    def connection_made(self, transport):
        super().connection_made(transport)
        transport.write(OPENING)
        self.frames, self.heads = Frames(transport.write, len(PREFACE)), compressed(*self.answers)
        self.requests = {}

    def data_received(self, data):
        if answers := b"".join([self.answer(*each) for each in self.frames.read(data)]):
            self.transport.write(answers)

    def answer(self, kind, stream, body, _):
        if kind == HEADERS:
            return frame(HEADERS, END_HEADERS, stream, next(self.heads))
        return frame(DATA, 0, stream, body)


class GrpcCallReplica(GrpcStreamReplica):
    answers = ([(":status", "200"), GRPC], [("grpc-status", "0")])

    def answer(self, kind, stream, body, is_last):
        request = self.requests.pop(stream, b"") + (body if kind == DATA else b"")
        if not is_last:
            self.requests[stream] = request
            return b""
        answer = frame(HEADERS, END_HEADERS, stream, next(self.heads))
        answer += frame(DATA, 0, stream, request)
        return answer + frame(HEADERS, END_HEADERS | END_STREAM, stream, next(self.heads))


class Caller:
    """One connection, with at most one message in flight. Only a true echo counts as an answer."""

    transport, message = socket.SOCK_STREAM, MOVE

    def __init__(self, address, authority):
        host, port = address.split(":")
        self.line, self.received = socket.socket(type=self.transport), b""
        if self.transport == socket.SOCK_STREAM:
            self.line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.line.connect((host, int(port)))
        self.fileno, self.close = self.line.fileno, self.line.close
        self.begin(authority.encode())

    def begin(self, authority):
        pass

    def send(self):
        self.line.sendall(self.message)

    def receive(self):
        """Whether the answer is now whole."""
        data = self.line.recv(4096)
        assert data, f"the connection closed after {self.received}"
        if is_whole := self.take(data):
            self.received = b""
        return is_whole

    def take(self, data):
        self.received += data
        return self.received.endswith(MOVE)


class UdpCaller(Caller):
    transport = socket.SOCK_DGRAM


class HttpCaller(Caller):
    def begin(self, authority):
        self.message = b"GET /move HTTP/1.1\r\nHost: %b\r\n\r\n" % authority


class WebSocketCaller(Caller):
    message = WEBSOCKET_MOVE

    def begin(self, authority):
        head = b"GET / HTTP/1.1\r\nHost: %b\r\n%b" % (authority, UPGRADE)
        head += b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: %b\r\n\r\n" % b64encode(bytes(16))
        self.line.sendall(head)
        assert (answer := self.line.recv(4096)).startswith(b"HTTP/1.1 101"), answer


class GrpcCaller(Caller):
    """Each message is a call, with the headers that grpcio sends and a deadline."""

    def begin(self, authority):
        head = [(":method", "POST"), (":scheme", "http"), (":path", "/Echo/Move")]
        head += [(":authority", authority), GRPC, ("te", "trailers"), ("user-agent", "echoes")]
        head += [("grpc-accept-encoding", "identity, deflate, gzip")]
        # A deadline differs from call to call, so it is spelled out in each.
        self.heads = compressed([*head, hpack.NeverIndexedHeaderTuple("grpc-timeout", "599987m")])
        self.frames, self.streams = Frames(self.line.sendall), count(1, 2)
        self.line.sendall(PREFACE + OPENING)

    def send(self):
        head = frame(HEADERS, END_HEADERS, stream := next(self.streams), next(self.heads))
        self.line.sendall(head + frame(DATA, END_STREAM, stream, GRPC_MOVE))

    def take(self, data):
        has_ended = False
        for kind, _, body, is_last in self.frames.read(data):
            self.received += body if kind == DATA else b""
            has_ended |= is_last
        assert not has_ended or self.received == GRPC_MOVE, "a call failed"
        return has_ended


class GrpcStreamCaller(GrpcCaller):
    def begin(self, authority):
        super().begin(authority)
        self.line.sendall(frame(HEADERS, END_HEADERS, 1, next(self.heads)))

    def send(self):
        self.line.sendall(frame(DATA, 0, 1, GRPC_MOVE))

    def take(self, data):
        super().take(data)
        return self.received == GRPC_MOVE


# The protocol, the caller and the replica of each kind of message.
KINDS = {
    "http": ("http", HttpCaller, HttpReplica),
    "websocket": ("http", WebSocketCaller, WebSocketReplica),
    "grpc-call": ("grpc", GrpcCaller, GrpcCallReplica),
    "grpc-stream": ("grpc", GrpcStreamCaller, GrpcStreamReplica),
    "tcp": ("tcp", Caller, Replica),
    "udp": ("udp", UdpCaller, Replica),
}


async def serve(kind, host, port):
    loop, (protocol, _, replica) = asyncio.get_running_loop(), KINDS[kind]
    if protocol == "udp":
        await loop.create_datagram_endpoint(replica, (host, port))
    else:
        await loop.create_server(replica, host, port)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], os.environ["TIDECELL_HOST"], int(os.environ["PORT"])))
