"""What the core counts for a pod, whether that is a guest's or Tidecell's own."""

from tidecell.backends.kubernetes.claims.devices import amounts_in
from tidecell.backends.kubernetes.claims.usage import Booking
from tidecell.backends.kubernetes.client.objects import Key
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.external.register import Register
from tidecell.backends.kubernetes.pods.attempts import Attempts


def booking_of(
    cache: ClusterCache, register: Register, attempts: Attempts, key: Key, node: str
) -> Booking | None:
    pod, tracked = cache.pods.items.get(key), attempts.at(key)
    resources = register.resources_of(pod) if pod else None
    if not (tracked and tracked.replica.node == node) or tracked.exit_is_told:
        # A pod that was bound already is being taken in.
        is_there = pod and pod.spec.node_name == node
        return Booking(amounts_in(resources)) if resources and is_there else None
    record, replica = tracked.record, tracked.replica
    if not record.guest:
        resources = record.job.all_roles()[replica.role].resources
    if not resources:
        return None
    rank = record.priority_class.rank if record.priority_class else 0
    firmness = not replica.outcome, bool(replica.seat), -int(record.job.priority[1]), rank
    return Booking(amounts_in(resources), replica.gpus, firmness)
