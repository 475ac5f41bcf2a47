"""How many nodes a job's options come to, and what it takes of each. All its nodes are alike."""

from collections.abc import Callable
from typing import NamedTuple

from tidecell.slurm.amounts import gpus_in, parse_nodes, parse_positive, parse_size
from tidecell.slurm.arguments import Options
from tidecell.slurm.hardware import Size
from tidecell.slurm.program import warn
from tidecell.specs.errors import InputError


class Layout(NamedTuple):
    """Amounts are for each node."""

    nodes: int
    tasks: int  # In all.
    gpus: int
    cpus: int
    memory: int | None

    def fits(self, size: Size) -> bool:
        return (
            self.gpus <= size.gpus and self.cpus <= size.cpus and (self.memory or 0) <= size.memory
        )


def lay_out(options: Options, sizes: Callable[[], list[Size]], named: int = 0) -> Layout:
    """`sizes` gives those of the nodes that it may use, and `named` counts its --nodelist."""
    wish = _Wish(options)
    layout = wish.on(wish.nodes(sizes, named))
    if wish.gpus.total and layout.gpus * layout.nodes > wish.gpus.total:
        warn(f"a job's nodes are alike, so for --gpus it gets {layout.gpus} on each")
    if "exclusive" in options or layout.memory == 0:
        layout = _with_whole_nodes(layout, wish, sizes(), "exclusive" in options)
    return layout


def shares_of(tasks: int, nodes: int) -> list[int]:
    """As even as can be, with the larger ones first."""
    return [tasks // nodes + (index < tasks % nodes) for index in range(nodes)]


class _Wish:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.gpus = gpus_in(options)
        self._tasks, self._per_node, self._per_gpu = (
            options.read(name, parse_positive)
            for name in ("ntasks", "ntasks-per-node", "ntasks-per-gpu")
        )
        if "cpus-per-task" in options and "cpus-per-gpu" in options:
            raise InputError("--cpus-per-gpu is mutually exclusive with --cpus-per-task")

    def nodes(self, sizes: Callable[[], list[Size]], named: int) -> int:
        tasks, total = self._tasks, self.gpus.total
        fewest, most = self._options.read("nodes", parse_nodes) or (named or 1, named or 2**31)
        if tasks and fewest > tasks:
            warn(f"can't run {tasks} processes on {fewest} nodes, setting nnodes to {tasks}")
            return tasks
        if "nodes" in self._options and fewest < most:
            warn("of a range of --nodes it takes the fewest that it fits on")
        if tasks and self._per_node:
            if (needed := -(-tasks // self._per_node)) > most:
                raise InputError(f"--ntasks={tasks} is more than --ntasks-per-node gives on {most}")
            fewest = max(fewest, needed)
        if total and self.gpus.per_node:
            fewest = max(fewest, min(most, -(-total // self.gpus.per_node)))
        most = min(most, tasks or total or 1)
        if fewest >= most:
            return fewest
        known = sizes()
        counts = range(fewest, min(most, len(known)) + 1)
        kinds = {size: known.count(size) for size in set(known)}
        even = (n for n in counts if not (total or 0) % n)
        for count in (*even, *counts):
            layout = self.on(count)
            if sum(number for size, number in kinds.items() if layout.fits(size)) >= count:
                return count
        return fewest  # The server says why that cannot run.

    def on(self, nodes: int) -> Layout:
        read, asked = self._options.read, self.gpus
        gpus = asked.per_node or -(-(asked.total or 0) // nodes)
        tasks = self._tasks or (self._per_node or 0) * nodes or (self._per_gpu or 0) * gpus * nodes
        if not tasks and asked.per_task:
            tasks = (asked.total or gpus * nodes) // asked.per_task
        tasks = max(tasks, nodes)
        busiest = -(-tasks // nodes)
        gpus = max(gpus, (asked.per_task or 0) * busiest)
        gpus = gpus or (-(-busiest // self._per_gpu) if self._per_gpu else 0)
        cpus = (read("cpus-per-task", parse_positive) or 1) * busiest
        cpus //= busiest if "overcommit" in self._options else 1
        by_gpus = (read("cpus-per-gpu", parse_positive) or 0) * gpus
        cpus = max(cpus, by_gpus, read("mincpus", parse_positive) or 1)
        return Layout(nodes, tasks, gpus, cpus, self.memory_for(gpus, cpus))

    def memory_for(self, gpus: int, cpus: int) -> int | None:
        if "mem-per-gpu" in self._options and not gpus:
            raise InputError("--mem-per-gpu needs GPUs")
        for name, count in (("mem", 1), ("mem-per-cpu", cpus), ("mem-per-gpu", gpus)):
            if (size := self._options.read(name, parse_size)) is not None:
                return size * count
        return None


def _with_whole_nodes(layout: Layout, wish: _Wish, sizes: list[Size], is_exclusive: bool) -> Layout:
    """With all of a node's memory for --mem=0, and all its CPUs and GPUs for --exclusive."""
    fitting = [size for size in sizes if layout.fits(size)]
    if not layout.gpus:
        fitting = [size for size in fitting if not size.gpus] or fitting
    if not fitting:
        return layout
    if not is_exclusive:
        return layout._replace(memory=min(size.memory for size in fitting))
    # Only the largest of which there are enough is sure to leave no room for other jobs.
    size = sorted(fitting, reverse=True)[: layout.nodes][-1]
    memory = wish.memory_for(size.gpus, size.cpus)
    memory = None if memory is None else min(memory or size.memory, size.memory)
    return layout._replace(gpus=size.gpus, cpus=size.cpus, memory=memory)
