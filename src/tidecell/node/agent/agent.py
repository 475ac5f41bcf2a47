"""Answers each roster with a report, and lets go of every pod when the rosters stop."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tidecell.messages.agents import AGENT_PATIENCE, AgentReport, Roster
from tidecell.messages.signals import GPU_SHARES, Check
from tidecell.node.agent.checkpoints import CheckpointWatcher
from tidecell.node.agent.holds import Holds, Placed
from tidecell.node.agent.overrides import value_of
from tidecell.node.agent.pod_meter import PodMeter
from tidecell.node.agent.tree import Tree
from tidecell.node.gpus import Gpus
from tidecell.specs.quantities import format_seconds, plural

_MEMORY_LIMIT = {1: "memory.limit_in_bytes", 2: "memory.max"}
_NO_LIMIT = 2**62  # Version 1 has no word for it, only a greater number.

_log = logging.getLogger(__name__)


class Agent:
    """The agent's work on one Kubernetes node."""

    def __init__(
        self,
        node: str,
        root: Path,
        gpus: Gpus,
        patience: float = AGENT_PATIENCE,
        checkpoints: Path | None = None,
    ) -> None:
        self._tree = Tree(root)
        self._holds = Holds(self._tree)
        self._tree.refresh()
        self._holds.recover()
        self._meter = PodMeter(node, self._tree, gpus)
        self._levels = {name: [*map(list, cells)] for name, cells in gpus.levels.items()}
        self._checkpoints = CheckpointWatcher(self._tree, checkpoints)
        self._patience = patience
        self._lapse: asyncio.TimerHandle | None = None
        # Apart from the holds, so that a GPU driver that hangs keeps nobody throttled.
        self._measuring = ThreadPoolExecutor(1)

    async def sample(self, roster: Roster) -> AgentReport:
        loop = asyncio.get_running_loop()
        if self._lapse:
            self._lapse.cancel()
        self._lapse = loop.call_later(self._patience, self._give_up)
        self._tree.refresh()
        groups = self._tree.pods
        placed = [(pod, groups[pod.uid]) for pod in roster.pods if pod.uid in groups]
        self._holds.apply(placed)
        can_throttle, memory = self._holds.can_throttle, self._memory_check(placed)
        enforced = [
            self._groups_check(len(roster.pods) - len(placed)),
            *self._holds.checks(),
            memory,
            Check(GPU_SHARES, False, "booked, not enforced"),
        ]
        signals, measured = await loop.run_in_executor(
            self._measuring, self._meter.measure, roster, groups
        )
        signals.can_throttle, signals.can_limit_memory = can_throttle, memory.works
        checkpointed = self._checkpoints.found(roster.pods, groups)
        return AgentReport(signals, enforced + measured, self._levels, checkpointed)

    def close(self) -> None:
        if self._lapse:
            self._lapse.cancel()
        self._holds.lift()
        self._measuring.shutdown(wait=False, cancel_futures=True)

    def _give_up(self) -> None:
        _log.warning("no call for %s, so no pod is held", format_seconds(self._patience))
        self._holds.lift()

    def _groups_check(self, missing: int) -> Check:
        tops = self._tree.tops
        detail = ", ".join(map(str, tops)) or f"there is no kubepods in {self._tree.mount('cpu')}"
        if tops and missing:
            detail += f"; none for {plural(missing, 'pod')}, which may be starting or ending"
        return Check("Pods' cgroups", bool(tops), detail)

    def _memory_check(self, placed: Placed) -> Check:
        """The core counts on a limit to stop a pod that outgrows its booking."""
        name, free = _MEMORY_LIMIT[self._tree.version], 0
        for pod, group in placed:
            limit = value_of(self._tree.folder(group, "memory") / name)
            is_bound = limit.isdigit() and int(limit) <= (pod.memory or _NO_LIMIT)
            free += pod.memory != 0 and not is_bound
        detail = f"; {plural(free, 'pod')} may use more than was booked" if free else ""
        return Check("Memory limits", not free, f"the kubelet's{detail}")
