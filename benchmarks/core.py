"""How fast the core decides."""

import gc
import random
from statistics import median, quantiles
from time import perf_counter

from benchmarks.rig import SIZES, TENANTS, Rig
from tidecell.messages.inputs import Apply, Deployment, Exited, Scale, Started
from tidecell.specs import Nodes, Service

PAIRS = 30_000
REPEATS = 5


def place_and_release(gpus):
    """Each tenant is kept 80% full with single pods, one decision for each input."""
    rig, rng = Rig(gpus, lending=False), random.Random(gpus)
    full = 0.8 * gpus / len(TENANTS)
    running = {tenant: [] for tenant in TENANTS}
    used = dict.fromkeys(TENANTS, 0)
    times = []

    def timed(message):
        began = perf_counter()
        launches = rig.step(message)
        times.append(perf_counter() - began)
        for launch in launches:
            running[launch.job.tenant].append(launch)
            used[launch.job.tenant] += len(launch.gpus)

    def churn(steps):
        for _ in range(steps):
            tenant = rng.choice(TENANTS)
            if used[tenant] < full:
                timed(Apply((rig.submission(tenant, rng.choice(SIZES)),)))
            else:
                pods = running[tenant]
                position = rng.randrange(len(pods))
                pods[position], pods[-1] = pods[-1], pods[position]
                used[tenant] -= len(pods[-1].gpus)
                timed(Exited(pods.pop().attempt))

    churn(gpus // 3 + PAIRS)
    times.clear()
    gc.collect()
    churn(2 * PAIRS)
    return len(times) / sum(times), quantiles(times, n=100)[-1]


def reclaim(guarantees):
    """A gang of 128 whole nodes arrives on 8,192 GPUs that one-GPU jobs fill."""
    rig = Rig(8192, guarantees=guarantees)
    others = TENANTS[1:]
    rig.step(Apply(tuple(rig.submission(others[i % len(others)], 1) for i in range(8192))))
    gang = Apply((rig.submission(TENANTS[0], 8, replicas=128, priority="P1"),))
    gc.collect()
    began = perf_counter()
    launches = rig.step(gang)
    seconds = perf_counter() - began
    assert sum(len(launch.gpus) for launch in launches if launch.job.priority == "P1") == 1024
    return seconds


def start_and_end_a_gang(replicas):
    """Each replica's start, and then its exit, is a decision of its own."""
    rig = Rig(8192, guarantees=False)
    gang = Apply((rig.submission(TENANTS[0], 1, replicas=replicas),))
    began = perf_counter()
    launches = rig.step(gang)
    for news in (Started, Exited):
        for launch in launches:
            rig.step(news(launch.attempt))
    assert len(launches) == replicas
    assert not rig.core.size
    return perf_counter() - began


def grow_a_service():
    """A gold service grows by 400 replicas on 8,192 GPUs that one-GPU jobs fill."""
    rig = Rig(8192, guarantees=False)
    service = Service(name="bots", tier="gold", resources={"gpu": 1}, replicas=200)
    rig.step(Apply(deployments=(Deployment(10**6, service),)))
    rig.step(Apply(tuple(rig.submission(TENANTS[0], 1) for _ in range(8192 - 200))))
    gc.collect()
    began = perf_counter()
    launches = rig.step(Scale(10**6, 600))
    seconds = perf_counter() - began
    assert sum(bool(launch.revision) for launch in launches) == 400
    return seconds


def change_beside_running_jobs():
    """A service, and then a node, are added beside 4,000 running jobs."""
    rig = Rig(8192, guarantees=False)
    rig.step(Apply(tuple(rig.submission(TENANTS[0], 1) for _ in range(4000))))
    service = Service(name="bots", resources={"gpu": 1}, replicas=2)
    known = rig.core.configuration
    joined = known.applying([Nodes(names="joined", type=next(iter(known.node_types)))])
    for message in (Apply(deployments=(Deployment(10**6, service),)), Apply(configuration=joined)):
        gc.collect()
        began = perf_counter()
        rig.core.accept(message, rig.now)
        rig.core.decide(rig.now)
        written = len(rig.core.take_changes().workloads)
        yield perf_counter() - began, written


def decide_with_a_long_queue(guarantees, cpus=(None,), exits=1_000):
    """Jobs exit one at a time from a full cluster, with 100,000 waiting."""
    rig, rng = Rig(8192, guarantees=guarantees), random.Random(0)
    jobs = (
        rig.submission(rng.choice(TENANTS), rng.choice(SIZES), rng.choice(cpus))
        for _ in range(104_000)
    )
    running = rig.step(Apply(tuple(jobs)))
    gc.collect()
    times = []
    for _ in range(exits):
        leaver = running.pop(rng.randrange(len(running)))
        while not rig.core.record(leaver.workload).replicas:
            leaver = running.pop(rng.randrange(len(running)))
        began = perf_counter()
        running += rig.step(Exited(leaver.attempt))
        times.append(perf_counter() - began)
        running = [each for each in running if each.workload != leaver.workload]
    assert sum(tenant.waiting for tenant in rig.core.tenants()) >= 100_000
    return median(times), quantiles(times, n=100)[-1]


def main():
    for gpus in (8192, 65536):
        rate, p99 = sorted(place_and_release(gpus) for _ in range(REPEATS))[REPEATS // 2]
        print(
            f"place and release at {gpus:,} GPUs: {rate:,.0f} decisions a second, so "
            f"{rate / 2:,.0f} pods (6,500); p99 {p99 * 1000:.2f} ms (1)"
        )
    for guarantees, how in ((True, "as an owner"), (False, "by priority")):
        seconds = median(reclaim(guarantees) for _ in range(REPEATS))
        print(f"a 1,024-GPU gang reclaims a full cluster {how}: {seconds:.3f} s (0.25)")
    for guarantees, where in ((True, "eight guarantees"), (False, "one commons")):
        usual, p99 = decide_with_a_long_queue(guarantees)
        print(
            f"one decision with 100,000 waiting, in {where}: {usual * 1000:.2f} ms (5); "
            f"p99 {p99 * 1000:.2f} ms"
        )
    usual, _ = decide_with_a_long_queue(False, cpus=[n / 4 for n in range(1, 33)], exits=100)
    print(f"the same in one commons, with 1,024 different requests: {usual * 1000:.2f} ms")
    small, large = map(start_and_end_a_gang, (800, 8000))
    print(f"a gang of 800 starts and ends in {small:.2f} s, and one of 8,000 in {large:.2f} s")
    print(f"a service grows by 400 replicas in a full cluster: {grow_a_service():.2f} s")
    for what, (seconds, written) in zip(
        ("service", "node"), change_beside_running_jobs(), strict=True
    ):
        print(f"a new {what} beside 4,000 jobs: {seconds * 1000:.0f} ms, {written} records written")
