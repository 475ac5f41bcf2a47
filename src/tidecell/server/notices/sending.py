"""Sending one message through Apprise. No fault repeats any part of a channel's URL."""

import asyncio
import logging
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tidecell.specs.notices.channels import Channel


class Message(NamedTuple):
    """Plain text. Some services colour it by its tone."""

    title: str
    body: str
    tone: Literal["info", "success", "warning", "failure"]


class ChannelError(Exception):
    """Why a channel cannot be used, in words that anyone may read."""


def service_of(channel: Channel) -> Any:
    """Apprise's object for the channel. Making it sends nothing."""
    for name in ("apprise", "urllib3"):  # What they log has parts of URLs.
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    import apprise

    try:
        url = channel.url or Path(channel.url_file or "").read_text(errors="replace").strip()
    except OSError as error:
        raise ChannelError(f"its url_file cannot be read: {error.strerror}") from None
    # Without redirects, the server calls only the address that the admin gave.
    # With no time limit of its own, Apprise stays in this thread, and out of its shared pool.
    asset = apprise.AppriseAsset(
        app_id="Tidecell",
        app_desc="Tidecell",
        app_url="",
        http_redirects=False,
        async_mode=False,
        service_timeout=0,
    )
    asset.image_url_mask = asset.image_url_logo = ""
    if service := apprise.Apprise.instantiate(url, asset=asset):
        return service
    raise ChannelError("Apprise does not accept its URL; `apprise --dry-run URL` says why")


async def send(channel: Channel, message: Message) -> None:
    """In a thread of its own, so that a channel which hangs uses up no pool and delays no exit."""
    outcome = Future[None]()

    def work() -> None:
        if not outcome.set_running_or_notify_cancel():
            return
        try:
            _send_now(channel, message)
        except ChannelError as error:
            outcome.set_exception(error)
        except Exception as error:  # Its text might hold the URL.
            outcome.set_exception(ChannelError(f"sending raised {type(error).__name__}"))
        else:
            outcome.set_result(None)

    threading.Thread(target=work, daemon=True).start()
    await asyncio.wrap_future(outcome)


def _send_now(channel: Channel, message: Message) -> None:
    service = service_of(channel)
    import apprise

    notifier = apprise.Apprise(service, asset=service.asset)
    tone = apprise.NotifyType(message.tone)
    if not notifier.notify(message.body, message.title, tone, apprise.NotifyFormat.TEXT):
        raise ChannelError("it could not be reached, or refused the message")
