"""Where torchrun's agents meet: `rendezvous.py HOST PORT`.

It answers the part of the TCPStore protocol that they use, and lives in none of the replicas, so
any of those may go. It runs in a job's own image, so it imports only the standard library.
"""

from __future__ import annotations

import asyncio
import base64
import re
import struct
import sys
from collections.abc import Callable
from functools import cache

VALIDATE, SET, COMPARE_SET, GET, ADD, CHECK, WAIT, COUNT, DELETE, APPEND = range(10)
MULTI_GET, MULTI_SET, CANCEL_WAIT, PING = range(10, 14)

TORCH_VERSION = "2.13"  # Whose protocol this is. Agents do not tell their own version.

_MAGIC = 0x3C85F7CE
_YES, _NO = b"\0", b"\1"
_LONGEST = 2**26
_ROUND = re.compile(rb"/torch\.rendezvous\.([^/]*)\.(\d+)/")
# A datetime of this century, in the pickled state that agents keep here in Base64.
_TIME = re.compile(rb"C\n\x07.{9}", re.DOTALL)
_LONG_AGO = b"C\n\x07\xd0\x01\x01" + bytes(6)
_MOST_ROUNDS = 6  # With the same agents. A resize takes up to three.


class Store:
    """The keys and values, as torch's TCPStore keeps them."""

    def __init__(self) -> None:
        self.values: dict[bytes, bytes] = {}
        self.waits: dict[Peer, list[bytes]] = {}
        self.rounds: set[tuple[bytes, ...]] = set()  # Since an agent last came or went.
        self.has_failed = asyncio.Event()

    def put(self, key: bytes, value: bytes) -> None:
        self.values[key] = value
        if round_ := _ROUND.match(key):
            self.rounds.add(round_.groups())
            if len(self.rounds) > _MOST_ROUNDS:
                self.has_failed.set()
        self.wake()

    def has(self, keys: list[bytes]) -> bool:
        return all(key in self.values for key in keys)

    def wake(self) -> None:
        for peer in [peer for peer, keys in self.waits.items() if self.has(keys)]:
            del self.waits[peer]
            peer.send(_YES)

    async def attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer, is_agent = Peer(reader, writer.write), False
        try:
            is_agent = (await peer.number("B"), await peer.number("I")) == (VALIDATE, _MAGIC)
            if is_agent:
                self.rounds.clear()
            else:
                _tell_of_unknown("a client's greeting")
            while is_agent:
                await self._answer(peer, await peer.number("B"))
        except (OSError, EOFError, KeyError, ValueError, struct.error):
            if is_agent:
                self.rounds.clear()
                self._expire(peer)
        finally:
            self.waits.pop(peer, None)
            writer.close()

    def _expire(self, peer: Peer) -> None:
        """Backdate the last heartbeat of an agent that has gone, so that the rest need not wait.

        A short timeout would do that too, but it also expels an agent that is only slow. That one
        trains on, unaware that others have begun a second group.
        """
        for key, heartbeat in peer.heartbeats.items():
            if heartbeat in (state := _decoded(self.values.get(key, b""))):
                self.put(key, base64.b64encode(state.replace(heartbeat, _LONG_AGO)))

    async def _answer(self, peer: Peer, query: int) -> None:
        if query == PING:
            peer.send(struct.pack("=I", await peer.number("I")))
        elif query in (SET, MULTI_SET):
            for _ in range(1 if query == SET else await peer.size()):
                self.put(await peer.data(), await peer.data())
        elif query in (GET, MULTI_GET):
            for key in [await peer.data()] if query == GET else await peer.keys():
                peer.send_data(self.values[key])
        elif query == COMPARE_SET:
            key, expected, value = await peer.data(), await peer.data(), await peer.data()
            if self.values.get(key, b"") == expected:
                self.put(key, value)
                peer.note_heartbeat(key, expected, value)
            peer.send_data(self.values.get(key, expected))
        elif query == ADD:
            key, more = await peer.data(), await peer.number("q")
            total = int(self.values.get(key, 0)) + more
            peer.send(struct.pack("=q", total))
            self.put(key, b"%d" % total)
        elif query == APPEND:
            key, tail = await peer.data(), await peer.data()
            self.put(key, self.values.get(key, b"") + tail)
        elif query == CHECK:
            peer.send(_YES if self.has(await peer.keys()) else _NO)
        elif query == WAIT:
            self.waits[peer] = await peer.keys()
            self.wake()
        elif query == CANCEL_WAIT:
            self.waits.pop(peer, None)
            peer.send(_NO)
        elif query == COUNT:
            peer.send(struct.pack("=q", len(self.values)))
        elif query == DELETE:
            peer.send(struct.pack("=q", self.values.pop(await peer.data(), None) is not None))
        else:
            _tell_of_unknown(f"request {query}")
            raise ValueError(query)


class Peer:
    """One connection to the store."""

    def __init__(self, reader: asyncio.StreamReader, send: Callable[[bytes], None]) -> None:
        self.send = send
        self.heartbeats: dict[bytes, bytes] = {}  # The last that it wrote under each key.
        self._reader = reader

    def note_heartbeat(self, key: bytes, before: bytes, after: bytes) -> None:
        old, new = (set(_TIME.findall(_decoded(each))) for each in (before, after))
        if new - old:
            self.heartbeats[key] = min(new - old)  # A later one is a deadline.

    def send_data(self, data: bytes) -> None:
        self.send(struct.pack("=Q", len(data)) + data)

    async def number(self, kind: str) -> int:
        data = await self._reader.readexactly(struct.calcsize(f"={kind}"))
        return int(struct.unpack(f"={kind}", data)[0])

    async def size(self) -> int:
        if (size := await self.number("Q")) > _LONGEST:
            raise ValueError(size)
        return size

    async def data(self) -> bytes:
        return await self._reader.readexactly(await self.size())

    async def keys(self) -> list[bytes]:
        return [await self.data() for _ in range(await self.size())]


@cache  # Each is told once, since it goes to the job's log.
def _tell_of_unknown(what: str) -> None:
    advice = f"it is made for PyTorch {TORCH_VERSION}; use that, or say `rendezvous: false`"
    print(f"tidecell: the rendezvous does not know {what}: {advice}", file=sys.stderr)


def _decoded(value: bytes) -> bytes:
    try:
        return base64.b64decode(value, validate=True)
    except ValueError:
        return b""


async def main(host: str, port: str) -> None:
    store = Store()
    server = await asyncio.start_server(store.attend, host, int(port), backlog=1024)
    await store.has_failed.wait()
    server.close()
    message = f"its workers have failed {_MOST_ROUNDS} times with no resize, so torchrun is ended"
    print(f"tidecell: {message}", file=sys.stderr)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
