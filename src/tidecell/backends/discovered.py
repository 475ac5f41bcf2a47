"""The nodes of a platform as a configuration: machines that are alike make one type."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from math import isclose
from typing import Any

from pydantic import ValidationError

from tidecell.backends.protocol import Books
from tidecell.messages.inputs import Apply
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.specs import Configuration, Declaration, InputError, Node, Nodes, NodeType
from tidecell.specs.base import is_name
from tidecell.specs.faults import first_fault
from tidecell.specs.hardware import BUILT_IN_RESOURCES
from tidecell.specs.quantities import MAX_AMOUNT, MAX_BYTES

_DECLARED = ("levels", "speed", "bandwidth", "interference")
_ALIKE = 0.03  # Machines of one model differ a little in what their kernels keep.
_GI = 2**30


@dataclass(slots=True)
class Machine:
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

    def is_like(self, other: "Machine") -> bool:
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
        name = self.type or (f"{self.gpu}x{self.gpu_model.lower() or 'gpu'}" if self.gpu else None)
        return (name, f"{name}-{size}") if name else (f"cpu-{size}", f"cpu-{size}")


class DiscoveredHardware:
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

    def adopt(self, books: Books) -> bool:
        """Change all that work and guarantees allow. Returns whether that was everything."""
        known, fault = books.configuration, ""
        for wanted in _choices(known, self._machines()):
            try:
                if wanted != known:
                    books.accept(Apply(configuration=wanted))
                break
            except RefusedError as error:
                fault = fault or str(error)
        if fault and fault != self._fault:
            message = f"the nodes have changed, but some are kept as they were: {fault}"
            books.alert(Reason("hardware_changed", message))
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


def _choices(known: Configuration, machines: dict[str, Machine]) -> Iterator[Configuration]:
    """All that was found, and then less and less of it."""
    found = _configured(known, machines)
    yield from _fallbacks(known, found)
    # A new type or pool is refused while some guarantee does not say which it means.
    kinds = {(node.pool, node.type) for node in known.nodes.values()}
    usual = {name: node for name, node in found.nodes.items() if (node.pool, node.type) in kinds}
    yield from _fallbacks(known, _with(known, found.node_types, usual))


def _fallbacks(known: Configuration, found: Configuration) -> Iterator[Configuration]:
    yield found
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
    had = [old] if old and (old == usual or old.startswith(longer)) else []
    names = chain(
        had, [name for name in groups if machine.is_like(groups[name][0])], [usual, longer]
    )
    every = chain(names, (f"{longer}-{number}" for number in count(2)))
    return next(name for name in every if name not in groups or machine.is_like(groups[name][0]))


def _node_type(name: str, group: list[Machine], known: NodeType | None) -> NodeType:
    """What is beyond a type's bounds is left out, so that one odd node stops no other."""
    first = group[0]
    least = {key: min(each.room.get(key, 0) for each in group) for key in first.room}
    custom = (key for key in least if key not in BUILT_IN_RESOURCES and is_name(key))
    found = {
        "name": name,
        "cpu": min(MAX_AMOUNT, least.get("cpu", 0) / 1000),
        "memory": f"{min(MAX_BYTES, least.get('memory', 0))}B",
        "disk": f"{min(MAX_BYTES, least.get('disk', 0))}B",
        "gpu": first.gpu,
        "gpu_model": first.gpu_model,
        "gpu_memory": f"{min(each.gpu_memory for each in group)}B",
        "custom": {key: min(MAX_AMOUNT, least[key]) for key in custom},
    }
    declared = _declared_in(known) if known else {}
    for levels in filter(None, (declared.get("levels"), _measured_in(group))):
        try:
            return NodeType.model_validate(found | declared | {"levels": levels})
        except ValidationError:
            continue  # They are for another number of GPUs.
    return NodeType.model_validate(found | declared | {"levels": {}})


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
    return known.model_copy(update={"node_types": types, "nodes": ordered})
