"""A stand-in for every node's kubelet. It leaves checking that a pod fits to the audit."""

import hashlib
import ipaddress
import itertools
import random
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, parse_qsl, urlsplit

import httpx

from tests.kubernetes import https, streams
from tests.kubernetes.audit import holds_a_node, node_of
from tests.kubernetes.containers import Container

RUNNABLE = "local/"  # Pods of other images only pretend to run.
MISSING = "missing/"  # These cannot be pulled.
_DYING = 0.2  # Seconds, so that the audit sees a pod that is bound before its victim has gone.


def path_of(pod):
    return "/api/v1/namespaces/{namespace}/pods/{name}".format_map(pod["metadata"])


def _in_background(function, *arguments):
    def call():
        with suppress(httpx.TransportError, RuntimeError):  # The API server or its client has gone.
            function(*arguments)

    threading.Thread(target=call, daemon=True).start()


class Kubelet:
    """Listens to a watch."""

    def __init__(self, plane, folder):
        self.folder = folder
        self.silent = set()  # Nodes that are lost.
        self.pushes = {}  # What a test has pushed over a tag, which changes its digest.
        self.lag = timedelta()  # Of its clock. A Job's back-off counts from the times it gives.
        self.rejections = []  # The reasons for which it turns away the next pods.
        self._plane = plane
        self._containers = {}
        self._begun, self._stopping = set(), set()
        self._turns = threading.Lock()  # So that no container starts in a pod that is stopping.
        # A block of its own, since tests run side by side and their pods use the same ports.
        first = ipaddress.ip_address("127.1.0.1") + (random.randrange(60_000) << 8)
        self._addresses = (str(first + number) for number in itertools.count())
        self._server = https.Server(plane, self._logs, self._upgrade)

    def status(self):
        """Where the API server finds it."""
        return {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self._server.server_port}},
        }

    def __call__(self, old, new):
        pod = new or old
        uid = pod["metadata"]["uid"]
        if not new:
            with self._turns:
                self._stopping.add(uid)
            if container := self._containers.get(uid):
                _in_background(container.stop, 0)
        elif not node_of(pod) or node_of(pod) in self.silent:
            return
        elif "deletionTimestamp" in pod["metadata"]:
            if uid not in self._stopping:
                with self._turns:
                    self._stopping.add(uid)
                _in_background(self._stop, pod)
        elif uid not in self._begun:
            self._begun.add(uid)
            self._start(pod)

    def end(self, pod, code=0, reason=None, message=""):
        state = self._terminated(code, reason, message)
        # Only the container `main` ever ends by itself.
        goes_on = (
            len(pod["spec"]["containers"]) > 1 and pod["metadata"]["uid"] not in self._stopping
        )
        self._report(pod, "Running" if goes_on else "Failed" if code else "Succeeded", state)

    def mark_unready(self, pod):
        ready = {"type": "Ready", "status": "False", "lastTransitionTime": self._now()}
        self._plane.patch(f"{path_of(pod)}/status", {"status": {"conditions": [ready]}})

    def reset(self):
        self.silent.clear()
        self.pushes.clear()
        self.rejections.clear()
        self.lag = timedelta()
        for container in list(self._containers.values()):
            container.stop(0)

    def close(self):
        self.reset()
        self._server.close()

    def image_id(self, image):
        name, _, digest = image.partition("@")
        content = self.pushes.get(image, image).encode()
        return f"{name.split(':')[0]}@{digest or 'sha256:' + hashlib.sha256(content).hexdigest()}"

    def _now(self):
        return (datetime.now(UTC) - self.lag).strftime("%Y-%m-%dT%H:%M:%SZ")

    def _start(self, pod):
        if self.rejections:
            status = {"phase": "Failed", "reason": self.rejections.pop(0), "message": "rejected"}
            self._plane.patch(f"{path_of(pod)}/status", {"status": status})
            return
        if any(each["image"].startswith(MISSING) for each in pod["spec"]["containers"]):
            waiting = {"reason": "ErrImagePull", "message": "no such image"}
            self._report(pod, "Pending", {"waiting": waiting})
            return
        address = next(self._addresses)
        status = {"podIP": address, "hostIP": "127.0.0.1", "startTime": self._now()}
        first = pod["spec"].get("initContainers", ())
        if first := [each for each in first if each["image"].startswith(RUNNABLE)]:
            _in_background(self._initialize, pod, first, status)
        else:
            self._start_main(pod, status)

    def _initialize(self, pod, first, status):
        """Its init containers run in turn, and one that fails is the pod's last."""
        waiting, ended = {"waiting": {"reason": "PodInitializing"}}, []
        self._report(pod, "Pending", waiting, **status)
        for each in first:
            if not (container := self._run(pod, status, each["name"])):
                break
            code = container.wait()
            state = self._terminated(code, message=container.last_words() if code else "")
            ended.append(self._status_of(each, state, ready=not code))
            if code:
                break
        else:
            self._start_main(pod, status | {"initContainerStatuses": ended})
            return
        self._report(pod, "Failed", waiting, initContainerStatuses=ended)

    def _run(self, pod, status, name):
        """None if the pod is stopping."""
        uid = pod["metadata"]["uid"]
        with self._turns:
            if uid in self._stopping:
                return None
            seen = pod | {"status": status}
            self._containers[uid] = Container(self._plane, seen, self.folder, name)
            return self._containers[uid]

    def _start_main(self, pod, status):
        container = None
        is_runnable = any(each["image"].startswith(RUNNABLE) for each in pod["spec"]["containers"])
        if is_runnable and not (container := self._run(pod, status, "main")):
            self.end(pod, 143)
            return
        self._report(pod, "Running", {"running": {"startedAt": self._now()}}, **status)
        if container:
            _in_background(self._attend, pod, container)

    def _attend(self, pod, container):
        """As a kubelet does, it stops a pod at its deadline and gives that as the reason."""
        is_late = threading.Event()

        def stop_at_deadline(seconds):
            if not container.ended.wait(seconds):
                is_late.set()
                container.stop(pod["spec"]["terminationGracePeriodSeconds"])

        if seconds := pod["spec"].get("activeDeadlineSeconds"):
            _in_background(stop_at_deadline, seconds)
        code = container.wait()
        if is_late.is_set():
            state = self._terminated(code)
            self._report(pod, "Failed", state, reason="DeadlineExceeded")
        else:
            self.end(pod, code, message=container.last_words() if code else "")

    def _terminated(self, code, reason=None, message=""):
        reason = reason or ("Error" if code else "Completed")
        how = {"exitCode": code, "reason": reason, "message": message}
        return {"terminated": how | {"finishedAt": self._now()}}

    def _stop(self, pod):
        container = self._containers.get(pod["metadata"]["uid"])
        if container and len(pod["spec"]["containers"]) == 1:
            container.stop(pod["metadata"]["deletionGracePeriodSeconds"])
            while (now := self._plane.api.get(path_of(pod))).is_success and holds_a_node(
                now.json()
            ):
                time.sleep(0.02)
        elif holds_a_node(pod):
            time.sleep(_DYING)
            self.end(pod, 143)
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}}
        self._plane.api.request("DELETE", path_of(pod), json=options)

    def _status_of(self, container, state, ready):
        return {
            "name": container["name"],
            "image": container["image"],
            "imageID": self.image_id(container["image"]),
            "ready": ready,
            "restartCount": 0,
            "state": state,
        }

    def _report(self, pod, phase, state, **more):
        ready = phase == "Running"
        containers = [self._status_of(each, state, ready) for each in pod["spec"]["containers"]]
        conditions = [
            {"type": kind, "status": str(ready), "lastTransitionTime": self._now()}
            for kind in ("ContainersReady", "Ready")
        ]
        status = {"phase": phase, "conditions": conditions, "containerStatuses": containers} | more
        body = {"metadata": {"uid": pod["metadata"]["uid"]}, "status": status}
        self._plane.patch(f"{path_of(pod)}/status", body)

    def _upgrade(self, connection, url, headers):
        """`/exec/NAMESPACE/POD/CONTAINER` or `/portForward/NAMESPACE/POD`."""
        _, kind, namespace, name, *_ = urlsplit(url).path.split("/")
        query = parse_qs(urlsplit(url).query, keep_blank_values=True)
        pod = self._plane.get(f"/api/v1/namespaces/{namespace}/pods/{name}")
        if kind == "exec":
            streams.serve_exec(connection, self._containers[pod["metadata"]["uid"]], query)
        else:
            streams.serve_port(connection, url, headers, int(query["port"][0]))

    def _logs(self, url, _):
        """`/containerLogs/NAMESPACE/POD/CONTAINER`."""
        namespace, name, _ = urlsplit(url).path.split("/")[2:]
        query = dict(parse_qsl(urlsplit(url).query))
        pod = self._plane.get(f"/api/v1/namespaces/{namespace}/pods/{name}")
        container = self._containers.get(pod["metadata"]["uid"])
        since = datetime.fromisoformat(query.get("sinceTime", "2000-01-01T00:00:00Z"))
        sent, last = 0, container is None
        while not last:
            last = query.get("follow") != "true" or container.ended.wait(0.02)
            for written, line in container.lines[sent:]:
                sent += 1
                stamp = written.strftime("%Y-%m-%dT%H:%M:%S.%f000Z ").encode()
                if written >= since:
                    yield stamp + line if query.get("timestamps") == "true" else line
