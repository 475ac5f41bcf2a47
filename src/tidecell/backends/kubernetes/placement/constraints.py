"""What a pod requires of its node and its neighbours, apart from resources."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any, Literal, NamedTuple

from tidecell.backends.kubernetes.claims.objects import Wish
from tidecell.backends.kubernetes.client import objects
from tidecell.backends.kubernetes.client.selectors import (
    Term,
    WeightedTerm,
    equal_to,
    met_together,
    term_of,
)
from tidecell.backends.kubernetes.external.foreign_gpus import foreign_request
from tidecell.backends.kubernetes.placement.levels import NODE, LevelLabels
from tidecell.backends.kubernetes.placement.spread_constraints import Spread, spread_of
from tidecell.backends.kubernetes.vocabulary import HOSTNAME
from tidecell.backends.kubernetes.volumes.mounts import Mounts, mounts_of
from tidecell.messages.reasons import Reason, RefusedError

HostPort = tuple[int, str, str]  # With its protocol, and its address unless that is every one.
# How it can be given GPUs. "parts" are a device plugin's MIG instances and renamed time-slices.
GpuNeed = Literal["plugin", "parts", "exact", "either"] | None
Selects = Callable[[Term, objects.Pod], bool]

_NO_TERMS = objects.PodAffinity()


@dataclass(slots=True, frozen=True)
class Siting:
    """The part that no other pod bears on."""

    selector: tuple[objects.Requirement, ...]
    affinity: objects.NodeSelector | None
    tolerations: tuple[objects.Toleration, ...]
    mounts: Mounts
    gpus: GpuNeed
    domains: tuple[objects.Requirement, ...] = ()  # Those that were chosen for its gang.
    devices: Wish | None = None  # What its resource claims ask.
    labels: tuple[str, ...] = ()  # Those that its topology annotations name.
    beside: tuple[objects.Requirement, ...] = ()  # The domains where the rest of its gang runs.


@dataclass(slots=True, frozen=True)
class Constraints:
    """One pod's selectors, ports, affinities and spreading. Equal pods have equal ones."""

    siting: Siting
    ports: tuple[HostPort, ...]
    near: tuple[Term, ...]
    away: tuple[Term, ...]
    mutual: tuple[Term, ...] = ()  # Those of `near` that it, or its gang, can be first to meet.
    spreads: tuple[Spread, ...] = ()
    prefers: tuple[WeightedTerm, ...] = ()
    prefers_nodes: tuple[objects.NodePreference, ...] = ()


class Togetherness(NamedTuple):
    """The pods of a gang that have the same one share a domain, as if by affinity."""

    key: str
    group: str


@dataclass(slots=True, frozen=True)
class Candidate:
    """A pod that stands for all of a role."""

    pod: objects.Pod
    constraints: Constraints
    together: tuple[Togetherness, ...] = ()


class Ties(NamedTuple):
    """What a gang's affinity among its own roles asks of one topology key."""

    key: str
    sets: list[list[int]]  # The roles of each, by position, share one domain.
    apart: set[tuple[int, int]]  # These roles must not.


def constraints_of(pod: objects.Pod, gpus: GpuNeed = None) -> Constraints:
    spec, affinity = pod.spec, pod.spec.affinity
    sidecars = [each for each in spec.init_containers if each.restart_policy == "Always"]
    ports = [
        (number, port.protocol, "" if port.host_ip in ("0.0.0.0", "::") else port.host_ip)
        for container in (*spec.containers, *sidecars)
        for port in container.ports
        if (number := port.host_port or port.container_port * spec.host_network)
    ]
    selector = equal_to(spec.node_selector) if spec.node_selector else ()
    basic = _basic(selector, affinity.node_affinity, spec.tolerations, mounts_of(pod), gpus, *ports)
    has_pod_terms = not affinity.pod_affinity == affinity.pod_anti_affinity == _NO_TERMS
    if not (has_pod_terms or spec.topology_spread_constraints):
        return basic
    prefers = (
        WeightedTerm(term_of(each.pod_affinity_term, pod), sign * each.weight)
        for sign, terms in ((1, affinity.pod_affinity), (-1, affinity.pod_anti_affinity))
        for each in terms.preferred
    )
    return Constraints(
        basic.siting,
        basic.ports,
        met_together([term_of(each, pod) for each in affinity.pod_affinity.required]),
        tuple(term_of(each, pod) for each in affinity.pod_anti_affinity.required),
        spreads=tuple(spread_of(each, pod) for each in spec.topology_spread_constraints),
        prefers=tuple(prefers),
        prefers_nodes=basic.prefers_nodes,
    )


@lru_cache(maxsize=2**10)
def _basic(
    selector: tuple[objects.Requirement, ...],
    affinity: objects.NodeAffinity,
    tolerations: tuple[objects.Toleration, ...],
    mounts: Mounts,
    gpus: GpuNeed,
    *ports: HostPort,
) -> Constraints:
    """Those that select no other pod. Most pods have no more, and many have the same."""
    siting = Siting(selector, affinity.required, tolerations, mounts, gpus)
    return Constraints(siting, ports, (), (), prefers_nodes=affinity.preferred)


def with_mounts(constraints: Constraints, mounts: Mounts) -> Constraints:
    if mounts == constraints.siting.mounts:
        return constraints
    return replace(constraints, siting=replace(constraints.siting, mounts=mounts))


def with_wish(candidate: Candidate, wish: Wish | None) -> Candidate:
    return candidate if wish is None else with_siting(candidate, devices=wish)


def with_siting(candidate: Candidate, **changes: Any) -> Candidate:
    own = candidate.constraints
    return replace(candidate, constraints=replace(own, siting=replace(own.siting, **changes)))


def candidates_of(
    roles: Sequence[tuple[objects.Pod, GpuNeed]], selects: Selects
) -> list[Candidate]:
    found = []
    for pod, gpus in roles:
        own = constraints_of(pod, gpus)
        mutual = tuple(term for term in own.near if any(selects(term, peer) for peer, _ in roles))
        found.append(Candidate(pod, replace(own, mutual=mutual) if mutual else own))
    return found


def clash(ports: Iterable[HostPort], others: Iterable[HostPort]) -> HostPort | None:
    for one, other in product(ports, others):
        if one[:2] == other[:2] and (one[2] == other[2] or not (one[2] and other[2])):
            return one
    return None


def check_supported(pod: objects.Pod) -> None:
    if foreign := foreign_request(pod):
        raise unsupported(foreign)


def ties_of(
    gang: Sequence[tuple[Candidate, int]], selects: Selects, levels: Collection[str] = ()
) -> list[Ties]:
    """Those that need domains to be chosen, since no field of a job could say them.

    `levels` are the labels of the levels that the core can keep the whole gang within.
    """
    found = [
        each
        for each in _all_ties(gang, selects)
        if not (each.key == HOSTNAME and len(each.sets[0]) == len(gang))
        and not any((i, j) in each.apart for own in each.sets for i, j in product(own, own))
    ]
    # The domains of one key are chosen inside those of a coarser one, so all or none are chosen.
    is_easy = all(each.key in levels and len(each.sets[0]) == len(gang) for each in found)
    return [] if is_easy else found


def _all_ties(gang: Sequence[tuple[Candidate, int]], selects: Selects) -> list[Ties]:
    near: dict[str, set[tuple[int, int]]] = {}
    away: dict[str, set[tuple[int, int]]] = {}
    for (i, (one, count)), (j, (other, _)) in product(enumerate(gang), repeat=2):
        if i != j or count > 1:
            apart = {term.key for term in one.constraints.away if selects(term, other.pod)}
            for pairs, keys in ((near, _shared_by(one, other, selects)), (away, apart)):
                for key in keys:
                    pairs.setdefault(key, set()).update([(i, j), (j, i)])
    found = []
    for key in sorted(near.keys() | away.keys() - {HOSTNAME}):
        set_of = {i: {i} for i, _ in near.get(key, set()) | away.get(key, set())}
        for i, j in near.get(key, ()):
            set_of |= dict.fromkeys(joined := set_of[i] | set_of[j], joined)
        sets = sorted(map(list, {tuple(sorted(each)) for each in set_of.values()}))
        found.append(Ties(key, sets, away.get(key, set())))
    return found


def _shared_by(one: Candidate, other: Candidate, selects: Selects) -> set[str]:
    """The keys by which the first must be in the other's domain."""
    keys = {term.key for term in one.constraints.near if selects(term, other.pod)}
    return keys | {each.key for each in one.together if each in other.together}


def layout_of(
    gang: Sequence[tuple[Candidate, int]],
    selects: Selects,
    is_sole: Callable[[objects.Key], bool],
    levels: LevelLabels,
) -> dict[str, str]:
    """The fields of a job that keep so many pods of each role true to each other's constraints."""
    layout: dict[str, str] = {}
    tied = {each.key for each in ties_of(gang, selects)}
    whole = {each.key for each in _all_ties(gang, selects) if len(each.sets[0]) == len(gang)}
    shared = set[str]()
    for (one, count), (other, _) in product(gang, gang):
        if one is other and count == 1:
            continue
        own, theirs = one.constraints, other.constraints
        if any(map(is_sole, {*own.siting.mounts.claims} & {*theirs.siting.mounts.claims})):
            raise unsupported("the pods of a gang cannot share a ReadWriteOncePod claim")
        apart = {term.key for term in own.away if selects(term, other.pod)} - tied
        if keys := apart - {HOSTNAME}:
            raise unsupported(f"anti-affinity by {min(keys)} within a gang is not supported")
        if apart or clash(own.ports, theirs.ports):
            layout["strategy"] = "strict_spread"
        shared |= {
            key for key in _shared_by(one, other, selects) if key in whole or key not in tied
        }
    if within := [levels.by_label[key] for key in shared if key in levels.by_label]:
        layout["within"] = max(within, key=levels.depth_of)
    return layout


def tightened(
    stated: dict[str, Any], layout: dict[str, str], levels: LevelLabels
) -> dict[str, Any]:
    """What a user asked of a gang's layout, with what its constraints add."""
    if not layout:
        return stated
    both, is_packed = stated | layout, stated.get("strategy") == "strict_pack"
    asked = [stated.get("within", ""), layout.get("within", ""), NODE if is_packed else ""]
    if within := max(filter(None, asked), key=levels.depth_of, default=""):
        both["within"] = within
    if within and within not in levels.above_the_node:
        # A level that there is not is for the core to refuse.
        is_known = within in levels.configuration.inner_levels()
        if is_known and both.get("strategy") == "strict_spread":
            raise unsupported("its pods must both share a node and keep apart")
        both = {key: value for key, value in both.items() if not key.startswith("segment")}
    return both


def unsupported(message: str) -> RefusedError:
    return RefusedError(Reason("unsupported", message))
