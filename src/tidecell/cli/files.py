"""`tidecell cp`."""

from typing import Annotated

import typer

from tidecell.cli.options import StateOption, connect
from tidecell.cli.terminal import note, say
from tidecell.specs.errors import InputError, quote
from tidecell.specs.quantities import format_size, plural

_SOURCE = "A job, and a file or folder in its folder or else in its checkpoint folder."


def cp(
    source: Annotated[str, typer.Argument(metavar="JOB:PATH", help=_SOURCE)],
    destination: Annotated[str, typer.Argument(help="Its new name, or a folder to put it in.")],
    checkpoint: Annotated[
        bool, typer.Option("--checkpoint", help="Look only in the checkpoint folder.")
    ] = False,
    role: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only what this role wrote.")
    ] = None,
    replica: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Only what this replica wrote.")
    ] = None,
    state: StateOption = None,
) -> None:
    """Fetch what a job wrote, while it runs or afterwards. `JOB:.` is its whole folder."""
    job, colon, path = source.partition(":")
    if not (job and colon):
        raise InputError(
            f"{quote(source)} is not JOB:PATH; cp fetches from a job, and sends nothing"
        )
    done = connect(state).cp(
        job, path, destination, checkpoint=checkpoint, role=role, replica=replica
    )
    for each in (*done["notes"], *done["missing"]):
        note(each)
    say(f"Fetched {plural(done['files'], 'file')} ({format_size(done['bytes'])}) to {done['path']}")
    if done["missing"]:
        raise typer.Exit(1)
