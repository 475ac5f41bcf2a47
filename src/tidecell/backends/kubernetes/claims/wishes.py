"""What the claims of pods that something else made come to, in the core's resources.

A job has one size, but claims may be met in several: by their alternatives, by MIG devices of
several profiles, or by all of a node's GPUs. A pod takes the best footprint that has room. While
none has, it keeps the one that it had, or waits for the best.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from math import inf

from tidecell.backends.kubernetes.claims.allocator import MOST_DEVICES
from tidecell.backends.kubernetes.claims.cliques import (
    ITS_RACK,
    TO_CHOOSE,
    are_in_cliques,
    names_cliques,
)
from tidecell.backends.kubernetes.claims.devices import (
    CHANNEL,
    GPU,
    Device,
    footprint_in,
    footprint_of,
)
from tidecell.backends.kubernetes.claims.objects import (
    Ask,
    Footprint,
    ResourceClaim,
    Wish,
    claims_of,
)
from tidecell.backends.kubernetes.client.amounts import Amounts, offered, requests_of
from tidecell.backends.kubernetes.client.objects import Key, NodeSelector, Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.external.gangs import ALONE, GangKey, family_of
from tidecell.backends.kubernetes.placement.constraints import (
    Candidate,
    constraints_of,
    unsupported,
    with_wish,
)
from tidecell.backends.kubernetes.placement.predicates import Predicates
from tidecell.backends.kubernetes.vocabulary import CLIQUE, SCHEDULER
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.specs.jobs import Job, Role

_BETWEEN_LOOKS = 1.0  # At whether a pod that waits could run with another footprint.
_MOST_PLACES = 1000


class Wishes:
    """Works out the wishes of pods, and tells when they may have changed."""

    def __init__(self, cache: ClusterCache, predicates: Predicates) -> None:
        self._cache = cache
        self._predicates = predicates
        self._rules, self._usage = predicates.claims, predicates.claims.usage
        self._pending: dict[str, Pod] = {}
        self._naming: dict[Key, set[str]] = {}  # The pending pods of each claim.
        self._changed: set[str] = set()
        self._moved: set[GangKey] = set()  # The families that may have come to or left a clique.
        self._flexible: set[str] = set()  # Those that have several footprints.
        self._look_at = 0.0
        self._places: dict[Hashable, int] = {}  # What is left, while the cache stays as it is.
        self._awaited: dict[Hashable, Wish] = {}
        self._chosen: dict[str, Footprint] = {}
        cache.pods.listeners.append(self._pod_changed)
        cache.resource_claims.listeners.append(self._claim_changed)
        cache.devices.listeners.append(self._all_changed)
        cache.claim_templates.listeners.append(self._all_changed)

    @property
    def due(self) -> float:
        return self._look_at if self._flexible else inf

    def changed_pods(self, now: float) -> list[Pod]:
        """The pending pods whose wishes may have changed since this was last asked."""
        self._places.clear()
        self._awaited.clear()
        self._chosen.clear()
        changed, self._changed = self._changed, set()
        if self._moved:
            changed.update(u for u, pod in self._pending.items() if family_of(pod) in self._moved)
            self._moved.clear()
        if now >= self.due:
            changed, self._look_at = changed | self._flexible, now + _BETWEEN_LOOKS
        pods = filter(None, map(self._pending.get, changed))
        return sorted(pods, key=lambda pod: (pod.created_at, pod.key))

    def of_gang(
        self,
        pods: Sequence[Pod],
        booked: Mapping[str, Amounts] | None = None,
        may_change: bool = True,
    ) -> dict[str, Wish]:
        """By uid, for those that have claims. Raises RefusedError if any cannot be met.

        `booked` is what the core counts for each, if they are a guest already.
        """
        gang, pods = pods, [pod for pod in pods if pod.spec.resource_claims]
        if not pods:
            return {}
        if pods[0].spec.node_name:
            return {
                pods[0].uid: Wish(footprint=footprint_of(d.kind for d in self._held_by(pods[0])))
            }
        alike: dict[tuple[Wish, Hashable, Hashable], list[Pod]] = {}
        carried: set[Key] = set()
        for pod in pods:
            wish = self._wish_of(pod, carried)
            carried.update(wish.shared)
            own = self._predicates.volumes.likeness(pod, constraints_of(pod))
            alike.setdefault((wish, own, tuple(requests_of(pod.spec).items())), []).append(pod)
        found: dict[str, Wish] = {}
        for (wish, *_), peers in alike.items():
            wish = wish._replace(copies=len(peers))
            had = booked[peers[0].uid] if booked else None
            wish = wish._replace(footprint=self._footprint_for(wish, peers[0], had, may_change))
            found |= dict.fromkeys((pod.uid for pod in peers), wish)
        return self._in_one_clique(gang, found)

    def expected_for(self, pod: Pod) -> list[Wish]:
        """What a pod or a pod template could wish, best first, even before its claims are made."""
        wish = self._wish_of(pod, set(), is_lenient=True)
        return [wish._replace(footprint=each) for each in self._ways_of(wish)]

    def own(self, candidate: Candidate, role: Role, job: Job) -> Candidate:
        """A role of Tidecell's own, with what the templates that its pod names ask."""
        if not candidate.pod.spec.resource_claims:
            return candidate
        try:
            wish = self.expected_for(candidate.pod)[0]._replace(copies=role.replicas.high)
            is_cut = job.segment and are_in_cliques(job.segment_within, self._cache.levels)
            if job.most_replicas > 1 and not is_cut and self._needs_a_clique(wish):
                wish = wish._replace(clique=ITS_RACK)
        except RefusedError:
            wish = Wish(places=(NodeSelector(),))  # No node meets this.
        return with_wish(candidate, wish)

    def must_share_a_node(self, pods: Sequence[Pod], wishes: Mapping[str, Wish]) -> bool:
        """Whether a gang's pods share a claim that is to have the devices of one node."""
        named = Counter(key for pod in pods for key in set(claims_of(pod).values()))
        sharers = {
            named[key]
            for wish in wishes.values()
            for key in wish.shared
            if named[key] > 1 and self._is_for_one_node(key)
        }
        if sharers - {len(pods)}:
            raise unsupported(
                "a resource claim for one node's devices must be shared by all of a gang or by none"
            )
        return bool(sharers)

    def _in_one_clique(self, gang: Sequence[Pod], wishes: dict[str, Wish]) -> dict[str, Wish]:
        linked = {wish for wish in set(wishes.values()) if self._needs_a_clique(wish)}
        members = [pod for pod in gang if wishes.get(pod.uid) in linked]
        if not members or any(names_cliques(pod, self._cache) for pod in members):
            return wishes
        cliques = self._rules.cliques
        if not (clique := cliques.of_peers(members)) and len(members) > 1:
            clique = ITS_RACK if len(members) == len(gang) and cliques.are_racks else TO_CHOOSE
        return wishes | {pod.uid: wishes[pod.uid]._replace(clique=clique) for pod in members}

    def _needs_a_clique(self, wish: Wish) -> bool:
        """Whether it has a channel, in a cluster where NVLink joins nodes that have one."""
        if CHANNEL not in dict(wish.footprint):
            return False
        nodes = map(self._cache.node, self._rules.survey(wish.asks).nodes[wish.footprint])
        return any(node and CLIQUE in node.metadata.labels for node in nodes)

    def _is_for_one_node(self, key: Key) -> bool:
        claim = self._cache.resource_claims.items[key]
        return any(self._rules.survey((claim.spec.devices.ask,)).nodes)

    def _wish_of(self, pod: Pod, carried: set[Key], is_lenient: bool = False) -> Wish:
        """It has no footprint yet. `carried` are the claims that others of its gang allocate."""
        asks, places, shared, seen = [], [], list[Key](), set(carried)
        sources = {each.name: each for each in pod.spec.resource_claims}
        is_made = not is_lenient and self._cache.pod(pod.key, pod.uid)
        for name, key in claims_of(pod).items():
            template = sources[name].resource_claim_template_name
            if template and not is_made:
                asks.append(self._ask_in((pod.metadata.namespace, template)))
            elif key not in seen:
                claim = self._claim_of(pod, key, template)
                seen.add(claim.key)
                if not claim.status.allocation or self._is_left_over(claim, pod):
                    asks.append(claim.spec.devices.ask)
                    shared += [] if template else [claim.key]
                elif claim.status.allocation.node_selector:
                    places.append(claim.status.allocation.node_selector)
        return Wish(tuple(asks), tuple(places), tuple(shared))

    def _is_left_over(self, claim: ResourceClaim, asker: Pod) -> bool:
        """Whether its allocation is to be released, with no other pod on its way to use it."""
        others = (pod for pod in self._usage.users_of(claim) if pod and pod.uid != asker.uid)
        return self._usage.is_leaving(claim) and not any(
            self._cache.resident(p.uid) for p in others
        )

    def _ask_in(self, template: Key) -> Ask:
        if not (found := self._cache.claim_templates.items.get(template)):
            raise _no_claim(f"its ResourceClaimTemplate {template[1]} does not exist")
        return found.ask

    def _claim_of(self, pod: Pod, key: Key | None, template: str) -> ResourceClaim:
        claim = self._cache.resource_claims.items.get(key) if key else None
        if not claim and template:
            self._ask_in((pod.metadata.namespace, template))
            raise _no_claim(f"its resource claim has yet to be made from the template {template}")
        assert key
        if not claim:
            raise _no_claim(f"its resource claim {key[1]} does not exist")
        if claim.metadata.deletion_timestamp:
            raise _no_claim(f"its resource claim {key[1]} is being deleted")
        if template and all(each.uid != pod.uid for each in claim.metadata.owner_references):
            raise _no_claim(f"its resource claim {key[1]} belongs to another pod")
        return claim

    def _ways_of(self, wish: Wish) -> dict[Footprint, list[str]]:
        if not wish.asks:
            return {(): []}
        for ask in wish.asks:
            self._check(ask)
        if not (survey := self._rules.survey(wish.asks)).nodes:
            failure = survey.failure and f". A selector fails: {survey.failure}"
            message = f"no node has devices that suit its resource claims{failure}"
            raise RefusedError(Reason("no_node", message))
        return survey.nodes

    def _check(self, ask: Ask) -> None:
        if not all(each.match_attribute for each in ask.constraints):
            raise unsupported("of a resource claim's constraints only matchAttribute is supported")
        for request in ask.requests:
            for each in request.alternatives.values():
                if each.capacity is not None:
                    raise unsupported("a request for part of a device's capacity is not supported")
                if ("", each.device_class_name) not in self._cache.devices.classes:
                    raise _no_claim(f"its DeviceClass {each.device_class_name} does not exist")
            if all(each.count > MOST_DEVICES for each in request.alternatives.values()):
                raise unsupported(f"a resource claim holds at most {MOST_DEVICES} devices")

    def _footprint_for(
        self, wish: Wish, pod: Pod, booked: Amounts | None, may_change: bool
    ) -> Footprint:
        self._flexible.discard(pod.uid)
        if len(ways := self._ways_of(wish)) == 1:
            return next(iter(ways))
        if pod.uid in self._pending:
            self._flexible.add(pod.uid)
        had = []
        if booked is not None:
            kinds = {kind for footprint in ways for kind, _ in footprint}
            own = footprint_in(booked - requests_of(pod.spec), kinds)
            had = [own] if own in ways else []
        if had and not may_change:
            return had[0]
        # A guest that must change is taken in anew, which must not count its place twice.
        if self._chosen.get(pod.uid) not in ways:
            order = [wish._replace(footprint=each) for each in (*had, *ways)]
            roomy = (each for each in order if self._takes_places(each, pod))
            self._chosen[pod.uid] = (next(roomy, None) or self._to_wait_for(order, pod)).footprint
        return self._chosen[pod.uid]

    def _to_wait_for(self, order: list[Wish], pod: Pod) -> Wish:
        """The first whose devices are free, though the pod lacks other room, or else exist."""
        key = tuple(order), constraints_of(pod)
        if key not in self._awaited:
            suited = {each: nodes for each in order if (nodes := list(self._open_to(each, pod)))}
            free = (
                each
                for each, nodes in suited.items()
                if sum(self._rules.places(each, n, each.copies) for n in nodes) >= each.copies
            )
            self._awaited[key] = next(chain(free, suited, order))
        return self._awaited[key]

    def _takes_places(self, wish: Wish, pod: Pod) -> bool:
        """Whether there is room for its copies now, which is then not offered to other pods."""
        needs = requests_of(pod.spec)
        key = wish._replace(copies=1), constraints_of(pod), tuple(needs.items())
        if key not in self._places:
            self._places[key] = 0
            for name in self._open_to(wish, pod):
                node = self._cache.node(name)
                assert node
                room = offered(node.status.allocatable)
                for each in self._cache.on.get(name, {}).values():
                    room.subtract(each.amounts or requests_of(each.pod.spec))
                most = max(0, min(room[kind] // n for kind, n in needs.items() if n))
                self._places[key] += self._rules.places(wish, name, most)
                if self._places[key] >= max(_MOST_PLACES, wish.copies):
                    break
        if has_room := self._places[key] >= wish.copies:
            self._places[key] -= wish.copies
        return has_room

    def _open_to(self, wish: Wish, pod: Pod) -> Iterator[str]:
        cache, own = self._cache, constraints_of(pod)
        own = replace(own, mutual=tuple(term for term in own.near if cache.selects(term, pod)))
        repelled = frozenset(term for term in cache.repellers if cache.selects(term, pod))
        barred = self._predicates.node_constraint(own, repelled).barred
        for name in self._rules.survey(wish.asks).nodes[wish.footprint]:
            node = cache.node(name)
            is_open = node and node.is_ready and not node.spec.unschedulable
            if node and is_open and name not in barred and not self._rules.unsuited(node, wish):
                yield name

    def _held_by(self, pod: Pod) -> Iterator[Device]:
        """The devices of a pod that runs, less those that count for another or an outsider has."""
        node = pod.spec.node_name
        booked, counted = self._usage.on(node).booked, self._cache.devices.on(node).counted
        keys = filter(None, dict.fromkeys(claims_of(pod).values()))
        for claim in filter(None, map(self._cache.resource_claims.items.get, keys)):
            if self._usage.is_for_guests(claim):
                yield from (counted[d] for d in claim.held if d in counted and d not in booked)

    def gpus_of(self, pod: Pod) -> tuple[int, ...]:
        """The numbers of the GPUs that are to count for a pod that runs."""
        index_of = self._cache.devices.on(pod.spec.node_name).index_of
        return tuple(sorted(index_of[each.id] for each in self._held_by(pod) if each.kind == GPU))

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        if not (pod and pod.spec.resource_claims and pod.spec.scheduler_name == SCHEDULER):
            return
        uid = pod.uid
        is_bound = [bool(each and each.is_live and each.spec.node_name) for each in (old, new)]
        if is_bound[0] != is_bound[1] and (family := family_of(pod)).convention != ALONE:
            self._moved.add(family)
        if was := self._pending.pop(uid, None):
            for key in set(filter(None, claims_of(was).values())):
                self._naming[key].discard(uid)
                if not self._naming[key]:
                    del self._naming[key]
        if new and new.is_pending:
            self._pending[uid] = new
            for key in filter(None, claims_of(new).values()):
                self._naming.setdefault(key, set()).add(uid)
            if was and claims_of(was) != claims_of(new):
                self._changed.add(uid)
        else:
            self._flexible.discard(uid)

    def _claim_changed(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        for claim in filter(None, (old, new)):
            self._changed.update(self._naming.get(claim.key, ()))

    def _all_changed(self, *_: object) -> None:
        self._changed.update(self._pending)


def _no_claim(message: str) -> RefusedError:
    return RefusedError(Reason("no_claim", message))
