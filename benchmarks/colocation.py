"""A service beside CPU hogs, the detector on synthetic signals, and the cost of measuring."""

import asyncio
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean, quantiles

import psutil

from tests.episodes import HARMS, OVERLOADS, play
from tests.live import Live, eventually

RATE, SECONDS, ROUNDS, HOGS = 150, 10, 8, 4
EPISODES = range(1000, 1300)  # Not the seeds that the tests use.

SERVICE = """
import os, socket, time
server = socket.create_server(("127.0.0.1", int(os.environ["PORT"])))
while connection := server.accept()[0]:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while connection.recv(1):
        done = time.thread_time() + 0.002
        while time.thread_time() < done:
            pass
        connection.send(b".")
"""
# It computes while a file named for its arm exists, and then notes how much it got done.
HOG = """
import os, sys, time
while True:
    rounds = 0
    while os.path.exists(sys.argv[1]):
        rounds += bool(sum(range(200_000)))
    if rounds:
        print(rounds, file=open(sys.argv[1] + ".done", "a", buffering=1))
    time.sleep(0.1)
"""


async def latencies(port, rng):
    """Poisson arrivals. Each request counts from when it was sent, whatever is ahead of it."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    sent, found = asyncio.Queue(), []

    async def send():
        due = time.perf_counter()
        for _ in range(RATE * SECONDS):
            due += rng.expovariate(RATE)
            await asyncio.sleep(due - time.perf_counter())
            sent.put_nowait(time.perf_counter())
            writer.write(b".")

    async def receive():
        while len(found) < RATE * SECONDS:
            await reader.readexactly(1)
            found.append(time.perf_counter() - sent.get_nowait())

    await asyncio.gather(send(), receive())
    writer.close()
    return found


def beside_hogs(live, stack):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        plain = spare.getsockname()[1]
    for program in (SERVICE, *[HOG] * HOGS):
        options = {"cwd": live.folder, "env": {"PORT": str(plain)}, "start_new_session": True}
        process = subprocess.Popen([sys.executable, "-c", program, "unprotected"], **options)
        stack.callback(stack.enter_context(process).kill)
    live.write(SERVICE, "service.py")
    command = f"command: [{sys.executable}, service.py]"
    live.apply(f"kind: Service\nname: bots\n{command}\ngateway: false\nprobe: none")
    # Together they book more than the service leaves, so some run on its harvest.
    cpu = round((live.client.nodes()[0]["cpu"] - 0.6) / HOGS, 2)
    for number in range(HOGS):
        live.submit(f"hog{number}", [sys.executable, "-c", HOG, "protected"], cpu=cpu)
    eventually(lambda: len(live.client.jobs(states=["running"])) == HOGS)
    managed = int(live.client.resolve("bots")[0]["address"].split(":")[1])
    found = defaultdict(list)
    for seed in range(ROUNDS):
        for arm, port in (("alone", plain), ("unprotected", plain), ("protected", managed)):
            (live.folder / arm).touch()
            time.sleep(0.2)
            found[arm] += asyncio.run(latencies(port, random.Random(seed)))
            (live.folder / arm).unlink()
            time.sleep(0.3)
    p99 = {arm: quantiles(each, n=100)[-1] * 1000 for arm, each in found.items()}
    work = {f.stem: sum(map(int, f.read_text().split())) for f in live.folder.glob("*.done")}
    print(
        f"p99 alone {p99['alone']:.1f} ms, beside hogs {p99['unprotected']:.1f} ms, and under "
        f"Tidecell {p99['protected']:.1f} ms: {p99['protected'] / p99['alone']:.2f} times (1.15); "
        f"the hogs keep {work['protected'] / work['unprotected']:.0%} of their throughput (90%)"
    )


def overhead(live, _):
    """The whole server and every supervisor, for a minute of 10 service replicas and 40 jobs."""
    nap = "command: sleep 600\nresources: {cpu: 0.01, memory: 64Mi}"
    service = f"kind: Service\nname: bots\n{nap}\nreplicas: 10\ngateway: false\nprobe: none"
    live.apply(f"{service}\n---\nkind: Job\nname: nap\narray: 40\n{nap}")
    eventually(lambda: len(live.client.signals("local")["replicas"]) == 50)
    server = psutil.Process(live.server.pid)
    processes = [server, *server.children()]
    before = sum(sum(each.cpu_times()[:2]) for each in processes)
    time.sleep(60)
    used = sum(sum(each.cpu_times()[:2]) for each in processes) - before
    print(f"the server and its supervisors use {used / 60:.2%} of a core with 50 replicas (1%)")


def detection():
    for kind in HARMS:
        played = [play(kind, seed) for seed in EPISODES]
        print(
            f"{kind} interference: {fmean(each.caught for each in played):.1%} caught (95%), "
            f"{fmean(each.blamed == 'culprit' for each in played):.1%} blamed on the right job"
        )
    for kind in OVERLOADS:
        evicted = fmean(play(kind, seed).evicted for seed in EPISODES)
        print(f"slow from its own load, {kind}: {evicted:.1%} evict a job (1%)")


def main():
    for measure in (beside_hogs, overhead):
        # Supervisors still record their exits as the folder is removed.
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            ExitStack() as stack,
        ):
            measure(stack.enter_context(closing(Live(Path(folder)))).up(gpus=0), stack)
    detection()
