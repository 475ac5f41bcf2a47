"""`tidecell import`: a service's past load, a topology, and Slurm's history."""

import json
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from tidecell.cli.options import StateOption, connect, parsed
from tidecell.cli.services import ServiceArgument
from tidecell.cli.simulate import RestartCostOption
from tidecell.cli.terminal import clock, note, say
from tidecell.specs import InputError, NodeType
from tidecell.specs.base import check_name
from tidecell.specs.files import MAX_FILE_BYTES
from tidecell.specs.quantities import parse_seconds, plural
from tidecell.specs.reading.faults import first_fault
from tidecell.specs.reading.nvidia_smi import node_type_in
from tidecell.specs.reading.texts import read_text
from tidecell.specs.times.dates import zone_named

_EARLIEST = 10**8  # A time before 1973 was surely counted from something else.

importing = typer.Typer(no_args_is_help=True, help="Bring in data from other systems.")


@importing.command()
def sacct(
    file: Annotated[Path, typer.Argument(help="The output of Slurm's `sacct -P`.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Simulate it too, and compare waits. All goes here."),
    ] = None,
    cluster: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Your hardware and tenants, in place of an estimate."),
    ] = None,
    fields: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="Those given to --format, if the file has no header."),
    ] = None,
    no_stops: Annotated[
        bool, typer.Option("--no-stops", help="Make the jobs P1, which is never stopped.")
    ] = False,
    restart_cost: RestartCostOption = "60s",
) -> None:
    """Print a Slurm site's history as a trace, or replay it to see what Tidecell would do."""
    from tidecell.cli.slurm.sacct import import_sacct

    cost = parsed("restart-cost", parse_seconds, restart_cost)
    import_sacct(file, fields, cluster or [], out, "P1" if no_stops else "P2", cost)


@importing.command()
def history(
    service: ServiceArgument,
    file: Annotated[
        Path, typer.Argument(help="A CSV file of loads or requests, or Prometheus's JSON.")
    ],
    timezone: Annotated[str, typer.Option(help="Of dates that name none.")] = "UTC",
    state: StateOption = None,
) -> None:
    """Teach a service's forecast, and its events' suggestions, from past load."""
    from tidecell.sim.series import read_series
    from tidecell.sim.timeline import Timeline

    timeline = Timeline(parsed("timezone", zone_named, timezone))
    reading = read_series(file, timeline)
    samples = [(timeline.epoch + seconds, load) for seconds, load in reading.series()]
    if samples[0][0] < _EARLIEST:
        raise InputError(f"{file}: its times must be dates, or seconds since 1970")
    for text in reading.notes:
        note(text)
    try:
        result = connect(state).import_history(service, samples)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    say(f"imported {plural(result['samples'], 'sample')}, from {clock(samples[0][0])}")
    if result["skipped"]:
        note(f"{result['skipped']:,} more are from since the service began, and were left out")


@importing.command()
def topology(
    file: Annotated[
        Path,
        typer.Argument(
            help="Slurm's topology.conf or topology.yaml, or `nvidia-smi topo -m`, `-L` or both."
        ),
    ],
    cluster: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="For Slurm: print this, with its nodes labelled."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The node type's name.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="The node's memory.")] = None,
) -> None:
    """Print the levels above the node that Slurm has, or those inside it that nvidia-smi shows."""
    from tidecell.cli.slurm.topology import import_slurm_topology
    from tidecell.specs.reading.slurm_topology import is_slurms

    text = read_text(file, MAX_FILE_BYTES)
    if not (cluster or is_slurms(text) or file.suffix.lower() in (".conf", ".yaml")):
        _print_node_type(text, file, name, memory)
    elif memory:
        raise InputError("--memory goes only with the output of nvidia-smi")
    elif name and cluster:
        raise InputError("the nodes have their types from --cluster, so leave out --name")
    else:
        type_name = parsed("name", check_name, name) if name else ""
        import_slurm_topology(text, str(file), cluster or [], type_name)


def _print_node_type(text: str, file: Path, name: str | None, memory: str | None) -> None:
    found = node_type_in(text, str(file))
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
