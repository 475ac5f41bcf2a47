"""The routes by which a workdir reaches nodes that cannot see it."""

import asyncio

from fastapi import APIRouter, Request

from tidecell.backends.archives import Archives
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.server.api.models import ArchiveView
from tidecell.server.api.parameters import TheWriter
from tidecell.server.writer import UnavailableError, Writer
from tidecell.specs.ray import Digest

router = APIRouter(tags=["archives"])

_ZIP = {"content": {"application/zip": {"schema": {"type": "string", "format": "binary"}}}}


@router.get("/archives/{digest}")
async def get_archive(writer: TheWriter, digest: Digest) -> ArchiveView:
    """Whether it has been uploaded. If so, it is kept for a day at least."""
    return ArchiveView(digest=digest, present=_archives(writer).has(digest))


@router.put("/archives/{digest}", openapi_extra={"requestBody": _ZIP})
async def put_archive(writer: TheWriter, digest: Digest, request: Request) -> ArchiveView:
    """Upload a folder as a zip archive, under its SHA-256. A workload's `archive` then names it."""
    try:
        await asyncio.to_thread(_archives(writer).put, digest, await request.body())
    except OSError as error:
        raise UnavailableError(f"the archive cannot be kept: {error.strerror}") from None
    return ArchiveView(digest=digest, present=True)


def _archives(writer: Writer) -> Archives:
    if not writer.backend.archives:
        raise RefusedError(Reason("not_found", "this back end takes no archives"))
    return writer.backend.archives
