"""One sample of a machine and its replicas. Rates are over the time since the sample before."""

import os
import re
import time
from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tidecell.messages.signals import Check, NodeSignals, ReplicaSignals
from tidecell.node.measuring import counters, processes
from tidecell.node.measuring.processes import Process, Trees
from tidecell.node.measuring.sockets import bytes_by_socket

NETWORK = "Network traffic"  # The name of a check.

_BY_SOCKETS = "TCP, by the kernel's socket diagnostics"
_CACHE_LINE = 64
_LEAST_RUN = 2_000_000  # Nanoseconds. A ratio over less than this is noise.
_LEAST_INSTRUCTIONS = 1e6
_UNRECLAIMABLE = re.compile(rb"^(?:total_)?(anon|rss|shmem) (\d+)$", re.MULTILINE)

_Totals = dict[str, float]


@dataclass(slots=True)
class Target:
    """A replica that is to be measured."""

    root: int
    is_supervisor: bool  # Then only its descendants are the replica.
    online: bool
    memory_group: str | None = None


@dataclass(slots=True)
class Usage:
    """One replica now. Its totals may have `cpu`, in seconds, and `disk` and `network` bytes."""

    origin: Hashable  # When this changes, the replica is measured afresh.
    pids: list[int]
    totals: _Totals
    memory: int | None
    online: bool
    witness: int | None  # If we may see this process's sockets, the replica's are its traffic.


@dataclass(slots=True)
class _Past:
    origin: Hashable
    totals: _Totals = field(default_factory=dict)
    schedules: dict[int, tuple[int, int]] = field(default_factory=dict)
    counts: counters.Counters | None = None
    sees_sockets: bool = True


class Meter:
    """Use it from one thread at a time."""

    def __init__(self, node: str, events: tuple[counters.Event, ...] = counters.HARDWARE) -> None:
        self.pids: dict[str, set[int]] = {}  # Of each replica, at the last sample.
        self._node = node
        self._events = events
        self._no_counters = counters.why_missing(events)
        self._cpu_model = _cpu_model()
        self._trees = Trees()
        self._pasts: dict[str, _Past] = {}
        self._totals: _Totals = {}
        self._sockets: dict[int, int] | None = None
        self._owners: dict[int, str | None] = {}  # Of sockets.
        self._time = 0.0

    def measure(self, targets: Mapping[str, Target]) -> NodeSignals:
        trees = self._trees.under({target.root for target in targets.values()})
        usages = {a: _usage(t, trees[t.root]) for a, t in targets.items() if t.root in trees}
        return self.compare(usages, _network_total())

    def compare(self, usages: Mapping[str, Usage], network: int | None) -> NodeSignals:
        """`network` is the bytes that the machine has carried so far."""
        now = time.monotonic()
        seconds, self._time = now - self._time, now
        self.forget(
            {a for a, p in self._pasts.items() if a not in usages or usages[a].origin != p.origin}
        )
        self.pids = {attempt: set(usage.pids) for attempt, usage in usages.items()}
        fresh = usages.keys() - self._pasts.keys()
        replicas = [self._replica(attempt, usage, seconds) for attempt, usage in usages.items()]
        carried = self._carried()
        for each in replicas:
            if (
                carried is not None
                and each.attempt not in fresh
                and self._pasts[each.attempt].sees_sockets
            ):
                each.network = carried[each.attempt] / seconds
        totals, memory = _machine_totals(), psutil.virtual_memory()
        if network is not None:
            totals["network"] = network
        rates, self._totals = _rates(self._totals, totals, seconds), totals
        ours = sum(each.cpu or 0.0 for each in replicas)
        return NodeSignals(
            self._node,
            self._cpu_model,
            cpu_pressure=rates.get("cpu"),
            memory_pressure=rates.get("memory"),
            io_pressure=rates.get("io"),
            outside_cpu=max(0.0, rates["busy"] - ours) if "busy" in rates else None,
            memory_total=memory.total,
            memory_available=memory.available,
            network=rates.get("network"),
            disk=rates.get("disk"),
            replicas=replicas,
        )

    def forget(self, attempts: set[str]) -> None:
        for attempt in attempts:
            if held := self._pasts.pop(attempt).counts:
                held.close()

    def checks(self, network: Check | None = None) -> list[Check]:
        pressure, queue = "cpu" in _machine_totals(), bool(processes.read("/proc/self/schedstat"))
        return [
            Check("Run-queue delay", queue, "/proc/PID/schedstat"),
            Check("Pressure", pressure, "/proc/pressure" if pressure else "boot with psi=1"),
            network or Check(NETWORK, bytes_by_socket() is not None, _BY_SOCKETS),
            Check(
                "CPI and cache misses",
                not self._no_counters,
                self._no_counters or "perf_event_open",
            ),
        ]

    def _replica(self, attempt: str, usage: Usage, seconds: float) -> ReplicaSignals:
        if not (past := self._pasts.get(attempt)):
            past = self._pasts[attempt] = _Past(usage.origin)
            past.sees_sockets = (
                usage.witness is not None and processes.sockets_of(usage.witness) is not None
            )
        if usage.pids and not (past.counts or self._no_counters):
            with suppress(OSError):
                threads = (thread for pid in usage.pids for thread in processes.threads_of(pid))
                past.counts = counters.Counters(threads, self._events)
        totals = dict(usage.totals)
        if past.counts:
            totals |= zip(("cycles", "instructions", "misses"), past.counts.totals(), strict=True)
        rates, past.totals = _rates(past.totals, totals, seconds), totals
        signals = ReplicaSignals(
            attempt,
            rates.get("cpu"),
            usage.memory,
            network=rates.get("network"),
            disk=rates.get("disk"),
        )
        if "misses" in rates:
            signals.memory_bandwidth = rates["misses"] * _CACHE_LINE
            if rates.get("instructions", 0) * seconds >= _LEAST_INSTRUCTIONS and "cycles" in rates:
                signals.cpi = rates["cycles"] / rates["instructions"]
                signals.cache_misses = 1000 * rates["misses"] / rates["instructions"]
        ran, waited = _run_queue(past, usage.pids)
        if usage.online:
            signals.run_queue_delay = waited / ran if ran >= _LEAST_RUN and waited >= 0 else None
        elif ran + waited > 0:
            signals.cpu_wait = max(0, waited) / 1e9 / seconds
        return signals

    def _carried(self) -> Counter[str | None] | None:
        """The bytes of each replica's connections since the sample before."""
        wanted = any(past.sees_sockets for past in self._pasts.values())
        before, now = self._sockets, bytes_by_socket() if wanted else None
        self._sockets = now
        if before is None or now is None:
            return None
        moved = {
            inode: n for inode, total in now.items() if (n := total - before.get(inode, 0)) > 0
        }
        self._owners = {inode: owner for inode, owner in self._owners.items() if inode in now}
        if moved.keys() - self._owners.keys():
            self._owners = dict.fromkeys(now)
            for attempt, pids in self.pids.items():
                for pid in pids if self._pasts[attempt].sees_sockets else ():
                    self._owners |= dict.fromkeys(processes.sockets_of(pid) or (), attempt)
        carried = Counter[str | None]()
        for inode, count in moved.items():
            carried[self._owners[inode]] += count
        return carried


def _usage(target: Target, tree: list[Process]) -> Usage:
    own = tree[target.is_supervisor :]
    totals = {"cpu": sum(each.cpu for each in tree)}
    if disk := [n for each in tree if (n := processes.disk_bytes_of(each.pid)) is not None]:
        totals["disk"] = sum(disk)
    memory = memory_of(target.memory_group, own, target.online)
    pids = [each.pid for each in own]
    return Usage(target.root, pids, totals, memory, target.online, witness=target.root)


def _run_queue(past: _Past, pids: list[int]) -> tuple[int, int]:
    """The nanoseconds that their threads have run, and have waited to, since the sample before."""
    before = past.schedules
    past.schedules = dict(each for pid in pids for each in processes.schedules_of(pid))
    ran = waited = 0
    for thread, (run, wait) in past.schedules.items() if before else ():
        ran += run - before.get(thread, (0, 0))[0]
        waited += wait - before.get(thread, (0, 0))[1]
    return ran, waited


def memory_of(group: str | Path | None, own: list[Process], online: bool) -> int:
    """Its group counts shared pages once, and leaves out the files that the kernel can drop."""
    resident = sum(each.resident for each in own)
    if group and (stat := processes.read(f"{group}/memory.stat")):
        # Version 1 gives each amount again as a total, with the groups beneath. That comes last.
        amounts = dict(_UNRECLAIMABLE.findall(stat))
        # A service that has mapped its weights cannot do without those either.
        return max(sum(map(int, amounts.values())), resident * online)
    return resident


def _rates(before: _Totals, after: _Totals, seconds: float) -> _Totals:
    """A total that fell, as when a process is not waited for, gives no rate."""
    rises = {name: total - before[name] for name, total in after.items() if name in before}
    return {name: max(0.0, rise) / seconds for name, rise in rises.items() if rise > -1e-6}


def _machine_totals() -> _Totals:
    own = os.sched_getaffinity(0)
    times = (each for cpu, each in enumerate(psutil.cpu_times(percpu=True)) if cpu in own)
    totals: _Totals = {"busy": sum(each.user + each.nice + each.system for each in times)}
    for name in ("cpu", "memory", "io"):
        if found := re.search(rb"total=(\d+)", processes.read(f"/proc/pressure/{name}")):
            totals[name] = int(found[1]) / 1e6
    with suppress(OSError, NotImplementedError):
        if disks := psutil.disk_io_counters():
            totals["disk"] = disks.read_bytes + disks.write_bytes
    return totals


def _network_total() -> int | None:
    with suppress(OSError):
        cards = psutil.net_io_counters(pernic=True)
        return sum(n.bytes_sent + n.bytes_recv for name, n in cards.items() if name != "lo")
    return None


def _cpu_model() -> str:
    found = re.search(r"^(?:model name|CPU part)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return found[1] if found else ""
