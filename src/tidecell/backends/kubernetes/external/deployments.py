"""Keeping an adopted Deployment and its service at one size."""

import asyncio
import logging
from collections.abc import Callable

from tidecell.backends.kubernetes.client.api import Api, ApiError
from tidecell.backends.kubernetes.client.objects import Key
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.protocol import CoreHandle
from tidecell.backends.tasks import Tasks
from tidecell.messages.inputs import Scale
from tidecell.messages.services import ServiceRecord

_BETWEEN_CHANGES = 1.0  # Something else may be scaling it too.

_log = logging.getLogger(__name__)


class Deployments:
    """Copies the number of replicas between adopted Deployments and their services."""

    def __init__(
        self, api: Api, cache: ClusterCache, tasks: Tasks, wake: Callable[[], None]
    ) -> None:
        self._api = api
        self._cache = cache
        self._tasks = tasks
        self._wake = wake
        self._scaling: set[Key] = set()

    def follow(self, core: CoreHandle) -> None:
        """A service that scales its Deployment takes only its first size from it."""
        for key, record in adopters_in(core).items():
            found = self._cache.deployments.items.get(key)
            size = found.spec.replicas if found else 0
            if (not record.reason) if _scales(record) else record.size != size:
                core.accept(Scale(record.id, size, found=True))

    def lead(self, core: CoreHandle) -> None:
        for key, record in adopters_in(core).items():
            found = self._cache.deployments.items.get(key)
            differs = found is not None and found.spec.replicas != record.wanted
            if differs and _scales(record) and key not in self._scaling:
                self._scaling.add(key)
                self._tasks.start(self._scale(key, record.wanted))

    async def _scale(self, key: Key, replicas: int) -> None:
        path = f"/apis/apps/v1/namespaces/{key[0]}/deployments/{key[1]}/scale"
        patch = {"spec": {"replicas": replicas}}
        try:
            await self._api.insist("PATCH", path, patch, "application/merge-patch+json")
        except ApiError as error:
            _log.error("cannot scale %s: %s", "/".join(key), error)
            await asyncio.sleep(30 * _BETWEEN_CHANGES)
        await asyncio.sleep(_BETWEEN_CHANGES)
        self._scaling.discard(key)
        self._wake()


def adopters_in(core: CoreHandle) -> dict[Key, ServiceRecord]:
    """The services that have adopted Deployments."""
    found = {}
    for record in core.services():
        adopt = getattr(record.document, "adopt", None)
        if adopt and adopt.deployment and not record.deleted:
            namespace, _, name = adopt.deployment.partition("/")
            found[namespace, name] = record
    return found


def _scales(record: ServiceRecord) -> bool:
    adopt = record.document.as_service().adopt
    return adopt is not None and adopt.scale
