"""What a simulation leaves in its folder."""

import csv
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, fields
from operator import attrgetter
from pathlib import Path
from typing import TextIO

from tidecell.ledger import JobEntry, Ledger
from tidecell.ledger.bills import bill_for
from tidecell.ledger.figures import JobFigures, Summary, totals_by, totals_of
from tidecell.ledger.periods import DAY, WEEK
from tidecell.ledger.records import Remembered
from tidecell.ledger.serving import serving_totals
from tidecell.ledger.weekly import week_of
from tidecell.messages.metering import Query
from tidecell.messages.states import Outcome
from tidecell.reports.bills import bill_csv
from tidecell.reports.simulation import render_report
from tidecell.reports.weekly import render_week
from tidecell.sim.simulation import Result
from tidecell.sim.traces import Arrival
from tidecell.specs import Configuration

OUTPUTS = ("runs.csv", "jobs.csv", "bill.csv", "summary.json", "report.html")

_RUN_COLUMNS = ("workload", "replica", "node", "gpus", "start", "end", "outcome", "tenant", "role")


def write_outputs(
    folder: Path, configuration: Configuration, result: Result, reported: Sequence[str] = ()
) -> tuple[Summary, list[JobFigures]]:
    jobs = [_figures(arrival, result) for arrival in result.arrivals]
    summary = _summary(configuration, jobs, result)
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


def _figures(arrival: Arrival, result: Result) -> JobFigures:
    job = arrival.job
    entry = result.ledger.jobs.get(result.ids.get(arrival, 0)) or JobEntry(job.name, job.tenant)
    wait = None
    if entry.outcome is Outcome.SUCCEEDED and entry.finished_at is not None:
        wait = max(0.0, round(entry.finished_at - arrival.submit - arrival.duration, 6))
    gpu = sum(role.replicas.high * role.resources.gpu for role in job.roles.values() or (job,))
    return JobFigures(
        job=job.name,
        tenant=job.tenant,
        priority=job.priority,
        gpu=round(gpu, 3),
        submit=arrival.submit,
        duration=arrival.duration,
        start=entry.started_at,
        end=entry.finished_at,
        wait=wait,
        outcome=entry.outcome or ("skipped" if arrival in result.skipped else "waiting"),
        stops=entry.stops,
        shrinks=entry.shrinks,
        gpu_hours_seated=round(entry.gpu_seconds_seated / 3600, 6),
        gpu_hours_borrowed=round(entry.gpu_seconds_borrowed / 3600, 6),
        reason=entry.reason or result.skipped.get(arrival) or result.stranded.get(arrival, ""),
    )


def _summary(configuration: Configuration, jobs: list[JobFigures], result: Result) -> Summary:
    gpus = sum(configuration.node_types[node.type].gpu for node in configuration.nodes.values())
    start, ledger = result.start, result.ledger
    end = max((job.end for job in jobs if job.end is not None), default=start)
    end = result.end if result.services else end
    cluster, capacity = totals_of(jobs), gpus * (end - start) / 3600
    used = (
        sum(job.gpu_seconds_seated + job.gpu_seconds_borrowed for job in ledger.jobs.values())
        / 3600
    )
    services = {
        key: serving_totals(ledger.gauges.get(id_, ()), start, ledger.jobs[id_].finished_at or end)
        for id_, key in result.services.items()
    }
    return Summary(
        nodes=len(configuration.nodes),
        gpus=gpus,
        start=start,
        end=end,
        utilization=round(min(1.0, used / capacity), 4) if capacity else 0.0,
        outcomes=dict(sorted(Counter(str(job.outcome) for job in jobs).items())),
        cluster=cluster,
        tenants=dict(sorted(totals_by(jobs, attrgetter("tenant")).items())),
        services=services,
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
