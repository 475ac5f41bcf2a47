"""Where a pod's volumes let it run, by the rules of kube-scheduler's four volume plugins."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from math import inf

from tidecell.backends.kubernetes.client.objects import Key, Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache, Resident
from tidecell.backends.kubernetes.placement.constraints import Constraints, with_mounts
from tidecell.backends.kubernetes.volumes.attachments import Attachments
from tidecell.backends.kubernetes.volumes.matching import Matcher, request_of
from tidecell.backends.kubernetes.volumes.mounts import NO_MOUNTS, Disk, Mounts, mounts_of
from tidecell.backends.kubernetes.volumes.objects import Claim, Volume
from tidecell.backends.kubernetes.volumes.topology import Nodes

_Bar = tuple[str, Iterable[str]]  # An obstacle, and the nodes that it rules out.


class VolumeRules:
    """What the cluster's claims, volumes and attachments allow each pod just now."""

    def __init__(self, cache: ClusterCache) -> None:
        self.matcher = Matcher(cache)
        self._cache = cache
        self._attachments = Attachments(cache)
        self._consumers: dict[Key, dict[str, Pod]] = {}  # Each claim's pending pods, by uid.
        self._changed: set[Key] = set()
        self._disks: dict[Disk, Counter[str]] = {}  # How many pods use each on each node.
        cache.on_mount = self._mounted
        cache.pods.listeners.append(self._pod_changed)
        cache.claims.listeners.append(self._claim_changed)
        cache.volumes.listeners.append(self._volume_changed)
        cache.storage_classes.listeners.append(lambda *_: self._changed.update(self._consumers))

    def unready(self, mounts: Mounts) -> str | None:
        """What keeps a pod off every node until something else has dealt with one of its claims."""
        for key in mounts.claims:
            if state := self._unready(key, mounts):
                return f"its volume claim {key[1]}, which {state}"
        return None

    def unbound(self, mounts: Mounts) -> list[Claim]:
        """Its claims that wait for their first consumer."""
        claims = filter(None, map(self._cache.claims.items.get, mounts.claims))
        return [claim for claim in claims if self._cache.awaits_consumer(claim)]

    def barred(self, mounts: Mounts) -> dict[str, str]:
        """For each node that a pod's volumes rule out, why."""
        found: dict[str, str] = {}
        for why, nodes in reversed(list(self._bars(mounts))):
            found |= dict.fromkeys(nodes, why)
        return found

    def before(self, resident: Resident) -> str | None:
        """What keeps a pod that is on its way from its node. Its claims' choices are renewed."""
        mounts, node = resident.constraints.siting.mounts, resident.node
        if unready := self.unready(mounts):
            return f"{unready},"
        self.matcher.assume(unbound := self.unbound(mounts), node)
        for claim in unbound:
            if claim.key not in self.matcher.assumed:
                return _lack_of(claim)
        bars = (*self._out_of_reach(mounts), *self._disks_in_use(mounts, resident))
        if why := next((why for why, nodes in bars if node in nodes), None):
            return why
        driver = self._attachments.exceeded_by(resident)
        return driver and _limit_of(driver)

    def quotas(self, mounts: Mounts) -> dict[str, int]:
        """For the nodes that have volumes for only some of a gang's pods like this, how many."""
        found: dict[str, int] = {}
        for counts in self._quotas(mounts) if mounts.gang_size > 1 else ():
            for node, count in counts.items():
                if count < found.get(node, mounts.gang_size):
                    found[node] = max(1, int(count))  # Where not even one fits, it is barred.
        return found

    def is_tied(self, mounts: Mounts) -> bool:
        """Whether placing such a pod may leave less for the next."""
        if any(map(self._cache.is_sole, mounts.claims)):
            return True
        drivers = self._attachments.needed_by(mounts)
        is_counted = any(map(self._attachments.limits.get, drivers))
        return bool(is_counted or mounts.disks or self.unbound(mounts))

    def basis_of(self, mounts: Mounts) -> Iterator[object]:
        """What the cache says is touched whenever the answers for these may have changed."""
        yield from mounts.claims
        yield from (disk.name for disk in mounts.disks)
        yield from (("driver", driver) for driver in self._attachments.needed_by(mounts))
        for claim in filter(None, map(self._cache.claims.items.get, mounts.claims)):
            name = claim.spec.volume_name
            yield ("volume", name) if name else ("class", claim.class_name)

    def sharers(self, mounts: Mounts) -> Iterator[Pod]:
        """The pending pods that will have to run wherever this one gets its volumes."""
        for claim in self.unbound(mounts):
            if claim.is_for_one_node and self.is_shared(claim.key):
                yield from self._consumers.get(claim.key, {}).values()

    def is_shared(self, claim: Key) -> bool:
        """A claim with no pending pod is for one of Tidecell's own workloads, and all its pods."""
        return len(self._consumers.get(claim, ())) != 1

    def is_contested(self, claim: Key) -> bool:
        """Whether several pods want a claim that only one may use."""
        return self._cache.is_sole(claim) and self.is_shared(claim)

    def are_alike(self, pods: Iterable[Pod]) -> bool:
        """Whether their claims still let them take each other's place."""
        return len({self._kinds_in(pod) for pod in pods}) <= 1

    def likeness(self, pod: Pod, constraints: Constraints) -> Hashable:
        """It is equal for pods that differ only in the names of their own claims."""
        if not (mounts := constraints.siting.mounts):
            return constraints
        return with_mounts(constraints, NO_MOUNTS), mounts.disks, self._kinds_in(pod)

    def changed_pods(self) -> list[Pod]:
        """The pending pods whose claims have changed since this was last asked."""
        changed, self._changed = self._changed, set()
        return [pod for key in changed for pod in self._consumers.get(key, {}).values()]

    def _unready(self, key: Key, mounts: Mounts) -> str | None:
        if not (claim := self._cache.claims.items.get(key)):
            return "has yet to be made" if key in mounts.ephemeral else "does not exist"
        owners = (each.uid for each in claim.metadata.owner_references if each.controller)
        if claim.metadata.deletion_timestamp:
            return "is being deleted"
        if key in mounts.ephemeral and mounts.owner not in owners:
            return "was not made for this pod"
        if claim.status.phase == "Lost":
            return "has lost its volume"
        if self._volume_of(key) or self._cache.awaits_consumer(claim):
            return None
        name = "" if claim.spec.volume_name else claim.class_name
        if name and ("", name) not in self._cache.storage_classes.items:
            return f"is not bound, and whose storage class {name} does not exist"
        return "is not bound"

    def _volume_of(self, key: Key) -> Volume | None:
        claim = self._cache.claims.items.get(key)
        name = claim.spec.volume_name if claim and claim.is_bound else ""
        return self._cache.volumes.items.get(("", name))

    def _bars(self, mounts: Mounts) -> Iterator[_Bar]:
        if unready := self.unready(mounts):
            yield f"{unready},", self.matcher.topology.everywhere
            return
        yield from self._out_of_reach(mounts)
        yield from self._unsupplied(self.unbound(mounts))
        yield from self._disks_in_use(mounts, None)
        for driver, names in self._attachments.needed_by(mounts).items():
            spare = self._attachments.spare(driver, names, below=0)
            yield _limit_of(driver), [node for node, count in spare.items() if count < 0]

    def _out_of_reach(self, mounts: Mounts) -> Iterator[tuple[str, Nodes]]:
        topology = self.matcher.topology
        for key in mounts.claims:
            if volume := self._volume_of(key):
                nodes = topology.everywhere - topology.of_volume(volume)
                yield f"the node affinity of its volume {key[1]}", nodes

    def _unsupplied(self, claims: list[Claim]) -> Iterator[_Bar]:
        matcher, everywhere = self.matcher, self.matcher.topology.everywhere
        free, scarce = [], set[str]()
        for claim in claims:
            if choice := matcher.assumed.get(claim.key):
                # Pods that may be on many nodes wait to see which of them the volume reaches.
                follows = claim.is_for_one_node or not self.is_shared(claim.key)
                why = f"its volume claim {claim.key[1]}, which is being bound for {choice.node},"
                yield why, everywhere - {choice.node} if follows else everywhere
                continue
            supply = matcher.supply(claim)
            lacking = everywhere.difference(supply.new, supply.existing)
            avoided = lacking.intersection(matcher.avoided.get(claim.key, ()))
            yield f"a failure to provision its claim {claim.key[1]}", avoided
            yield _lack_of(claim), lacking
            free.append(claim)
            if claims[1:]:
                scarce.update(n for n, count in supply.existing.items() if count < len(claims))
        if free[1:]:
            short = [node for node in scarce if len(matcher.choose(free, node)) < len(free)]
            yield "the lack of a volume for each of its claims", short

    def _disks_in_use(self, mounts: Mounts, itself: Resident | None) -> Iterator[_Bar]:
        for disk in mounts.disks:
            for is_shareable in {False, not disk.is_shareable}:
                other = disk._replace(is_shareable=is_shareable)
                own = Counter([itself.node] * mounts.disks.count(other) if itself else ())
                yield f"another pod's use of the {disk.name}", self._disks.get(other, own) - own

    def _quotas(self, mounts: Mounts) -> Iterator[dict[str, float]]:
        if not all(disk.is_shareable for disk in mounts.disks):
            yield dict.fromkeys(self.matcher.topology.everywhere, 1)
        own = Mounts(tuple(key for key in mounts.claims if not self.is_shared(key)))
        needed = self._attachments.needed_by(mounts)
        for driver, names in self._attachments.needed_by(own).items():
            spare = self._attachments.spare(driver, needed[driver], len(names) * mounts.gang_size)
            yield {node: 1 + count // len(names) for node, count in spare.items()}
        claims = [claim for claim in self.unbound(own) if not claim.selected_node]
        alike = Counter((claim.class_name, request_of(claim)) for claim in claims)
        for claim in claims:
            supply, each = self.matcher.supply(claim), alike[claim.class_name, request_of(claim)]
            nodes = (n for n in {*supply.existing, *supply.new} if supply.new.get(n) != inf)
            if not self.matcher.reserved_for(claim):
                yield {n: (supply.existing[n] + supply.new.get(n, 0)) // each for n in nodes}

    def _kinds_in(self, pod: Pod) -> Hashable:
        mounts = mounts_of(pod)
        # Pods that wait for their claims are alike in that they can run nowhere.
        return None if self.unready(mounts) else tuple(self._kind_of(k, pod) for k in mounts.claims)

    def _kind_of(self, key: Key, pod: Pod) -> Hashable:
        cache = self._cache
        claim = cache.claims.items[key]
        is_in_use = cache.is_sole(key) and key in cache.users and not cache.resident(pod.uid)
        if is_in_use or self.is_shared(key):
            return key
        if volume := self._volume_of(key):
            return volume.driver, self.matcher.topology.of_volume(volume)
        if self.matcher.reserved_for(claim):
            return key
        avoided = frozenset(self.matcher.avoided.get(key, ()))
        return claim.class_name, request_of(claim), claim.selected_node, avoided

    def _mounted(self, resident: Resident, change: int) -> None:
        mounts, node = resident.constraints.siting.mounts, resident.node
        for disk in mounts.disks:
            self._cache.touched.add(disk.name)
            if where := self._disks.pop(disk, Counter()) + Counter({node: change}):
                self._disks[disk] = where
        if change > 0 and not resident.amounts:
            self.matcher.assume(self.unbound(mounts), node)
        for key in mounts.claims if change < 0 else ():
            self.matcher.release(key)
        self._attachments.recount([node])

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        is_pending = bool(new and new.is_pending)
        if not (pod and pod.spec.volumes) or is_pending == bool(old and old.is_pending):
            return
        for key in mounts_of(pod).claims:
            self._consumers.setdefault(key, {})[pod.uid] = pod
            if not is_pending:
                del self._consumers[key][pod.uid]
                if not self._consumers[key]:
                    del self._consumers[key]
            claim = self._cache.claims.items.get(key)
            if claim and not claim.is_bound:
                self._cache.touched.add(key)
                self._changed.add(key)

    def _claim_changed(self, old: Claim | None, new: Claim | None) -> None:
        if (claim := new or old) and claim.key in self._consumers:
            self._changed.add(claim.key)

    def _volume_changed(self, old: Volume | None, new: Volume | None) -> None:
        volume = new or old
        if volume and (holder := volume.spec.claim_ref) and holder.key in self._consumers:
            self._changed.add(holder.key)


def _lack_of(claim: Claim) -> str:
    name = claim.key[1]
    if claim.selected_node:
        return f"its volume claim {name}, which is being provisioned for {claim.selected_node},"
    return f"the lack of a free volume or of capacity in {claim.class_name} for its claim {name}"


def _limit_of(driver: str) -> str:
    return f"the limit on attached volumes of {driver}"
