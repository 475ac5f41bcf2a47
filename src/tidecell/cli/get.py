"""`tidecell get`."""

import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from tidecell.cli.options import Format, OutputOption, StateOption, connect
from tidecell.cli.terminal import Data, clock, note, print_json, print_table
from tidecell.specs import InputError
from tidecell.specs.errors import quote, suggest
from tidecell.specs.quantities import format_seconds, format_size, parse_size

if TYPE_CHECKING:
    from tidecell.client.client import Client


def flat(value: object) -> str:
    """A value of a document on one line."""
    if isinstance(value, dict):
        pairs = ((key, each) for key, each in value.items() if each not in (None, "", [], {}))
        return " ".join(f"{key}={_nested(each)}" for key, each in pairs)
    if isinstance(value, list):
        return ", ".join(map(_nested, value))
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.10g}" if isinstance(value, float) else "" if value is None else str(value)


def _nested(value: object) -> str:
    return f"({flat(value)})" if isinstance(value, dict | list) else flat(value)


def _replicas(job: Data) -> str:
    count, loans = len(job["replicas"]), sum(each["on_loan"] for each in job["replicas"])
    return f"{count} ({loans} on loan)" if loans else str(count or "")


def _state(job: Data) -> str:
    if job["outcome"] == "failed" and job["exit_code"]:
        return f"{job['state']} ({job['exit_code']})"
    differs = job["outcome"] not in (None, job["state"])
    return f"{job['state']} ({job['outcome']})" if differs else str(job["state"])


def version_of(service: Data) -> str:
    def label(each: Data) -> str:
        return str(each["version"] or f"r{each['revision']}")

    new = service["rollout"]
    return f"{label(service)} to {label(new)} ({new['share']:.0%})" if new else label(service)


def _size(text: str) -> str:
    return format_size(parse_size(text))


def _signal(name: str, shown: Callable[[float], str]) -> Callable[[Data], object]:
    return lambda each: None if each[name] is None else shown(each[name])


def _time(name: str) -> Callable[[Data], object]:
    return _signal(name, clock)


def _bytes(count: float) -> str:
    return f"{count / 2**20:,.1f}Mi"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.1f}ms"


Column = str | Callable[[Data], object]
_SERVICE_COLUMNS: dict[str, Column] = {
    "ID": "id",
    "NAME": "name",
    "TENANT": "tenant",
    "STATE": "state",
    "TIER": "tier",
    "READY": lambda service: f"{service['ready']}/{service['wanted']}",
    "ON LOAN": lambda service: service["loans"] or None,
    "LOAD": lambda service: service["load"] and round(service["load"], 2),
    "P99": _signal("p99", _milliseconds),
    "VERSION": version_of,
    "URL": "url",
}
_COLUMNS: dict[str, dict[str, Column]] = {
    "jobs": {
        "ID": "id",
        "NAME": "name",
        "TENANT": "tenant",
        "STATE": _state,
        "PRIORITY": "priority",
        "GPUS": lambda job: job["gpu"] or None,
        "REPLICAS": _replicas,
        "RAN": lambda job: format_seconds(job["run_time"]) if job["starts"] else None,
        "AGE": lambda job: format_seconds(max(0.0, time.time() - job["submitted_at"])),
    },
    "nodes": {
        "NAME": "name",
        "TYPE": "type",
        "POOL": "pool",
        "STATE": "state",
        "GPUS": "gpu",
        "SEATED": "gpu_seated",
        "LENT": "gpu_lent",
        "BROKEN": "broken_gpus",
        "USED OUTSIDE": "outside_gpus",
        "CPU": lambda node: f"{node['cpu_used']:g}/{node['cpu']:g}",
        "MEMORY": lambda n: f"{format_size(n['memory_used'])}/{format_size(n['memory'])}",
    },
    "tenants": {
        "NAME": "name",
        "GPUS GUARANTEED": "gpu_guaranteed",
        "SHORT": "gpu_shortfall",
        "SEATED": "gpu_seated",
        "BORROWED": "gpu_borrowed",
        "LENT": "gpu_lent",
        "LIMIT": "gpu_limit",
        "WEIGHT": "weight",
        "RUNNING": "running",
        "WAITING": "waiting",
    },
    "nodetypes": {
        "NAME": "name",
        "CPU": "cpu",
        "MEMORY": lambda kind: _size(kind["memory"]),
        "GPUS": "gpu",
        "MODEL": "gpu_model",
        "GPU MEMORY": lambda kind: _size(kind["gpu_memory"]),
        "LEVELS": "levels",
        "CUSTOM": "custom",
    },
    "pools": {"NAME": "name", "MODE": "mode", "OFFLINE CEILING": "offline_ceiling"},
    "datasets": {"NAME": "name", "SIZE": lambda data: _size(data["size"]), "FETCH": "fetch"},
    "services": _SERVICE_COLUMNS,
    "functions": _SERVICE_COLUMNS,
    "endpoints": {
        "REPLICA": "replica",
        "VERSION": "version",
        "ADDRESS": "address",
        "WEIGHT": "weight",
    },
    "hosts": {},
    "queues": {
        "ID": "id",
        "NAME": "name",
        "TENANT": "tenant",
        "PRIORITY": "priority",
        "GPUS": "gpu",
        "WAITED": lambda job: format_seconds(max(0.0, time.time() - job["since"])),
    },
    "profiles": {"NAME": "name", "ABOUT": "about", "DEFAULTS": "defaults"},
    "prices": {
        name.upper(): name for name in ("name", "since", "currency", "gpu", "cpu", "memory")
    },
    "users": {
        "NAME": "name",
        "ROLE": "role",
        "TENANT": "tenant",
        "ACCOUNT": "account",
        "UP TO": "max_priority",
    },
    "tokens": {
        "ID": "id",
        "USER": "user",
        "CREATED": _time("created_at"),
        "EXPIRES": _time("expires_at"),
    },
    "audits": {
        "TIME": _time("time"),
        **{n.upper(): n for n in ("user", "action", "target", "detail")},
    },
    "quotarequests": {
        **{name.upper(): name for name in ("name", "tenant", "state")},
        "CELLS": lambda request: request["spec"]["guarantee"],
        "LIMIT": lambda request: request["spec"]["limit"],
        "FROM": _time("start"),
        "FOR": lambda request: format_seconds(request["spec"]["duration"]),
        "REASON": lambda request: request["spec"]["reason"],
        "NOTE": lambda request: request["fault"] or request["note"],
    },
    "events": {
        "NAME": "name",
        "STATE": "state",
        "NEXT START": lambda event: next(
            (clock(p["step"]["start"], zone=True) for p in event["plans"]), None
        ),
        "REPLICAS": lambda event: {
            p["step"]["service"]: p["replicas"] or "?" for p in event["plans"]
        },
    },
    "windows": {
        "NAME": "name",
        "START": "start",
        "DURATION": lambda window: format_seconds(window["duration"]),
        "REPEAT": "repeat",
        "LIMITS": "limits",
        "POOLS": "pools",
    },
    "signals": {
        "NODE": "node",
        "NAME": "name",
        "REPLICA": "replica",
        "CPU": _signal("cpu", "{:.2f}".format),
        "QUOTA": "quota",
        "MEMORY": _signal("memory", _bytes),
        "TREND/S": _signal("memory_trend", _bytes),
        "NETWORK/S": _signal("network", _bytes),
        "DISK/S": _signal("disk", _bytes),
        "RUN QUEUE": _signal("run_queue_delay", "{:.1%}".format),
        "CPI": _signal("cpi", "{:.2f}".format),
        "P95": _signal("p95", _milliseconds),
        "P99": _signal("p99", _milliseconds),
    },
    "decisions": {"TIME": lambda told: clock(told["time"]), "DECISION": "message"},
    "settings": {},
}


def get(
    kind: Annotated[str, typer.Argument(help=", ".join(_COLUMNS))],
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
        note(f"there are no {kind}")
    elif _COLUMNS[kind]:
        print_items(kind, items)
    else:
        print_table((key, flat(v)) for key, v in items[0].items() if key not in ("kind", "name"))


def print_items(kind: str, items: list[Data]) -> None:
    columns = _COLUMNS[kind]
    rows = [
        [flat(item[c] if isinstance(c, str) else c(item)) for c in columns.values()]
        for item in items
    ]
    print_table([list(columns), *rows])


def plural_kind(word: str) -> str:
    kind = f"{word.lower().replace('-', '').removesuffix('s')}s"
    if kind not in _COLUMNS:
        raise InputError(f"unknown kind {quote(word)}{suggest(word, _COLUMNS)}")
    return kind


def fetch(client: "Client", kind: str, name: str | None) -> list[Data]:
    if kind == "decisions":
        return client.decisions(name)
    if kind == "signals":
        return [
            {"node": node["name"]} | each.pop("signals") | each
            for node in client.nodes()
            for each in client.signals(node["name"])["replicas"]
            if name in (None, node["name"], each["name"], str(each["workload"]))
        ]
    if kind == "hosts":
        if name is None:
            raise InputError("hosts need the name of a job")
        slots = Counter[str]()
        for each in client.job(name)["replicas"]:
            if each["phase"] == "running" and each["address"]:
                slots[each["address"].rpartition(":")[0]] += len(each["gpus"]) or 1
        return [{"host": host, "slots": count} for host, count in slots.items()]
    if kind == "endpoints":
        if name is None:
            raise InputError("endpoints need the name of a service")
        return client.resolve(name)
    if kind in ("services", "functions"):
        found = client.services(None if name is None else client.service(name)["id"])
        return [each for each in found if name or kind == f"{each['kind'].lower()}s"]
    live = {"nodes": client.nodes, "tenants": client.tenants, "events": client.events}
    live |= {"users": client.users, "tokens": client.tokens, "audits": client.audit}
    live |= {"quotarequests": client.quota_requests, "queues": client.queue}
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
