"""The document that says where notices may be sent."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tidecell.specs.base import Name, Spec, TenantName, Text, as_list
from tidecell.specs.tenants import is_within


def _check_url(value: object) -> object:
    """No fault repeats the value, since faults are logged and shown."""
    if value is not None and not re.fullmatch(r"\w+://[^\s\0]*", str(value)):
        raise ValueError("give one of Apprise's URLs, such as mailtos://... or slack://...")
    return value


class Channel(Spec):
    """A mailbox, a chat or a webhook. Its URL usually holds a secret, so nobody is shown it."""

    kind: Literal["Channel"] = "Channel"
    name: Name
    about: str = ""
    url: Annotated[str | None, BeforeValidator(_check_url), Field(repr=False)] = None
    url_file: Text | None = None  # On the server's machine. It is read for each message.
    # Their jobs may use it, and their descendants'. By default, everyone's may.
    tenants: Annotated[tuple[TenantName, ...], BeforeValidator(as_list)] = ()

    def is_open_to(self, tenant: str) -> bool:
        return not self.tenants or any(is_within(tenant, each) for each in self.tenants)

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if (self.url is None) == (self.url_file is None):
            raise ValueError("a channel needs either a url or a url_file")
        if self.url_file is not None and not re.fullmatch(r"/[^:]*", self.url_file):
            raise ValueError("url_file must be an absolute path on the server's machine")
        return self
