"""A history's jobs as the rows of a trace."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tidecell.sim.slurm.history import SlurmJob
from tidecell.sim.slurm.names import distinct_names, valid_name
from tidecell.specs.base import DEFAULT_TENANT
from tidecell.specs.quantities import exact_size

TRACE_COLUMNS = (
    *("job", "tenant", "pool", "priority", "submit", "duration", "time_limit"),
    *("replicas", "strategy", "gpu", "gpu_model", "cpu", "memory"),
)

_MI = 2**20


def job_names(jobs: Iterable[SlurmJob]) -> Iterator[str]:
    """The id and then Slurm's name. An id comes again if its job was requeued."""
    runs = Counter[str]()
    for job in jobs:
        runs[job.id] += 1
        id_ = job.id.replace("+", ".het") + f".run{runs[job.id]}" * (runs[job.id] > 1)
        yield f"{id_}-{name}" if (name := valid_name(job.name)) else id_


def tenant_names(jobs: Iterable[SlurmJob], declared: Iterable[str] = ()) -> dict[str, str]:
    """By account. It is the one declared tenant whose name ends so, if there is one."""
    names = distinct_names((job.account for job in jobs if job.account), "account")
    ending: dict[str, list[str]] = {}
    for tenant in sorted({*declared, DEFAULT_TENANT}):
        ending.setdefault(tenant.rpartition("/")[2].lower(), []).append(tenant)
    for account, name in names.items():
        matches = ending.get(name.lower(), [])
        tops = [each for each in matches if "/" not in each]
        names[account] = matches[0] if len(matches) == 1 else next(iter(tops), name)
    return names | {"": DEFAULT_TENANT}


def trace_rows(
    jobs: Sequence[SlurmJob], tenants: Mapping[str, str], pools: Mapping[str, str], priority: str
) -> Iterator[Sequence[object]]:
    """`tenants` are by account and `pools` by partition."""
    for name, job in zip(job_names(jobs), jobs, strict=True):
        held = job.held
        # Replicas are alike, so GPUs that do not divide among the nodes each become one.
        is_even = held.gpu % held.nodes == 0
        replicas = held.nodes if is_even else held.gpu
        yield (
            name,
            tenants[job.account],
            pools.get(job.partition, ""),
            priority,
            job.ready.replace(tzinfo=None).isoformat(" "),
            job.duration,
            # Slurm lets a job overrun a little, and it must last as long here.
            max(job.time_limit, job.duration) if job.time_limit else "",
            replicas,
            "strict_spread" if is_even and replicas > 1 else "",
            held.gpu // replicas,
            "|".join(filter(None, map(valid_name, job.asked_models))) if held.gpu else "",
            1000 * held.cpu // replicas / 1000,
            exact_size(held.memory // replicas // _MI * _MI) if held.memory else "",
        )
