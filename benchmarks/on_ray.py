"""The time from a request to a running process, through Tidecell and through Ray alone."""

import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median, quantiles

from tests.live import eventually
from tests.rays import OnRay, RayCluster, is_offline

RUNS = 40
_PLAIN_RAY = f"""
    import time

    @ray.remote(num_cpus=1, num_gpus=1)
    class Worker:
        def now(self):
            return time.time()

    def once():
        began = time.time()
        group = ray.util.placement_group([{{"CPU": 1, "GPU": 1}}])
        started = ray.get(Worker.options(scheduling_strategy=Inside(group)).remote().now.remote())
        ray.util.remove_placement_group(group)
        time.sleep(0.2)
        return started - began

    say([once() for _ in range({RUNS + 1})])
"""


def through_tidecell(server, number):
    began = time.time()
    job = server.submit(f"job{number}", ["date", "+%s.%N"], gpu=1, cpu=1)
    time.sleep(0.2)  # Asking at once would compete with it for the cores.
    server.finished(job)
    return float(server.client.logs(job)) - began


def main():
    if not is_offline():
        print("Ray is skipped: run it under tests/offline")
        return
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = stack.enter_context(closing(RayCluster(prestart=True))).start()
        server = stack.enter_context(closing(OnRay(folder, cluster)))
        found = {"Ray's placement group and actor": server.driver(_PLAIN_RAY).says()}
        (server.work / "code.py").write_text("pass\n" * 1000)
        server.up()
        eventually(lambda: [each["state"] for each in server.client.nodes()] == ["ready"] * 3)
        found["Tidecell's job"] = [through_tidecell(server, number) for number in range(RUNS + 1)]
    for name, (_, *times) in found.items():
        target = " (under 0.25)" if name.startswith("Tidecell") else ""
        print(
            f"{name}: median {median(times):.3f} s{target}, p90 {quantiles(times, n=10)[-1]:.3f} s"
        )
