"""A real server: submissions, time to start, `tidecell get jobs` and a restart."""

import asyncio
import json
import os
import signal
import tempfile
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import psutil

from tests.live import Live, eventually

CLIENTS, SUBMISSIONS, STARTS, LISTINGS, LIVE = 64, 10_000, 50, 21, 100_000


@contextmanager
def serving():
    with tempfile.TemporaryDirectory() as folder:
        live = Live(Path(folder))
        try:
            yield live.up(gpus=8)
        finally:
            live.close()


async def submit_many(live, numbers, last):
    """Bare sockets, since an HTTP library would take as much of two cores as the server."""
    url, token = ((live.state / name).read_text().strip() for name in ("url", "token"))
    head = f"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n"
    head += "Content-Type: application/json\r\nContent-Length: "
    environment = json.dumps({f"VARIABLE_{number}": "x" * 40 for number in range(40)})

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        while (number := next(numbers)) < last:
            job = {"name": f"j{number}", "command": "sleep 3600", "resources": {"gpu": 1}}
            body = f'{{"job": {json.dumps(job)}, "environment": {environment}}}'
            writer.write(f"{head}{len(body)}\r\n\r\n{body}".encode())
            answer = await reader.readuntil(b"\r\n\r\n")
            size = int(answer.partition(b"content-length:")[2].split()[0])
            said = await reader.readexactly(size)
            assert answer.startswith(b"HTTP/1.1 200"), said
        writer.close()

    await asyncio.gather(*(client() for _ in range(CLIENTS)))


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def time_to_start(live, number):
    """By the clock that the job itself reads first."""
    began = time.time()
    live.finished(job := live.submit(f"quick{number}", ["date", "+%s.%N"], gpu=1))
    return float(live.client.logs(job)) - began


def main():
    with serving() as live:
        starts = [time_to_start(live, number) for number in range(STARTS)]
        print(f"from submission to a running process: {1000 * median(starts):.0f} ms (under 100)")
        took = median(timed(lambda: live.cli("get", "jobs")) for _ in range(LISTINGS))
        print(f"`tidecell get jobs` with {STARTS} jobs: {took:.2f} s (under 0.4)")

        server = psutil.Process(live.server.pid)
        before = sum(server.cpu_times()[:2])
        took = timed(lambda: asyncio.run(submit_many(live, count(), SUBMISSIONS)))
        cpu = 1000 * (sum(server.cpu_times()[:2]) - before) / SUBMISSIONS
        print(
            f"durable submissions from {CLIENTS} clients: {SUBMISSIONS / took:,.0f} a second "
            f"(1,000), each {cpu:.2f} ms of the server's CPU"
        )
        took = timed(lambda: asyncio.run(submit_many(live, count(SUBMISSIONS), LIVE)))
        print(f"the same, on to {LIVE:,} jobs: {(LIVE - SUBMISSIONS) / took:,.0f} a second")

        live.down(signal.SIGKILL)
        took = timed(lambda: eventually(live.up(gpus=8).client.status))
        assert f"adopting {LIVE:,} unfinished" in live.printed()
        print(f"restart with {LIVE:,} live jobs: {took:.1f} s (under 10)")
        print(f"load average meanwhile: {os.getloadavg()[0]:.1f}")
