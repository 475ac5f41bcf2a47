"""A watch on every pod or claim, which shares no code with the one under test."""

import json
import threading
import time
from contextlib import suppress

import httpx


class Watch:
    """Calls each listener with an object's last state and its new one. Either may be None."""

    def __init__(self, plane, path, *listeners):
        self._path = path
        self._plane = plane
        self._listeners = listeners
        self._items = {}
        self._closed = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def items(self):
        assert self._thread.is_alive()
        return list(self._items.values())

    def close(self):
        """The thread ends when the API server does."""
        self._closed = True

    def _run(self):
        while not self._closed:
            with suppress(httpx.HTTPError):
                self._follow(self._list())
            time.sleep(0.1)

    def _list(self):
        listed = self._plane.get(self._path)
        present = {each["metadata"]["uid"]: each for each in listed["items"]}
        for uid in self._items.keys() - present.keys():
            self._tell(uid, None)
        for uid, each in present.items():
            self._tell(uid, each)
        return listed["metadata"]["resourceVersion"]

    def _follow(self, version):
        query = {"watch": "true", "resourceVersion": version}
        with self._plane.api.stream("GET", self._path, params=query, timeout=None) as answer:
            for event in map(json.loads, answer.raise_for_status().iter_lines()):
                if event["type"] == "ERROR":
                    return
                each = event["object"]
                self._tell(each["metadata"]["uid"], None if event["type"] == "DELETED" else each)

    def _tell(self, uid, each):
        for listener in self._listeners:
            listener(self._items.get(uid), each)
        if each:
            self._items[uid] = each
        else:
            self._items.pop(uid, None)
