"""`tidecell simulate`."""

from pathlib import Path
from typing import Annotated

import typer

from tidecell.cli.options import pairs, parsed
from tidecell.specs.quantities import parse_seconds

RestartCostOption = Annotated[
    str, typer.Option(metavar="TIME", help="What each resume or resize costs a job.")
]
CheckpointEveryOption = Annotated[
    str,
    typer.Option(
        metavar="TIME", help="How often a job saves its progress. With 0, a stop loses nothing."
    ),
]


def simulate(
    files: Annotated[
        list[Path], typer.Argument(help="YAML files or folders: the cluster and its tenants.")
    ],
    out: Annotated[Path, typer.Option(help="The folder for runs.csv, jobs.csv and the report.")],
    trace: Annotated[Path | None, typer.Option(help="A CSV file with a row for each job.")] = None,
    failures: Annotated[
        Path | None, typer.Option(help="A CSV file with a row for each broken node or GPU.")
    ] = None,
    traffic: Annotated[
        list[str] | None,
        typer.Option(metavar="SERVICE=FILE", help="A CSV file of its load. May be repeated."),
    ] = None,
    no_lending: Annotated[
        bool, typer.Option("--no-lending", help="Keep each tenant to its own cells.")
    ] = False,
    restart_cost: RestartCostOption = "60s",
    checkpoint_every: CheckpointEveryOption = "0",
    report: Annotated[
        list[str] | None, typer.Option(metavar="TENANT", help="Write its weekly reports too.")
    ] = None,
) -> None:
    """Replay jobs and traffic through the real scheduler, under a virtual clock."""
    from tidecell.cli.replay import read_cluster, replay

    series = [(name, Path(path)) for name, path in pairs("traffic", traffic or [], "SERVICE=FILE")]
    cost = parsed("restart-cost", parse_seconds, restart_cost)
    every = parsed("checkpoint-every", parse_seconds, checkpoint_every)
    documents, configuration = read_cluster(files)
    if no_lending:
        settings = configuration.settings.model_copy(update={"lending": False})
        configuration = configuration.applying([settings])
    replay(documents, configuration, out, cost, trace, failures, series, report or (), every)
    print(f"The report is {out / 'report.html'}")
