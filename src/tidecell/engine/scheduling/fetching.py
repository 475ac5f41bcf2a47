"""Filling cold nodes' caches before work takes its GPUs there."""

from tidecell.engine.scheduling.allocation import Allocation
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.outbox import Outbox
from tidecell.engine.state.workloads import Workload
from tidecell.messages.actions import Fetch
from tidecell.messages.reasons import Reason

_LOOK_AHEAD = 64  # Workloads behind it in its line, whose nodes fetch at the same time.


def fetch_for(allocation: Allocation, cluster: Cluster, outbox: Outbox) -> bool:
    """Whether a claim that was made must wait for its data. If so, the caller rolls it back."""
    workload, plan, line = allocation.workload, allocation.plan, allocation.workload.line
    if not _fetch(workload, cluster, outbox):
        return False
    if line and line.lines is workload.queue.waiting:
        first = line.behind(workload)
        for _, _, follower in line.entries[first : first + _LOOK_AHEAD]:
            wanted = follower.shape.minimum
            if not Allocation(cluster, follower, wanted, plan, allocation.seats).make(
                evicting=False
            ):
                break
            _fetch(follower, cluster, outbox)
    return True


def _fetch(workload: Workload, cluster: Cluster, outbox: Outbox) -> bool:
    caches = cluster.caches
    nodes = (replica.node for replica in workload.replicas if replica.launched_at is None)
    cold = caches.to_fetch(nodes, workload.shape.datasets)
    for node, name in cold:
        if (node, name) not in caches.fetching:
            caches.fetching[node, name] = None
            outbox.actions.append(Fetch(node.name, caches.specs[name]))
            message = f"fetching {name} to {node.name}"
            reason = Reason("fetching", message, {"dataset": name, "node": node.name})
            outbox.tell(workload, "fetching", reason)
            outbox.conditions_changed = True
    return bool(cold)
