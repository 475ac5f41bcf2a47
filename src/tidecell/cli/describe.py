"""`tidecell describe`."""

import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from tidecell.cli.answers import print_event, print_why
from tidecell.cli.columns import flat, guarantee_of, version_of
from tidecell.cli.get import fetch, get, plural_kind
from tidecell.cli.options import Format, OutputOption, StateOption, connect
from tidecell.cli.screen.completion import kinds_and_workloads, names_of_kind
from tidecell.cli.terminal import Data, clock, print_json, print_table, say, title
from tidecell.messages.exit_codes import signal_words
from tidecell.messages.signals import GPU_SHARES
from tidecell.specs import InputError, Job
from tidecell.specs.errors import quote
from tidecell.specs.files import KINDS
from tidecell.specs.hostlists import compress_hosts
from tidecell.specs.quantities import format_latency, format_seconds, format_size

if TYPE_CHECKING:
    from tidecell.client.client import Client

_TIMES = (
    "time_limit",
    "delay",
    "max_wait",
    "max_silence",
    "deadline",
    "grace",
    "warmup",
    "drain",
    "timeout",
    "shrink_after",
    "start_timeout",
    "max_length",
    "canary_time",
    "step_time",
)
_SIZES = ("memory", "memory_used", "memory_harvested", "memory_available", "outside_memory")
_PRESSURES = ("cpu_pressure", "memory_pressure", "io_pressure")
_SHARES = (*_PRESSURES, "busy", "memory_busy", "goodput")
_NODE_SIGNALS = ("cpu_model", *_PRESSURES, "memory_available", "network", "disk")
_LONGEST_STORY = 50


def describe(
    kind: Annotated[
        str,
        typer.Argument(
            help="Its kind. One word alone is a job or service.", autocompletion=kinds_and_workloads
        ),
    ],
    name: Annotated[
        str | None, typer.Argument(help="Its name, or a job's id.", autocompletion=names_of_kind)
    ] = None,
    output: OutputOption = Format.TEXT,
    state: StateOption = None,
) -> None:
    """Show all about a job or service, with its story, or about an event or other document."""
    client = connect(state)
    if name is None:
        kind, name = "services" if client.services(kind) else "jobs", kind
    kind = plural_kind(kind)
    if output is Format.JSON:
        print_json(_as_data(client, kind, name))
        return
    if kind in ("services", "functions", "endpoints"):
        _describe_service(client, client.service(name))
        return
    if kind in ("jobs", "decisions"):
        _describe_job(client, _with_usage(client, client.job(name)))
        return
    if kind == "events":
        print_event(client.event(name))
        return
    if kind in ("nodes", "signals"):
        _describe_node(client, fetch(client, "nodes", name)[0])
        return
    if kind == "topology":
        get(kind, None if name == "default" else name, state=state)
        return
    item = _as_data(client, kind, name)
    if kind == "tenants":
        item |= {"guarantee": guarantee_of(item), "bound_to": compress_hosts(item["bound_to"])}
    print_table((key, flat(value)) for key, value in item.items() if key != "kind")


def _as_data(client: "Client", kind: str, name: str) -> Data:
    """All that the text tells, as one object."""
    if kind in ("services", "functions", "endpoints", "jobs", "decisions"):
        is_job = kind in ("jobs", "decisions")
        found = _with_usage(client, client.job(name)) if is_job else client.service(name)
        return found | {"why": client.why(found["id"]), "story": client.decisions(found["id"])}
    if kind == "events":
        return client.event(name)
    if kind in ("nodes", "signals"):
        node = fetch(client, "nodes", name)[0]
        return node | {"health": client.health(name), "signals": _signals_of(client, name)}
    if kind == "topology":
        key, level = ("levels", None) if name == "default" else ("domains", name)
        return {key: fetch(client, kind, level)}
    if not (items := fetch(client, kind, name)):
        raise InputError(f"there are no {kind} of {quote(name)}")
    if kind != "tenants":
        return items[0]
    stated = next((each for each in client.documents(kind) if each["name"] == name), {})
    owned = [node["name"] for node in client.nodes() if name in node["owners"]]
    return stated | items[0] | {"bound_to": owned}


def _with_usage(client: "Client", job: Data) -> Data:
    return job | {"usage": client.jobs(job["id"], usage=True)[0]["usage"]}


def _signals_of(client: "Client", node: str) -> Data | None:
    try:
        return dict(client.signals(node)["signals"])
    except InputError:  # A node that is down may never have been measured.
        return None


def _describe_node(client: "Client", node: Data) -> None:
    health = client.health(node["name"])
    signals: Data = _signals_of(client, node["name"]) or dict.fromkeys((*_NODE_SIGNALS, "gpus"))
    node["owners"] = [owner or "(the root)" for owner in node["owners"]]
    node |= {key: signals[key] for key in _NODE_SIGNALS}
    node |= {key: health[key] for key in ("faults", "failures", "on_probation")}
    print_table((key, _shown(key, value)) for key, value in node.items())
    if gpus := signals["gpus"]:
        say("")
        keys = [key for key in gpus[0] if key != "work_may_finish"]
        header = [key.upper().replace("_", " ") for key in keys]
        print_table([header, *([_shown(key, gpu[key]) for key in keys] for gpu in gpus)], lesser=())
    lines = [*health["incidents"], *health["failed_jobs"], *filter(None, [health["last_check"]])]
    if lines:
        say("")
        lines.sort(key=lambda each: each["time"])
        print_table((clock(each["time"]), each["reason"]["message"]) for each in lines)


def _gpu_shares(client: "Client", workload: Data) -> str | None:
    """For one with a fraction of a GPU: whether anything keeps it to that."""
    spec, nodes = workload["spec"], {each["node"] for each in workload["replicas"]} - {None}
    if not any(
        0 < each["resources"]["gpu"] < 1 for each in (spec, *spec.get("roles", {}).values())
    ):
        return None
    checks = (each for node in sorted(nodes) for each in client.checks(node))
    return "; ".join({each["detail"] for each in checks if each["name"] == GPU_SHARES}) or None


def _describe_job(client: "Client", job: Data) -> None:
    print_why(client.why(job["id"]))
    say("")
    facts = (*_facts(job), ("gpu_shares", _gpu_shares(client, job)))
    print_table((key, value) for key, value in facts if value not in (None, ""))
    if job["replicas"]:
        say("")
        rows = [
            (r["role"], r["replica"], r["node"], flat(r["gpus"]), r["phase"], flat(r["on_loan"]))
            for r in job["replicas"]
        ]
        print_table([("ROLE", "REPLICA", "NODE", "GPUS", "PHASE", "ON LOAN"), *rows])
    _print_story(client, job)


def _describe_service(client: "Client", service: Data) -> None:
    print_why(client.why(service["id"]))
    say("")
    stated = KINDS[service["kind"]].model_validate(service["spec"])
    facts = {
        key: service[key] for key in ("url", "host", "tier", "pool", "load", "forecast", "p99")
    }
    facts |= stated.model_dump(mode="json", exclude_defaults=True, exclude={"name", "tenant"})
    facts |= {"version": version_of(service), "size": (service["reason"] or {}).get("message")}
    facts["gpu_shares"] = _gpu_shares(client, service)
    print_table((key, _shown(key, value)) for key, value in facts.items() if value is not None)
    if service["replicas"]:
        say("")
        keys: tuple[str, ...]
        keys = ("replica", "revision", "state", "node", "gpus", "on_loan", "address", "weight")
        keys += ("sessions",) * any(each["sessions"] for each in service["replicas"])
        header = [key.upper().replace("_", " ") for key in keys]
        print_table(
            [header, *([flat(each[key]) for key in keys] for each in service["replicas"])],
            lesser=(),
        )
    _print_story(client, service)


def _print_story(client: "Client", workload: Data) -> None:
    say("")
    prefix, story = f"{title(workload)} ", client.decisions(workload["id"])
    if len(story) > _LONGEST_STORY:
        say(f"The latest of {len(story):,}; `tidecell get decisions` has them all:")
    latest = story[-_LONGEST_STORY:]
    print_table((clock(each["time"]), each["message"].removeprefix(prefix)) for each in latest)


def _facts(job: Data) -> Iterator[tuple[str, object]]:
    yield from ((key, job[key]) for key in ("priority", "pool", "array", "array_index"))
    stated = Job.model_validate(job["spec"]).model_dump(mode="json", exclude_defaults=True)
    for key, value in stated.items():
        if key == "roles":
            for name, role in value.items():
                yield from ((f"{name}.{k}", _shown(k, v)) for k, v in role.items())
        # `hold` says only how it was submitted. The first line says whether it is held now.
        elif key not in ("name", "tenant", "priority", "pool", "resumable", "hold"):
            yield key, _shown(key, value)
    if job["loan_grace"] is not None:
        yield "grace_on_loan", format_seconds(job["loan_grace"])
    if job["spec"].get("archive"):
        yield "files", f"on the nodes where it ran; `tidecell cp {job['id']}:. DIR` fetches them"
    yield "resumable", f"{'yes' if job['resumable'] else 'no'}: {job['resumable_because']}"
    yield "checkpoints", job["checkpoint_dir"]
    if job["starts"]:
        yield "ran", format_seconds(job["run_time"])
        yield "goodput", _shown("goodput", job["goodput"])
    yield from ((key, job[key] or None) for key in ("starts", "evictions", "failures"))
    for each in (each for each in job["usage"] if each["used"] is not None):
        yield f"{each['resource']}_used", _use_of(each, is_now=bool(job["replicas"]))
    code = job["exit_code"]
    yield "exit_code", f"{code} ({words})" if (words := signal_words(code)) else code


def _use_of(usage: Data, is_now: bool) -> str:
    used, requested = (
        format_size(round(usage[key])) if "memory" in usage["resource"] else f"{usage[key]:.3g}"
        for key in ("used", "requested")
    )
    against = f" of {requested}" if usage["requested"] else ", with no request"
    return f"{used}{'' if is_now else ' on average'}{against}"


def _shown(key: str, value: object) -> str:
    if key == "command" and isinstance(value, list):
        return shlex.join(value)
    if key == "env" and isinstance(value, dict):
        return ", ".join(value)
    if key in ("slo", "sessions", "rollout") and isinstance(value, dict):
        return flat({name: _shown(name, each) for name, each in value.items()})
    if key in _SIZES and isinstance(value, int):
        return format_size(value >> 20 << 20)
    if key in (*_SHARES, "network", "disk") and isinstance(value, float):
        return f"{value:.1%}" if key in _SHARES else f"{value / 2**20:,.1f}Mi a second"
    if key in ("p95", "p99") and isinstance(value, float):
        return format_latency(value)
    if key in ("load", "forecast") and isinstance(value, float):
        value = round(value, 2)
    return format_seconds(value) if key in _TIMES and isinstance(value, float) else flat(value)
