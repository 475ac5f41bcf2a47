"""The variables by which PyTorch's ranks find each other. PET_ ones stand for torchrun's flags."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from tidecell.messages.actions import Launch

# By default each round waits 30 s for latecomers, and an agent that stalls for 15 s is expelled.
_RENDEZVOUS = "is_host=0,last_call_timeout=1,keep_alive_interval=5,keep_alive_max_attempt=12"
# Each shrink uses one. It is the rendezvous that ends a run of real failures.
_RESTARTS = 1_000_000
# torchrun also takes its flag shortened, and MPI's launchers take `-n` or `-np`.
_WORKERS = re.compile(
    r"(?:--nproc(?:[-_]per[-_]node)?|--num[-_]processes|mpi(?:run|exec) (?:\S+ ){0,20}?-np?)"
    r"[= ]+['\"]?(\w+)"
)


class Rendezvous(NamedTuple):
    """Where the ranks of an elastic job meet."""

    address: str  # Of the rendezvous.
    host: str  # At which the others reach this replica.


def workers_of(launch: Launch, variables: Mapping[str, object]) -> int:
    """How many processes share the replica's CPUs: one for each GPU, unless it says otherwise."""
    command = launch.job.all_roles()[launch.role].command or launch.job.command or ""
    flag = _WORKERS.search(command if isinstance(command, str) else " ".join(command))
    stated = str(flag[1] if flag else variables.get("PET_NPROC_PER_NODE"))
    if stated == "cpu" or (stated == "auto" and not launch.gpus):
        return max(1, launch.cpu // 1000)
    return max(1, int(stated[:9]) if stated.isdecimal() else len(launch.gpus))


def rank_variables(
    launch: Launch, addresses: dict[str, list[str]], rendezvous: Rendezvous | None
) -> dict[str, str]:
    if launch.revision or launch.job.ray:
        return {}
    roles = dict(sorted(launch.job.all_roles().items(), key=lambda each: not each[1].leader))
    low, high = (sum(role.replicas[end] for role in roles.values()) for end in (0, 1))
    if rendezvous:
        return {
            "PET_NNODES": f"{low}:{high}",
            "PET_RDZV_BACKEND": "c10d",
            "PET_RDZV_ENDPOINT": rendezvous.address,
            "PET_RDZV_ID": f"{launch.workload}-{launch.restarts}",
            "PET_RDZV_CONF": _RENDEZVOUS,
            "PET_LOCAL_ADDR": rendezvous.host,
            "PET_MAX_RESTARTS": str(_RESTARTS),
            # Else the workers share the agents' store, and growth hangs.
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        }
    if low < high or not addresses[next(iter(roles))]:  # The first role may have left already.
        return {}
    host, _, port = addresses[next(iter(roles))][0].rpartition(":")
    variables = {"PET_MASTER_ADDR": host, "PET_MASTER_PORT": port}
    if high == 1:
        return variables  # Some trainers take any rank to mean a distributed run.
    earlier = list(roles.values())[: list(roles).index(launch.role)]
    rank = str(launch.replica + sum(role.replicas.high for role in earlier))
    variables |= {"PET_NNODES": str(high), "PET_NODE_RANK": rank}
    variables |= {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": str(high)}
    variables |= {"RANK": rank, "NODE_RANK": rank}
    # With several GPUs it starts a process for each, and must number those itself.
    return variables | ({"LOCAL_RANK": "0"} if len(launch.gpus) <= 1 else {})
