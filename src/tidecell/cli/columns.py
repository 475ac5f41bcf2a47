"""The table that each kind is listed in."""

import re
import time
from collections.abc import Callable

from tidecell.cli.terminal import Data, clock, print_table
from tidecell.messages.exit_codes import signal_words
from tidecell.specs.quantities import format_cells, format_seconds, format_size, parse_size


def flat(value: object) -> str:
    """A value of a document on one line."""
    if isinstance(value, dict):
        pairs = ((key, each) for key, each in value.items() if each not in (None, "", [], {}))
        return " ".join(f"{key}={_nested(each)}" for key, each in pairs)
    if isinstance(value, list):
        return ", ".join(map(_nested, value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.10g}"
    return "" if value is None else str(value)


def _nested(value: object) -> str:
    return f"({flat(value)})" if isinstance(value, dict | list) else flat(value)


def _replicas(job: Data) -> str:
    count, loans = len(job["replicas"]), sum(each["on_loan"] for each in job["replicas"])
    return f"{count} ({loans} on loan)" if loans else str(count or "")


def _state(job: Data) -> str:
    if job["held"]:
        return f"{job['state']} (held)"
    if job["outcome"] == "failed" and job["exit_code"]:
        return f"{job['state']} ({signal_words(job['exit_code']) or job['exit_code']})"
    differs = job["outcome"] not in (None, job["state"])
    return f"{job['state']} ({job['outcome']})" if differs else str(job["state"])


def _use(resource: str, shown: Callable[[float], str]) -> Callable[[Data], object]:
    """What a job uses over what it requested, or just its request if the use is not known."""

    def cell(job: Data) -> str | None:
        for each in (each for each in job["usage"] if each["resource"] == resource):
            requested = shown(each["requested"]) if each["requested"] else "-"
            return requested if each["used"] is None else f"{shown(each['used'])}/{requested}"
        return None

    return cell


def _amount(amount: float) -> str:
    return f"{round(amount, 2 if amount < 10 else 0):g}"


def _rough_size(size: float) -> str:
    return re.sub(r"(?<=\d\d)\.\d", "", format_size(round(size)))


def version_of(service: Data) -> str:
    def label(each: Data) -> str:
        return str(each["version"] or f"r{each['revision']}")

    new = service["rollout"]
    return f"{label(service)} to {label(new)} ({new['share']:.0%})" if new else label(service)


def _size(text: str) -> str:
    return format_size(parse_size(text))


def _optional(name: str, shown: Callable[[float], str]) -> Callable[[Data], object]:
    return lambda each: None if each[name] is None else shown(each[name])


def _time(name: str) -> Callable[[Data], object]:
    return _optional(name, clock)


def _bytes(count: float) -> str:
    return f"{count / 2**20:,.1f}Mi"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.1f}ms"


Column = str | Callable[[Data], object]  # A key of the item, or how to work the cell out.
_SERVICE_COLUMNS: dict[str, Column] = {
    "ID": "id",
    "NAME": "name",
    "TENANT": "tenant",
    "STATE": "state",
    "TIER": "tier",
    "READY": lambda service: f"{service['ready']}/{service['wanted']}",
    "ON LOAN": lambda service: service["loans"] or None,
    "LOAD": lambda service: service["load"] and round(service["load"], 2),
    "P99": _optional("p99", _milliseconds),
    "VERSION": version_of,
    "URL": "url",
}
# A kind with no columns is not shown as a table of items.
COLUMNS: dict[str, dict[str, Column]] = {
    "jobs": {
        "ID": "id",
        "NAME": "name",
        "TENANT": "tenant",
        "STATE": _state,
        "USER": "owner",
        "PRIORITY": "priority",
        "GPUS": _use("gpu", _amount),
        "GPU MEMORY": _use("gpu_memory", _rough_size),
        "CPU": _use("cpu", _amount),
        "MEMORY": _use("memory", _rough_size),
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
        "GUARANTEED": "gpu_guaranteed",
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
    "topology": {"LEVEL": "name", "LABEL": "labels", "DOMAINS": "domains", "NODES": "nodes"},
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
    "channels": {"NAME": "name", "TENANTS": lambda c: c["tenants"] or "all", "ABOUT": "about"},
    "healthchecks": {},
    "identityproviders": {
        "ISSUER": "issuer",
        "CLIENT": "client_id",
        "GROUPS": lambda provider: [each["group"] for each in provider["groups"]],
    },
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
        "CELLS": lambda request: guarantee_of(request["spec"]),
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
        "CPU": _optional("cpu", "{:.2f}".format),
        "QUOTA": "quota",
        "MEMORY": _optional("memory", _bytes),
        "TREND/S": _optional("memory_trend", _bytes),
        "NETWORK/S": _optional("network", _bytes),
        "DISK/S": _optional("disk", _bytes),
        "RUN QUEUE": _optional("run_queue_delay", "{:.1%}".format),
        "CPI": _optional("cpi", "{:.2f}".format),
        "P95": _optional("p95", _milliseconds),
        "P99": _optional("p99", _milliseconds),
    },
    "decisions": {"TIME": _time("time"), "DECISION": "message"},
    "settings": {},
}


# The columns that give way on a narrow screen, in this order, once empty ones have.
_LESSER = {
    "jobs": "GPU MEMORY, CPU, REPLICAS, USER, PRIORITY, AGE, RAN",
    "nodes": "TYPE, POOL, MEMORY",
    "tenants": "WEIGHT, RUNNING, WAITING",
    "nodetypes": "LEVELS",
    "services": "TIER, VERSION, P99, LOAD",
    "functions": "TIER, VERSION, P99, LOAD",
    "quotarequests": "FROM, REASON",
    "signals": "TREND/S, CPI, P95, DISK/S, NETWORK/S",
}

DOMAIN_COLUMNS: dict[str, Column] = {
    "NAME": "name",
    "WITHIN": "within",
    "GPUS": "gpu",
    "SEATED": "gpu_seated",
    "LENT": "gpu_lent",
    "OWNERS": "owners",
    "NODES": "nodes",
}


def guarantee_of(document: Data) -> str:
    """That of a Tenant or a QuotaRequest, in words."""
    return ", ".join(format_cells(each) for each in document.get("guarantee", ()))


def row_of(item: Data, columns: dict[str, Column]) -> list[str]:
    return [flat(item[each] if isinstance(each, str) else each(item)) for each in columns.values()]


def print_items(
    kind: str, items: list[Data], columns: dict[str, Column] | None = None, wide: bool = False
) -> None:
    columns = columns or COLUMNS[kind]
    rows = [list(columns), *(row_of(item, columns) for item in items)]
    print_table(rows, lesser=None if wide else _LESSER.get(kind, "").split(", "))
