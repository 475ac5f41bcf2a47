"""The console's pages on a large cluster, and what they cost the scheduler while they are open."""

import random
import shutil
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median, quantiles

from tests.browser import chromium, tab
from tests.live import pretending

RACKS, TENANTS, WORKLOADS = 50, 20, 50_000
CLUSTER = [
    "{kind: NodeType, name: h, cpu: 96, memory: 1Ti, gpu: 8, gpu_memory: 80Gi}",
    "{kind: Prices, gpu: 2}",
    *(f"{{kind: Nodes, names: 'r{r}-[1-25]', rack: r{r}}}" for r in range(RACKS)),
    *(
        f"{{kind: Tenant, name: org{t % 4}/team{t}, guarantee: {{cell: node, count: 62}}}}"
        for t in range(TENANTS)
    ),
    "{kind: Tenant, name: probe, guarantee: {cell: node}}",
    "{kind: Service, name: bots, tenant: org0/team0, command: serve, gateway: false,"
    " autoscale: false, replicas: 100..400, capacity: 10, resources: {gpu: 1}}",
    "{kind: Event, name: battle, start: +1d, duration: 2h, repeat: daily,"
    " services: {bots: {replicas: 400}}}",
]
# Each page, and what shows once it is complete.
PAGES = {
    "/": "#map .gpu a",
    "/workloads": "tbody a",
    "/workloads?search=7-1&state=running": "tbody a",
    "/workloads/1000": "#why",
    f"/workloads/{WORKLOADS}": "#why",
    "/submit": "#submit",
    "/tenants": "#queue tbody",
    "/services": "tbody a",
    "/services/1": ".chart > svg",
    "/calendar": ".chart > svg",
    "/costs": "#bill tbody",
}


@contextmanager
def large_cluster():
    """Most tenants have far more work than GPUs, and borrow what the last few leave idle."""
    rng = random.Random(0)
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(pretending(Path(folder))) as live,
    ):
        live.start().apply("\n---\n".join(CLUSTER))
        for number in range(WORKLOADS // 100):
            team = number % TENANTS if number < 2 * TENANTS else rng.randrange(TENANTS - 4)
            fields = {"tenant": f"org{team % 4}/team{team}", "gpu": rng.choice((0.5, 1, 1, 2))}
            live.client.submit("train", name=f"sweep{number}", array=100, **fields)
        for node in rng.sample(live.client.nodes(), 12):
            live.client.mark(node["name"], True, rng.choice(([], [3])))
        yield live


def load_time(page, path):
    page.goto("about:blank")
    page.goto(path, wait_until="commit")
    # By the page's own clock, and only once that has been painted.
    return page.evaluate(
        """async (selector) => {
            const frame = () => new Promise(requestAnimationFrame);
            while (!document.querySelector(selector)) await frame();
            await frame();
            await frame();
            return performance.now() / 1000;
        }""",
        PAGES[path],
    )


def scheduling_times(live):
    """A submission is answered once its placement is stored."""
    times = []
    for _ in range(150):
        began = time.perf_counter()
        job = live.client.submit("true", tenant="probe", gpu=1)["id"]
        times.append(1000 * (time.perf_counter() - began))
        live.client.cancel(job)
        time.sleep(0.1)
    return f"median {median(times):.0f} ms, p95 {quantiles(times, n=20)[-1]:.0f} ms"


def main():
    if not shutil.which("chromium"):
        print("console is skipped: it needs chromium")
        return
    with large_cluster() as live:
        alone = scheduling_times(live)
        with chromium(shutil.which("chromium")) as browser, tab(browser, live) as page:
            page.goto(live.client.console_link())
            page.wait_for_selector(PAGES["/"])
            for path in PAGES:
                first, *later = (load_time(page, path) for _ in range(4))
                print(f"{path}: {first:.2f} s at first, then {median(later):.2f} s (under 1)")
            for path in PAGES:
                page.context.new_page().goto(path)
            time.sleep(5)
            print(f"to schedule a job with no page open: {alone}")
            print(f"with {len(PAGES) + 1} pages open: {scheduling_times(live)}")
