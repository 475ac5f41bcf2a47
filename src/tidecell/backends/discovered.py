"""The nodes of a platform as a configuration: machines that are alike make one type."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from math import isclose
from typing import Any

from pydantic import ValidationError

from tidecell.backends.implied import with_implied
from tidecell.backends.protocol import CoreHandle
from tidecell.messages.inputs import Apply
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.specs import Configuration, Declaration, InputError, Node, Nodes, NodeType, Pool
from tidecell.specs.base import is_name
from tidecell.specs.hardware import BUILT_IN_RESOURCES
from tidecell.specs.hostlists import expand_hosts
from tidecell.specs.quantities import MAX_AMOUNT, MAX_BYTES
from tidecell.specs.reading.faults import first_fault

_DECLARED = ("levels", "speed", "bandwidth", "interference")
_ALIKE = 0.03  # Machines of one model differ a little in what their kernels keep.
_GI = 2**30
_SIZED = re.compile(r"(.+)-([0-9]+)c-([0-9]+)g(?:-[0-9]+)?")


@dataclass(slots=True)
class Machine:
    """One node as its platform describes it."""

    pool: str
    rack: str | None
    labels: dict[str, str]
    type: str | None  # If it names one.
    gpu: int
    gpu_model: str
    gpu_memory: int
    size: tuple[int, int]  # Thousandths of a CPU, and bytes of memory.
    room: dict[str, int]  # What work may use of each resource but GPUs, in the core's units.
    levels: dict[str, list[list[int]]] = field(default_factory=dict)
    mig: str = ""
    replicas: dict[str, int] = field(default_factory=dict)
    # Whether its back end reports what it lacks of its type as others' use. Only then can a type
    # have more than its smallest node.
    reports_lack: bool = False

    def is_like(self, other: "Machine") -> bool:
        if (self.mig, self.replicas) != (other.mig, other.replicas):
            return False
        if (self.type, self.gpu, self.gpu_model) != (other.type, other.gpu, other.gpu_model):
            return False
        sizes = zip(self.size, other.size, strict=True)
        return self.type is not None or (
            self.gpu_memory == other.gpu_memory
            and self.room.keys() == other.room.keys()
            and all(isclose(*pair, rel_tol=_ALIKE) for pair in sizes)
        )

    def names(self) -> tuple[str, str]:
        """For its type: the usual one, and one that tells it from a type that has that."""
        size = f"{round(self.size[0] / 1000)}c-{round(self.size[1] / _GI)}g"
        name = self.type or self._gpus()
        return (name, f"{name}-{size}") if name else (f"cpu-{size}", f"cpu-{size}")

    def may_keep(self, name: str) -> bool:
        """Whether a name suits it, though the machine that gave it was a little different."""
        usual, longer = self.names()
        own, other = _SIZED.fullmatch(longer), _SIZED.fullmatch(name)
        if not (own and other and own[1] == other[1]):
            return name == usual
        sizes = ((int(own[i]), int(other[i])) for i in (2, 3))
        return all(isclose(*pair, rel_tol=2 * _ALIKE) for pair in sizes)

    def _gpus(self) -> str:
        """Such as `8xa100`, `8xa100-shared10`, `56xa100-1g.10gb` or `a100-mig`."""
        model, shared = self.gpu_model.lower() or "gpu", max(self.replicas.values(), default=1)
        is_split = not self.gpu and any(key.startswith("mig-") for key in self.room)
        if not (self.gpu or is_split or self.replicas):
            return ""
        parts = [f"{self.gpu}x{model}" if self.gpu else model, self.mig or "mig" * is_split]
        return "-".join(filter(None, [*parts, f"shared{shared}" if shared > 1 else ""]))


class DiscoveredHardware:
    """The hardware of a back end whose nodes are found, and never declared."""

    def __init__(self, machines: Callable[[], dict[str, Machine]], advice: str) -> None:
        """`advice` is for whoever declares nodes."""
        self._machines = machines
        self._advice = advice
        self._fault = ""

    def applying(
        self, configuration: Configuration, declarations: Sequence[Declaration]
    ) -> Configuration:
        return configuration.applying(self._completed(each, configuration) for each in declarations)

    def without(self, configuration: Configuration, kind: str, name: str) -> Configuration:
        """Deleting a type that nodes have takes away only what users declared of it."""
        if kind == "Nodes":
            raise InputError(self._advice)
        if kind == "NodeType" and any(node.type == name for node in configuration.nodes.values()):
            bare = configuration.node_types[name].model_dump(exclude=set(_DECLARED))
            return configuration.applying([NodeType.model_validate(bare)])
        return configuration.without(kind, name)

    def adopt(self, core: CoreHandle) -> bool:
        """Change all that work and guarantees allow. Returns whether that was everything."""
        known, machines = core.configuration, self._machines()
        found = _configured(known, machines)
        # Work may wait in a pool that is scaled to zero, which is no fault.
        if fault := _refusal_of(found, core) and _refusal_of(_with_pools(found, known), core):
            for wanted in _fallbacks(known, found):
                if not _refusal_of(wanted, core):
                    break
            _drop_spare_nodes(core, machines)
        if fault and fault != self._fault:
            message = f"the nodes have changed, but some are kept as they were: {fault}"
            core.alert(Reason("hardware_changed", message))
        self._fault = fault
        return not fault

    def _completed(self, document: Declaration, configuration: Configuration) -> Declaration:
        subject = (document.kind, document.name)
        if isinstance(document, Nodes):
            raise InputError(self._advice, subject)
        if not isinstance(document, NodeType):
            return document
        if not any(node.type == document.name for node in configuration.nodes.values()):
            return document
        both = configuration.node_types[document.name].model_dump() | _declared_in(document)
        if not document.levels:
            nodes, machines = configuration.nodes.items(), self._machines()
            own = (machines.get(name) for name, node in nodes if node.type == document.name)
            both["levels"] = _measured_in(filter(None, own))
        try:
            return NodeType.model_validate(both)
        except ValidationError as error:
            raise InputError(first_fault(error, both)[1], subject) from None


def _refusal_of(wanted: Configuration, core: CoreHandle) -> str:
    """Apply it, or say why that is refused."""
    try:
        if wanted != core.configuration:
            core.accept(Apply(configuration=wanted))
    except RefusedError as error:
        return str(error)
    return ""


def _with_pools(found: Configuration, known: Configuration) -> Configuration:
    before, now = ({node.pool for node in each.nodes.values()} for each in (known, found))
    emptied = {name: Pool(name=name) for name in sorted(before - now)}
    return found.model_copy(update={"pools": emptied | found.pools})


def _drop_spare_nodes(core: CoreHandle, machines: dict[str, Machine]) -> None:
    """Of the nodes that have gone, keep only as many as the guarantees need."""
    tenants = core.configuration.tenants
    pinned = {name for each in tenants if each.pinned for name in expand_hosts(each.pinned)}
    gone: dict[tuple[str, str], list[str]] = {}
    for name, node in core.configuration.nodes.items():
        if name not in machines and name not in pinned:
            gone.setdefault((node.pool, node.type), []).append(name)
    for names in gone.values():
        step = len(names)
        while step:
            known, leaving = core.configuration, set(names[-step:])
            nodes = {name: node for name, node in known.nodes.items() if name not in leaving}
            if _refusal_of(known.model_copy(update={"nodes": nodes}), core):
                step //= 2
            else:
                del names[-step:]
                step = min(step, len(names))


def _fallbacks(known: Configuration, found: Configuration) -> Iterator[Configuration]:
    """Less and less of what was found."""
    if known.nodes.keys() - found.nodes.keys():
        yield _with(known, known.node_types | found.node_types, known.nodes | found.nodes)
    yield _with(known, found.node_types | known.node_types, found.nodes | known.nodes)


def _configured(known: Configuration, machines: dict[str, Machine]) -> Configuration:
    """Nodes that are known keep their order and, if they can, the names of their types."""
    new = sorted(machines.keys() - known.nodes.keys(), key=lambda n: (machines[n].size, n))
    groups: dict[str, list[Machine]] = {}
    nodes: dict[str, Node] = {}
    for name in [*(name for name in known.nodes if name in machines), *new]:
        machine, old = machines[name], known.nodes.get(name)
        type_name = _type_for(machine, old.type if old else None, groups)
        groups.setdefault(type_name, []).append(machine)
        nodes[name] = Node.model_construct(
            type=type_name, pool=machine.pool, rack=machine.rack, labels=machine.labels
        )
    types = {name: each for name, each in known.node_types.items() if _has_declared(each)}
    types |= {name: _node_type(name, group, types.get(name)) for name, group in groups.items()}
    return _with(known, types, nodes)


def _type_for(machine: Machine, old: str | None, groups: dict[str, list[Machine]]) -> str:
    usual, longer = machine.names()
    had = [old] if old and machine.may_keep(old) else []
    names = chain(
        had, [name for name in groups if machine.is_like(groups[name][0])], [usual, longer]
    )
    every = chain(names, (f"{longer}-{number}" for number in count(2)))
    return next(name for name in every if name not in groups or machine.is_like(groups[name][0]))


def _node_type(name: str, group: list[Machine], known: NodeType | None) -> NodeType:
    """What is beyond a type's bounds is left out, so that one odd node stops no other."""
    first = group[0]
    keys = dict.fromkeys(key for each in group for key in each.room)
    amounts = {key: [each.room.get(key, 0) for each in group] for key in keys}
    least = _resources({key: min(each) for key, each in amounts.items()})
    most = _resources({key: max(each) for key, each in amounts.items()})
    most = most if first.reports_lack else least
    found = most | {
        "name": name,
        "least": {key: amount for key, amount in least.items() if amount != most[key]},
        "gpu": first.gpu,
        "gpu_model": first.gpu_model,
        "gpu_memory": f"{min(each.gpu_memory for each in group)}B",
        "mig": first.mig,
        "time_slices": {
            key: n for key, n in first.replicas.items() if key in ("gpu", *most["custom"])
        },
    }
    declared = _declared_in(known) if known else {}
    for levels in filter(None, (declared.get("levels"), _measured_in(group))):
        try:
            return NodeType.model_validate(found | declared | {"levels": levels})
        except ValidationError:
            continue  # They are for another number of GPUs.
    return NodeType.model_validate(found | declared | {"levels": {}})


def _resources(room: dict[str, int]) -> dict[str, Any]:
    custom = (key for key in room if key not in BUILT_IN_RESOURCES and is_name(key))
    return {
        "cpu": min(MAX_AMOUNT, room.get("cpu", 0) / 1000),
        "memory": f"{min(MAX_BYTES, room.get('memory', 0))}B",
        "disk": f"{min(MAX_BYTES, room.get('disk', 0))}B",
        "custom": {key: min(MAX_AMOUNT, room[key]) for key in custom},
    }


def _measured_in(machines: Iterable[Machine]) -> dict[str, list[list[int]]]:
    return next((each.levels for each in machines if each.levels), {})


def _declared_in(node_type: NodeType) -> dict[str, Any]:
    return node_type.model_dump(include=set(_DECLARED))


def _has_declared(node_type: NodeType) -> bool:
    return any(getattr(node_type, key) != NodeType.model_fields[key].default for key in _DECLARED)


def _with(
    known: Configuration, types: dict[str, NodeType], nodes: dict[str, Node]
) -> Configuration:
    ordered = dict.fromkeys(name for name in known.nodes if name in nodes) | nodes
    return with_implied(known.model_copy(update={"node_types": types, "nodes": ordered}), known)
