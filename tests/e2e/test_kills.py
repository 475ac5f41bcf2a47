"""The server is killed at random points. What happened is judged by what the jobs wrote."""

import os
import random
import signal
import threading
import time
from collections import Counter
from contextlib import suppress
from tempfile import TemporaryFile

import psutil

from tests.live import eventually
from tidecell import ServerError

KILLS = int(os.environ.get("TIDECELL_TEST_KILLS", "4"))
SEED = int(os.environ.get("TIDECELL_TEST_SEED", "0"))
GPUS, BACKLOG = 4, 10

# The kernel holds each lock until the last process that has inherited it is gone.
REPLICA = """
who="$TIDECELL_JOB_NAME $TIDECELL_REPLICA"
for thing in "$TIDECELL_JOB_NAME.$TIDECELL_REPLICA" ${CUDA_VISIBLE_DEVICES//,/ }; do
    exec {lock}> "locks/$thing"
    flock --nonblock $lock || echo "clash $who $thing" >> evidence
done
echo "start $who $TIDECELL_RESTARTS" >> evidence
setsid sleep 600 &
sleep $1
echo "done $who $TIDECELL_RESTARTS" >> evidence
"""


class Users(threading.Thread):
    def __init__(self, live):
        super().__init__()
        self.acknowledged, self.cancelled = {}, set()
        self.enough = threading.Event()
        self._live, self._random, self._count = live, random.Random(SEED), 0

    def run(self):
        while not self.enough.wait(self._random.uniform(0, 0.05)):
            with suppress(ServerError):
                self._act()

    def _act(self):
        choice, client = self._random.choice, self._live.client
        if len(waiting := client.jobs(states="waiting")) > BACKLOG:
            self.cancelled.add(name := choice(waiting)["name"])
            client.cancel(name)
            return
        self._count += 1
        name, replicas = f"j{self._count}", choice([1, 1, 2])
        command = ["bash", "replica.sh", choice(["0", "0.1", "0.3", "1", "3"])]
        fields = {"gpu": choice([1, 2]), "priority": choice(["P1", "P2", "P2"]), "grace": 0.2}
        id_ = self._live.submit(name, command, replicas=replicas, **fields)
        self.acknowledged[name] = id_, replicas


def processes_under(folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            words = [process.environ().get("TIDECELL_RUN_DIR", ""), *process.cmdline()]
            found += [process] * any(word.startswith(f"{folder}/running/") for word in words)
    return found


def test_nothing_is_lost_repeated_or_left_behind(live, database):
    live.env |= {"TIDECELL_DATABASE": database} if database else {}
    live.write(REPLICA, "replica.sh")
    (live.folder / "locks").mkdir()
    rng, users = random.Random(SEED), Users(live)
    live.up(gpus=GPUS)
    users.start()
    try:
        for _ in range(KILLS):
            time.sleep(rng.uniform(0, 1.5))
            live.down(signal.SIGKILL)
            assert "Traceback" not in live.printed()
            if rng.random() < 0.15:
                with TemporaryFile() as log:
                    starting = live.fork("up", "--fake-gpus", GPUS, stdout=log, stderr=log)
                time.sleep(rng.uniform(0, 0.5))
                starting.kill()
                starting.wait()
            live.up(gpus=GPUS)
        eventually(lambda: any(job["evictions"] for job in live.client.jobs()))
    finally:
        users.enough.set()
        users.join()
    eventually(lambda: not live.client.jobs(states=["waiting", "starting", "running", "stopping"]))

    jobs = {job["name"]: job for job in live.client.jobs()}
    lines = [tuple(line.split()) for line in (live.folder / "evidence").read_text().splitlines()]
    assert [line for line in lines if line[0] == "clash"] == []
    assert [line for line, count in Counter(lines).items() if count > 1] == []
    seen = Counter(line[:3] for line in lines)
    for name, (id_, replicas) in users.acknowledged.items():
        assert jobs[name]["id"] == id_
        if name not in users.cancelled:
            assert jobs[name]["state"] == "succeeded"
            assert all(seen["done", name, str(replica)] for replica in range(replicas))
    for (_, name, _), count in seen.items():
        assert count <= jobs[name]["starts"] <= 1 + jobs[name]["evictions"]
    stories = live.client.decisions()
    assert [each for each in stories if (each["reason"] or {}).get("code") == "lost"] == []
    eventually(lambda: not processes_under(live.state))
    print(
        f"{KILLS} kills, {len(users.acknowledged)} jobs acknowledged and {len(jobs)} stored, "
        f"{sum(line[0] == 'start' for line in lines)} replicas started, "
        f"{sum(job['evictions'] for job in jobs.values())} evictions"
    )
