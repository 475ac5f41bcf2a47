"""Storage objects, and a stand-in for a CSI driver's external provisioner."""

from tests.kubernetes.objects import HOST, ZONE, an, claim, name_of, selecting, template, terms
from tests.live import eventually

DRIVER = "disk.example.com"
SELECTED_NODE = "volume.kubernetes.io/selected-node"
CLAIMS = "/api/v1/namespaces/default/persistentvolumeclaims"
_PROVISIONER = "volume.kubernetes.io/storage-provisioner"
STORAGE = "storage.k8s.io/v1"


def storage_class(name, provisioner="kubernetes.io/no-provisioner", zones=()):
    allowed = [{"matchLabelExpressions": [{"key": ZONE, "values": zones}]}] if zones else []
    fields = {"volumeBindingMode": "WaitForFirstConsumer", "allowedTopologies": allowed}
    return an(STORAGE, "StorageClass", name, provisioner=provisioner, **fields)


def waiting_claim(name, class_name, size=1, **spec):
    request = {"requests": {"storage": f"{size}Gi"}}
    return claim(name, storageClassName=class_name, resources=request, **spec)


def free_volume(name, class_name, where=None, size=1, key=HOST, labels=None, **spec):
    """It is of the test's driver, and reached from the nodes whose label `key` is `where`."""
    usual = {
        "capacity": {"storage": f"{size}Gi"},
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": class_name,
        "csi": {"driver": DRIVER, "volumeHandle": name},
    }
    affinity = {"nodeAffinity": {"required": terms(key, "In", where)}} if where else {}
    made = an("v1", "PersistentVolume", name, spec=usual | affinity | spec)
    made["metadata"]["labels"] = labels or {}
    return made


def capacity(class_name, node, size, **fields):
    fields |= {"storageClassName": class_name, "nodeTopology": {"matchLabels": {HOST: node}}}
    name = f"{class_name}-{node}"
    return an(STORAGE, "CSIStorageCapacity", name, "default", capacity=f"{size}Gi", **fields)


def reports_capacity(driver=DRIVER):
    return an(STORAGE, "CSIDriver", driver, spec={"storageCapacity": True})


def attaches(node, count, driver=DRIVER):
    drivers = [{"name": driver, "nodeID": node, "allocatable": {"count": count}}]
    return an(STORAGE, "CSINode", node, spec={"drivers": drivers})


def attachment(volume, node):
    spec = {"attacher": DRIVER, "nodeName": node, "source": {"persistentVolumeName": volume}}
    return an(STORAGE, "VolumeAttachment", f"{volume}-{node}", spec=spec)


def ephemeral(class_name, **fields):
    wanted = {"spec": waiting_claim("", class_name, **fields)["spec"]}
    return {"volumes": [{"name": "scratch", "ephemeral": {"volumeClaimTemplate": wanted}}]}


def stateful_set(name, replicas, class_name, size=1, **fields):
    data = {"metadata": {"name": "data"}, "spec": waiting_claim("", class_name, size)["spec"]}
    spec = {
        "replicas": replicas,
        "podManagementPolicy": "Parallel",
        "selector": selecting(name),
        "template": template(name, **fields),
        "volumeClaimTemplates": [data],
    }
    return an("apps/v1", "StatefulSet", name, "default", spec=spec)


class Provisioner:
    """It acts only when a test says so."""

    def __init__(self, plane):
        self._plane = plane
        self._done = set()

    def asked(self, count=1):
        """Wait until the controller has handed over so many claims. Gives the node of each."""
        return eventually(lambda: len(found := self._handed_over()) == count and found)

    def provision_all(self):
        for name in self._handed_over().keys() - self._done:
            self.provision(name)

    def provision(self, name, key=HOST):
        """A volume for all the nodes that have the selected node's label `key`."""
        self._done.add(name)
        wanted = self._plane.get(f"{CLAIMS}/{name}")
        driver = wanted["metadata"]["annotations"][_PROVISIONER]
        metadata, spec = wanted["metadata"], wanted["spec"]
        node = self._plane.get(f"/api/v1/nodes/{metadata['annotations'][SELECTED_NODE]}")
        made = free_volume(
            f"pvc-{metadata['uid']}",
            spec["storageClassName"],
            node["metadata"]["labels"][key],
            key=key,
            capacity=spec["resources"]["requests"],
            csi={"driver": driver, "volumeHandle": metadata["uid"]},
            accessModes=spec["accessModes"],
            claimRef={part: metadata[part] for part in ("namespace", "name", "uid")},
        )
        self._plane.api.post("/api/v1/persistentvolumes", json=made).raise_for_status()

    def give_up(self, name):
        removal = {"metadata": {"annotations": {SELECTED_NODE: None}}}
        self._plane.patch(f"{CLAIMS}/{name}", removal).raise_for_status()

    def _handed_over(self):
        return {
            name_of(each): notes[SELECTED_NODE]
            for each in self._plane.get(CLAIMS)["items"]
            if {SELECTED_NODE, _PROVISIONER}
            <= set(notes := each["metadata"].get("annotations", ()))
            and not each["spec"].get("volumeName")
        }


def is_settled(plane):
    """Whether the controller has seen each volume, and bound each claim that names one."""
    named = (each for each in plane.get(CLAIMS)["items"] if each["spec"].get("volumeName"))
    both = (*named, *plane.get("/api/v1/persistentvolumes")["items"])
    return all(each["status"]["phase"] != "Pending" for each in both)


def volumes_of(plane):
    """The volume of each claim that has one."""
    found = {name_of(each): each["spec"].get("volumeName") for each in plane.get(CLAIMS)["items"]}
    return {name: volume for name, volume in found.items() if volume}


def clear_storage(plane):
    """All but the installation's own volumes."""
    for kind in ("storageclasses", "csidrivers", "csinodes", "volumeattachments"):
        plane.api.delete(f"/apis/{STORAGE}/{kind}")
    plane.api.delete(f"/apis/{STORAGE}/namespaces/default/csistoragecapacities")
    for path in (CLAIMS, "/api/v1/persistentvolumes"):
        for name in map(name_of, plane.get(path)["items"]):
            if not name.startswith("tidecell"):
                plane.api.delete(f"{path}/{name}")
                plane.patch(f"{path}/{name}", {"metadata": {"finalizers": None}})
