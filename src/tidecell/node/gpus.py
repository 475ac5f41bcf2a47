"""The GPUs that this process may use, and how they are connected, from NVML."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pynvml

from tidecell.specs import NodeType
from tidecell.specs.topology import Cells, Path, levels_of, mig_resource, short_model

_PRETENDED_MEMORY = 24 * 2**30


@dataclass(slots=True)
class Gpus:
    """The GPUs of one machine, real or pretended."""

    devices: tuple[int, ...] = ()  # CUDA's number for each, counting in the order of the PCI bus.
    model: str = ""
    memory: int = 0
    levels: dict[str, Cells] = field(default_factory=dict)
    pretended: bool = False
    fault: str | None = None  # Why a driver that is installed gave no GPUs.
    uuids: tuple[str, ...] = ()
    mig: dict[str, list[str]] = field(default_factory=dict)  # Instances, by their resource's name.


def pretend_gpus(count: int) -> Gpus:
    return Gpus(tuple(range(count)), "fake", _PRETENDED_MEMORY, pretended=True) if count else Gpus()


def numbered_as(gpus: Gpus, uuids: tuple[str, ...], before: NodeType) -> Gpus:
    """If some cards have gone, the rest under the numbers that they had. Those get device -1."""
    if not set(gpus.uuids) < set(uuids):
        return gpus
    devices = dict(zip(gpus.uuids, gpus.devices, strict=True))
    return replace(
        gpus,
        devices=tuple(devices.get(uuid, -1) for uuid in uuids),
        uuids=uuids,
        model=before.gpu_model,
        memory=before.gpu_memory,
        levels={name: tuple(cells) for name, cells in before.groups().items()},
    )


def find_gpus() -> Gpus:
    try:
        pynvml.nvmlInit()
        try:
            return _describe()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        absent = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        return Gpus(fault=None if absent else str(error))


def _handles() -> list[Any]:
    handles = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        # NVML counts GPUs that have fallen off the bus, and those that we may not open.
        with suppress(pynvml.NVMLError):
            handles.append(pynvml.nvmlDeviceGetHandleByIndex(index))
    return sorted(handles, key=lambda handle: pynvml.nvmlDeviceGetPciInfo(handle).busId)


def _describe() -> Gpus:
    handles = _handles()
    uuids = [pynvml.nvmlDeviceGetUUID(handle) for handle in handles]
    found, whole, split = Gpus(), [], []
    for device in _visible(uuids):
        instances = _instances(handles[device])
        whole += [device] if instances is None else []
        split += [handles[device]] if instances else []
        for name, uuid in instances or ():
            found.mig.setdefault(name, []).append(uuid)
    if cards := [handles[device] for device in whole]:
        models = {short_model(pynvml.nvmlDeviceGetName(card)) for card in cards}
        found.devices, found.uuids = tuple(whole), tuple(uuids[device] for device in whole)
        found.model = models.pop() if len(models) == 1 else "mixed"
        found.memory, found.levels = min(map(_memory, cards)), _levels(cards)
    elif split:
        # An instance is billed at its card's price, and counted by that card's memory.
        found.model = short_model(pynvml.nvmlDeviceGetName(split[0]))
        found.memory = _memory(split[0])
    return found


def _instances(handle: Any) -> list[tuple[str, str]] | None:
    """Its MIG instances, as a resource's name and a UUID; None if it is one whole GPU."""
    try:
        if pynvml.nvmlDeviceGetMigMode(handle)[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            return None
    except pynvml.NVMLError:
        return None
    found = []
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(pynvml.NVMLError):  # The slot is empty.
            instance = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
            profile = pynvml.nvmlDeviceGetName(instance).rpartition("MIG ")[2]
            found.append((mig_resource(profile), pynvml.nvmlDeviceGetUUID(instance)))
    return found


def _visible(uuids: list[str]) -> tuple[int, ...]:
    """As CUDA reads CUDA_VISIBLE_DEVICES: numbers or starts of UUIDs, up to the first bad one."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return tuple(range(len(uuids)))
    devices: set[int] = set()
    for entry in map(str.strip, listed.split(",")):
        matches = [
            device
            for device, uuid in enumerate(uuids)
            if entry == str(device) or (entry.startswith("GPU-") and uuid.startswith(entry))
        ]
        if len(matches) != 1:
            break
        devices.update(matches)
    return tuple(sorted(devices))


def _memory(handle: Any) -> int:
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    except pynvml.NVMLError:
        return 0  # It shares the machine's memory, or will not say.


def _levels(handles: list[Any]) -> dict[str, Cells]:
    def path(one: int, other: int) -> int:
        # NVML's levels have the values of `Path`.
        with suppress(pynvml.NVMLError):
            return int(pynvml.nvmlDeviceGetTopologyCommonAncestor(handles[one], handles[other]))
        return Path.SYS

    def nvlink(one: int, other: int) -> bool:
        with suppress(pynvml.NVMLError):
            kind = pynvml.NVML_P2P_CAPS_INDEX_NVLINK
            status = pynvml.nvmlDeviceGetP2PStatus(handles[one], handles[other], kind)
            return bool(status == pynvml.NVML_P2P_STATUS_OK)
        return False

    return levels_of(len(handles), path, nvlink)
