"""The route with which an admin tries a channel."""

import asyncio

from fastapi import APIRouter
from pydantic import BaseModel, Field

from tidecell.messages.reasons import Reason, RefusedError
from tidecell.server.api.parameters import TheWriter
from tidecell.server.auth.route_roles import TheUser
from tidecell.server.notices.sending import ChannelError, Message, send
from tidecell.specs.errors import quote, suggest

router = APIRouter(tags=["cluster"])

_PATIENCE = 30.0


class Delivery(BaseModel):
    """What became of a message."""

    delivered: bool
    fault: str = Field("", description="Why it was not.")


@router.post("/channels/{channel}/test")
async def try_channel(writer: TheWriter, user: TheUser, channel: str) -> Delivery:
    """Send it a message now."""
    known = writer.core.configuration.channels
    if channel not in known:
        message = f"there is no Channel {quote(channel)}{suggest(channel, known)}"
        raise RefusedError(Reason("not_found", message))
    await writer.perform(lambda _: None)  # An empty step leaves an entry in the audit log.
    body = f"{user.name} sent this to test the channel {channel}."
    try:
        async with asyncio.timeout(_PATIENCE):
            await send(known[channel], Message("A test from Tidecell", body, "info"))
    except (ChannelError, TimeoutError) as error:
        return Delivery(delivered=False, fault=str(error) or "it did not answer in time")
    return Delivery(delivered=True)
