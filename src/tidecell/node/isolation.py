"""Carrying each replica's priority to the kernel, as far as this process is allowed to."""

import logging
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path

import psutil

from tidecell.messages.actions import Launch
from tidecell.messages.signals import Check
from tidecell.node import systemd
from tidecell.node.cgroups import BATCH, FIRM, MOST_WEIGHT, SERVICES, Cgroups
from tidecell.node.measuring import processes
from tidecell.specs.quantities import plural

_WEIGHTS = {"P0": 4.0, "P1": 2.0, "P2": 1.0, "P3": 0.125}
_ONLINE_FACTOR = 4
_LEAST_TOTAL = 10.0  # Of the branches, beside whatever else runs in their parent.
# On a crowded machine, services have this many times the weight of batch work. An adopted one has
# the weight of any process, so beside it batch work keeps only a part of its own.
_SERVICE_LEAD, _BESIDE_ADOPTED = 32, 0.25
_ADOPTED_HEADROOM, _LEAST_CAP = 1.5, 0.1
# Without cgroups. A process cannot become less nice again, so its own value must never starve it.
# A session's value can be taken back.
_NICE = {"P0": 1, "P1": 2, "P2": 3, "P3": 5}
_NICE_BESIDE_SERVICE, _CROWDED_SESSION, _IDLE_SESSION = 8, 5, 19
_KILLS = re.compile(rb"^oom_kill [1-9]", re.MULTILINE)
_TOPOLOGY = Path("/sys/devices/system/cpu")

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class Confinement:
    """How one replica is held. It is kept with its run, for a later server to read."""

    online: bool = False
    adopts: bool = False
    batch: bool = False
    weight: float = 0.0
    groups: dict[str, str] = field(default_factory=dict)  # By controller.
    has_memory_limit: bool = False
    oom_score: int = 0
    nice: int = 0
    cpus: list[int] = field(default_factory=list)  # Empty for any.
    owns_cpus: bool = False
    wants_cpus: int = 0  # As whole cores.
    gpus: list[int] = field(default_factory=list)
    mig: list[str] = field(default_factory=list)
    priority: str = ""
    cpu: float = 0.0  # Booked, as is `memory`.
    memory: int = 0
    disk: int = 0  # The most that it may hold in its own folders and its part of the shared one.
    own_folders: list[str] = field(default_factory=list)
    shared_folder: str = ""
    sharers_disk: int = 0  # Of all the replicas of its job, which write in the shared folder.


class Isolation:
    """The control groups, niceness and cores of one machine's replicas."""

    def __init__(self, groups: Cgroups, cores: list[set[int]]) -> None:
        self.cgroups = groups
        self.is_crowded = False  # Whether processes other than services would starve batch work.
        self.cpu_count = sum(map(len, cores))
        self._cores = cores

    def confine(self, launch: Launch, others: Iterable[Confinement]) -> Confinement:
        """Raises OSError if its groups cannot be made."""
        online, priority, others = launch.revision is not None, launch.job.priority, list(others)
        batch = not online and priority in ("P2", "P3")
        held = Confinement(online, bool(launch.adopt), batch, gpus=list(launch.gpus))
        held.priority, held.cpu, held.memory = priority, launch.cpu / 1000, launch.memory
        if launch.adopt:
            return held
        held.weight = _WEIGHTS[priority] * (_ONLINE_FACTOR if online else 1) * max(held.cpu, 0.01)
        branch = SERVICES if online else BATCH if batch else FIRM
        limit = launch.job.all_roles()[launch.role].resources.memory or 0
        leaves = self.cgroups.make(launch.attempt, branch, held.weight, limit)
        held.groups = {controller: str(leaf) for controller, leaf in leaves.items()}
        held.has_memory_limit = bool(limit)
        if not online and "cpu" not in leaves:
            yields = batch and any(each.online for each in others)
            held.nice = _NICE_BESIDE_SERVICE if yields else _NICE[priority]
        self.balance([held, *others])
        held.wants_cpus = ceil(launch.cpu / 1000) * launch.whole_cores
        if held.wants_cpus and not self.grant_cores(held, others):
            _log.warning("%s shares its cores until enough whole ones are free", launch.job.name)
        if not held.cpus and any(each.owns_cpus for each in others):
            held.cpus = self.shared_cpus(others)
        return held

    def balance(self, held: list[Confinement]) -> None:
        """Weigh each branch as its replicas together, but put batch work behind any service."""
        weights: dict[Path, float] = {}
        batch, services = set[Path](), set[Path]()
        for each in (each for each in held if "cpu" in each.groups):
            branch = Path(each.groups["cpu"]).parent
            weights[branch] = weights.get(branch, 0.0) + max(each.weight, 0.001)
            batch |= {branch} if each.batch else set()
            services |= {branch} if each.online else set()
        behind = {b: weights.pop(b) for b in batch if any(each.online for each in held)}
        scale = max(1.0, _LEAST_TOTAL / (sum(weights.values()) or 1.0))
        least = 0.0
        for branch, weight in behind.items():
            weight = min(max(weight, 1.0), MOST_WEIGHT / _SERVICE_LEAD)
            weight *= _BESIDE_ADOPTED if any(each.adopts for each in held) else 1
            least += weight * _SERVICE_LEAD * self.is_crowded
            self.cgroups.weigh(branch, weight if self.is_crowded else None)
        for branch, weight in weights.items():
            self.cgroups.weigh(branch, max(weight * scale, least if branch in services else 0.0))

    def leave_room(self, held: Mapping[str, Confinement], used: Mapping[str, float]) -> None:
        """Under version 2 no weight here reaches an adopted service, so batch work is capped."""
        if self.cgroups.version == 1:
            return
        adopted = {attempt: each.cpu for attempt, each in held.items() if each.adopts}
        room = sum(min(cpu, _ADOPTED_HEADROOM * used.get(a, 0.0)) for a, cpu in adopted.items())
        cpus = self.cpu_count
        leaves = (each.groups.get("cpu") for each in held.values() if each.batch)
        for branch in {Path(leaf).parent for leaf in leaves if leaf}:
            self.cgroups.set_quota(branch, max(_LEAST_CAP * cpus, cpus - room) if room else None)

    def renice(self, held: Mapping[str, Confinement], pids: Mapping[str, Collection[int]]) -> None:
        """What `balance` does, for batch work that has no cgroup."""
        yields = any(each.online for each in held.values())
        behind = _CROWDED_SESSION if self.is_crowded else _IDLE_SESSION
        for attempt, each in held.items():
            if each.batch and "cpu" not in each.groups:
                usual = _NICE[each.priority or "P2"]
                for pid in pids.get(attempt, ()):
                    _set_session_nice(pid, behind if yields else usual)
                    if yields:
                        _raise_nice(pid, _NICE_BESIDE_SERVICE)

    def grant_cores(self, held: Confinement, others: Iterable[Confinement]) -> bool:
        """Give it the last cores that nobody owns. One is always left for everything else."""
        shared, taken = set(self.shared_cpus(others)), list[int]()
        for core in [core for core in self._cores if core <= shared][:0:-1]:
            taken += core
            if len(taken) >= held.wants_cpus:
                held.cpus, held.owns_cpus = sorted(taken), True
                return True
        return False

    def shared_cpus(self, held: Iterable[Confinement]) -> list[int]:
        owned = {cpu for each in held if each.owns_cpus for cpu in each.cpus}
        return sorted(set[int]().union(*self._cores) - owned)

    def throttle(self, held: Mapping[str, Confinement], quotas: Mapping[str, float]) -> None:
        for attempt, each in held.items():
            if "cpu" in each.groups and not each.online:
                self.cgroups.set_quota(Path(each.groups["cpu"]), quotas.get(attempt))

    def checks(self, held: list[Confinement]) -> list[Check]:
        groups, version = self.cgroups, f"cgroup v{self.cgroups.version}"
        cpu, memory = groups.faults.get("cpu"), groups.faults.get("memory")
        how = f"{version} {'cpu.idle' if groups.has_idle else 'weights'}"
        how = "only by nice values, with no cgroup" if cpu else how
        own = groups.parents.get("cpu")
        leaves = (each.groups.get("cpu") for each in held if not each.adopts)
        if strays := sum((Path(leaf).parents[1] if leaf else None) != own for leaf in leaves):
            how = f"not for {plural(strays, 'replica')} from a server in another cgroup"
        sharing = sum(bool(each.wants_cpus) and not each.owns_cpus for each in held)
        cores = f"too few for {plural(sharing, 'replica')}" if sharing else "CPU affinity"
        return [
            Check("CPU priority", not strays, how),
            Check("CPU quotas", not cpu, cpu or version),
            Check("Memory limits", not memory, memory or version),
            Check("OOM order", True, "those furthest over their booked memory go first"),
            Check(
                "Whole cores",
                len(self._cores) > 1 and not sharing,
                f"{cores}; {plural(len(self._cores), 'core')}",
            ),
            *systemd.logout_checks(),
            *systemd.restart_checks(groups.divided),
        ]


def physical_cores() -> list[set[int]]:
    """The CPUs that this process may use, grouped by the core that they are threads of."""
    cores: dict[str, set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = _TOPOLOGY / f"cpu{cpu}/topology/thread_siblings_list"
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), set()).add(cpu)
    return list(cores.values())


def keep_to(root: int, before: list[int], cpus: list[int]) -> None:
    """Move every thread under a process to these CPUs. One that chose some itself keeps those."""
    with suppress(psutil.Error):
        for process in psutil.Process(root).children(recursive=True):
            for thread in processes.threads_of(process.pid):
                with suppress(OSError):
                    own = os.sched_getaffinity(thread)
                    chosen = own.intersection(cpus) if own != set(before) else None
                    os.sched_setaffinity(thread, chosen or cpus)


def _set_session_nice(pid: int, nice: int) -> None:
    """The kernel takes ten of these a second from ordinary users. The rest are done later."""
    file = f"/proc/{pid}/autogroup"
    if (now := processes.read(file).split()) and int(now[-1]) != nice:
        with suppress(OSError):
            Path(file).write_text(str(nice))


def _raise_nice(pid: int, nice: int) -> None:
    for thread in processes.threads_of(pid):
        with suppress(OSError):
            if os.getpriority(os.PRIO_PROCESS, thread) < nice:
                os.setpriority(os.PRIO_PROCESS, thread, nice)


def was_killed_for_memory(held: Confinement) -> bool:
    """In part. Version 2 kills a whole group, and has no such file."""
    leaf = held.groups.get("memory")
    return bool(leaf and _KILLS.search(processes.read(f"{leaf}/memory.oom_control")))
