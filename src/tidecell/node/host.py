"""One machine's replicas as a whole: how they are held apart, and what they use."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from tidecell.messages.actions import Launch
from tidecell.messages.inputs import Cause
from tidecell.messages.signals import GPU_SHARES, Check, NodeSignals
from tidecell.node import isolation, oom, systemd, watcher
from tidecell.node.cgroups import Cgroups, label_of
from tidecell.node.containers.runtime import image_checks
from tidecell.node.crowding import Crowding
from tidecell.node.gpu_sharing import is_mps_on
from tidecell.node.gpus import Gpus
from tidecell.node.isolation import Confinement, Isolation, physical_cores
from tidecell.node.machine import killable_memory
from tidecell.node.measuring import processes
from tidecell.node.measuring.gpu_meter import GpuMeter
from tidecell.node.measuring.meter import Meter, Target
from tidecell.node.runs import Runs

_log = logging.getLogger(__name__)


class Host:
    """The isolation and the meter of one machine, behind one interface."""

    def __init__(self, node: str, folder: Path, gpus: Gpus, runs: Runs) -> None:
        groups = (each.groups.items() for each in runs.confinements().values())
        earlier = {controller: Path(leaf).parents[1] for own in groups for controller, leaf in own}
        self._isolation = Isolation(Cgroups(label_of(folder), earlier=earlier), physical_cores())
        self._crowding = Crowding()
        self._isolation.is_crowded = self._crowding.is_crowded
        self._is_balanced = False  # The weights are still those that an earlier server left.
        self._memory = killable_memory()
        self._over_booking: set[str] = set()  # In memory, at the last sample.
        self._isolation.cgroups.sweep(kept=runs.confinements())
        self._meter, self._gpu_meter = Meter(node), GpuMeter(gpus.uuids, processes.sees_all())
        self.faulty_gpus: list[int] = []  # At the last sample.
        self._gpus = gpus
        self._runs = runs
        self._targets: dict[str, Target] = {}
        self._shared_cpus = self._isolation.shared_cpus(runs.confinements().values())
        for check in systemd.logout_checks():
            if not check.works:
                _log.warning("jobs will be killed when you log out: %s", check.detail)

    def confine(self, launch: Launch) -> Confinement:
        held = self._isolation.confine(launch, self._runs.confinements().values())
        held.oom_score = oom.score_of(held, oom.Footprint(), self._memory)
        return held

    def cause_of(self, attempt: str, cause: Cause) -> Cause:
        """A supervisor sees only its largest process, and the last sample saw them all."""
        is_over = cause is Cause.OUT_OF_MEMORY and attempt in self._over_booking
        return Cause.OVER_MEMORY if is_over else cause

    def rearrange(self) -> None:
        """Call it when a replica has come or gone."""
        held, before = self._runs.confinements(), self._shared_cpus
        self._isolation.balance(list(held.values()))
        moved = {}
        for attempt, each in held.items():
            if (
                each.wants_cpus
                and not each.owns_cpus
                and self._isolation.grant_cores(each, held.values())
            ):
                self._runs.keep_confinement(attempt)
                moved[attempt] = each.cpus
        shared = self._shared_cpus = self._isolation.shared_cpus(held.values())
        if shared != before:
            moved |= {attempt: shared for attempt, each in held.items() if not each.owns_cpus}
        for attempt, cpus in moved.items():
            if root := self._runs.supervisor_of(attempt):
                isolation.keep_to(root, before, cpus)

    def throttle(self, quotas: dict[str, float]) -> None:
        self._isolation.throttle(self._runs.confinements(), quotas)

    async def measure(self, set_aside: Collection[int]) -> NodeSignals:
        held = self._runs.confinements()
        known = {attempt: t for attempt, t in self._targets.items() if t.is_supervisor}
        found = ((a, known.get(a) or self._target(a, each)) for a, each in held.items())
        self._targets = {attempt: target for attempt, target in found if target}
        signals, maimed = await asyncio.to_thread(self._measure, held, set_aside)
        self.faulty_gpus = [each.gpu for each in signals.gpus if each.fault]
        # What the kernel left of them would wait for ever for the processes that it took.
        for attempt in maimed & self._runs.confinements().keys():
            self._runs.stop(attempt, 0.0)
        self._crowding.observe(signals, held, self._isolation.cpu_count)
        cpus = {each.attempt: each.cpu or 0.0 for each in signals.replicas}
        self._share_cpus(self._crowding.is_crowded, cpus)
        return signals

    def close(self) -> None:
        """Leave the weights that starve nobody, whatever happens before the next server starts."""
        self._share_cpus(True, {})

    def checks(self) -> list[Check]:
        return _checks(
            self._isolation.checks([*self._runs.confinements().values()]), self._meter, self._gpus
        )

    def _share_cpus(self, is_crowded: bool, used: dict[str, float]) -> None:
        held = self._runs.confinements()
        try:
            if is_crowded != self._isolation.is_crowded or not self._is_balanced:
                self._isolation.is_crowded, self._is_balanced = is_crowded, True
                self._isolation.balance(list(held.values()))
            self._isolation.leave_room(held, used)
        except OSError as error:
            _log.error("cannot put jobs behind services: %s", error)
        self._isolation.renice(held, self._meter.pids)

    def _measure(
        self, held: dict[str, Confinement], set_aside: Collection[int]
    ) -> tuple[NodeSignals, set[str]]:
        signals, users = self._meter.measure(self._targets), dict[int, set[int]]()
        for attempt, each in held.items():
            for gpu in each.gpus:
                users.setdefault(gpu, set()).update(self._meter.pids.get(attempt, ()))
        # Graphics take no notice of CUDA_VISIBLE_DEVICES, so a replica may draw on any card.
        insiders = {pid for pids in self._meter.pids.values() for pid in pids}
        signals.gpus = self._gpu_meter.measure(users, insiders, set_aside)
        used = {each.attempt: each.memory or 0 for each in signals.replicas}
        oom.put_in_order(held, used, self._meter.pids, self._memory)
        unlimited = (a for a in used if held[a].priority and not held[a].has_memory_limit)
        self._over_booking = {a for a in unlimited if used[a] > held[a].memory}
        parents = self._isolation.cgroups.parents
        signals.can_throttle, signals.can_limit_memory = "cpu" in parents, "memory" in parents
        return signals, {a for a, each in held.items() if isolation.was_killed_for_memory(each)}

    def _target(self, attempt: str, held: Confinement) -> Target | None:
        if held.adopts:
            with suppress(OSError, ValueError):
                pid = int((self._runs.folder_of(attempt) / watcher.ADOPTED).read_text())
                return Target(pid, is_supervisor=False, online=True)
        elif root := self._runs.supervisor_of(attempt):
            return Target(root, True, held.online, held.groups.get("memory"))
        return None


def checks_here(gpus: Gpus) -> list[Check]:
    """For a machine with no server."""
    return _checks(
        Isolation(Cgroups("doctor", only_look=True), physical_cores()).checks([]), Meter(""), gpus
    )


def _checks(enforced: list[Check], meter: Meter, gpus: Gpus) -> list[Check]:
    mps = bool(gpus.uuids) and is_mps_on()
    none = gpus.fault or ("the GPUs are pretended" if gpus.pretended else "there is no GPU")
    none = "MIG instances are not measured" if gpus.mig else none
    return [
        *enforced,
        Check(
            GPU_SHARES,
            mps,
            "MPS holds each process to its replica's share, but not their sum"
            if mps
            else "booked, not enforced: MPS is not running",
        ),
        *image_checks(gpus),
        *meter.checks(),
        Check("GPU use and faults", bool(gpus.uuids), "NVML" if gpus.uuids else none),
    ]
