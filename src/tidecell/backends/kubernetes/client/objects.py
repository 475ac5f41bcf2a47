"""The parts of Kubernetes objects that Tidecell reads. Decoding skips the rest.

Each class stands for a type of the Kubernetes API, whose reference explains its fields.
"""

from datetime import UTC, datetime
from typing import Annotated

import msgspec
from msgspec import field

Key = tuple[str, str]  # Namespace and name.
Quantities = dict[str, str | float]


class Part(msgspec.Struct, rename="camel", frozen=True, gc=False):
    pass


class Owner(Part, frozen=True):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class Metadata(Part, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    creation_timestamp: datetime | None = None
    deletion_timestamp: str | None = None
    owner_references: tuple[Owner, ...] = ()
    finalizers: tuple[str, ...] = ()


class Object(Part, frozen=True):
    metadata: Metadata = field(default_factory=Metadata)

    @property
    def key(self) -> Key:
        return self.metadata.namespace, self.metadata.name

    @property
    def uid(self) -> str:
        return self.metadata.uid

    @property
    def title(self) -> str:
        return "/".join(self.key)


class Condition(Part, frozen=True):
    type: str
    status: str
    reason: str = ""
    message: str = ""


def holds(conditions: tuple[Condition, ...], kind: str) -> bool:
    return any(each.type == kind and each.status == "True" for each in conditions)


class Requirement(Part, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()


class LabelSelector(Part, frozen=True):
    match_labels: dict[str, str] = field(default_factory=dict)
    match_expressions: tuple[Requirement, ...] = ()


class NodeTerm(Part, frozen=True):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class NodeSelector(Part, frozen=True):
    node_selector_terms: tuple[NodeTerm, ...] = ()


class PodTerm(Part, frozen=True):
    topology_key: str
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    mismatch_label_keys: tuple[str, ...] = ()


class NodePreference(Part, frozen=True):
    weight: int
    preference: NodeTerm


class PodPreference(Part, frozen=True):
    weight: int
    pod_affinity_term: PodTerm


_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class NodeAffinity(Part, frozen=True):
    required: NodeSelector | None = field(default=None, name=_REQUIRED)
    preferred: tuple[NodePreference, ...] = field(default=(), name=_PREFERRED)


class PodAffinity(Part, frozen=True):
    required: tuple[PodTerm, ...] = field(default=(), name=_REQUIRED)
    preferred: tuple[PodPreference, ...] = field(default=(), name=_PREFERRED)


class Affinity(Part, frozen=True):
    node_affinity: NodeAffinity = NodeAffinity()
    pod_affinity: PodAffinity = PodAffinity()
    pod_anti_affinity: PodAffinity = PodAffinity()


class Taint(Part, frozen=True):
    key: str = ""
    value: str = ""
    effect: str = ""


class Toleration(Taint, frozen=True):
    operator: str = "Equal"


class Port(Part, frozen=True):
    container_port: int = 0
    host_port: int = 0
    host_ip: str = field(default="", name="hostIP")
    protocol: str = "TCP"


class Needs(Part, frozen=True):
    requests: Quantities = field(default_factory=dict)
    limits: Quantities = field(default_factory=dict)


class Container(Part, frozen=True):
    name: str = ""
    image: str = ""
    resources: Needs = field(default_factory=Needs)
    ports: tuple[Port, ...] = ()
    restart_policy: str = ""


class ClaimSource(Part, frozen=True):
    claim_name: str


class DiskSource(Part, frozen=True):
    """A disk that a pod names itself. Each kind has only some of these fields."""

    read_only: bool = False
    volume_id: str = field(default="", name="volumeID")
    pd_name: str = ""
    iqn: str = ""
    monitors: tuple[str, ...] = ()
    pool: str = "rbd"
    image: str = ""


class PodVolume(Part, frozen=True):
    name: str = ""
    persistent_volume_claim: ClaimSource | None = None
    ephemeral: Part | None = None
    aws_elastic_block_store: DiskSource | None = None
    gce_persistent_disk: DiskSource | None = None
    iscsi: DiskSource | None = None
    rbd: DiskSource | None = None


class Spread(Part, frozen=True):
    topology_key: str
    max_skew: Annotated[int, msgspec.Meta(ge=1)]
    when_unsatisfiable: str = "DoNotSchedule"
    label_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    min_domains: int | None = None
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"


class WorkloadRef(Part, frozen=True):
    name: str = ""
    pod_group: str = ""
    pod_group_replica_key: str = ""


class SchedulingGroup(Part, frozen=True):
    pod_group_name: str = ""


class PodClaim(Part, frozen=True):
    """An entry of a pod's `resourceClaims`, or of its `resourceClaimStatuses`."""

    name: str
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class PodSpec(Part, frozen=True):
    scheduler_name: str = ""
    node_name: str = ""
    priority_class_name: str = ""
    priority: int = 0
    preemption_policy: str = "PreemptLowerPriority"
    workload_ref: WorkloadRef | None = None  # Kubernetes 1.35.
    scheduling_group: SchedulingGroup | None = None  # From Kubernetes 1.36.
    termination_grace_period_seconds: int = 30
    host_network: bool = False
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: Needs | None = None
    overhead: Quantities = field(default_factory=dict)
    node_selector: dict[str, str] = field(default_factory=dict)
    affinity: Affinity = Affinity()
    tolerations: tuple[Toleration, ...] = ()
    volumes: tuple[PodVolume, ...] = ()
    scheduling_gates: tuple[Part, ...] = ()
    resource_claims: tuple[PodClaim, ...] = ()
    topology_spread_constraints: tuple[Spread, ...] = ()


class Remark(Part, frozen=True):
    reason: str = ""
    message: str = ""
    exit_code: int = 0
    finished_at: datetime | None = None


class ContainerState(Part, frozen=True):
    waiting: Remark | None = None
    terminated: Remark | None = None


class ContainerStatus(Part, frozen=True):
    name: str
    image_id: str = field(default="", name="imageID")
    state: ContainerState = ContainerState()
    allocated_resources: Quantities | None = None
    resources: Needs | None = None


class PodStatus(Part, frozen=True):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    pod_ip: str = field(default="", name="podIP")
    nominated_node_name: str = ""
    allocated_resources: Quantities | None = None
    resources: Needs | None = None
    start_time: datetime | None = None
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[PodClaim, ...] = ()


class Pod(Object, frozen=True):
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = PodStatus()

    @property
    def is_finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def is_live(self) -> bool:
        return not (self.is_finished or self.metadata.deletion_timestamp)

    @property
    def is_pending(self) -> bool:
        """Whether it waits for a node."""
        return self.is_live and not self.spec.node_name

    @property
    def is_ready(self) -> bool:
        return self.is_live and holds(self.status.conditions, "Ready")

    @property
    def holds_a_node(self) -> bool:
        """One that is terminating still does."""
        return bool(self.spec.node_name) and not self.is_finished

    @property
    def controller(self) -> Owner | None:
        return next((each for each in self.metadata.owner_references if each.controller), None)

    @property
    def created_at(self) -> float:
        created = self.metadata.creation_timestamp
        return created.timestamp() if created else 0.0

    def says(self, key: str) -> str:
        """Its annotation, or else its label."""
        return (self.metadata.annotations.get(key) or self.metadata.labels.get(key, "")).strip()

    def address(self, port: int | None) -> str | None:
        ip = self.status.pod_ip
        return f"{f'[{ip}]' if ':' in ip else ip}:{port}" if ip and port else None


def timestamp(time: float) -> str:
    """To the whole second."""
    return datetime.fromtimestamp(int(time), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def pods_in(namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/pods"


def path_of(key: Key, subresource: str = "") -> str:
    """A pod's."""
    return f"{pods_in(key[0])}/{key[1]}{subresource and '/'}{subresource}"


class NodeSpec(Part, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeAddress(Part, frozen=True):
    type: str = ""
    address: str = ""


class NodeStatus(Part, frozen=True):
    addresses: tuple[NodeAddress, ...] = ()
    capacity: Quantities = field(default_factory=dict)
    allocatable: Quantities = field(default_factory=dict)
    conditions: tuple[Condition, ...] = ()


class Node(Object, frozen=True):
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = field(default_factory=NodeStatus)

    @property
    def is_ready(self) -> bool:
        return holds(self.status.conditions, "Ready")


class TemplateSpec(Part, frozen=True):
    scheduler_name: str = ""


class Template(Part, frozen=True):
    spec: TemplateSpec = TemplateSpec()


class FailureCondition(Part, frozen=True):
    type: str = ""


class FailureRule(Part, frozen=True):
    action: str = ""
    on_pod_conditions: tuple[FailureCondition, ...] | None = None


class FailurePolicy(Part, frozen=True):
    rules: tuple[FailureRule, ...] | None = None


class BatchSpec(Part, frozen=True):
    template: Template = Template()
    parallelism: int = 1
    completions: int | None = None
    backoff_limit: int = 6
    backoff_limit_per_index: int | None = None
    pod_failure_policy: FailurePolicy = FailurePolicy()


class BatchStatus(Part, frozen=True):
    succeeded: int = 0
    failed: int = 0
    terminating: int = 0


class BatchJob(Object, frozen=True):
    spec: BatchSpec = BatchSpec()
    status: BatchStatus = BatchStatus()


class GangPolicy(Part, frozen=True):
    min_count: int = 1


class GroupPolicy(Part, frozen=True):
    gang: GangPolicy = GangPolicy()  # The policy `basic` is a gang of one.


class PodGroupSpec(Part, frozen=True):
    min_member: int = 1
    queue: str = ""  # Volcano's.
    scheduling_policy: GroupPolicy | None = None  # Kubernetes' own.


class PodGroup(Object, frozen=True):
    spec: PodGroupSpec = PodGroupSpec()


class WorkloadGroup(Part, frozen=True):
    name: str = ""
    policy: GroupPolicy = GroupPolicy()


class WorkloadSpec(Part, frozen=True):
    pod_groups: tuple[WorkloadGroup, ...] = ()


class Workload(Object, frozen=True):
    spec: WorkloadSpec = WorkloadSpec()


class ReplicatedJob(Part, frozen=True):
    name: str = ""
    replicas: int = 1
    depends_on: tuple[Part, ...] = ()


class StartupPolicy(Part, frozen=True):
    startup_policy_order: str = "AnyOrder"


class JobSetSpec(Part, frozen=True):
    replicated_jobs: tuple[ReplicatedJob, ...] = ()
    startup_policy: StartupPolicy = StartupPolicy()


class JobSet(Object, frozen=True):
    spec: JobSetSpec = JobSetSpec()


class LeaderWorkerTemplate(Part, frozen=True):
    worker_template: Pod | None = None


class LeaderWorkerSpec(Part, frozen=True):
    leader_worker_template: LeaderWorkerTemplate = LeaderWorkerTemplate()
    startup_policy: str = "LeaderCreated"


class LeaderWorkerSet(Object, frozen=True):
    spec: LeaderWorkerSpec = LeaderWorkerSpec()


class StatefulSetSpec(Part, frozen=True):
    replicas: int = 1


class StatefulSet(Object, frozen=True):
    spec: StatefulSetSpec = StatefulSetSpec()


class DeploymentSpec(Part, frozen=True):
    template: Pod
    replicas: int = 1


class Deployment(Object, frozen=True, kw_only=True):
    spec: DeploymentSpec


class GameServerStatus(Part, frozen=True):
    state: str = ""


class GameServer(Object, frozen=True):
    status: GameServerStatus = GameServerStatus()


class GameServerSpec(Part, frozen=True):
    template: Pod


class GameServerTemplate(Part, frozen=True):
    spec: GameServerSpec


class FleetSpec(Part, frozen=True):
    template: GameServerTemplate
    replicas: int = 0


class Fleet(Object, frozen=True, kw_only=True):
    spec: FleetSpec


class BudgetSpec(Part, frozen=True):
    min_available: int | str | None = None
    max_unavailable: int | str | None = None
    selector: LabelSelector | None = None


class BudgetStatus(Part, frozen=True):
    disruptions_allowed: int = 0
    expected_pods: int = 0


class Budget(Object, frozen=True):
    spec: BudgetSpec = BudgetSpec()
    status: BudgetStatus = BudgetStatus()
