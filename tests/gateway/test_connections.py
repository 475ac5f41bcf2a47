"""WebSockets, TCP and UDP through the gateway, between real clients and servers."""

import asyncio
import os
import socket
from http import HTTPStatus

import pytest
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.live import free_port, soon
from tidecell.messages.traffic import host_and_port
from tidecell.server.services.protocol_probes import udp_listens

pytestmark = pytest.mark.anyio


def address_of(server):
    return f"127.0.0.1:{next(iter(server.sockets)).getsockname()[1]}"


async def socket_replica(rig, handler, **options):
    server = await serve(handler, "127.0.0.1", 0, max_size=None, **options)
    return address_of(await rig.stack.enter_async_context(server))


def websocket(rig, **options):
    return connect(f"ws://{rig.address}/match?n=1", proxy=None, max_size=None, **options)


async def echo(player):
    async for move in player:
        await (player.close(4001, "you lose") if move == "resign" else player.send(move))


async def test_a_websocket_passes_with_its_handshake_pings_and_close(rig):
    players = []

    def greet(player, _, response):
        players.append(player)
        response.headers["Set-Cookie"] = "seat=1"

    address = await socket_replica(rig, echo, subprotocols=["v2"], process_response=greet)
    rig.ask_for_tokens(ann="a")
    await rig.route(f"127.0.0.1:{free_port()}", address)
    with pytest.raises(InvalidStatus, match="401"):
        await websocket(rig)
    options = {"subprotocols": ["v1", "v2"], "additional_headers": {"Tidecell-Token": "ann"}}
    async with websocket(rig, **options) as client:
        assert (client.subprotocol, client.response.headers["Set-Cookie"]) == ("v2", "seat=1")
        request = players[0].request
        assert (request.path, "Tidecell-Token" in request.headers) == ("/match?n=1", False)
        await rig.route()
        for move in ("naïve", os.urandom(5 * 2**20), b""):
            await client.send(move)
            assert await client.recv() == move
        await (await client.ping())
        await (await players[0].ping())
        assert (rig.gateway.report().in_use, rig.traffic().in_flight) == ([address], 1)
        await client.send("resign")
        await client.wait_closed()
        assert (client.close_code, client.close_reason) == (4001, "you lose")
    await soon(lambda: not rig.gateway.report().in_use)
    await rig.route(address)
    async with websocket(rig, **options) as client:
        await client.close(4002, "bored")
    await players[1].wait_closed()
    assert (client.close_code, players[1].close_code, players[1].close_reason) == (
        4002,
        4002,
        "bored",
    )


@pytest.mark.parametrize("status", [HTTPStatus.FORBIDDEN, HTTPStatus.FOUND])
async def test_a_replica_may_decline_a_websocket(rig, status):
    def decline(player, _):
        response = player.respond(status, "full")
        response.headers["Location"] = "/elsewhere"
        return response

    await rig.route(await socket_replica(rig, echo, process_request=decline))
    headers = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    assert await rig.status(headers=headers) == 400
    headers["Sec-WebSocket-Key"] = "A" * 22 + "=="
    async with rig.client.get(rig.url, headers=headers, allow_redirects=False) as answer:
        assert (answer.status, await answer.text()) == (status, "full")


async def test_a_websocket_that_breaks_or_sends_too_much_does_not_end_well(rig):
    async def breaks(player):
        await player.recv()
        player.transport.abort()

    await rig.route(await socket_replica(rig, breaks), max_body=10)
    for move, code in ((bytes(10), 1014), (bytes(11), 1009)):
        async with websocket(rig) as client:
            await client.send(move)
            with pytest.raises(ConnectionClosed, match=f"received {code}"):
                await client.recv()
    await soon(lambda: not rig.traffic().in_flight)


async def test_tcp_is_held_for_a_replica_and_either_side_may_stop_sending(rig):
    async def counts(reader, writer):
        writer.write(b"hello\n")
        writer.write(await reader.read())
        writer.close()

    await rig.route(protocol="tcp", queue=1)
    reader, writer = await asyncio.open_connection(*host_and_port(rig.address))
    await soon(lambda: rig.traffic().waiting)
    with socket.create_connection(host_and_port(rig.address)) as shed:
        shed.setblocking(False)
        with pytest.raises(ConnectionResetError):
            await asyncio.get_running_loop().sock_recv(shed, 1)
    async with await asyncio.start_server(counts, "127.0.0.1", 0) as server:
        await rig.route(f"127.0.0.1:{free_port()}", address_of(server))
        assert await reader.readline() == b"hello\n"
        await rig.route()
        assert rig.gateway.report().in_use == [address_of(server)]
        writer.write(sent := os.urandom(8 * 2**20))
        writer.write_eof()
        assert await reader.read() == sent
    writer.close()
    await soon(lambda: not rig.gateway.report().in_use)


def udp_socket(rig, peer=None):
    made = rig.stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    made.setblocking(False)
    made.connect(host_and_port(peer)) if peer else made.bind(("127.0.0.1", 0))
    return made, f"127.0.0.1:{made.getsockname()[1]}"


async def reaches(server, client, data):
    """The datagram comes to that server, whose answer comes back."""
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(60):
        heard, sender = await loop.sock_recvfrom(server, 2**16)
        server.sendto(heard, sender)
        assert heard == await loop.sock_recv(client, 2**16) == data


async def test_a_udp_flow_is_held_stays_on_its_replica_and_moves_once_that_has_gone(rig):
    (old, old_address), (new, new_address) = udp_socket(rig), udp_socket(rig)
    await rig.route(protocol="udp")
    client, _ = udp_socket(rig, rig.address)
    client.send(b"first")
    await soon(lambda: rig.traffic().waiting)
    await rig.route(old_address)
    await reaches(old, client, b"first")
    await rig.route(new_address)
    for data in (b"", bytes(60_000)):
        client.send(data)
        await reaches(old, client, data)
    assert old_address in rig.gateway.report().in_use
    old.close()
    await rig.route(new_address, timeout=0.5)
    client.send(b"refused")
    await reaches(new, client, b"refused")
    await soon(lambda: not rig.traffic().in_flight)
    assert rig.gateway.report().in_use == [new_address]


@pytest.mark.skipif("OFFLINE_TESTS" not in os.environ, reason="it listens on 0.0.0.0")
async def test_udp_answers_come_from_the_address_that_was_written_to(rig):
    server, address = udp_socket(rig)
    rig.gateway._host = "0.0.0.0"
    await rig.route(address, protocol="udp")
    client, _ = udp_socket(rig, rig.address.replace("127.0.0.1", "127.0.0.2"))
    client.send(b"move")
    await reaches(server, client, b"move")


async def test_the_udp_probe_needs_an_open_port_and_no_answer(rig):
    server, address = udp_socket(rig)
    assert await udp_listens(address)
    server.close()
    with pytest.raises(ConnectionRefusedError):
        await udp_listens(address)


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
async def test_where_tokens_are_asked_for_only_a_public_port_opens(rig, kind):
    def is_open():
        with socket.socket(type=kind) as other:
            try:
                other.bind(host_and_port(rig.address))
            except OSError:
                return True
        return False

    rig.ask_for_tokens()
    await rig.route()  # The protocol of a service may change, too.
    for public in (False, True, False):
        await rig.route(protocol="udp" if kind == socket.SOCK_DGRAM else "tcp", public=public)
        assert (is_open(), "`public: true`" in (rig.traffic().fault or "")) == (public, not public)
