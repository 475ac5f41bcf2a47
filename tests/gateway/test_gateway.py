"""The gateway between a real client and real servers, all on loopback."""

import asyncio
import gzip
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from tests import serving
from tests.live import free_port, soon

pytestmark = pytest.mark.anyio


async def fine(request):
    await request.read()
    return web.Response(text="fine")


async def test_a_request_and_its_answer_pass_unchanged(rig):
    packed, seen = gzip.compress(b"hello"), {}

    async def handler(request):
        seen.update(path=request.raw_path, body=await request.read(), headers=request.headers)
        headers = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Content-Encoding", "gzip")]
        return web.Response(status=302, body=packed, headers=[*headers, ("Location", "/next")])

    await rig.route(await rig.replica(handler))
    url, headers = URL(f"{rig.url}//a/../b%2Fc?x=%20+", encoded=True), {"Content-Encoding": "gzip"}
    headers |= {"Connection": "X-Private", "X-Private": "1", "Host": "game.example"}
    async with rig.client.put(url, data=packed, headers=headers, allow_redirects=False) as answer:
        assert (answer.status, await answer.read()) == (302, packed)
        assert answer.headers.getall("Set-Cookie") == ["a=1", "b=2"]
    assert (seen["path"], seen["body"]) == ("//a/../b%2Fc?x=%20+", packed)
    assert (seen["headers"]["Host"], "X-Private" in seen["headers"]) == ("game.example", False)
    async with rig.client.head(rig.url) as answer:
        assert answer.content_length == len(packed)


async def test_an_answer_streams_as_it_is_made_and_a_broken_one_does_not_look_whole(rig):
    heard = asyncio.Event()

    async def handler(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"data: first\n")
        await heard.wait()
        request.transport.abort()
        return response

    await rig.route(await rig.replica(handler))
    async with rig.client.get(rig.url) as answer:
        assert await answer.content.readline() == b"data: first\n"
        heard.set()
        with pytest.raises(aiohttp.ClientPayloadError):
            await answer.read()


async def test_a_large_upload_streams_and_one_past_the_limit_is_refused(rig):
    async def count(request):
        return web.Response(text=str(sum([len(part) async for part in request.content.iter_any()])))

    async def upload():
        for _ in range(40):
            yield bytes(2**20)

    await rig.route(await rig.replica(count))
    async with rig.client.post(rig.url, data=upload(), expect100=True) as answer:
        assert await answer.text() == str(40 * 2**20)
    for limit in (1000, 33 * 2**20):
        await rig.route(rig._route.endpoints[0].address, max_body=limit)
        assert await rig.status("POST", data=upload()) == 413


@pytest.mark.parametrize(("method", "statuses"), [("GET", [200, 200]), ("POST", [502, 200])])
async def test_only_what_is_safe_is_sent_again(rig, method, statuses):
    async def breaks(request):
        request.transport.abort()
        return web.Response()

    await rig.route(f"127.0.0.1:{free_port()}", await rig.replica(breaks), await rig.replica(fine))
    assert [await rig.status(method, data=b"move") for _ in statuses] == statuses


async def test_a_request_leaves_a_replica_whose_host_answers_nothing(rig, monkeypatch):
    monkeypatch.setattr("tidecell.gateway.proxy.CONNECT_PATIENCE", 0.5, raising=False)
    # Once its backlog is full, a listener drops each further attempt to connect.
    mute = rig.stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
    rig.stack.enter_context(socket.create_connection(mute.getsockname()))
    await rig.route(f"127.0.0.1:{mute.getsockname()[1]}", await rig.replica(fine), timeout=20)
    assert await rig.status("POST", data=b"move") == 200


async def test_beyond_its_queue_load_is_shed_and_the_queue_is_served_in_order(rig):
    go, order = asyncio.Event(), []

    async def handler(request):
        order.append(request.query["n"])
        await go.wait()
        return web.Response()

    await rig.route(await rig.replica(handler), concurrency=1, queue=2)
    requests = []
    for number in range(3):
        requests.append(asyncio.create_task(rig.status(params={"n": number})))
        await soon(lambda: rig.gateway.report().services[0].in_flight == len(requests))
    async with rig.client.get(rig.url) as answer:
        assert (answer.status, answer.headers["Retry-After"]) == (503, "1")
    go.set()
    assert (await asyncio.gather(*requests), order) == ([200] * 3, ["0", "1", "2"])


async def test_a_request_is_held_for_a_replica_but_not_for_ever(rig):
    await rig.route(wait=0.05)
    assert await rig.status() == 503
    await rig.route(wait=30)
    held = asyncio.create_task(rig.status("POST"))
    await soon(lambda: rig.gateway.report().services[0].waiting)
    await rig.route(await rig.replica(fine))
    assert await held == 200


async def test_a_replica_is_in_use_until_its_last_request_has_ended_or_left(rig):
    async def hangs(_):
        await asyncio.sleep(600)

    address = await rig.replica(hangs)
    await rig.route(address, timeout=0.05)
    assert await rig.status() == 504
    meter = rig.gateway.report().services[0].replicas[address]
    assert (meter.requests, meter.errors, sum(meter.latencies.values())) == (1, 1, 1)
    await rig.route(address, timeout=600)
    request = asyncio.create_task(rig.status())
    await soon(lambda: rig.gateway.report().services[0].in_flight)
    await rig.route()
    assert rig.gateway.report().in_use == [address]
    request.cancel()
    await soon(lambda: not rig.gateway.report().in_use)


async def test_processes_that_differ_twofold_in_speed_are_equally_busy(rig):
    work, weights, busy = {"old": 0.01, "new": 0.005}, {}, Counter()

    async def player():
        for _ in range(500):
            async with rig.client.get(rig.url) as answer:
                name = (await answer.text()).strip()
                busy[name] += work[name]

    with ExitStack() as stack:
        for name, seconds in work.items():
            env = {"PORT": str(free_port()), "DELAY": str(seconds), "TIDECELL_REPLICA": name}
            process = subprocess.Popen([sys.executable, serving.__file__], env=env)
            stack.callback(stack.enter_context(process).kill)
            address = f"127.0.0.1:{env['PORT']}"
            await soon(lambda at=address: serving.fetch(f"http://{at}/healthz")[0] == 200)
            weights[address] = 1 / seconds
        await rig.route(*weights, weights=weights)
        await asyncio.gather(*(player() for _ in range(4)))
    assert max(busy.values()) < 1.05 * min(busy.values())


async def test_requests_with_the_same_sticky_header_reach_the_same_replica(rig):
    async def port_of(request):
        host, port = request.transport.get_extra_info("sockname")
        return web.Response(status=200 + addresses.index(f"{host}:{port}"))

    addresses = [await rig.replica(port_of) for _ in range(2)]
    await rig.route(*addresses, sticky="match")
    statuses = [await rig.status(headers={"Match": match}) for match in "112212"]
    assert statuses == [200, 200, 201, 201, 200, 201]
