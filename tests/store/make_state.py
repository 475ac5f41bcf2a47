"""Writes this version's state folder as text: `python -m tests.store.make_state NAME`.

Run it once for each release. What an earlier one wrote must never be changed.
"""

import json
import re
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tests.live import Live, eventually

STATES = Path(__file__).with_name("states")

DOCUMENTS = """
{kind: Settings, history: 10000d}
---
{kind: NodeType, name: 4xfake, cpu: 64, memory: 1Gi, custom: {ssd: 1}}
---
{kind: Tenant, name: lab/a, guarantee: {cell: gpu, count: 2}, limit: {gpu: 4}}
---
{kind: Tenant, name: lab/b, guarantee: {cell: gpu, count: 1}, weight: 2}
---
{kind: Prices, gpu: 3600, cpu: 0.04, priority: {P0: 150%}}
---
{kind: Service, name: bots, tenant: lab/b, command: sleep 600, workdir: /, replicas: 0..4,
 autoscale: false, capacity: 100, resources: {cpu: 0.1}}
---
{kind: Event, name: raid, start: "2099-01-08 20:00", duration: 2h, services: {bots: {replicas: 3}}}
---
{kind: QuotaRequest, name: more, tenant: lab/a, limit: {gpu: 8}, start: 2099-03-01, duration: 7d}
---
{kind: Job, name: good, tenant: lab/a, command: echo hello; sleep 1, workdir: /,
 resources: {gpu: 1}}
---
{kind: Job, name: bad, tenant: lab/b, command: exit 3, workdir: /, array: 2, resources: {gpu: 1}}
"""
WAITING = """
{kind: Job, name: waits, tenant: lab/a, command: echo $GREETING, workdir: /, resources: {gpu: 2}}
---
{kind: Job, name: then, tenant: lab/a, command: "true", workdir: /, after: waits}
"""


def answers_of(client, month):
    """What must read the same in every later version, which may add to it."""
    return {
        # The times of a job that waits move if the clock is behind the one that wrote them.
        "jobs": [job if job["finished_at"] else job | {"submitted_at": 0} for job in client.jobs()],
        "stories": [client.decisions(job["id"]) for job in client.jobs()],
        "log": client.logs("good"),
        "documents": [client.documents(kind) for kind in ("Tenant", "Prices")],
        "services": [client.service(each["id"])["spec"] for each in client.services()],
        "events": [each["name"] for each in client.events()],
        "requests": client.quota_requests(),
        "users": client.users(),
        "audit": client.audit(),
        "bill": client.bill(period=month)["tenants"],
    }


def make(live, target):
    # So that nothing of this machine's is kept.
    environment = {"PATH": "/usr/bin:/bin", "GREETING": "from-the-past"}
    live.env = environment | {"TIDECELL_STATE": "state", "PYTHONDONTWRITEBYTECODE": "1"}

    def apply(text):
        live.cli("apply", "--state", "state", "-f", live.write(text), env=environment)

    live.up(gpus=4)
    apply(DOCUMENTS)
    token = live.user("ann", tenant="lab/a").token
    eventually(lambda: not live.client.jobs(states=["waiting", "starting", "running"]))
    live.client.cordon("local")
    apply(WAITING)
    month = time.strftime("%Y-%m", time.gmtime(live.client.job("good")["submitted_at"]))
    expected = {"month": month, "token": token, "answers": answers_of(live.client, month)}
    live.down()

    target.mkdir(parents=True)
    live.cli("backup", "--state", "state", target / "backup.zip")
    (target / "expected.json").write_text(json.dumps(expected, sort_keys=True) + "\n")
    with closing(sqlite3.connect(live.state / "tidecell.db")) as database:
        dump = "\n".join(database.iterdump())
    (target / "tidecell.sql").write_text(re.sub('"boot":"[^"]*"', '"boot":""', dump) + "\n")
    for file in (live.state / "token", *live.state.glob("jobs/*/log")):
        copy = target / "files" / file.relative_to(live.state)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(file.read_bytes())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, closing(Live(Path(folder))) as live:
        make(live, STATES / sys.argv[1])
