"""`tidecell get`."""

import sys
from collections import Counter
from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tidecell.cli.columns import COLUMNS, DOMAIN_COLUMNS, Column, flat, guarantee_of, print_items
from tidecell.cli.options import STATUSES, StateOption, connect, statuses
from tidecell.cli.screen.changes import print_changes
from tidecell.cli.screen.completion import kinds, names_of_kind
from tidecell.cli.screen.job_lists import RECENT, JobList
from tidecell.cli.screen.watching import keep_drawing
from tidecell.cli.terminal import Data, note, print_json, print_table
from tidecell.specs import InputError
from tidecell.specs.errors import quote, suggest

if TYPE_CHECKING:
    from tidecell.client.client import Client


class ListFormat(StrEnum):
    """How a list is printed."""

    TEXT = "text"
    WIDE = "wide"
    JSON = "json"


def _of_jobs(help_: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help_, rich_help_panel="Which jobs", **more)


def get(
    kind: Annotated[str, typer.Argument(help=f"{', '.join(COLUMNS)}.", autocompletion=kinds)],
    name: Annotated[
        str | None,
        typer.Argument(help="Only this one, or this workload's.", autocompletion=names_of_kind),
    ] = None,
    output: Annotated[
        ListFormat, typer.Option("--output", "-o", help="`wide` leaves out no column.")
    ] = ListFormat.TEXT,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Keep it current, until Ctrl-C.")
    ] = False,
    state: StateOption = None,
    status: Annotated[
        list[str] | None,
        _of_jobs(f"{', '.join(STATUSES)}. May be repeated.", autocompletion=lambda: [*STATUSES]),
    ] = None,
    user: Annotated[str | None, _of_jobs("Those that this user submitted.")] = None,
    mine: Annotated[bool, _of_jobs("Those that you submitted.", "--mine")] = False,
    tenant: Annotated[str | None, _of_jobs("Those of this tenant and its descendants.")] = None,
    all_: Annotated[
        bool, _of_jobs(f"Every finished job, and not just the last {RECENT}.", "--all", "-a")
    ] = False,
) -> None:
    """List jobs, services, nodes, tenants, decisions or any other kind."""
    kind, states = plural_kind(kind), statuses(status or ())
    filters = {"status": status, "user": user, "mine": mine, "tenant": tenant, "all": all_}
    for flag in (flag for flag, value in filters.items() if value and kind != "jobs"):
        raise InputError(f"--{flag} goes only with jobs")
    if mine and user:
        raise InputError("give --mine or --user, and not both")
    client = connect(state)
    jobs = JobList(client, name, tenant, states, client.whoami()["name"] if mine else user)
    is_json = output is ListFormat.JSON

    def read() -> tuple[list[Data], bool]:
        if kind != "jobs":
            return fetch(client, kind, name), False
        return (jobs.every(), False) if is_json else jobs.for_table(all_)

    def show() -> None:
        items, has_more = read()
        if is_json:
            print_json(items)
        elif kind == "hosts":
            print("".join(f"{each['host']}:{each['slots']}\n" for each in items), end="")
        elif not items:
            none = f"there are no {'such ' * bool(status or user or mine or tenant)}{kind}"
            note("no node is in a domain" if kind == "topology" else none)
        elif columns := _columns(client, kind, name):
            print_items(kind, items, columns, wide=output is ListFormat.WIDE)
        else:
            print_table((k, flat(v)) for k, v in items[0].items() if k not in ("kind", "name"))
        if has_more:
            note(f"these are the last {RECENT} that finished; --all lists the rest")

    if not watch:
        show()
    elif sys.stdout.isatty() and not is_json:
        read()  # A fault is told before the screen is taken over.
        keep_drawing(show)
    else:
        again = jobs.since if kind == "jobs" else lambda _: read()[0]
        print_changes(read()[0], again, None if is_json else _columns(client, kind, name))


def _columns(client: "Client", kind: str, name: str | None) -> dict[str, Column]:
    if kind == "tenants":
        stated = {each["name"]: guarantee_of(each) for each in client.documents(kind)}
        return COLUMNS[kind] | {"GUARANTEE": lambda tenant: stated.get(tenant["name"])}
    return DOMAIN_COLUMNS if kind == "topology" and name else COLUMNS[kind]


def plural_kind(word: str) -> str:
    kind = f"{word.lower().replace('-', '').removesuffix('s')}s"
    kind = "topology" if kind in ("topologys", "topologies") else kind
    if kind not in COLUMNS:
        raise InputError(f"unknown kind {quote(word)}{suggest(word, COLUMNS)}")
    return kind


def fetch(client: "Client", kind: str, name: str | None) -> list[Data]:
    if kind == "decisions":
        return client.decisions(name)
    if kind == "topology":
        from tidecell.cli.levels import domains_in, levels_in

        return levels_in(client) if name is None else domains_in(client, name)
    if kind == "signals":
        return _signals(client, name)
    if kind == "hosts":
        if name is None:
            raise InputError("hosts need the name of a job")
        return _hosts(client.job(name))
    if kind == "endpoints":
        if name is None:
            raise InputError("endpoints need the name of a service")
        return client.resolve(name)
    if kind in ("services", "functions"):
        found = client.services(None if name is None else client.service(name)["id"])
        return [each for each in found if name or kind == f"{each['kind'].lower()}s"]
    live: dict[str, Callable[[], list[Data]]] = {
        "nodes": client.nodes,
        "tenants": client.tenants,
        "events": client.events,
        "users": client.users,
        "tokens": client.tokens,
        "audits": client.audit,
        "quotarequests": client.quota_requests,
        "queues": client.queue,
    }
    items = live[kind]() if kind in live else client.documents(kind)
    if name is None:
        return items
    if kind in ("tokens", "audits"):
        return [item for item in items if item["user"] == name]
    if kind == "quotarequests":
        return [client.quota_request(name)]
    names = [item["name"] for item in items]
    if name not in names:
        raise InputError(f"there is no {kind[:-1]} {quote(name)}{suggest(name, names)}")
    return [items[names.index(name)]]


def _signals(client: "Client", name: str | None) -> list[Data]:
    """A flat item for each replica. The name is a node's or a workload's."""
    items = []
    for node in client.nodes():
        for replica in client.signals(node["name"])["replicas"]:
            if name in (None, node["name"], replica["name"], str(replica["workload"])):
                signals = replica.pop("signals")
                items.append({"node": node["name"], **signals, **replica})
    return items


def _hosts(job: Data) -> list[Data]:
    slots = Counter[str]()
    for each in job["replicas"]:
        if each["phase"] == "running" and each["address"]:
            slots[each["address"].rpartition(":")[0]] += len(each["gpus"]) or 1
    return [{"host": host, "slots": count} for host, count in slots.items()]
