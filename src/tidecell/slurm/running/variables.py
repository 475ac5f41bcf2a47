"""The variables that describe an allocation, and the names of its nodes."""

import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_address
from itertools import groupby
from typing import NamedTuple

from tidecell.slurm.arrays import step_of
from tidecell.slurm.layouts import shares_of
from tidecell.slurm.plans import Plan
from tidecell.specs.hostlists import compress_hosts, expand_hosts
from tidecell.specs.reading.arrays import indexes_of

# Tidecell sets these for a gang. A Slurm script sets its own, and some trainers look for them.
RANKS = ("RANK", "NODE_RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# As in Slurm. Scripts count on it, and would otherwise clean up with `rm -r /*`.
DEFAULTS = {"TMPDIR": "/tmp"}
_GIVEN_FOR_TORCHRUN = ("PET_MASTER_ADDR", "PET_MASTER_PORT", "PET_NNODES", "PET_NODE_RANK")
_OF_THE_NODE = ("TIDECELL_", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_MPS_PIPE_DIRECTORY")


class Node(NamedTuple):
    """One of an allocation's."""

    name: str  # As Tidecell knows it.
    host: str  # As scripts can reach it.
    gpus: list[str]


def this_node(environment: Mapping[str, str], is_alone: bool) -> Node:
    """Scripts connect to the names in their node list, so one that leads elsewhere will not do."""
    name, address = environment["TIDECELL_NODE"], environment["TIDECELL_HOST"]
    gpus = list(filter(None, environment.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    for host in [name] * (name != "local") + [socket.gethostname()]:
        with suppress(OSError, ValueError):
            found = socket.gethostbyname(host)
            if found == address or (is_alone and ip_address(found).is_loopback):
                return Node(name, expand_hosts(host)[0], gpus)
    return Node(name, address, gpus)


def told_apart(nodes: Sequence[Node]) -> list[Node]:
    """Nodes that share one machine have one name, so each takes a loopback address of its own."""
    if len(nodes) == 1 or len({each.host for each in nodes}) > 1:
        return list(nodes)
    first = ip_address("127.0.0.1")
    return [node._replace(host=str(first + index)) for index, node in enumerate(nodes)]


def without_ranks(environment: Mapping[str, str]) -> dict[str, str]:
    defaults = environment.get("TIDECELL_DEFAULTS", "").split()
    return {
        name: value
        for name, value in environment.items()
        if name not in RANKS + _GIVEN_FOR_TORCHRUN
        and not (name.startswith("PET_") and f"{name}={value}" in defaults)
    }


def is_of_the_node(name: str) -> bool:
    """Whether a task has this variable from its own node, and not from `srun`."""
    return name.startswith(_OF_THE_NODE)


def of_job(plan: Plan, nodes: Sequence[Node], environment: Mapping[str, str]) -> dict[str, str]:
    """Those that are not known until it starts."""
    id_, count = int(environment["TIDECELL_JOB_ID"]), len(nodes)
    hosts = host_list([each.host for each in nodes])
    found: dict[str, object] = {
        "JOB_ID": id_,
        "JOBID": id_,
        "JOB_NODELIST": hosts,
        "NODELIST": hosts,
    }
    found |= {"JOB_NUM_NODES": count, "NNODES": count}
    found["TASKS_PER_NODE"] = counted(shares_of(max(plan.tasks, count), count))
    found |= {"JOB_CPUS_PER_NODE": counted([plan.cpus] * count), "CPUS_ON_NODE": plan.cpus}
    found |= {"JOB_UID": os.getuid(), "JOB_GID": os.getgid()}
    if restarts := int(environment["TIDECELL_RESTARTS"]):
        found["RESTART_COUNT"] = restarts
    if plan.array:
        indexes, index = list(indexes_of(plan.array)), int(environment["TIDECELL_ARRAY_INDEX"])
        found |= {
            "ARRAY_JOB_ID": id_ - indexes.index(index),  # An array's ids follow its first.
            "ARRAY_TASK_ID": index,
            "ARRAY_TASK_COUNT": len(indexes),
            "ARRAY_TASK_MIN": indexes[0],
            "ARRAY_TASK_MAX": indexes[-1],
            "ARRAY_TASK_STEP": step_of(indexes),
        }
    return {f"SLURM_{name}": str(value) for name, value in found.items()}


def of_batch_script(node: Node) -> dict[str, str]:
    found = dict.fromkeys(("SLURM_NODEID", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS"), "0")
    found |= {"SLURMD_NODENAME": node.host, "ENVIRONMENT": "BATCH"}
    if node.gpus:
        found |= {"SLURM_JOB_GPUS": ",".join(node.gpus), "SLURM_GPUS_ON_NODE": str(len(node.gpus))}
    return found


def host_list(hosts: list[str]) -> str:
    """It keeps their order, since scripts take the first for the node of rank 0."""
    short = compress_hosts(hosts)
    return short if expand_hosts(short) == hosts else ",".join(hosts)


def counted(amounts: list[int]) -> str:
    """`4(x2),3` for 4, 4 and 3."""
    runs = ((amount, len(list(run))) for amount, run in groupby(amounts))
    return ",".join(f"{amount}(x{n})" if n > 1 else str(amount) for amount, n in runs)
