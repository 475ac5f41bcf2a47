"""Holding batch pods to their quotas, and behind online pods.

Only pods' and containers' groups are changed. The kubelet writes the weights of its QoS classes'
groups every minute, and would fail to if one were idle.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tidecell.messages.agents import HostedPod
from tidecell.messages.signals import Check
from tidecell.node.agent.overrides import GONE, IDLE, Overrides, value_of, why_unwritable
from tidecell.node.agent.tree import PodGroup, Qos, Tree
from tidecell.node.cgroups import QUOTA, WEIGHT, quota_text, weight_text
from tidecell.specs.quantities import plural

_PRIORITY, _QUOTAS = "CPU priority", "CPU quotas"

Placed = list[tuple[HostedPod, PodGroup]]


class Holds:
    """The quotas and weights that the agent has set."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._overrides = Overrides()
        self._faults: dict[str, str] = {}  # By the name of a check.
        self._unshielded = 0

    @property
    def can_throttle(self) -> bool:
        return _QUOTAS not in self._faults

    def recover(self) -> None:
        """Lift what an agent that was killed had held."""
        for group in self._tree.pods.values():
            self._overrides.recover([self._tree.folder(group), *self._tree.containers(group)])
        self.lift()

    def lift(self) -> None:
        self._overrides.restore()

    def apply(self, pods: Placed) -> None:
        """Each file is read again, since a resize or a reload of systemd rewrites it."""
        self._faults = self._node_faults()
        able, kept = {_PRIORITY, _QUOTAS} - self._faults.keys(), set[Path]()
        online = [group for pod, group in pods if pod.online]
        batch = [(pod, group) for pod, group in pods if pod.batch and not pod.online]
        for pod, group in batch:
            if online and _PRIORITY in able:
                with self._reporting(_PRIORITY, pod):
                    self._put_behind(self._tree.folder(group), kept)
            if _QUOTAS in able:
                with self._reporting(_QUOTAS, pod):
                    self._throttle(pod, group, kept)
        self._overrides.restore(kept)
        self._unshielded = sum(any(not _yields(b.qos, o.qos) for _, b in batch) for o in online)

    def checks(self) -> list[Check]:
        quotas = version = f"cgroup v{self._tree.version}"
        if self._tree.version == 1:
            quotas += "; in a pod with CPU limits, each container is held to the whole quota"
        has_idle = any((top / IDLE).exists() for top in self._tree.tops)
        priority = f"{version} {IDLE if has_idle else 'weights'}"
        if self._unshielded:
            priority += (
                f"; not for {plural(self._unshielded, 'online pod')}, beside batch pods of another"
                " QoS class: the kubelet weighs the classes by their requests"
            )
        faults = self._faults
        return [
            Check(
                _PRIORITY,
                _PRIORITY not in faults and not self._unshielded,
                faults.get(_PRIORITY, priority),
            ),
            Check(_QUOTAS, self.can_throttle, faults.get(_QUOTAS, quotas)),
        ]

    def _node_faults(self) -> dict[str, str]:
        tops, version = self._tree.tops, self._tree.version
        if fault := why_unwritable(tops[0]) if tops else "the kubelet's cgroups were not found":
            return dict.fromkeys((_PRIORITY, _QUOTAS), fault)
        needs = {_PRIORITY: tops[0] / WEIGHT[version], _QUOTAS: tops[0] / QUOTA[version]}
        return {check: f"there is no {file}" for check, file in needs.items() if not file.exists()}

    @contextmanager
    def _reporting(self, check: str, pod: HostedPod) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in GONE:
                self._faults[check] = f"not for pod {pod.uid}: {error.strerror}"

    def _put_behind(self, folder: Path, kept: set[Path]) -> None:
        idle, weight = folder / IDLE, folder / WEIGHT[self._tree.version]
        kept |= {idle, weight}
        # Read first: if the group is not idle after that, this was the kubelet's weight.
        before, is_idle = value_of(weight), value_of(idle)
        if before and not is_idle:
            self._overrides.write(weight, weight_text(self._tree.version, 0))
        elif before and is_idle == "0":
            # The kernel forgets the weight of a group that is made idle.
            self._overrides.note(weight, before)
            self._overrides.write(idle, "1", original="0")

    def _throttle(self, pod: HostedPod, group: PodGroup, kept: set[Path]) -> None:
        version, folder = self._tree.version, self._tree.folder(group)
        file = folder / QUOTA[version]
        if (pod.quota is None and file not in self._overrides) or not (period := _period(file)):
            return
        limit = quota_text(version, pod.cpu_limit, period)
        if file in self._overrides:
            self._overrides.note(file, limit)  # It may have been resized.
        if pod.quota is None or (pod.cpu_limit is not None and pod.quota >= pod.cpu_limit):
            return
        if version == 1 and self._has_limited_containers(pod, group):
            for container in self._tree.containers(group):
                with self._reporting(_QUOTAS, pod):
                    self._cap(container / QUOTA[1], pod.quota, kept)
        else:
            kept.add(file)
            self._overrides.write(file, quota_text(version, pod.quota, period), limit)

    def _has_limited_containers(self, pod: HostedPod, group: PodGroup) -> bool:
        """Version 1 refuses a group more than its parent has, so these could not even start."""
        files = (container / QUOTA[1] for container in self._tree.containers(group))
        if any(self._overrides.original(file).isdigit() for file in files):
            return True
        is_bare = bool(value_of(self._tree.folder(group) / "cgroup.procs"))
        return pod.cpu_limit is not None and not is_bare

    def _cap(self, file: Path, cpus: float, kept: set[Path]) -> None:
        if period := _period(file):
            own, quota = self._overrides.original(file), quota_text(1, cpus, period)
            if not own.isdigit() or int(quota) < int(own):
                kept.add(file)
                self._overrides.write(file, quota)
            elif file in self._overrides:
                self._overrides.note(file, own)


def _period(quota: Path) -> int | None:
    """The kubelet's may be any. None for a group that has gone."""
    words = value_of(quota if quota.name == QUOTA[2] else quota.with_name("cpu.cfs_period_us"))
    return int(words.split()[-1]) if words else None


def _yields(batch: Qos, online: Qos) -> bool:
    """An idle group is behind only its siblings, and all that is in them.

    A Guaranteed pod's siblings include the other two classes, and BestEffort has the least weight.
    """
    if batch is Qos.GUARANTEED:
        return online is not Qos.BEST_EFFORT
    return batch in (online, Qos.BEST_EFFORT)
