"""Serving a renewed certificate without a restart, since cert-manager and certbot renew unasked."""

import asyncio
import logging
import ssl
from pathlib import Path

_LOOK_EVERY = 60.0

_log = logging.getLogger(__name__)


async def follow_renewals(context: ssl.SSLContext, certificate: Path, key: Path) -> None:
    told = ""
    while True:
        await asyncio.sleep(_LOOK_EVERY)
        try:
            # A load that fails leaves its context unusable, so a spare one tries it first.
            for each in (ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), context):
                each.load_cert_chain(certificate, key, password="")
            told = ""
        except OSError as error:
            if told != str(error):
                _log.warning("the last certificate stays, since %s fails: %s", certificate, error)
            told = str(error)
