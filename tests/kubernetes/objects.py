"""Kubernetes objects, with only what a test cares about left to say."""

DEDICATED = {"key": "tidecell.io/dedicated", "effect": "NoSchedule"}
HOST, RACK, ZONE = "kubernetes.io/hostname", "tidecell.io/rack", "topology.kubernetes.io/zone"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def name_of(made):
    return made["metadata"]["name"]


def an(api_version, kind, name, namespace=None, **fields):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata} | fields


def node(name, gpu=8, labels=None, taints=(), allocatable=None):
    room = {"cpu": "64", "memory": "512Gi", "ephemeral-storage": "1Ti", "pods": "110"}
    labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"} | (labels or {})
    if gpu:
        room["nvidia.com/gpu"] = str(gpu)
        found = {"product": "NVIDIA-A100-SXM4-80GB", "memory": "81920", "count": str(gpu)}
        labels |= {f"nvidia.com/gpu.{key}": value for key, value in found.items()}
    room |= allocatable or {}
    ready = {"type": "Ready", "status": "True"}
    status = {"capacity": room, "allocatable": room, "conditions": [ready]}
    made = an("v1", "Node", name, spec={"taints": list(taints)}, status=status)
    made["metadata"]["labels"] = labels
    return made


def nodes(count, **fields):
    return [node(f"n{number}", **fields) for number in range(1, count + 1)]


def container(name="main", gpu=0, cpu=1, **fields):
    gpus = {"nvidia.com/gpu": gpu} if gpu else {}
    resources = {"requests": {"cpu": cpu, "memory": "1Gi"} | gpus, "limits": gpus}
    return {"name": name, "image": "example.com/work:1", "resources": resources} | fields


def template(app, gpu=0, cpu=1, labels=None, annotations=None, main=None, **spec):
    """`main` adds to its container, and the rest to its spec."""
    containers = [container(gpu=gpu, cpu=cpu, **main or {})]
    return {
        "metadata": {"labels": {"app": app} | (labels or {}), "annotations": annotations or {}},
        "spec": {"schedulerName": "tidecell", "containers": containers} | spec,
    }


def pod(name, namespace="default", app=None, **fields):
    made = template(app or name, **fields)
    made["metadata"] |= {"name": name, "namespace": namespace}
    return {"apiVersion": "v1", "kind": "Pod"} | made


def pods(app, count, **fields):
    return [pod(f"{app}-{number}", app=app, **fields) for number in range(count)]


def job(name, size, namespace="default", completions=None, **fields):
    ignored = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
    spec = {
        "parallelism": size,
        "completions": completions or size,
        "podFailurePolicy": {"rules": [ignored]},
        "template": template(name, restartPolicy="Never", **fields),
    }
    return an("batch/v1", "Job", name, namespace, spec=spec)


def deployment(name, replicas, namespace="default", **fields):
    spec = {"replicas": replicas, "selector": selecting(name), "template": template(name, **fields)}
    return an("apps/v1", "Deployment", name, namespace, spec=spec)


def budget(app, least, namespace="default"):
    spec = {"minAvailable": least, "selector": selecting(app)}
    return an("policy/v1", "PodDisruptionBudget", app, namespace, spec=spec)


def selecting(app):
    return {"matchLabels": {"app": app}}


def on(name):
    return {"nodeSelector": {HOST: name}}


def terms(key, operator, *values):
    expression = {"key": key, "operator": operator, "values": values}
    return {"nodeSelectorTerms": [{"matchExpressions": [expression]}]}


def near(app, key):
    return {"podAffinity": {REQUIRED: [{"labelSelector": selecting(app), "topologyKey": key}]}}


def away_from(app, key):
    return {"podAntiAffinity": near(app, key)["podAffinity"]}


def claim(name, **spec):
    size = {"requests": {"storage": "1Gi"}}
    spec = {"accessModes": ["ReadWriteOnce"], "resources": size, "storageClassName": ""} | spec
    return an("v1", "PersistentVolumeClaim", name, "default", spec=spec)


def volume(name, node, mode="ReadWriteOnce"):
    """With its claim."""
    spec = {
        "capacity": {"storage": "1Gi"},
        "accessModes": [mode],
        "local": {"path": "/data"},
        "nodeAffinity": {"required": terms(HOST, "In", node)},
    }
    made = an("v1", "PersistentVolume", name, spec=spec)
    return made, claim(name, volumeName=name, accessModes=[mode])


def using(claim):
    return {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]}
