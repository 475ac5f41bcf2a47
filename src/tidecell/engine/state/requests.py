"""What a workload asks for, apart from any hardware.

Equal requests and shapes are one object, so that they hash by identity and group cheaply.
"""

from dataclasses import dataclass
from functools import lru_cache

from tidecell.specs import Job, Resources
from tidecell.specs.jobs import MAIN_ROLE
from tidecell.specs.levels import IN_EVERY_NODE
from tidecell.specs.quantities import Range, thousandths
from tidecell.specs.topology import is_mig

WHOLE = 1000  # One GPU, in thousandths.
P0, P1, P2, P3 = range(4)
PRIORITIES = {"P0": P0, "P1": P1, "P2": P2, "P3": P3}
SHARER_CLASSES = 16  # Modulo this, a `sharer` is that of its priority and kind, in any account.

Selector = tuple[tuple[str, str], ...]  # The labels that a node must have, sorted.


@dataclass(slots=True, eq=False, frozen=True)
class Request:
    """One replica's needs. None means its GPUs' share of whatever node it gets."""

    gpu: int
    gpu_memory: int | None
    cpu: int | None
    memory: int | None
    models: tuple[str, ...] = ()
    others: tuple[tuple[str, int], ...] = ()
    sharer: int = 0  # Fractions share a GPU only with the same value here.


@dataclass(slots=True, eq=False, frozen=True)
class Role:
    """The replicas of a workload that are alike: what each needs, and how many there may be."""

    position: int
    name: str
    request: Request
    fewest: int
    most: int
    leader: bool


@dataclass(slots=True, eq=False, frozen=True)
class Shape:
    """All that decides where a workload fits."""

    roles: tuple[Role, ...]
    strategy: str
    within: str | None
    segment: int  # Or 0.
    segment_within: str  # It is empty if it has no segments, or its pool has no level for them.
    selector: Selector
    datasets: tuple[str, ...]
    images: tuple[str, ...]  # Those that must be pulled before it is placed.
    minimum: tuple[tuple[Role, int], ...]  # Each replica's role and index, hardest to fit first.
    most: int
    together: bool  # On one node.
    domain: str | None  # Its `within`, if that is above the node.
    choosy: bool  # About which nodes.
    elastic: bool
    gpu: int  # Of the minimum.
    least_gpu: int  # Of one replica.
    uses_gpus: bool  # In any role, whole or as MIG instances.
    mixed: tuple[tuple[Request, int], ...]  # What its minimum adds to a request mix, with weights.


shared_request = lru_cache(maxsize=2**16)(Request)
_RoleKey = tuple[str, Request, Range, bool]


def _request_of(resources: Resources, job: Job, online: bool) -> Request:
    gpu, cpu = thousandths(resources.gpu), resources.cpu
    models: tuple[str, ...] = ()
    if resources.gpu_model:
        models = tuple(sorted({m.strip().lower() for m in resources.gpu_model.split("|")} - {""}))
    others: tuple[tuple[str, int], ...] = ()
    if resources.disk or resources.bandwidth or resources.custom:
        stated = {"disk": resources.disk, "bandwidth": resources.bandwidth, **resources.custom}
        others = tuple(sorted(item for item in stated.items() if item[1]))
    cpu = None if cpu is None else thousandths(cpu)
    sharer = sharer_of(PRIORITIES[job.priority], online, job.account) if 0 < gpu < WHOLE else 0
    return shared_request(gpu, resources.gpu_memory, cpu, resources.memory, models, others, sharer)


def sharer_of(priority: int, online: bool, account: str | None = None) -> int:
    """A card's sharers also have one Unix account, since its MPS server serves only one."""
    whose = int.from_bytes(account.encode()) if account else 0
    return 1 + priority + len(PRIORITIES) * online + SHARER_CLASSES * whose


def is_no_larger(small: Shape, large: Shape) -> bool:
    """Whether the first surely fits wherever the second does, given the same selector."""
    if len(small.roles) > 1 or len(large.roles) > 1:
        return small is large
    if len(small.minimum) > len(large.minimum) or small.within not in (None, large.within):
        return False
    is_cut_alike = (small.segment, small.segment_within) == (large.segment, large.segment_within)
    if small.segment and not is_cut_alike:
        return False
    less, more = small.roles[0].request, large.roles[0].request
    return (
        less.gpu <= more.gpu
        and more.sharer in (0, less.sharer)
        and _is_at_most(less.cpu, more.cpu)
        and _is_at_most(less.memory, more.memory)
        and _is_at_most(less.gpu_memory, more.gpu_memory)
        and (less.models, less.others, not less.gpu) == (more.models, more.others, not more.gpu)
        and (small.strategy, small.datasets) == (large.strategy, large.datasets)
        and small.images == large.images
    )


def _is_at_most(less: int | None, more: int | None) -> bool:
    """An amount that is not stated follows the GPUs, so it compares only with another such."""
    return less is more if less is None or more is None else less <= more


def shape_of(
    job: Job, online: bool = False, inner: frozenset[str] = IN_EVERY_NODE, lowest: str = ""
) -> Shape:
    """`inner` are the levels that are not above the node, and `lowest` is the next one up."""
    roles: tuple[_RoleKey, ...]
    if stated := job.roles:
        roles = tuple(
            (name, _request_of(role.resources, job, online), role.replicas, role.leader)
            for name, role in stated.items()
        )
    else:
        roles = ((MAIN_ROLE, _request_of(job.resources, job, online), job.replicas, False),)
    selector = tuple(sorted(job.selector.items())) if job.selector else ()
    within, segment = job.within, job.segment or 0
    level = job.segment_within or lowest if segment else ""
    images = tuple(job.image_of(name) for name, *_ in roles) if job.runtime else ()
    return _shared_shape(
        roles, job.strategy, within, within in inner, segment, level, selector, job.datasets, images
    )


@lru_cache(maxsize=2**16)
def _shared_shape(
    keys: tuple[_RoleKey, ...],
    strategy: str,
    within: str | None,
    together: bool,
    segment: int,
    segment_within: str,
    selector: Selector,
    datasets: tuple[str, ...],
    images: tuple[str, ...],
) -> Shape:
    roles = tuple(
        Role(position, name, request, counts.low, counts.high, leader)
        for position, (name, request, counts, leader) in enumerate(keys)
    )
    if strategy == "strict_pack" and not together:
        within, together = "node", True
    domain = None if together else within
    hardest_first = sorted(roles, key=lambda role: _size(role.request), reverse=True)
    return Shape(
        roles=roles,
        strategy=strategy,
        within=within,
        segment=segment,
        segment_within=segment_within,
        selector=selector,
        datasets=tuple(dict.fromkeys(datasets)),
        images=tuple(dict.fromkeys(images)),
        minimum=tuple((role, i) for role in hardest_first for i in range(role.fewest)),
        most=sum(role.most for role in roles),
        together=together,
        domain=domain,
        choosy=bool(selector or datasets or images or domain or segment)
        or strategy == "strict_spread",
        elastic=any(role.most > role.fewest for role in roles),
        gpu=sum(role.fewest * role.request.gpu for role in roles),
        least_gpu=min(role.request.gpu for role in roles),
        uses_gpus=any(_uses_gpus(role.request) for role in roles),
        mixed=tuple((_as_mixed(r.request), r.fewest) for r in roles if r.request.gpu and r.fewest),
    )


def _as_mixed(request: Request) -> Request:
    """Without the parts that no score looks at, so that a mix has fewer kinds."""
    return shared_request(
        request.gpu, request.gpu_memory, request.cpu, request.memory, request.models, (), 0
    )


def _uses_gpus(request: Request) -> bool:
    return bool(request.gpu) or any(is_mig(name) for name, _ in request.others)


def _size(request: Request) -> tuple[int, ...]:
    choosy = len(request.others) + bool(request.models)
    return request.gpu, choosy, request.cpu or 0, request.memory or 0
