"""Finding the server, and the token for it."""

import time
from typing import NamedTuple

from tidecell.client.errors import AwayError, ServerError
from tidecell.client.state import StateFolder
from tidecell.specs import InputError

UNIX = "unix:"


class Server(NamedTuple):
    """Where it is, the token to show it, and the authority that a login says to trust."""

    url: str
    token: str
    ca: str | None = None


def find_server(url: str | None, token: str | None, folder: StateFolder) -> Server:
    """What is not given comes from the state folder: from its own server, or else its login."""
    try:
        found = Server(url, token) if url and token else _known_to(folder, url, token)
    except OSError as error:
        raise ServerError(f"cannot read {folder.path}: {error.strerror}") from None
    token = found.token.strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError("the token has characters that no token has")
    return found._replace(token=token)


def _known_to(folder: StateFolder, url: str | None, token: str | None) -> Server:
    while (local := folder.url()) is None and folder.is_claimed():
        if folder.is_standing_by():
            raise AwayError(f"the server on {folder.path} stands by; ask the leader")
        time.sleep(0.05)  # It is starting.
    login = folder.login() if local is None else None
    if login and url in (None, login["url"]):
        return Server(login["url"], token or login["token"], login.get("ca"))
    # The folder's token goes to the folder's server and to no other.
    if url and url.rstrip("/") != local:
        raise InputError(f"the server at {url} needs a token: set TIDECELL_TOKEN")
    if local is None:
        message = f"no server is running on {folder.path}; start one with `tidecell up`"
        message += ", or `tidecell login`"
        if host := folder.other_host():
            message += f". That folder's server was last on {host}, not on this machine"
        raise AwayError(message)
    return Server(local, token or folder.token())
