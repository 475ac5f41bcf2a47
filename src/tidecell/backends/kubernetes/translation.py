"""Pods that something else made, as the job that the core schedules."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, cast, get_args

from pydantic import ValidationError

from tidecell.backends.kubernetes import vocabulary as words
from tidecell.backends.kubernetes.amounts import custom_in, requests_of
from tidecell.backends.kubernetes.constraints import (
    Candidate,
    GpuNeed,
    candidates_of,
    check_supported,
    constraints_of,
    layout_of,
    tightened,
    unsupported,
)
from tidecell.backends.kubernetes.objects import Key, Pod
from tidecell.backends.kubernetes.obstacles import Obstacles
from tidecell.backends.kubernetes.reasons import Reporter
from tidecell.backends.kubernetes.view import View
from tidecell.messages.guests import Guest, PodName
from tidecell.messages.inputs import Welcome
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.services import ServiceRecord
from tidecell.specs import Job, Resources
from tidecell.specs.base import Priority
from tidecell.specs.errors import quote
from tidecell.specs.faults import first_fault
from tidecell.specs.jobs import MAIN_ROLE, MAX_ROLES

_PRIORITIES = get_args(get_args(Priority)[0])
_ONLINE_OWNERS = ("ReplicaSet", "StatefulSet", "GameServer")
_LAYOUT = {"strategy": words.STRATEGY, "within": words.WITHIN}
_LONGEST_GRACE = 10**9


class Translator:
    """Its methods raise RefusedError for pods that cannot be scheduled as they are."""

    def __init__(self, view: View, obstacles: Obstacles, reporter: Reporter) -> None:
        self._reporter = reporter
        self._view = view
        self._obstacles = obstacles

    def standing_of(self, pod: Pod) -> tuple[str, Priority, bool]:
        """Its tenant, its priority and whether it is online."""
        tenancy, owner = self._view.tenancy, pod.controller
        tenant = tenancy.tenant_for(pod.metadata.namespace, pod.says(words.TENANT))
        by_default = owner is not None and owner.kind in _ONLINE_OWNERS
        online = _one_of(pod, words.ONLINE, ("true", "false"), str(by_default)) == "true"
        ceiling, _ = tenancy.ceiling_of(pod.metadata.namespace, tenant)
        return tenant, max(ceiling, _priority_asked(pod) or ("P1" if online else "P2")), online

    def welcome(self, name: str, pods: Sequence[Pod], service: ServiceRecord | None) -> Welcome:
        first, roles = pods[0], self._roles_of(pods)
        node = first.spec.node_name or None
        for pod in () if node else pods:
            check_supported(pod)
        grace = min(_LONGEST_GRACE, max(p.spec.termination_grace_period_seconds for p in pods))
        candidates = self.candidates([own[0] for own in roles.values()])
        if service:
            own = {"resources": resources_of(first), "grace": float(grace), "pool": service.pool}
            job, online = service.document.as_service().replica().model_copy(update=own), True
        else:
            tenant, priority, online = self.standing_of(first)
            self._tell_of_ceiling(pods, tenant)
            gang = list(zip(candidates, map(len, roles.values()), strict=True))
            stated = {key: first.says(word) for key, word in _LAYOUT.items() if first.says(word)}
            layout = layout_of(gang, self._view.selects, self._obstacles.volumes.is_contested)
            fields: dict[str, Any] = {"tenant": tenant, "priority": priority}
            fields["pool"] = self._pool_for(candidates)
            if first.says(words.BORROW):
                fields["borrow"] = _one_of(first, words.BORROW, ("true", "false"), "") == "true"
            shape = tuple((role, _needs_of(own[0]), len(own)) for role, own in roles.items())
            fixed = tuple((fields | tightened(stated, layout) | {"grace": grace}).items())
            title = re.sub(r"[^A-Za-z0-9._-]", "-", f"{first.metadata.namespace}.{name}")[:128]
            job = _job(fixed, shape).model_copy(update={"name": title})
        guest: Guest = {
            role: tuple(PodName(*pod.key, pod.uid) for pod in own) for role, own in roles.items()
        }
        since = min(pod.created_at for pod in pods)
        return Welcome(job, guest, online, since, service.id if service else None, node)

    def still_holds(self, record: WorkloadRecord, roles: Sequence[Pod], has_pools: bool) -> bool:
        """Whether a guest that waits would have the same standing and pool if it came now."""
        job = record.job
        try:
            if self.standing_of(roles[0]) != (job.tenant, job.priority, record.online):
                return False
        except RefusedError:
            return False
        return not has_pools or self._pool_for(self.candidates(roles)) in (None, record.pool)

    def roles_hold(self, roles: Iterable[Iterable[Pod]]) -> bool:
        """Whether the pods of each role can still take each other's place."""
        return all(map(self._obstacles.volumes.are_alike, roles))

    def candidates(self, roles: Sequence[Pod]) -> list[Candidate]:
        return candidates_of([(pod, _gpu_need(pod)) for pod in roles], self._view.selects)

    def _tell_of_ceiling(self, pods: Sequence[Pod], tenant: str) -> None:
        ceiling, why = self._view.tenancy.ceiling_of(pods[0].metadata.namespace, tenant)
        for pod in pods:
            if (asked := _priority_asked(pod)) and asked < ceiling:
                message = f"it asks for {asked} and has {ceiling}, since {why}"
                self._reporter.tell(pod.key, pod.uid, "PriorityLowered", message)

    def _roles_of(self, pods: Sequence[Pod]) -> dict[str, list[Pod]]:
        """Pods that could take each other's place make a role."""
        if len(pods) == 1:
            return {MAIN_ROLE: list(pods)}
        if len({self.standing_of(pod) for pod in pods}) > 1:
            raise unsupported("the pods of its gang differ in tenant, priority or being online")
        own = {pod.uid: constraints_of(pod) for pod in pods}
        terms = {*self._view.repellers, *(t for c in own.values() for t in (*c.near, *c.away))}
        terms.update(each.pods for c in own.values() for each in c.spreads)
        alike: dict[object, list[Pod]] = {}
        for pod in pods:
            selected_by = frozenset(term for term in terms if self._view.selects(term, pod))
            likeness = self._obstacles.volumes.likeness(pod, own[pod.uid])
            alike.setdefault((_needs_of(pod), likeness, selected_by), []).append(pod)
        if len(alike) > MAX_ROLES:
            raise unsupported(f"a gang has at most {MAX_ROLES} kinds of pod, not {len(alike):,}")
        names = [MAIN_ROLE] if len(alike) == 1 else [f"role{i}" for i in range(1, len(alike) + 1)]
        return dict(zip(names, alike.values(), strict=True))

    def _pool_for(self, candidates: list[Candidate]) -> str | None:
        pod, nodes = candidates[0].pod, self._view.configuration.nodes
        if known := nodes.get(pod.spec.node_name):
            return known.pool
        if named := pod.says(words.POOL):
            return named
        pools = set.intersection(*(self._obstacles.pools(c.constraints.siting) for c in candidates))
        return pools.pop() if len(pools) == 1 else None


def by_turns(pods: Sequence[Pod]) -> list[Pod]:
    """The oldest of each size first, so that a gang's minimum has its head as well as workers."""
    seen = Counter[object]()

    def turn(pod: Pod) -> int:
        seen[needs := _needs_of(pod)] += 1
        return seen[needs]

    return sorted(sorted(pods, key=lambda pod: (pod.created_at, pod.key)), key=turn)


def deployment_of(pod: Pod) -> Key | None:
    owner, suffix = pod.controller, f"-{pod.metadata.labels.get('pod-template-hash')}"
    if owner and owner.kind == "ReplicaSet" and owner.name.endswith(suffix):
        return pod.metadata.namespace, owner.name.removesuffix(suffix)
    return None


def resources_of(pod: Pod) -> Resources:
    return _resources(_needs_of(pod))


_Needs = tuple[tuple[str, Any], ...]


def _needs_of(pod: Pod) -> _Needs:
    amounts = requests_of(pod.spec)
    if amounts["gpu"] and pod.says(words.GPU):
        raise unsupported(f"it asks for both {words.NVIDIA_GPU} and {words.GPU}")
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


def _priority_asked(pod: Pod) -> Priority | None:
    """By its annotation, its label or its priority class."""
    before, _, named = pod.spec.priority_class_name.partition(words.PRIORITY_CLASS_PREFIX)
    by_class = named.upper() if not before and named.upper() in _PRIORITIES else ""
    if not (by_class or pod.says(words.PRIORITY)):
        return None
    return cast(Priority, _one_of(pod, words.PRIORITY, _PRIORITIES, by_class))


def _gpu_need(pod: Pod) -> GpuNeed:
    if pod.says(words.GPU) not in ("", "0"):
        return "exact"
    needs = (each.resources for each in (*pod.spec.containers, *pod.spec.init_containers))
    asks = any(str(each.limits.get(words.NVIDIA_GPU, 0)) != "0" for each in needs)
    return "plugin" if asks else None


def _one_of(pod: Pod, key: str, choices: tuple[str, ...], default: str) -> str:
    said = pod.says(key) or default
    for choice in choices:
        if choice.lower() == said.lower():
            return choice
    raise RefusedError(Reason("bad_input", f"{key} is {quote(said)}, not {' or '.join(choices)}"))


def _bad(error: ValidationError, data: dict[str, Any]) -> RefusedError:
    message = f"its requests or its tidecell.io/ keys are wrong: {first_fault(error, data)[1]}"
    return RefusedError(Reason("bad_input", message))
