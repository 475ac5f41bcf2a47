"""How many more volumes each node's CSI drivers can attach."""

from collections.abc import Iterable, Iterator

from tidecell.backends.kubernetes.client.objects import Key
from tidecell.backends.kubernetes.cluster.cache import ClusterCache, Resident
from tidecell.backends.kubernetes.volumes.mounts import Mounts
from tidecell.backends.kubernetes.volumes.objects import Attachment, Claim, CsiNode, Volume

Attached = dict[str, set[str | Key]]  # By driver: volumes and disks, and claims that have neither.


class Attachments:
    """The volumes that are attached to each node, or soon will be.

    It marks `("driver", NAME)` as touched in the cache when an answer may change.
    """

    def __init__(self, cache: ClusterCache) -> None:
        self.limits: dict[str, dict[str, int]] = {}  # By driver, and then by node.
        self._cache = cache
        # Changes on a node with more room than this matter to no node constraint.
        self._most_asked = 0
        self._objects: dict[str, dict[str, Attachment]] = {}  # By node, and then by name.
        self._attached: dict[str, Attached] = {}  # By node, for those with a limit.
        cache.csi_nodes.listeners.append(self._limits_changed)
        cache.attachments.listeners.append(self._attachment_changed)
        cache.claims.listeners.append(self._claim_changed)
        cache.volumes.listeners.append(self._volume_changed)
        cache.storage_classes.listeners.append(lambda *_: self.recount(list(self._attached)))

    def needed_by(self, mounts: Mounts) -> Attached:
        found: Attached = {}
        for driver, name in self._volumes_of(mounts):
            if driver:
                found.setdefault(driver, set()).add(name)
        return found

    def spare(self, driver: str, names: set[str | Key], below: int) -> dict[str, int]:
        """For the nodes that would have room for fewer than `below` more beside these, how many.

        It is negative where these do not fit.
        """
        self._most_asked = max(self._most_asked, len(names) + below)
        found = {}
        for node, limit in self.limits.get(driver, {}).items():
            there = self._attached[node].get(driver, ())
            if limit - len(there) - len(names) < below:
                found[node] = _spare(limit, set(there), names)
        return found

    def exceeded_by(self, resident: Resident) -> str | None:
        """The driver whose limit a pod that is on its way would exceed."""
        needed, node = self.needed_by(resident.constraints.siting.mounts), resident.node
        for driver, names in needed.items():
            if (limit := self.limits.get(driver, {}).get(node)) is not None:
                there = self._count(node, without=resident).get(driver, set())
                if _spare(limit, there, names) < 0:
                    return driver
        return None

    def recount(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            if (old := self._attached.get(node)) is None:
                continue
            new = self._attached[node] = self._count(node)
            for driver in old.keys() | new.keys():
                before, after = old.get(driver, set()), new.get(driver, set())
                limit = self.limits.get(driver, {}).get(node)
                if before == after or limit is None:
                    continue
                if limit - max(len(before), len(after)) < self._most_asked:
                    self._cache.touched.add(("driver", driver))

    def _count(self, node: str, without: Resident | None = None) -> Attached:
        found: Attached = {}
        for resident in self._cache.on.get(node, {}).values():
            if (mounts := resident.constraints.siting.mounts) and resident is not without:
                for driver, names in self.needed_by(mounts).items():
                    found.setdefault(driver, set()).update(names)
        # A volume stays attached for a while after its pod has gone.
        for spec in (each.spec for each in self._objects.get(node, {}).values()):
            if name := spec.source.persistent_volume_name:
                found.setdefault(spec.attacher, set()).add(name)
        return found

    def _volumes_of(self, mounts: Mounts) -> Iterator[tuple[str, str | Key]]:
        cache = self._cache
        for claim in filter(None, map(cache.claims.items.get, mounts.claims)):
            if volume := cache.volumes.items.get(("", claim.spec.volume_name)):
                yield volume.driver, volume.metadata.name
            elif storage_class := cache.storage_classes.items.get(("", claim.class_name)):
                yield storage_class.driver, claim.key
        yield from ((disk.driver, disk.name) for disk in mounts.disks)

    def _limits_changed(self, old: CsiNode | None, new: CsiNode | None) -> None:
        either = new or old
        assert either
        node, limits = either.metadata.name, new.limits if new else {}
        for driver in {*(old.limits if old else ()), *limits}:
            self._cache.touched.add(("driver", driver))
            self.limits.setdefault(driver, {}).pop(node, None)
            if driver in limits:
                self.limits[driver][node] = limits[driver]
        self._attached.pop(node, None)
        if limits:
            self._attached[node] = self._count(node)

    def _attachment_changed(self, old: Attachment | None, new: Attachment | None) -> None:
        either = new or old
        assert either
        name, node = either.metadata.name, either.spec.node_name
        self._objects.setdefault(node, {})[name] = either
        if not new:
            del self._objects[node][name]
            if not self._objects[node]:
                del self._objects[node]
        self.recount([node])

    def _claim_changed(self, old: Claim | None, new: Claim | None) -> None:
        if claim := new or old:
            self.recount(self._cache.users.get(claim.key, ()))

    def _volume_changed(self, old: Volume | None, new: Volume | None) -> None:
        if (volume := new or old) and (holder := volume.spec.claim_ref):
            self.recount(self._cache.users.get(holder.key, ()))


def _spare(limit: int, there: set[str | Key], names: set[str | Key]) -> int:
    """A pod whose volumes are all attached already fits even a node that is over its limit."""
    spare = limit - len(there | names)
    return max(0, spare) if names <= there else spare
