"""The one request with which a machine gets Ray's address, token and certificate from the head."""

import hmac
import http.client
import ssl
from contextlib import closing
from ipaddress import IPv4Address

from pydantic import BaseModel

from tidecell.backends.ray.machines import certificates, member
from tidecell.backends.ray.machines.checks import Facts, check_address, own_facts
from tidecell.backends.ray.machines.invitations import ASK_AGAIN
from tidecell.backends.ray.machines.member import Member, Running, Settings
from tidecell.specs import InputError
from tidecell.specs.base import Name

ROUTE = "/join"

_PATIENCE = 15.0


class Application(BaseModel):
    """What a machine sends."""

    ticket: str
    name: Name
    address: IPv4Address
    key: str  # The public half.
    facts: Facts
    pretends: bool = False  # It was given --fake-gpus, and so offers no real GPU.


class Admission(BaseModel):
    """What the head answers."""

    ray_address: str
    token: str
    authority: str
    certificate: str


def enrol(own: Member, settings: Settings, ticket: str) -> Running:
    """Keeps the credentials. It is done at each start, since addresses and versions change."""
    assert settings.head
    head, (private, public) = f"{settings.head}:{settings.port}", certificates.new_key()
    # No public authority has signed the head's certificate. It is checked by its fingerprint.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    try:
        with closing(http.client.HTTPSConnection(head, timeout=_PATIENCE, context=context)) as line:
            line.connect()
            shown = certificates.fingerprint_of(line.sock.getpeercert(binary_form=True) or b"")
            if not hmac.compare_digest(shown, settings.fingerprint):
                raise InputError(f"{head} is not the head that gave this line; {ASK_AGAIN}")
            check_address(address := settings.address or line.sock.getsockname()[0])
            asked = Application(
                ticket=ticket,
                name=settings.name,
                address=IPv4Address(address),
                key=public,
                facts=own_facts(),
                pretends=settings.fake_gpus is not None,
            )
            line.request("POST", ROUTE, asked.model_dump_json())
            response = line.getresponse()
            body = response.read()
    except (OSError, http.client.HTTPException) as error:
        why = getattr(error, "strerror", None) or error
        raise InputError(
            f"cannot reach the head at {head}: {why}. "
            "Check that `tidecell up` runs there, and that no firewall is between"
        ) from None
    if response.status != http.HTTPStatus.OK:
        raise InputError(f"cannot join: {body.decode(errors='replace')}")
    given = Admission.model_validate_json(body)
    own.write(member.KEY, private)
    own.write(member.CERTIFICATE, given.certificate)
    own.write(member.AUTHORITY, given.authority)
    own.write(member.TOKEN, given.token)
    return Running(address=address, ray_address=given.ray_address)
