"""What passes between a user and a command or a port inside a replica."""

from dataclasses import dataclass, field
from typing import Protocol

# The first byte of a binary WebSocket message.
STDIN, STDOUT, STDERR = range(3)
CHUNK = 2**16
# The server takes this much input ahead of the command, and still hears a signal that follows it.
WINDOW = 2**20
LONGEST_MESSAGE = 2**22
OWN_PORT = 0  # Stands for the replica's TIDECELL_PORT.

TerminalSize = tuple[int, int]  # Rows and columns.


@dataclass(slots=True)
class Exec:
    """A command to start beside a replica's own."""

    command: tuple[str, ...]
    env: dict[str, str] = field(default_factory=dict)  # Over the replica's.
    workdir: str = ""  # From the replica's.
    stdin: bool = False
    terminal: TerminalSize | None = None


# What a tunnel leads to: a new command, or a port on which the replica listens.
Destination = Exec | int
# A stream with some of its bytes, or at the end the exit code, which is 0 for a port.
Output = tuple[int, bytes] | int


class TunnelError(Exception):
    """A tunnel could not be opened, or has broken. The message is for the user."""


class Tunnel(Protocol):
    """One task may read while a second writes and resizes, and a third signals."""

    async def read(self) -> Output:
        """Raises TunnelError if the end can no longer be known."""

    async def write(self, data: bytes) -> None:
        """It waits until there is room. No bytes end the input, and unwanted input is dropped."""

    async def resize(self, size: TerminalSize) -> None: ...

    async def signal(self, number: int) -> None:
        """To the command's process group."""

    async def close(self) -> None:
        """A command that still runs gets SIGHUP."""
