"""Folders on each node, which pods reach through claims because Pod Security forbids host paths.

A volume with a host path and no node affinity is that path on whichever node its pod runs.
"""

from typing import Any

from tidecell.backends.kubernetes import vocabulary as words

DATASETS_DIR = "/var/lib/tidecell/datasets"
CHECKPOINTS_DIR = "/var/lib/tidecell/checkpoints"  # It has a folder for each namespace.

Manifest = dict[str, Any]


def host_folder(path: str) -> Manifest:
    return {"hostPath": {"path": path, "type": "DirectoryOrCreate"}}


def claimed(name: str) -> Manifest:
    return {"persistentVolumeClaim": {"claimName": name}}


def fittings_of(namespace: str) -> list[Manifest]:
    """What Tidecell's own pods need in a namespace. `deploy/` has the same for tidecell-jobs."""
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole"}
    binding = {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "RoleBinding",
        "metadata": {"name": "tidecell-workloads", "namespace": namespace},
        "roleRef": role | {"name": "tidecell-workloads"},
        "subjects": [{"kind": "ServiceAccount", "name": "tidecell", "namespace": words.HOME}],
    }
    return [
        binding,
        *_node_folder(namespace, words.DATASETS, DATASETS_DIR),
        *_node_folder(namespace, words.NODE_CHECKPOINTS, f"{CHECKPOINTS_DIR}/{namespace}"),
    ]


def _node_folder(namespace: str, claim: str, path: str) -> list[Manifest]:
    # Kubernetes needs a size, but enforces none for a host path.
    size, name = {"storage": "1Ti"}, f"{claim}.{namespace}"
    both = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    owner = {"name": claim, "namespace": namespace}
    volume = both | {"capacity": size, "claimRef": owner} | host_folder(path)
    request = both | {"resources": {"requests": size}, "volumeName": name}
    return [
        {"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec}
        for kind, metadata, spec in (
            ("PersistentVolume", {"name": name}, volume),
            ("PersistentVolumeClaim", owner, request),
        )
    ]
