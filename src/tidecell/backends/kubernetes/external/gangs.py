"""Which pods make a gang, and how many it takes."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tidecell.backends.kubernetes import vocabulary as words
from tidecell.backends.kubernetes.claims.devices import CHANNEL_CLASS
from tidecell.backends.kubernetes.client.objects import BatchJob, JobSet, Object, Pod
from tidecell.backends.kubernetes.cluster.cache import COSCHEDULING, NATIVE, VOLCANO, ClusterCache
from tidecell.backends.kubernetes.external import owners
from tidecell.backends.kubernetes.external.layout_keys import requires_a_layout
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.specs.quantities import parse_count

ALONE, JOB, JOB_SET, LWS = "", "Job", "JobSet", "LeaderWorkerSet"
WORKLOAD, NATIVE_GROUP = "workloadRef", "schedulingGroup"

# The key that names a gang, and the key or the kind of PodGroup that gives its size.
_CONVENTIONS = {
    words.POD_GROUP: words.MIN_AVAILABLE,
    "scheduling.x-k8s.io/pod-group": COSCHEDULING,
    words.VOLCANO_GROUP: VOLCANO,
    "pod-group.scheduling.sigs.k8s.io/name": "pod-group.scheduling.sigs.k8s.io/min-available",
    "kueue.x-k8s.io/pod-group-name": "kueue.x-k8s.io/pod-group-total-count",
}
_SET_NAME, _ATTEMPT = owners.JOB_SET + "jobset-name", owners.JOB_SET + "restart-attempt"
_REPLICATED_JOB = owners.JOB_SET + "replicatedjob-name"


class GangKey(NamedTuple):
    """What all the pods of one gang have in common."""

    namespace: str
    convention: str
    name: str  # Of the object that gives its size, if there is one.
    part: str = ""  # Of that object.
    run: str = ""  # The pods of an earlier attempt or revision may not have gone yet.

    @property
    def title(self) -> str:
        return f"{self.name}-{self.part}" if self.part else self.name


def family_of(pod: Pod) -> GangKey:
    """The pods that are reviewed together. `gang_of` may divide them further."""
    namespace, spec, job = pod.metadata.namespace, pod.spec, owners.job_of(pod)
    if pod.says(words.MIN_AVAILABLE) == "1":
        return GangKey(namespace, ALONE, pod.metadata.name)
    # Another convention would wait for pods that these two make only once their leader runs.
    if not pod.says(words.POD_GROUP):
        if name := pod.says(owners.LWS + "name"):
            return GangKey(namespace, LWS, name)
        if job and follows_a_leader(pod):
            return GangKey(namespace, JOB_SET, pod.says(_SET_NAME))
    for key in _CONVENTIONS:
        if name := pod.says(key):
            return GangKey(namespace, key, name)
    if spec.scheduling_group and spec.scheduling_group.pod_group_name:
        return GangKey(namespace, NATIVE_GROUP, spec.scheduling_group.pod_group_name)
    if spec.workload_ref:
        return GangKey(namespace, WORKLOAD, spec.workload_ref.name)
    if job and pod.says(_SET_NAME) and not _speaks_of_its_gang(pod):
        return GangKey(namespace, JOB_SET, pod.says(_SET_NAME))
    return GangKey(namespace, JOB, job) if job else GangKey(namespace, ALONE, pod.metadata.name)


def gang_of(family: GangKey, pod: Pod, split: Collection[GangKey], cache: ClusterCache) -> GangKey:
    """`split` has the wrong guesses. A JobSet then falls into Jobs, and a Job into pods."""
    key = family
    if family.convention == LWS:
        index, revision = (
            pod.says(owners.LWS + k) for k in ("group-index", "template-revision-hash")
        )
        key = family._replace(part=index, run=revision)
    elif family.convention == WORKLOAD and (ref := pod.spec.workload_ref):
        key = family._replace(part=ref.pod_group, run=ref.pod_group_replica_key)
    elif family.convention == JOB_SET:
        key = family._replace(part=_stage_of(pod, cache), run=pod.says(_ATTEMPT))
        job = cache.jobs.items.get((family.namespace, owners.job_of(pod)))
        if key in split or _speaks_of_its_gang(pod) or (job and not _runs_whole(job)):
            key = GangKey(family.namespace, JOB, owners.job_of(pod), run=key.run)
    return key._replace(convention=ALONE) if key in split else key


def is_guessed(key: GangKey, pods: Sequence[Pod], cache: ClusterCache) -> bool:
    """Whether nothing says that its pods need each other."""
    pod = pods[0]
    by_job = key.convention == JOB and not (_speaks_of_its_gang(pod) or follows_a_leader(pod))
    if not (by_job or key.convention == JOB_SET):
        return False
    samples = {owners.job_of(each): each for each in pods}.values()
    return not any(requires_a_layout(p, cache) or claims_a_channel(p, cache) for p in samples)


def claims_a_channel(pod: Pod, cache: ClusterCache) -> bool:
    """Whether it is part of a ComputeDomain, whose pods share their GPUs' memory."""
    namespace = pod.metadata.namespace
    for each in pod.spec.resource_claims:
        template = cache.claim_templates.items.get((namespace, each.resource_claim_template_name))
        claim = cache.resource_claims.items.get((namespace, each.resource_claim_name))
        ask = template.ask if template else claim.spec.devices.ask if claim else None
        for request in ask.requests if ask else ():
            if any(a.device_class_name == CHANNEL_CLASS for a in request.alternatives.values()):
                return True
    return False


def _speaks_of_its_gang(pod: Pod) -> bool:
    """Whether it states a size or a layout, which is then that of its own Job."""
    return any(map(pod.says, (words.MIN_AVAILABLE, words.STRATEGY, words.WITHIN)))


def follows_a_leader(pod: Pod) -> bool:
    """Whether JobSet admits the other pods of its Job only once the first is bound."""
    notes, alpha = pod.metadata.annotations, f"alpha.{owners.JOB_SET}"
    return alpha + "exclusive-topology" in notes and alpha + "node-selector" not in notes


def families_sized_by(source: str, each: Object) -> list[GangKey]:
    """`source` is a convention, or the API version of a PodGroup."""
    namespace, name = each.key
    conventions = [key for key, size in _CONVENTIONS.items() if size == source]
    conventions = conventions or [NATIVE_GROUP if source in NATIVE else source]
    found = [GangKey(namespace, convention, name) for convention in conventions]
    if source == JOB and (owner := each.metadata.labels.get(_SET_NAME)):
        found.append(GangKey(namespace, JOB_SET, owner))
    return found


def size_of(
    key: GangKey, pod: Pod, succeeded: Counter[str], runs: bool, cache: ClusterCache
) -> int:
    """How many of its pods must run together. `succeeded` counts its family's pods by their Job."""
    if key.convention == ALONE:
        return 1
    if key.convention == JOB_SET:
        jobs = [_job(key, name, cache) for name in _jobs_of(key, pod, cache)]
        ours = (job for job in jobs if job.spec.template.spec.scheduler_name == words.SCHEDULER)
        return sum(_left_of(job, succeeded) for job in ours if _runs_whole(job))
    if key.convention == JOB:
        job = _job(key, key.name, cache)
        if pod.says(words.MIN_AVAILABLE):
            done = max(succeeded[key.name], job.status.succeeded)
            return min(_left_of(job, succeeded), _count(pod, words.MIN_AVAILABLE) - done)
        if _runs_whole(job):
            return _left_of(job, succeeded)
        most = job.spec.parallelism if requires_a_layout(pod, cache) else 1
        return max(1, min(most, _left_of(job, succeeded)))
    # With none running, those that succeeded were of an earlier run under the same name.
    return _stated_size(key, pod, cache) - (succeeded.total() if runs else 0)


def _stated_size(key: GangKey, pod: Pod, cache: ClusterCache) -> int:
    where = key.namespace, key.name
    if pod.says(words.MIN_AVAILABLE):
        return _count(pod, words.MIN_AVAILABLE)
    if key.convention == LWS:
        return _size_of_group(key, pod, cache)
    if key.convention == WORKLOAD:
        workload = cache.workloads.items.get(where)
        for each in workload.spec.pod_groups if workload else ():
            if each.name == key.part:
                return each.policy.gang.min_count
        raise _unsized(f"there is no Workload {key.name} with a pod group {key.part}")
    source = _CONVENTIONS.get(key.convention)
    if source and source not in cache.groups:
        return _count(pod, source)
    for version in [source] if source else NATIVE:
        if group := cache.groups[version].items.get(where):
            policy = group.spec.scheduling_policy
            return policy.gang.min_count if policy else group.spec.min_member
    source = source or "scheduling.k8s.io"
    raise _unsized(f"there is no PodGroup {key.name} of {source}, and no {words.MIN_AVAILABLE}")


def _size_of_group(key: GangKey, pod: Pod, cache: ClusterCache) -> int:
    """A LeaderWorkerSet's, less a leader or workers that name another scheduler."""
    owner = cache.leader_worker_sets.items.get((key.namespace, key.name))
    worker = owner and owner.spec.leader_worker_template.worker_template
    if worker and worker.spec.scheduler_name != words.SCHEDULER:
        return 1
    leader = cache.pods.items.get((key.namespace, key.title))
    has_foreign_leader = bool(leader and leader.spec.scheduler_name != words.SCHEDULER)
    return _count(pod, owners.LWS + "size") - has_foreign_leader


def _stage_of(pod: Pod, cache: ClusterCache) -> str:
    """Its replicated job, or nothing if that is among those that all start at once."""
    name = pod.says(_REPLICATED_JOB)
    owner = cache.job_sets.items.get((pod.metadata.namespace, pod.says(_SET_NAME)))
    return "" if owner and name in _unordered_in(owner) else name


def _unordered_in(owner: JobSet) -> dict[str, int]:
    if owner.spec.startup_policy.startup_policy_order == "InOrder":
        return {}
    return {each.name: each.replicas for each in owner.spec.replicated_jobs if not each.depends_on}


def _jobs_of(key: GangKey, pod: Pod, cache: ClusterCache) -> list[str]:
    owner = cache.job_sets.items.get((key.namespace, key.name))
    if owner and not key.part:
        replicas = _unordered_in(owner)
    elif pod.says(count := owners.JOB_SET + "replicatedjob-replicas"):
        replicas = {key.part: _count(pod, count)}
    else:
        return [owners.job_of(pod)]
    # Only a Job that has been seen counts, so a larger number need not be spelled out.
    most = len(cache.jobs.items) + 1
    return [f"{key.name}-{name}-{i}" for name, n in replicas.items() for i in range(min(n, most))]


def _job(key: GangKey, name: str, cache: ClusterCache) -> BatchJob:
    job = cache.jobs.items.get((key.namespace, name))
    if not job or (key.run and job.metadata.labels.get(_ATTEMPT, key.run) != key.run):
        raise _unsized(f"the Job {name} has not been seen")
    return job


def _runs_whole(job: BatchJob) -> bool:
    spec = job.spec
    return (spec.completions or 0) <= spec.parallelism and spec.backoff_limit_per_index is None


def _left_of(job: BatchJob, succeeded: Counter[str]) -> int:
    """Its pods that have yet to succeed."""
    done = max(succeeded[job.metadata.name], job.status.succeeded)
    if job.spec.completions is None:
        return 0 if done else job.spec.parallelism  # After a success, no pod that goes is replaced.
    return job.spec.completions - done


def _count(pod: Pod, key: str) -> int:
    try:
        return parse_count(pod.says(key))
    except ValueError as error:
        raise _unsized(f"{key}: {error}" if pod.says(key) else f"its gang needs {key}") from None


def _unsized(message: str) -> RefusedError:
    return RefusedError(Reason("unsized_gang", message))
