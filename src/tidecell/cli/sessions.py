"""`tidecell session`."""

from typing import Annotated

import typer

from tidecell.cli.options import Format, OutputOption, StateOption, connect, parsed
from tidecell.cli.services import ServiceArgument
from tidecell.cli.terminal import Data, clock, print_json, print_table, say
from tidecell.specs.quantities import parse_seconds

sessions = typer.Typer(no_args_is_help=True, help="Start and end sessions, such as matches.")


@sessions.command()
def start(
    service: ServiceArgument,
    max_length: Annotated[
        str | None, typer.Option(help="Such as 10m, if it is shorter than the service's.")
    ] = None,
    output: OutputOption = Format.TEXT,
    state: StateOption = None,
) -> None:
    """Take a place on one of a service's replicas, and print its address."""
    seconds = None if max_length is None else parsed("max-length", parse_seconds, max_length)
    found = connect(state).start_session(service, seconds)
    if output is Format.JSON:
        print_json(found)
    else:
        say(f"session {found['id']} is at {_address(found)}, until {clock(found['ends_at'])}")


@sessions.command()
def end(
    session: Annotated[str, typer.Argument(help="Its id.")],
    output: OutputOption = Format.TEXT,
    state: StateOption = None,
) -> None:
    """Free a session's place."""
    found = connect(state).end_session(session)
    if output is Format.JSON:
        print_json(found)
    else:
        say(f"session {found['id']} has ended")


@sessions.command("list")
def list_(
    service: ServiceArgument, output: OutputOption = Format.TEXT, state: StateOption = None
) -> None:
    """List the sessions of a service."""
    found = connect(state).sessions(service)
    if output is Format.JSON:
        print_json(found)
    else:
        rows = [(s["id"], s["replica"], _address(s), clock(s["ends_at"])) for s in found]
        print_table([("ID", "REPLICA", "ADDRESS", "ENDS BY"), *rows])


def _address(session: Data) -> str:
    host = session["host"]
    return f"[{host}]:{session['port']}" if ":" in host else f"{host}:{session['port']}"
