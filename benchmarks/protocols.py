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
from statistics import quantiles
from urllib.parse import urlsplit

import aiohttp
import grpc
from aiohttp import web

from tests.live import Live, eventually
from tests.traefik import traefik_for

RATE, SECONDS, CONNECTIONS = 1000, 10, 20
FLAT_OUT_SECONDS = 3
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


async def measure(kind, address):
    """The p99 in milliseconds at RATE, and the most messages in a second."""
    latencies, count = [], 0

    async def on_schedule(first, exchange):
        """A message that waits for its connection counts that wait."""
        for number in range(first, RATE * (SECONDS + 1), CONNECTIONS):
            began = start + number / RATE
            if (early := began - time.perf_counter()) > 0:
                await asyncio.sleep(early)
                began = time.perf_counter()
            await exchange()
            if number >= RATE:
                latencies.append(time.perf_counter() - began)

    async def flat_out(exchange):
        nonlocal count
        while time.perf_counter() < start + FLAT_OUT_SECONDS:
            await exchange()
            count += 1
            await asyncio.sleep(0)

    # A datagram that is lost would be waited for without end.
    async with asyncio.timeout(10 * (SECONDS + FLAT_OUT_SECONDS)), AsyncExitStack() as stack:
        exchanges = [await connected(stack, kind, address) for _ in range(CONNECTIONS)]
        start = time.perf_counter() + 0.2
        await asyncio.gather(*map(on_schedule, range(CONNECTIONS), exchanges))
        start = time.perf_counter()
        await asyncio.gather(*map(flat_out, exchanges))
        return quantiles(latencies, n=100)[-1] * 1000, count / (time.perf_counter() - start)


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
            p99, most = asyncio.run(measure(kind, live.client.resolve(kind)[0]["address"]))
            print(
                f"{kind}, straight to the replica: p99 {p99:.2f} ms; at most {most:,.0f} a second"
            )
            ways = {"the gateway": urlsplit(live.client.service(kind)["url"]).netloc}
            ways |= {"Traefik": at.get(f"default/{kind}", at["web"])} if at else {}
            for name, address in ways.items():
                through, most = asyncio.run(measure(kind, address))
                target = " (2)" if name == "the gateway" else ""
                print(
                    f"  {name} adds {through - p99:.2f} ms to the p99{target}; "
                    f"at most {most:,.0f} a second"
                )


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], os.environ["TIDECELL_HOST"], int(os.environ["PORT"])))
