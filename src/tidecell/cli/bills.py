"""`tidecell bill`, `report`, `sla` and `quota`."""

import time
from decimal import Decimal
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tidecell.cli.options import Format, OutputOption, StateOption, connect
from tidecell.cli.terminal import Data, clock, note, print_json, print_table, say
from tidecell.specs import InputError
from tidecell.specs.quantities import format_seconds

quota = typer.Typer(
    no_args_is_help=True, help="Judge quota requests. `get quotarequests` lists them."
)

TenantArgument = Annotated[
    str | None, typer.Argument(help="With its descendants; by default, yours.")
]
PeriodOption = Annotated[
    str | None, typer.Option(help="2027-01, 2027-01-08, or FIRST..LAST, in UTC.")
]
RequestArgument = Annotated[str, typer.Argument(help="NAME or TENANT/NAME.")]
NoteOption = Annotated[str, typer.Option("--note", help="For whoever asked.")]


class BillFormat(StrEnum):
    """How a bill is printed."""

    TEXT = "text"
    CSV = "csv"
    JSON = "json"


def bill(
    tenant: TenantArgument = None,
    period: PeriodOption = None,
    workloads: Annotated[
        bool, typer.Option("--workloads", help="By workload, not resource.")
    ] = False,
    output: Annotated[BillFormat, typer.Option("--output", "-o")] = BillFormat.TEXT,
    state: StateOption = None,
) -> None:
    """Print the bill for this month so far, or for another period."""
    from tidecell.reports.bills import bill_csv

    found = connect(state).bill(tenant, period, workloads)
    if not found["currency"]:
        note("no Prices are declared, so only use is shown")
    for model in found["unpriced"]:
        note(f"the GPU {model} had no price for some of this time")
    if output is BillFormat.JSON:
        print_json(found)
    elif output is BillFormat.CSV:
        print(bill_csv(found, workloads), end="")
    else:
        _print_bill(found, workloads)


def report(
    tenant: TenantArgument = None,
    out: Annotated[Path, typer.Option(help="The HTML file to write.")] = Path("week.html"),
    until: Annotated[str | None, typer.Option(metavar="DAY", help="By default, today.")] = None,
    state: StateOption = None,
) -> None:
    """Write a week's report: use, waste, waits, cost, and the most idle workloads."""
    page = connect(state).report(tenant, until)
    try:
        out.write_text(page, "utf-8")
    except OSError as error:
        raise InputError(f"--out {out}: {error.strerror}") from None
    say(f"The report is {out}")


def sla(
    tenant: TenantArgument = None,
    period: PeriodOption = None,
    output: OutputOption = Format.TEXT,
    state: StateOption = None,
) -> None:
    """Show how the scheduler has served in the last 24 hours, or in another period."""
    found = connect(state).sla(tenant, period)
    if output is Format.JSON:
        print_json(found)
        return
    times = {f"{priority} wait": each for priority, each in found["waits"].items()}
    times |= {"time to scale": found["time_to_scale"]} if found["time_to_scale"]["count"] else {}
    keys = ("p50", "p95", "p99", "longest")
    rows = [
        (name, each["count"], *(format_seconds(each[k]) for k in keys))
        for name, each in times.items()
    ]
    if rows:
        print_table([("WHAT", "COUNT", *map(str.upper, keys)), *rows])
    hours = ((name, found[name]) for name in ("allocated", "used", "lost") if found[name])
    amounts = [(name, *(f"{value:,.2f}" for value in each.values())) for name, each in hours]
    print_table([("HOURS", "GPU", "CPU", "MEMORY (Gi)"), *amounts])
    say(f"Evictions: {found['evictions']:,}. Interference: {found['interference']:,}.")


@quota.command()
def assess(request: RequestArgument, state: StateOption = None) -> None:
    """Say whether a request fits, and who would be affected."""
    found = connect(state).assess(request)
    say("It fits." if found["fits"] else f"It does not fit: {found['reason']['message']}.")
    if found["fits"]:
        say("If it began now:" if found["plan"] else "If it began now, no work would be affected.")
    for each in found["plan"]:
        say(f"  {each['message']}")


@quota.command()
def approve(request: RequestArgument, text: NoteOption = "", state: StateOption = None) -> None:
    """Grant a request. It begins and expires by itself."""
    found = connect(state).grant(request, text)
    period = f"from {clock(found['start'])} to {clock(found['end'], zone=True)}"
    say(f"{found['tenant']}/{found['name']} is {found['state']}, {period}")


@quota.command()
def refuse(request: RequestArgument, text: NoteOption = "", state: StateOption = None) -> None:
    """Turn a request down."""
    found = connect(state).refuse(request, text)
    say(f"{found['tenant']}/{found['name']} is refused")


def _print_bill(found: Data, by_workload: bool) -> None:
    rows = []
    for tenant in found["tenants"]:
        rows.append((tenant["tenant"], " ", " ", tenant["total"]))
        for each in tenant["workloads"] if by_workload else ():
            rows.append(
                (
                    f"  {each['name']} ({each['id']})",
                    _figure(each["gpu_hours"]),
                    "GPU-hours",
                    each["amount"],
                )
            )
        for each in () if by_workload else tenant["lines"]:
            rows.append(
                (f"  {each['item']}", _figure(each["quantity"]), each["unit"], each["amount"])
            )
    rows.append(("total", " ", " ", found["total"]))
    rows = [(*row[:3], _figure(row[3])) for row in rows]
    rows.insert(0, ("TENANT AND ITEM", "QUANTITY", "UNIT", found["currency"] or "AMOUNT"))
    widths = [max(len(row[column]) for row in rows) for column in (1, 3)]
    days = (time.strftime("%Y-%m-%d", time.gmtime(t)) for t in (found["start"], found["end"] - 1))
    say("From {} to {}, in UTC".format(*days))
    print_table((a, b.rjust(widths[0]), c, d.rjust(widths[1])) for a, b, c, d in rows)


def _figure(text: str) -> str:
    return f"{Decimal(text):,.2f}"
