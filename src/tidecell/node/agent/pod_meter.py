"""One sample of a node, its GPUs and its pods, whose totals come from their control groups."""

import os
import re
from contextlib import suppress

from tidecell.messages.agents import HostedPod, Roster
from tidecell.messages.signals import Check, NodeSignals
from tidecell.node.agent import network
from tidecell.node.agent.tree import PodGroup, Tree
from tidecell.node.gpus import Gpus
from tidecell.node.measuring import processes
from tidecell.node.measuring.gpu_meter import GpuMeter
from tidecell.node.measuring.meter import NETWORK, Meter, Usage, memory_of

_INIT = 1  # With hostPID it is the node's, and in the node's network.

# By version: a controller, its file, the amounts to add up, and their unit.
_TOTALS: dict[int, dict[str, tuple[str, str, bytes, float]]] = {
    1: {
        "cpu": ("cpuacct", "cpuacct.usage", rb"(\d+)", 1e-9),
        "disk": ("blkio", "blkio.throttle.io_service_bytes_recursive", rb"(?:Read|Write) (\d+)", 1),
    },
    2: {
        "cpu": ("cpu", "cpu.stat", rb"usage_usec (\d+)", 1e-6),
        "disk": ("io", "io.stat", rb"\b[rw]bytes=(\d+)", 1),
    },
}


class PodMeter:
    """Use it from one thread at a time."""

    def __init__(self, node: str, tree: Tree, gpus: Gpus) -> None:
        self._tree, self._gpus = tree, gpus
        self._meter, self._gpu_meter = Meter(node), GpuMeter(gpus.uuids)
        self._sees_host = _has_host_pids()

    def measure(
        self, roster: Roster, groups: dict[str, PodGroup]
    ) -> tuple[NodeSignals, list[Check]]:
        """`groups` has every pod on the node. One that has no group is left out."""
        found = [pod for pod in roster.pods if pod.uid in groups]
        wanted = groups if self._gpus.uuids else {pod.uid for pod in found}
        members = {uid: self._tree.members(groups[uid]) for uid in wanted}
        usages = {p.attempt: self._usage(p, groups[p.uid], members[p.uid]) for p in found}
        carried = network.node_bytes(_INIT) if self._sees_host else None
        signals = self._meter.compare(usages, carried)
        insiders = {pid for own in members.values() for pids in own.values() for pid in pids}
        used = {gpu for pod in roster.pods for gpu in pod.gpus}
        if not (self._sees_host and groups):
            # No process can be told from an outsider.
            used, insiders = set(range(len(self._gpus.uuids))), set()
        signals.gpus = self._gpu_meter.measure(dict.fromkeys(used, ()), insiders, roster.set_aside)
        return signals, self._checks()

    def _usage(self, pod: HostedPod, group: PodGroup, members: dict[str, list[int]]) -> Usage:
        pids = [pid for own in members.values() for pid in own]
        totals, witness = self._totals(group, pids), None
        if pids and (namespace := network.namespace_of(pids[0])):
            if namespace == network.namespace_of(os.getpid()):
                witness = pids[0]
            elif namespace != network.namespace_of(_INIT):
                carried = network.pod_bytes(pids[0])
                totals |= {} if carried is None else {"network": carried}
        memory, folder = None, self._tree.folder(group, "memory")
        counted = (folder / "memory.stat").exists()
        own = [*filter(None, map(processes.process_of, pids if pod.online or not counted else ()))]
        if counted or own:
            memory = memory_of(folder, own, pod.online)
        # Counters follow a process's children, which a container that starts later is not.
        return Usage((pod.uid, frozenset(members)), pids, totals, memory, pod.online, witness)

    def _totals(self, group: PodGroup, pids: list[int]) -> dict[str, float]:
        tree, totals = self._tree, dict[str, float]()
        for name, (controller, file, pattern, unit) in _TOTALS[tree.version].items():
            with suppress(OSError):
                text = (tree.folder(group, controller) / file).read_bytes()
                # Version 2 lists a disk once it is used. Version 1 may never list it.
                if (amounts := re.findall(pattern, text)) or file == "io.stat":
                    totals[name] = unit * sum(map(int, amounts))
        if "disk" not in totals:
            counts = [n for n in map(processes.disk_bytes_of, pids) if n is not None]
            totals |= {"disk": sum(counts)} if counts else {}
        return totals

    def _checks(self) -> list[Check]:
        sees, gpus = self._sees_host, self._gpus
        blind = "the agent's pod needs hostPID"
        traffic = "each pod's interfaces; with hostNetwork, its TCP if the agent has that too"
        no_gpu = "MIG instances are not measured" if gpus.mig else gpus.fault or "NVML finds no GPU"
        return [
            Check("Pods' processes", sees, "hostPID" if sees else blind),
            *self._meter.checks(Check(NETWORK, sees, traffic if sees else blind)),
            Check("GPU use and faults", bool(gpus.uuids), "NVML" if gpus.uuids else no_gpu),
        ]


def _has_host_pids() -> bool:
    """Where the node is itself a container, as in kind, the sign is that process 1 is systemd."""
    return processes.sees_all() or b"init.scope" in processes.read(f"/proc/{_INIT}/cgroup")
