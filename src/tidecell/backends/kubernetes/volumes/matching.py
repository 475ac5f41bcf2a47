"""Choosing a volume, or a node to provision one for, for claims that wait for a first consumer."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

from tidecell.backends.kubernetes.client.objects import Key
from tidecell.backends.kubernetes.client.selectors import matches, selector_of
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.volumes.objects import (
    Claim,
    StorageCapacity,
    StorageClass,
    Volume,
    bytes_in,
)
from tidecell.backends.kubernetes.volumes.topology import Nodes, VolumeTopology


class Choice(NamedTuple):
    """What a claim is to get, and the node that this was chosen for."""

    node: str
    volume: str = ""  # Empty if one is to be provisioned.


@dataclass(slots=True)
class Supply:
    """What there is for a claim on each node."""

    volumes: list[Volume]  # Those that suit it and are free, smallest first.
    existing: Counter[str]  # How many of them each node reaches.
    new: dict[str, float]  # How many could be provisioned, for the nodes where one could.


class Matcher:
    """A choice is assumed as soon as its pod has a place, so that no other claim gets the volume.

    It marks a claim's key, or `("class", NAME)`, as touched in the cache when answers may change.
    """

    def __init__(self, cache: ClusterCache) -> None:
        self.topology = VolumeTopology(cache)
        self.assumed: dict[Key, Choice] = {}
        self.pinned = Counter[Key]()  # Their choices are being written, and so must not change.
        self.avoided: dict[Key, set[str]] = {}  # The nodes where provisioning has just failed.
        self._cache = cache
        self._taken: dict[str, Key] = {}  # The claim that each volume is assumed for.
        self._free: dict[str, dict[str, Volume]] = {}  # By class, and then by name.
        self._reserved: dict[Key, dict[str, Volume]] = {}  # By the claim that they name.
        self._supplies: dict[str, dict[Hashable, Supply]] = {}  # By class, and then by request.
        self.topology.on_change = self._supplies.clear
        cache.claims.listeners.append(self._claim_changed)
        cache.volumes.listeners.append(self._volume_changed)
        cache.storage_classes.listeners.append(self._class_changed)
        cache.capacities.listeners.append(self._capacity_changed)
        cache.csi_drivers.listeners.append(self._driver_changed)

    def reserved_for(self, claim: Claim) -> Volume | None:
        """The controller binds a claim to a volume that names it, whatever else there is."""
        named = self._reserved.get(claim.key, {}).values()
        return next((v for v in named if v.is_reserved_for(claim) and _suits(v, claim)), None)

    def supply(self, claim: Claim) -> Supply:
        """It leaves out the volumes that are assumed for any claim."""
        if own := self.reserved_for(claim):
            return self._supply_of([own], {})
        if node := claim.selected_node:
            return self._supply_of([], {node: 1})
        known = self._supplies.setdefault(claim.class_name, {})
        if not (supply := known.get(request := request_of(claim))):
            free = self._free.get(claim.class_name, {}).items()
            volumes = [v for name, v in free if name not in self._taken and _matches(v, claim)]
            supply = known[request] = self._supply_of(volumes, self._provisionable(claim))
        if avoided := self.avoided.get(claim.key):
            new = {node: count for node, count in supply.new.items() if node not in avoided}
            return Supply(supply.volumes, supply.existing, new)
        return supply

    def choose(self, claims: Iterable[Claim], node: str) -> dict[Key, Choice]:
        """For those of a pod's claims that can have a volume on the node."""
        chosen: dict[Key, Choice] = {}
        for claim in sorted(claims, key=lambda claim: claim.size):
            supply = self.supply(claim)
            if volume := self._best(claim, supply, node, {c.volume for c in chosen.values()}):
                chosen[claim.key] = Choice(node, volume)
            elif node in supply.new:
                chosen[claim.key] = Choice(node)
        return chosen

    def assume(self, claims: Iterable[Claim], node: str) -> None:
        """Choose anew for a pod that is on its way to the node."""
        claims = [claim for claim in claims if not self.pinned[claim.key]]
        chosen = self.choose(claims, node)
        for key in (claim.key for claim in claims):
            old, users = self.assumed.get(key), self._cache.users.get(key, ())
            is_anothers = old and old.node != node and old.node in users
            if key in chosen or not is_anothers:
                self._set(key, chosen.get(key))

    def release(self, key: Key) -> None:
        """Forget the claim's choice, unless a pod still counts on it."""
        if not (self.pinned[key] or key in self._cache.users):
            self.pinned.pop(key, None)
            self._set(key, None)

    def avoid(self, key: Key, node: str) -> None:
        self.avoided.setdefault(key, set()).add(node)
        self._set(key, None)

    def allow(self, key: Key, node: str) -> None:
        if rest := self.avoided.pop(key, set()) - {node}:
            self.avoided[key] = rest
        self._cache.touched.add(key)

    def _best(self, claim: Claim, supply: Supply, node: str, used: set[str]) -> str | None:
        """The smallest volume, of those that all the claim's pods reach if there are any."""
        volumes, reach = supply.volumes if supply.existing[node] else [], self.topology.of_volume
        own = self.assumed.get(claim.key)
        kept = self._cache.volumes.items.get(("", own.volume)) if own else None
        if kept and kept.is_free and not (claim.selected_node or self.reserved_for(claim)):
            volumes = sorted([kept, *volumes], key=lambda volume: volume.size)
        users = self._cache.users.get(claim.key, Counter()).keys()
        for nodes in ({node, *users}, {node}):
            for volume in volumes:
                if volume.metadata.name not in used and nodes <= reach(volume):
                    return volume.metadata.name
        return None

    def _supply_of(self, volumes: list[Volume], new: dict[str, float]) -> Supply:
        existing = Counter[str]()
        for nodes, count in Counter[Nodes](map(self.topology.of_volume, volumes)).items():
            existing.update(dict.fromkeys(nodes, count))
        return Supply(sorted(volumes, key=lambda v: (v.size, v.key)), existing, new)

    def _provisionable(self, claim: Claim) -> dict[str, float]:
        cache, size = self._cache, claim.size
        storage_class = cache.storage_classes.items.get(("", claim.class_name))
        if not (storage_class and storage_class.can_provision):
            return {}
        allowed = self.topology.of_class(storage_class)
        driver = cache.csi_drivers.items.get(("", storage_class.provisioner))
        if not (driver and driver.spec.storage_capacity and size):
            return dict.fromkeys(allowed, inf)
        found: dict[str, float] = {}
        for each in cache.capacities.items.values():
            largest = (
                each.capacity if each.maximum_volume_size is None else each.maximum_volume_size
            )
            if each.storage_class_name == claim.class_name and bytes_in(largest) >= size:
                count = inf if each.capacity is None else max(1, bytes_in(each.capacity) // size)
                for node in self.topology.of_capacity(each) & allowed:
                    found[node] = found.get(node, 0) + count
        return found

    def _set(self, key: Key, new: Choice | None) -> None:
        if (old := self.assumed.get(key)) == new:
            return
        if old:
            del self.assumed[key]
            self._taken.pop(old.volume, None)
        if new:
            self.assumed[key] = new
            if new.volume:
                self._taken[new.volume] = key
        self._cache.touched.add(key)
        for choice in filter(None, (old, new)):
            if volume := self._cache.volumes.items.get(("", choice.volume)):
                self._outdate(volume.class_name)

    def _outdate(self, class_name: str) -> None:
        self._supplies.pop(class_name, None)
        self._cache.touched.add(("class", class_name))

    def _claim_changed(self, old: Claim | None, new: Claim | None) -> None:
        claim = new or old
        assert claim
        self._cache.touched.add(claim.key)
        choice = self.assumed.get(claim.key)
        # A volume stays taken while its claim is seen to be bound before it is.
        if choice and not (new and new.spec.volume_name in ("", choice.volume)):
            self._set(claim.key, None)

    def _volume_changed(self, old: Volume | None, new: Volume | None) -> None:
        for volume in filter(None, (old, new)):
            name, holder = volume.metadata.name, volume.spec.claim_ref
            self._cache.touched.add(("volume", name))
            if holder:
                self._cache.touched.add(holder.key)
                _file(self._reserved, holder.key, name, new if volume is new else None)
            elif volume.is_free:
                _file(self._free, volume.class_name, name, new if volume is new else None)
                self._outdate(volume.class_name)

    def _class_changed(self, *classes: StorageClass | None) -> None:
        for each in filter(None, classes):
            self._outdate(each.metadata.name)

    def _capacity_changed(self, *capacities: StorageCapacity | None) -> None:
        for each in filter(None, capacities):
            self._outdate(each.storage_class_name)

    def _driver_changed(self, *_: object) -> None:
        self._class_changed(*self._cache.storage_classes.items.values())


def request_of(claim: Claim) -> Hashable:
    """Claims of one class with equal requests can take the same volumes."""
    spec = claim.spec
    kind = spec.access_modes, spec.volume_mode, spec.volume_attributes_class_name
    return claim.size, kind, selector_of(spec.selector)


def _suits(volume: Volume, claim: Claim) -> bool:
    has, asks = volume.spec, claim.spec
    return (
        volume.size >= claim.size
        and not volume.metadata.deletion_timestamp
        and has.volume_mode == asks.volume_mode
        and has.volume_attributes_class_name == asks.volume_attributes_class_name
        and set(has.access_modes) >= set(asks.access_modes)
    )


def _matches(volume: Volume, claim: Claim) -> bool:
    selector = selector_of(claim.spec.selector) or ()
    return _suits(volume, claim) and matches(selector, volume.metadata.labels)


def _file(
    table: dict[Any, dict[str, Volume]], key: Hashable, name: str, volume: Volume | None
) -> None:
    if volume:
        table.setdefault(key, {})[name] = volume
    elif table.get(key, {}).pop(name, None) and not table[key]:
        del table[key]
