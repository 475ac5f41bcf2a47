"""Keeping an adopted Deployment, or Agones Fleet, and its service at one size."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tidecell.backends.kubernetes.client.api import Api, ApiError
from tidecell.backends.kubernetes.client.objects import Deployment, Fleet, Key, Pod
from tidecell.backends.kubernetes.cluster.cache import AGONES, ClusterCache
from tidecell.backends.kubernetes.external.agones import fleet_of, game_server_of
from tidecell.backends.kubernetes.external.owners import deployment_of
from tidecell.backends.protocol import CoreHandle
from tidecell.backends.tasks import Tasks
from tidecell.messages.inputs import Scale
from tidecell.messages.services import ServiceRecord
from tidecell.specs.colocation import Adopt

_BETWEEN_CHANGES = 1.0  # Something else may be scaling it too.

_log = logging.getLogger(__name__)


class Adoptee(NamedTuple):
    """What a service adopts."""

    kind: str  # Deployment or Fleet
    key: Key

    @classmethod
    def of(cls, adopt: Adopt) -> "Adoptee":
        assert adopt.maker
        namespace, _, name = adopt.target()[1].partition("/")
        return cls(adopt.maker, (namespace, name))


class Deployments:
    """Copies the number of replicas between adopted Deployments and their services."""

    def __init__(
        self, api: Api, cache: ClusterCache, tasks: Tasks, wake: Callable[[], None]
    ) -> None:
        self._api = api
        self._cache = cache
        self._tasks = tasks
        self._wake = wake
        self._scaling: set[Adoptee] = set()

    def follow(self, core: CoreHandle) -> None:
        """A service that scales its Deployment takes only its first size from it."""
        for key, record in adopters_in(core).items():
            found = find(key, self._cache)
            size = found.spec.replicas if found else 0
            if (not record.reason) if _scales(record) else record.size != size:
                core.accept(Scale(record.id, size, found=True))

    def lead(self, core: CoreHandle) -> None:
        for key, record in adopters_in(core).items():
            found = find(key, self._cache)
            differs = found is not None and found.spec.replicas != record.wanted
            if differs and _scales(record) and key not in self._scaling:
                self._scaling.add(key)
                self._tasks.start(self._scale(key, record.wanted))

    async def _scale(self, key: Adoptee, replicas: int) -> None:
        api, (namespace, name) = AGONES if key.kind == "Fleet" else "/apis/apps/v1", key.key
        path = f"{api}/namespaces/{namespace}/{key.kind.lower()}s/{name}/scale"
        patch = {"spec": {"replicas": replicas}}
        try:
            await self._api.insist("PATCH", path, patch, "application/merge-patch+json")
        except ApiError as error:
            _log.error("cannot scale %s: %s", "/".join(key.key), error)
            await asyncio.sleep(30 * _BETWEEN_CHANGES)
        await asyncio.sleep(_BETWEEN_CHANGES)
        self._scaling.discard(key)
        self._wake()


def adopters_in(core: CoreHandle) -> dict[Adoptee, ServiceRecord]:
    """The services that have adopted Deployments or Fleets."""
    found = {}
    for record in core.services():
        adopt = getattr(record.document, "adopt", None)
        if adopt and adopt.maker and not record.deleted:
            found[Adoptee.of(adopt)] = record
    return found


def adoptee_of(pod: Pod, cache: ClusterCache) -> Adoptee | None:
    if fleet := fleet_of(game_server_of(pod, cache)):
        return Adoptee("Fleet", fleet)
    deployment = deployment_of(pod)
    return Adoptee("Deployment", deployment) if deployment else None


def every(kind: str, cache: ClusterCache) -> Mapping[Key, Deployment | Fleet]:
    return cache.fleets.items if kind == "Fleet" else cache.deployments.items


def find(adoptee: Adoptee, cache: ClusterCache) -> Deployment | Fleet | None:
    return every(adoptee.kind, cache).get(adoptee.key)


def template_of(maker: Deployment | Fleet) -> Pod:
    return maker.spec.template.spec.template if isinstance(maker, Fleet) else maker.spec.template


def _scales(record: ServiceRecord) -> bool:
    adopt = record.document.as_service().adopt
    return adopt is not None and adopt.scale
