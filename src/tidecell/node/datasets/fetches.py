"""Running a dataset's `fetch` command, once there is room for what it brings."""

import asyncio
import logging
from collections.abc import Callable, Collection
from pathlib import Path
from secrets import token_hex

from tidecell.messages.inputs import Cause, Exited
from tidecell.node.datasets.caches import Caches, CacheState
from tidecell.node.runs import Order, Runs
from tidecell.specs import Dataset

_log = logging.getLogger(__name__)


class Fetches:
    """The commands outlive this process, and the next one adopts them."""

    def __init__(
        self, folder: Path, caches: Caches, tied_to: int, ended: Callable[[str, bool], None]
    ) -> None:
        """`ended` is given a dataset's name, and whether its command succeeded."""
        self._logs = folder / "fetches"
        self._caches = caches
        self._tied_to = tied_to
        self._ended = ended
        self._starting: dict[str, asyncio.Task[None]] = {}
        self.runs = Runs(folder / "running/fetches", lambda _: None, self._exited)

    def start(self, dataset: Dataset, environment: dict[str, str], keep: Collection[str]) -> None:
        """It runs once, however often this is called. The datasets in `keep` are not evicted."""
        if run := self._run_of(dataset.name):
            self.runs.report(run)
        elif dataset.name not in self._starting:
            starting = self._start(dataset, environment, keep)
            self._starting[dataset.name] = asyncio.create_task(starting)

    def cancel(self, name: str) -> None:
        if task := self._starting.pop(name, None):
            task.cancel()
        if run := self._run_of(name):
            self.runs.release(run)
        if self._caches.state_of(name) is CacheState.FILLING:
            self._caches.mark(name, CacheState.FAILED)
            if task or run:  # Else it is a copy from another node, which may still be writing.
                self._caches.settle(name, succeeded=False)

    def names(self) -> list[str]:
        return [*self._starting, *(run.partition("@")[0] for run in self.runs.names())]

    def close(self) -> None:
        for task in self._starting.values():
            task.cancel()
        self.runs.close()

    async def _start(
        self, dataset: Dataset, environment: dict[str, str], keep: Collection[str]
    ) -> None:
        name, command = dataset.name, dataset.fetch or "true"
        log = self._logs / f"{name}.log"
        env = environment | {"TIDECELL_DATASET": name, "CUDA_VISIBLE_DEVICES": ""}
        try:
            cache = self._caches.clear_for_fetch(name)
            await self._caches.make_room(dataset, keep)
            log.parent.mkdir(exist_ok=True)
            order = Order(command, str(cache), env, log, "fetch", tied_to=self._tied_to)
            # The suffix tells it from a cancelled fetch that has yet to die.
            self.runs.start(f"{name}@{token_hex(4)}", order)
        except OSError as error:
            _log.error("cannot fetch %s: %s", name, error)
            self._finish(name, succeeded=False)
        del self._starting[name]

    def _run_of(self, name: str) -> str | None:
        return next((run for run in self.runs.names() if run.startswith(f"{name}@")), None)

    def _exited(self, exited: Exited) -> None:
        self.runs.release(exited.attempt)
        succeeded = exited.cause is Cause.EXITED and exited.code == 0
        self._finish(exited.attempt.partition("@")[0], succeeded)

    def _finish(self, name: str, succeeded: bool) -> None:
        self._ended(name, self._caches.settle(name, succeeded))
