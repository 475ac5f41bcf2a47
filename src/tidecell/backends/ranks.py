"""The variables by which PyTorch's ranks find each other. PET_ ones stand for torchrun's flags."""

from typing import NamedTuple

from tidecell.messages.actions import Launch

# By default each round waits 30 s for latecomers, and an agent that stalls for 15 s is expelled.
_RENDEZVOUS = "is_host=0,last_call_timeout=1,keep_alive_interval=5,keep_alive_max_attempt=12"
# Each shrink uses one. It is the rendezvous that ends a run of real failures.
_RESTARTS = 1_000_000


class Meeting(NamedTuple):
    address: str  # Of the rendezvous.
    host: str  # At which the others reach this replica.


def rank_variables(
    launch: Launch, addresses: dict[str, list[str]], meeting: Meeting | None
) -> dict[str, str]:
    if launch.revision or launch.job.ray:
        return {}
    roles = dict(sorted(launch.job.all_roles().items(), key=lambda each: not each[1].leader))
    low, high = (sum(role.replicas[end] for role in roles.values()) for end in (0, 1))
    variables = {"PET_NPROC_PER_NODE": str(len(launch.gpus) or 1)}
    if meeting:
        return variables | {
            "PET_NNODES": f"{low}:{high}",
            "PET_RDZV_BACKEND": "c10d",
            "PET_RDZV_ENDPOINT": meeting.address,
            "PET_RDZV_ID": f"{launch.workload}-{launch.restarts}",
            "PET_RDZV_CONF": _RENDEZVOUS,
            "PET_LOCAL_ADDR": meeting.host,
            "PET_MAX_RESTARTS": str(_RESTARTS),
            # Else the workers share the agents' store, and growth hangs.
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        }
    if low < high:
        return variables
    host, _, port = addresses[next(iter(roles))][0].rpartition(":")
    variables |= {"PET_MASTER_ADDR": host, "PET_MASTER_PORT": port}
    if high == 1:
        return variables  # Some trainers take any rank to mean a distributed run.
    earlier = list(roles.values())[: list(roles).index(launch.role)]
    rank = str(launch.replica + sum(role.replicas.high for role in earlier))
    variables |= {"PET_NNODES": str(high), "PET_NODE_RANK": rank}
    variables |= {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": str(high)}
    variables |= {"RANK": rank, "NODE_RANK": rank}
    # With several GPUs it starts a process for each, and must number those itself.
    return variables | ({"LOCAL_RANK": "0"} if len(launch.gpus) <= 1 else {})
