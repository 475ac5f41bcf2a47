"""Nodes and partitions as Slurm describes them."""

from typing import NamedTuple

from tidecell.slurm.hardware import Hardware

SHORT_STATES = {
    "allocated": "alloc",
    "down": "down",
    "drained": "drain",
    "draining": "drng",
    "idle": "idle",
    "mixed": "mix",
}


class Node(NamedTuple):
    """Memory is in megabytes."""

    name: str
    partition: str
    is_default: bool
    state: str
    reason: str
    cpus: int
    cpus_used: int
    memory: int
    memory_used: int
    gpus: int
    gpus_used: float
    model: str
    features: str

    @property
    def is_out(self) -> bool:
        return self.state in ("down", "drained", "draining")

    def gres(self, count: float) -> str:
        return f"gpu:{f'{self.model}:' * bool(self.model)}{count:g}" if self.gpus else "(null)"


def nodes_of(hardware: Hardware) -> list[Node]:
    found = []
    for node in hardware.nodes:
        gpus_used = node["gpu_seated"] + node["gpu_lent"] + node["gpu_leaving"]
        is_used = bool(gpus_used or node["cpu_used"])
        if node["state"] == "ready":
            state = (
                "allocated" if node["cpu_used"] >= node["cpu"] else "mixed" if is_used else "idle"
            )
        elif node["state"] in ("cordoned", "draining", "checking"):
            state = "draining" if is_used else "drained"
        else:
            state = "down"
        found.append(
            Node(
                name=node["name"],
                partition=node["pool"],
                is_default=node["pool"] == hardware.default_pool,
                state=state,
                reason="none" if node["state"] == "ready" else node["state"],
                cpus=int(node["cpu"]),
                cpus_used=min(int(node["cpu"]), -int(-node["cpu_used"] // 1)),
                memory=node["memory"] >> 20,
                memory_used=node["memory_used"] >> 20,
                gpus=node["gpu"],
                gpus_used=gpus_used,
                model=hardware.model_of(node),
                features=",".join(hardware.features_of(node)) or "(null)",
            )
        )
    return found
