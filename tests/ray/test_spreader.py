"""Where each node gets a dataset from, with nodes that only pretend to fill their caches."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.live import soon
from tidecell.backends.ray.datasets.spreader import Spreader
from tidecell.backends.ray.protocol import Filled
from tidecell.backends.tasks import Tasks
from tidecell.messages.actions import Fetch
from tidecell.messages.inputs import Fetched, Uncached
from tidecell.node.datasets.caches import CacheState
from tidecell.specs import Configuration, Dataset, Node

pytestmark = pytest.mark.anyio
DATASET = Dataset(name="d", size=0, fetch="get")


class Nodes:
    """A node's rack is the first letter of its name."""

    def __init__(self, names):
        self.fills, self.told, self.rotten, self.failing = [], [], set(), set()
        links = {name: self._link(name) for name in names.split()}
        self.spreader = Spreader(links, Tasks(), self.told.append)
        nodes = {name: Node.model_construct(type="t", rack=name[0], labels={}) for name in links}
        self.configuration = Configuration.model_construct(nodes=nodes, datasets={"d": DATASET})
        self.spreader.follow(self.configuration)

    async def fetch(self, names, dataset=DATASET):
        """Returns each fill that this took, as its node and its source."""
        self.fills.clear()
        self.told.clear()
        for name in names.split():
            self.spreader.fetch(Fetch(name, dataset))
        await soon(lambda: sum(isinstance(e, Fetched) for e in self.told) == len(names.split()))
        return list(self.fills)

    def _link(self, name):
        async def call(method, *arguments):
            await asyncio.sleep(0)
            if method == "check_dataset":
                is_found = name in self.rotten and arguments[1]
                return CacheState.DAMAGED if is_found else CacheState.WHOLE
            if method == "fill_dataset":
                self.fills.append((name, source := arguments[1]))
                good = Filled.FAILED if name in self.failing else Filled.WHOLE
                return Filled.BAD_COPY if source in self.rotten else good
            return None

        return SimpleNamespace(name=name, node=SimpleNamespace(id=name), call=call)


async def test_the_origin_is_read_once_and_each_node_copies_from_its_own_rack_if_it_can():
    nodes = Nodes("a1 a2 b1 b2")
    assert await nodes.fetch("a1 b1") == [("a1", None), ("b1", "a1")]
    assert await nodes.fetch("b2 a2") == [("b2", "b1"), ("a2", "a1")]


async def test_nodes_that_come_back_with_sound_copies_keep_them():
    nodes = Nodes("a1 a2")
    await nodes.fetch("a1 a2")
    assert await nodes.fetch("a1 a2") == []


async def test_copies_spread_as_a_tree():
    names = " ".join(f"a{number}" for number in range(20))
    sources = [source for _, source in await Nodes(names).fetch(names)]
    assert (len(sources), sources.count(None)) == (20, 1)
    assert max(map(sources.count, sources)) <= 6


async def test_another_node_reads_the_origin_if_the_first_fails():
    nodes = Nodes("a1 a2 a3")
    nodes.failing.add("a1")
    assert await nodes.fetch("a1 a2 a3") == [("a1", None), ("a2", None), ("a3", "a2")]
    assert Fetched("a1", "d", succeeded=False) in nodes.told


async def test_a_source_that_sends_a_bad_copy_checks_itself_and_the_next_is_asked():
    nodes = Nodes("a1 a2 b1")
    await nodes.fetch("a1 b1")
    nodes.rotten.add("a1")
    assert await nodes.fetch("a2") == [("a2", "a1"), ("a2", "b1")]
    assert nodes.told == [Uncached("a1", "d", is_damaged=True), Fetched("a2", "d")]


async def test_no_copy_of_what_an_earlier_command_fetched_is_spread():
    nodes, changed = Nodes("a1 a2"), Dataset(name="d", size=0, fetch="get newer")
    await nodes.fetch("a1")
    nodes.spreader.follow(nodes.configuration.model_copy(update={"datasets": {"d": changed}}))
    assert await nodes.fetch("a2", changed) == [("a2", None)]
