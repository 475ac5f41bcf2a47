"""The probes for replicas that speak gRPC or UDP. Each raises OSError if it cannot connect."""

import asyncio
import socket
from contextlib import closing, suppress
from ipaddress import ip_address

from h2 import events
from h2.connection import H2Connection
from h2.exceptions import ProtocolError

from tidecell.messages.traffic import host_and_port

# gRPC's framing of an empty HealthCheckRequest, and of a HealthCheckResponse that says SERVING.
_ABOUT_THE_SERVER, _SERVING = bytes(5), b"\0\0\0\0\2\x08\1"
_OK = b"0"
_ALIVE = (b"7", b"12", b"16")  # It has no health service, or keeps it from strangers.
_LONGEST_ANSWER = 1024

# Linux sends another host one refusal a second, so one silence there proves nothing.
_WAITS_ON_LOOPBACK, _WAITS_ELSEWHERE = (0.05,), (1.1, 1.1, 0.3)


async def grpc_serves(address: str) -> bool:
    """By the standard health check."""
    h2, answer = H2Connection(), b""
    head = {":method": "POST", ":scheme": "http", ":path": "/grpc.health.v1.Health/Check"}
    head |= {":authority": address, "content-type": "application/grpc", "te": "trailers"}
    h2.initiate_connection()
    h2.send_headers(1, list(head.items()))
    h2.send_data(1, _ABOUT_THE_SERVER, end_stream=True)
    reader, writer = await asyncio.open_connection(*host_and_port(address))
    with closing(writer), suppress(ProtocolError):
        while len(answer) < _LONGEST_ANSWER:
            writer.write(h2.data_to_send())
            await writer.drain()
            if not (received := await reader.read(2**16)):
                break
            for event in h2.receive_data(received):
                if isinstance(event, events.DataReceived):
                    answer += event.data
                elif isinstance(event, events.ResponseReceived | events.TrailersReceived):
                    status = dict(event.headers).get(b"grpc-status")
                    if event.stream_ended:
                        return status in _ALIVE or (status, answer) == (_OK, _SERVING)
                elif isinstance(event, events.StreamReset):
                    return False
    return False


async def udp_listens(address: str) -> bool:
    """Its host refuses an empty datagram unless the port is open. The replica need not answer."""
    loop, (host, port) = asyncio.get_running_loop(), host_and_port(address)
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as s:
        s.setblocking(False)
        await loop.sock_connect(s, (host, port))
        is_local = ip_address(s.getpeername()[0]).is_loopback
        for wait in _WAITS_ON_LOOPBACK if is_local else _WAITS_ELSEWHERE:
            s.send(b"")
            await asyncio.sleep(wait)
            with suppress(BlockingIOError):
                s.recv(1)
                break
    return True
