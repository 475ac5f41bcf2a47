"""How much a service's signals vary while nothing is wrong, and thresholds just above that."""

import asyncio
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from math import ceil
from statistics import median

import aiohttp

from tidecell.client.client import Client
from tidecell.client.governing import Data
from tidecell.messages.traffic import CHALLENGE, TOKEN_HEADER
from tidecell.specs import InputError

_FEWEST_SAMPLES = 5
_ROOM = 1.5  # Over the most that was seen.
_LEAST = {"latency_rise": 0.1, "cpi_rise": 0.05, "run_queue_delay": 0.02}
_BUSY_CPU = 0.1


@dataclass(slots=True)
class Observed:
    """The signals that one calibration has collected."""

    series: dict[str, list[float]] = field(default_factory=dict)
    neighbours: set[str] = field(default_factory=set)  # The jobs that were busy on its nodes.
    answers: Counter[int] = field(default_factory=Counter)  # By status; 0 is none.


def observe(client: Client, service: Data, rate: float, path: str, seconds: float) -> Observed:
    ready = [each for each in service["replicas"] if each["state"] == "ready"]
    every = client.documents("settings")[0]["sample_every"]
    if not ready:
        raise InputError(f"{service['name']} has no replica that is ready")
    if seconds < (least := (_FEWEST_SAMPLES + 2) * every):
        raise InputError(f"--duration: it takes {least:g}s to get enough samples")
    if rate and not service["url"]:
        raise InputError(
            f"{service['name']} is not behind the gateway: load it yourself, with --rate 0"
        )
    if rate and not service["url"].startswith("http:"):
        raise InputError(f"{service['name']} does not speak HTTP: load it yourself, with --rate 0")
    if rate and (fault := service["last_fault"]) and fault["code"] == "gateway":
        raise InputError(f"{service['name']} cannot be reached: {fault['message']}")
    if not path.startswith("/"):
        raise InputError("--path: it must begin with /")
    seen, nodes = Observed(), {each["node"] for each in ready}

    interrupted = threading.Event()

    def watch() -> None:
        # The first sample is partly of the time before the load.
        since, end = dict.fromkeys(nodes, time.time() + every), time.monotonic() + seconds
        while time.monotonic() < end and not interrupted.wait(min(1.0, every / 2)):
            for node in nodes:
                if (reading := client.signals(node))["time"] > since[node]:
                    since[node] = reading["time"]
                    _note(seen, reading, service["id"])

    async def run() -> None:
        try:
            load = _load(f"{service['url']}{path}", client._server.token(), rate, seconds, seen)
            await asyncio.gather(asyncio.to_thread(watch), load)
        finally:
            interrupted.set()

    asyncio.run(run())
    failed = Counter({s: n for s, n in seen.answers.items() if not 200 <= s < 400})
    if 10 * failed.total() > seen.answers.total():
        status = failed.most_common(1)[0][0] or "no answer"
        raise InputError(
            f"{failed.total():,} requests for {path} failed ({status}); try --path or --rate"
        )
    return seen


def propose(seen: Observed) -> dict[str, tuple[float, str]]:
    """Keys of `interference`, each with its value and what that rests on."""
    found = {}
    for key, name, title in (("latency_rise", "p99", "p99"), ("cpi_rise", "cpi", "CPI")):
        if len(values := seen.series.get(name, ())) >= _FEWEST_SAMPLES:
            rise = max(values) / median(values) - 1
            found[key] = rise, f"Its {title} rose at most {rise:.0%} over its median."
    if len(values := seen.series.get("run_queue_delay", ())) >= _FEWEST_SAMPLES:
        found["run_queue_delay"] = (
            max(values),
            f"It waited at most {max(values):.1%} of the time that it ran.",
        )
    if not found:
        raise InputError("it did too little to be measured; try a higher --rate")
    return {k: (max(_LEAST[k], ceil(v * _ROOM * 100) / 100), why) for k, (v, why) in found.items()}


def _note(seen: Observed, reading: Data, service: int) -> None:
    own = [each | each["signals"] for each in reading["replicas"] if each["workload"] == service]
    for name in ("p99", "cpi", "run_queue_delay"):
        if values := [each[name] for each in own if each[name] is not None]:
            seen.series.setdefault(name, []).append(max(values))
    jobs = (each for each in reading["replicas"] if not each["online"])
    seen.neighbours |= {job["name"] for job in jobs if (job["signals"]["cpu"] or 0) >= _BUSY_CPU}


async def _load(url: str, token: str, rate: float, seconds: float, seen: Observed) -> None:
    """Requests leave on schedule, whether or not earlier ones have been answered."""

    async def ask() -> None:
        status, sent = 0, dict(credentials)
        with suppress(aiohttp.ClientError, TimeoutError):
            async with session.get(url, headers=sent, allow_redirects=False) as answer:
                await answer.read()
                status = answer.status
            # The token is sent only to a gateway that asks for it.
            if not sent and answer.headers.get("WWW-Authenticate") == CHALLENGE:
                credentials[TOKEN_HEADER] = token
                await ask()
                return
        seen.answers[status] += 1

    credentials: dict[str, str] = {}
    start, patience = time.monotonic(), aiohttp.ClientTimeout(total=30)
    async with aiohttp.ClientSession(timeout=patience) as session, asyncio.TaskGroup() as group:
        for number in range(int(rate * seconds)):
            await asyncio.sleep(start + number / rate - time.monotonic())
            group.create_task(ask())
