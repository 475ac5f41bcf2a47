"""A whole cluster, and what a test does to it and asks of it."""

import json

from tests.kubernetes.audit import Audit, holds_a_node, node_of
from tests.kubernetes.control_plane import ControlPlane
from tests.kubernetes.kubelet import Kubelet, path_of
from tests.kubernetes.objects import an
from tests.kubernetes.server import Server
from tests.kubernetes.watching import Watch
from tests.live import eventually

NAMESPACES = ("default", "tidecell-jobs", "a", "b")
_CLEARED = {
    "apis/apps/v1": ("deployments", "replicasets", "statefulsets"),
    "apis/batch/v1": ("jobs",),
    "apis/policy/v1": ("poddisruptionbudgets",),
    "api/v1": ("persistentvolumeclaims", "resourcequotas", "events"),
}


class Cluster:
    """Pods are named by their label `app`, and nodes by their names."""

    def __init__(self, folder):
        self.plane = ControlPlane(folder)
        self.kubectl = self.plane.kubectl
        self.audit = Audit()
        self._undo = []
        self.kubelet = self.tidecell = self._watch = None

    def start(self):
        self.plane.start().start_controllers()
        self.apply(*(an("v1", "Namespace", name) for name in ("a", "b")))
        self.await_claims("tidecell-jobs")
        self.kubelet = Kubelet(self.plane, self.plane.folder)
        self._watch = Watch(self.plane, "/api/v1/pods", self.audit, self.kubelet)

    def begin(self, folder):
        """A test's turn, with a server of its own that is not up yet."""
        self.tidecell = Server(folder, self.plane)
        self.kubelet.folder = folder
        self.audit.faults.clear()
        self.audit.bound.clear()
        self._earlier = len(self.plane.requests())
        self.may_be_forbidden = None  # Part of the paths that the test expects RBAC to refuse.

    def clear(self):
        self.tidecell.close()
        self.kubelet.reset()
        for namespace in NAMESPACES:
            for group, kinds in _CLEARED.items():
                for kind in kinds:
                    path = f"/{group}/namespaces/{namespace}/{kind}"
                    if (namespace, kind) != ("tidecell-jobs", "persistentvolumeclaims"):
                        self.plane.api.delete(path, params={"propagationPolicy": "Background"})
        # A killed server leaves its Lease, which the next test's would have to wait out.
        self.plane.api.delete("/apis/coordination.k8s.io/v1/namespaces/tidecell/leases")
        configuration = {"labelSelector": "tidecell.io/configuration"}
        self.plane.api.delete("/api/v1/namespaces/tidecell/configmaps", params=configuration)
        eventually(self.clear_pods)
        while self._undo:
            self._undo.pop()()
        self.plane.api.delete("/api/v1/nodes")

    def close(self):
        for part in (self._watch, self.kubelet, self.plane):
            if part:
                part.close()

    def up(self, nodes, documents=None):
        """Start Tidecell on some nodes."""
        self.add(*nodes)
        return self.tidecell.up(*([self.tidecell.write(documents)] if documents else []))

    def add(self, *nodes):
        for node in nodes:
            self.audit.expect(node)
            node = node | {"status": node["status"] | self.kubelet.status()}
            self.plane.api.post("/api/v1/nodes", json=node).raise_for_status()

    def await_claims(self, namespace):
        path = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims"
        eventually(
            lambda: {c["status"]["phase"] for c in self.plane.get(path)["items"]} == {"Bound"}
        )

    def share_checkpoints(self):
        """For this test, tidecell-jobs has a claim that all nodes reach."""
        name, size, modes = "tidecell-checkpoints", {"storage": "1Gi"}, ["ReadWriteMany"]
        both = {"accessModes": modes, "storageClassName": ""}
        volume = both | {"capacity": size, "nfs": {"server": "files.invalid", "path": "/"}}
        claim = both | {"volumeName": name, "resources": {"requests": size}}
        self.apply(
            an("v1", "PersistentVolume", name, spec=volume),
            an("v1", "PersistentVolumeClaim", name, "tidecell-jobs", spec=claim),
        )
        self.await_claims("tidecell-jobs")
        both = ("-n", "tidecell-jobs", f"pvc/{name}", f"pv/{name}")
        self._undo.append(lambda: self.kubectl("delete", *both))

    def allow_workloads(self, namespace):
        """Let the server run pods there. It keeps that right until it has stopped."""
        role = ("--clusterrole=tidecell-workloads", "--serviceaccount=tidecell:tidecell")
        self.kubectl("-n", namespace, "create", "rolebinding", "allowed", *role)
        self._undo.append(lambda: self.kubectl("-n", namespace, "delete", "rolebinding", "allowed"))

    def label(self, namespace, labels=None, annotations=None):
        """For this test."""
        path, parts = (
            f"/api/v1/namespaces/{namespace}",
            {"labels": labels, "annotations": annotations},
        )
        parts = {part: keys for part, keys in parts.items() if keys}
        self.plane.patch(path, {"metadata": parts}).raise_for_status()
        removal = {"metadata": {part: dict.fromkeys(keys) for part, keys in parts.items()}}
        self._undo.append(lambda: self.plane.patch(path, removal))

    def start_agents(self, *nodes):
        self.create_agents(*nodes)
        for node in nodes:
            eventually(lambda node=node: self.tidecell.client.checks(node)[0]["works"])

    def create_agents(self, *nodes):
        """As the DaemonSet says, but each at its own address. The server must be up."""
        self.kubectl("-n", "tidecell", "wait", "--for=create", "secret/tidecell-node")
        daemons = self.plane.get("/apis/apps/v1/namespaces/tidecell/daemonsets/tidecell-node")
        agent = {"apiVersion": "v1", "kind": "Pod"} | daemons["spec"]["template"]
        [main] = agent["spec"]["containers"]
        own = {"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
        main |= {"image": "local/tidecell", "env": [*main["env"], own]}
        main["command"] = [each.replace("0.0.0.0", "$(IP)") for each in main["command"]]
        for node in nodes:
            agent["metadata"] |= {"name": f"agent-{node}", "namespace": "tidecell"}
            agent["spec"]["nodeName"] = node
            self.apply(agent)

    def set_ready(self, node, ready):
        """As the node controller would, once heartbeats stop or return."""
        (self.kubelet.silent.discard if ready else self.kubelet.silent.add)(node)
        condition = {"type": "Ready", "status": "True" if ready else "Unknown"}
        body = {"status": {"conditions": [condition]}}
        self.plane.patch(f"/api/v1/nodes/{node}/status", body).raise_for_status()
        for each in self.pods():
            if node_of(each) == node:
                self.kubelet(each, each)  # It catches up with what it missed.
                if not ready:
                    self.kubelet.mark_unready(each)

    def apply(self, *objects):
        listed = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.kubectl("apply", "--validate=false", "-f", "-", stdin=json.dumps(listed))

    def pods(self, app=None):
        """With no app, all but those of the installation."""
        found = [
            each
            for each in self._watch.items()
            if each["metadata"]["namespace"] in NAMESPACES
            and app in (None, each["metadata"].get("labels", {}).get("app"))
        ]
        return sorted(found, key=lambda each: each["metadata"]["name"])

    def placed(self, app):
        """The node of each pod that holds one."""
        return sorted(node_of(each) for each in self.pods(app) if holds_a_node(each))

    def running(self, app):
        return [
            each
            for each in self.pods(app)
            if each["status"]["phase"] == "Running" and "deletionTimestamp" not in each["metadata"]
        ]

    def runs(self, app, count=1):
        """Wait until just so many run, and none is terminating. Gives their nodes."""
        eventually(lambda: len(self.running(app)) == len(self.placed(app)) == count)
        return self.placed(app)

    def waits(self, app, count=1, saying=""):
        """Wait until so many are marked unschedulable. Gives the reason of the first."""

        def reasons():
            found = [
                condition["message"]
                for each in self.pods(app)
                for condition in each["status"].get("conditions", ())
                if (condition["type"], condition["status"]) == ("PodScheduled", "False")
                and saying.lower() in condition.get("message", "").lower()
            ]
            return len(found) >= count and found

        return eventually(reasons)[0]

    def describes(self, pod, event, saying):
        """Whether `kubectl describe` shows it. An earlier such event may have said otherwise."""
        namespace, name = (pod["metadata"][key] for key in ("namespace", "name"))
        eventually(lambda: saying in self.events(event).get(name, ""))
        lines = self.kubectl("-n", namespace, "describe", "pod", name).splitlines()
        return any(event in line and saying in line for line in lines)

    def events(self, reason):
        """The latest message for each pod."""
        found = self.plane.get("/api/v1/events", fieldSelector=f"reason={reason}")["items"]
        return {each["involvedObject"]["name"]: each["message"] for each in found}

    def end(self, app, code=0):
        for each in self.running(app):
            self.kubelet.end(each, code)

    def requests(self):
        """What Tidecell has asked of the API server in this test."""
        return self.plane.requests()[self._earlier :]

    def accepted(self, subresource):
        """The pod of each `binding` or `eviction` of Tidecell's that the API server carried out."""
        return [
            each["objectRef"]["name"]
            for each in self.requests()
            if each.get("objectRef", {}).get("subresource") == subresource
            and each["responseStatus"]["code"] < 300
            and "dryRun" not in each["requestURI"]
        ]

    def clear_pods(self):
        agents = [each for each in self._watch.items() if node_of(each)]
        for each in (left := self.pods() + agents):
            self.plane.patch(path_of(each), {"metadata": {"finalizers": None}})
            self.plane.api.delete(path_of(each), params={"gracePeriodSeconds": 0})
        return not left
