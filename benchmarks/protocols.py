"""Each protocol's added latency and greatest rate, through the gateway and through Traefik.

As a script, with a kind of message as its argument, it is the replica that echoes them.
"""

import asyncio
import json
import os
import shutil
import socket
import sys
import tempfile
import time
from contextlib import AsyncExitStack, ExitStack, closing
from pathlib import Path
from statistics import median, quantiles
from urllib.parse import urlsplit

import aiohttp
import grpc
from aiohttp import web

from tests.live import Live, eventually
from tests.traefik import traefik_for

RATE, SECONDS, ROUNDS, CONNECTIONS = 1000, 2, 5, 20
WARM_UP = 200  # Messages of each round that are not timed.
FLAT_OUT_SECONDS, PATIENCE = 3, 60
STRAIGHT, GATEWAY = "straight to the replica", "the gateway"
MOVE = bytes(64)
# The protocol of each kind of message. A gRPC call is balanced anew, and a stream's message is not.
KINDS = {
    "http": "http",
    "websocket": "http",
    "grpc-call": "grpc",
    "grpc-stream": "grpc",
    "tcp": "tcp",
    "udp": "udp",
}
ANSWER = b"HTTP/1.1 200 OK\r\nContent-Length: 64\r\n\r\n" + MOVE


class Echo(asyncio.Protocol, asyncio.DatagramProtocol):
    def __init__(self, answer=None):
        self.answer = answer

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.transport.write(self.answer or data)

    def datagram_received(self, data, address):
        self.transport.sendto(data, address)


async def echo_socket(request):
    player = web.WebSocketResponse()
    await player.prepare(request)
    async for move in player:
        await player.send_bytes(move.data)
    return player


async def echo_call(move, _):
    return move


async def echo_stream(moves, _):
    async for move in moves:
        yield move


async def serve(kind, host, port):
    loop = asyncio.get_running_loop()
    if kind == "udp":
        await loop.create_datagram_endpoint(Echo, (host, port))
    elif kind == "websocket":
        await loop.create_server(web.Server(echo_socket), host, port)
    elif KINDS[kind] == "grpc":
        methods = {
            "Call": grpc.unary_unary_rpc_method_handler(echo_call),
            "Stream": grpc.stream_stream_rpc_method_handler(echo_stream),
        }
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Echo", methods)])
        server.add_insecure_port(f"{host}:{port}")
        await server.start()
    else:
        await loop.create_server(lambda: Echo(ANSWER if kind == "http" else None), host, port)
    await asyncio.Event().wait()


async def connected(stack, kind, address):
    """A function that sends one message on a new connection, and waits for its answer."""
    loop, authority = asyncio.get_running_loop(), f"{kind}.default"
    if kind == "websocket":
        session = await stack.enter_async_context(aiohttp.ClientSession())
        opening = session.ws_connect(f"ws://{address}", headers={"Host": authority})
        player = await stack.enter_async_context(opening)
        send, receive = player.send_bytes, player.receive_bytes
    elif KINDS[kind] == "grpc":
        options = [("grpc.default_authority", authority), ("grpc.enable_http_proxy", 0)]
        options += [("grpc.use_local_subchannel_pool", 1)]
        channel = await stack.enter_async_context(grpc.aio.insecure_channel(address, options))
        if kind == "grpc-call":
            call = channel.unary_unary("/Echo/Call")
            return lambda: call(MOVE)
        stream = channel.stream_stream("/Echo/Stream")()
        send, receive = stream.write, stream.read
    else:
        transport = socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM
        line = stack.enter_context(socket.socket(type=transport))
        line.connect((address.split(":")[0], int(address.split(":")[1])))
        line.setblocking(False)
        request = f"GET /move HTTP/1.1\r\nHost: {authority}\r\n\r\n".encode()

        async def send(move):
            await loop.sock_sendall(line, request if kind == "http" else move)

        async def receive():
            answer = b""
            while not answer.endswith(MOVE):
                more = await loop.sock_recv(line, 4096)
                assert more, answer
                answer += more
            return answer[-len(MOVE) :]

    async def exchange():
        await send(MOVE)
        assert await receive() == MOVE

    return exchange


async def latencies_of(exchanges):
    """The median and the p99 at RATE, in milliseconds. A wait for a busy connection counts."""
    latencies, start = [], time.perf_counter()

    async def on_schedule(first, exchange):
        for number in range(first, WARM_UP + RATE * SECONDS, CONNECTIONS):
            began = start + number / RATE
            if (early := began - time.perf_counter()) > 0:
                await asyncio.sleep(early)
                began = time.perf_counter()
            await exchange()
            if number >= WARM_UP:
                latencies.append(1000 * (time.perf_counter() - began))

    await asyncio.gather(*map(on_schedule, range(CONNECTIONS), exchanges))
    return median(latencies), quantiles(latencies, n=100)[-1]


async def greatest_rate(exchanges):
    count, start = 0, time.perf_counter()

    async def flat_out(exchange):
        nonlocal count
        while time.perf_counter() < start + FLAT_OUT_SECONDS:
            await exchange()
            count += 1
            await asyncio.sleep(0)

    await asyncio.gather(*map(flat_out, exchanges))
    return count / (time.perf_counter() - start)


async def measure(kind, address, method):
    # A datagram that is lost would be waited for without end.
    async with asyncio.timeout(PATIENCE), AsyncExitStack() as stack:
        return await method([await connected(stack, kind, address) for _ in range(CONNECTIONS)])


def compare(kind, ways):
    """The ways take turns, so that a moment of other work on the machine decides no figure."""
    rounds = [
        {name: asyncio.run(measure(kind, address, latencies_of)) for name, address in ways.items()}
        for _ in range(ROUNDS)
    ]
    for name, address in ways.items():
        medians, tails = zip(*(each[name] for each in rounds), strict=True)
        middle, p99 = median(medians), median(tails)
        if name == STRAIGHT:
            base = middle, p99
            figures = f"{kind}, {name}: median {middle:.2f} ms, p99 {p99:.2f} ms"
        else:
            figures = f"  {name} adds {middle - base[0]:.2f} ms to the median and "
            figures += f"{p99 - base[1]:.2f} ms to the p99{' (2)' if name == GATEWAY else ''}"
        most = asyncio.run(measure(kind, address, greatest_rate))
        spread = f"the rounds' p99 was {min(tails):.1f} to {max(tails):.1f} ms"
        print(f"{figures}; {spread}; at most {most:,.0f} a second")


def document(kind):
    service = {"kind": "Service", "name": kind, "protocol": KINDS[kind], "public": True}
    service |= {"command": [sys.executable, "-m", __spec__.name, kind], "resources": {"cpu": 0.1}}
    return json.dumps(service | {"workdir": str(Path(__file__).parents[1])})


def main():
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        live = stack.enter_context(closing(Live(Path(folder))))
        live.up().apply("\n---\n".join(map(document, KINDS)))
        eventually(lambda: all(live.client.resolve(kind) for kind in KINDS))
        entry_points, at = {"web": "tcp", "default/tcp": "tcp", "default/udp": "udp"}, {}
        if shutil.which("traefik"):
            at = stack.enter_context(traefik_for(live, entry_points, poll_every="5s"))
        else:
            print("traefik is not on PATH, so only the gateway is measured")
        for kind in KINDS:
            ways = {STRAIGHT: live.client.resolve(kind)[0]["address"]}
            ways[GATEWAY] = urlsplit(live.client.service(kind)["url"]).netloc
            ways |= {"Traefik": at.get(f"default/{kind}", at["web"])} if at else {}
            compare(kind, ways)


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], os.environ["TIDECELL_HOST"], int(os.environ["PORT"])))
