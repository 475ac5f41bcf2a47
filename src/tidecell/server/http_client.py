"""The server's requests to addresses that users choose: probes, metrics pages and webhooks."""

from contextlib import AbstractAsyncContextManager
from typing import Any

import aiohttp
from yarl import URL

FAILURES = (aiohttp.ClientError, OSError, ValueError)  # A time-out is an OSError.


def request(
    method: str, url: str, **options: Any
) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
    """On a connection of its own, with no redirect, cookie, `.netrc` or proxy from the environment.

    The URL goes as it was written, since it may be signed. The caller sets the time limit.
    """
    # aiohttp would refuse an answer with a header over 8 KiB, which some applications send.
    options |= {"allow_redirects": False, "max_field_size": 2**16}
    return aiohttp.request(method, URL(url, encoded=True), **options)
