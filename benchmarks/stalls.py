"""Heavy requests to a real server with 50,000 jobs, and how long others wait meanwhile."""

import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from threading import Event

import httpx

from tests.live import pretending

JOBS, FEW_JOBS, DOCUMENTS, NODES, TENANTS, FLOOD = 50_000, 600, 5_000, 512, 16, 12
SAMPLES, TARGET = 100_000, 0.5
CLUSTER = [
    "{kind: NodeType, name: h, cpu: 96, memory: 1Ti, gpu: 8, gpu_memory: 80Gi}",
    "{kind: Prices, gpu: 2}",
    "{kind: Nodes, names: 'n[1-NODES]'}",
    *(
        f"{{kind: Tenant, name: t{t}, guarantee: {{cell: node, count: EACH}}}}"
        for t in range(TENANTS)
    ),
    "{kind: Tenant, name: other, guarantee: {cell: node}}",
    "{kind: QuotaRequest, name: more, tenant: t0, guarantee: {cell: node}, duration: 1d}",
    "{kind: Service, name: chat, tenant: t1, command: x, gateway: false, replicas: 1..4,"
    " autoscale: false, capacity: 1000, resources: {cpu: 1}}",
    "{kind: Event, name: rush, start: +1d, duration: 2h, repeat: daily, services: {chat: {}}}",
]


class Caller:
    """One user's connections. Answers are not decoded, which would delay the other's threads."""

    def __init__(self, live, token):
        url, headers = (live.state / "url").read_text().strip(), f"Bearer {token}"
        self._http = httpx.Client(
            base_url=url, headers={"Authorization": headers}, trust_env=False, timeout=600
        )

    def __call__(self, method, path, body=None):
        content = body if body is None or isinstance(body, str) else json.dumps(body)
        headers = {"Content-Type": "application/json"}
        answer = self._http.request(method, path, content=content, headers=headers)
        assert answer.is_success, answer.text
        return answer

    def close(self):
        self._http.close()


class Bench:
    """An admin who makes heavy requests, and a member of another tenant who makes light ones."""

    def __init__(self, live):
        self.admin = Caller(live, (live.state / "token").read_text().strip())
        self._other = Caller(live, live.user("other", role="member", tenant="other").token)
        self._numbers = count()

    def measure(self, title, method, path, body=None, times=1):
        body, done = body and json.dumps(body), Event()
        with ThreadPoolExecutor(2 + times) as pool:
            probes = [pool.submit(longest, each, done) for each in (self._read, self._write)]
            time.sleep(0.1)
            began = time.perf_counter()
            try:
                list(pool.map(lambda _: self.admin(method, path, body), range(times)))
                took = time.perf_counter() - began
                time.sleep(0.5)  # The server may still be clearing up.
            finally:
                done.set()
            read, write = (each.result() for each in probes)
        print(
            f"{title}: {took:.2f} s; meanwhile a read took {read:.2f} s "
            f"and a write {write:.2f} s at most (under {TARGET})",
            flush=True,
        )

    def _read(self):
        yield self._other("GET", "/v1/jobs?state=running&limit=10")

    def _write(self):
        name = f"light{next(self._numbers)}"
        yield self._other("POST", "/v1/jobs", {"job": job(name, "other")})
        yield self._other("POST", f"/v1/jobs/{name}/cancel")


def longest(requests, done):
    worst = 0.0
    while not done.wait(0.02):
        began = time.perf_counter()
        for _ in requests():
            worst, began = max(worst, time.perf_counter() - began), time.perf_counter()
    return worst


def job(name, tenant="t0", gpu=1, cpu=None, **fields):
    resources = {"gpu": gpu, "cpu": cpu}
    return {"name": name, "tenant": tenant, "command": "x", "resources": resources} | fields


@contextmanager
def serving(nodes):
    """Its back end starts no process, and its jobs never end."""
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(pretending(Path(folder))) as live,
    ):
        text = "\n---\n".join(CLUSTER).replace("NODES", str(nodes + 2))
        live.start().apply(text.replace("EACH", str(nodes // TENANTS)))
        yield Bench(live)


def among_few():
    """Here `why` also plays the future through, to estimate a start."""
    rng = random.Random(0)
    with serving(TENANTS) as bench:
        jobs = [
            job(f"j{n}", "t0", rng.choice((1, 2, 4, 8)), rng.randint(1, 12))
            | {"kind": "Job", "time_limit": rng.randint(3600, 36_000)}
            for n in range(FEW_JOBS)
        ]
        bench.admin("POST", "/v1/apply", {"documents": jobs})
        path = f"/v1/jobs/j{FEW_JOBS - 1}/why"
        bench.measure(f"`why` among {FEW_JOBS} jobs with time limits", "GET", path)


def among_many():
    rng = random.Random(0)
    with serving(NODES) as bench:
        measure, array = bench.measure, {"job": job("big", array=JOBS)}
        for number in range(JOBS // 250):
            fields = job(f"s{number}", f"t{number % TENANTS}", rng.choice((1, 1, 2, 4)), array=250)
            bench.admin("POST", "/v1/jobs", {"job": fields})
        bench.admin("POST", "/v1/jobs", {"job": job("gang", gpu=8, replicas=16, priority="P3")})
        measure("nothing heavy", "GET", "/v1/status")
        measure("`why` of a gang", "GET", "/v1/jobs/gang/why")
        measure(f"{FLOOD} of those at once", "GET", "/v1/jobs/gang/why", times=FLOOD)
        measure("a dry run of one job", "POST", "/v1/jobs", {"job": job("one"), "dry_run": True})
        measure("an assessment", "GET", "/v1/quota-requests/more/assessment")
        measure("approving it", "POST", "/v1/quota-requests/more/approve", {})
        tenant = {"documents": [{"kind": "Tenant", "name": "new"}]}
        measure("a dry run of a new tenant", "POST", "/v1/apply", tenant | {"dry_run": True})
        measure("applying it", "POST", "/v1/apply", tenant)
        for path in (
            *("/v1/jobs?limit=1000", "/v1/decisions?limit=1000", "/v1/nodes?limit=1000"),
            *("/v1/queue?limit=1000&cursor=45000", "/metrics", "/v1/bill?workloads=true"),
            *("/v1/sla", "/v1/report", "/map.json", "/tenants", "/workloads?search=zz", "/costs"),
        ):
            measure(f"{FLOOD} of {path} at once", "GET", path, times=FLOOD)
        measure(f"a dry run of an array of {JOBS:,}", "POST", "/v1/jobs", array | {"dry_run": True})
        measure("submitting it", "POST", "/v1/jobs", array)
        measure("a job that runs after it", "POST", "/v1/jobs", {"job": job("sum", after="big")})
        measure("cancelling it", "POST", "/v1/jobs/big/cancel")
        measure("deleting it", "DELETE", "/v1/jobs/big")
        documents = [job(f"d{n}", kind="Job") for n in range(DOCUMENTS)]
        measure(f"applying {DOCUMENTS:,} documents", "POST", "/v1/apply", {"documents": documents})
        measure("applying them again", "POST", "/v1/apply", {"documents": documents})
        now = int(time.time())
        history = {"samples": [(now - 60 * n, 100 + n % 1440) for n in range(1, SAMPLES + 1)]}
        measure(f"importing {SAMPLES:,} samples", "POST", "/v1/services/chat/history", history)
        measure("an event's plan from them", "GET", "/v1/events/rush")
        bench.admin("POST", "/v1/jobs", {"job": job("first")})
        bench.admin("POST", "/v1/jobs", {"job": job("then", array=JOBS, after="first")})
        measure(f"cancelling a job that {JOBS:,} run after", "POST", "/v1/jobs/first/cancel")


def main():
    among_few()
    among_many()
