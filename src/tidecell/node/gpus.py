"""The GPUs that this process may use, and how they are connected, from NVML."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pynvml

from tidecell.specs import NodeType
from tidecell.specs.topology import Cells, Path, levels_of, mig_resource, short_model

_PRETENDED_MEMORY = 24 * 2**30
_CPU_WORDS = 32  # Of 64 bits, in a mask of CPUs.


@dataclass(slots=True)
class Gpus:
    """The GPUs of one machine, real or pretended."""

    devices: tuple[int, ...] = ()  # CUDA's number for each, counting in the order of the PCI bus.
    model: str = ""
    memory: int = 0
    levels: dict[str, Cells] = field(default_factory=dict)
    pretended: bool = False
    fault: str | None = None  # Why a driver that is installed gave no GPUs.
    uuids: tuple[str, ...] = ()  # It is empty for a card that does not answer.
    # The first card that is split or has failed. CUDA may number those after it otherwise.
    first_doubtful: int | None = None
    mig: dict[str, list[str]] = field(default_factory=dict)  # Instances, by their resource's name.


class _Card(NamedTuple):
    """What discovery reads of one card. One that has failed has none of it."""

    bus: str = ""
    uuid: str = ""
    model: str = ""
    instances: list[tuple[str, str]] | None = None
    handle: Any = None


def pretend_gpus(count: int) -> Gpus:
    return Gpus(tuple(range(count)), "fake", _PRETENDED_MEMORY, pretended=True) if count else Gpus()


def numbered_as(gpus: Gpus, uuids: tuple[str, ...], before: NodeType) -> Gpus:
    """If some cards have gone, the rest under the numbers that they had. Those get device -1."""
    if not set(gpus.uuids) - {""} < set(uuids):
        return gpus
    devices = dict(zip(gpus.uuids, gpus.devices, strict=True))
    return replace(
        gpus,
        devices=tuple(devices.get(uuid, -1) if uuid else -1 for uuid in uuids),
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


def _cards() -> list[_Card]:
    """In the order of the bus. A card that has failed keeps the place that NVML gives it."""
    cards, failed = [], list[int]()
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            bus, uuid = pynvml.nvmlDeviceGetPciInfo(handle).busId, pynvml.nvmlDeviceGetUUID(handle)
            model = short_model(pynvml.nvmlDeviceGetName(handle))
            cards.append(_Card(bus, uuid, model, _instances(handle), handle))
        except pynvml.NVMLError as error:
            # NVML also counts those that a container may not open, and CUDA does not.
            if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                failed.append(len(cards) + len(failed))
    cards.sort(key=lambda card: card.bus)
    for place in failed:
        cards.insert(place, _Card())
    return cards


def _describe() -> Gpus:
    cards, found = _cards(), Gpus()
    doubtful = (i for i, card in enumerate(cards) if not card.uuid or card.instances is not None)
    found.first_doubtful = next(doubtful, None)
    visible = _visible([card.uuid for card in cards])
    for name, uuid in (each for device in visible for each in cards[device].instances or ()):
        found.mig.setdefault(name, []).append(uuid)
    found.devices = tuple(device for device in visible if cards[device].instances is None)
    whole = [cards[device] for device in found.devices]
    found.uuids = tuple(card.uuid for card in whole)
    sound = [card for card in whole if card.uuid]
    # An instance is billed at its card's price, and counted by that card's memory.
    if known := sound or [cards[device] for device in visible if cards[device].instances][:1]:
        models = {card.model for card in known}
        found.model = models.pop() if len(models) == 1 else "mixed"
        found.memory = min(_memory(card.handle) for card in known)
    if len(sound) == len(whole):
        found.levels = _levels([card.handle for card in whole])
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


def _near_cpus(handle: Any) -> tuple[int, ...] | None:
    try:
        return tuple(pynvml.nvmlDeviceGetCpuAffinity(handle, _CPU_WORDS))
    except pynvml.NVMLError:
        return None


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

    return levels_of(path, nvlink, [*map(_near_cpus, handles)])
