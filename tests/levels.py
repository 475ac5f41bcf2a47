"""Clusters with levels above the node. Node b1r2n3 is the third of rack r2 in block b1."""

from tests.harness import Nodes, NodeType
from tidecell.messages.inputs import Cordon, Uncordon
from tidecell.specs import Topology

LEVELS = Topology(levels={"block": "example.com/block", "rack": "example.com/rack"})


def tree(*blocks, gpu=4, kind="g", **fields):
    """Each block is a list of its racks' sizes."""
    racks = [
        Nodes(
            names=f"b{block}r{rack}n[1-{size}]",
            type=kind,
            labels={"example.com/block": f"b{block}", "example.com/rack": f"r{rack}"},
        )
        for block, sizes in enumerate(blocks, 1)
        for rack, size in enumerate(sizes, 1)
        if size
    ]
    node_type = NodeType(name=kind, gpu=gpu, cpu=64, memory="256Gi", gpu_memory="24Gi", **fields)
    return [LEVELS, node_type, *racks]


def racks_of(world, name):
    """Of each replica, by index."""
    return [node.partition("n")[0] for node in world.nodes_of(name)]


def blocks_of(world, name):
    return {node.partition("r")[0] for node in world.nodes_of(name)}


def segments_of(world, name, size):
    """The racks of each run of ranks."""
    racks = {}
    for replica in world.replicas(name):
        racks.setdefault(replica.index // size, set()).add(replica.node.partition("n")[0])
    return racks


def has_whole_segments(world, name, size):
    segments = segments_of(world, name, size)
    is_whole = world.size(name) == len(segments) * size
    return bool(segments) and is_whole and all(len(racks) == 1 for racks in segments.values())


def occupy(world, *nodes, **fields):
    """Put a job, named after its node, on each of these. It may not be stopped."""
    for node in nodes:
        others = [each.name for each in world.core.nodes() if each.state == "ready"]
        others.remove(node)
        world.tell(*(Cordon(name, drain=False) for name in others))
        world.submit(node, gpu=4, **{"priority": "P1"} | fields)
        world.tell(*(Uncordon(name) for name in others))
