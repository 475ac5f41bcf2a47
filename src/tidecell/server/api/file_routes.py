"""The route by which a job's files are fetched."""

import os
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from pathlib import PurePosixPath
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse

from tidecell.messages.reasons import ForbiddenError, Reason, RefusedError
from tidecell.server.api.job_routes import One
from tidecell.server.api.parameters import TheWriter
from tidecell.server.auth.permissions import check_reading_files
from tidecell.server.auth.route_roles import TheUser
from tidecell.specs.errors import InputError, quote
from tidecell.transfer.selection import NoSuchFileError, Selection

router = APIRouter(tags=["jobs"])

_TAR = "application/x-tar"
_ANSWER: dict[str, Any] = {"content": {_TAR: {"schema": {"type": "string", "format": "binary"}}}}
_PATH = "A file or folder in the job's folder, or else in its checkpoint folder."


@router.get("/jobs/{job}/files", response_class=StreamingResponse, responses={200: _ANSWER})
async def read_files(
    writer: TheWriter,
    user: TheUser,
    record: One,
    request: Request,
    path: Annotated[str, Query(description=_PATH, max_length=4096)] = ".",
    checkpoint: Annotated[bool, Query(description="Only the checkpoint folder.")] = False,
    role: Annotated[str | None, Query(description="Only this role's folders.")] = None,
    replica: Annotated[int | None, Query(description="Only this replica's.", ge=0)] = None,
) -> StreamingResponse:
    """What a job wrote, as a tar stream. Links inside a folder are sent as links."""
    # Other ports of the host get the cookie too, and a job's folder may hold its user's token.
    if request.scope["cookie"]:
        raise ForbiddenError("files are fetched with a token, and not with the console's sign-in")
    backend, job = writer.backend, record.job
    check_reading_files(user, job, writer.core.configuration, backend.can_switch_accounts)
    if not record.starts:
        raise RefusedError(Reason("not_found", f"{job.name} ({record.id}) has not started"))
    folders = {True: backend.checkpoint_dir(record.id, job.account)}
    folders = folders if checkpoint else {False: job.users_folder or "", **folders}
    # A job on Ray prints the paths of its node's copies of those folders, and users paste them.
    if copy := re.match(rf"/.*/tidecell-node/.*?/jobs/{record.id}/([^/]+)", path):
        folders = {copy[1] == "checkpoint": copy[0]}
    causes = []
    for is_checkpoint, inner in _paths_within(folders, path).items():
        chunks = backend.read_files(record, Selection(inner, is_checkpoint, role, replica))
        try:
            return StreamingResponse(_resumed(await anext(chunks), chunks), media_type=_TAR)
        except NoSuchFileError as error:
            causes.append(str(error))
    where = "its checkpoint folder" if checkpoint else "its folder or its checkpoint folder"
    message = f"{job.name} ({record.id}) has written no {quote(path)} in {where}"
    parts = dict.fromkeys(filter(None, (message, *causes)))
    raise RefusedError(Reason("not_found", "; ".join(parts)))


def _paths_within(folders: dict[bool, str], path: str) -> dict[bool, str]:
    """For each folder that the path may be in, the path from there."""
    if "\0" in path:
        raise InputError(f"{quote(path)} is not a path")
    asked, found = PurePosixPath(os.path.normpath(path)), {}
    for key, folder in folders.items():
        with suppress(ValueError):
            found[key] = asked.relative_to(folder) if asked.is_absolute() else asked
    if not found or ".." in asked.parts:
        raise InputError(f"{quote(path)} is outside the job's folder and its checkpoint folder")
    return {key: str(inner) for key, inner in found.items()}


async def _resumed(first: bytes, rest: AsyncGenerator[bytes, None]) -> AsyncIterator[bytes]:
    """A failure from here on breaks the connection, so no client takes a part for the whole."""
    async with aclosing(rest):
        yield first
        async for chunk in rest:
            yield chunk
