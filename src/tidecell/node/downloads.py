"""Packing a job's files in a process that has only the rights of the job's account.

That process is this module: `python -m tidecell.node.downloads ROOT PATH ACCOUNT`.
"""

import asyncio
import os
import pwd
import sys
from collections.abc import AsyncGenerator
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

from tidecell.specs.errors import InputError
from tidecell.transfer.packing import CHUNK, pack
from tidecell.transfer.selection import NoSuchFileError

_NOT_THERE = 3


async def pack_as(account: str | None, root: Path, path: str) -> AsyncGenerator[bytes, None]:
    """What `packing.pack` gives. With no account, the process keeps the server's own."""
    command = sys.executable, "-P", "-m", __name__, str(root), path, account or ""
    process = await asyncio.create_subprocess_exec(
        *command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, limit=CHUNK
    )
    assert process.stdout
    try:
        while chunk := await process.stdout.read(CHUNK):
            yield chunk
        _, said = await process.communicate()
    finally:
        if process.returncode is None:  # The client has gone.
            with suppress(ProcessLookupError):
                process.kill()
            await asyncio.shield(process.communicate())
    if process.returncode == _NOT_THERE:
        raise NoSuchFileError("")
    if process.returncode:
        raise InputError(said.decode(errors="replace").strip() or "its files could not be read")


def _main(root: str, path: str, account: str) -> None:
    try:
        if account:
            entry = pwd.getpwnam(account)
            os.initgroups(account, entry.pw_gid)
            os.setgid(entry.pw_gid)
            os.setuid(entry.pw_uid)
        sys.stdout.buffer.writelines(pack(Path(root), path))
    except NoSuchFileError:
        sys.exit(_NOT_THERE)
    except KeyError:
        sys.exit(f"the job's account, {account}, does not exist")
    except (InputError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main(*sys.argv[1:])
