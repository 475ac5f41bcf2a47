"""Pods that something else made, as the job that the core schedules."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from pydantic import ValidationError

from tidecell.backends.kubernetes import vocabulary as words
from tidecell.backends.kubernetes.claims.cliques import layout_for
from tidecell.backends.kubernetes.claims.devices import amounts_in
from tidecell.backends.kubernetes.claims.objects import Footprint, Wish
from tidecell.backends.kubernetes.claims.wishes import Wishes
from tidecell.backends.kubernetes.client.amounts import custom_in, requests_of
from tidecell.backends.kubernetes.client.objects import Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.events import Reporter
from tidecell.backends.kubernetes.external import priorities
from tidecell.backends.kubernetes.external.layouts import Layouts, Segment
from tidecell.backends.kubernetes.external.register import Register
from tidecell.backends.kubernetes.external.standing import Standing, standing_of
from tidecell.backends.kubernetes.placement.constraints import (
    Candidate,
    GpuNeed,
    candidates_of,
    check_supported,
    constraints_of,
    layout_of,
    tightened,
    unsupported,
    with_wish,
)
from tidecell.backends.kubernetes.placement.disruption_budgets import Budgets
from tidecell.backends.kubernetes.placement.domains import Domains
from tidecell.backends.kubernetes.placement.predicates import Predicates
from tidecell.backends.kubernetes.volumes.mounts import mounts_of
from tidecell.messages.guests import Guest, PodName, PriorityClass
from tidecell.messages.inputs import Welcome
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.services import ServiceRecord
from tidecell.specs import Job, Resources
from tidecell.specs.jobs import MAIN_ROLE, MAX_ROLES
from tidecell.specs.reading.faults import first_fault

_LONGEST_GRACE = 10**9
_PARTS = ("nvidia.com/mig-", f"{words.NVIDIA_GPU}.shared")

_Wishes = Mapping[str, Wish]  # By uid.


class _Draft(NamedTuple):
    """A guest, apart from the names and the age of its pods."""

    job: Job
    online: bool
    priority_class: PriorityClass | None
    unrecallable: str
    remarks: list[list[tuple[str, str]]]  # For each real pod, the kind and message of its events.


@dataclass(eq=False, repr=False)
class Translator:
    """Its methods raise RefusedError for pods that cannot be scheduled as they are."""

    _cache: ClusterCache
    _predicates: Predicates
    _reporter: Reporter
    _budgets: Budgets
    _domains: Domains
    _register: Register
    _wishes: Wishes
    _layouts: Layouts

    def __post_init__(self) -> None:
        self._drafts: dict[Hashable, _Draft] = {}  # For single pods, by their template.

    def forget(self) -> None:
        """Call it before `welcome` whenever the cache may have changed."""
        self._drafts.clear()

    def welcome(
        self,
        name: str,
        pods: Sequence[Pod],
        service: ServiceRecord | None,
        is_guessed: bool = False,
    ) -> Welcome:
        real = [pod for pod in pods if not pod.uid.startswith(words.STAND_IN)]
        wishes = self._wishes.of_gang(pods)
        first, roles = real[0], self._roles_of(pods, wishes)
        if service:
            draft = _draft_for_service(first, service, _footprint_of(first, wishes))
        elif len(pods) > 1 or is_guessed or wishes:
            draft = self._draft(pods, real, roles, wishes, is_guessed)
        elif (template := _template_of(first)) in self._drafts:
            draft = self._drafts[template]
        else:
            draft = self._drafts[template] = self._draft(pods, real, roles, {}, is_guessed)
        for pod, remarks in zip(real, draft.remarks, strict=True):
            for kind, remark in remarks:
                self._reporter.tell(pod.key, pod.uid, kind, remark)
        job = draft.job
        if not service:
            job = job.model_copy(update={"name": title_of(first.metadata.namespace, name)})
        guest: Guest = {
            role: tuple(PodName(*pod.key, pod.uid) for pod in own) for role, own in roles.items()
        }
        since, node = min(pod.created_at for pod in pods), first.spec.node_name or None
        message = Welcome(job, guest, draft.online, since, service.id if service else None, node)
        message.priority_class, message.unrecallable = draft.priority_class, draft.unrecallable
        if node and wishes:
            message.gpus = self._wishes.gpus_of(first)
        self._register.wishes |= wishes
        return message

    def wishes_hold(self, record: WorkloadRecord) -> bool:
        """Whether the claims of a guest that waits still come to what is booked for it."""
        members, kept = list(self._register.members_of(record)), self._register.wishes
        if not any(pod.spec.resource_claims for _, pod in members):
            return True
        roles = record.job.all_roles()
        booked = {pod.uid: amounts_in(roles[role].resources) for role, pod in members}
        try:
            wishes = self._wishes.of_gang([pod for _, pod in members], booked, not record.replicas)
            for _, pod in members:
                wish = wishes.get(pod.uid)
                asked = amounts_in(resources_of(pod, _footprint_of(pod, wishes)))
                if +asked != +booked[pod.uid] or kept.get(pod.uid, wish) != wish:
                    return False
        except RefusedError:
            return False
        kept |= wishes  # A new server has none yet.
        return True

    def still_holds(
        self, record: WorkloadRecord, pods: Sequence[Pod], roles: Sequence[Pod], has_pools: bool
    ) -> bool:
        """Whether a guest that waits would have the same standing and pool if it came now."""
        try:
            if standing_of(pods, self._cache, self._budgets) != Standing.stored_in(record):
                return False
        except RefusedError:
            return False
        return not has_pools or self._pool_for(self.candidates(roles)) in (None, record.pool)

    def is_crowded_out(self, record: WorkloadRecord, roles: Sequence[Pod]) -> bool:
        return bool(roles) and self._domains.is_crowded_out(record, self.candidates(roles))

    def roles_hold(self, roles: Iterable[Iterable[Pod]]) -> bool:
        """Whether the pods of each role can still take each other's place."""
        return all(map(self._predicates.volumes.are_alike, roles))

    def candidates(self, roles: Sequence[Pod], wishes: _Wishes | None = None) -> list[Candidate]:
        found = candidates_of([(pod, _gpu_need(pod)) for pod in roles], self._cache.selects)
        wishes = wishes or self._register.wishes
        return [self._layouts.completed(with_wish(c, wishes.get(c.pod.uid))) for c in found]

    def can_replace(self, pod: Pod, stand_in: str, booked: Resources, node: str) -> bool:
        """Whether the place that was chosen for a stand-in suits the real pod too."""
        check_supported(pod)
        own, held = self.candidates([pod])[0].constraints, self._cache.resident(stand_in)
        if held:
            asked = (*held.constraints.near, *held.constraints.away, *held.constraints.ports)
            if not {*own.near, *own.away, *own.ports}.issubset(asked):
                return False
        wishes = self._wishes.expected_for(pod)
        is_same = any(resources_of(pod, each.footprint) == booked for each in wishes)
        return is_same and node not in self._predicates.fixed(own.siting)

    def _draft(
        self,
        pods: Sequence[Pod],
        real: Sequence[Pod],
        roles: dict[str, list[Pod]],
        wishes: _Wishes,
        is_guessed: bool,
    ) -> _Draft:
        first, grace = real[0], _grace_of(pods)
        for pod in () if first.spec.node_name else pods:
            check_supported(pod)
        candidates = self.candidates([own[0] for own in roles.values()], wishes)
        tenant, priority, online, rank, unrecallable = standing_of(real, self._cache, self._budgets)
        ceiling = self._cache.tenancy.ceiling_of(first.metadata.namespace, tenant)
        remarks = [list(priorities.remarks_on(pod, *ceiling)) for pod in real]
        gang = list(zip(candidates, map(len, roles.values()), strict=True))
        levels, is_sole = self._cache.levels, self._predicates.volumes.is_contested
        layout = layout_of(gang, self._cache.selects, is_sole, levels)
        if wishes and len(pods) > 1 and self._wishes.must_share_a_node(pods, wishes):
            layout["within"] = "node"
        layout = tightened(self._layouts.stated_by(pods), layout, levels)
        layout = tightened(layout, layout_for(wishes.values(), levels), levels)
        fields: dict[str, Any] = {"tenant": tenant, "priority": priority}
        fields["pool"] = self._pool_for(candidates)
        if first.says(words.BORROW):
            fields["borrow"] = priorities.is_true(first, words.BORROW)
        shape = tuple(
            (role, _needs_of(own[0], _footprint_of(own[0], wishes)), len(own))
            for role, own in roles.items()
        )
        job = _job(tuple((fields | layout | {"grace": grace}).items()), shape)
        if is_guessed and self._domains.is_too_large(job, candidates):
            raise RefusedError(Reason("never_fits", "too few nodes suit it"))
        return _Draft(job, online, rank, unrecallable, remarks)

    def _roles_of(self, pods: Sequence[Pod], wishes: _Wishes) -> dict[str, list[Pod]]:
        """Pods that could take each other's place make a role."""
        if len(pods) == 1:
            return {MAIN_ROLE: list(pods)}
        own = {pod.uid: constraints_of(pod) for pod in pods}
        terms = {*self._cache.repellers, *(t for c in own.values() for t in (*c.near, *c.away))}
        terms.update(each.pods for c in own.values() for each in c.spreads)

        def kind_of(pod: Pod) -> Hashable:
            selected_by = frozenset(term for term in terms if self._cache.selects(term, pod))
            likeness = self._predicates.volumes.likeness(pod, own[pod.uid])
            return _needs_of(pod), likeness, selected_by, wishes.get(pod.uid)

        alike = self._layouts.roles_of(pods, kind_of)
        if len(alike) > MAX_ROLES:
            raise unsupported(f"a gang has at most {MAX_ROLES} kinds of pod, not {len(alike):,}")
        names = [MAIN_ROLE] if len(alike) == 1 else [f"role{i}" for i in range(1, len(alike) + 1)]
        return dict(zip(names, alike, strict=True))

    def _pool_for(self, candidates: list[Candidate]) -> str | None:
        pod, nodes = candidates[0].pod, self._cache.configuration.nodes
        if known := nodes.get(pod.spec.node_name):
            return known.pool
        if named := pod.says(words.POOL):
            return named
        pools = set.intersection(
            *(self._predicates.pools(c.constraints.siting) for c in candidates)
        )
        return pools.pop() if len(pools) == 1 else None


def _draft_for_service(pod: Pod, service: ServiceRecord, devices: Footprint) -> _Draft:
    if not pod.spec.node_name:
        check_supported(pod)
    own = {
        "resources": resources_of(pod, devices),
        "grace": float(_grace_of([pod])),
        "pool": service.pool,
    }
    job = service.document.as_service().replica().model_copy(update=own)
    remarks = list(priorities.remarks_on_adopted(pod, job.priority))
    return _Draft(job, True, priorities.adopted_class_of(pod), "", [remarks])


def _grace_of(pods: Sequence[Pod]) -> int:
    return min(_LONGEST_GRACE, max(pod.spec.termination_grace_period_seconds for pod in pods))


def _template_of(pod: Pod) -> Hashable:
    """It is equal for pods that differ only in their identity, as a controller's mostly do."""
    metadata = replace(pod.metadata, name="", uid="", resource_version="", creation_timestamp=None)
    # The volume for a service account's token has a random name in each pod.
    return msgspec.json.encode((metadata, replace(pod.spec, volumes=()), pod.status)), mounts_of(
        pod
    )


def by_turns(pods: Sequence[Pod], segments: Sequence[Segment]) -> list[Pod]:
    """The oldest of each size first, so that a gang's minimum has its head as well as workers.

    Pods with segments come in the order of those instead.
    """
    seen = Counter[object]()
    places = {pod.uid: i for i, pod in enumerate(p for each in segments for p in each.pods)}

    def turn(pod: Pod) -> int:
        seen[needs := (_needs_of(pod), pod.spec.resource_claims)] += 1
        return seen[needs]

    return sorted(
        sorted(pods, key=lambda p: (places.get(p.uid, -1), p.created_at, p.key)), key=turn
    )


def title_of(namespace: str, name: str) -> str:
    """The name of its job."""
    return re.sub(r"[^A-Za-z0-9._-]", "-", f"{namespace}.{name}")[:128]


def resources_of(pod: Pod, devices: Footprint = ()) -> Resources:
    """`devices` are what its resource claims come to."""
    return _resources(_needs_of(pod, devices))


def _footprint_of(pod: Pod, wishes: _Wishes) -> Footprint:
    return wishes[pod.uid].footprint if pod.uid in wishes else ()


_Needs = tuple[tuple[str, Any], ...]


def _needs_of(pod: Pod, devices: Footprint = ()) -> _Needs:
    amounts = requests_of(pod.spec)
    for kind, count in devices:
        amounts[kind] += count
    if amounts["gpu"] and pod.says(words.GPU):
        other = "a resource claim" if "gpu" in dict(devices) else words.NVIDIA_GPU
        raise unsupported(f"it asks for GPUs by both {other} and {words.GPU}")
    del amounts["pods"]
    return (
        ("gpu", pod.says(words.GPU) or amounts["gpu"]),
        ("gpu_memory", pod.says(words.GPU_MEMORY) or None),
        ("cpu", f"{amounts['cpu']}m"),
        ("memory", f"{amounts['memory']}B"),
        ("disk", f"{amounts['disk']}B"),
        ("custom", tuple(custom_in(amounts).items())),
    )


@lru_cache(maxsize=2**12)
def _resources(needs: _Needs) -> Resources:
    data = dict(needs)
    data["custom"] = dict(data["custom"])
    try:
        return Resources.model_validate(data)
    except ValidationError as error:
        raise _bad(error, data) from None


@lru_cache(maxsize=2**12)
def _job(fields: tuple[tuple[str, Any], ...], shape: tuple[tuple[str, _Needs, int], ...]) -> Job:
    roles = {name: {"resources": _resources(needs), "replicas": n} for name, needs, n in shape}
    data = {"name": "guest", **dict(fields), **(roles.get(MAIN_ROLE) or {"roles": roles})}
    try:
        return Job.model_validate(data)
    except ValidationError as error:
        raise _bad(error, data) from None


def _gpu_need(pod: Pod) -> GpuNeed:
    if pod.says(words.GPU) not in ("", "0"):
        return "exact"
    needs = (each.resources for each in (*pod.spec.containers, *pod.spec.init_containers))
    asked = [key for each in needs for key, amount in each.limits.items() if str(amount) != "0"]
    if words.NVIDIA_GPU in asked:
        return "plugin"
    return "parts" if any(key.startswith(_PARTS) for key in asked) else None


def _bad(error: ValidationError, data: dict[str, Any]) -> RefusedError:
    message = f"its requests or its tidecell.io/ keys are wrong: {first_fault(error, data)[1]}"
    return RefusedError(Reason("bad_input", message))
