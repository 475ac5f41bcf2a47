"""Keeping a follower's place in logs, so that the server trims nothing that it has yet to read."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from secrets import token_hex

from tidecell.client.connection import Connection
from tidecell.client.errors import ServerError
from tidecell.specs import InputError

_RECONNECT_AFTER = 0.5


@contextmanager
def following(server: Connection) -> Iterator[str]:
    """A new follower's key. A thread keeps it connected, however long the caller pauses."""
    key, left = token_hex(16), threading.Event()

    def stay(own: Connection) -> None:
        with closing(own):
            while not left.is_set():
                with (
                    suppress(ServerError, InputError),
                    own.stream("/following", follower=key) as probes,
                ):
                    any(left.is_set() for _ in probes)
                left.wait(_RECONNECT_AFTER)

    threading.Thread(target=stay, args=(server.twin(),), daemon=True).start()
    try:
        yield key
    finally:
        left.set()
