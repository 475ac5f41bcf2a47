"""Each protocol's added latency, CPU and greatest rate, through the gateway and through Traefik."""

import json
import shutil
import sys
import tempfile
from collections import deque
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from operator import sub
from pathlib import Path
from select import select
from statistics import mean, median, quantiles
from time import perf_counter
from urllib.parse import urlsplit

import psutil

from benchmarks import echoes
from benchmarks.echoes import KINDS
from tests.live import Live, eventually
from tests.traefik import traefik_for

RATE, CONNECTIONS = 1000, 20
ROUNDS, CALM_ROUNDS = 7, 4
TIMED, WARM_UP = 1000, 100  # The messages of each round.
FLAT_OUT_ROUNDS, FLAT_OUT_SECONDS, PATIENCE = 3, 0.5, 10
GATEWAY = "the gateway"


@dataclass
class Round:
    """One way's turn."""

    latencies: list  # In milliseconds.
    cpu_seconds: float  # The proxy's.
    stolen_share: float  # Of the cores' time, which the host of a virtual machine kept for others.


@dataclass
class Way:
    """A way to a replica, with what has been measured of it."""

    name: str
    address: str
    proxy: psutil.Process | None = None
    callers: list = field(default_factory=list)
    rounds: list = field(default_factory=list)
    rates: list = field(default_factory=list)

    def run_a_round(self):
        before, latencies, after = self.clocks(), latencies_of(self.callers), self.clocks()
        cpu, stolen, seconds = map(sub, after, before)
        self.rounds.append(Round(latencies, cpu, stolen / seconds / psutil.cpu_count()))

    def clocks(self):
        cpu = sum(self.proxy.cpu_times()[:2]) if self.proxy else 0.0
        return cpu, psutil.cpu_times().steal, perf_counter()

    def calm_rounds(self):
        """They are chosen by what the host did, so a proxy's own pauses stay in the figures."""
        return sorted(self.rounds, key=lambda each: round(each.stolen_share, 2))[:CALM_ROUNDS]


def answered(callers, within=None):
    """`select` keeps time to the microsecond, where an event loop would send in bursts."""
    ready = select(callers, [], [], PATIENCE if within is None else within)[0]
    assert ready or within is not None, "a message was lost"
    return [each for each in ready if each.receive()]


def latencies_of(callers):
    """Each runs from when its message was due, so a stall counts for all that it holds up."""
    free, due_at, latencies = deque(callers), {}, []
    schedule = deque(range(WARM_UP + TIMED))
    start = perf_counter()
    while schedule or due_at:
        early = start + schedule[0] / RATE - perf_counter() if schedule and free else None
        if early is not None and early <= 0:
            due_at[caller := free.popleft()] = start + schedule.popleft() / RATE
            caller.send()
            continue
        for caller in answered(callers, early):
            if (due := due_at.pop(caller)) >= start + WARM_UP / RATE:
                latencies.append(1000 * (perf_counter() - due))
            free.append(caller)
    return latencies


def greatest_rate(callers):
    start, count, busy = perf_counter(), 0, len(callers)
    for caller in callers:
        caller.send()
    while busy:
        for caller in answered(callers):
            count += 1
            if perf_counter() < start + FLAT_OUT_SECONDS:
                caller.send()
            else:
                busy -= 1
    return count / (perf_counter() - start)


def percentiles(rounds):
    """The median and the p99 of all their messages."""
    latencies = [latency for each in rounds for latency in each.latencies]
    return median(latencies), quantiles(latencies, n=100)[-1]


def compare(kind, ways):
    """The ways take turns, so that other work on the machine falls on all alike."""
    for way in ways * ROUNDS:
        way.run_a_round()
    for way in ways * FLAT_OUT_ROUNDS:
        way.rates.append(greatest_rate(way.callers))
    straight = percentiles(ways[0].calm_rounds())
    for way in ways:
        calm = way.calm_rounds()
        middle, p99 = percentiles(calm)
        if way.proxy:
            target = " (2)" if way.name == GATEWAY else ""
            cpu = 1000 * mean(each.cpu_seconds for each in way.rounds) / (WARM_UP + TIMED)
            figures = f"  {way.name} adds {middle - straight[0]:.2f} ms to the median and "
            figures += f"{p99 - straight[1]:.2f} ms to the p99{target}, for {cpu:.2f} ms of CPU"
        else:
            figures = f"{kind}, {way.name}: median {middle:.2f} ms, p99 {p99:.2f} ms"
        print(f"{figures}; at most {median(way.rates):,.0f} a second")
        stolen = [mean(each.stolen_share for each in rounds) for rounds in (calm, way.rounds)]
        print(
            f"    the host took {stolen[0]:.1%} of the cores; in all {ROUNDS} rounds it took "
            f"{stolen[1]:.1%}, and the p99 was {percentiles(way.rounds)[1]:.2f} ms"
        )


def document(kind):
    protocol = KINDS[kind][0]
    service = {"kind": "Service", "name": kind, "protocol": protocol, "public": True}
    service |= {"command": [sys.executable, "-P", echoes.__file__, kind], "resources": {"cpu": 0.1}}
    # The gRPC replicas would echo a health check too.
    return json.dumps(service | ({"probe": "tcp"} if protocol == "grpc" else {}))


def is_routed(address):
    """Traefik listens, and then routes, some time after it has started."""
    try:
        echoes.WebSocketCaller(address, "websocket.default").close()
    except (OSError, AssertionError):
        return False
    return True


def main():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:
        live = stack.enter_context(closing(Live(Path(folder))))
        live.up().apply("\n---\n".join(map(document, KINDS)))
        eventually(lambda: all(live.client.resolve(kind) for kind in KINDS))
        entry_points, at = {"web": "tcp", "default/tcp": "tcp", "default/udp": "udp"}, {}
        if shutil.which("traefik"):
            at = stack.enter_context(traefik_for(live, entry_points, poll_every="5s"))
            [traefik] = [each for each in psutil.Process().children() if each.name() == "traefik"]
            eventually(lambda: is_routed(at["web"]))
        else:
            print("traefik is not on PATH, so only the gateway is measured")
        for kind, (_, caller, _) in KINDS.items():
            url = live.client.service(kind)["url"]
            ways = [Way("straight to the replica", live.client.resolve(kind)[0]["address"])]
            ways += [Way(GATEWAY, urlsplit(url).netloc, live.gateway())]
            ways += [Way("Traefik", at.get(f"default/{kind}", at["web"]), traefik)] if at else []
            with ExitStack() as connections:
                for way in ways * CONNECTIONS:
                    opened = closing(caller(way.address, f"{kind}.default"))
                    way.callers.append(connections.enter_context(opened))
                compare(kind, ways)
