import subprocess
import sys
from types import SimpleNamespace

import pytest

from tidecell.node.measuring import counters
from tidecell.node.measuring.meter import Meter, Target

# On each line of input, a child of it computes and writes a file, and it sends to itself.
WORKER = """
import os, socket, sys, time
server = socket.create_server(("127.0.0.1", 0))
sender, receiver = socket.create_connection(server.getsockname()), server.accept()[0]
held = b"x" * 2**26
print(flush=True)
for _ in sys.stdin:
    if not os.fork():
        with open("data", "wb") as file:
            file.write(held[: 2**23])
        while time.process_time() < 0.3:
            pass
        os._exit(0)
    os.wait()
    for _ in range(64):
        sender.sendall(held[: 2**14])
        receiver.recv(2**14, socket.MSG_WAITALL)
    while time.process_time() < 0.2:
        pass
    print(flush=True)
"""
CLOCK = (1, 1)  # The kernel's own count of nanoseconds run, which needs no hardware.


@pytest.fixture
def sample(tmp_path, monkeypatch):
    """Two samples around one round of work, taken to be a second apart."""

    def take(events):
        times = iter((1.0, 2.0))
        monkeypatch.setattr(
            "tidecell.node.measuring.meter.time", SimpleNamespace(monotonic=times.__next__)
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen([sys.executable, "-c", WORKER], cwd=tmp_path, **pipes) as worker:
            meter, targets = Meter("n", events), {"a": Target(worker.pid, False, online=True)}
            worker.stdout.readline()
            first = meter.measure(targets)
            worker.stdin.write(b"\n")
            worker.stdout.readline()
            second = meter.measure(targets)
            meter.forget({"a"})
        return first.replicas[0], second.replicas[0]

    return take


def test_a_tree_is_measured_with_its_ended_children_and_what_is_unknown_is_missing(sample):
    first, second = sample(((99, 0),) * 3)
    assert (first.cpu, first.network, first.disk, first.run_queue_delay) == (None,) * 4
    assert (second.cpi, second.cache_misses, second.memory_bandwidth) == (None,) * 3
    assert 0.3 <= second.cpu < 1
    assert 2**26 < second.memory < 2**27
    assert second.network == pytest.approx(2 * 2**20, rel=0.05)
    assert second.disk in (0, pytest.approx(2**23, rel=0.1))  # A folder in memory has no disk.
    assert second.run_queue_delay >= 0


@pytest.mark.skipif(bool(counters.why_missing((CLOCK,))), reason="perf_event_open is not allowed")
def test_counters_follow_the_children_of_a_replica(sample):
    _, signals = sample((CLOCK,) * 3)
    assert (signals.cpi, signals.cache_misses) == pytest.approx((1, 1000), rel=0.01)
    assert signals.memory_bandwidth / 64 > 0.29e9
