"""A command that runs inside a replica."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Self

from tidecell.client.channels import Background, Channel, Data, Route
from tidecell.client.errors import ServerError
from tidecell.messages.tunnels import STDERR


class Process:
    """One thread may read its output while others write to it and signal it.

    As with a pipe, it stalls while nobody reads. Closing it sends SIGHUP if it still runs.
    """

    def __init__(self, route: Route, request: Data) -> None:
        self.exit_code: int | None = None
        self._background = Background()
        try:
            self._channel = self._background.call(Channel.open(route, request))
        except BaseException:
            self._background.close()
            raise
        self.place = self._channel.place  # Its `job`, `role`, `replica` and `node`.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[tuple[str, bytes]]:
        """`stdout` or `stderr` with some of its bytes, until the command has exited."""
        while self.exit_code is None:
            if isinstance(output := self._background.call(self._channel.read()), int):
                self.exit_code = output
            else:
                yield "stderr" if output[0] == STDERR else "stdout", output[1]

    def wait(self) -> int:
        """The exit code. Output that has not been read is dropped."""
        for _ in self:
            pass
        assert self.exit_code is not None
        return self.exit_code

    def write(self, data: bytes) -> bool:
        """It waits until there is room. Returns False once no more input is taken."""
        with suppress(ServerError):
            return self._background.call(self._channel.write(data))
        return False

    def close_input(self) -> None:
        with suppress(ServerError):
            self._background.call(self._channel.end_input())

    def send_signal(self, number: int) -> None:
        """To the command's process group, ahead of any input that it has yet to read."""
        self._tell({"signal": int(number)})

    def resize(self, rows: int, columns: int) -> None:
        self._tell({"terminal": [rows, columns]})

    def close(self) -> None:
        with suppress(ServerError):
            self._background.call(self._channel.close())
        self._background.close()

    def _tell(self, message: Data) -> None:
        with suppress(ServerError):  # It has been closed.
            self._background.call(self._channel.tell(message))
