"""A kubelet's `exec` and `portForward`, as the API server calls them.

It turns a client's WebSocket for `exec` into SPDY, and passes that for a port on as it is.
"""

import json
import os
import select
import socket
import struct
import subprocess
import termios
import zlib
from contextlib import ExitStack, suppress

import wsproto
from wsproto import events

_SYN_STREAM, _SYN_REPLY, _PING, _FIN = 1, 2, 6, 1
_CHUNK = 2**15


def _readable(connection, others, writers=(), wants_more=True):
    if wants_more and connection.pending():
        return [connection], select.select([], writers, [], 0)[1]
    return select.select([*[connection] * wants_more, *others], writers, [], 0.02)[:2]


class _Spdy:
    """Headers are never read, since the API server opens its streams in a fixed order."""

    def __init__(self, connection, names):
        self.connection, self.ids, self.awaited = connection, {}, list(names)
        self._received, self._deflate = b"", zlib.compressobj()

    def receive(self):
        """The stream, data and flags of each data frame that has come."""
        if not (data := self.connection.recv(_CHUNK)):
            raise ConnectionResetError
        self._received += data
        while len(self._received) >= 8:
            first, second = struct.unpack_from("!II", self._received)
            if len(self._received) < (end := 8 + (second & 0xFFFFFF)):
                break
            frame, self._received = self._received[:end], self._received[end:]
            if not first >> 31:
                yield self.ids[first], frame[8:], second >> 24
            elif first & 0xFFFF == _PING:
                self.connection.sendall(frame)
            elif first & 0xFFFF == _SYN_STREAM:
                self.ids[int.from_bytes(frame[8:12])] = self.awaited.pop(0)
                none = self._deflate.compress(bytes(4)) + self._deflate.flush(zlib.Z_SYNC_FLUSH)
                self._frame(0x80030000 | _SYN_REPLY, 0, frame[8:12] + none)

    def send(self, name, data, flags=0):
        self._frame(next(id_ for id_, each in self.ids.items() if each == name), flags, data)

    def _frame(self, first, flags, data):
        self.connection.sendall(struct.pack("!II", first, flags << 24 | len(data)) + data)


def serve_exec(connection, container, query):
    """As under containerd, the command goes on if the caller leaves."""
    streams = {"input": "stdin", "output": "stdout", "error": "stderr", "tty": "resize"}
    spdy = _Spdy(connection, ["status", *(name for key, name in streams.items() if key in query)])
    connection.sendall(
        b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n"
        b"X-Stream-Protocol-Version: v4.channel.k8s.io\r\n\r\n"
    )
    frames = []
    while spdy.awaited:
        frames += spdy.receive()
    if "tty" in query:
        master, slave = os.openpty()
        process = container.enter(["setsid", "--ctty", *query["command"]], slave, slave, slave)
        os.close(slave)
        stdin, outputs = open(master, "r+b", buffering=0), {master: "stdout"}  # noqa: PTH123, SIM115
    else:
        process = container.enter(["setsid", *query["command"]], *[subprocess.PIPE] * 3)
        stdin = process.stdin
        outputs = {getattr(process, n).fileno(): n for n in ("stdout", "stderr")}
    os.set_blocking(stdin.fileno(), False)
    typed, has_ended = b"", "input" not in query
    while outputs:
        for name, data, flags in frames:
            if name == "stdin":
                typed, has_ended = typed + data, has_ended or flags & _FIN
            for size in map(json.loads, data.split() if name == "resize" else ()):
                termios.tcsetwinsize(stdin, (size["Height"], size["Width"]))
        if has_ended and not typed and "tty" not in query:
            stdin.close()
        ready, writable = _readable(connection, outputs, [stdin] * bool(typed), len(typed) < _CHUNK)
        frames = list(spdy.receive()) if connection in ready else []
        try:
            typed = typed[os.write(stdin.fileno(), typed) :] if writable else typed
        except OSError:
            typed = b""
        for file in outputs.keys() & ready:
            data = b""
            with suppress(OSError):
                data = os.read(file, _CHUNK)
            if not data:
                del outputs[file]
            elif outputs[file] in spdy.ids.values():
                spdy.send(outputs[file], data)
    code = process.wait()
    causes = [{"reason": "ExitCode", "message": str(code if code >= 0 else 128 - code)}]
    failure = {"status": "Failure", "reason": "NonZeroExitCode", "details": {"causes": causes}}
    spdy.send("status", json.dumps(failure if code else {"status": "Success"}).encode())
    for name in spdy.ids.values():
        spdy.send(name, b"", _FIN)
    stdin.close()
    while connection.recv(_CHUNK):
        continue


def serve_port(connection, path, headers, port):
    """A runtime connects to localhost in the pod's network, which here is the machine's."""
    ws = wsproto.WSConnection(wsproto.ConnectionType.SERVER)
    ws.initiate_upgrade_connection([(k.encode(), v.encode()) for k, v in headers.items()], path)
    next(ws.events())

    def send(event):
        connection.sendall(ws.send(event))

    send(events.AcceptConnection("v4.channel.k8s.io"))
    for channel in (0, 1):
        send(events.BytesMessage(struct.pack("<BH", channel, port)))
    with ExitStack() as stack:
        stack.callback(send, events.CloseConnection(1000))
        try:
            inside = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        except ConnectionRefusedError:
            said = f"error forwarding port {port}: dial tcp4 127.0.0.1:{port}: connect: connection refused"  # noqa: E501
            return send(events.BytesMessage(b"\1" + said.encode()))
        message = b""
        while True:
            ready, _ = _readable(connection, [inside])
            if inside in ready:
                if not (data := inside.recv(_CHUNK)):
                    return None
                send(events.BytesMessage(b"\0" + data))
            if connection in ready:
                ws.receive_data(connection.recv(_CHUNK) or None)
            for event in ws.events():
                if isinstance(event, events.CloseConnection):
                    return None
                if isinstance(event, events.BytesMessage):
                    message += event.data
                    if event.message_finished:
                        inside.sendall(message[1:])
                        message = b""
