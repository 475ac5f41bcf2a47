"""`tidecell notebook`."""

import inspect
from typing import Annotated, Any

import typer

from tidecell.cli.entering.commands import until_finished
from tidecell.cli.options import StateOption, connect
from tidecell.cli.run import fields_in, run
from tidecell.cli.terminal import note, title
from tidecell.specs import InputError

_OF_RUN = """
    name profile tenant priority pool workdir image upload env selector datasets borrow time_limit
    max_wait grace resources gpu gpu_model gpu_memory cpu memory disk bandwidth custom
"""


def notebook(
    job: Annotated[
        str | None, typer.Argument(help="One that was started before, to open it again.")
    ] = None,
    port: Annotated[
        int,
        typer.Option(
            "--port", min=0, max=65535, metavar="N", help="Of the link; by default any free one."
        ),
    ] = 0,
    state: StateOption = None,
    **options: Any,
) -> None:
    """Run Jupyter as a job, and print a link to it that works on this machine.

    Ctrl-C cancels one that this command started; a hang-up leaves it running.
    """
    client, fields = connect(state), fields_in(options)
    if job is not None and fields:
        raise InputError(f"{job} has its settings already; to name a new notebook, use --name")
    with client.notebook(job, port, **fields) as link:
        try:
            found = client.job(link.job)
            print(link.url, flush=True)
            ending = "leaves it running" if job else "cancels it"
            again = f"`tidecell notebook {link.job}` opens it again"
            note(f"{title(found)} is ready. Ctrl-C {ending}; after a hang-up, {again}")
            if found["spec"]["archive"]:
                note(f"it works in a copy of the folder; `tidecell cp {link.job}:. DIR` fetches it")
            until_finished(client, link.job)
        except KeyboardInterrupt:
            if not job:
                client.cancel(link.job)
            raise
    note(f"{title(found)} has ended: {client.why(found['id'])['reason']['message']}")


# It takes these options as `run` does, so that each is described once.
_own, _runs = (inspect.signature(each).parameters for each in (notebook, run))
notebook.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [*list(_own.values())[:-1], *(_runs[name] for name in _OF_RUN.split())]
)
notebook.__annotations__ |= {name: run.__annotations__[name] for name in _OF_RUN.split()}
