"""How much more each limit allows, and what work would count against one on new hardware."""

from collections import Counter

from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.requests import WHOLE, Request, shape_of
from tidecell.specs import Job
from tidecell.specs.mig import instance_of


def left_under_limits(cluster: Cluster) -> dict[str, dict[str, int]]:
    caps = ((name, tenant.cap) for name, tenant in cluster.tenants.items() if tenant.cap)
    return {name: {r: most - cap.used[r] for r, most in cap.amounts.items()} for name, cap in caps}


def usage_of_minimum(cluster: Cluster, job: Job) -> dict[str, int]:
    pools = [pool for name, pool in cluster.pools.items() if job.pool in (None, name)]
    total = Counter[str]()
    for role in shape_of(job).roles:
        known = [usage for pool in pools if (usage := pool.least_usage(role.request))]
        each = min(known, key=lambda usage: usage["gpu"], default=None) or _as_asked(role.request)
        total.update({name: role.fewest * amount for name, amount in each.items()})
    return total


def _as_asked(request: Request) -> dict[str, int]:
    usage = {"gpu": request.gpu, "cpu": request.cpu or 0, "memory": request.memory or 0}
    for name, count in request.others:
        usage[name] = count
        if instance := instance_of(name.partition("mig-")[2], 0):
            usage["gpu"] += count * int(instance[0] * WHOLE)
    return usage
