"""Short-lived pods through which the server reaches a shared claim, which it cannot mount."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from hashlib import sha256
from secrets import token_hex, token_urlsafe

from tidecell.backends.kubernetes import vocabulary as words
from tidecell.backends.kubernetes.client.api import Api, ApiError
from tidecell.backends.kubernetes.client.objects import Key, Pod, pods_in
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.files.remote_folders import FolderError
from tidecell.backends.kubernetes.files.storage import Manifest, claimed
from tidecell.backends.kubernetes.pods.endings import hitch_of
from tidecell.backends.kubernetes.pods.render import OWN_ADDRESS
from tidecell.messages.agents import AGENT_PORT

_PREFIX, _MOUNT = "checkpoints-", "/tidecell/checkpoints"
_LOOK_EVERY, _TIME_TO_START = 0.1, 120.0


class ClaimPods:
    """Starts such a pod for the length of one request."""

    def __init__(
        self, api: Api, cache: ClusterCache, identity: str, delete: Callable[[Pod], None]
    ) -> None:
        self._api = api
        self._cache = cache
        self._identity = identity
        self._delete = delete
        self._in_use: set[Key] = set()
        cache.pods.listeners.append(self._pod_changed)

    @asynccontextmanager
    async def serving(self, namespace: str, agent: Pod) -> AsyncIterator[tuple[str, str]]:
        """The address and token of a new one. It runs beside an agent, whose image it uses."""
        key, token = (namespace, f"{_PREFIX}{token_hex(4)}-{self._identity}"), token_urlsafe(32)
        self._in_use.add(key)
        try:
            yield await self._start(key, _manifest(key[1], self._identity, agent, token)), token
        finally:
            self._in_use.discard(key)
            self._pod_changed(None, self._cache.pods.items.get(key))

    async def _start(self, key: Key, manifest: Manifest) -> str:
        try:
            async with asyncio.timeout(_TIME_TO_START):
                await self._api.insist("POST", pods_in(key[0]), manifest)
                while not ((pod := self._cache.pods.items.get(key)) and await _listens(pod)):
                    if pod and ((hitch := hitch_of(pod)) or not pod.is_live):
                        raise FolderError(
                            f"its pod failed: {hitch.message if hitch else 'it ended'}"
                        )
                    await asyncio.sleep(_LOOK_EVERY)
        except (ApiError, TimeoutError) as error:
            raise FolderError(f"its pod cannot start: {str(error) or 'it took too long'}") from None
        return pod.address(AGENT_PORT) or ""

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        """Delete one that nobody uses, such as one that an earlier server left."""
        if not new or new.key in self._in_use or new.metadata.deletion_timestamp:
            return
        notes = new.metadata.annotations
        is_own = notes.get(words.OWNER) == self._identity and words.ATTEMPT not in notes
        if is_own and new.metadata.name.startswith(_PREFIX):
            self._delete(new)


async def _listens(pod: Pod) -> bool:
    if pod.status.phase == "Running" and pod.status.pod_ip:
        with suppress(OSError):
            _, writer = await asyncio.open_connection(pod.status.pod_ip, AGENT_PORT)
            writer.close()
            return True
    return False


def _manifest(name: str, identity: str, agent: Pod, token: str) -> Manifest:
    # Whoever can read the pod learns only the token's digest.
    digest = sha256(f"Bearer {token}".encode()).hexdigest()
    program = ["python3", "-m", "tidecell.node.agent.folders"]
    main = {
        "name": words.MAIN_CONTAINER,
        "image": agent.spec.containers[0].image,
        "imagePullPolicy": "IfNotPresent",
        "command": [*program, _MOUNT, "$(TIDECELL_HOST)", str(AGENT_PORT), digest],
        "env": [OWN_ADDRESS],
        "resources": {"requests": {"cpu": "0", "memory": "0"}},
        "securityContext": {"runAsUser": 0},  # Jobs write as any user.
        "volumeMounts": [{"name": "checkpoints", "mountPath": _MOUNT}],
    }
    spec = {
        "nodeName": agent.spec.node_name,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "tolerations": [{"operator": "Exists"}],
        "automountServiceAccountToken": False,
        "containers": [main],
        "volumes": [{"name": "checkpoints"} | claimed(words.SHARED_CHECKPOINTS)],
    }
    metadata = {"name": name, "annotations": {words.OWNER: identity}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
