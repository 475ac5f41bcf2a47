"""A pod for the rendezvous of each start of an elastic job."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from tidecell.backends.kubernetes import vocabulary as words
from tidecell.backends.kubernetes.client.api import Api, ApiError
from tidecell.backends.kubernetes.client.objects import Key, Pod, pods_in
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.files.storage import Manifest
from tidecell.backends.kubernetes.pods.attempts import Attempts, TrackedAttempt
from tidecell.backends.kubernetes.pods.endings import hitch_of
from tidecell.backends.kubernetes.pods.render import JOB_PORT, OWN_ADDRESS, literal_argv
from tidecell.messages.inputs import Cause

_LOOK_EVERY = 0.1
_LIKE_A_REPLICA = (
    "nodeName",
    "imagePullSecrets",
    "tolerations",
    "securityContext",
    "serviceAccountName",
    "automountServiceAccountToken",
    "priorityClassName",
    "restartPolicy",
)


class RendezvousError(Exception):
    """A rendezvous could not be started."""


@dataclass(eq=False, repr=False)
class RendezvousPods:
    """The rendezvous pods, which are made on demand and removed when their start is over."""

    _api: Api
    _cache: ClusterCache
    _attempts: Attempts
    _identity: str
    _delete: Callable[[Pod], None]

    def __post_init__(self) -> None:
        self._seen: set[Key] = set()
        self._cache.pods.listeners.append(self._pod_changed)

    async def address_for(self, tracked: TrackedAttempt, replica: Manifest) -> str | None:
        """A new one goes beside that replica's pod. None if the stay ends first."""
        key, is_coming = self._key(tracked), False
        while self._attempts.is_open(tracked) and not tracked.is_stopping:
            # Also if it was deleted before it ran, or the gang would wait for ever.
            if key not in self._seen and not is_coming:
                await self._create(key, tracked, replica)
            is_coming = key not in self._seen
            if pod := self._cache.pods.items.get(key):
                if (hitch := hitch_of(pod)) or pod.is_finished:
                    raise RendezvousError(hitch.message if hitch else "its image needs python3")
                if pod.status.phase == "Running" and (address := pod.address(JOB_PORT)):
                    return address
            await asyncio.sleep(_LOOK_EVERY)
        return None

    def sweep(self, is_lost: Callable[[str], bool]) -> None:
        """Delete those that nobody needs, and start over the jobs that have lost theirs."""
        needed = {self._key(tracked) for tracked in self._users()} if self._seen else set()
        for key in self._seen:
            pod = self._cache.pods.items[key]
            if key in needed and is_lost(pod.spec.node_name):
                self._lose(key)
            elif key not in needed and not pod.metadata.deletion_timestamp:
                self._delete(pod)

    async def _create(self, key: Key, tracked: TrackedAttempt, replica: Manifest) -> None:
        try:
            await self._api.insist("POST", pods_in(key[0]), self._manifest(key, tracked, replica))
        except ApiError as error:
            if error.code != 409:
                raise RendezvousError(str(error)) from None

    def _users(self) -> list[TrackedAttempt]:
        return [s for s in self._attempts.by_attempt.values() if s.record.job.needs_rendezvous]

    def _key(self, tracked: TrackedAttempt) -> Key:
        return tracked.key[
            0
        ], f"rendezvous-{tracked.record.id}-{tracked.record.starts}-{self._identity}"

    def _lose(self, key: Key) -> None:
        for tracked in self._users():
            if self._key(tracked) == key:
                self._attempts.end(tracked, (Cause.LOST, None, "its rendezvous was lost"))

    def _manifest(self, key: Key, tracked: TrackedAttempt, replica: Manifest) -> Manifest:
        like = next(c for c in replica["spec"]["containers"] if c["name"] == words.MAIN_CONTAINER)
        main = {
            **{name: like[name] for name in ("name", "image", "securityContext") if name in like},
            "command": [
                *literal_argv(("python3", "-c", _source())),
                "$(TIDECELL_HOST)",
                str(JOB_PORT),
            ],
            "env": [OWN_ADDRESS, {"name": words.VISIBLE_GPUS, "value": "void"}],
            "resources": {"requests": {"cpu": "0", "memory": "0"}},
        }
        spec = {name: value for name, value in replica["spec"].items() if name in _LIKE_A_REPLICA}
        spec |= {"containers": [main], "terminationGracePeriodSeconds": 1}
        labels = words.MANAGED | {words.WORKLOAD: str(tracked.record.id), words.ROLE: "rendezvous"}
        metadata = {"name": key[1], "labels": labels, "annotations": {words.OWNER: self._identity}}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        assert pod
        name, notes = pod.metadata.name, pod.metadata.annotations
        is_own = notes.get(words.OWNER) == self._identity and words.ATTEMPT not in notes
        if not (is_own and name.startswith("rendezvous-")):
            return
        (self._seen.add if new else self._seen.discard)(pod.key)
        # One that has succeeded has given up on workers that keep failing.
        is_gone = not new or new.metadata.deletion_timestamp or new.status.phase == "Failed"
        if is_gone and old and old.is_live and old.status.phase == "Running":
            self._lose(pod.key)


@cache
def _source() -> str:
    return (files("tidecell.node") / "rendezvous.py").read_text()
