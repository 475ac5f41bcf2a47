"""When each node is checked. The core decides what a verdict leads to."""

import asyncio
import logging
import time
from math import inf
from zlib import crc32

from tidecell.messages.health import CheckedNode, Occasion, Verdict
from tidecell.messages.inputs import Checked
from tidecell.server.writer import Writer
from tidecell.specs import Configuration, HealthCheck

_AT_ONCE = 256
_AFTER_FAILURES = 60.0  # At most one check in this time, however many jobs fail on a node.
_NODES_A_SECOND = 10  # In the first round of a new check or a new server.
_TIME_TO_STORE = 0.5

_log = logging.getLogger(__name__)


class NodeChecks:
    """Runs one check at a time on each node."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._check: HealthCheck | None = None
        self._running: dict[str, asyncio.Task[None]] = {}
        self._next: dict[str, float] = {}
        self._after_failure: dict[str, float] = {}  # When the latest such check began.

    async def start_due(self, configuration: Configuration) -> None:
        if (check := configuration.health_check) != self._check:
            self.cancel()
            self._check, self._next = check, {}
        if not check:
            return
        now, nodes = time.monotonic(), self._writer.core.checked_nodes()
        spread = min(check.every, max(len(nodes) - _NODES_A_SECOND, 0) / _NODES_A_SECOND)
        self._next = {
            node.name: self._next.get(node.name) or now + spread * crc32(node.name.encode()) / 2**32
            for node in nodes
        }
        # Those that are kept out of service go first.
        for node in sorted(nodes, key=lambda node: node.state != "awaited"):
            is_free = node.name not in self._running and len(self._running) < _AT_ONCE
            if is_free and (occasion := self._occasion(node, now)):
                self._running[node.name] = asyncio.create_task(self._run(node, check, occasion))
                self._next[node.name] = now + check.every
                if occasion == "failure":
                    self._after_failure[node.name] = now

    def cancel(self) -> None:
        for task in self._running.values():
            task.cancel()
        self._running = {}

    def _occasion(self, node: CheckedNode, now: float) -> Occasion | None:
        is_due = now >= self._next[node.name]
        if node.state in ("awaited", "failed"):
            return "return" if node.asked or is_due else None
        if node.asked and now >= self._after_failure.get(node.name, -inf) + _AFTER_FAILURES:
            return "failure"
        return "interval" if is_due else None

    async def _run(self, node: CheckedNode, check: HealthCheck, occasion: Occasion) -> None:
        variables = {"TIDECELL_NODE": node.name, "TIDECELL_CHECK": occasion}
        try:
            verdict = await self._writer.backend.run_check(node.name, check, variables)
        except Exception as error:  # A node that awaits a verdict must get one.
            _log.exception("cannot check %s", node.name)
            verdict = Verdict("not_run", f"the server failed: {error!r}")
        self._writer.tell(Checked(node.name, verdict, node.asked))
        # Until the writer has taken the verdict, the node would seem to be still asking.
        await asyncio.sleep(_TIME_TO_STORE)
        del self._running[node.name]
