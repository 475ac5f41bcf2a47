"""Writing the choices for claims to the cluster, and waiting for its controllers to bind them."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from tidecell.backends.kubernetes.client.api import MERGE_PATCH, Api, ApiError
from tidecell.backends.kubernetes.client.objects import Key, Object
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.volumes import objects as storage
from tidecell.backends.kubernetes.volumes.matching import Choice, Matcher
from tidecell.backends.tasks import Tasks
from tidecell.specs.quantities import format_seconds

TIME_TO_BIND = 600.0  # As kube-scheduler's default.

_AT_ONCE = 32
# Before a node where provisioning failed is tried again.
_FIRST_PAUSE, _LONGEST_PAUSE = 10.0, 300.0


class BindingError(Exception):
    """A claim did not get the volume that was chosen. Its pod must be placed anew."""


@dataclass(eq=False, repr=False)
class VolumeBinder:
    """Carries out the matcher's choices.

    All that it needs after a restart is on the claims and volumes themselves.
    """

    _api: Api
    _cache: ClusterCache
    _matcher: Matcher
    _tasks: Tasks
    _wake: Callable[[], None]

    def __post_init__(self) -> None:
        self._failures = Counter[Key]()
        self._requests = asyncio.Semaphore(_AT_ONCE)
        self._watchers: dict[Key, list[Callable[[Key], None]]] = {}
        self._cache.claims.listeners += [self._claim_changed, self._tell_watchers]
        self._cache.volumes.listeners.append(self._tell_watchers)

    @contextmanager
    def watching(self, keys: Collection[Key], watcher: Callable[[Key], None]) -> Iterator[None]:
        """Meanwhile it is told of each change to those claims and volumes."""
        for key in keys:
            self._watchers.setdefault(key, []).append(watcher)
        try:
            yield
        finally:
            for key in keys:
                self._watchers[key].remove(watcher)
                if not self._watchers[key]:
                    del self._watchers[key]

    def lacks_some(self, claims: Collection[Key]) -> bool:
        return any(key not in self._matcher.assumed for key in claims)

    def progress_of(self, claim: Key) -> str | None:
        """None once it no longer waits for a volume."""
        if not (
            (found := self._cache.claims.items.get(claim)) and self._cache.awaits_consumer(found)
        ):
            return None
        choice = self._matcher.assumed.get(claim)
        how = f"provisioned for {choice.node}" if choice and not choice.volume else "bound"
        return f"the volume claim {claim[1]} is being {how}"

    def bind(self, claims: Collection[Key], existing_only: bool = False) -> asyncio.Future[str]:
        """Start on those that have a choice. The result is the first fault, or else empty."""
        matcher = self._matcher
        found = ((key, matcher.assumed[key]) for key in claims if key in matcher.assumed)
        choices = {key: choice for key, choice in found if choice.volume or not existing_only}
        matcher.pinned.update(choices.keys())
        result = asyncio.get_running_loop().create_future()
        task = self._tasks.start(self._bind_all(choices, result))

        def finish(_: object) -> None:
            task.cancel()
            matcher.pinned.subtract(choices.keys())
            for key in choices:
                matcher.release(key)
            self._wake()

        result.add_done_callback(finish)
        return result

    async def _bind_all(self, choices: dict[Key, Choice], result: asyncio.Future[str]) -> None:
        tasks = [asyncio.create_task(self._bind(*each)) for each in choices.items()]
        try:
            await asyncio.gather(*tasks)
            result.set_result("")
        except BindingError as error:
            result.set_result(str(error))
        finally:
            for task in tasks:
                task.cancel()

    async def _bind(self, key: Key, choice: Choice) -> None:
        cache, give_up_at = self._cache, time.monotonic() + TIME_TO_BIND
        who, outdated, was_written = f"its volume claim {key[1]}", None, False
        while True:
            claim = cache.claims.items.get(key)
            if not claim or claim.metadata.deletion_timestamp:
                raise BindingError(f"{who} was deleted")
            if claim.is_bound and ("", claim.spec.volume_name) in cache.volumes.items:
                return
            if time.monotonic() > give_up_at:
                late = format_seconds(TIME_TO_BIND)
                raise BindingError(f"{who} was not bound in {late}; see the claim's events")
            target = cache.volumes.items.get(("", choice.volume)) if choice.volume else claim
            if claim.spec.volume_name or _is_written(target, claim):
                was_written = True
            elif not target or target.metadata.resource_version != outdated:
                has_failed = not choice.volume and choice.node in self._matcher.avoided.get(key, ())
                if not target or was_written or has_failed or not _is_open(target, claim):
                    raise BindingError(f"{who} {_fate_of(choice)}")
                # Nothing can be told from the copy that is written over until the watch has news.
                outdated = target.metadata.resource_version
                was_written = await self._write(target, claim, choice)
                continue  # The news may have come before the answer.
            volumes = {("", name) for name in (choice.volume, claim.spec.volume_name) if name}
            await self._change_to({key, *volumes}, give_up_at)

    async def _change_to(self, keys: Collection[Key], until: float) -> None:
        changed = asyncio.Event()
        with self.watching(keys, lambda _: changed.set()), suppress(TimeoutError):
            async with asyncio.timeout(until - time.monotonic()):
                await changed.wait()

    def _tell_watchers(self, old: Object | None, new: Object | None) -> None:
        changed = new or old
        assert changed
        for watcher in self._watchers.get(changed.key, ()):
            watcher(changed.key)

    async def _write(
        self, target: storage.Claim | storage.Volume, claim: storage.Claim, choice: Choice
    ) -> bool:
        """The version in the patch keeps two schedulers from giving out one volume."""
        namespace, name = claim.key
        metadata = {"resourceVersion": target.metadata.resource_version}
        if choice.volume:
            path = f"/api/v1/persistentvolumes/{choice.volume}"
            holder = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "uid": claim.uid}
            rest = {"spec": {"claimRef": holder | {"namespace": namespace, "name": name}}}
            # With this the controller frees the volume again if the claim gets another.
            notes = {storage.BOUND_BY_CONTROLLER: "yes"} if _is_free(target) else {}
        else:
            path = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims/{name}"
            rest, notes = {}, {storage.SELECTED_NODE: choice.node}
        patch = {"metadata": {**metadata, "annotations": notes}, **rest}
        try:
            async with self._requests:
                await self._api.insist("PATCH", path, patch, MERGE_PATCH)
        except ApiError as error:
            if error.code not in (404, 409):
                raise BindingError(f"its volume claim {name} cannot be bound: {error}") from None
            return False
        return True

    def _claim_changed(self, old: storage.Claim | None, new: storage.Claim | None) -> None:
        """A provisioner that gives up on a node says so by removing the annotation."""
        if old and (not new or new.spec.volume_name):
            self._failures.pop(old.key, None)
        elif old and new and old.selected_node and not new.selected_node:
            pause = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(10, self._failures[old.key]))
            self._failures[old.key] += 1
            self._matcher.avoid(old.key, old.selected_node)
            self._tasks.start(self._allow_after(pause, old.key, old.selected_node))

    async def _allow_after(self, pause: float, key: Key, node: str) -> None:
        await asyncio.sleep(pause)
        self._matcher.allow(key, node)
        self._wake()


def _is_written(target: storage.Claim | storage.Volume | None, claim: storage.Claim) -> bool:
    if isinstance(target, storage.Volume):
        return target.spec.claim_ref is not None and target.spec.claim_ref.uid == claim.uid
    # Another pod of the claim may have had it provisioned for its own node.
    return target is not None and bool(claim.selected_node)


def _is_free(target: storage.Claim | storage.Volume) -> bool:
    return isinstance(target, storage.Volume) and target.is_free


def _is_open(target: storage.Claim | storage.Volume, claim: storage.Claim) -> bool:
    return isinstance(target, storage.Claim) or target.is_free or target.is_reserved_for(claim)


def _fate_of(choice: Choice) -> str:
    if choice.volume:
        return "lost the volume that was chosen for it"
    return f"could not be provisioned for {choice.node}; see the claim's events"
