"""`tidecell exec` and `tidecell port-forward`."""

import os
import re
import time
from contextlib import ExitStack
from errno import EACCES, EADDRINUSE
from typing import TYPE_CHECKING, Annotated

import typer

from tidecell.cli.options import StateOption, connect, pairs
from tidecell.cli.terminal import Data, note, title
from tidecell.messages.states import FINISHED
from tidecell.messages.tunnels import OWN_PORT
from tidecell.specs.errors import InputError, quote

if TYPE_CHECKING:
    from tidecell.client.client import Client

_LOOK_EVERY = 2.0

_Job = Annotated[str, typer.Argument(help="An id, or the NAME or TENANT/NAME of a running job.")]
_Role = Annotated[
    str | None, typer.Option(metavar="NAME", help="By default the leader, or the first role.")
]
_Replica = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="By default the role's first.")
]


def exec(
    job: _Job,
    command: Annotated[
        list[str] | None, typer.Argument(help="What to run, after `--`. With -it, a shell.")
    ] = None,
    stdin: Annotated[bool, typer.Option("--stdin", "-i", help="Pass it your input.")] = False,
    tty: Annotated[bool, typer.Option("--tty", "-t", help="Give it a terminal.")] = False,
    role: _Role = None,
    replica: _Replica = None,
    env: Annotated[
        list[str] | None, typer.Option("--env", "-e", metavar="NAME=VALUE", help="Set a variable.")
    ] = None,
    workdir: Annotated[
        str | None, typer.Option(metavar="DIR", help="By default, the replica's folder.")
    ] = None,
    state: StateOption = None,
) -> None:
    """Run a command inside a running job, and exit with its code.

    It has the replica's account, environment, GPUs and limits, and ends with the replica.
    """
    from tidecell.cli.entering.attaching import SHELL, attach

    if not (command or (stdin and tty)):
        raise InputError("give a command after --, or -it for a shell")
    client, variables = connect(state), dict(pairs("env", env or ()))
    options = {"workdir": workdir, "role": role, "replica": replica}
    code, place = attach(client, job, command or SHELL, stdin, tty, variables, **options)
    if code > 128:
        _tell_if_stopped(client.job(place["job"]), place)
    raise typer.Exit(code)


def _tell_if_stopped(job: Data, place: Data) -> None:
    own = place["role"], place["replica"], "running"
    if own not in [(each["role"], each["replica"], each["phase"]) for each in job["replicas"]]:
        note(f"its replica has stopped; see `tidecell why {job['id']}`")


def port_forward(
    job: _Job,
    ports: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[LOCAL:]PORT",
            help="`:PORT` takes any free local port. By default, the replica's TIDECELL_PORT.",
        ),
    ] = None,
    address: Annotated[
        str, typer.Option("--address", metavar="ADDRESS", help="Where to listen on this machine.")
    ] = "127.0.0.1",
    role: _Role = None,
    replica: _Replica = None,
    state: StateOption = None,
) -> None:
    """Reach a running job's ports from this machine, until Ctrl-C or the job's end."""
    wanted = [_ports_in(each) for each in ports or ()] or [(0, OWN_PORT)]
    client = connect(state)
    with ExitStack() as stack:
        lines = []
        for local, remote in wanted:
            try:
                forwarding = client.port_forward(
                    job, remote, local, address=address, role=role, replica=replica
                )
            except InputError as error:
                is_taken = str(error).endswith(tuple(map(os.strerror, (EADDRINUSE, EACCES))))
                hint = f"; `:{remote}` takes any free port" * is_taken
                raise InputError(f"{error}{hint}") from None
            stack.enter_context(forwarding)
            lines.append(f"Forwarding from {forwarding.address} -> {remote or 'TIDECELL_PORT'}")
        print(*lines, sep="\n", flush=True)
        ended = until_finished(client, forwarding.job)
    note(f"{title(ended)} has finished")


def until_finished(client: "Client", job: int) -> Data:
    from tidecell.client.connection import patiently

    while (found := patiently(lambda: client.job(job)))["state"] not in FINISHED:
        time.sleep(_LOOK_EVERY)
    return found


def _ports_in(text: str) -> tuple[int, int]:
    found = re.fullmatch("(?:([0-9]{0,5}):)?([0-9]{1,5})", text)
    if found:
        local, remote = int(found[2] if found[1] is None else found[1] or 0), int(found[2])
        if local < 2**16 and 0 < remote < 2**16:
            return local, remote
    raise InputError(f"{quote(text)} is not PORT, LOCAL:PORT or :PORT, with ports from 1 to 65535")
