"""A watch on every pod, which shares no code with the one under test."""

import json
import threading
import time
from contextlib import suppress

import httpx

PODS = "/api/v1/pods"


class PodWatch:
    """Calls each listener with a pod's last state and its new one, either of which may be None."""

    def __init__(self, plane, *listeners):
        self._plane = plane
        self._listeners = listeners
        self._pods = {}
        self._closed = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def pods(self):
        assert self._thread.is_alive()
        return list(self._pods.values())

    def close(self):
        """The thread ends when the API server does."""
        self._closed = True

    def _run(self):
        while not self._closed:
            with suppress(httpx.HTTPError):
                self._follow(self._list())
            time.sleep(0.1)

    def _list(self):
        listed = self._plane.get(PODS)
        present = {pod["metadata"]["uid"]: pod for pod in listed["items"]}
        for uid in self._pods.keys() - present.keys():
            self._tell(uid, None)
        for uid, pod in present.items():
            self._tell(uid, pod)
        return listed["metadata"]["resourceVersion"]

    def _follow(self, version):
        query = {"watch": "true", "resourceVersion": version}
        with self._plane.api.stream("GET", PODS, params=query, timeout=None) as answer:
            for event in map(json.loads, answer.raise_for_status().iter_lines()):
                if event["type"] == "ERROR":
                    return
                pod = event["object"]
                self._tell(pod["metadata"]["uid"], None if event["type"] == "DELETED" else pod)

    def _tell(self, uid, pod):
        for listener in self._listeners:
            listener(self._pods.get(uid), pod)
        if pod:
            self._pods[uid] = pod
        else:
            self._pods.pop(uid, None)
