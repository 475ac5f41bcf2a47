"""The volumes of a pod that bear on where it may run."""

from collections.abc import Iterator
from typing import NamedTuple

from tidecell.backends.kubernetes.client.objects import Key, Pod, PodVolume
from tidecell.backends.kubernetes.volumes.objects import EBS_DRIVER, GCE_DRIVER


class Disk(NamedTuple):
    """A disk that a pod names itself, with no claim. Only readers may share one on a node."""

    name: str
    is_shareable: bool
    driver: str = ""


class Mounts(NamedTuple):
    """A pod's claims and disks. It is false if there are none."""

    claims: tuple[Key, ...] = ()
    disks: tuple[Disk, ...] = ()
    ephemeral: tuple[Key, ...] = ()  # Those of the claims that must belong to `owner`.
    owner: str = ""  # The pod's uid, if any claim is ephemeral.
    gang_size: int = 1  # Set only where a node constraint is worked out for a gang.

    def __bool__(self) -> bool:
        return bool(self.claims or self.disks)


NO_MOUNTS = Mounts()


def mounts_of(pod: Pod) -> Mounts:
    if not (volumes := pod.spec.volumes):
        return NO_MOUNTS
    namespace, name = pod.key
    sources = (each.persistent_volume_claim for each in volumes)
    named = [(namespace, each.claim_name) for each in sources if each]
    own = [(namespace, f"{name}-{each.name}") for each in volumes if each.ephemeral is not None]
    disks = tuple(disk for each in volumes for disk in _disks_in(each))
    return Mounts(tuple(dict.fromkeys(named + own)), disks, tuple(own), pod.uid if own else "")


def _disks_in(volume: PodVolume) -> Iterator[Disk]:
    if disk := volume.aws_elastic_block_store:
        yield Disk(f"EBS volume {disk.volume_id}", False, EBS_DRIVER)
    if disk := volume.gce_persistent_disk:
        yield Disk(f"GCE disk {disk.pd_name}", disk.read_only, GCE_DRIVER)
    if disk := volume.iscsi:
        yield Disk(f"iSCSI target {disk.iqn}", disk.read_only)
    if disk := volume.rbd:
        # Two images of one name are the same if their clusters have a monitor in common.
        for monitor in disk.monitors:
            yield Disk(f"RBD image {disk.pool}/{disk.image} at {monitor}", disk.read_only)
