"""`tidecell top` and `tidecell console`: two ways to watch the cluster."""

import sys
import time
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from tidecell.cli.columns import print_items
from tidecell.cli.options import StateOption, connect
from tidecell.cli.screen.watching import keep_drawing
from tidecell.cli.terminal import Data, clock, print_table, say
from tidecell.specs.quantities import plural

if TYPE_CHECKING:
    from tidecell.client.client import Client

_ROWS, _BAR = 8, 32
_MOST_RUNNING_LISTED = 200


def console(state: StateOption = None) -> None:
    """Print a link that signs one browser in to the console."""
    print(connect(state).console_link())


def top(
    once: Annotated[bool, typer.Option("--once", help="Print it and exit, as in a pipe.")] = False,
    state: StateOption = None,
) -> None:
    """Watch pools, tenants, services, running jobs and the queue. Ctrl-C leaves."""
    client = connect(state)
    if once or not sys.stdout.isatty():
        _print_all(client)
        return
    client.status()
    keep_drawing(lambda: _print_all(client))


def _print_all(client: "Client") -> None:
    nodes, tenants = client.nodes(), client.tenants()
    names = {each["name"] for each in tenants}
    tops = [each for each in tenants if each["name"].rpartition("/")[0] not in names]
    running, waiting = (sum(each[key] for each in tops) for key in ("running", "waiting"))
    paused = " Evictions are paused." * client.status()["paused"]
    say(f"{clock(time.time())}  {plural(running, 'job')} running, {waiting:,} waiting.{paused}")
    print()
    pools = sorted({node["pool"] for node in nodes})
    heads = (
        "POOL",
        "# SEAT, / LOAN, . IDLE, x UNUSABLE",
        "GPUS",
        "SEATED",
        "ON LOAN",
        "NODES",
    )
    print_table([heads, *(_pool_row(p, [n for n in nodes if n["pool"] == p]) for p in pools)])
    busiest = sorted(tenants, key=lambda each: -each["gpu_seated"] - each["gpu_borrowed"])
    is_few = running <= _MOST_RUNNING_LISTED
    jobs = client.jobs(states=["starting", "running"], usage=True) if is_few else []
    for kind, items in (
        ("tenants", busiest),
        ("services", client.services()),
        ("jobs", sorted(jobs, key=lambda job: -job["gpu"])),
        ("queues", client.queue(_ROWS)),
    ):
        if items:
            say("")
            say({"queues": "First in the queue", "jobs": "Running"}.get(kind, kind.capitalize()))
            print_items(kind, items[:_ROWS])
            if len(items) > _ROWS:
                say(f"and {len(items) - _ROWS:,} more")


def _pool_row(pool: str, nodes: list[Data]) -> tuple[object, ...]:
    gpus, seated, lent = (sum(n[key] for n in nodes) for key in ("gpu", "gpu_seated", "gpu_lent"))
    idle = sum(
        max(0, n["gpu"] - n["gpu_seated"] - n["gpu_lent"] - n["gpu_leaving"] - len(unusable))
        for n in nodes
        for unusable in ({*n["broken_gpus"], *n["quarantined_gpus"], *n["outside_gpus"]},)
        if n["state"] == "ready"
    )
    bar = ""
    ends = seated, seated + lent, seated + lent + idle, gpus
    for mark, until in zip("#/.x", ends, strict=True):
        bar = bar.ljust(round(_BAR * until / (gpus or 1)), mark)
    states = ", ".join(f"{n:,} {state}" for state, n in Counter(n["state"] for n in nodes).items())
    return pool, bar, gpus, f"{seated:g}", f"{lent:g}", states
