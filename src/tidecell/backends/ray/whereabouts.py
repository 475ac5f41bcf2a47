"""The server's note of the nodes on which each job has run, and so has files."""

import json
from contextlib import suppress
from pathlib import Path

from tidecell.backends.ray.links import Link
from tidecell.backends.ray.protocol import Sources
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.states import FINISHED, State
from tidecell.specs.places import home_in


class Whereabouts:
    """Files are looked for on every node. The note tells whether a node that has some is away."""

    def __init__(self, folder: Path, links: dict[str, Link]) -> None:
        self._folder = folder
        self._links = links
        self._awaited: dict[str, dict[int, str]] = {}

    def stored(self, record: WorkloadRecord) -> None:
        """A job needs its earlier nodes until all of its next start runs, with their files."""
        if record.state is State.RUNNING or record.state in FINISHED:
            for jobs in self._awaited.values():
                jobs.pop(record.id, None)
        elif record.starts and not record.member:
            for node in self.sources(record.id).expected:
                self._awaited.setdefault(node, {})[record.id] = f"{record.job.name} ({record.id})"

    def awaited_on(self, node: str) -> dict[int, str]:
        """The jobs that will start again, and whose latest files are there. Each has its name."""
        return dict(self._awaited.get(node, {}))

    def note(self, workload: int, start: int, node: str) -> None:
        starts = self._read(workload)
        if starts.get(node, -1) < start:
            with suppress(OSError):
                (file := self._file(workload)).parent.mkdir(parents=True, exist_ok=True)
                file.write_text(json.dumps(starts | {node: start}))

    def sources(self, workload: int, before: int | None = None) -> Sources:
        """It expects the nodes of the job's latest start, or of the latest `before` that one."""
        starts = {n: s for n, s in self._read(workload).items() if before is None or s < before}
        expected = tuple(node for node, start in starts.items() if start == max(starts.values()))
        links = self._links.items()
        nodes = {name: link.node.id for name, link in links if name in expected or not link.fault}
        return Sources(nodes, expected)

    def _read(self, workload: int) -> dict[str, int]:
        with suppress(OSError, ValueError):
            return dict(json.loads(self._file(workload).read_bytes()))
        return {}

    def _file(self, workload: int) -> Path:
        return home_in(self._folder, workload) / "nodes.json"
