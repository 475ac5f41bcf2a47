"""`tidecell doctor`, `calibrate` and `import topology`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from tidecell.cli.options import Format, OutputOption, StateOption, connect
from tidecell.cli.terminal import Data, note, print_json, print_table, say
from tidecell.client.errors import ServerError
from tidecell.specs import InputError, NodeType
from tidecell.specs.faults import first_fault
from tidecell.specs.files import MAX_FILE_BYTES, read_text
from tidecell.specs.nvidia_smi import node_type_in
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
    service: Annotated[str, typer.Argument(help="A service's id, NAME or TENANT/NAME.")],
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

    try:
        seconds = parse_seconds(duration)
    except ValueError as error:
        raise InputError(f"--duration: {error}") from None
    client = connect(state)
    seen = observe(client, client.service(service), rate, path, seconds)
    if seen.neighbours:
        names = ", ".join(sorted(seen.neighbours))
        note(f"jobs were busy beside it, which may loosen the proposal: {names}")
    say("interference:")
    for key, (value, basis) in propose(seen).items():
        say(f"  {key}: {value:.0%}  # {basis}")


def topology(
    file: Annotated[
        Path, typer.Argument(help="The output of `nvidia-smi topo -m`, `-L`, or both.")
    ],
    name: Annotated[str | None, typer.Option(help="The node type's name.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="The node's memory.")] = None,
) -> None:
    """Print a NodeType with the levels, or the MIG instances, that nvidia-smi shows."""
    found = node_type_in(read_text(file, MAX_FILE_BYTES), str(file))
    cards = f"{found['gpu']}x{found.get('gpu_model', 'gpu').lower()}"
    name = name or (cards if found["gpu"] else "mig")
    fields = {"kind": "NodeType", "name": name, "cpu": 0, "memory": memory or 0} | found
    remarks = {"cpu": "At least this many." if "cpu" in found else "Fill this in."}
    remarks |= {} if memory else {"memory": "Fill this in."}
    try:
        NodeType.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"--{first_fault(error, fields)[1]}") from None
    for key, value in fields.items():
        written = json.dumps(value).replace('"', "")
        if value != {}:
            say(f"{key}: {written}{f'  # {remarks[key]}' if key in remarks else ''}")


def _checks_here() -> list[Data]:
    if sys.platform != "linux":
        raise InputError("the server runs on Linux only")
    from dataclasses import asdict

    from tidecell.backends.local_hardware import NODE
    from tidecell.node.gpus import find_gpus
    from tidecell.node.host import checks_here

    return [{"node": NODE} | asdict(each) for each in checks_here(find_gpus())]
