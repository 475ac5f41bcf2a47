"""What workloads use, beside what they requested."""

from collections import defaultdict
from collections.abc import Collection
from functools import cache
from math import isclose

from tidecell.messages.metering import Amounts, Use
from tidecell.messages.records import WorkloadRecord
from tidecell.server.api.models import Usage
from tidecell.server.writer import Writer
from tidecell.specs import Job
from tidecell.store import Store

_UNITS = {"gpu": 1e-3, "gpu_memory": 2**20, "cpu": 1e-3, "memory": 2**20}  # Of the ledger.
_JOBS_AT_ONCE = 400  # An old SQLite takes 999 parameters.

_Figures = dict[str, float]


def usage_now(writer: Writer, workloads: Collection[int]) -> dict[int, list[Usage]]:
    """For those that run, over all their replicas. It reads the core, so call it in the loop.

    A resource is unmeasured if it is for any of the replicas.
    """
    core, latest, wanted = writer.core, writer.meter.latest, set(workloads)
    held = defaultdict[int, list[Use]](list)
    for use in writer.meter.held_now() if wanted else ():
        if use.holder.workload in wanted:
            held[use.holder.workload].append(use)

    @cache
    def measured_on(node: str) -> tuple[set[int], set[tuple[int, str]]]:
        """Its GPUs that are measured, and each workload and resource that is not."""
        if not (reading := core.reading(node)):
            return set(), set()
        pairs = ((each, name) for each in reading.replicas for name in ("cpu", "memory"))
        missing = {(r.workload, name) for r, name in pairs if getattr(r.signals, name) is None}
        return {each.gpu for each in reading.signals.gpus if each.busy is not None}, missing

    def usage_of(workload: int, uses: list[Use]) -> list[Usage]:
        record, service = core.record(workload), core.service(workload)
        known = set(_UNITS) if all(use.attempt in latest for use in uses) else set()
        for place in record.replicas if record else service.members if service else []:
            gpus, missing = measured_on(place.node) if place.node else (set(), set())
            known -= {name for name in _UNITS if (workload, name) in missing}
            if not gpus.issuperset(place.gpus):
                known -= {"gpu", "gpu_memory"}
        used = _total([latest[use.attempt] for use in uses]) if known else {}
        return _usage(_total([use.amounts for use in uses]), {name: used[name] for name in known})

    return {workload: usage_of(workload, uses) for workload, uses in held.items()}


def usage_so_far(store: Store, records: list[WorkloadRecord]) -> dict[int, list[Usage]]:
    """For jobs that do not run: their requests, at their fewest replicas, and their mean use."""
    ran = [record.id for record in records if record.starts]
    means = {
        key: mean
        for start in range(0, len(ran), _JOBS_AT_ONCE)
        for key, mean in store.means(ran[start : start + _JOBS_AT_ONCE]).items()
    }
    return {
        each.id: _past(each.job, means.get((each.id, "held")), means.get((each.id, "used")))
        for each in records
    }


def _past(job: Job, mean_held: Amounts | None, mean_used: Amounts | None) -> list[Usage]:
    roles = job.all_roles().values()
    replicas = sum(role.replicas.low for role in roles)
    held = _total([mean_held] if mean_held else [], replicas)
    requested = dict(held)  # What a job leaves out is known only once it has been placed.
    for name in _UNITS:
        stated = [(role.replicas.low, getattr(role.resources, name)) for role in roles]
        if name != "gpu_memory" and all(each is not None for _, each in stated):
            requested[name] = sum(count * each for count, each in stated)
    used = _total([mean_used], replicas) if mean_used else {}
    # The ledger counts what cannot be measured as used in full.
    unknown = {name for name in used if name != "gpu" and isclose(used[name], held[name])}
    unknown |= {"gpu"} if "gpu_memory" in unknown else set()
    scales = {name: requested[name] / held[name] if held[name] else 1 for name in used}
    return _usage(requested, {n: used[n] * scales[n] for n in used if n not in unknown})


def _total(amounts: list[Amounts], times: int = 1) -> _Figures:
    return {
        name: times * unit * sum(getattr(each, name) for each in amounts)
        for name, unit in _UNITS.items()
    }


def _usage(requested: _Figures, used: _Figures) -> list[Usage]:
    return [
        Usage(resource=name, requested=round(amount, 3), used=(x := used.get(name)) and round(x, 3))
        for name, amount in requested.items()
        if amount or used.get(name)
    ]
