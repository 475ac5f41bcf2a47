"""Filling a node's cache of a dataset, in a pod of its own."""

import logging
from hashlib import sha256

from tidecell.backends.chores import Chores
from tidecell.backends.kubernetes import vocabulary as words
from tidecell.backends.kubernetes.api import Api, ApiError
from tidecell.backends.kubernetes.endings import hitch_of
from tidecell.backends.kubernetes.evictor import Evictor
from tidecell.backends.kubernetes.objects import Key, Pod
from tidecell.backends.kubernetes.render import DATASETS_DIR, argv_of, host_folder
from tidecell.backends.kubernetes.view import View
from tidecell.backends.protocol import Tell
from tidecell.messages.actions import Fetch
from tidecell.messages.inputs import Fetched

_log = logging.getLogger(__name__)


class Fetches:
    def __init__(
        self, api: Api, view: View, identity: str, evictor: Evictor, chores: Chores, tell: Tell
    ) -> None:
        self._api = api
        self._view = view
        self._identity = identity
        self._evictor = evictor
        self._chores = chores
        self._tell = tell
        self._wanted: dict[Key, Fetch] = {}
        self._leaving: set[str] = set()
        view.pods.listeners.append(self._pod_changed)

    def fetch(self, fetch: Fetch) -> None:
        key = self._key(fetch.node, fetch.dataset.name)
        self._wanted[key] = fetch
        if pod := self._view.pods.items.get(key):
            self._pod_changed(pod, pod)
        else:
            self._chores.start(self._create(key, fetch))

    def cancel(self, node: str, dataset: str) -> None:
        self._wanted.pop(key := self._key(node, dataset), None)
        if pod := self._view.pods.items.get(key):
            self._delete(pod)

    def _key(self, node: str, dataset: str) -> Key:
        digest = sha256(f"{node} {dataset}".encode()).hexdigest()[:16]
        return words.JOBS_NAMESPACE, f"fetch-{digest}-{self._identity}"

    async def _create(self, key: Key, fetch: Fetch) -> None:
        dataset = fetch.dataset
        cache = f"{DATASETS_DIR}/{dataset.name}"
        variables = {"TIDECELL_DATASET": dataset.name, "NVIDIA_VISIBLE_DEVICES": "void"}
        main = {
            "name": words.MAIN_CONTAINER,
            "image": dataset.image,
            "command": argv_of(dataset.fetch or "true"),
            "workingDir": cache,
            "env": [{"name": name, "value": value} for name, value in variables.items()],
            "volumeMounts": [{"name": "cache", "mountPath": cache}],
        }
        spec = {
            "nodeName": fetch.node,
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "containers": [main],
            "volumes": [{"name": "cache"} | host_folder(cache)],
        }
        metadata = {"name": key[1], "annotations": {words.DATASET: dataset.name}}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        try:
            await self._api.insist("POST", f"/api/v1/namespaces/{key[0]}/pods", pod)
        except ApiError as error:
            if error.code != 409:
                _log.error("cannot fetch %s: %s", dataset.name, error)
                self._end(key, succeeded=False)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        assert pod
        if not (fetch := self._wanted.get(pod.key)):
            if not new:
                self._leaving.discard(pod.uid)
        elif pod.uid in self._leaving:
            if not new:  # It had the name that the next one needs.
                self._leaving.discard(pod.uid)
                self._chores.start(self._create(pod.key, fetch))
        elif not new or new.is_finished or hitch_of(new):
            self._end(pod.key, succeeded=pod.status.phase == "Succeeded")
            if new:
                self._delete(new)

    def _end(self, key: Key, succeeded: bool) -> None:
        if fetch := self._wanted.pop(key, None):
            self._tell(Fetched(fetch.node, fetch.dataset.name, succeeded))

    def _delete(self, pod: Pod) -> None:
        self._leaving.add(pod.uid)
        self._evictor.delete(pod)
