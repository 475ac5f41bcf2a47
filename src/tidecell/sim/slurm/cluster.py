"""An estimate of the hardware that a history ran on, as a file to correct and build on."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil
from textwrap import fill

from tidecell.sim.slurm.history import SlurmJob
from tidecell.sim.slurm.names import distinct_names, valid_name
from tidecell.specs import InputError
from tidecell.specs.base import DEFAULT_POOL
from tidecell.specs.hardware import MAX_GPUS_IN_NODE
from tidecell.specs.hostlists import MAX_HOSTS, compress_hosts, expand_hosts
from tidecell.specs.quantities import MAX_AMOUNT, MAX_BYTES, exact_size, plural

_Size = tuple[int, ...]  # GPUs, CPUs and memory.
_Kind = tuple[str, str, bool, frozenset[str]]  # Nodes of one kind are taken to be alike.

_GI = 2**30
_BY_NODE_LISTS = (
    "its nodes are those that jobs ran on, each as large as the most that was seen in use on a "
    "like node; partitions that share a node are one pool"
)
_BY_PEAK_USE = "the export lacks NodeList, so it is just large enough for the most in use at once"


@dataclass(slots=True)
class _Group:
    hosts: list[str]
    size: _Size
    model: str
    pool: str


@dataclass(slots=True)
class Estimate:
    """A cluster file, with a summary of how it was guessed."""

    text: str
    pools: dict[str, str]  # By partition.
    summary: str


@dataclass(slots=True)
class _Host:
    alone: list[SlurmJob] = field(default_factory=list)  # The jobs that had no other node.
    share: _Size = (0, 0, 0)  # The largest mean over a job's nodes.
    partitions: set[str] = field(default_factory=set)
    models: Counter[str] = field(default_factory=Counter)


def estimate_cluster(jobs: Sequence[SlurmJob], tenants: Mapping[str, str]) -> Estimate:
    if all(job.hosts for job in jobs):
        (groups, pools), basis = _by_node_lists(jobs), _BY_NODE_LISTS
    else:
        groups, pools, basis = _by_peak_use(jobs), {}, _BY_PEAK_USE
    nodes = sum(len(group.hosts) for group in groups)
    gpus = sum(len(group.hosts) * group.size[0] for group in groups)
    documents = [*_hardware(groups), *_tenants(jobs, tenants)]
    preface = fill(
        f"An estimate from Slurm's history: {basis}.",
        100,
        initial_indent="# ",
        subsequent_indent="# ",
    )
    return Estimate(
        f"{preface}\n" + "---\n".join(documents),
        pools,
        f"{plural(nodes, 'node')} and {plural(gpus, 'GPU')}: {basis}",
    )


def _by_node_lists(jobs: Sequence[SlurmJob]) -> tuple[list[_Group], dict[str, str]]:
    hosts: dict[str, _Host] = {}
    for job in jobs:
        share, names = _share(job), expand_hosts(job.hosts)
        for name in names:
            host = hosts.get(name) or hosts.setdefault(name, _Host())
            host.partitions.add(job.partition)
            host.share = _largest([host.share, share])
            if len(job.held.gpu_models) == 1:
                host.models[valid_name(job.held.gpu_models[0])] += 1
            if len(names) == 1:
                host.alone.append(job)
        _check_count(len(hosts))
    pools = _pools(host.partitions for host in hosts.values())
    kinds: dict[_Kind, _Group] = {}
    for name, host in sorted(hosts.items()):
        size = _largest([host.share, _peak(host.alone)])
        model = max(sorted(host.models), key=host.models.__getitem__, default="")
        kind = (re.sub("[0-9]+", "", name), model, size[0] > 0, frozenset(host.partitions))
        group = kinds.setdefault(kind, _Group([], size, model, pools[min(host.partitions)]))
        group.hosts.append(name)
        group.size = _largest([group.size, size])
    return list(kinds.values()), pools


def _by_peak_use(jobs: Sequence[SlurmJob]) -> list[_Group]:
    kinds: dict[tuple[bool, str], list[SlurmJob]] = {}
    for job in jobs:
        models = (job.asked_models or job.held.gpu_models) if job.held.gpu else []
        kinds.setdefault((job.held.gpu > 0, valid_name(min(models, default=""))), []).append(job)
    groups, total = [], 0
    for (_, model), alike in sorted(kinds.items()):
        size = _largest(map(_share, alike))
        needs = [ceil(peak / each) for peak, each in zip(_peak(alike), size, strict=True) if each]
        count = max(*needs, *(job.held.nodes for job in alike))
        _check_count(total + count)
        hosts = [f"node{total + number}" for number in range(1, count + 1)]
        groups.append(_Group(hosts, size, model, DEFAULT_POOL))
        total += count
    return groups


def _pools(sharing: Iterable[set[str]]) -> dict[str, str]:
    """Partitions that share a node are one pool, named after the first of them."""
    joined: dict[str, frozenset[str]] = {}
    for partitions in set(map(frozenset, sharing)):
        whole = partitions.union(*(joined.get(each, ()) for each in partitions))
        joined |= dict.fromkeys(whole, whole)
    names = distinct_names(map(min, joined.values()), DEFAULT_POOL)
    return {partition: names[min(whole)] for partition, whole in joined.items()}


def _amounts(job: SlurmJob) -> _Size:
    return job.held.gpu, job.held.cpu, job.held.memory


def _share(job: SlurmJob) -> _Size:
    """Some node of the job gave at least this much."""
    nodes, gpus = job.held.nodes, job.held.gpu
    if gpus % nodes:  # The trace has a replica for each GPU, and each must fit whole.
        most = ceil(gpus / nodes)
        return tuple(-(-amount * most // gpus) for amount in _amounts(job))
    return tuple(-(-amount // nodes) for amount in _amounts(job))


def _peak(jobs: Iterable[SlurmJob]) -> _Size:
    changes = []
    for job in jobs:
        start = job.start.timestamp()
        changes += [(start, 1, _amounts(job)), (start + job.duration, -1, _amounts(job))]
    used = peak = tuple[int, ...]((0, 0, 0))
    for _, sign, amounts in sorted(changes):
        used = tuple(now + sign * more for now, more in zip(used, amounts, strict=True))
        peak = _largest([peak, used])
    return peak


def _largest(sizes: Iterable[_Size]) -> _Size:
    return tuple(map(max, zip(*sizes, strict=True)))


def _check_count(nodes: int) -> None:
    if nodes > MAX_HOSTS:
        raise InputError(f"its jobs need over {MAX_HOSTS:,} nodes, which is the most in a cluster")


def _hardware(groups: list[_Group]) -> Iterator[str]:
    for number, group in enumerate(groups, 1):
        gpu, cpu, memory = group.size
        name, memory = f"type{number}", min(MAX_BYTES, -(-memory // _GI) * _GI)
        lines = [f"name: {name}", f"cpu: {min(cpu, MAX_AMOUNT)}", f"memory: {exact_size(memory)}"]
        lines += [f"gpu: {min(gpu, MAX_GPUS_IN_NODE)}"] * (gpu > 0)
        lines += [f"gpu_model: '{group.model}'"] * bool(gpu and group.model)
        yield "\n".join(["kind: NodeType", *lines, ""])
        hosts = compress_hosts(group.hosts)
        yield f"kind: Nodes\nnames: '{hosts}'\ntype: {name}\npool: '{group.pool}'\n"


def _tenants(jobs: Sequence[SlurmJob], tenants: Mapping[str, str]) -> Iterator[str]:
    """With no guarantees, so that they share alike, and with the figures to choose some by."""
    hours: dict[str, list[float]] = {}
    for job in jobs:
        used = hours.setdefault(tenants[job.account], [0.0, 0.0])
        used[0] += job.held.gpu * job.duration / 3600
        used[1] += job.held.cpu * job.duration / 3600
    for name, (gpu, cpu) in sorted(hours.items()):
        remark = f"Used {gpu:,.0f} GPU hours and {cpu:,.0f} CPU hours."
        yield f"kind: Tenant\nname: '{name}'  # {remark}\n"
