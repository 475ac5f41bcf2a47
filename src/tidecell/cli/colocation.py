"""`tidecell doctor` and `calibrate`."""

import sys
from typing import Annotated

import typer

from tidecell.cli.options import Format, OutputOption, StateOption, connect, parsed
from tidecell.cli.services import ServiceArgument
from tidecell.cli.terminal import Data, note, print_json, print_table, say
from tidecell.client.errors import ServerError
from tidecell.specs import InputError
from tidecell.specs.quantities import parse_seconds


def doctor(output: OutputOption = Format.TEXT, state: StateOption = None) -> None:
    """Say what is enforced and measured on each node, and what is not."""
    try:
        client = connect(state)
        checks = [
            {"node": node["name"]} | each
            for node in client.nodes()
            for each in client.checks(node["name"])
        ]
    except ServerError:
        note("no server answers, so this is what one started from here would find")
        checks = _checks_here()
    if output is Format.JSON:
        print_json(checks)
    else:
        rows = ((c["node"], c["name"], "yes" if c["works"] else "no", c["detail"]) for c in checks)
        print_table([("NODE", "WHAT", "WORKS", "HOW"), *rows])


def calibrate(
    service: ServiceArgument,
    rate: Annotated[
        float,
        typer.Option(min=0, max=2000, help="GET requests a second. 0 watches its own traffic."),
    ] = 50,
    path: Annotated[str, typer.Option(help="What to request.")] = "/",
    duration: Annotated[str, typer.Option(metavar="TIME", help="For how long.")] = "1m",
    state: StateOption = None,
) -> None:
    """Put a short load on a service, and propose its thresholds for interference."""
    from tidecell.client.calibration import observe, propose

    seconds = parsed("duration", parse_seconds, duration)
    client = connect(state)
    seen = observe(client, client.service(service), rate, path, seconds)
    if seen.neighbours:
        names = ", ".join(sorted(seen.neighbours))
        note(f"jobs were busy beside it, which may loosen the proposal: {names}")
    say("interference:")
    for key, (value, basis) in propose(seen).items():
        say(f"  {key}: {value:.0%}  # {basis}")


def _checks_here() -> list[Data]:
    if sys.platform != "linux":
        raise InputError("the server runs on Linux only")
    from dataclasses import asdict

    from tidecell.backends.local_hardware import NODE
    from tidecell.node.gpus import find_gpus
    from tidecell.node.host import checks_here

    return [{"node": NODE} | asdict(each) for each in checks_here(find_gpus())]
