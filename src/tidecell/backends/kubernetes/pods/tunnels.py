"""Tunnels into a pod, by way of the API server's `exec` and `portforward`.

Both are WebSockets whose messages begin with the number of a channel. Kubernetes' `exec` takes no
variables and no folder, and passes no signal on. So the command starts from a shell that sets
those and tells its process id, and each signal is a `kill` in an `exec` of its own.
"""

import asyncio
import json
import re
import shlex
import signal
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import aiohttp

from tidecell.backends.kubernetes.client.api import Api, ApiError, UnreachableError
from tidecell.backends.kubernetes.client.objects import Key, path_of
from tidecell.backends.kubernetes.pods.attempts import Attempts
from tidecell.backends.kubernetes.vocabulary import MAIN_CONTAINER
from tidecell.messages.tunnels import (
    STDERR,
    STDIN,
    STDOUT,
    Destination,
    Exec,
    Output,
    TerminalSize,
    Tunnel,
    TunnelError,
)

# Only version 5 can end the input, and ports have only version 4.
_EXEC_PROTOCOL, _PORT_PROTOCOL = "v5.channel.k8s.io", "v4.channel.k8s.io"
_STATUS, _RESIZE, _CLOSE = 3, 4, 255
_PORT_DATA, _PORT_BYTES = 0, 2
_TIME_TO_START, _TIME_TO_SIGNAL, _PING_EVERY = 60.0, 10.0, 20.0
_GREETING = re.compile(rb"tidecell ([0-9]+)\r?\n")
_IDENTIFIER = re.compile("[A-Za-z_][A-Za-z0-9_]*")
# The script is the first line of input, which keeps its values out of the API server's audit log.
_READ_SCRIPT = 'IFS= read -r tidecell_script && eval "$tidecell_script"'
_LINE_END = "tidecell_n=$(printf '\\n.'); tidecell_n=${tidecell_n%.}"
_KILL = 'kill -"$1" -"$2" 2>/dev/null || kill -"$1" "$2"'


async def open_tunnel(api: Api, attempts: Attempts, attempt: str, to: Destination) -> Tunnel:
    tracked = attempts.by_attempt.get(attempt)
    if not (tracked and attempts.is_open(tracked) and attempts.pod_of(tracked)):
        raise TunnelError("its pod has gone")
    if isinstance(to, Exec):
        return await _Command.start(api, tracked.key, to)
    path = path_of(tracked.key, "portforward")
    return _Connection(await _Channels.open(api, path, [("ports", str(to))], _PORT_PROTOCOL), to)


class _Channels:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket
        self._pinging = asyncio.create_task(self._ping())

    @classmethod
    async def open(
        cls, api: Api, path: str, query: list[tuple[str, str]], protocol: str
    ) -> "_Channels":
        try:
            return cls(await api.upgrade(path, query, protocol))
        except (ApiError, UnreachableError) as error:
            raise TunnelError(f"Kubernetes says: {error}") from None

    async def receive(self) -> tuple[int, bytes] | None:
        """None at the end."""
        with suppress(OSError, aiohttp.ClientError):
            async for message in self._socket:
                if message.type is aiohttp.WSMsgType.BINARY and len(message.data) > 1:
                    return message.data[0], message.data[1:]
        return None

    async def send(self, channel: int, data: bytes) -> None:
        with suppress(OSError, aiohttp.ClientError):  # `receive` finds the end.
            await self._socket.send_bytes(bytes([channel]) + data)

    async def close(self) -> None:
        self._pinging.cancel()
        with suppress(TimeoutError):  # Input that nobody reads may be in the way.
            await asyncio.wait_for(self._socket.close(), 1.0)

    async def _ping(self) -> None:
        """Or a load balancer would end a shell that is idle."""
        with suppress(OSError, aiohttp.ClientError):
            while True:
                await asyncio.sleep(_PING_EVERY)
                await self._socket.ping()


class _Command:
    def __init__(self, api: Api, pod: Key, channels: _Channels, asked: Exec) -> None:
        self._api, self._pod, self._channels, self._asked = api, pod, channels, asked
        self._pid = 0  # While it is known to run.
        self._early: list[Output] = []

    @classmethod
    async def start(cls, api: Api, pod: Key, asked: Exec) -> "_Command":
        script, is_terminal = _script_for(asked), bool(asked.terminal)
        # A terminal would echo the script, and cut a long one short.
        argv = ["/bin/sh", "-c", script if is_terminal else _READ_SCRIPT, "tidecell"]
        streams = "stdin", "stdout", "tty" if is_terminal else "stderr"
        self = cls(api, pod, await _exec(api, pod, [*argv, *asked.command], streams), asked)
        try:
            async with asyncio.timeout(_TIME_TO_START):
                if asked.terminal:
                    await self.resize(asked.terminal)
                else:
                    await self._channels.send(STDIN, f"{script}\n".encode())
                if not (asked.stdin or is_terminal):
                    await self._channels.send(_CLOSE, bytes([STDIN]))
                await self._await_greeting()
        except BaseException as error:
            await self.close()
            if isinstance(error, TimeoutError):
                raise TunnelError("its container does not answer") from None
            raise
        return self

    async def read(self) -> Output:
        return self._early.pop(0) if self._early else await self._next()

    async def write(self, data: bytes) -> None:
        if self._asked.stdin and data:
            await self._channels.send(STDIN, data)
        elif self._asked.stdin and not self._asked.terminal:
            await self._channels.send(_CLOSE, bytes([STDIN]))

    async def resize(self, size: TerminalSize) -> None:
        if self._asked.terminal:
            text = json.dumps({"Height": size[0], "Width": size[1]})
            await self._channels.send(_RESIZE, text.encode())

    async def signal(self, number: int) -> None:
        if not self._pid:
            return
        with suppress(TunnelError, TimeoutError):  # The pod has gone, which `read` tells.
            async with asyncio.timeout(_TIME_TO_SIGNAL):
                argv = ["/bin/sh", "-c", _KILL, "tidecell", str(number), str(self._pid)]
                kill = await _exec(self._api, self._pod, argv, ["stdout"])
                try:
                    while await kill.receive():
                        continue
                finally:
                    await kill.close()

    async def close(self) -> None:
        await asyncio.gather(self.signal(signal.SIGHUP), self._channels.close())

    async def _await_greeting(self) -> None:
        written = b""
        while not (found := _GREETING.match(written)):
            output = await self._next()
            if isinstance(output, int) or b"\n" in written:
                said = written + b"".join(
                    each[1] for each in self._early if isinstance(each, tuple)
                )
                cause = " ".join(said.decode(errors="replace").split())[:300]
                raise TunnelError(f"/bin/sh did not start in its container: {cause}")
            if output[0] == STDOUT:
                written += output[1]
            else:
                self._early.append(output)
        self._pid = int(found[1])
        if rest := written[found.end() :]:
            self._early.append((STDOUT, rest))

    async def _next(self) -> Output:
        status = b""
        while message := await self._channels.receive():
            if message[0] in (STDOUT, STDERR):
                return message
            status += message[1] if message[0] == _STATUS else b""
            with suppress(ValueError):  # It may come in parts.
                code, self._pid = _exit_code_in(json.loads(status)), 0
                return code
        raise TunnelError("Kubernetes ended it without an exit code")


class _Connection:
    def __init__(self, channels: _Channels, port: int) -> None:
        self._channels, self._port = channels, port
        self._greeted: set[int] = set()  # Each channel begins with the port's number.
        self._has_answered = False

    async def read(self) -> Output:
        while message := await self._channels.receive():
            channel, data = message
            data = data if channel in self._greeted else data[_PORT_BYTES:]
            self._greeted.add(channel)
            if data and channel == _PORT_DATA:
                self._has_answered = True
                return STDOUT, data
            if b"connection refused" in data:
                raise TunnelError(f"it does not listen on port {self._port} of localhost")
            if data and not self._has_answered:
                raise TunnelError(data.decode(errors="replace"))
        return 0

    async def write(self, data: bytes) -> None:
        """The protocol cannot end the input alone, so only `close` does."""
        if data:
            await self._channels.send(_PORT_DATA, data)

    async def resize(self, size: TerminalSize) -> None:
        """A port has no terminal."""

    async def signal(self, number: int) -> None:
        """A port has no process of its own."""

    async def close(self) -> None:
        await self._channels.close()


async def _exec(api: Api, pod: Key, argv: list[str], streams: Sequence[str]) -> _Channels:
    query = [("container", MAIN_CONTAINER), *((stream, "true") for stream in streams)]
    query += [("command", word) for word in argv]
    return await _Channels.open(api, path_of(pod, "exec"), query, _EXEC_PROTOCOL)


def _script_for(asked: Exec) -> str:
    """One line, which ends by becoming the command."""

    def quoted(text: str) -> str:
        return shlex.quote(text).replace("\n", "'\"$tidecell_n\"'")

    steps, odd = ['echo "tidecell $$"', _LINE_END], []
    if asked.workdir:
        folder = quoted(asked.workdir if asked.workdir.startswith("/") else f"./{asked.workdir}")
        refusal = f"printf 'tidecell: cannot enter the folder %s\\n' {folder} >&2; exit 127"
        steps.append(f"cd {folder} 2>/dev/null || {{ {refusal}; }}")
    for name, value in asked.env.items():
        if _IDENTIFIER.fullmatch(name):
            steps.append(f"export {quoted(f'{name}={value}')}")
        else:
            odd.append(quoted(f"{name}={value}"))  # Such as a function that bash has exported.
    return "; ".join([*steps, " ".join(["exec", *["env --"] * bool(odd), *odd, '"$@"'])])


def _exit_code_in(status: dict[str, Any]) -> int:
    if status.get("status") == "Success":
        return 0
    for cause in status.get("details", {}).get("causes", ()):
        if cause.get("reason") == "ExitCode":
            return int(cause["message"])
    raise TunnelError(f"Kubernetes says: {status.get('message')}")
