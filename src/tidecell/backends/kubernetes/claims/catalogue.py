"""The devices that drivers publish in resource slices, by node."""

from collections.abc import Callable, Iterable

from tidecell.backends.kubernetes.claims.devices import NO_DEVICES, Device, NodeDevices
from tidecell.backends.kubernetes.claims.objects import DeviceClass, DeviceId, Slice
from tidecell.backends.kubernetes.client.informer import Informer
from tidecell.backends.kubernetes.client.objects import Node
from tidecell.backends.kubernetes.client.selectors import selects_node
from tidecell.backends.kubernetes.vocabulary import NVIDIA_GPU, POOL
from tidecell.specs.base import DEFAULT_POOL

_PoolId = tuple[str, str]  # Driver and name.
_EVERYWHERE = ""  # As a node's name, for slices that several nodes can use.


class _Pool:
    """Only its newest generation counts, and that only once all its slices are there."""

    def __init__(self) -> None:
        self.slices: dict[str, Slice] = {}
        self.devices: list[Device] = []
        self.is_whole = True

    def renew(self) -> None:
        specs = [each.spec for each in self.slices.values()]
        newest = max((each.pool.generation for each in specs), default=0)
        specs = [each for each in specs if each.pool.generation == newest]
        devices = [Device(spec, each) for spec in specs for each in spec.devices]
        is_complete = all(each.pool.resource_slice_count == len(specs) for each in specs)
        self.is_whole = is_complete and len({each.id for each in devices}) == len(devices)
        self.devices = devices if self.is_whole else []


class Catalogue:
    """Listeners get the name of a node whose devices have changed, or None if any may have."""

    def __init__(
        self, nodes: Informer[Node], slices: Informer[Slice], classes: Informer[DeviceClass]
    ) -> None:
        self.listeners: list[Callable[[str | None], None]] = []
        self.classes = classes.items
        self._nodes = nodes.items
        self._exact: set[str] = set()
        self._pools: dict[_PoolId, _Pool] = {}
        self._pools_on: dict[str, set[_PoolId]] = {}
        self._known: dict[str, NodeDevices] = {}
        self._counted: dict[str, dict[str, list[Device]]] = {}  # By node, and then by driver.
        nodes.listeners.append(self._node_changed)
        slices.listeners.append(self._slice_changed)
        classes.listeners.append(self._class_changed)

    def on(self, name: str) -> NodeDevices:
        if not (self._pools or self._counted):
            return NO_DEVICES
        if name not in self._known:
            if not (node := self._nodes.get(("", name))):
                return NO_DEVICES
            self._known[name] = self._gather(node)
        return self._known[name]

    def nodes_of(self, devices: Iterable[DeviceId]) -> set[str | None]:
        """None stands for devices that several nodes can use."""
        pools = filter(None, map(self._pools.get, {each[:2] for each in devices}))
        return {each.spec.node_name or None for pool in pools for each in pool.slices.values()}

    def set_exact(self, pools: set[str]) -> None:
        """In these pools GPUs are given out by an annotation, and so not by claims too."""
        self._exact = pools
        self._outdate(None)

    def _gather(self, node: Node) -> NodeDevices:
        name = node.metadata.name
        ids = self._pools_on.get(name, set()) | self._pools_on.get(_EVERYWHERE, set())
        pools = [self._pools[each] for each in ids]
        found = [each for pool in pools for each in pool.devices if _reaches(each, node)]
        counted = self._count(name, [each for each in found if each.kind])
        if self._has_other_source(node):
            counted, found = ([d for d in each if not d.is_gpu] for each in (counted, found))
        offered = [each for each in found if each.is_usable]
        return NodeDevices(counted, offered, all(pool.is_whole for pool in pools))

    def _count(self, node: str, published: list[Device]) -> list[Device]:
        """A device that is gone for now, as when its driver restarts, still counts.

        So the node keeps its type, and each GPU its number.
        """
        by_driver: dict[str, list[Device]] = {}
        for each in published:
            by_driver.setdefault(each.id[0], []).append(each)
        for driver, before in self._counted.get(node, {}).items():
            now = {(each.id, each.kind) for each in by_driver.get(driver, ())}
            if now < {(each.id, each.kind) for each in before}:
                by_driver[driver] = before
        if by_driver:
            self._counted[node] = by_driver
        return [each for devices in by_driver.values() for each in devices]

    def _has_other_source(self, node: Node) -> bool:
        """Whether its GPUs are given out in another way, which knows nothing of claims."""
        is_exact = (node.metadata.labels.get(POOL) or DEFAULT_POOL) in self._exact
        return is_exact or any(
            key.startswith((NVIDIA_GPU, "nvidia.com/mig-")) and str(amount) != "0"
            for key, amount in node.status.allocatable.items()
        )

    def _outdate(self, node: str | None) -> None:
        if node:
            self._known.pop(node, None)
        else:
            self._known.clear()
        for listener in self.listeners:
            listener(node)

    def _slice_changed(self, old: Slice | None, new: Slice | None) -> None:
        if old and new and old.spec == new.spec:
            return
        either = new or old
        assert either
        id_ = either.spec.driver, either.spec.pool.name  # Neither can be changed.
        pool = self._pools.setdefault(id_, _Pool())
        before = {each.spec.node_name for each in pool.slices.values()}
        if new:
            pool.slices[new.metadata.name] = new
        else:
            del pool.slices[either.metadata.name]
        pool.renew()
        now = {each.spec.node_name for each in pool.slices.values()}
        if not now:
            del self._pools[id_]
        for node in before | now:
            own = self._pools_on.setdefault(node, set())
            (own.add if node in now else own.discard)(id_)
            if not own:
                del self._pools_on[node]
        for node in before | now:
            self._outdate(node or None)

    def _class_changed(self, old: DeviceClass | None, new: DeviceClass | None) -> None:
        if not (old and new and old.spec == new.spec):
            self._outdate(None)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        either = new or old
        assert either
        if not new:
            self._counted.pop(either.metadata.name, None)
        is_same = old and new and _bearing_of(old) == _bearing_of(new)
        if not is_same and (self._pools or self._known):
            self._outdate(either.metadata.name)


def _bearing_of(node: Node) -> object:
    return node.metadata.labels, node.status.allocatable


def _reaches(device: Device, node: Node) -> bool:
    source = device.source
    if source.node_selector:
        return selects_node(source.node_selector, node)
    return source.all_nodes or source.node_name == node.metadata.name
