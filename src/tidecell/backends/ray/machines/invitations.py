"""The line that lets a machine join: `https://HEAD:PORT/EXPIRY-SIGNATURE-FINGERPRINT`.

The fingerprint proves the head to the machine, and the signed expiry proves the machine to the
head. So the head stores nothing for a line.
"""

import hmac
import re
import time
from typing import NamedTuple

from tidecell.backends.ray.machines.certificates import fingerprint_of
from tidecell.backends.ray.machines.member import AUTHORITY, TOKEN, Member
from tidecell.specs import InputError
from tidecell.specs.quantities import format_seconds

LIFETIME = 3600.0
ASK_AGAIN = "`tidecell invite` on the head prints a new line"

_URL = re.compile(r"https://([^/\s]+):([0-9]{1,5})/([0-9]{1,12}-[0-9a-f]{32})-([0-9a-f]{40})")


class Invitation(NamedTuple):
    head: str
    port: int
    ticket: str
    fingerprint: str


def invite(head: Member, address: str, lifetime: float = LIFETIME) -> str:
    ticket = _ticket(head.read(TOKEN), str(int(time.time() + lifetime)))
    fingerprint = fingerprint_of(head.read(AUTHORITY))
    return f"https://{address}:{head.settings().port}/{ticket}-{fingerprint}"


def parse(line: str) -> Invitation:
    """Of the URL, or of the whole line that was printed."""
    found = _URL.fullmatch("".join(line.split()[-1:]))
    if not found or int(found[2]) > 65535:
        raise InputError(f"that is not a whole line to join with; {ASK_AGAIN}")
    return Invitation(found[1], int(found[2]), found[3], found[4])


def fault_in(ticket: str, token: str) -> str | None:
    """A machine that has joined before gives Ray's token, which does not expire."""
    expiry = ticket.partition("-")[0]
    if hmac.compare_digest(ticket.encode(), token.encode()):
        return None
    if not hmac.compare_digest(ticket.encode(), _ticket(token, expiry).encode()):
        return f"the line is wrong; {ASK_AGAIN}"
    if (late := time.time() - int(expiry)) > 0:
        return f"the line expired {format_seconds(max(1, round(late)))} ago; {ASK_AGAIN}"
    return None


def _ticket(token: str, expiry: str) -> str:
    return f"{expiry}-{hmac.new(token.encode(), expiry.encode(), 'sha256').hexdigest()[:32]}"
