"""Which of an allocation's nodes, CPUs and GPUs each step has. The first node's agent keeps this.

A step takes its tasks' CPUs, and those GPUs that it or its job asks for by number. It waits while
other steps have them. A step that names no GPUs sees all of its nodes', and takes none.
"""

import threading
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

from tidecell.slurm.layouts import shares_of
from tidecell.slurm.running.variables import Node
from tidecell.specs.errors import InputError, quote

_LOOK_EVERY = 0.5


class Wish(NamedTuple):
    """What `srun` asks for. None is not stated."""

    nodes: int | None = None
    tasks: int | None = None
    tasks_per_node: int | None = None
    usual_tasks: int | None = None  # The job's, on all of its nodes.
    cpus_per_task: int | None = None
    usual_cpus_per_task: int = 1
    cpus_per_gpu: int | None = None
    gpus: int | None = None
    gpus_per_node: int | None = None
    gpus_per_task: int | None = None
    tasks_per_gpu: int | None = None
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    relative: int = 0
    overlaps: bool = False
    overcommits: bool = False


class Share(NamedTuple):
    """A step's part of one node."""

    node: int
    tasks: int
    cpus: int
    gpus: list[str] | None  # None leaves it all of the node's.


class Bookings:
    """Any thread may call it."""

    def __init__(self, nodes: Sequence[Node], cpus: int) -> None:
        self._nodes, self._cpus = nodes, cpus
        self._steps: dict[int, list[Share]] = {}
        self._numbers = count()
        self._changed = threading.Condition()

    def book(self, wish: Wish, waiting: Callable[[], None]) -> tuple[int, list[Share]]:
        """The step's number and shares. While there is no room it calls `waiting` now and then."""
        if not self._fit(wish, []):
            raise InputError(
                "More processors or GPUs requested than permitted: each of the job's nodes has "
                f"{self._cpus} CPUs and {min(len(each.gpus) for each in self._nodes)} GPUs"
            )
        with self._changed:
            while not (shares := self._fit(wish, [] if wish.overlaps else self._taken())):
                waiting()
                self._changed.wait(_LOOK_EVERY)
            number = next(self._numbers)
            self._steps[number] = [] if wish.overlaps else shares
            return number, shares

    def release(self, step: int) -> None:
        with self._changed:
            del self._steps[step]
            self._changed.notify_all()

    def _taken(self) -> list[Share]:
        return [share for shares in self._steps.values() for share in shares]

    def _fit(self, wish: Wish, taken: list[Share]) -> list[Share] | None:
        cpus, gpus = [self._cpus] * len(self._nodes), [list(each.gpus) for each in self._nodes]
        for share in taken:
            cpus[share.node] -= share.cpus
            gpus[share.node] = [each for each in gpus[share.node] if each not in (share.gpus or ())]
        required, others = self._eligible(wish)
        sizes = self._sizes(wish, len(required), len(required) + len(others))
        # A list that is longer than the step is a choice.
        is_choice = len(required) >= len(sizes)
        left = list(required) if is_choice else required + others
        shares = []
        for tasks in sizes:
            cpu_need, gpu_need = self._needs(wish, tasks, len(sizes))
            roomy = (n for n in left if cpus[n] >= cpu_need and len(gpus[n]) >= (gpu_need or 0))
            if (node := next(roomy, None)) is None:
                return None
            left.remove(node)
            own = None if gpu_need is None else gpus[node][:gpu_need]
            shares.append(Share(node, tasks, cpu_need, own))
        return sorted(shares) if is_choice or {*left}.isdisjoint(required) else None

    def _eligible(self, wish: Wish) -> tuple[list[int], list[int]]:
        """The nodes that it names, and the others that it may use."""
        indexes = {
            n: index for index, node in enumerate(self._nodes) for n in (node.name, node.host)
        }
        for name in (each for each in wish.include if each not in indexes):
            raise InputError(
                f"Requested node configuration is not available: no {quote(name)} in it"
            )
        required = list(dict.fromkeys(indexes[name] for name in wish.include))
        barred = {indexes.get(name) for name in wish.exclude} | {*required}
        return required, [n for n in range(wish.relative, len(self._nodes)) if n not in barred]

    def _sizes(self, wish: Wish, named: int, eligible: int) -> list[int]:
        """The tasks on each of its nodes."""
        tasks, per_node = wish.tasks, wish.tasks_per_node
        nodes = wish.nodes or named or (-(-tasks // per_node) if tasks and per_node else eligible)
        if not 0 < nodes <= eligible:
            raise InputError(f"Only allocated {eligible} nodes asked for {nodes}")
        if not tasks and per_node:
            tasks = per_node * nodes
        elif not tasks:
            tasks = max(nodes, (wish.usual_tasks or 0) * nodes // len(self._nodes))
        return shares_of(tasks, min(nodes, tasks))

    def _needs(self, wish: Wish, tasks: int, nodes: int) -> tuple[int, int | None]:
        gpus = wish.gpus_per_node
        if gpus is None and wish.gpus is not None:
            gpus = -(-wish.gpus // nodes)
        if wish.gpus_per_task is not None:
            gpus = max(gpus or 0, wish.gpus_per_task * tasks)
        # The job's own count gives way, since a step may have more tasks than the job foresaw.
        usual = max(1, min(wish.usual_cpus_per_task, self._cpus // tasks))
        cpus = max((wish.cpus_per_task or usual) * tasks, (wish.cpus_per_gpu or 0) * (gpus or 0))
        return min(cpus, self._cpus) if wish.overcommits else cpus, gpus
