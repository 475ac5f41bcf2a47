"""The ConfigMaps that hold configuration documents, and what Tidecell says on them."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from hashlib import sha256

import msgspec

from tidecell.backends.kubernetes.client.api import MERGE_PATCH, Api, ApiError, UnreachableError
from tidecell.backends.kubernetes.client.informer import Informer
from tidecell.backends.kubernetes.client.objects import Object, timestamp
from tidecell.backends.kubernetes.vocabulary import HOME, PREFIX, SCHEDULER
from tidecell.backends.sources import Source

_LABEL = f"{PREFIX}configuration"
_HOME = f"/api/v1/namespaces/{HOME}"
_LONGEST_MESSAGE = 1000
_TRY_AGAIN = 5.0

_log = logging.getLogger(__name__)


class ConfigMap(Object, frozen=True):
    """The parts of a ConfigMap that Tidecell reads."""

    data: dict[str, str] = msgspec.field(default_factory=dict)
    # kubectl puts a file here if it is not UTF-8.
    binary_data: dict[str, bytes] = msgspec.field(default_factory=dict)


class ConfigMaps:
    """Build it inside the event loop.

    The status is in annotations, since Argo CD, Flux and Helm leave those that they did not write.
    """

    def __init__(self, api: Api, hold_back: Callable[[Collection[str] | None], None]) -> None:
        # Only in Tidecell's own namespace, since whoever writes one is an admin.
        self.informer = Informer(
            api, f"{_HOME}/configmaps?labelSelector={_LABEL}%3Dtrue", ConfigMap
        )
        self.changed = asyncio.Event()
        self._api = api
        self._hold_back = hold_back
        self._verdicts: dict[str, tuple[Source, str, str]] = {}  # By uid.
        self._told: dict[str, dict[str, str]] = {}  # The status that each one's last event gave.
        self._is_stale = asyncio.Event()
        self.informer.listeners.append(self._config_map_changed)

    def read(self) -> list[Source]:
        return [_source_of(self.informer.items[key]) for key in sorted(self.informer.items)]

    def report(self, source: Source, is_applied: bool, message: str) -> None:
        status = "Applied" if is_applied else "Refused"
        self._verdicts[source.uid] = source, status, message[:_LONGEST_MESSAGE]
        self._is_stale.set()

    def hold_back(self, namespaces: Collection[str] | None) -> None:
        self._hold_back(namespaces)

    async def keep_status(self) -> None:
        fault = ""
        while True:
            await self._is_stale.wait()
            self._is_stale.clear()
            for each in list(self.informer.items.values()):
                try:
                    await self._write_status(each)
                except (ApiError, UnreachableError) as error:
                    if isinstance(error, ApiError) and error.code in (404, 409):
                        continue  # The watch brings what has changed.
                    if fault != str(error):
                        _log.warning("cannot write the status of %s: %s", each.title, error)
                    fault = str(error)
                    asyncio.get_running_loop().call_later(_TRY_AGAIN, self._is_stale.set)
                    break

    async def _write_status(self, config_map: ConfigMap) -> None:
        metadata, uid = config_map.metadata, config_map.uid
        source, status, message = self._verdicts.get(uid, (None, "", ""))
        if source != _source_of(config_map):
            return
        assert source
        digest = sha256(msgspec.json.encode(source.files, order="sorted")).hexdigest()[:16]
        said = {"status": status, "message": message, "observed-data": digest}
        notes = {PREFIX + key: value for key, value in said.items()}
        if notes.items() <= metadata.annotations.items():
            return
        if self._told.get(uid) != notes:
            await self._api.ask("POST", f"{_HOME}/events", _event(config_map, status, message))
            self._told[uid] = notes
        # With its version, so that newer content does not get this content's status.
        patch = {"metadata": {"resourceVersion": metadata.resource_version, "annotations": notes}}
        await self._api.ask("PATCH", f"{_HOME}/configmaps/{metadata.name}", patch, kind=MERGE_PATCH)

    def _config_map_changed(self, old: ConfigMap | None, new: ConfigMap | None) -> None:
        self._is_stale.set()
        if not (old and new and _source_of(old) == _source_of(new)):
            self.changed.set()
        if old and not new:
            self._verdicts.pop(old.uid, None)
            self._told.pop(old.uid, None)


def _source_of(config_map: ConfigMap) -> Source:
    files = {key: text.encode() for key, text in config_map.data.items()} | config_map.binary_data
    named = {f"{config_map.title}/{key}": files[key] for key in sorted(files)}
    return Source(f"ConfigMap {config_map.title}", config_map.uid, named)


def _event(config_map: ConfigMap, status: str, message: str) -> dict[str, object]:
    name, now = config_map.metadata.name, timestamp(time.time())
    about = {"apiVersion": "v1", "kind": "ConfigMap", "namespace": HOME, "name": name}
    return {
        "metadata": {"generateName": f"{name[:200].rstrip('.-')}-"},
        "involvedObject": about | {"uid": config_map.uid},
        "reason": f"Configuration{status}",
        "message": message,
        "type": "Normal" if status == "Applied" else "Warning",
        "source": {"component": SCHEDULER},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
