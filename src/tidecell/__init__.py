"""Tidecell, a GPU cluster scheduler."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tidecell.client.client import Client
    from tidecell.client.errors import ServerError
    from tidecell.client.grants import Grant
    from tidecell.client.peers import addresses
    from tidecell.client.stopping import stop_requested
    from tidecell.specs import InputError

__all__ = ["Client", "Grant", "InputError", "ServerError", "addresses", "stop_requested"]

_HOMES = {
    "Client": "client.client",
    "Grant": "client.grants",
    "InputError": "specs",
    "ServerError": "client.errors",
    "addresses": "client.peers",
    "stop_requested": "client.stopping",
}


def __getattr__(name: str) -> Any:
    # Lazily, so that importing any other part of the package does not load the client.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
