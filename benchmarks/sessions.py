"""The time to start a session among 1,000 replicas, on a real server with pretended nodes."""

import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import quantiles

from tests.live import eventually, pretending

REPLICAS, STARTS, TARGET_MS = 1000, 300, 20
CLUSTER = """
{kind: NodeType, name: h, cpu: 96, memory: 1Ti}
---
{kind: Nodes, names: 'n[1-128]'}
---
kind: Service
name: match
command: 'true'
resources: {cpu: 8}
env: {PRETENDED_ADDRESS: 'match.invalid:7777'}
probe: none
gateway: false
"""
CASES = {
    "of a fixed number": f"replicas: {REPLICAS}\nsessions: {{}}",
    "that grow by one at each start": f"replicas: 1..1500\nsessions: {{spare: {REPLICAS}}}",
}


def milliseconds_to_start(keys):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with closing(pretending(folder)) as live:
            live.start().apply(CLUSTER + keys)
            eventually(lambda: live.client.service("match")["ready"] == REPLICAS)
            times = []
            for _ in range(STARTS):
                began = time.perf_counter()
                live.client.start_session("match")
                times.append(1000 * (time.perf_counter() - began))
                time.sleep(0.05)
            assert len({each["replica"] for each in live.client.sessions("match")}) == STARTS
    return times


def main():
    for title, keys in CASES.items():
        cuts = quantiles(milliseconds_to_start(keys), n=100)
        print(
            f"starting a session among {REPLICAS:,} replicas {title}: "
            f"median {cuts[49]:.1f} ms, p99 {cuts[98]:.1f} ms ({TARGET_MS})"
        )
