"""Reading when nodes and GPUs are broken."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tidecell.sim import memory
from tidecell.sim.tables import Row, Table
from tidecell.sim.timeline import Time, Timeline
from tidecell.specs import Configuration
from tidecell.specs.errors import quote, suggest
from tidecell.specs.hostlists import expand_hosts

MAX_FAILURES = 1_000_000


@dataclass(slots=True)
class Failure:
    """A stretch of time in which a node, or some of its GPUs, are broken."""

    node: str
    gpus: tuple[int, ...]  # With none, the whole node.
    start: float
    end: float | None


class Failures:
    """Iterate only once every table of the timeline has been read."""

    def __init__(self, path: Path, configuration: Configuration, timeline: Timeline) -> None:
        table = Table(path, ("node", "start"), ("end", "gpus"), numbers=("start", "end"))
        table.check_room("failures", memory.FAILURE)
        self.notes, self._timeline = table.notes(), timeline
        self._rows: list[tuple[str, tuple[int, ...], Time, Time | None]] = []
        for row in table:
            start = timeline.read(row, "start")
            end = timeline.read(row, "end") if "end" in row.cells else None
            if end is not None and timeline.seconds(end) <= timeline.seconds(start):
                raise row.place.fault("end must be later than start")
            nodes = row.read("node", expand_hosts)
            if len(self._rows) + len(nodes) > MAX_FAILURES:
                raise row.place.fault(
                    f"there are at most {MAX_FAILURES:,} failures of a node in all"
                )
            self._rows += ((node, _gpus(row, node, configuration), start, end) for node in nodes)

    def __iter__(self) -> Iterator[Failure]:
        seconds = self._timeline.seconds
        for node, gpus, start, end in self._rows:
            yield Failure(node, gpus, seconds(start), None if end is None else seconds(end))


def _gpus(row: Row, node: str, configuration: Configuration) -> tuple[int, ...]:
    if node not in configuration.nodes:
        raise row.place.fault(f"there is no node {quote(node)}{suggest(node, configuration.nodes)}")
    count = configuration.node_types[configuration.nodes[node].type].gpu
    words = dict.fromkeys(row.cells.get("gpus", "").replace(",", " ").split())
    for word in words:
        if word not in map(str, range(count)):
            raise row.place.fault(
                f"gpus: {node} has {count} GPUs, counted from 0, so no GPU {quote(word)}"
            )
    return tuple(sorted(map(int, words)))
