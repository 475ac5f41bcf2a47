"""The one node of the local back end: what was discovered, with what users add to it."""

from collections.abc import Sequence

from pydantic import ValidationError

from tidecell.specs import Configuration, Declaration, InputError, Node, Nodes, NodeType
from tidecell.specs.hardware import CO_LOCATE_LABEL
from tidecell.specs.hostlists import expand_hosts
from tidecell.specs.quantities import plural
from tidecell.specs.reading.faults import first_fault

# Not the host name, which changes under a laptop or a container and would orphan the records.
NODE = "local"
_LABELS = {CO_LOCATE_LABEL: "true"}


class LocalHardware:
    """The hardware of the local back end."""

    def __init__(self, found: NodeType) -> None:
        self.found = found

    def applying(
        self, configuration: Configuration, declarations: Sequence[Declaration]
    ) -> Configuration:
        types = [each for each in declarations if isinstance(each, NodeType)]
        type_name = types[0].name if len(types) == 1 else configuration.nodes[NODE].type
        applied = configuration.applying(self._completed(each, type_name) for each in declarations)
        used = applied.nodes[NODE].type
        for each in types:
            if each.name != used:
                message = (
                    f"no node would have the type {each.name!r}: this machine's is {used!r}. "
                    f"Use that name, or add Nodes with names: {NODE} and this type"
                )
                raise InputError(message, (each.kind, each.name))
        return _with(applied, applied.node_types[used], applied.nodes[NODE])

    def without(self, configuration: Configuration, kind: str, name: str) -> Configuration:
        """Deleting the node or its type takes away only what users declared of it."""
        node = configuration.nodes[NODE]
        if (kind, name) == ("NodeType", node.type):
            return _with(configuration, self.found, node)
        if (kind, name) == ("Nodes", NODE):
            return _with(configuration, configuration.node_types[node.type], None)
        return configuration.without(kind, name)

    def rediscovered(self, configuration: Configuration, before: NodeType | None) -> Configuration:
        """With the hardware found now in place of that found `before`, and users' changes kept."""
        if before is None:
            return _with(configuration, self.found, None)
        node = configuration.nodes[NODE]
        known = configuration.node_types[node.type]
        changes = {name: value for name, value in known if value != getattr(before, name)}
        own = {name: n for name, n in known.custom.items() if before.custom.get(name) != n}
        changes["custom"] = self.found.custom | own
        if self.found.gpu != before.gpu:
            changes = {k: v for k, v in changes.items() if k not in ("gpu", "levels")}
        return _with(configuration, self.found.model_copy(update=changes), node)

    def _completed(self, document: Declaration, type_name: str) -> Declaration:
        subject = (document.kind, document.name)
        if isinstance(document, Nodes):
            if expand_hosts(document.names) != [NODE]:
                message = (
                    f"the local back end has one node, named {NODE}. "
                    "Other nodes can be declared only for `tidecell simulate`"
                )
                raise InputError(message, subject)
            update = {"type": document.type or type_name, "labels": _LABELS | document.labels}
            return document.model_copy(update=update)
        if not isinstance(document, NodeType):
            return document
        if document.gpu > self.found.gpu:
            message = (
                f"this machine has {plural(self.found.gpu, 'GPU')}, not {document.gpu}. "
                "`tidecell up --fake-gpus N` pretends to have more"
            )
            raise InputError(message, subject)
        stated = document.model_dump(exclude_unset=True)
        found = self.found.model_dump()
        if stated.get("gpu", self.found.gpu) != self.found.gpu:
            del found["levels"]
        stated["custom"] = self.found.custom | document.custom
        try:
            return NodeType.model_validate(found | stated)
        except ValidationError as error:
            raise InputError(first_fault(error, found | stated)[1], subject) from None


def _with(configuration: Configuration, node_type: NodeType, node: Node | None) -> Configuration:
    node = node or Node(type=node_type.name, labels=_LABELS)
    return configuration.model_copy(
        update={
            "node_types": {node_type.name: node_type},
            "nodes": {NODE: node.model_copy(update={"type": node_type.name})},
        }
    )
