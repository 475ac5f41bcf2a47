"""The parts of the `resource.k8s.io/v1` objects that Tidecell reads."""

from typing import Any, NamedTuple

from msgspec import convert, field

from tidecell.backends.kubernetes.client.objects import Key, NodeSelector, Object, Part, Pod

API = "/apis/resource.k8s.io/v1"
FINALIZER = "resource.kubernetes.io/delete-protection"

DeviceId = tuple[str, str, str]  # Driver, pool and name.
Footprint = tuple[tuple[str, int], ...]  # How many of each of the core's resources, sorted.


class Cel(Part, frozen=True):
    expression: str


class Selector(Part, frozen=True):
    cel: Cel | None = None


class Attribute(Part, frozen=True):
    number: int | None = field(default=None, name="int")
    truth: bool | None = field(default=None, name="bool")
    string: str | None = None
    version: str | None = None


class Capacity(Part, frozen=True):
    value: str = "0"


class DeviceTaint(Part, frozen=True):
    effect: str = ""


class PublishedDevice(Part, frozen=True):
    name: str
    attributes: dict[str, Attribute] = field(default_factory=dict)
    capacity: dict[str, Capacity] = field(default_factory=dict)
    # These are behind feature gates that are off in Kubernetes 1.34.
    taints: tuple[DeviceTaint, ...] = ()
    consumes_counters: tuple[Part, ...] = ()
    binding_conditions: tuple[str, ...] = ()
    allow_multiple_allocations: bool = False


class Pool(Part, frozen=True):
    name: str
    generation: int = 0
    resource_slice_count: int = 1


class SliceSpec(Part, frozen=True):
    driver: str
    pool: Pool
    node_name: str = ""
    node_selector: NodeSelector | None = None
    all_nodes: bool = False
    devices: tuple[PublishedDevice, ...] = ()


class Slice(Object, frozen=True, kw_only=True):
    spec: SliceSpec


class ClassSpec(Part, frozen=True):
    selectors: tuple[Selector, ...] = ()
    config: tuple[dict[str, Any], ...] = ()


class DeviceClass(Object, frozen=True):
    spec: ClassSpec = ClassSpec()


class Alternative(Part, frozen=True):
    """A request's `exactly`, or one of its `firstAvailable`."""

    device_class_name: str
    name: str = ""
    selectors: tuple[Selector, ...] = ()
    allocation_mode: str = "ExactCount"
    count: int = 1
    admin_access: bool = False
    capacity: Part | None = None


class Request(Part, frozen=True):
    name: str
    exactly: Alternative | None = None
    first_available: tuple[Alternative, ...] = ()

    @property
    def alternatives(self) -> dict[str, Alternative]:
        """Best first, by the name that an allocation gives each."""
        if self.exactly:
            return {self.name: self.exactly}
        return {f"{self.name}/{each.name}": each for each in self.first_available}


class Constraint(Part, frozen=True):
    requests: tuple[str, ...] = ()
    match_attribute: str = ""


class Ask(NamedTuple):
    """What decides the devices of one claim. It is equal for the claims of one template."""

    requests: tuple[Request, ...]
    constraints: tuple[Constraint, ...] = ()


class ClaimedDevices(Part, frozen=True):
    requests: tuple[Request, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    config: tuple[dict[str, Any], ...] = ()

    @property
    def ask(self) -> Ask:
        return Ask(self.requests, self.constraints)


class ClaimSpec(Part, frozen=True):
    devices: ClaimedDevices = ClaimedDevices()


class Result(Part, frozen=True):
    driver: str
    pool: str
    device: str
    admin_access: bool = False


class AllocatedDevices(Part, frozen=True):
    results: tuple[Result, ...] = ()


class Allocation(Part, frozen=True):
    devices: AllocatedDevices = AllocatedDevices()
    node_selector: NodeSelector | None = None


class Consumer(Part, frozen=True, omit_defaults=True):
    resource: str
    name: str
    uid: str
    api_group: str = ""


class ClaimStatus(Part, frozen=True):
    allocation: Allocation | None = None
    reserved_for: tuple[Consumer, ...] = ()


class ResourceClaim(Object, frozen=True):
    spec: ClaimSpec = ClaimSpec()
    status: ClaimStatus = ClaimStatus()

    @property
    def held(self) -> list[DeviceId]:
        """The devices that it keeps from others, as admin access does not."""
        results = self.status.allocation.devices.results if self.status.allocation else ()
        return [(each.driver, each.pool, each.device) for each in results if not each.admin_access]

    def is_reserved_for(self, uid: str) -> bool:
        return any(each.uid == uid for each in self.status.reserved_for)


class TemplateSpec(Part, frozen=True):
    spec: dict[str, Any] = field(default_factory=dict)  # Whole, since claims are made from it.


class ClaimTemplate(Object, frozen=True):
    spec: TemplateSpec = field(default_factory=TemplateSpec)

    @property
    def ask(self) -> Ask:
        return convert(self.spec.spec, ClaimSpec).devices.ask


class Wish(NamedTuple):
    """What a pod's claims require of its node. It is equal for pods that could swap places."""

    asks: tuple[Ask, ...] = ()  # Of those that have yet to be allocated.
    places: tuple[NodeSelector, ...] = ()  # Where those that are allocated can be used.
    shared: tuple[Key, ...] = ()  # Those of `asks` that another pod may name too.
    footprint: Footprint = ()  # What the core books for it.
    copies: int = 1  # How many such pods its gang has.
    clique: str = ""  # The one that it must be in, or how that is found.


def claims_of(pod: Pod) -> dict[str, Key | None]:
    """By the pod's own name for each. None while one has yet to be made from its template."""
    made = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
    found: dict[str, Key | None] = {}
    for each in pod.spec.resource_claims:
        name = each.resource_claim_name or made.get(each.name)
        if name != "":  # Its controller has found that it needs none.
            found[each.name] = (pod.metadata.namespace, name) if name else None
    return found


def claims_in(namespace: str) -> str:
    return f"{API}/namespaces/{namespace}/resourceclaims"


def path_of_claim(key: Key) -> str:
    return f"{claims_in(key[0])}/{key[1]}"
