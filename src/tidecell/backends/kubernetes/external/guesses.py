"""Signs that the pods of a Job or JobSet should no longer be taken for a gang."""

from collections import Counter
from collections.abc import Iterable

from tidecell.backends.kubernetes.client.objects import BatchJob, Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.external.owners import job_of
from tidecell.backends.kubernetes.external.register import Register
from tidecell.backends.kubernetes.vocabulary import SCHEDULER
from tidecell.messages.guests import PriorityClass
from tidecell.messages.records import WorkloadRecord

_NEVER_DONE = ("ReplicaSet", "StatefulSet", "DaemonSet", "ReplicationController")


def never_yields(pod: Pod, waiter: WorkloadRecord, register: Register) -> bool:
    """Whether a bound pod neither ends by itself nor may be evicted for the waiter."""
    if not (pod.is_live and pod.controller and pod.controller.kind in _NEVER_DONE):
        return False
    if pod.spec.scheduler_name != SCHEDULER:
        return True
    record = register.record_of(pod)
    if not (record and any(replica.seat for replica in record.replicas)):
        return False  # A loan can be called back.
    return bool(record.unrecallable) or _order_of(record) <= _order_of(waiter)


def would_fail_whole(pods: Iterable[Pod], cache: ClusterCache) -> bool:
    """Whether a Job could bear the eviction of some of these pods, but not of all."""
    for job, count in _jobs_of(pods, cache):
        spare = job.spec.backoff_limit - job.status.failed
        if 0 < spare < count and not _has_rule_for_disruptions(job):
            return True
    return False


def awaits_exits(pods: Iterable[Pod], cache: ClusterCache) -> bool:
    """Whether a Job of theirs has pods that it may replace only once they have exited."""
    return any(job.status.terminating for job, _ in _jobs_of(pods, cache))


def _jobs_of(pods: Iterable[Pod], cache: ClusterCache) -> list[tuple[BatchJob, int]]:
    counts = Counter((pod.metadata.namespace, job_of(pod)) for pod in pods)
    return [(job, count) for key, count in counts.items() if (job := cache.jobs.items.get(key))]


def _has_rule_for_disruptions(job: BatchJob) -> bool:
    """`Ignore` survives any number of them, and `FailJob` none."""
    for rule in job.spec.pod_failure_policy.rules or ():
        if any(each.type == "DisruptionTarget" for each in rule.on_pod_conditions or ()):
            return rule.action != "Count"
    return False


def _order_of(record: WorkloadRecord) -> tuple[str, str, int]:
    """The highest comes first."""
    own = record.priority_class or PriorityClass()
    return record.job.priority, own.priority, -own.rank
