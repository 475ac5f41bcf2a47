"""The server's side of spreading datasets: where each cold node gets its copy."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile

from ray.exceptions import RayError

from tidecell.backends.protocol import Tell
from tidecell.backends.ray.links import GoneError, Link
from tidecell.backends.ray.protocol import Filled
from tidecell.backends.tasks import Tasks
from tidecell.messages.actions import Fetch, Launch
from tidecell.messages.inputs import Fetched, Uncached
from tidecell.messages.records import Snapshot
from tidecell.node.datasets.caches import CacheState
from tidecell.specs import Configuration, Dataset, InputError
from tidecell.specs.hostlists import expand_hosts
from tidecell.specs.levels import levels_for, path_of

_COPIES_AT_ONCE = 2  # From one node. Each new copy is a source too, so they spread as a tree.
_LOOK_EVERY = 0.5

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Spread:
    """One dataset, for as long as its `fetch` stays the same."""

    dataset: Dataset
    holders: set[str] = field(default_factory=set)
    fills: dict[str, asyncio.Task[None]] = field(default_factory=dict)  # By node.
    serving: Counter[str] = field(default_factory=Counter)
    readers: int = 0  # Of the origin.
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Spreader:
    """One node reads a dataset's origin, while the others wait to copy from it."""

    def __init__(self, links: dict[str, Link], tasks: Tasks, tell: Tell) -> None:
        self._links, self._tasks, self._tell = links, tasks, tell
        self._configuration = Configuration()
        self._spreads: dict[str, _Spread] = {}

    def restored(self, snapshot: Snapshot) -> None:
        self.follow(snapshot.configuration)
        for name, nodes in snapshot.conditions.caches.items():
            if spread := self._spreads.get(name):
                spread.holders.update(nodes)

    def follow(self, configuration: Configuration) -> None:
        """As in the core, a dataset that is gone or has another `fetch` is forgotten."""
        if configuration is self._configuration:
            return
        self._configuration, wanted = configuration, configuration.datasets
        for name, spread in list(self._spreads.items()):
            if name not in wanted or wanted[name].fetch != spread.dataset.fetch:
                for node in list(spread.fills):
                    self.cancel(node, name)
                del self._spreads[name]
        for name, dataset in wanted.items():
            if dataset.fetch:
                self._spreads.setdefault(name, _Spread(dataset)).dataset = dataset

    def fetch(self, fetch: Fetch) -> None:
        if spread := self._spreads.get(fetch.dataset.name):
            self._start(spread, fetch.node, fetch.keep, is_asked=True)

    def cancel(self, node: str, name: str) -> None:
        if (spread := self._spreads.get(name)) and (task := spread.fills.pop(node, None)):
            task.cancel()
            self._tasks.start(self._drop(node, name))

    def lost(self, news: Uncached) -> None:
        """Nodes repeat their news, and that of a copy which is being replaced is stale."""
        spread = self._spreads.get(news.dataset)
        if spread and news.node in spread.holders and news.node not in spread.fills:
            spread.holders.discard(news.node)
            self._tell(news)

    async def ensure(self, link: Link, launch: Launch, is_wanted: Callable[[], bool]) -> None:
        """Check a replica's datasets, and replace what is damaged or else raise InputError."""
        names, node = launch.job.datasets, link.name
        for spread in [self._spreads[name] for name in names if name in self._spreads]:
            name, declared = spread.dataset.name, spread.dataset.nodes
            if declared and node in expand_hosts(declared):
                continue
            if node not in spread.fills and await self._check(spread, link):
                continue
            filling = self._start(spread, node, names, is_asked=False)
            while is_wanted() and not filling.done():
                await asyncio.wait([filling], timeout=_LOOK_EVERY)
            if link.is_gone:
                raise GoneError
            if is_wanted() and not filling.cancelled() and node not in spread.holders:
                raise InputError(f"{name} is damaged or gone on {node}, and fetching it failed")

    def _start(
        self, spread: _Spread, node: str, keep: Collection[str], is_asked: bool
    ) -> asyncio.Task[None]:
        if node not in spread.fills:
            spread.fills[node] = self._tasks.start(self._fill(spread, node, tuple(keep), is_asked))
        return spread.fills[node]

    async def _fill(
        self, spread: _Spread, node: str, keep: tuple[str, ...], is_asked: bool
    ) -> None:
        name, succeeded = spread.dataset.name, False
        try:
            succeeded = await self._bring(spread, node, keep)
        except GoneError:
            pass
        except RayError as error:
            _log.warning("cannot fetch %s to %s: %s", name, node, error)
        (spread.holders.add if succeeded else spread.holders.discard)(node)
        del spread.fills[node]
        self._tell(Fetched(node, name, succeeded, None if is_asked else spread.dataset.fetch))

    async def _bring(self, spread: _Spread, node: str, keep: tuple[str, ...]) -> bool:
        # It may have left the cluster, and come back with its copy. So no holder is being filled,
        # and no two nodes wait for each other's copy.
        if node in spread.holders and await self._check(spread, self._link(node), whole=True):
            return True
        tried = set[str]()
        while True:
            others = [each for each in spread.holders - tried if each in self._links]
            if free := [each for each in others if spread.serving[each] < _COPIES_AT_ONCE]:
                tried.add(source := self._nearest(node, free, spread.serving))
                filled = await self._ask(spread, self._link(node), self._links[source], keep)
                if filled is Filled.WHOLE:
                    return True
                if await self._is_unique(spread, source, filled):
                    break  # Each node must run the command, and none need wait for another.
            elif others or spread.readers:
                spread.changed.clear()
                await spread.changed.wait()
            else:
                break
        return await self._ask(spread, self._link(node), None, keep) is Filled.WHOLE

    async def _ask(
        self, spread: _Spread, link: Link, source: Link | None, keep: tuple[str, ...]
    ) -> Filled:
        """With no source, it reads the origin."""
        sources = [source.name] if source else []
        spread.serving.update(sources)
        spread.readers += not source
        try:
            arguments = spread.dataset, source and source.node.id, keep
            filled: Filled = await link.call("fill_dataset", *arguments)
            await link.call("drop_fill", spread.dataset.name)
            if filled is Filled.WHOLE:
                spread.holders.add(link.name)
                origin = source.name if source else "its origin"
                _log.info("%s got %s from %s", link.name, spread.dataset.name, origin)
            return filled
        finally:
            spread.serving.subtract(sources)
            spread.readers -= not source
            spread.changed.set()

    async def _is_unique(self, spread: _Spread, source: str, filled: Filled) -> bool:
        """A source that failed checks itself. True if it is sound, yet has nothing to give."""
        with suppress(GoneError, RayError):
            if filled is not Filled.FAILED and (link := self._links.get(source)):
                is_sound = await self._check(spread, link, reads_all=filled is Filled.BAD_COPY)
                return is_sound and filled is Filled.NOTHING_TO_COPY
        return False

    async def _check(
        self, spread: _Spread, link: Link, reads_all: bool = False, whole: bool = False
    ) -> bool:
        """Whether work may run there as it is. It does so without a dataset whose fetch failed."""
        name = spread.dataset.name
        state = await link.call("check_dataset", name, reads_all)
        if state in (CacheState.WHOLE, None):
            return True
        if link.name in spread.holders:
            spread.holders.discard(link.name)
            self._tell(Uncached(link.name, name, is_damaged=state is CacheState.DAMAGED))
        return state is CacheState.FAILED and not whole

    async def _drop(self, node: str, name: str) -> None:
        with suppress(GoneError):
            if link := self._links.get(node):
                await link.call("drop_fill", name)

    def _link(self, node: str) -> Link:
        if node not in self._links:
            raise GoneError
        return self._links[node]

    def _nearest(self, node: str, sources: list[str], serving: Counter[str]) -> str:
        """The one that shares the most domains with it, and of those the least busy."""
        nodes = self._configuration.nodes
        levels = levels_for(self._configuration.topology, nodes.values())
        paths = {each: path_of(nodes[each], levels) for each in (node, *sources) if each in nodes}

        def rank(source: str) -> tuple[int, int, str]:
            pairs = zip(paths.get(node, ()), paths.get(source, ()), strict=False)
            shared = list(takewhile(lambda pair: pair[0] == pair[1], pairs))
            return -len(shared), serving[source], source

        return min(sources, key=rank)
