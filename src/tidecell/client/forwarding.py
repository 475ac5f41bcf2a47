"""A local port whose connections are carried to a replica's."""

import asyncio
import os
import socket
from contextlib import suppress
from typing import Self

from tidecell.client.channels import Background, Channel, Route
from tidecell.client.connection import log
from tidecell.client.errors import ServerError
from tidecell.messages.tunnels import CHUNK
from tidecell.specs import InputError


def listen(address: str, port: int) -> socket.socket:
    if not 0 <= port < 2**16:
        raise InputError(f"{port} is not a port; those go up to 65535")
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return socket.create_server((address, port), family=family, backlog=128)
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "that is no address of this machine"
        raise InputError(f"cannot listen on port {port} of {address}: {cause}") from None


class Forwarding:
    """Each connection finds the replica anew, so it outlasts a restart of the job or the server."""

    def __init__(self, route: Route, listener: socket.socket, job: int) -> None:
        self.job = job
        host, self.port = listener.getsockname()[:2]
        self.address = f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"
        self.url = f"http://{self.address}"
        self.is_quiet = False  # Or else it logs why a connection failed.
        self._route = route
        self._last_fault = ""
        self._background = Background()
        self._server = self._background.call(asyncio.start_server(self._serve, sock=listener))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        async def stop_listening() -> None:
            self._server.close()

        with suppress(ServerError):
            self._background.call(stop_listening())
        self._background.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            await _carry(await Channel.open(self._route), reader, writer)
            self._last_fault = ""
        except (InputError, ServerError) as error:
            if str(error) != self._last_fault and not self.is_quiet:
                log.warning("%s", error)
                self._last_fault = str(error)
        except (OSError, asyncio.CancelledError):
            pass  # The caller has gone, or we are closing.
        finally:
            writer.close()


async def _carry(
    channel: Channel, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    async def send() -> None:
        while (data := await reader.read(CHUNK)) and await channel.write(data):
            continue
        await channel.end_input()  # The answer may still come.

    async def receive() -> None:
        while not isinstance(output := await channel.read(), int):
            writer.write(output[1])
            await writer.drain()

    sending, receiving = asyncio.create_task(send()), asyncio.create_task(receive())
    try:
        await asyncio.wait([sending, receiving], return_when=asyncio.FIRST_COMPLETED)
        if sending.done():
            sending.result()  # It raises if the caller has reset the connection.
        await receiving
    finally:
        sending.cancel()
        receiving.cancel()
        await asyncio.gather(sending, receiving, return_exceptions=True)
        await channel.close()
