"""Running a simulation for a command, and showing how it went."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from tidecell.cli.terminal import printable
from tidecell.ledger.figures import JobFigures, Summary, Totals
from tidecell.sim.inputs import read_inputs
from tidecell.sim.outputs import OUTPUTS, write_outputs
from tidecell.sim.results import Result
from tidecell.sim.simulation import Simulation
from tidecell.specs import Configuration, InputError, Runnable
from tidecell.specs.errors import quote, suggest
from tidecell.specs.files import Documents, read_documents
from tidecell.specs.profiles import with_profile
from tidecell.specs.quantities import format_seconds, plural
from tidecell.specs.tenants import lineage_of

_MAX_LISTED = 10
_JOBS_PER_REDRAW = 200


def read_cluster(files: Iterable[Path]) -> tuple[Documents, Configuration]:
    documents = read_documents(files)
    try:
        configuration = Configuration().applying(documents.declarations)
        documents.items = [
            with_profile(each, configuration.profiles) if isinstance(each, Runnable) else each
            for each in documents.items
        ]
    except InputError as error:
        raise documents.locate(error) from None
    if not configuration.nodes:
        raise InputError("a simulation needs hardware: declare a NodeType and some Nodes")
    return documents, configuration


def replay(
    documents: Documents,
    configuration: Configuration,
    out: Path,
    restart_cost: float,
    trace: Path | None,
    failures: Path | None = None,
    traffic: Sequence[tuple[str, Path]] = (),
    reported: Sequence[str] = (),
    checkpoint_every: float = 0.0,
) -> list[JobFigures]:
    try:
        given = read_inputs(configuration, documents, trace, failures, traffic)
        work = (*(each.job for each in given.arrivals), *documents.services) if reported else ()
        known = {name for each in work for name in lineage_of(each.tenant)}
        for tenant in set(reported) - known - configuration.tenant_names():
            raise InputError(
                f"--report: there is no tenant {quote(tenant)}{suggest(tenant, known)}"
            )
        simulation = Simulation(configuration, given, restart_cost, checkpoint_every)
    except InputError as error:
        raise documents.locate(error) from None
    print_notes(given.notes)
    with writing_to(out, OUTPUTS, [trace, failures, *(path for _, path in traffic)]):
        result = _run(simulation, len(given.arrivals))
        summary, jobs = write_outputs(out, configuration, result, reported)
    _list("skipped", [(arrival.job.name, why) for arrival, why in result.skipped.items()])
    _list("left waiting", [(arrival.job.name, why) for arrival, why in result.stranded.items()])
    print_notes(result.notes)
    _show_services(summary, result)
    if given.arrivals or not result.services:
        _show(summary)
    return jobs


@contextmanager
def writing_to(out: Path, names: Iterable[str], inputs: Sequence[Path | None]) -> Iterator[None]:
    """Makes the folder, unless a file of one of these names in it is an input."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        for output in filter(Path.exists, map(out.joinpath, names)):
            for path in filter(output.samefile, filter(None, inputs)):
                raise InputError(
                    f"--out {out}: the results would replace {path}; use another folder"
                )
        yield
    except OSError as error:
        raise InputError(f"--out {out}: {error.strerror}") from None
    except MemoryError:
        raise InputError("the run needs more memory than it may use; split its input") from None


def print_notes(notes: Iterable[str]) -> None:
    for text in notes:
        print(f"note: {printable(text)}", file=sys.stderr)


def print_by_tenant(titles: Sequence[str], rows: dict[str, list[str]], total: list[str]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("TENANT", overflow="fold")
    for title in titles:
        table.add_column(title, justify="right", no_wrap=True)
    for name, cells in rows.items():
        table.add_row(name, *cells)
    if len(rows) != 1:
        table.add_row("(all)", *total, style="bold")
    Console().print(table)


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

    print_by_tenant(
        ("JOBS", "MEAN WAIT", "P95 WAIT", "STOPS", "GPU HOURS", "ON LOAN"),
        {name: cells(totals) for name, totals in summary.tenants.items()},
        cells(summary.cluster),
    )
    outcomes = ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in summary.outcomes.items())
    print(
        f"{plural(summary.cluster.jobs, 'job')}{f' ({outcomes})' if outcomes else ''} used "
        f"{summary.utilization:.0%} of {plural(summary.gpus, 'GPU')} "
        f"over {format_seconds(summary.end - summary.start)}."
    )
    if lost := summary.cluster.gpu_hours_lost:
        print(f"Stops and faults threw away {lost:,.{1 if lost >= 1 else 3}f} GPU hours.")
