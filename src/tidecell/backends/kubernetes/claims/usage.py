"""Who has each device, and which of those the core already counts.

A claim is *booked* if the core counts its devices for one of its pods. It is *leaving* if it is
only waiting to be released. Any other claim's devices are an outsider's.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tidecell.backends.kubernetes.claims.devices import GPU
from tidecell.backends.kubernetes.claims.objects import (
    FINALIZER,
    DeviceId,
    ResourceClaim,
    claims_of,
)
from tidecell.backends.kubernetes.client.amounts import Amounts
from tidecell.backends.kubernetes.client.objects import Key, Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.vocabulary import OWNER, SCHEDULER

DEVICES = "devices"  # What the cache says is touched when any device changes hands.


class Booking(NamedTuple):
    """What the core counts for one pod on one node."""

    amounts: Amounts
    gpus: tuple[int, ...] = ()
    firmness: tuple[int, ...] = ()  # The least is the likeliest to make way.


@dataclass(slots=True)
class NodeUsage:
    """The devices of one node that are not free."""

    booked: dict[DeviceId, tuple[Key, Booking]] = field(default_factory=dict)  # With the pod.
    leaving: set[DeviceId] = field(default_factory=set)
    outside: set[DeviceId] = field(default_factory=set)  # Missing devices too.
    unbooked: list[Key] = field(default_factory=list)  # The claims of outsiders.
    answers: dict[object, object] = field(default_factory=dict)  # What was worked out from this.

    def is_open(self, device: DeviceId) -> bool:
        """Whether it is free, or soon will be."""
        return device not in self.booked and device not in self.outside


class Usage:
    """Listeners get the name of each node where devices may have changed hands."""

    def __init__(self, cache: ClusterCache, identity: str) -> None:
        self.listeners: list[Callable[[str], None]] = []
        # Given a pod and a node.
        self.booking_of: Callable[[Key, str], Booking | None] = lambda *_: None
        self.holders: dict[DeviceId, set[Key]] = {}  # By the claims as they were last seen.
        self.promised: dict[DeviceId, tuple[Key, Key]] = {}  # To a claim and pod, but not yet seen.
        self._cache = cache
        self._identity = identity
        self._on: dict[str, NodeUsage] = {}
        cache.resource_claims.listeners.append(self._claim_changed)
        cache.pods.listeners.append(self._pod_changed)
        cache.devices.listeners.append(self.touch)

    def on(self, node: str) -> NodeUsage:
        if node not in self._on:
            self._on[node] = self._work_out(node)
        return self._on[node]

    def touch(self, node: str | None) -> None:
        """Something has changed there, or with None on any node."""
        self._cache.touched.add(DEVICES)
        every = (name for _, name in (self._cache.nodes.items if self._cache.slices.items else ()))
        for name in [node] if node else {*every, *self._on}:
            self._on.pop(name, None)
            for listener in self.listeners:
                listener(name)

    def rebooked(self, node: str) -> None:
        """The core counts other pods there than it did."""
        if node in self._on:
            self.touch(node)

    def touch_devices(self, devices: Iterable[DeviceId]) -> None:
        for node in self._cache.devices.nodes_of(devices):
            self.touch(node)

    def own_pod_of(self, claim: ResourceClaim) -> Key | None:
        """The pod of Tidecell's own that it was made for, which may not exist."""
        namespace, name = claim.key
        is_own = claim.metadata.annotations.get(OWNER) == self._identity
        return (namespace, name.rpartition(".")[2]) if is_own else None

    def users_of(self, claim: ResourceClaim) -> list[Pod | None]:
        """The pods that it is reserved for and that have not ended. None for what is no pod."""
        found: list[Pod | None] = []
        for each in claim.status.reserved_for:
            if (each.api_group, each.resource) != ("", "pods"):
                found.append(None)
            elif pod := self._cache.pod((claim.key[0], each.name), each.uid):
                found += [] if pod.is_finished else [pod]
        own = None if found else self.own_pod_of(claim)
        if own and (pod := self._cache.pods.items.get(own)):
            found += [] if pod.is_finished else [pod]
        return found

    def is_for_guests(self, claim: ResourceClaim) -> bool:
        """Whether only pods that Tidecell schedules use it, so that their eviction frees it."""
        return all(pod and pod.spec.scheduler_name == SCHEDULER for pod in self.users_of(claim))

    def is_leaving(self, claim: ResourceClaim) -> bool:
        """Whether it will be released unless Tidecell binds one of its pods."""
        is_reserved = bool(claim.status.reserved_for or self.own_pod_of(claim))
        is_unused = all(pod and is_ours_to_bind(pod) for pod in self.users_of(claim))
        return is_reserved and is_unused and FINALIZER in claim.metadata.finalizers

    def outside_on(self, node: str) -> tuple[Amounts, tuple[int, ...]]:
        """How many of each kind the core must leave to outsiders, and which of its GPUs."""
        devices, usage = self._cache.devices.on(node), self.on(node)
        amounts = Counter(devices.counted[d].kind for d in usage.outside if d in devices.counted)
        theirs = {devices.index_of[d] for d in usage.outside if d in devices.index_of}
        ours = {devices.index_of[d] for d in usage.booked if d in devices.index_of}
        # A pod may have had to take other GPUs than the core chose. Then the two stand for
        # each other, and an outsider on the core's choice is counted on the pod's real ones.
        swapped = (theirs | ours).difference(*(each.gpus for _, each in usage.booked.values()))
        return amounts, tuple(sorted(swapped if len(swapped) == amounts[GPU] else theirs))

    def _work_out(self, node: str) -> NodeUsage:
        devices, usage = self._cache.devices.on(node), NodeUsage()
        offered = {each.id: each.kind for each in devices.offered}
        held: dict[Key, dict[DeviceId, str]] = {}
        promised_to: dict[Key, Key] = {}
        for id_, kind in (offered | {i: each.kind for i, each in devices.counted.items()}).items():
            claims = [*self.holders.get(id_, ())]
            if id_ in self.promised:
                claim, promised_to[claim] = self.promised[id_]
                claims.append(claim)
            for key in claims:
                held.setdefault(key, {})[id_] = kind
        pods_of = {key: self._pods_of(key, promised_to.get(key)) for key in sorted(held)}
        left: dict[Key, Amounts] = {}
        # A pod's booking goes to its own claims before those that it shares.
        for key in sorted(pods_of, key=lambda each: len(pods_of[each])):
            needed = Counter(filter(None, held[key].values()))
            for pod in pods_of[key]:
                booking = self.booking_of(pod, node)
                if booking and needed <= left.setdefault(pod, booking.amounts):
                    left[pod] = left[pod] - needed
                    usage.booked |= dict.fromkeys(held[key], (pod, booking))
                    break
            else:
                stored = self._cache.resource_claims.items.get(key)
                is_leaving = key in promised_to or (stored and self.is_leaving(stored))
                (usage.leaving if is_leaving else usage.outside).update(held[key])
                usage.unbooked += [] if is_leaving else [key]
        usage.outside |= devices.counted.keys() - offered.keys() - usage.booked.keys()
        return usage

    def _pods_of(self, key: Key, promised_to: Key | None) -> list[Key]:
        claim = self._cache.resource_claims.items.get(key)
        if promised_to or not claim:
            return [promised_to] if promised_to else []
        own = self.own_pod_of(claim)
        return [own] if own else [p.key for p in self.users_of(claim) if p]

    def _claim_changed(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        if old:
            for device in set(old.held):
                self.holders[device].remove(old.key)
                if not self.holders[device]:
                    del self.holders[device]
        if new:
            for device in new.held:
                self.holders.setdefault(device, set()).add(new.key)
        self.touch_devices(each for claim in (old, new) if claim for each in claim.held)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        if not (pod and pod.spec.resource_claims):
            return
        if old and new and _bearing_of(old) == _bearing_of(new):
            return
        keys = filter(None, claims_of(pod).values())
        claims = filter(None, map(self._cache.resource_claims.items.get, keys))
        self.touch_devices(each for claim in claims for each in claim.held)


def is_ours_to_bind(pod: Pod) -> bool:
    return pod.spec.scheduler_name == SCHEDULER and not pod.spec.node_name


def _bearing_of(pod: Pod) -> object:
    return pod.is_finished, pod.spec.node_name, pod.status.resource_claim_statuses
