"""Whether an evicted victim could have stayed, judged with none of the engine's own arithmetic.

It reads only what a store keeps: the records and the configuration. Amounts are thousandths of a
GPU or CPU, and bytes. It knows the features that the random histories use, and no more.
"""

from collections import Counter
from datetime import UTC, datetime
from typing import NamedTuple

from tidecell.messages.records import NodeCondition, WorkloadRecord
from tidecell.messages.states import Phase


class Place(NamedTuple):
    """Where one replica of a workload is."""

    record: WorkloadRecord
    role: str
    node: str
    gpus: tuple[int, ...]


def could_stay(victim, snapshot, now):
    """Whether the victim's places would fit beside all that the snapshot has placed."""
    others = [
        Place(record, each.role, each.node, each.gpus)
        for record in snapshot.workloads
        for each in record.replicas
        if each.phase in (Phase.PLACED, Phase.LAUNCHED, Phase.RUNNING)
    ]
    everyone, configuration = [*others, *victim], snapshot.configuration
    needs = _total(victim, configuration)
    for members, limit in _limits(victim[0].record, everyone, configuration, now):
        if not _is_within(_total(members, configuration), limit, needs):
            return False
    return all(_fits_its_node(place, everyone, snapshot) for place in victim)


def _fits_its_node(place, everyone, snapshot):
    configuration, own = snapshot.configuration, place.record
    here = [each for each in everyone if each.node == place.node]
    mixes = configuration.nodes[place.node].labels.get("allow-co-locate", "").lower() == "true"
    if not mixes and any(each.record.online != own.online for each in here):
        return False
    for gpu in place.gpus:
        sharers = [each for each in here if gpu in each.gpus]
        if len({(each.record.job.priority, each.record.online) for each in sharers}) > 1:
            return False
        if sum(_needs(each, configuration)["gpu"] // len(each.gpus) for each in sharers) > 1000:
            return False
    condition = snapshot.conditions.nodes.get(place.node, NodeCondition())
    has = _capacity(place.node, configuration)
    has.update(dict(zip(("cpu", "memory"), condition.harvest, strict=True)))
    has.subtract({name: amount for name, amount in condition.outside.items() if name != "gpu"})
    return _is_within(_total(here, configuration), has, _needs(place, configuration))


def _limits(record, everyone, configuration, now):
    """Each limit that the workload is under, with the places that count against it."""

    def is_under(tenant, record):
        return f"{record.job.tenant}/".startswith(f"{tenant.name}/")

    for tenant in configuration.tenants:
        if tenant.limit.gpu is not None and is_under(tenant, record):
            windows = (each for each in configuration.windows.values() if _is_open(each, now))
            raised = [each.limits[tenant.name] for each in windows if tenant.name in each.limits]
            most = max(limit.gpu for limit in (tenant.limit, *raised))
            yield [each for each in everyone if is_under(tenant, each.record)], {"gpu": most * 1000}
    if not record.online:
        part = configuration.pools[record.pool].offline_ceiling
        pool = sum((_capacity(node, configuration) for node in configuration.nodes), Counter())
        ceiling = {name: part * pool[name] for name in ("gpu", "cpu", "memory") if part < 1}
        yield [each for each in everyone if not each.record.online], ceiling


def _is_open(window, now):
    start = datetime.fromisoformat(window.start).replace(tzinfo=UTC).timestamp()
    return start <= now < start + window.duration


def _is_within(used, most, needs):
    """Only the resources that the victim itself uses can be held against it."""
    return all(used[name] <= amount for name, amount in most.items() if needs[name])


def _capacity(node, configuration):
    kind = configuration.node_types[configuration.nodes[node].type]
    return Counter(kind.custom, gpu=kind.gpu * 1000, cpu=round(kind.cpu * 1000), memory=kind.memory)


def _needs(place, configuration):
    """What is not stated is its GPUs' part of the node, or one CPU if it has no GPU."""
    asked = place.record.job.all_roles()[place.role].resources
    gpu, node = round(asked.gpu * 1000), _capacity(place.node, configuration)
    cpu = node["cpu"] * gpu // node["gpu"] if gpu else 1000
    memory = node["memory"] * gpu // node["gpu"] if gpu else 0
    cpu = cpu if asked.cpu is None else round(asked.cpu * 1000)
    return Counter(asked.custom, gpu=gpu, cpu=cpu, memory=asked.memory or memory)


def _total(places, configuration):
    return sum((_needs(place, configuration) for place in places), Counter())
