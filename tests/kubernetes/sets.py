"""What the controllers and webhooks of JobSet and LeaderWorkerSet make, for tests to apply."""

from hashlib import sha1

from tests.kubernetes.objects import REQUIRED, an, pod, template

JOBSET, LWS = "jobset.sigs.k8s.io", "leaderworkerset.sigs.k8s.io"
EXCLUSIVE = f"alpha.{JOBSET}/exclusive-topology"
INDEX = "batch.kubernetes.io/job-completion-index"


def definition(group, version, kind):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    plural = f"{kind.lower()}s"
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
    }
    return an("apiextensions.k8s.io/v1", "CustomResourceDefinition", f"{plural}.{group}", spec=spec)


DEFINITIONS = (
    definition("jobset.x-k8s.io", "v1alpha2", "JobSet"),
    definition("leaderworkerset.x-k8s.io", "v1", "LeaderWorkerSet"),
)


def exclusive(label, value, key, **more):
    """With its own group, and away from every other."""

    def terms(*expressions):
        selector = {"matchExpressions": [{"key": label} | each for each in expressions]}
        return {REQUIRED: [{"labelSelector": selector, "topologyKey": key} | more]}

    return {
        "podAffinity": terms({"operator": "In", "values": [value]}),
        "podAntiAffinity": terms({"operator": "Exists"}, {"operator": "NotIn", "values": [value]}),
    }


def job_set(name, *replicated, **spec):
    """Each of `replicated` has at least a `name` and `replicas`."""
    spec = {"replicatedJobs": replicated} | spec
    return an("jobset.x-k8s.io/v1alpha2", "JobSet", name, "default", spec=spec)


def child_jobs(owner, replicated, size, topology=None, **fields):
    """The Jobs of one of its replicated jobs. Their pods' app is the JobSet's name."""
    name, every = owner["metadata"]["name"], owner["spec"]["replicatedJobs"]
    [replicas] = [each["replicas"] for each in every if each["name"] == replicated]
    made = []
    for index in range(replicas):
        title = f"{name}-{replicated}-{index}"
        keys = {
            "jobset-name": name,
            "replicatedjob-name": replicated,
            "replicatedjob-replicas": replicas,
            "global-replicas": sum(each["replicas"] for each in every),
            "restart-attempt": 0,
            "job-index": index,
            "job-key": sha1(f"default/{title}".encode()).hexdigest(),
        }
        labels = {f"{JOBSET}/{key}": str(value) for key, value in keys.items()}
        notes = labels | ({EXCLUSIVE: topology} if topology else {})
        pods = template(name, labels=labels, annotations=notes, restartPolicy="Never", **fields)
        spec = {"parallelism": size, "completions": size, "completionMode": "Indexed"}
        made.append(an("batch/v1", "Job", title, "default", spec=spec | {"template": pods}))
        made[-1]["metadata"] |= {"labels": labels, "annotations": notes}
    return made


def admitted(made, pods, nodes):
    """The JSON patch of JobSet's webhook for a new pod, or None if it turns the pod away."""
    label, notes = f"{JOBSET}/job-key", made["metadata"]["annotations"]
    if not (key := notes.get(EXCLUSIVE)):
        return []
    if notes[INDEX] == "0":
        affinity = exclusive(label, notes[label], key, namespaceSelector={})
        return [{"op": "add", "path": "/spec/affinity", "value": affinity}]
    for each in pods:
        its = each["metadata"].get("annotations", {})
        if (its.get(label), its.get(INDEX)) == (notes[label], "0") and "nodeName" in each["spec"]:
            selector = {key: nodes[each["spec"]["nodeName"]]["metadata"]["labels"][key]}
            return [{"op": "add", "path": "/spec/nodeSelector", "value": selector}]
    return None


def leader_worker_set(name, size, policy, **worker):
    group = {"size": size, "workerTemplate": template(name, **worker)}
    spec = {"replicas": 2, "startupPolicy": policy, "leaderWorkerTemplate": group}
    return an("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", name, "default", spec=spec)


def member(name, size, group, index, topology=None, **fields):
    """A pod of one of its groups, whose leader has the index 0. Its app is the leader's name."""
    leader = f"{name}-{group}"
    key = sha1(f"default/{leader}".encode()).hexdigest()
    keys = {"name": name, "group-index": group, "worker-index": index, "group-key": key}
    labels = {f"{LWS}/{k}": str(v) for k, v in (keys | {"template-revision-hash": "5d9"}).items()}
    notes = {f"{LWS}/size": str(size)} | ({f"{LWS}/leader-name": leader} if index else {})
    if topology:
        notes[f"{LWS}/exclusive-topology"] = topology
        fields |= {} if index else {"affinity": exclusive(f"{LWS}/group-key", key, topology)}
    title = f"{leader}-{index}" if index else leader
    return pod(title, app=leader, labels=labels, annotations=notes, **fields)
