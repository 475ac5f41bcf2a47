"""The objects that a pod was made for, as far as Tidecell watches them."""

from collections.abc import Iterator

from tidecell.backends.kubernetes.client import objects
from tidecell.backends.kubernetes.cluster.cache import ClusterCache

JOB_SET = "jobset.sigs.k8s.io/"
LWS = "leaderworkerset.sigs.k8s.io/"


def deployment_of(pod: objects.Pod) -> objects.Key | None:
    owner, suffix = pod.controller, f"-{pod.metadata.labels.get('pod-template-hash')}"
    if owner and owner.kind == "ReplicaSet" and owner.name.endswith(suffix):
        return pod.metadata.namespace, owner.name.removesuffix(suffix)
    return None


def job_of(pod: objects.Pod) -> str:
    """The name of its Job, if it has one."""
    owner = pod.controller
    return owner.name if owner and (owner.api_version, owner.kind) == ("batch/v1", "Job") else ""


def maker_of(
    pod: objects.Pod, cache: ClusterCache
) -> objects.BatchJob | objects.Deployment | objects.StatefulSet | None:
    namespace, owner = pod.metadata.namespace, pod.controller
    if job := job_of(pod):
        return cache.jobs.items.get((namespace, job))
    if deployment := deployment_of(pod):
        return cache.deployments.items.get(deployment)
    if owner and owner.kind == "StatefulSet":
        return cache.stateful_sets.items.get((namespace, owner.name))
    return None


def owners_of(pod: objects.Pod, cache: ClusterCache) -> Iterator[objects.Object]:
    """The topmost first."""
    namespace = pod.metadata.namespace
    job_set = cache.job_sets.items.get((namespace, pod.says(JOB_SET + "jobset-name")))
    lws = cache.leader_worker_sets.items.get((namespace, pod.says(LWS + "name")))
    return filter(None, (job_set, lws, maker_of(pod, cache)))
