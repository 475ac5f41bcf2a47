"""The pods that another's required affinity rests on, and that it therefore must not evict."""

from collections.abc import Iterator

from tidecell.backends.kubernetes.client.selectors import Term
from tidecell.backends.kubernetes.cluster.cache import ClusterCache, Resident
from tidecell.backends.kubernetes.external.gangs import family_of
from tidecell.backends.kubernetes.placement.constraints import Constraints
from tidecell.backends.kubernetes.vocabulary import SCHEDULER, WORKLOAD


def anchors_of(constraints: Constraints, cache: ClusterCache) -> frozenset[str | int]:
    """One for each domain where a single eviction plan could take all the pods of a term.

    A guest's pod is given by its uid, and Tidecell's own work by its id.
    """
    found = set[str | int]()
    for term in constraints.near:
        # With none of them left anywhere, it would be the first of its kind.
        if term in constraints.mutual and len(cache.selected_by(term)) == 1:
            continue
        for pods in _by_domain(term, cache):
            owners = {_own_id(each) or family_of(each.pod) for each in pods}
            if len(owners) == 1 or len({each.node for each in pods}) == 1:
                anchor = max(pods, key=_firmness)
                found.add(_own_id(anchor) or anchor.pod.uid)
    return frozenset(found)


def _by_domain(term: Term, cache: ClusterCache) -> Iterator[list[Resident]]:
    found: dict[str, list[Resident]] = {}
    for node in filter(None, map(cache.node, cache.selected_by(term))):
        if (domain := node.metadata.labels.get(term.key)) is not None:
            there = cache.on[node.metadata.name].values()
            found.setdefault(domain, []).extend(r for r in there if cache.selects(term, r.pod))
    yield from found.values()


def _own_id(resident: Resident) -> int | None:
    label = resident.pod.metadata.labels.get(WORKLOAD, "")
    return int(label) if label.isdecimal() else None


def _firmness(resident: Resident) -> tuple[bool, bool, int, str]:
    """The pod that is least likely to be a victim costs the least to spare."""
    pod = resident.pod
    is_outsider = pod.spec.scheduler_name != SCHEDULER and not _own_id(resident)
    return pod.is_live, is_outsider, pod.spec.priority, pod.uid
