"""`tidecell simulate`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from tidecell.cli.options import pairs
from tidecell.specs import Configuration, InputError, QuotaRequest, Runnable
from tidecell.specs.errors import quote, suggest
from tidecell.specs.files import read_documents
from tidecell.specs.profiles import with_profile
from tidecell.specs.quantities import format_seconds, parse_seconds, plural
from tidecell.specs.tenants import lineage_of

if TYPE_CHECKING:
    from tidecell.ledger.figures import Summary, Totals
    from tidecell.sim.simulation import Result, Simulation

_MAX_LISTED = 10
_JOBS_PER_REDRAW = 200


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
    restart_cost: Annotated[
        str, typer.Option(metavar="TIME", help="What each resume or resize costs a job.")
    ] = "60s",
    report: Annotated[
        list[str] | None, typer.Option(metavar="TENANT", help="Write its weekly reports too.")
    ] = None,
) -> None:
    """Replay jobs and traffic through the real scheduler, under a virtual clock."""
    from tidecell.sim.outputs import write_outputs
    from tidecell.sim.simulation import Simulation
    from tidecell.sim.traces import read_inputs

    try:
        cost = parse_seconds(restart_cost)
    except ValueError as error:
        raise InputError(f"--restart-cost: {error}") from None
    series = [(name, Path(path)) for name, path in pairs("traffic", traffic or [], "SERVICE=FILE")]
    documents = read_documents(files)
    try:
        configuration = Configuration().applying(documents.declarations)
        if not configuration.nodes:
            raise InputError("a simulation needs hardware: declare a NodeType and some Nodes")
        if no_lending:
            settings = configuration.settings.model_copy(update={"lending": False})
            configuration = configuration.applying([settings])
        documents.items = [
            with_profile(each, configuration.profiles) if isinstance(each, Runnable) else each
            for each in documents.items
        ]
        given = read_inputs(configuration, documents, trace, failures, series)
        work = (*(each.job for each in given.arrivals), *documents.services)
        known = {name for each in work for name in lineage_of(each.tenant)} if report else set()
        for tenant in set(report or ()) - known - configuration.tenant_names():
            raise InputError(
                f"--report: there is no tenant {quote(tenant)}{suggest(tenant, known)}"
            )
        simulation = Simulation(configuration, given, cost)
    except InputError as error:
        raise documents.locate(error) from None
    if any(isinstance(each, QuotaRequest) for each in documents.items):
        given.notes.append("a QuotaRequest has no effect, since nobody is there to approve it")
    for note in given.notes:
        print(f"note: {note}", file=sys.stderr)
    try:
        out.mkdir(parents=True, exist_ok=True)
        _protect_inputs(out, [trace, failures, *(path for _, path in series)])
        result = _run(simulation, len(given.arrivals))
        summary = write_outputs(out, configuration, result, report or ())
    except OSError as error:
        raise InputError(f"--out {out}: {error.strerror}") from None
    _list("skipped", [(arrival.job.name, why) for arrival, why in result.skipped.items()])
    _list("left waiting", [(arrival.job.name, why) for arrival, why in result.stranded.items()])
    for text in result.notes:
        print(f"note: {text}", file=sys.stderr)
    _show_services(summary, result)
    if given.arrivals or not result.services:
        _show(summary)
    print(f"The report is {out / 'report.html'}")


def _protect_inputs(out: Path, inputs: list[Path | None]) -> None:
    for path in filter(None, inputs):
        for output in (out / "jobs.csv", out / "runs.csv", out / "bill.csv"):
            if output.exists() and output.samefile(path):
                raise InputError(
                    f"--out {out}: the results would replace {path}; use another folder"
                )


def _run(simulation: Simulation, jobs: int) -> Result:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task, drawn = bar.add_task("Simulating jobs", total=jobs), 0

        def advance(ended: int) -> None:
            nonlocal drawn
            if ended >= drawn + _JOBS_PER_REDRAW:
                bar.update(task, completed=(drawn := ended))

        return simulation.run(advance)


def _list(what: str, jobs: list[tuple[str, str]]) -> None:
    for name, why in jobs[:_MAX_LISTED]:
        print(f"{what}: {why if why.startswith(f'{name} ') else f'{name}: {why}'}", file=sys.stderr)
    if len(jobs) > _MAX_LISTED:
        print(f"{what}: {len(jobs) - _MAX_LISTED:,} more; see jobs.csv", file=sys.stderr)


def _show_services(summary: Summary, result: Result) -> None:
    for name, totals in summary.services.items():
        line = f"{name} used {totals.replica_hours:,.1f} replica-hours"
        if totals.unserved is not None and totals.least_replica_hours:
            line += (
                f", {totals.replica_hours / totals.least_replica_hours:.3f} times what hindsight"
            )
            line += f" needs, and left {totals.unserved:.3%} of its load unserved"
        print(f"{line}.")
    for each in result.reviews[-_MAX_LISTED:]:
        print(f"{each.event}, {each.service}: {' '.join(v.message for v in each.verdicts)}")


def _show(summary: Summary) -> None:
    def cells(totals: Totals) -> list[str]:
        waits = (totals.mean_wait, totals.p95_wait)
        used = totals.gpu_hours_seated + totals.gpu_hours_borrowed
        return [
            f"{totals.jobs:,}",
            *("-" if wait is None else format_seconds(wait) for wait in waits),
            f"{totals.stops:,}",
            f"{used:,.1f}",
            f"{totals.gpu_hours_borrowed / used:.0%}" if used else "-",
        ]

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("TENANT", overflow="fold")
    for title in ("JOBS", "MEAN WAIT", "P95 WAIT", "STOPS", "GPU HOURS", "ON LOAN"):
        table.add_column(title, justify="right", no_wrap=True)
    for name, totals in summary.tenants.items():
        table.add_row(name, *cells(totals))
    if len(summary.tenants) != 1:
        table.add_row("(all)", *cells(summary.cluster), style="bold")
    Console().print(table)
    outcomes = ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in summary.outcomes.items())
    print(
        f"{plural(summary.cluster.jobs, 'job')}{f' ({outcomes})' if outcomes else ''} used "
        f"{summary.utilization:.0%} of {plural(summary.gpus, 'GPU')} "
        f"over {format_seconds(summary.end - summary.start)}."
    )
