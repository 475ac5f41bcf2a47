"""The cluster as last seen, with the pods that are on their way to a node counted as there."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from tidecell.backends.kubernetes.claims import objects as dra
from tidecell.backends.kubernetes.claims.catalogue import Catalogue
from tidecell.backends.kubernetes.client import objects
from tidecell.backends.kubernetes.client.amounts import Amounts
from tidecell.backends.kubernetes.client.api import Api
from tidecell.backends.kubernetes.client.informer import Informer
from tidecell.backends.kubernetes.client.objects import Key, Node, Pod
from tidecell.backends.kubernetes.client.selectors import Term, WeightedTerm
from tidecell.backends.kubernetes.cluster.census import Census, Where, add_to
from tidecell.backends.kubernetes.cluster.resizes import held_by, reported_of
from tidecell.backends.kubernetes.placement.constraints import Constraints, constraints_of
from tidecell.backends.kubernetes.placement.levels import LevelLabels
from tidecell.backends.kubernetes.placement.spread_constraints import spreading_owner_of
from tidecell.backends.kubernetes.tenancy import Tenancy
from tidecell.backends.kubernetes.vocabulary import DEDICATED, POD_SECURITY
from tidecell.backends.kubernetes.volumes import objects as storage
from tidecell.specs import Configuration

COSCHEDULING, VOLCANO = "scheduling.x-k8s.io/v1alpha1", "scheduling.volcano.sh/v1beta1"
# Kubernetes has its own PodGroups from 1.36, under a version that changes as they mature.
NATIVE = tuple(f"scheduling.k8s.io/{each}" for each in ("v1alpha2", "v1alpha3", "v1beta1"))
_WORKLOADS = "/apis/scheduling.k8s.io/v1alpha1/workloads"
_STORAGE = "/apis/storage.k8s.io/v1"
_JOB_SETS = "/apis/jobset.x-k8s.io/v1alpha2/jobsets"
AGONES = "/apis/agones.dev/v1"
_LWS = "/apis/leaderworkerset.x-k8s.io/v1/leaderworkersets"


@dataclass(slots=True)
class Resident:
    """A pod that is on a node, or is assumed to be."""

    node: str
    pod: Pod
    constraints: Constraints
    amounts: Amounts | None = None  # None while it is only on its way.


class ClusterCache:
    """The cached objects of the cluster, with the pods indexed by node."""

    def __init__(self, api: Api) -> None:
        self.nodes = Informer(api, "/api/v1/nodes", Node)
        self.pods = Informer(api, "/api/v1/pods", Pod)
        self.namespaces = Informer(api, "/api/v1/namespaces", objects.Object)
        self.claims = Informer(api, "/api/v1/persistentvolumeclaims", storage.Claim)
        self.volumes = Informer(api, "/api/v1/persistentvolumes", storage.Volume)
        self.storage_classes = Informer(api, f"{_STORAGE}/storageclasses", storage.StorageClass)
        self.csi_drivers = Informer(api, f"{_STORAGE}/csidrivers", storage.CsiDriver)
        self.csi_nodes = Informer(api, f"{_STORAGE}/csinodes", storage.CsiNode)
        self.capacities = Informer(api, f"{_STORAGE}/csistoragecapacities", storage.StorageCapacity)
        self.attachments = Informer(api, f"{_STORAGE}/volumeattachments", storage.Attachment)
        self.jobs = Informer(api, "/apis/batch/v1/jobs", objects.BatchJob)
        self.deployments = Informer(api, "/apis/apps/v1/deployments", objects.Deployment)
        self.budgets = Informer(api, "/apis/policy/v1/poddisruptionbudgets", objects.Budget)
        self.stateful_sets = Informer(api, "/apis/apps/v1/statefulsets", objects.StatefulSet)
        self.job_sets = Informer(api, _JOB_SETS, objects.JobSet, optional=True)
        self.leader_worker_sets = Informer(api, _LWS, objects.LeaderWorkerSet, optional=True)
        self.fleets = Informer(api, f"{AGONES}/fleets", objects.Fleet, optional=True)
        self.game_servers = Informer(
            api, f"{AGONES}/gameservers", objects.GameServer, optional=True
        )
        self.workloads = Informer(api, _WORKLOADS, objects.Workload, optional=True)
        self.groups = {
            group: Informer(api, f"/apis/{group}/podgroups", objects.PodGroup, optional=True)
            for group in (COSCHEDULING, VOLCANO, *NATIVE)
        }
        self.resource_claims = Informer(
            api, f"{dra.API}/resourceclaims", dra.ResourceClaim, optional=True
        )
        self.claim_templates = Informer(
            api, f"{dra.API}/resourceclaimtemplates", dra.ClaimTemplate, optional=True
        )
        self.slices = Informer(api, f"{dra.API}/resourceslices", dra.Slice, optional=True)
        self.device_classes = Informer(
            api, f"{dra.API}/deviceclasses", dra.DeviceClass, optional=True
        )
        self.devices = Catalogue(self.nodes, self.slices, self.device_classes)
        self.configuration = Configuration()  # As of the last batch.
        self._tenancy = Tenancy(())
        self._levels = LevelLabels(self.configuration)
        self.on: dict[str, dict[str, Resident]] = {}  # By node, and then by uid or by place.
        self.repellers: dict[Term, Where] = {}  # Those that have each term of anti-affinity.
        self.preferrers: dict[WeightedTerm, Where] = {}  # Those that have each preferred term.
        self.siblings: dict[str, Where] = {}  # By the uid of a controller whose pods spread.
        self.users: dict[Key, Where] = {}  # Of each claim.
        self.claimers: dict[Key, Where] = {}  # Of each resource claim that is yet to be allocated.
        self.ports: dict[tuple[int, str], Where] = {}  # By number and protocol.
        # The terms, claims and ports whose counts have changed. Whoever reads it clears it.
        self.touched: set[object] = set()
        self.on_move: Callable[[Resident], None] = lambda _: None
        # A resident with claims or disks has come (1) or gone (-1).
        self.on_mount: Callable[[Resident, int], None] = lambda *_: None
        self._residents: dict[str, Resident] = {}
        self._census = Census(self.selects)
        self.pods.listeners.append(self._pod_changed)
        self.namespaces.listeners.append(self._namespace_changed)

    @property
    def tenancy(self) -> Tenancy:
        if self._tenancy.tenants is not self.configuration.tenants:
            self._tenancy = Tenancy(self.configuration.tenants)
        return self._tenancy

    @property
    def levels(self) -> LevelLabels:
        if self._levels.configuration is not self.configuration:
            self._levels = LevelLabels(self.configuration)
        return self._levels

    def informers(self) -> list[Informer[Any]]:
        found = [each for each in vars(self).values() if isinstance(each, Informer)]
        return [*found, *self.groups.values()]

    def node(self, name: str) -> Node | None:
        return self.nodes.items.get(("", name))

    def pod(self, key: Key, uid: str) -> Pod | None:
        found = self.pods.items.get(key)
        return found if found and found.uid == uid else None

    def resident(self, name: str) -> Resident | None:
        return self._residents.get(name)

    def is_exact(self, node: str) -> bool:
        """Whether Tidecell picks its GPUs."""
        known = self.configuration.nodes.get(node)
        pool = self.configuration.pools.get(known.pool) if known else None
        return pool is not None and pool.gpus == "exact"

    def is_dedicated(self, node: str) -> bool:
        found = self.node(node)
        taints = found.spec.taints if found else ()
        return any(each.key == DEDICATED and each.effect == "NoSchedule" for each in taints)

    def pod_security_of(self, namespace: str) -> str | None:
        """The level that its label enforces."""
        found = self.namespaces.items.get(("", namespace))
        return found.metadata.labels.get(POD_SECURITY) if found else None

    def has_claim(self, namespace: str, name: str) -> bool:
        claim = self.claims.items.get((namespace, name))
        return claim is not None and claim.is_bound

    def can_mount(self, namespace: str, name: str) -> bool:
        """Whether a claim is bound, or will be once a pod that uses it has a node."""
        claim = self.claims.items.get((namespace, name))
        return claim is not None and (claim.is_bound or self.awaits_consumer(claim))

    def awaits_consumer(self, claim: storage.Claim) -> bool:
        """Whether it is for a scheduler to say where its volume will be."""
        its_class = self.storage_classes.items.get(("", claim.class_name))
        is_open = not (claim.spec.volume_name or claim.metadata.deletion_timestamp)
        return is_open and its_class is not None and its_class.waits_for_consumer

    def is_sole(self, claim: Key) -> bool:
        found = self.claims.items.get(claim)
        return found is not None and "ReadWriteOncePod" in found.spec.access_modes

    def selects(self, term: Term, pod: Pod) -> bool:
        namespace = self.namespaces.items.get(("", pod.metadata.namespace))
        return term.selects(pod, namespace.metadata.labels if namespace else {})

    def selected_by(self, term: Term) -> Where:
        return self._census.where(term)

    def keep_terms(self, terms: Collection[Term]) -> None:
        """Stop counting whom the others select."""
        self._census.keep(terms)

    def put(self, name: str, new: Resident | None) -> None:
        if old := self._residents.pop(name, None):
            del self.on[old.node][name]
            if not self.on[old.node]:
                del self.on[old.node]
            self.touched.update(self._census.remove(name))
            self._count(old, -1)
        if new:
            self._residents[name] = self.on.setdefault(new.node, {})[name] = new
            self.touched.update(self._census.add(name, new.node, new.pod))
            self._count(new, 1)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if new and new.holds_a_node:
            was = self._residents.get(new.uid)
            if not (was and was.amounts and _sits_alike(was.pod, new) and _keeps_size(was, new)):
                amounts = held_by(new)
                self.put(new.uid, Resident(new.spec.node_name, new, constraints_of(new), amounts))
        elif old and old.holds_a_node:
            self.put(old.uid, None)

    def _namespace_changed(self, *_: object) -> None:
        if outdated := {term for term in self._census.terms if term.reads_namespace_labels}:
            self._census.keep(set(self._census.terms) - outdated)
            self.touched |= outdated

    def _count(self, resident: Resident, change: int) -> None:
        node, own = resident.node, resident.constraints
        for term in own.away:
            self._tally(self.repellers, term, node, change)
        for claim in own.siting.mounts.claims:
            self._tally(self.users, claim, node, change)
        for claim in own.siting.devices.shared if own.siting.devices else ():
            self._tally(self.claimers, claim, node, change)
        for port in own.ports:
            self._tally(self.ports, port[:2], node, change)
        for preferred in set(own.prefers):
            self._tally(self.preferrers, preferred, node, change)
        if owner := spreading_owner_of(resident.pod):
            self._tally(self.siblings, owner, node, change)
        if own.siting.mounts:
            self.on_mount(resident, change)
        if resident.amounts:
            self.on_move(resident)

    def _tally(self, table: dict[Any, Where], key: object, node: str, change: int) -> None:
        self.touched.add(key)
        add_to(table.setdefault(key, Counter()), node, change)
        if not table[key]:
            del table[key]


def _keeps_size(was: Resident, pod: Pod) -> bool:
    return reported_of(was.pod) == reported_of(pod) or was.amounts == held_by(pod)


def _sits_alike(one: Pod, other: Pod) -> bool:
    was, now = one.metadata, other.metadata
    return (one.spec, was.labels, was.owner_references) == (
        other.spec,
        now.labels,
        now.owner_references,
    ) and was.deletion_timestamp == now.deletion_timestamp
