"""Nodes of eight A100s, as NVIDIA's device plugin and feature discovery show them when divided."""

from tests.kubernetes.objects import node

GPU, MIG, A100 = "nvidia.com/gpu", "nvidia.com/mig-3g.40gb", "NVIDIA-A100-SXM4-80GB"
_INSTANCES = {"product": f"{A100}-MIG-3g.40gb", "count": 16, "memory": 40192, "replicas": 1}
# What each offers, and the labels of each resource beyond those of whole cards.
_WAYS = {
    "mixed": ({GPU: 0, MIG: 16}, {GPU: {"replicas": 0}, MIG: _INSTANCES}),
    "mixed and shared": ({f"{MIG}.shared": 32}, {MIG: _INSTANCES | {"replicas": 2}}),
    "single": ({GPU: 16}, {GPU: _INSTANCES}),
    "time-slicing": ({GPU: 80}, {GPU: {"product": f"{A100}-SHARED", "replicas": 10}}),
    "renamed": ({f"{GPU}.shared": 32}, {GPU: {"replicas": 4, "sharing-strategy": "mps"}}),
    "hami": ({GPU: 80}, {GPU: {"replicas": 1}}),
}


def sliced(name, way):
    offered, features = _WAYS[way]
    made = node(name)
    for resource, own in features.items():
        made["metadata"]["labels"] |= {f"{resource}.{k}": str(v) for k, v in own.items()}
    room = {k: v for k, v in made["status"]["capacity"].items() if k != GPU}
    room |= {key: str(count) for key, count in offered.items()}
    made["status"] |= {"capacity": room, "allocatable": room}
    return made
