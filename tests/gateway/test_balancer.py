"""The balancer under a virtual clock, with replicas that serve one request at a time."""

import asyncio
import random
from collections import Counter
from heapq import heappop, heappush

import pytest

from tests.harness import World, nodes
from tidecell.gateway.balancer import Balancer
from tidecell.messages.traffic import Endpoint, Route

pytestmark = pytest.mark.anyio


async def utilisation(weights, speeds, load, requests=20_000):
    endpoints = [Endpoint(str(n), n, None, "-", weight) for n, weight in enumerate(weights)]
    route = Route(1, "a/bots", "bots.a", 1, 10**6, 0, 1, 1, None, endpoints)
    balancer, rng = Balancer(route, asyncio.Event()), random.Random(0)
    now, ends, free_at, busy, worst = 0.0, [], Counter(), Counter(), 0.0
    for ticket in range(requests):
        now += rng.expovariate(load * sum(speeds))
        while ends and ends[0][0] <= now:
            balancer.release(heappop(ends)[2])
        target = await balancer.acquire(0)
        replica = int(target.attempt)
        work = rng.uniform(0.5, 1.5) / speeds[replica]
        free_at[replica] = max(now, free_at[replica]) + work
        busy[replica] += work
        worst = max(worst, free_at[replica] - now)
        heappush(ends, (free_at[replica], ticket, target))
    return [busy[replica] / now for replica in range(len(speeds))], worst


@pytest.mark.parametrize("load", [0.1, 0.5, 0.8, 0.95])
async def test_replicas_that_differ_twofold_in_speed_are_equally_busy(load):
    world = World(nodes(1, gpu=2, name="old"), nodes(1, gpu=2, name="new", speed=2))
    world.deploy("bots", gpu=1, replicas=4)
    members = world.members("bots")
    speeds = [2 if member.node == "new1" else 1 for member in members]
    shares, _ = await utilisation([member.weight for member in members], speeds, load)
    assert max(shares) < 1.05 * min(shares)


async def test_a_replica_that_is_slower_than_its_weight_says_builds_no_long_queue():
    _, worst = await utilisation([1, 1, 1], [1, 1, 0.2], load=0.7)
    assert worst < 100


async def test_a_key_stays_with_its_replica_until_that_leaves_and_holds_up_no_other():
    def route(*names):
        endpoints = [Endpoint(name, 0, None, "-", 1) for name in names]
        return Route(1, "a/bots", "bots.a", 1, 1, 10, 1, 1, None, endpoints, sticky="Match")

    balancer, never = Balancer(route("a"), asyncio.Event()), float("inf")
    one, two = (balancer.key_in({"Match": match}) for match in "12")
    first = await balancer.acquire(never, one)
    second, other = (asyncio.create_task(balancer.acquire(never, key)) for key in (one, two))
    await asyncio.sleep(0)
    balancer.update(route("a", "b", "c"))
    assert ((await other).attempt, (await balancer.acquire(never)).attempt) == ("b", "c")
    balancer.release(await other)
    await asyncio.sleep(0)
    assert not second.done()
    balancer.release(first)
    assert await second is first
    balancer.update(route("b", "c"))
    assert (await balancer.acquire(never, one)).attempt == "b"
