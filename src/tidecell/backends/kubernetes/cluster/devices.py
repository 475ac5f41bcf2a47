"""A node's GPUs, from what its device plugin offers and its feature discovery says of them."""

import re
from dataclasses import dataclass, field

from tidecell.backends.kubernetes.claims.devices import NodeDevices
from tidecell.backends.kubernetes.client.amounts import offered, resource_name
from tidecell.backends.kubernetes.client.objects import Node
from tidecell.backends.kubernetes.vocabulary import NVIDIA_GPU
from tidecell.specs.hardware import MAX_GPUS_IN_NODE, MAX_SLICES_IN_NODE
from tidecell.specs.mig import PROFILE
from tidecell.specs.topology import short_model

_RENAMED = ".shared"  # What the plugin adds to a resource's name under `renameByDefault`.
_GKE = "cloud.google.com/gke-"
_MI, _GI = 2**20, 2**30


@dataclass(slots=True)
class Devices:
    """The GPUs of one node, and how they are divided."""

    gpu: int = 0
    model: str = ""
    memory: int = 0  # Of a whole card.
    mig: str = ""  # The profile, under the strategy `single`.
    replicas: dict[str, int] = field(default_factory=dict)


def devices_of(node: Node, exact: bool) -> Devices:
    """With `exact`, Tidecell gives out the GPUs itself, so the plugin's replicas do not count."""
    labels, capacity = node.metadata.labels, offered(node.status.capacity)
    parts = [
        key
        for key in node.status.capacity
        if key.startswith(("nvidia.com/mig-", NVIDIA_GPU + _RENAMED))
        if capacity[resource_name(key)]
    ]
    replicas = {
        resource_name(key): _replicas(labels, key, capacity[resource_name(key)])
        for key in (NVIDIA_GPU, *parts)
    }
    count = -(-capacity["gpu"] // replicas["gpu"])
    if not count and (exact or not parts):
        # The plugin has yet to start. With parts, the label counts the cards that they are on.
        count = _number(labels, f"{NVIDIA_GPU}.count")
    if not (count or parts):
        return Devices()
    count = min(MAX_GPUS_IN_NODE, count)
    replicas["gpu"] = 1 if exact else min(replicas["gpu"], MAX_SLICES_IN_NODE // (count or 1))
    # A renamed resource is listed even with one replica, as nothing else says that it is a GPU.
    listed = {name: n for name, n in replicas.items() if n > 1 or name.endswith(_RENAMED)}
    product = labels.get(f"{NVIDIA_GPU}.product", "")
    card, _, profile = product.removesuffix("-SHARED").partition("-MIG-")
    profile = profile or labels.get(f"{_GKE}gpu-partition-size", "")
    model, memory = short_model(card), _number(labels, f"{NVIDIA_GPU}.memory") * _MI
    if not PROFILE.match(profile):
        return Devices(count, model, memory, "", listed)
    # The label then gives an instance's memory.
    return Devices(count, model, _memory_named_in(card), profile, listed)


def claimable_in(published: NodeDevices) -> Devices:
    """Those of a node whose GPUs are given out by resource claims."""
    assert published.card
    product = published.card.text("productName")
    memory = min((each.memory for each in published.gpus), default=_memory_named_in(product))
    return Devices(min(MAX_GPUS_IN_NODE, len(published.gpus)), short_model(product), memory)


def _memory_named_in(product: str) -> int:
    """Most products have their memory in their name."""
    named = re.search(r"\b([0-9]{1,4})GB\b", product)
    return (int(named[1]) if named else 24 if short_model(product) == "A30" else 0) * _GI


def _replicas(labels: dict[str, str], key: str, capacity: int) -> int:
    """How many of a resource share one device."""
    plain = key.removesuffix(_RENAMED)
    devices, stated = _number(labels, f"{plain}.count"), _number(labels, f"{plain}.replicas")
    stated = stated or _number(labels, f"{_GKE}max-shared-clients-per-gpu")
    # Labels change before or after the plugin does, and HAMi's plugin sets none of its own.
    if not capacity or capacity == devices:
        return 1
    if stated > 1:
        return stated
    is_partitioned = f"{_GKE}gpu-partition-size" in labels
    return capacity // devices if devices and not (capacity % devices or is_partitioned) else 1


def _number(labels: dict[str, str], key: str) -> int:
    text = labels.get(key, "")
    return int(text) if text.isdecimal() and len(text) < 10 else 0
