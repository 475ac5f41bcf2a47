"""`tidecell get`."""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from tidecell.cli.columns import COLUMNS, DOMAIN_COLUMNS, flat, guarantee_of, print_items
from tidecell.cli.options import Format, OutputOption, StateOption, connect
from tidecell.cli.terminal import Data, note, print_json, print_table
from tidecell.specs import InputError
from tidecell.specs.errors import quote, suggest

if TYPE_CHECKING:
    from tidecell.client.client import Client


def get(
    kind: Annotated[str, typer.Argument(help=", ".join(COLUMNS))],
    name: Annotated[str | None, typer.Argument(help="Only this one, or this workload's.")] = None,
    tenant: Annotated[
        str | None, typer.Option(help="Only the jobs of this tenant and its descendants.")
    ] = None,
    output: OutputOption = Format.TEXT,
    state: StateOption = None,
) -> None:
    """List jobs, services, nodes, tenants, decisions or any other kind."""
    kind = plural_kind(kind)
    if tenant is not None and kind != "jobs":
        raise InputError("--tenant goes only with jobs")
    client = connect(state)
    items = client.jobs(name, tenant) if kind == "jobs" else fetch(client, kind, name)
    if output is Format.JSON:
        print_json(items)
    elif kind == "hosts":
        print("".join(f"{each['host']}:{each['slots']}\n" for each in items), end="")
    elif not items:
        note("no node is in a domain" if kind == "topology" else f"there are no {kind}")
    elif kind == "topology" and name:
        print_items(kind, items, DOMAIN_COLUMNS)
    elif kind == "tenants":
        stated = {each["name"]: guarantee_of(each) for each in client.documents(kind)}
        print_items(kind, items, COLUMNS[kind] | {"GUARANTEE": lambda t: stated.get(t["name"])})
    elif COLUMNS[kind]:
        print_items(kind, items)
    else:
        print_table((key, flat(v)) for key, v in items[0].items() if key not in ("kind", "name"))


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
