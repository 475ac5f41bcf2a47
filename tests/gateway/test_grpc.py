"""The gateway between grpcio's own client and servers."""

import asyncio
import os
import socket
import time
from collections import Counter
from contextlib import closing

import grpc
import pytest
from grpc import StatusCode
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.events import RequestReceived, StreamEnded, TrailersReceived
from hpack import NeverIndexedHeaderTuple

from tests.live import free_port, soon
from tidecell.messages.traffic import host_and_port
from tidecell.server.services.protocol_probes import grpc_serves

pytestmark = pytest.mark.anyio

UNLIMITED = [("grpc.max_receive_message_length", -1)]


async def replica(rig, handler, options=(), name="/Game/Play"):
    """Every kind of call is a stream both ways, to its server."""
    _, service, method = name.split("/")
    methods = {method: grpc.stream_stream_rpc_method_handler(handler)}
    handlers = [grpc.method_handlers_generic_handler(service, methods)]
    rig.server = grpc.aio.server(handlers=handlers, options=[*UNLIMITED, *options])
    port = rig.server.add_insecure_port("127.0.0.1:0")
    await rig.server.start()
    rig.stack.push_async_callback(rig.server.stop, None)
    return f"127.0.0.1:{port}"


def says(answer):
    async def handler(moves, _):
        async for _ in moves:
            yield answer

    return handler


async def echo(moves, _):
    async for move in moves:
        yield move


@pytest.fixture
async def channel(rig):
    await rig.route(protocol="grpc")
    options = [*UNLIMITED, ("grpc.enable_retries", 0), ("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(rig.address, options) as channel:
        yield channel


def call(channel, move=b"", **options):
    return channel.unary_unary("/Game/Play")(move, **options)


async def test_calls_on_one_connection_are_balanced_unless_they_stick(rig, channel):
    addresses = [await replica(rig, says(name)) for name in (b"a", b"b")]
    await rig.route(f"127.0.0.1:{free_port()}", *addresses, sticky="Match")
    assert Counter([await call(channel) for _ in range(20)]) == {b"a": 10, b"b": 10}
    await rig.route(*addresses)
    homes = [
        {await call(channel, metadata=[("match", match)]) for _ in range(5)} for match in "1234"
    ]
    assert sorted(map(sorted, homes)) == [[b"a"], [b"a"], [b"b"], [b"b"]]


async def test_metadata_trailers_a_status_and_the_deadline_pass(rig, channel):
    seen = {}

    async def handler(_, context):
        seen.update(context.invocation_metadata(), left=context.time_remaining())
        await context.send_initial_metadata([("first", "1")])
        await context.abort(StatusCode[seen["code"]], "naïve 100%", (("why-bin", b"\0\xff"),))

    await rig.route(await replica(rig, handler))
    for code in ("NOT_FOUND", "INTERNAL"):
        made = call(channel, metadata=[("code", code), ("key-bin", b"\xfe")], timeout=100)
        assert ((await made.code()).name, await made.details()) == (code, "naïve 100%")
        assert (await made.initial_metadata())["first"] == "1"
        assert (await made.trailing_metadata())["why-bin"] == b"\0\xff"
    assert (seen["key-bin"], 10 < seen["left"] < 102) == (b"\xfe", True)
    total = rig.traffic().total
    assert (total.requests, total.errors, sum(total.latencies.values())) == (2, 1, 2)


async def test_spaces_around_a_value_are_dropped_and_fail_no_call(rig, channel):
    async def handler(_, context):
        await context.abort(StatusCode.NOT_FOUND, f"[{dict(context.invocation_metadata())['id']}] ")

    await rig.route(await replica(rig, handler))
    for _ in range(2):
        made = call(channel, metadata=[("id", " 7 ")])
        assert (await made.code(), await made.details()) == (StatusCode.NOT_FOUND, "[7]")


async def test_large_messages_pass_beside_a_stream_that_nobody_reads(rig, channel):
    async def handler(moves, _):
        async for move in moves:
            while move == b"flood":
                yield bytes(2**20)
            yield move

    await rig.route(await replica(rig, handler))
    stalled = channel.unary_stream("/Game/Play")(b"flood")
    await stalled.read()
    moves = [os.urandom(size) for size in (5 * 2**20, 70_000, 1, 0)]
    assert await asyncio.gather(*(call(channel, move) for move in moves)) == moves
    assert await call(channel, bytes(10**6), compression=grpc.Compression.Gzip) == bytes(10**6)
    stalled.cancel()
    await soon(lambda: not rig.traffic().in_flight)


async def test_a_call_is_held_for_a_replica_within_its_deadline(rig, channel):
    assert await call(channel, timeout=0.1).code() == StatusCode.DEADLINE_EXCEEDED
    await soon(lambda: not rig.traffic().in_flight)
    await rig.route(queue=1)
    held = call(channel, bytes(2**20))
    await soon(lambda: rig.traffic().waiting)
    shed = call(channel)
    assert await shed.code() == StatusCode.UNAVAILABLE
    assert await shed.details() == "a/bots: its queue is full"
    await rig.route(await replica(rig, echo))
    assert await held == bytes(2**20)


async def test_a_stream_outlives_its_route_and_its_replicas_goaway(rig, channel):
    await rig.route(address := await replica(rig, echo))
    match = channel.stream_stream("/Game/Play")()
    await match.write(b"1")
    assert await match.read() == b"1"
    stopping = asyncio.create_task(rig.server.stop(100))
    await rig.route(await replica(rig, says(b"new")))
    assert await call(channel) == b"new"
    await match.write(b"2")
    assert await match.read() == b"2"
    assert address in rig.gateway.report().in_use
    await match.done_writing()
    assert await match.code() == StatusCode.OK
    await soon(lambda: address not in rig.gateway.report().in_use)
    await stopping


async def test_a_gateway_that_stops_gives_its_calls_some_time(rig, channel):
    await rig.route(await replica(rig, echo))
    match = channel.stream_stream("/Game/Play")()
    await match.write(b"1")
    assert await match.read() == b"1"
    closing = asyncio.create_task(rig.gateway.close())
    await match.write(b"2")
    assert (await match.read(), closing.done()) == (b"2", False)
    await match.done_writing()
    assert await match.code() == StatusCode.OK
    await closing


async def test_a_gateway_that_stops_ends_a_call_that_goes_on(rig, channel, monkeypatch):
    monkeypatch.setattr("tidecell.gateway.grpc.LAST_REQUESTS", 0)
    await rig.route(await replica(rig, echo))
    match = channel.stream_stream("/Game/Play")()
    await match.write(b"1")
    assert await match.read() == b"1"
    await rig.gateway.close()
    assert await match.code() == StatusCode.UNAVAILABLE


async def test_a_call_that_a_replica_refuses_goes_to_another(rig, channel):
    refused = []

    async def refuses(reader, writer):
        h2 = H2Connection(H2Configuration(client_side=False))
        h2.initiate_connection()
        h2.increment_flow_control_window(2**30)  # The call may come here many times.
        while data := await reader.read(2**16):
            for event in h2.receive_data(data):
                if isinstance(event, StreamEnded):
                    refused.append(event.stream_id)
                    h2.reset_stream(event.stream_id, ErrorCodes.REFUSED_STREAM)
            writer.write(h2.data_to_send())
        writer.close()

    server = await asyncio.start_server(refuses, "127.0.0.1", 0)
    rig.stack.callback(server.close)
    await rig.route(f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
    made = call(channel, move := os.urandom(40_000))
    await soon(lambda: refused)
    await rig.route(await replica(rig, echo))
    assert await made == move
    total = rig.traffic().total
    assert (total.requests, total.errors) == (1, 0)


async def test_replicas_that_limit_their_streams_and_connections_fail_no_call(rig, channel):
    limits = [("grpc.max_concurrent_streams", 2), ("grpc.max_connection_age_ms", 50)]
    await rig.route(await replica(rig, echo, limits))
    moves = [b"%d" % number for number in range(8)]
    for _ in range(30):
        assert await asyncio.gather(*(call(channel, move) for move in moves)) == moves
        await asyncio.sleep(0.005)


async def test_a_replica_that_hangs_or_dies_fails_the_call(rig, channel):
    ended = []

    async def hangs(*_):
        try:
            await asyncio.sleep(600)
        finally:
            ended.append(True)

    await rig.route(await replica(rig, hangs), timeout=0.5)
    assert await call(channel).details() == "a/bots: a replica did not answer in time"
    await soon(lambda: ended)
    made = call(channel, timeout=100)
    await asyncio.sleep(0.7)
    assert not made.done()
    await rig.server.stop(None)
    assert await made.code() == StatusCode.UNAVAILABLE


async def test_the_timeout_runs_from_the_end_of_a_request(rig, channel):
    async def hangs(*_):
        await asyncio.sleep(600)

    await rig.route(await replica(rig, hangs), timeout=0.2)
    upload = channel.stream_unary("/Game/Play")()
    await upload.write(b"1")
    await asyncio.sleep(0.1)
    ended = time.monotonic()
    await upload.done_writing()
    assert await upload.code() == StatusCode.DEADLINE_EXCEEDED
    assert time.monotonic() - ended >= 0.2


async def test_a_call_does_not_go_back_and_forth_between_silent_replicas(rig, channel, monkeypatch):
    monkeypatch.setattr("tidecell.gateway.http2.pool.CONNECT_PATIENCE", 0.02)
    monkeypatch.setattr("tidecell.gateway.balancer._SIDELINED_FOR", 0)
    silent = [rig.stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
    await rig.route(*(f"127.0.0.1:{each.getsockname()[1]}" for each in silent), wait=0.01)
    assert await call(channel).details() == "a/bots: no replica could be reached in time"
    assert [each.errors for each in rig.traffic().replicas.values()] == [1, 0]
    await rig.route()
    assert rig.gateway.report().in_use == []


async def test_an_error_that_quotes_a_long_request_ends_no_other_call(rig, channel):
    async def handler(moves, context):
        async for move in moves:
            if len(move) > 1:
                await context.abort(StatusCode.INVALID_ARGUMENT, f"no such move: {move.decode()}")
            yield move

    await rig.route(await replica(rig, handler))
    match = channel.stream_stream("/Game/Play")()
    await match.write(b"1")
    assert await match.read() == b"1"
    made = call(channel, b"x" * 2**21)
    assert await made.details() == "a/bots: a replica's answer is faulty: the headers are too large"
    await match.write(b"2")
    assert await match.read() == b"2"


async def test_a_strict_replica_gets_nothing_for_which_it_would_end_its_connection(rig):
    seen, statuses = [], {}

    async def strict(reader, writer):
        h2 = H2Connection(H2Configuration(client_side=False, normalize_inbound_headers=False))
        h2.initiate_connection()
        with closing(writer):
            while data := await reader.read(2**16):
                for event in h2.receive_data(data):
                    seen.append(event)
                    if isinstance(event, StreamEnded):
                        answer = [(":status", "200"), ("grpc-status", "0")]
                        h2.send_headers(event.stream_id, answer, end_stream=True)
                writer.write(h2.data_to_send())

    server = await asyncio.start_server(strict, "127.0.0.1", 0)
    rig.stack.callback(server.close)
    await rig.route(f"127.0.0.1:{server.sockets[0].getsockname()[1]}", protocol="grpc")
    head = [(":method", "POST"), (":scheme", "http"), (":path", "/a"), (":authority", "b")]
    client = H2Connection()
    client.initiate_connection()
    # These fit h2's limit of 65,536, but not with `x-forwarded-for`.
    client.send_headers(1, [*head, *[("a", "b" * 4050)] * 16], end_stream=True)
    own = [("cookie", "a=1 ; tidecell-x=2"), NeverIndexedHeaderTuple("key", "secret")]
    client.send_headers(3, head + own)
    client.send_headers(3, [("tidecell-token", "secret")], end_stream=True)
    reader, writer = await asyncio.open_connection(*host_and_port(rig.address))
    with closing(writer):
        writer.write(client.data_to_send())
        while len(statuses) < 2:
            data = await reader.read(2**16)
            assert data
            for event in client.receive_data(data):
                if hasattr(event, "headers"):
                    statuses[event.stream_id] = dict(event.headers)[b"grpc-status"]
    assert statuses == {1: b"8", 3: b"0"}
    [request] = [each for each in seen if isinstance(each, RequestReceived | TrailersReceived)]
    secrets = {field for field in request.headers if not field.indexable}
    assert secrets == {(b"cookie", b"a=1"), (b"key", b"secret")}


async def test_a_call_needs_a_token_which_its_replica_never_gets(rig, channel):
    async def names(_, context):
        yield " ".join(key for key, _ in context.invocation_metadata()).encode()

    rig.ask_for_tokens(ann="a", bob="b")
    await rig.route(await replica(rig, names))
    assert await call(channel).code() == StatusCode.UNAUTHENTICATED
    stranger = call(channel, metadata=[("authorization", "Bearer bob")])
    assert await stranger.code() == StatusCode.PERMISSION_DENIED
    assert rig.traffic().total.requests == 0
    for header in (("authorization", "Bearer ann"), ("tidecell-token", "ann")):
        assert await call(channel, metadata=[header]) == b"user-agent x-forwarded-for"


async def test_the_probe_follows_the_health_service_if_there_is_one(rig):
    async def probed(answer, name="/grpc.health.v1.Health/Check"):
        return await grpc_serves(await replica(rig, says(answer), name=name))

    assert [await probed(b"\x08\1"), await probed(b"\x08\2")] == [True, False]
    assert await probed(b"", "/Game/Play")
