"""`tidecell why`, `logs` and `wait`."""

import time
from typing import Annotated

import typer

from tidecell.cli.answers import exit_code, print_why
from tidecell.cli.options import (
    Format,
    JobArgument,
    JobsArgument,
    OutputOption,
    StateOption,
    connect,
)
from tidecell.cli.terminal import Data, Relay, note, print_json, say, title
from tidecell.specs import InputError
from tidecell.specs.quantities import parse_seconds

_GAVE_UP = 3


def why(job: JobArgument, output: OutputOption = Format.TEXT, state: StateOption = None) -> None:
    """Say why a job waits or was stopped, what would change that, and when it should start."""
    answer = connect(state).why(job)
    if output is Format.JSON:
        print_json(answer)
    else:
        print_why(answer)


def logs(
    job: JobArgument,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the job has finished.")
    ] = False,
    tail: Annotated[
        int | None, typer.Option("--tail", "-n", min=0, help="Begin with its last so many lines.")
    ] = None,
    role: Annotated[str | None, typer.Option(help="Only this role's output.")] = None,
    replica: Annotated[int | None, typer.Option(min=0, help="Only this replica's.")] = None,
    state: StateOption = None,
) -> None:
    """Print the output of a job or service, from every replica and every start."""
    client = connect(state)
    services = client.services(job)
    members = [client.service(job)] if services else client.jobs(job)
    for member in members:
        if len(members) > 1:
            note(f"{title(member)}:")
        workload = member if services else client.job(member["id"])
        is_one = replica is not None and bool(role or not workload["spec"].get("roles"))
        relay = Relay(workload, keep_streams=False, is_one=is_one)
        for piece in client.output(member["id"], follow, tail=tail, role=role, replica=replica):
            relay.write(piece)
        relay.finish()


def wait(
    jobs: JobsArgument,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help=f"Give up then, with code {_GAVE_UP}.")
    ] = None,
    state: StateOption = None,
) -> None:
    """Wait for jobs to finish, and exit with the code of the first that did not succeed."""
    try:
        until = None if timeout is None else time.monotonic() + parse_seconds(timeout)
    except ValueError as error:
        raise InputError(f"--timeout: {error}") from None
    client = connect(state)
    finished: list[Data] = []
    for member in [member for job in jobs for member in client.jobs(job)]:
        try:
            finished += client.wait(member["id"], until and until - time.monotonic())
        except TimeoutError as error:
            note(f"gave up waiting: {error}")
            raise typer.Exit(_GAVE_UP) from None
        ended = finished[-1]
        because = f": {ended['reason']['message']}" if ended["reason"] else ""
        say(f"{title(ended)} {ended['state']}{because}")
    raise typer.Exit(exit_code(finished))
