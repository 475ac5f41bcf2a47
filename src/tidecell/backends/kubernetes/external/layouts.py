"""Cutting a gang's pods into segments, and keeping those that come late beside the rest.

The core lays out one guest. A pod that replaces another, or that is beyond its gang's minimum, is
in a guest of its own, so a node constraint keeps it in the domain that its fellows have.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

from tidecell.backends.kubernetes import vocabulary as words
from tidecell.backends.kubernetes.client.objects import Pod, Requirement
from tidecell.backends.kubernetes.client.selectors import equal_to
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.external import gangs
from tidecell.backends.kubernetes.external.families import Families
from tidecell.backends.kubernetes.external.layout_keys import (
    Segmenting,
    segmenting_of,
    togetherness_of,
)
from tidecell.backends.kubernetes.external.ranks import SegmentKey, by_rank, segment_of, series_of
from tidecell.backends.kubernetes.external.register import Register
from tidecell.backends.kubernetes.placement.constraints import (
    Candidate,
    Togetherness,
    unsupported,
    with_siting,
)
from tidecell.messages.reasons import RefusedError
from tidecell.messages.records import WorkloadRecord
from tidecell.specs import Node

_Labels = tuple[Requirement, ...]  # Those of one domain.
_Placed = list[tuple[Pod, Node]]


class Segment(NamedTuple):
    """Those of a segment's pods that have no node yet."""

    pods: list[Pod]
    size: int  # When it is whole.
    beside: _Labels  # It is empty unless others of its pods have a node.

    @property
    def is_whole(self) -> bool:
        return len(self.pods) == self.size


@dataclass(eq=False, repr=False)
class Layouts:
    """Its methods raise RefusedError for keys that are wrong."""

    _cache: ClusterCache
    _register: Register
    _families: Families

    def stated_by(self, pods: Sequence[Pod]) -> dict[str, Any]:
        """The fields of a job that some pods' keys stand for."""
        keys = {"strategy": words.STRATEGY, "within": words.WITHIN}
        found: dict[str, Any] = {
            field: word for field, key in keys.items() if (word := _said_by(pods, key))
        }
        if asked := self._segmenting_of([pod for pod in pods if not pod.spec.node_name]):
            found |= {"segment": asked.size, "segment_within": asked.level or None}
        return found

    def completed(self, role: Candidate) -> Candidate:
        """With what its annotations ask."""
        if not (together := togetherness_of(role.pod, self._cache)):
            return role
        labels = tuple(each.key for each in together)
        return replace(with_siting(role, labels=labels), together=together)

    def roles_of(self, pods: Sequence[Pod], kind_of: Callable[[Pod], Hashable]) -> list[list[Pod]]:
        """Pods of one kind make a role, in an order that the core cuts into the right segments."""
        cache, beside = self._cache, self._places_of(pods)
        kinds = {p.uid: (kind_of(p), togetherness_of(p, cache), beside.get(p.uid)) for p in pods}
        roles: dict[Hashable, list[Pod]] = {kind: [] for kind in kinds.values()}
        segments, closed = self.segments_of(pods), list[list[Pod]]()
        for segment in sorted(segments, key=lambda each: not each.is_whole):
            own = {kinds[pod.uid] for pod in segment.pods}
            if len(own) > 1 and not segment.beside:
                names = f"{segment.pods[0].metadata.name} to {segment.pods[-1].metadata.name}"
                raise unsupported(
                    f"the pods of a segment must have the same requests and constraints, "
                    f"and those from {names} do not"
                )
            for kind in own:
                # Only a role's last segment can be short.
                if not segment.beside and len(roles[kind]) % segment.size:
                    closed.append(roles[kind])
                    roles[kind] = []
                roles[kind] += (pod for pod in segment.pods if kinds[pod.uid] == kind)
        cut = {pod.uid for segment in segments for pod in segment.pods}
        for pod in by_rank((pod for pod in pods if pod.uid not in cut), cache):
            roles.setdefault((kinds[pod.uid], "uncut") if cut else kinds[pod.uid], []).append(pod)
        return [own for own in chain(closed, roles.values()) if own]

    def segments_of(self, pods: Sequence[Pod]) -> list[Segment]:
        """Those of some pods of one gang, by rank. A pod that asks for none is in none."""
        if not (asked := self._segmenting_of(pods)):
            return []
        cache, size = self._cache, asked.size
        waiting = by_rank((pod for pod in pods if segmenting_of(pod, cache)), cache)
        domains: dict[SegmentKey, _Labels] = {}
        counts = Counter[tuple[str, _Labels]]()
        for pod, node in self._placed_beside(pods):
            domain = equal_to(cache.levels.domain_of(node, asked.level or self._lowest_of(node)))
            if key := segment_of(pod, size, cache):
                domains[key] = domain
            else:
                counts[series_of(pod), domain] += 1
        ranked: dict[SegmentKey, list[Pod]] = {}
        unranked: dict[str, list[Pod]] = {}
        for pod in waiting:
            if key := segment_of(pod, size, cache):
                ranked.setdefault(key, []).append(pod)
            else:
                unranked.setdefault(series_of(pod), []).append(pod)
        found = [Segment(own, size, domains.get(key, ())) for key, own in ranked.items()]
        if crowded := next((each.pods for each in found if len(each.pods) > size), None):
            raise unsupported(f"the pods near {crowded[0].metadata.name} repeat each other's ranks")
        # Pods without ranks first fill the segments that are nearest to being whole.
        for (series, domain), count in sorted(counts.items(), key=lambda each: -each[1] % size):
            if (lacking := -count % size) and (left := unranked.get(series)):
                found.append(Segment(left[:lacking], size, domain))
                del left[:lacking]
        for left in unranked.values():
            found += (Segment(left[i : i + size], size, ()) for i in range(0, len(left), size))
        return found

    def confined(self, record: WorkloadRecord, roles: list[Candidate]) -> list[Candidate]:
        """A guest's roles, each kept beside the pods of its gang that have nodes already."""
        if record.starts or record.member or not roles:
            return roles
        with suppress(RefusedError):  # Its keys have changed, so it is about to be let go.
            pods = [pod for _, pod in self._register.members_of(record)]
            if beside := self._places_of(pods):
                return [with_siting(each, beside=beside.get(each.pod.uid, ())) for each in roles]
        return roles

    def _places_of(self, pods: Sequence[Pod]) -> dict[str, _Labels]:
        """By uid, the labels that its node must have."""
        cache, within = self._cache, _said_by(pods, words.WITHIN)
        together = {pod.uid: togetherness_of(pod, cache) for pod in pods}
        found = {pod.uid: each.beside for each in self.segments_of(pods) for pod in each.pods}
        if (within or any(together.values())) and (placed := self._placed_beside(pods)):
            shared = equal_to(cache.levels.domain_of(placed[0][1], within))
            domains = {each: self._domain_of(each, placed) for each in {*chain(*together.values())}}
            for uid, own in together.items():
                found[uid] = (*found.get(uid, ()), *shared, *chain(*map(domains.__getitem__, own)))
        return {uid: labels for uid, labels in found.items() if labels}

    def _domain_of(self, together: Togetherness, placed: _Placed) -> _Labels:
        levels, key = self._cache.levels, together.key
        for pod, node in placed:
            if key in node.labels and together in togetherness_of(pod, self._cache):
                outer = levels.domain_of(node, levels.by_label.get(key, ""))
                return equal_to(outer | {key: node.labels[key]})
        return ()

    def _placed_beside(self, pods: Sequence[Pod]) -> _Placed:
        """The other pods of their gang that are bound, or are about to be."""
        cache, key = self._cache, gangs.family_of(pods[0])
        if key.convention == gangs.ALONE or not (family := self._families.by_key.get(key)):
            return []
        gang = gangs.gang_of(key, pods[0], family.split, cache)
        with suppress(RefusedError):
            if gangs.size_of(gang, pods[0], Counter(), False, cache) <= 1:
                return []
        own, others = {pod.uid for pod in pods}, family.pods.values()
        records = {each.id: each for each in map(self._register.record_of, others) if each}
        chosen = {
            each.guest[replica.role][replica.index].uid: replica.node
            for each in records.values()
            if each.guest and each.starts
            for replica in each.replicas
        }
        found = []
        for pod in others:
            node = cache.configuration.nodes.get(pod.spec.node_name or chosen.get(pod.uid, ""))
            is_other = node and pod.uid not in own
            if node and is_other and gangs.gang_of(key, pod, family.split, cache) == gang:
                found.append((pod, node))
        return found

    def _segmenting_of(self, pods: Iterable[Pod]) -> Segmenting | None:
        asked = {segmenting_of(pod, self._cache) for pod in pods} - {None}
        if len(asked) > 1:
            raise unsupported("the pods of a gang must ask for segments of one size and level")
        return next(iter(asked), None)

    def _lowest_of(self, node: Node) -> str:
        """The smallest level above it."""
        levels = self._cache.levels
        own = (level for level in reversed(levels.above_the_node) if levels.domain_of(node, level))
        return next(own, "")


def _said_by(pods: Iterable[Pod], key: str) -> str:
    return next(filter(None, (pod.says(key) for pod in pods)), "")
