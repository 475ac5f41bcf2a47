"""Filling a node's cache of a dataset, in a pod of its own."""

import logging
from dataclasses import dataclass
from hashlib import sha256

from tidecell.backends.kubernetes import vocabulary as words
from tidecell.backends.kubernetes.client.api import Api, ApiError
from tidecell.backends.kubernetes.client.objects import Key, Pod, pods_in
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.files.storage import DATASETS_DIR
from tidecell.backends.kubernetes.pods.attempts import Attempts
from tidecell.backends.kubernetes.pods.endings import ending_of_own, hitch_of
from tidecell.backends.kubernetes.pods.evictor import Evictor
from tidecell.backends.kubernetes.pods.render import datasets_volume, literal_argv
from tidecell.backends.kubernetes.pods.scripts import fetch_command
from tidecell.backends.protocol import Tell
from tidecell.backends.tasks import Tasks
from tidecell.messages.actions import Fetch
from tidecell.messages.exit_codes import ending_of
from tidecell.messages.inputs import Fetched
from tidecell.specs.base import argv_of

_log = logging.getLogger(__name__)

_CACHES = "/run/tidecell/caches"  # Where a pod that fetches has all of its node's datasets.


@dataclass(eq=False, repr=False)
class Fetches:
    """The pods that are fetching datasets."""

    _api: Api
    _cache: ClusterCache
    _identity: str
    _attempts: Attempts
    _evictor: Evictor
    _tasks: Tasks
    _tell: Tell

    def __post_init__(self) -> None:
        self._wanted: dict[Key, Fetch] = {}
        self._seen: set[Key] = set()  # This store's pods.
        self._leaving: set[str] = set()
        self._cache.pods.listeners.append(self._pod_changed)

    def fetch(self, fetch: Fetch) -> None:
        key = self._key(fetch.node, fetch.dataset.name)
        self._wanted[key] = fetch
        if pod := self._cache.pods.items.get(key):
            if pod.metadata.deletion_timestamp:
                self._leaving.add(pod.uid)
            self._pod_changed(pod, pod)
        else:
            self._tasks.start(self._create(key, fetch))

    def cancel(self, node: str, dataset: str) -> None:
        self._wanted.pop(key := self._key(node, dataset), None)
        if pod := self._cache.pods.items.get(key):
            self._delete(pod)

    def sweep(self) -> None:
        """Delete those whose fetch ended while they were being made, or while no server ran."""
        for key in self._seen - self._wanted.keys():
            self._delete(self._cache.pods.items[key])

    def _key(self, node: str, dataset: str) -> Key:
        digest = sha256(f"{node} {dataset}".encode()).hexdigest()[:16]
        return words.JOBS_NAMESPACE, f"fetch-{digest}-{self._identity}"

    async def _create(self, key: Key, fetch: Fetch) -> None:
        dataset = fetch.dataset
        # No dataset's name begins with a dot.
        cache, next_ = f"{DATASETS_DIR}/{dataset.name}", f".next@{dataset.name}"
        paths = (f"{_CACHES}/{each}" for each in (dataset.name, next_, f".own@{dataset.name}"))
        is_read = "yes" if self._is_read(fetch) else ""
        command = fetch_command(*paths, is_read, *argv_of(dataset.fetch or "true"))
        variables = {"TIDECELL_DATASET": dataset.name, words.VISIBLE_GPUS: "void"}
        main = {
            "name": words.MAIN_CONTAINER,
            "image": dataset.image,
            "command": literal_argv(command),
            "workingDir": cache,
            "env": [{"name": name, "value": value} for name, value in variables.items()],
            "volumeMounts": [
                {"name": "cache", "mountPath": cache, "subPath": next_},
                {"name": "cache", "mountPath": _CACHES},
            ],
        }
        spec = {
            "nodeName": fetch.node,
            "restartPolicy": "Never",
            "tolerations": [{"operator": "Exists"}],  # The work that it is for was let on.
            "automountServiceAccountToken": False,
            "containers": [main],
            "volumes": [{"name": "cache"} | datasets_volume(self._cache, key[0])],
        }
        annotations = {words.DATASET: _edition_of(fetch), words.OWNER: self._identity}
        metadata = {"name": key[1], "annotations": annotations}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        try:
            await self._api.insist("POST", pods_in(key[0]), pod)
        except ApiError as error:
            if error.code != 409 or error.may_pass:
                self._end(key, str(error))

    def _is_read(self, fetch: Fetch) -> bool:
        """Whether work on the node still reads what an earlier command fetched."""
        return any(
            each.replica.node == fetch.node and fetch.dataset.name in each.record.job.datasets
            for each in self._attempts.by_attempt.values()
            if not each.exit
        )

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        assert pod
        notes = pod.metadata.annotations
        self._seen.discard(pod.key)
        if new and words.DATASET in notes and notes.get(words.OWNER) == self._identity:
            self._seen.add(pod.key)
        if not (fetch := self._wanted.get(pod.key)):
            if not new:
                self._leaving.discard(pod.uid)
        elif pod.uid in self._leaving:
            if not new:  # It had the name that the next one needs.
                self._leaving.discard(pod.uid)
                self._tasks.start(self._create(pod.key, fetch))
        elif not new:
            self._end(pod.key, "its pod was deleted")
        elif notes.get(words.DATASET) != _edition_of(fetch):
            self._delete(new)  # It was cancelled before it was seen.
        elif hitch := hitch_of(new):
            self._end(pod.key, f"{hitch.reason}: {hitch.message}")
            self._delete(new)
        elif ending := ending_of_own(new):
            _, code, remark = ending
            self._end(pod.key, "" if code == 0 else remark or f"it {ending_of(code)}")
            self._delete(new)

    def _end(self, key: Key, fault: str) -> None:
        if fetch := self._wanted.pop(key, None):
            if fault:
                _log.warning("cannot fetch %s to %s: %s", fetch.dataset.name, fetch.node, fault)
            self._tell(Fetched(fetch.node, fetch.dataset.name, not fault))

    def _delete(self, pod: Pod) -> None:
        self._leaving.add(pod.uid)
        self._evictor.delete(pod)


def _edition_of(fetch: Fetch) -> str:
    dataset = fetch.dataset
    return f"{dataset.name} {sha256(repr(dataset.fetch).encode()).hexdigest()[:16]}"
