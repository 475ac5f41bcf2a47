"""One published device, and the devices of one node as the core counts them."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from tidecell.backends.kubernetes.claims.objects import (
    Attribute,
    DeviceId,
    Footprint,
    PublishedDevice,
    SliceSpec,
)
from tidecell.backends.kubernetes.client.amounts import Amounts, value_of
from tidecell.specs import Resources
from tidecell.specs.topology import Path, levels_of, mig_resource

GPU = "gpu"
GPU_DRIVER, DOMAIN_DRIVER = "gpu.nvidia.com", "compute-domain.nvidia.com"
CHANNEL = f"{DOMAIN_DRIVER}.channel"
CHANNEL_CLASS = "compute-domain-default-channel.nvidia.com"

_STANDARD = "resource.kubernetes.io/"
_MOST_VERDICTS = 256


@dataclass(slots=True, eq=False)
class Device:
    """`kind` is the core's resource for it, or empty if it belongs to no one node."""

    source: SliceSpec
    published: PublishedDevice
    id: DeviceId = field(init=False)
    kind: str = field(init=False)
    _verdicts: dict[str, bool | str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.id = self.source.driver, self.source.pool.name, self.published.name
        self.kind = self._kind() if self.source.node_name else ""

    @property
    def is_gpu(self) -> bool:
        """Whether it is a whole GPU or a MIG device."""
        return self.kind == GPU or self.kind.startswith("mig-")

    @property
    def is_usable(self) -> bool:
        """Tidecell cannot honour what Kubernetes 1.34 has only behind a feature gate."""
        own = self.published
        is_gated = own.consumes_counters or own.binding_conditions or own.allow_multiple_allocations
        return not (is_gated or any(taint.effect != "None" for taint in own.taints))

    @property
    def memory(self) -> int:
        stated = self.published.capacity.get("memory")
        return int(value_of(stated.value) or 0) if stated else 0

    def attribute(self, name: str) -> Attribute | None:
        """A driver may leave its own domain out of the name."""
        own = self.published.attributes
        return own.get(name) or own.get(name.removeprefix(f"{self.source.driver}/"))

    def text(self, name: str) -> str:
        found = self.attribute(name)
        return (found.string or "") if found else ""

    def verdict(self, expression: str) -> bool | str:
        """Whether a selector takes it, or else why that fails."""
        if expression not in self._verdicts:
            # Only here, so that a cluster with no claims never loads the runtime.
            from tidecell.backends.kubernetes.claims.cel import evaluate

            if len(self._verdicts) >= _MOST_VERDICTS:
                self._verdicts.clear()
            self._verdicts[expression] = evaluate(expression, self.source.driver, self.published)
        return self._verdicts[expression]

    def _kind(self) -> str:
        driver, sort = self.source.driver, self.text("type")
        if (driver, sort) == (GPU_DRIVER, "gpu"):
            return GPU
        if (driver, sort) == (GPU_DRIVER, "mig"):
            return mig_resource(self.text("profile"))
        # The driver's name must not read as a MIG profile, nor as a resource that is built in.
        name = re.sub(r"[^A-Za-z0-9.-]|(?<=mig)-", "_", f"{driver}.{sort or 'device'}")
        return name[:128]


class NodeDevices:
    """The devices that one node can use. It is made anew whenever they change.

    `counted` are those that make its type. Some of them may be missing from `offered` for now.
    """

    def __init__(self, counted: list[Device], offered: list[Device], is_whole: bool) -> None:
        self.offered = sorted(offered, key=_position)
        self.is_whole = is_whole  # No pool of its is being rewritten.
        self.counted = {each.id: each for each in sorted(counted, key=_position)}
        self.gpus = [each for each in self.counted.values() if each.kind == GPU]
        self.index_of = {each.id: index for index, each in enumerate(self.gpus)}
        self.amounts = Counter(each.kind for each in self.counted.values())
        self.card = next((each for each in self.counted.values() if each.is_gpu), None)
        self.answers: dict[object, object] = {}  # What has been worked out from these alone.

    def levels(self) -> dict[str, list[list[int]]]:
        """The groups of its GPUs that share a PCIe root or a NUMA node."""
        if len(self.gpus) < 4:
            return {}
        roots = [each.attribute(f"{_STANDARD}pcieRoot") for each in self.gpus]
        numas = [each.attribute(f"{_STANDARD}numaNode") for each in self.gpus]
        # With no NUMA node known, all count as on one, which makes no level.
        key = tuple(map(roots.index, roots)), tuple(map(numas.index, numas))
        if key not in _LEVELS:

            def path(one: int, other: int) -> Path:
                if numas[one] != numas[other]:
                    return Path.SYS
                return Path.PHB if roots[one] == roots[other] else Path.NODE

            found = levels_of(path, lambda *_: False, numas)
            _LEVELS[key] = {name: [*map(list, cells)] for name, cells in found.items()}
        return _LEVELS[key]


_LEVELS: dict[object, dict[str, list[list[int]]]] = {}  # Most nodes are wired alike.


def footprint_of(kinds: Iterable[str]) -> Footprint:
    return tuple(sorted(Counter(filter(None, kinds)).items()))


def footprint_in(amounts: Mapping[str, int], kinds: Container[str]) -> Footprint:
    return tuple(sorted((kind, n) for kind, n in amounts.items() if n and kind in kinds))


def amounts_in(resources: Resources) -> Amounts:
    """Those of a replica's resources that may be devices."""
    return Counter({GPU: int(resources.gpu), **resources.custom})


def _position(device: Device) -> tuple[object, ...]:
    """By PCI address, as nvidia-smi numbers GPUs, and a node's own devices before shared ones."""
    address = device.text(f"{_STANDARD}pciBusID") or device.text("pcieBusID")
    return not device.kind, device.id[:2], address.lower(), len(device.id[2]), device.id[2]


NO_DEVICES = NodeDevices([], [], True)
