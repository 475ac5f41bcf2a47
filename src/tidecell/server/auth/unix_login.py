"""The sockets by which other accounts on this machine log in and reach the API.

The kernel says who is at the other end, so nobody needs to be handed a token.
"""

import asyncio
import json
import os
import pwd
import socket
import struct
from contextlib import suppress
from pathlib import Path

from tidecell.node.accounts import open_folder
from tidecell.server.auth.audit import ACTOR
from tidecell.server.auth.users import issue_token
from tidecell.server.writer import UnavailableError, Writer
from tidecell.specs import InputError
from tidecell.specs.places import API_SOCKET, LOGIN_SOCKET

_LOGIN_LASTS = 90 * 86400.0


class UnixLogin:
    """The two Unix sockets: one gives an account its token, and the other serves the API."""

    def __init__(self, state: Path, writer: Writer, owners_token: str) -> None:
        """Raises OSError if they cannot be opened."""
        self._writer = writer
        self._owners_token = owners_token
        self._folder = open_folder(state)
        self.api, self._login = self._listen(API_SOCKET), self._listen(LOGIN_SOCKET)

    async def run(self) -> None:
        await (await asyncio.start_unix_server(self._attend, sock=self._login)).serve_forever()

    def _listen(self, name: str) -> socket.socket:
        path = self._folder / name
        path.unlink(missing_ok=True)
        listener = socket.create_server(str(path), family=socket.AF_UNIX)
        path.chmod(0o666)
        return listener

    async def _attend(self, _: asyncio.StreamReader, out: asyncio.StreamWriter) -> None:
        peer = out.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        try:
            answer = {"token": await self._token_for(struct.unpack("iII", peer)[1])}
        except (InputError, UnavailableError) as error:
            answer = {"error": str(error)}
        out.write(json.dumps(answer).encode())
        out.close()

    async def _token_for(self, uid: int) -> str:
        account = str(uid)
        with suppress(KeyError):
            account = pwd.getpwuid(uid).pw_name
        user = next((u for u in self._writer.access.users.values() if u.account == account), None)
        if not user and uid == os.geteuid():
            return self._owners_token
        if not user:
            raise InputError(
                f"no user has the account {account}; an admin must `tidecell user add` you"
            )
        ACTOR.set((user.name, "login", account))
        return (await self._writer.perform(lambda batch: issue_token(batch, user, _LOGIN_LASTS)))[0]
