"""Connections to an agent, on which each end first proves that it has the job's key.

A message is JSON, or else some bytes of a task's stream. The key is never sent, so a stranger who
listens at an agent's old port learns nothing.
"""

import json
import os
import socket
import struct
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, NamedTuple, Self

from tidecell.slurm.credentials import credentials_in

ADDRESSES = "TIDECELL_ADDRESSES_MAIN"
STDIN, STDOUT, STDERR, _JSON = range(4)
CHUNK = 2**16

_HEAD = struct.Struct("!BI")
_TIME_TO_MEET = 60  # An agent on a loaded node may be slow to answer.

Message = dict[str, Any]


class BrokenError(Exception):
    """The other end has gone, or was never the job's."""


class Chunk(NamedTuple):
    """Some of one task's stream. No bytes end the input."""

    stream: int
    rank: int
    data: bytes


class Wire:
    """One thread may receive while others send."""

    def __init__(self, peer: socket.socket, key: bytes, is_caller: bool) -> None:
        peer.setblocking(True)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Or an allocation would outlast a machine that vanished with its `salloc`.
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        self._peer, self._lock = peer, threading.Lock()
        self._connection = Connection(os.dup(peer.fileno()))
        steps = (answer_challenge, deliver_challenge)
        try:
            self._wait_at_most(_TIME_TO_MEET)
            for step in steps if is_caller else reversed(steps):
                step(self._connection, key)
            self._wait_at_most(0)
        except (AssertionError, AuthenticationError, EOFError, OSError):
            self.close()
            raise BrokenError("it did not answer as one of the job's nodes") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, **message: Any) -> None:
        self.send_chunk(Chunk(_JSON, 0, json.dumps(message).encode()))

    def send_chunk(self, chunk: Chunk) -> None:
        try:
            with self._lock:
                self._connection.send_bytes(_HEAD.pack(chunk.stream, chunk.rank) + chunk.data)
        except OSError:
            raise BrokenError("the connection has closed") from None

    def receive(self) -> Message | Chunk:
        try:
            data = self._connection.recv_bytes()
        except (EOFError, OSError):
            raise BrokenError("the connection has closed") from None
        chunk = Chunk(*_HEAD.unpack_from(data), data[_HEAD.size :])  # type: ignore[call-arg]
        return dict(json.loads(chunk.data)) if chunk.stream == _JSON else chunk

    def answer(self) -> Message:
        message = self.receive()
        assert not isinstance(message, Chunk)
        return message

    @property
    def own_address(self) -> str:
        return str(self._peer.getsockname()[0])

    def is_readable(self) -> bool:
        """Also once the other end has closed it."""
        return self._connection.poll()

    def close(self) -> None:
        with suppress(OSError):
            self._peer.shutdown(socket.SHUT_RDWR)  # It ends another thread's wait.
        with self._lock:
            self._connection.close()
        self._peer.close()

    def _wait_at_most(self, seconds: int) -> None:
        self._peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))


class Agents(NamedTuple):
    """Those of one start of a job, by node."""

    addresses: list[str]
    key: bytes

    @classmethod
    def named_in(cls, environment: Mapping[str, str]) -> Self | None:
        if not ((key := credentials_in(environment).key) and environment.get(ADDRESSES)):
            return None
        return cls(environment[ADDRESSES].split(","), bytes.fromhex(key))

    def call(self, node: int, patience: float = 0.0, **request: Any) -> Wire:
        """With `patience` it waits for an agent that has yet to listen."""
        host, _, port = self.addresses[node].rpartition(":")
        until = time.monotonic() + patience
        while True:
            try:
                peer = socket.create_connection((host, int(port)), _TIME_TO_MEET)
                break
            except OSError as error:
                if time.monotonic() >= until:
                    why = error.strerror or "it does not answer"
                    raise BrokenError(f"cannot reach the node at {host}:{port}: {why}") from None
                time.sleep(0.05)
        wire = Wire(peer, self.key, is_caller=True)
        wire.send(**request)
        return wire

    def tell(self, nodes: range | list[int] | None = None, **request: Any) -> list[int]:
        """Returns those of the nodes, by default all, that did not hear it."""
        deaf = []
        for node in range(len(self.addresses)) if nodes is None else nodes:
            try:
                with self.call(node, **request) as wire:
                    wire.answer()
            except BrokenError:
                deaf.append(node)
        return deaf
