"""Choosing the zone, node pool or other topology domain of pods whose affinity ties them together.

The core can keep only a whole gang in a domain, and only in one of its levels. Any other set of
roles that must share a domain is given one here, and a node constraint keeps it there.
"""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf

from tidecell.backends.kubernetes.claims.cliques import ITS_RACK, TO_CHOOSE
from tidecell.backends.kubernetes.client.amounts import Amounts, offered, requests_of
from tidecell.backends.kubernetes.client.objects import Node, Pod, Requirement
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.external.guesses import never_yields
from tidecell.backends.kubernetes.external.register import Register
from tidecell.backends.kubernetes.placement.constraints import Candidate, Ties, ties_of, with_siting
from tidecell.backends.kubernetes.placement.predicates import Predicates
from tidecell.backends.kubernetes.vocabulary import CLIQUE
from tidecell.messages.records import WorkloadRecord
from tidecell.specs import Job

_PAUSE = 2.0  # Between choices for a gang that waits.
_SHARE_OF_TIME = 0.05  # The most that choosing may take from scheduling.
_MOST_TURNS = 32
_RESTS = 30  # After trying each domain, it stays so many pauses in the best, where cells are held.

_Choice = list[tuple[Requirement, ...]]  # For each role.


@dataclass(slots=True)
class _Role:
    needs: Amounts
    count: int
    nodes: list[Node]


@dataclass(slots=True)
class _Waiter:
    choice: _Choice
    tries: int = 0


class Domains:
    """The domains that have been chosen for each gang that waits."""

    def __init__(self, cache: ClusterCache, predicates: Predicates, register: Register) -> None:
        self._cache = cache
        self._predicates = predicates
        self._register = register
        self._waiters: dict[int, _Waiter] = {}
        self._next = 0.0

    @property
    def due(self) -> float:
        return self._next if self._waiters else inf

    def confined(self, record: WorkloadRecord, roles: list[Candidate]) -> list[Candidate]:
        """A guest's roles, each kept to its domains."""
        if record.starts or not roles or record.job.most_replicas == 1:
            return roles
        if record.id not in self._waiters:
            if not any(choice := self._choose(record, roles, 0)):
                return roles
            self._waiters[record.id] = _Waiter(choice)
        choice = self._waiters[record.id].choice
        return [
            with_siting(each, domains=own) for each, own in zip(roles, choice, strict=False)
        ] or roles

    def review(
        self, now: float, roles_of: Callable[[WorkloadRecord], list[Candidate]]
    ) -> list[int]:
        """Choose again for those that still wait. Returns those whose domains have changed."""
        if now < self.due:
            return []
        began, changed = time.monotonic(), []
        for id_, waiter in list(self._waiters.items()):
            record = self._register.records.get(id_)
            if not record or record.starts:
                del self._waiters[id_]
            elif not record.replicas and (roles := roles_of(record)):
                waiter.tries += 1
                if (choice := self._choose(record, roles, waiter.tries)) != waiter.choice:
                    waiter.choice = choice
                    changed.append(id_)
        self._next = now + max(_PAUSE, (time.monotonic() - began) / _SHARE_OF_TIME)
        return changed

    def is_too_large(self, job: Job, roles: list[Candidate]) -> bool:
        """Whether the nodes that suit a gang could take some of its pods, but never all."""
        return self._exceeds(job, roles, self._capacity)

    def is_crowded_out(self, record: WorkloadRecord, roles: list[Candidate]) -> bool:
        """Whether a gang is too large for what the pods that never make way for it leave."""

        def room_on(node: Node) -> Amounts:
            known = self._cache.configuration.nodes.get(node.metadata.name)
            if not (known and known.pool == record.pool):
                return Amounts()
            return self._free(node, lambda pod: never_yields(pod, record, self._register))

        return self._exceeds(record.job, roles, room_on)

    def _exceeds(
        self, job: Job, roles: list[Candidate], room_on: Callable[[Node], Amounts]
    ) -> bool:
        counts, cache, ties = _counts_in(job), self._cache, self._ties_in(job, roles)
        barred = [self._predicates.fixed(each.constraints.siting) for each in roles]
        if room_on == self._capacity and not (ties or any(barred)):
            return False  # The core can tell.
        spreads, sized = job.strategy == "strict_spread", []
        for each, count, unsuited in zip(roles, counts, barred, strict=True):
            needs, places = _needs_of(each), 0
            nodes = (n for n in cache.nodes.items.values() if n.metadata.name not in unsuited)
            sized.append(role := _Role(needs, count, []))
            for node in nodes:
                role.nodes.append(node)
                places += min(1 if spreads else count, _places(needs, room_on(node)))
                if places >= count and not ties:
                    break
            if places < count:
                return places > 0
        choice = _assign(sized, ties, spreads, self._capacity, self._capacity, lambda _: 0)
        return any(not domain.values for own in choice for domain in own)

    def _choose(self, record: WorkloadRecord, roles: list[Candidate], tries: int) -> _Choice:
        counts = _counts_in(record.job)
        if not (ties := self._ties_in(record.job, roles, self._cache.levels.by_label)):
            return []
        sized = [
            _Role(_needs_of(each), count, list(self._open_to(each, record.pool)))
            for each, count in zip(roles, counts, strict=True)
        ]

        def turn(options: int) -> int:
            """Only the core knows whom it may evict and whose cells are where, so each is tried."""
            step = tries % (min(options, _MOST_TURNS) + _RESTS)
            return step if step < options else 0

        spreads = record.job.strategy == "strict_spread"
        return _assign(sized, ties, spreads, self._capacity, self._free, turn)

    def _ties_in(
        self, job: Job, roles: list[Candidate], levels: Collection[str] = ()
    ) -> list[Ties]:
        # Its nodes may have been labelled otherwise when its job was made.
        unsettled = (TO_CHOOSE,) if job.within else (TO_CHOOSE, ITS_RACK)
        wishes = (each.constraints.siting.devices for each in roles)
        linked = [i for i, wish in enumerate(wishes) if wish and wish.clique in unsettled]
        gang = list(zip(roles, _counts_in(job), strict=True))
        ties = ties_of(gang, self._cache.selects, () if linked else levels)
        return [*ties, Ties(CLIQUE, [linked], set())] if linked else ties

    def _open_to(self, role: Candidate, pool: str) -> Iterator[Node]:
        cache = self._cache
        selected_by = frozenset(term for term in cache.repellers if cache.selects(term, role.pod))
        barred = self._predicates.node_constraint(role.constraints, selected_by).barred
        for name, known in cache.configuration.nodes.items():
            node = cache.node(name)
            is_open = node and node.is_ready and not node.spec.unschedulable
            if node and is_open and known.pool == pool and name not in barred:
                yield node

    def _free(self, node: Node, counts: Callable[[Pod], bool] = lambda _: True) -> Amounts:
        name, room = node.metadata.name, self._capacity(node)
        for each in self._cache.on.get(name, {}).values():
            if counts(each.pod):
                room.subtract(each.amounts or requests_of(each.pod.spec))
        if devices := self._cache.devices.on(name).counted:
            usage, pods = self._predicates.claims.usage.on(name), self._cache.pods.items
            kept = (
                d for d, (key, _) in usage.booked.items() if key not in pods or counts(pods[key])
            )
            room.subtract(devices[d].kind for d in (*kept, *usage.outside) if d in devices)
        return room

    def _capacity(self, node: Node) -> Amounts:
        room = offered(node.status.allocatable)
        room.update(self._cache.devices.on(node.metadata.name).amounts)
        return room


def _assign(
    roles: list[_Role],
    ties: Sequence[Ties],
    spreads: bool,
    capacity: Callable[[Node], Amounts],
    free: Callable[[Node], Amounts],
    turn: Callable[[int], int],
) -> _Choice:
    """The smallest domain with room for each set, or else the emptiest that could hold it."""
    choice: _Choice = [() for _ in roles]
    nodes = {node.metadata.name: node for role in roles for node in role.nodes}
    # The coarsest key comes first, so that a finer one chooses within it.
    for key, sets, apart in sorted(ties, key=lambda t: len(_by_domain(t.key, [*nodes.values()]))):
        bare = {name: capacity(node) for name, node in nodes.items()}
        room = {name: free(node) for name, node in nodes.items()}
        given: dict[int, str] = {}
        for members in sorted(sets, key=lambda own: -sum(roles[i].count for i in own)):
            taken = {given[other] for i in members for other in given if (i, other) in apart}
            within = {i: _by_domain(key, roles[i].nodes) for i in members}
            options = []
            for domain in set.intersection(*map(set, within.values())) - taken:
                there = [replace(roles[i], nodes=within[i][domain]) for i in members]
                if _packed(there, bare, spreads) is not None:
                    places = sum(
                        _places(there[0].needs, room[n.metadata.name]) for n in there[0].nodes
                    )
                    is_full = _packed(there, room, spreads) is None
                    options.append((is_full, -places if is_full else places, domain, there))
            values: tuple[str, ...] = ()
            if options:
                *_, domain, there = sorted(options, key=lambda o: o[:3])[turn(len(options))]
                bare |= _packed(there, bare, spreads) or {}
                room |= _packed(there, room, spreads) or {}
                values = (domain,)
                for i, role in zip(members, there, strict=True):
                    given[i], roles[i] = domain, role
            for i in members:
                choice[i] += (Requirement(key, "In", values),)
    return choice


def _packed(
    roles: list[_Role], room: dict[str, Amounts], spreads: bool
) -> dict[str, Amounts] | None:
    """What they would leave on the nodes that they take, or None if they do not fit."""
    left: dict[str, Amounts] = {}
    for role in sorted(roles, key=lambda each: (-each.needs["gpu"], -each.needs["cpu"])):
        short = role.count
        for name in (node.metadata.name for node in role.nodes):
            has = left.get(name, room[name])
            if count := min(
                short, _places(role.needs, has), name not in left if spreads else short
            ):
                left[name] = Amounts({k: v - count * role.needs[k] for k, v in has.items()})
                short -= count
        if short:
            return None
    return left


def _places(needs: Amounts, room: Amounts) -> int:
    return max(0, int(min(room[name] // amount for name, amount in needs.items() if amount)))


def _needs_of(role: Candidate) -> Amounts:
    needs, wish = requests_of(role.pod.spec), role.constraints.siting.devices
    needs.update(dict(wish.footprint) if wish else {})
    return needs


def _by_domain(key: str, nodes: list[Node]) -> dict[str, list[Node]]:
    found: dict[str, list[Node]] = {}
    for node in nodes:
        if key in node.metadata.labels:
            found.setdefault(node.metadata.labels[key], []).append(node)
    return found


def _counts_in(job: Job) -> list[int]:
    return [role.replicas.low for role in job.all_roles().values()]
