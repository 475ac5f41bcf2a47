"""Which waiting pods ask for nodes.

Cluster Autoscaler and Karpenter add nodes for each pod whose `PodScheduled` condition has the
reason `Unschedulable`, unless it is nominated for a node.
"""

from collections.abc import Callable

from tidecell.backends.kubernetes.client.objects import Node, Pod
from tidecell.backends.protocol import CoreHandle
from tidecell.messages.mentions import mention_tenant
from tidecell.messages.reasons import Reason
from tidecell.specs import Job
from tidecell.specs.quantities import format_resource
from tidecell.specs.tenants import lineage_of

UNSCHEDULABLE = "Unschedulable"

# A new node ends each of these waits. In the last four, the room that there is cannot be taken.
_LACKS = (
    *("no_room", "no_node", "no_hardware", "never_fits", "no_such_labels"),
    *("held", "booked", "paused", "held_by_budget"),
)
_LEAVING = ("ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted", "karpenter.sh/disruption")


def lacks_hardware(reason: Reason, pod: Pod, job: Job | None, suits: Callable[[Pod], bool]) -> bool:
    """`suits` tells whether any node suits a pod, room aside."""
    if reason.code == "unknown_pool":
        # Otherwise several pools suit it, and it must say which.
        return bool(job and job.pool) or not suits(pod)
    return reason.code in _LACKS


def condition_reason(reason: Reason) -> str:
    """For a wait that no new node would end."""
    return reason.code.title().replace("_", "")


def is_being_removed(node: Node) -> bool:
    taints = (each.key for each in node.spec.taints)
    return bool(node.metadata.deletion_timestamp) or any(key in _LEAVING for key in taints)


class Allowance:
    """What is left under each limit for work that asks for nodes, so none is bought in vain."""

    def __init__(self, core: CoreHandle) -> None:
        self._left = core.left_under_limits()

    def __bool__(self) -> bool:
        return bool(self._left)

    def take(self, tenant: str, usage: dict[str, int]) -> Reason | None:
        """Count some work in, or say why it could not run even with more nodes."""
        limited = [(name, self._left[name]) for name in lineage_of(tenant) if name in self._left]
        for name, left in limited:
            for resource, amount in left.items():
                if (needs := usage.get(resource, 0)) > max(0, amount):
                    message = (
                        f"it needs {format_resource(resource, needs)}, which the limit of "
                        f"{mention_tenant(name)} does not leave beside what runs or is ahead of it"
                    )
                    return Reason("limit", message, {"resource": resource})
        for _, left in limited:
            for resource in left:
                left[resource] -= usage.get(resource, 0)
        return None
