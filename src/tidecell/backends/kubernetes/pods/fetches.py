"""Filling a node's cache of a dataset, in a pod of its own."""

import logging
from dataclasses import dataclass
from hashlib import sha256

from tidecell.backends.kubernetes import vocabulary as words
from tidecell.backends.kubernetes.client.api import Api, ApiError
from tidecell.backends.kubernetes.client.objects import Key, Pod, pods_in
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.files.storage import DATASETS_DIR, Manifest
from tidecell.backends.kubernetes.pods.attempts import Attempts
from tidecell.backends.kubernetes.pods.endings import Ending, ending_of_own, hitch_of
from tidecell.backends.kubernetes.pods.evictor import Evictor
from tidecell.backends.kubernetes.pods.render import datasets_volume, literal_argv
from tidecell.backends.kubernetes.pods.scripts import fetch_command
from tidecell.backends.protocol import Tell
from tidecell.backends.tasks import Tasks
from tidecell.messages.actions import Fetch
from tidecell.messages.exit_codes import ending_of
from tidecell.messages.inputs import Cause, Fetched
from tidecell.specs import Dataset
from tidecell.specs.base import argv_of

_log = logging.getLogger(__name__)

_COMMAND_CONTAINER = "fetch"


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
        *first, main = _containers_for(fetch.dataset, self._is_read(fetch))
        spec = {
            "nodeName": fetch.node,
            "restartPolicy": "Never",
            "tolerations": [{"operator": "Exists"}],  # The work that it is for was let on.
            "automountServiceAccountToken": False,
            "initContainers": first,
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
            self._end(pod.key, _fault_of(new, ending))
            self._delete(new)

    def _end(self, key: Key, fault: str) -> None:
        if fetch := self._wanted.pop(key, None):
            if fault:
                _log.warning("cannot fetch %s to %s: %s", fetch.dataset.name, fetch.node, fault)
            self._tell(Fetched(fetch.node, fetch.dataset.name, not fault))

    def _delete(self, pod: Pod) -> None:
        self._leaving.add(pod.uid)
        self._evictor.delete(pod)


def _containers_for(dataset: Dataset, is_read: bool) -> list[Manifest]:
    """The steps of `fetch.sh`, in order. The dataset's command sees no other dataset.

    All have the dataset's image, since Tidecell's own is not on a node that has no agent.
    """
    staging = f".next@{dataset.name}"  # No dataset's name begins with a dot.
    folder, stage, own = (
        f"{DATASETS_DIR}/{each}" for each in (dataset.name, staging, f".own@{dataset.name}")
    )
    variables = {"TIDECELL_DATASET": dataset.name, words.VISIBLE_GPUS: "void"}
    mount = {"name": "cache", "mountPath": DATASETS_DIR}

    def container(name: str, *arguments: str) -> Manifest:
        return {
            "name": name,
            "image": dataset.image,
            "command": literal_argv(fetch_command(*arguments)),
            "env": [{"name": key, "value": value} for key, value in variables.items()],
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }

    over_all = {"volumeMounts": [mount], "securityContext": {"runAsUser": 0}}
    staged = {"volumeMounts": [mount | {"subPath": f"{staging}/new"}]}
    pulled = {"imagePullPolicy": "IfNotPresent"}  # The first container has pulled it.
    command = argv_of(dataset.fetch or "true")
    return [
        container("prepare", "prepare", folder, stage, own, "yes" if is_read else "") | over_all,
        container(_COMMAND_CONTAINER, "run", folder, *command) | staged | pulled,
        container(words.MAIN_CONTAINER, "settle", folder, stage, own) | over_all | pulled,
    ]


def _fault_of(pod: Pod, ending: Ending) -> str:
    """Empty if it succeeded. A container that fails leaves the end of its output as its message."""
    cause, code, remark = ending
    if code == 0:
        return ""
    for each in (*pod.status.init_container_statuses, *pod.status.container_statuses):
        if cause is Cause.EXITED and (exit_ := each.state.terminated) and exit_.exit_code:
            who = "it" if each.name == _COMMAND_CONTAINER else f"its pod's container {each.name}"
            is_killed = exit_.reason == "OOMKilled"
            how = "ran out of memory" if is_killed else ending_of(exit_.exit_code)
            return ": ".join(filter(None, (f"{who} {how}", " ".join(exit_.message.split()))))
    return remark or f"it {ending_of(code)}"


def _edition_of(fetch: Fetch) -> str:
    dataset = fetch.dataset
    return f"{dataset.name} {sha256(repr(dataset.fetch).encode()).hexdigest()[:16]}"
