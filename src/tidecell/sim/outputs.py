"""What a simulation leaves in its folder."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, fields
from operator import attrgetter
from pathlib import Path
from typing import TextIO

from tidecell.ledger import Ledger
from tidecell.ledger.bills import bill_for
from tidecell.ledger.figures import JobFigures, Summary
from tidecell.ledger.periods import DAY, WEEK
from tidecell.ledger.records import Remembered
from tidecell.ledger.weekly import week_of
from tidecell.messages.metering import Query
from tidecell.messages.states import Outcome
from tidecell.reports.bills import bill_csv
from tidecell.reports.simulation import render_report
from tidecell.reports.weekly import render_week
from tidecell.sim.results import Result, figures_of, summary_of
from tidecell.specs import Configuration

OUTPUTS = ("runs.csv", "jobs.csv", "bill.csv", "summary.json", "report.html")

_RUN_COLUMNS = ("workload", "replica", "node", "gpus", "start", "end", "outcome", "tenant", "role")


def write_outputs(
    folder: Path, configuration: Configuration, result: Result, reported: Sequence[str] = ()
) -> tuple[Summary, list[JobFigures]]:
    jobs = [figures_of(arrival, result) for arrival in result.arrivals]
    summary = summary_of(configuration, jobs, result)
    columns = [field.name for field in fields(JobFigures)]
    write_csv(folder / "runs.csv", _RUN_COLUMNS, _runs(result.ledger))
    write_csv(folder / "jobs.csv", columns, map(attrgetter(*columns), jobs))
    (folder / "summary.json").write_text(json.dumps(asdict(summary), indent=2) + "\n", "utf-8")
    page = render_report(summary, jobs, result.ledger, result.services, result.reviews)
    (folder / "report.html").write_text(page, "utf-8")
    _write_accounts(folder, configuration, result, reported)
    return summary, jobs


def _write_accounts(
    folder: Path, configuration: Configuration, result: Result, reported: Sequence[str]
) -> None:
    records, prices = Remembered(*result.meter.take()), configuration.prices.values()
    start, end = result.epoch + result.start, result.epoch + result.end
    bill = bill_for(records, prices, Query((), start, end + 1, end))
    (folder / "bill.csv").write_text(bill_csv(asdict(bill)), "utf-8")
    for tenant in reported:
        for number, first in enumerate(range(int(start // DAY * DAY), int(end) + 1, WEEK), 1):
            page = render_week(week_of(records, prices, tenant, first + WEEK, end))
            (folder / f"{tenant.replace('/', '+')}-week-{number}.html").write_text(page, "utf-8")


def _runs(ledger: Ledger) -> Iterator[Sequence[object]]:
    for stay in ledger.stays:
        began = stay.began
        # A start that is withdrawn in the same instant never happened.
        if stay.end != began.time or stay.outcome is Outcome.SUCCEEDED:
            gpus = " ".join(map(str, sorted(began.gpus)))
            job = stay.job
            yield (
                job.name,
                began.replica,
                began.node,
                gpus,
                began.time,
                stay.end,
                stay.outcome,
                job.tenant,
                began.role,
            )


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        print_csv(file, header, rows)


def print_csv(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(
        [int(cell) if type(cell) is float and cell.is_integer() else cell for cell in row]
        for row in rows
    )
