"""What a pod holds while it is resized in place."""

from collections.abc import Callable

from msgspec.structs import replace

from tidecell.backends.kubernetes.client.amounts import Amounts, requests_of
from tidecell.backends.kubernetes.client.objects import (
    Container,
    ContainerStatus,
    Needs,
    Pod,
    Quantities,
)

_Reported = Callable[[ContainerStatus], Quantities | None]


def held_by(pod: Pod) -> Amounts:
    """The most of what it asks for, was allocated and has, as kube-scheduler counts it."""
    asked, status = requests_of(pod.spec), pod.status
    if not any(reported_of(pod)[1:]):
        return asked
    whole = status.resources.requests if status.resources else None
    allocated = _total(pod, lambda each: each.allocated_resources, status.allocated_resources)
    actual = _total(pod, lambda each: each.resources.requests if each.resources else None, whole)
    # Its kubelet will never grant an infeasible request.
    held = allocated | actual if _is_infeasible(pod) else asked | allocated | actual
    asked["cpu"], asked["memory"] = held["cpu"], held["memory"]
    return asked


def reported_of(pod: Pod) -> tuple[object, ...]:
    """All in its status that `held_by` reads."""
    status = pod.status
    each = (*status.container_statuses, *status.init_container_statuses)
    own = (part for one in each for part in (one.allocated_resources, one.resources) if part)
    return _is_infeasible(pod), status.allocated_resources, status.resources, *own


def _is_infeasible(pod: Pod) -> bool:
    conditions = pod.status.conditions
    return any(c.type == "PodResizePending" and c.reason == "Infeasible" for c in conditions)


def _total(pod: Pod, reported: _Reported, whole: Quantities | None) -> Amounts:
    """Its requests, with those that its kubelet reports in their place."""
    spec, status = pod.spec, pod.status
    if whole and spec.resources and spec.resources.requests:
        # What is reported for a whole pod includes its overhead.
        return requests_of(replace(spec, resources=Needs(requests=whole), overhead={}))
    every = (*status.container_statuses, *status.init_container_statuses)
    found = {each.name: reported(each) or each.allocated_resources for each in every}

    def as_reported(container: Container) -> Container:
        requests = found.get(container.name)
        return replace(container, resources=Needs(requests=requests)) if requests else container

    containers, first = map(as_reported, spec.containers), map(as_reported, spec.init_containers)
    return requests_of(replace(spec, containers=tuple(containers), init_containers=tuple(first)))
