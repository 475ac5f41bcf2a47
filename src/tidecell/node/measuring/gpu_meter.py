"""How busy each GPU is, who else uses it, and whether it has failed, from NVML."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import pynvml

from tidecell.messages.signals import GpuSignals

_FATAL = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)


class GpuMeter:
    """NVML is slow to open, so it stays open."""

    def __init__(self, uuids: tuple[str, ...]) -> None:
        self._handles: dict[int, Any] = {}
        with suppress(pynvml.NVMLError):
            if uuids:
                pynvml.nvmlInit()
            for gpu, uuid in enumerate(uuids):
                self._handles[gpu] = None
                with suppress(pynvml.NVMLError):
                    self._handles[gpu] = pynvml.nvmlDeviceGetHandleByUUID(uuid)

    def measure(
        self, users: Mapping[int, Collection[int]], insiders: Collection[int] = ()
    ) -> list[GpuSignals]:
        """`users` has the processes of the replicas on each GPU that has some.

        What `insiders` hold is not outside use either, on any GPU.
        """
        return [_measure(gpu, h, users.get(gpu), insiders) for gpu, h in self._handles.items()]


def _measure(
    gpu: int, handle: Any, ours: Collection[int] | None, insiders: Collection[int]
) -> GpuSignals:
    if handle is None:
        return GpuSignals(gpu, fault="it is no longer found")
    signals = GpuSignals(gpu)

    def ask(query: Callable[..., Any], *arguments: int) -> Any:
        try:
            return query(handle, *arguments)
        except pynvml.NVMLError as error:
            if error.value in _FATAL:
                signals.fault = str(error)
            return None

    if rates := ask(pynvml.nvmlDeviceGetUtilizationRates):
        signals.busy, signals.memory_busy = rates.gpu / 100, rates.memory / 100
    if memory := ask(pynvml.nvmlDeviceGetMemoryInfo):
        signals.memory_used = memory.used
    listed = list(ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or ())
    if insiders:
        computing = {each.pid for each in listed}
        drawing = ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses) or ()
        listed += [each for each in drawing if each.pid not in computing]
    held = [e.usedGpuMemory for e in listed if e.pid in (ours or ()) or e.pid in insiders]
    # In a container, or under MPS, ours are not listed and cannot be told from the rest.
    if signals.memory_used is not None and None not in held and (ours is None or held):
        signals.outside_memory = max(0, signals.memory_used - sum(held))
    rows = ask(pynvml.nvmlDeviceGetRemappedRows)
    uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    if rows and rows[3]:
        signals.fault = "it has failed to remap a row of its memory"
    # A card that remaps rows confines such an error to the process that met it.
    elif not rows and ask(pynvml.nvmlDeviceGetTotalEccErrors, *uncorrected):
        signals.fault = "it has uncorrectable memory errors"
    return signals
