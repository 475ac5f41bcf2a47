"""A command that a replica's supervisor has started, on streams that this process holds."""

import asyncio
import marshal
import os
import socket
import termios
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from io import FileIO
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from tidecell.messages.tunnels import CHUNK, STDERR, STDOUT, Exec, Output, TerminalSize, TunnelError
from tidecell.node import entrance
from tidecell.node.isolation import Confinement
from tidecell.node.runs import RUN_MARK, for_supervisor

_TIME_TO_START = 30.0
# What a command leaves in the background may hold its streams for ever. So after its exit they are
# awaited for only so long, and read for only so many bytes, which is more than pipes can hold.
_LINGER, _LAST_BYTES = 1.0, 2**22


async def start_command(folder: Path, held: Confinement, asked: Exec) -> "Command":
    try:
        with ExitStack() as on_failure:
            supervisor = on_failure.enter_context(_call(folder))
            with ExitStack() as theirs:
                streams, stdin, outputs = _streams(asked, on_failure, theirs)
                request = theirs.enter_context(TemporaryFile(dir=folder))
                marshal.dump(_request(asked, held), request)
                request.seek(0)
                socket.send_fds(supervisor, [b"exec"], [*streams, request.fileno()])
            async with asyncio.timeout(_TIME_TO_START):
                answer = await asyncio.get_running_loop().sock_recv(supervisor, 1024)
            if answer != entrance.STARTED:
                raise TunnelError(answer.decode() or "it has ended")
            return Command(supervisor, stdin, outputs, on_failure.pop_all())
    except ConnectionError:
        raise TunnelError("it has ended") from None
    except OSError as error:
        raise TunnelError(error.strerror or "its supervisor does not answer") from None


class Command:
    """A `Tunnel`."""

    def __init__(
        self,
        supervisor: socket.socket,
        stdin: FileIO | None,
        outputs: dict[int, int],
        ours: ExitStack,
    ) -> None:
        self._supervisor = supervisor
        self._stdin = stdin
        self._outputs = outputs  # The stream that each open file is.
        self._terminal = next((each for each in outputs if os.isatty(each)), None)
        self._ours = ours
        self._code: int | None = None
        self._time_left, self._bytes_left = _LINGER, _LAST_BYTES

    async def read(self) -> Output:
        while self._code is None:
            await _until_ready([*self._outputs, self._supervisor.fileno()])
            self._hear_exit()
            if output := self._take_output():
                return output
        while self._bytes_left > 0:
            if output := self._take_output():
                self._bytes_left -= len(output[1])
                return output
            if not self._outputs or self._time_left <= 0:
                break
            began = time.monotonic()
            with suppress(TimeoutError):
                await asyncio.wait_for(_until_ready(list(self._outputs)), self._time_left)
            self._time_left -= time.monotonic() - began
        return self._code

    async def write(self, data: bytes) -> None:
        if self._stdin and not data:
            self._stdin.close()
        while self._stdin and not self._stdin.closed and data:
            try:
                data = data[self._stdin.write(data) or 0 :]
            except OSError:
                return  # The command has closed its end.
            if data:
                await _until_ready([self._stdin.fileno()], to_write=True)

    async def resize(self, size: TerminalSize) -> None:
        if self._terminal is not None:
            termios.tcsetwinsize(self._terminal, size)

    async def signal(self, number: int) -> None:
        with suppress(OSError):  # The replica has ended, which `read` tells.
            self._supervisor.send(bytes([number]))

    async def close(self) -> None:
        self._ours.close()

    def _hear_exit(self) -> None:
        try:
            self._code = int(self._supervisor.recv(16))
        except (BlockingIOError, ConnectionResetError):
            return  # After a reset, what the supervisor last sent can still be read.
        except ValueError:
            raise TunnelError("its supervisor has gone") from None

    def _take_output(self) -> tuple[int, bytes] | None:
        for file, stream in list(self._outputs.items()):
            try:
                data = os.read(file, CHUNK)
            except BlockingIOError:
                continue
            except OSError:
                data = b""  # That is how a terminal ends.
            del self._outputs[file]
            if data:
                self._outputs[file] = stream  # It goes last, so that the two streams take turns.
                return stream, data
        return None


def _call(folder: Path) -> socket.socket:
    with ExitStack() as stack, ExitStack() as on_failure:
        stack.callback(os.close, opened := os.open(folder, os.O_PATH))
        caller = on_failure.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        caller.setblocking(False)
        try:
            caller.connect(entrance.address_in(opened))
        except FileNotFoundError:
            raise TunnelError(
                "its supervisor takes no commands; an earlier version of Tidecell may have "
                "started it"
            ) from None
        on_failure.pop_all()
        return caller


def _streams(
    asked: Exec, ours: ExitStack, theirs: ExitStack
) -> tuple[list[int], FileIO | None, dict[int, int]]:
    """The command's three, our end of its input, and our ends of its output."""

    def kept(own: int, other: int, mode: str) -> tuple[FileIO, int]:
        theirs.callback(os.close, other)
        os.set_blocking(own, False)
        return ours.enter_context(FileIO(own, mode)), other

    if asked.terminal:
        master, slave = kept(*os.openpty(), "r")
        termios.tcsetwinsize(slave, asked.terminal)
        # A file of its own, so that closing the input does not hang the terminal up.
        keys = ours.enter_context(FileIO(os.dup(master.fileno()), "w")) if asked.stdin else None
        return [slave] * 3, keys, {master.fileno(): STDOUT}
    (out, their_out), (err, their_err) = kept(*os.pipe(), "r"), kept(*os.pipe(), "r")
    if asked.stdin:
        keys, their_in = kept(*os.pipe()[::-1], "w")
    else:
        keys, their_in = None, theirs.enter_context(FileIO(os.devnull)).fileno()
    return [their_in, their_out, their_err], keys, {out.fileno(): STDOUT, err.fileno(): STDERR}


def _request(asked: Exec, held: Confinement) -> dict[str, Any]:
    """With the confinement as it is now, since its cores may have changed since it began."""
    encode = os.fsencode
    return {
        "argv": [*map(encode, asked.command)],
        "env": {encode(k): encode(v) for k, v in asked.env.items() if k != RUN_MARK},
        "workdir": encode(asked.workdir),
        "confinement": for_supervisor(held),
    }


async def _until_ready(files: Collection[int], to_write: bool = False) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    for each in files:
        (loop.add_writer if to_write else loop.add_reader)(each, ready.set)
    try:
        await ready.wait()
    finally:
        for each in files:
            (loop.remove_writer if to_write else loop.remove_reader)(each)
