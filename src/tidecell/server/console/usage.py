"""What a workload uses, beside what it requested."""

import time
from dataclasses import dataclass
from math import isclose

from tidecell.messages.metering import Query
from tidecell.messages.records import WorkloadRecord
from tidecell.server.writer import Writer
from tidecell.store import Store

_MI = 2**20


@dataclass(slots=True)
class Usage:
    """Of one resource, in GPUs, CPUs or bytes."""

    resource: str
    requested: float
    used: float | None


def usage_now(writer: Writer, workload: int) -> list[Usage]:
    """Over all its replicas. A resource is unmeasured if it is for any of them."""
    held, core = writer.meter.held_by(workload), writer.core
    if not held:
        return []
    record, service = core.record(workload), core.service(workload)
    places = record.replicas if record else service.members if service else []
    readings = {node: core.reading(node) for node in {each.node for each in places} if node}
    own = [
        r.signals
        for n in filter(None, readings.values())
        for r in n.replicas
        if r.workload == workload
    ]
    busy = {
        (n, g.gpu) for n, r in readings.items() if r for g in r.signals.gpus if g.busy is not None
    }
    sees_gpus = all((each.node, gpu) in busy for each in places for gpu in each.gpus)
    is_known = {
        "gpu": sees_gpus,
        "gpu_memory": sees_gpus,
        "cpu": all(each.cpu is not None for each in own),
        "memory": all(each.memory is not None for each in own),
    }
    samples = [writer.meter.latest[u.attempt] for u in held if u.attempt in writer.meter.latest]
    return _usage(
        {name: sum(getattr(use.amounts, name) for use in held) for name in is_known},
        {
            name: sum(getattr(each, name) for each in samples)
            for name, known in is_known.items()
            if known and len(samples) == len(held)
        },
    )


def mean_usage(store: Store, record: WorkloadRecord) -> list[Usage]:
    span = record.submitted_at, (record.finished_at or 0.0) + 1
    sums = store.sums(Query(("held", "used"), *span, time.time(), workload=record.id))
    means = {}
    for kind in ("held", "used"):
        own = [each for each in sums if each.kind == kind]
        length = sum(each.span for each in own)
        names = ("gpu", "gpu_memory", "cpu", "memory") if own else ()
        means[kind] = {n: sum(getattr(each.amounts, n) for each in own) / length for n in names}
    # The ledger counts a GPU that cannot be measured as used in full.
    if isclose(means["used"].get("gpu_memory", 0.0), means["held"].get("gpu_memory", 0.0)):
        means["used"] = {n: mean for n, mean in means["used"].items() if not n.startswith("gpu")}
    return _usage(means["held"], means["used"])


def _usage(requested: dict[str, float], used: dict[str, float]) -> list[Usage]:
    return [
        Usage(name, amount * unit, used[name] * unit if name in used else None)
        for name, amount in requested.items()
        for unit in (_MI if name.endswith("memory") else 1e-3,)
        if amount or used.get(name)
    ]
