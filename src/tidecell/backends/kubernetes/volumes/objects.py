"""The parts of Kubernetes' storage objects that Tidecell reads.

Each class stands for a type of the Kubernetes API, whose reference explains its fields.
"""

from msgspec import field

from tidecell.backends.kubernetes.client.amounts import offered
from tidecell.backends.kubernetes.client.objects import (
    Key,
    LabelSelector,
    Needs,
    NodeSelector,
    Object,
    Part,
    Quantities,
)

SELECTED_NODE = "volume.kubernetes.io/selected-node"
BOUND_BY_CONTROLLER = "pv.kubernetes.io/bound-by-controller"
EBS_DRIVER, GCE_DRIVER = "ebs.csi.aws.com", "pd.csi.storage.gke.io"

_BETA_CLASS = "volume.beta.kubernetes.io/storage-class"
_NO_PROVISIONER = "kubernetes.io/no-provisioner"
# The plugins that were once part of Kubernetes: a volume's field, its provisioner, and the CSI
# driver that now serves both.
_IN_TREE = (
    ("aws_elastic_block_store", "kubernetes.io/aws-ebs", EBS_DRIVER),
    ("gce_persistent_disk", "kubernetes.io/gce-pd", GCE_DRIVER),
    ("azure_disk", "kubernetes.io/azure-disk", "disk.csi.azure.com"),
    ("cinder", "kubernetes.io/cinder", "cinder.csi.openstack.org"),
    ("portworx_volume", "kubernetes.io/portworx-volume", "pxd.portworx.com"),
)


def bytes_in(quantity: str | float | None) -> int:
    return offered({"storage": quantity or 0})["storage"]


class _Phase(Part, frozen=True):
    phase: str = ""


class _StorageSpec(Part, frozen=True):
    """What a claim asks for, and a volume has."""

    access_modes: tuple[str, ...] = ()
    storage_class_name: str = ""
    volume_attributes_class_name: str = ""
    volume_mode: str = "Filesystem"


class ClaimSpec(_StorageSpec, frozen=True):
    volume_name: str = ""
    resources: Needs = field(default_factory=Needs)
    selector: LabelSelector | None = None


class Claim(Object, frozen=True):
    spec: ClaimSpec = field(default_factory=ClaimSpec)
    status: _Phase = _Phase()

    @property
    def is_bound(self) -> bool:
        return self.status.phase == "Bound" and not self.metadata.deletion_timestamp

    @property
    def class_name(self) -> str:
        return self.metadata.annotations.get(_BETA_CLASS, self.spec.storage_class_name)

    @property
    def size(self) -> int:
        return bytes_in(self.spec.resources.requests.get("storage"))

    @property
    def selected_node(self) -> str:
        return self.metadata.annotations.get(SELECTED_NODE, "")

    @property
    def is_for_one_node(self) -> bool:
        return not any(mode.endswith("Many") for mode in self.spec.access_modes)


class VolumeAffinity(Part, frozen=True):
    required: NodeSelector | None = None


class ClaimReference(Part, frozen=True):
    namespace: str = ""
    name: str = ""
    uid: str = ""

    @property
    def key(self) -> Key:
        return self.namespace, self.name


class _CsiSource(Part, frozen=True):
    driver: str = ""


class VolumeSpec(_StorageSpec, frozen=True):
    node_affinity: VolumeAffinity = VolumeAffinity()
    capacity: Quantities = field(default_factory=dict)
    claim_ref: ClaimReference | None = None
    csi: _CsiSource | None = None
    aws_elastic_block_store: Part | None = None
    gce_persistent_disk: Part | None = None
    azure_disk: Part | None = None
    cinder: Part | None = None
    portworx_volume: Part | None = None


class Volume(Object, frozen=True):
    spec: VolumeSpec = field(default_factory=VolumeSpec)
    status: _Phase = _Phase()

    @property
    def class_name(self) -> str:
        return self.metadata.annotations.get(_BETA_CLASS, self.spec.storage_class_name)

    @property
    def size(self) -> int:
        return bytes_in(self.spec.capacity.get("storage"))

    @property
    def driver(self) -> str:
        """The CSI driver that attaches it, if any."""
        spec = self.spec
        in_tree = (driver for name, _, driver in _IN_TREE if getattr(spec, name) is not None)
        return spec.csi.driver if spec.csi else next(in_tree, "")

    @property
    def is_free(self) -> bool:
        is_taken = self.spec.claim_ref or self.metadata.deletion_timestamp
        return self.status.phase == "Available" and not is_taken

    def is_reserved_for(self, claim: Claim) -> bool:
        holder = self.spec.claim_ref
        return holder is not None and holder.key == claim.key and holder.uid in ("", claim.uid)


class _TopologyLabel(Part, frozen=True):
    key: str
    values: tuple[str, ...] = ()


class _TopologyTerm(Part, frozen=True):
    match_label_expressions: tuple[_TopologyLabel, ...] = ()


class StorageClass(Object, frozen=True):
    provisioner: str = ""
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[_TopologyTerm, ...] = ()

    @property
    def waits_for_consumer(self) -> bool:
        return self.volume_binding_mode == "WaitForFirstConsumer"

    @property
    def can_provision(self) -> bool:
        return self.provisioner not in ("", _NO_PROVISIONER)

    @property
    def driver(self) -> str:
        in_tree = (driver for _, name, driver in _IN_TREE if name == self.provisioner)
        return next(in_tree, self.provisioner if self.can_provision else "")


class _CsiDriverSpec(Part, frozen=True):
    storage_capacity: bool = False


class CsiDriver(Object, frozen=True):
    spec: _CsiDriverSpec = _CsiDriverSpec()


class StorageCapacity(Object, frozen=True):
    storage_class_name: str = ""
    node_topology: LabelSelector | None = None
    capacity: str | float | None = None
    maximum_volume_size: str | float | None = None


class _Allocatable(Part, frozen=True):
    count: int | None = None


class _NodeDriver(Part, frozen=True):
    name: str
    allocatable: _Allocatable = _Allocatable()


class _CsiNodeSpec(Part, frozen=True):
    drivers: tuple[_NodeDriver, ...] | None = None


class CsiNode(Object, frozen=True):
    spec: _CsiNodeSpec = _CsiNodeSpec()

    @property
    def limits(self) -> dict[str, int]:
        """How many volumes each driver can attach, for the drivers that say so."""
        counts = ((each.name, each.allocatable.count) for each in self.spec.drivers or ())
        return {name: count for name, count in counts if count is not None}


class _AttachmentSource(Part, frozen=True):
    persistent_volume_name: str = ""


class _AttachmentSpec(Part, frozen=True):
    attacher: str = ""
    node_name: str = ""
    source: _AttachmentSource = _AttachmentSource()


class Attachment(Object, frozen=True):
    spec: _AttachmentSpec = _AttachmentSpec()
