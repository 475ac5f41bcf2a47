"""The levels above the node, such as racks in blocks, and each node's place in them."""

from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tidecell.specs.base import Name, Spec
from tidecell.specs.hardware import Node

RACK = "rack"
MAX_LEVELS = 8
IN_EVERY_NODE = frozenset({"slice", "gpu", "node"})

Levels = dict[str, tuple[str, ...]]  # Largest first, each with the labels that may give it.
Path = tuple[str, ...]  # A node's domain at each level, or "" where it has none.

# The labels of Kubernetes, NVIDIA's GPU Operator and Topograph, GKE and EKS.
KNOWN_LEVELS: Levels = {
    "zone": ("topology.kubernetes.io/zone",),
    "core": (
        "fabric.topograph.run/tier-2",
        "network.topology.nvidia.com/core",
        "topology.k8s.aws/network-node-layer-1",
    ),
    "spine": (
        "fabric.topograph.run/tier-1",
        "network.topology.nvidia.com/spine",
        "topology.k8s.aws/network-node-layer-2",
    ),
    "block": (
        "cloud.google.com/gce-topology-block",
        "fabric.topograph.run/tier-0",
        "network.topology.nvidia.com/leaf",
        "topology.k8s.aws/network-node-layer-3",
    ),
    RACK: (
        "nvidia.com/gpu.clique",
        "accelerator.topograph.run/domain",
        "network.topology.nvidia.com/accelerator",
        "cloud.google.com/gce-topology-subblock",
        "topology.k8s.aws/ultraserver-id",
    ),
}


class Topology(Spec):
    """The levels above the node, largest first, each with the node label that names its domains."""

    kind: Literal["Topology"] = "Topology"
    name: Literal["default"] = "default"
    levels: Annotated[dict[Name, Annotated[str, Field(min_length=1)]], Field(max_length=MAX_LEVELS)]

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        by_label: dict[str, str] = {}
        for level, label in self.levels.items():
            if level in IN_EVERY_NODE:
                raise ValueError(f"level {level!r} is built in; list only those above the node")
            if by_label.setdefault(label, level) != level:
                raise ValueError(f"levels {by_label[label]!r} and {level!r} have the same label")
        return self


def levels_for(topology: Topology | None, nodes: Iterable[Node]) -> Levels:
    """By default they are the known levels whose labels some node has. `rack` is always one."""
    if topology:
        levels: Levels = {level: (label,) for level, label in topology.levels.items()}
    else:
        used = {label for node in nodes for label in node.labels}
        levels = {level: own for level, own in KNOWN_LEVELS.items() if not used.isdisjoint(own)}
    if RACK in levels:
        return levels
    listed = {label for own in levels.values() for label in own}
    return levels | {RACK: tuple(label for label in KNOWN_LEVELS[RACK] if label not in listed)}


def path_of(node: Node, levels: Levels) -> Path:
    """A node's `rack` key counts for more than any label."""
    return tuple(
        (node.rack if level == RACK else None)
        or next(filter(None, map(node.labels.get, labels)), "")
        for level, labels in levels.items()
    )
