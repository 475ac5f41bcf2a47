"""A view of plain lists of objects, with no control plane."""

import asyncio
import json
from collections import defaultdict

import msgspec

from tests.kubernetes import objects
from tidecell.backends.kubernetes.client.objects import Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache

_MIRRORS = {"Node": "nodes", "Pod": "pods", "Namespace": "namespaces"}
_MIRRORS |= {"PersistentVolumeClaim": "claims", "PersistentVolume": "volumes"}
_MIRRORS |= {"StorageClass": "storage_classes", "CSIStorageCapacity": "capacities"}
_MIRRORS |= {"CSIDriver": "csi_drivers", "CSINode": "csi_nodes", "VolumeAttachment": "attachments"}
_MIRRORS |= {"ResourceSlice": "slices", "DeviceClass": "device_classes"}
_MIRRORS |= {"ResourceClaim": "resource_claims", "ResourceClaimTemplate": "claim_templates"}


def decoded(name="pod", **fields):
    return msgspec.convert(objects.pod(name, **fields), Pod)


class Listed:
    def __init__(self, *items):
        self._items = defaultdict(dict)
        self.cache = ClusterCache(self)
        self.show(*items)

    async def ask(self, method, path, query):
        return json.dumps({"metadata": {}, "items": [*self._items[self._kind].values()]}).encode()

    def show(self, *items):
        for each in items:
            name = each["metadata"]["uid"] = objects.name_of(each)
            self._items[each["kind"]][name] = each
        for kind in dict.fromkeys(each["kind"] for each in items):
            self._load(kind)

    def delete(self, kind, name):
        del self._items[kind][name]
        self._load(kind)

    def _load(self, kind):
        self._kind = kind
        asyncio.run(getattr(self.cache, _MIRRORS[kind]).load())
