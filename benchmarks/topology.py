"""How long a large gang with segments takes to reclaim a full cluster."""

import gc
from statistics import median
from time import perf_counter

from benchmarks.rig import TENANTS, Rig
from tidecell.messages.inputs import Apply
from tidecell.specs import Nodes, Tenant, Topology

GPUS, GANG, SEGMENT, REPEATS = 65_536, 4096, 16, 3
NODES_IN_A_RACK, RACKS_IN_A_BLOCK = 32, 32
OWNERS = {
    "as the owner of a block": [{"cell": "block"}],
    "as the owner of nodes": [{"cell": "node", "count": GPUS // 8 // len(TENANTS)}],
    "by priority": [],
}
LEVELS = Topology(levels={"block": "block"})
RACKS = [
    Nodes(
        names=f"r{rack}-[1-{NODES_IN_A_RACK}]",
        rack=f"r{rack}",
        labels={"block": f"b{rack // RACKS_IN_A_BLOCK}"},
    )
    for rack in range(GPUS // 8 // NODES_IN_A_RACK)
]


def reclaim(guarantee, size):
    """Other tenants' jobs of one size fill the cluster before the gang arrives."""
    owners = [Tenant(name=name, guarantee=guarantee) for name in TENANTS]
    rig = Rig(GPUS, declared=[LEVELS, *RACKS, *owners])
    others = TENANTS[1:]
    jobs = (rig.submission(others[i % len(others)], size) for i in range(GPUS // size))
    assert len(rig.step(Apply(tuple(jobs)))) == GPUS // size
    gang = rig.submission(TENANTS[0], 8, replicas=GANG // 8, segment=SEGMENT, priority="P1")
    gc.collect()
    began = perf_counter()
    launches = rig.step(Apply((gang,)))
    seconds = perf_counter() - began
    own = [launch for launch in launches if launch.job.priority == "P1"]
    racks = {(launch.replica // SEGMENT, launch.node.partition("-")[0]) for launch in own}
    assert (len(own), len(racks)) == (GANG // 8, GANG // 8 // SEGMENT)
    return seconds


def main():
    for how, guarantee in OWNERS.items():
        whole, small = (median(reclaim(guarantee, size) for _ in range(REPEATS)) for size in (8, 1))
        print(
            f"a {GANG:,}-GPU gang with segments reclaims {GPUS:,} full GPUs {how}: "
            f"{whole:.2f} s from jobs of a node, {small:.2f} s from jobs of a GPU (1)"
        )
