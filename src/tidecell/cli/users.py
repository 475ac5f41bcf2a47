"""`tidecell user`, `token`, `login` and `logout`."""

import json
import socket
import sys
from contextlib import closing
from getpass import getpass
from pathlib import Path
from typing import Annotated

import typer

from tidecell.cli.options import StateOption, connect
from tidecell.cli.terminal import Data, clock, note, say
from tidecell.client.errors import ServerError
from tidecell.specs import InputError
from tidecell.specs.places import API_SOCKET, LOGIN_SOCKET, SYSTEM_STATE, beside_state

users = typer.Typer(no_args_is_help=True, help="Add and remove users. `get users` lists them.")
tokens = typer.Typer(no_args_is_help=True, help="Make and revoke tokens. `get tokens` lists them.")

Text = str | None


@users.command()
def add(
    name: str,
    role: Annotated[Text, typer.Option(help="admin, tenant-admin, member or viewer.")] = None,
    tenant: Annotated[Text, typer.Option(help="By default a member gets one of their own.")] = None,
    account: Annotated[Text, typer.Option(help="By default, the Unix account NAME.")] = None,
    max_priority: Annotated[Text, typer.Option(help="P2 for a member, by default.")] = None,
    state: StateOption = None,
) -> None:
    """Add a user, or replace what is known of one."""
    fields = {"role": role, "tenant": tenant, "account": account, "max_priority": max_priority}
    user = connect(state).add_user(name, **fields)
    say(f"{_standing(user)}.")
    if user["account"]:
        say(f"The account {user['account']} can now run `tidecell login`.")
    else:
        say(f"`tidecell token create --user {name}` makes their token.")
    _tell_of_revoked(user)


@users.command()
def remove(name: str, state: StateOption = None) -> None:
    """Remove a user, their tokens and those that they made for others. Their work goes on."""
    user = connect(state).remove_user(name)
    say(f"{user['name']} is removed")
    _tell_of_revoked(user)


@tokens.command()
def create(
    user: Annotated[Text, typer.Option(help="By default, you.")] = None,
    expires: Annotated[Text, typer.Option(metavar="TIME", help="By default, never.")] = None,
    state: StateOption = None,
) -> None:
    """Print a new token. It is never shown again."""
    token = connect(state).create_token(user, expires)
    until = f"until {clock(token['expires_at'])}" if token["expires_at"] else "until it is revoked"
    note(f"token {token['id']} of {token['user']} works {until}")
    print(token["token"])


@tokens.command()
def revoke(
    token_id: Annotated[str, typer.Argument(metavar="ID")], state: StateOption = None
) -> None:
    """Make a token stop working."""
    say(f"token {connect(state).revoke_token(token_id)['id']} is revoked")


def login(
    server: Annotated[
        Text, typer.Argument(help="A URL, or the state folder of a server on this machine.")
    ] = None,
    ca: Annotated[Path | None, typer.Option(help="The certificate to trust for a URL.")] = None,
    state: StateOption = None,
) -> None:
    """Use a shared server from now on. One on this machine knows you by your account."""
    from tidecell.client.client import Client
    from tidecell.client.state import StateFolder

    if server and "://" in server:
        if sys.stdin.isatty():
            _offer_single_sign_on(server, ca)
        token = getpass("Token: ") if sys.stdin.isatty() else sys.stdin.readline()
        kept = {"url": server.rstrip("/"), "token": token.strip()}
        kept |= {"ca": str(ca.absolute())} if ca else {}
        if not kept["token"]:
            raise InputError("a URL needs a token, typed or on standard input")
    else:
        folder = beside_state(Path(server).absolute() if server else SYSTEM_STATE)
        kept = {"url": f"unix:{folder / API_SOCKET}", "token": _ask_at(folder / LOGIN_SOCKET)}
    user, own = Client(kept["url"], kept["token"], ca=kept.get("ca")).whoami(), StateFolder(state)
    try:
        own.keep_login(kept)
    except OSError as error:
        raise InputError(f"cannot keep the login in {own.path}: {error.strerror}") from None
    say(f"Logged in: {_standing(user)}.")
    if own.url():
        note(f"but while your own server runs on {own.path}, commands go to that")


def logout(state: StateOption = None) -> None:
    """Forget the login, and revoke its token."""
    from tidecell.client.client import Client
    from tidecell.client.state import StateFolder

    own = StateFolder(state)
    if not (kept := own.login()):
        raise InputError("you are not logged in")
    client = Client(kept["url"], kept["token"], ca=kept.get("ca"))
    try:
        if token := client.whoami()["token"]:
            client.revoke_token(token)
    except ServerError as error:
        note(f"its token was not revoked: {error}")
    own.keep_login(None)
    say("Logged out.")


def _offer_single_sign_on(url: str, ca: Path | None) -> None:
    from tidecell.client.connection import Connection

    with closing(Connection(url, "none", None, str(ca) if ca else None)) as connection:
        if page := connection.single_sign_on_url():
            say(f"Sign in at {page} and paste the token that it shows.")


def _ask_at(path: Path) -> str:
    try:
        with socket.socket(socket.AF_UNIX) as channel:
            channel.connect(str(path))
            answer = json.load(channel.makefile("rb"))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ServerError(f"no shared server answers at {path}: {cause}") from None
    if "error" in answer:
        raise InputError(answer["error"])
    return str(answer["token"])


def _tell_of_revoked(change: Data) -> None:
    if names := ", ".join(change["revoked"]):
        say(f"This revoked tokens of {names}, since someone else may have copies.")
        say("`tidecell token create --user NAME` makes new ones.")


def _standing(user: Data) -> str:
    kind = f"{'an' if user['role'] == 'admin' else 'a'} {user['role']}"
    return f"{user['name']} is {kind} of {user['tenant'] or 'the whole cluster'}"
