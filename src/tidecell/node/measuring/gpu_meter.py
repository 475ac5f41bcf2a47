"""How busy each GPU is, who else uses it, and whether it has failed, from NVML."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import pynvml

from tidecell.messages.signals import GpuSignals

_FATAL = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_WILL_NOT_SAY = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
)
_MUTE_SAMPLES = 3  # In a row with only errors, after which a card counts as broken.
# By NVIDIA's catalogue these need a reset or a reboot. Most others are a program's own fault.
_FATAL_XIDS = {46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158}
_MOST_EVENTS = 1000  # In one sample.
# NVML_FI_DEV_GET_GPU_RECOVERY_ACTION and its values, of which older bindings lack the names.
_RECOVERY_ACTION, _DRAIN_AND_RESET = 230, 4
_RECOVERIES = {
    1: "a reset",
    2: "a reboot",
    3: "an end to its peer-to-peer traffic",
    _DRAIN_AND_RESET: "a reset once its work has ended",
    6: "a reset of its bus",
    7: "a reboot",
}


class GpuMeter:
    """NVML is slow to open, so it stays open while every card is in service.

    An open NVML prevents a reset. So while any card is set aside, it is open only during a sample.
    Without `sees_all`, as in a container, NVML may not list other processes.
    """

    def __init__(self, uuids: tuple[str, ...], sees_all: bool = True) -> None:
        self._uuids, self._sees_all = uuids, sees_all
        self._handles: dict[int, Any] | None = None
        self._events: Any = None
        self._xids: dict[int, int] = {}  # Each is reported until its card is set aside.
        self._mute = Counter[int]()

    def measure(
        self,
        users: Mapping[int, Collection[int]],
        insiders: Collection[int] = (),
        set_aside: Collection[int] = (),
    ) -> list[GpuSignals]:
        """`users` has the processes of the replicas on each GPU that has some.

        What `insiders` hold is not outside use either, on any GPU.
        """
        if self._uuids and self._handles is None:
            with suppress(pynvml.NVMLError):
                self._open()
        if self._handles is None:
            return []
        self._read_xids(self._handles)
        found = []
        for gpu in range(len(self._uuids)):
            signals = GpuSignals(gpu, fault="it is no longer found")
            if handle := self._handles.get(gpu):
                card = _Card(gpu, handle)
                card.read_use()
                card.read_outsiders(users.get(gpu), insiders, self._sees_all)
                card.read_faults(self._xids.get(gpu))
                self._mute[gpu] = self._mute[gpu] + 1 if card.error and not card.answers else 0
                signals = card.signals
                if self._mute[gpu] >= _MUTE_SAMPLES and not signals.fault:
                    signals.fault = f"it answers only with errors: {card.error}"
            if gpu in set_aside or not signals.fault:
                self._xids.pop(gpu, None)
            found.append(signals)
        if set_aside or any(each.fault for each in found):
            self._close()
        return found

    def _open(self) -> None:
        pynvml.nvmlInit()
        self._handles = {}
        with suppress(pynvml.NVMLError):
            self._events = pynvml.nvmlEventSetCreate()
        for gpu, uuid in enumerate(self._uuids):
            with suppress(pynvml.NVMLError):
                handle = self._handles[gpu] = pynvml.nvmlDeviceGetHandleByUUID(uuid)
                if self._events:
                    kind = pynvml.nvmlEventTypeXidCriticalError
                    pynvml.nvmlDeviceRegisterEvents(handle, kind, self._events)

    def _close(self) -> None:
        events, self._events, self._handles = self._events, None, None
        with suppress(pynvml.NVMLError):
            if events:
                pynvml.nvmlEventSetFree(events)
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()

    def _read_xids(self, handles: dict[int, Any]) -> None:
        with suppress(pynvml.NVMLError):  # A timeout says that there are no more.
            for _ in range(_MOST_EVENTS if self._events else 0):
                event = pynvml.nvmlEventSetWait(self._events, 0)
                if event.eventData in _FATAL_XIDS:
                    # A card that has fallen off the bus tells no UUID, so handles are compared.
                    hit = (gpu for gpu, h in handles.items() if bytes(h) == bytes(event.device))
                    self._xids |= dict.fromkeys(hit, event.eventData)


class _Card:
    """One sample of one card, as it is taken."""

    def __init__(self, gpu: int, handle: Any) -> None:
        self.signals = GpuSignals(gpu)
        self.answers, self.error = 0, ""
        self._handle = handle

    def read_use(self) -> None:
        if rates := self._ask(pynvml.nvmlDeviceGetUtilizationRates):
            self.signals.busy, self.signals.memory_busy = rates.gpu / 100, rates.memory / 100
        if memory := self._ask(pynvml.nvmlDeviceGetMemoryInfo):
            self.signals.memory_used = memory.used

    def read_outsiders(
        self, ours: Collection[int] | None, insiders: Collection[int], sees_all: bool
    ) -> None:
        computing = self._ask(pynvml.nvmlDeviceGetComputeRunningProcesses)
        drawing = self._ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses) or ()
        sharing = self._ask(pynvml.nvmlDeviceGetMPSComputeRunningProcesses) or ()
        listed = {each.pid: each.usedGpuMemory for each in (*sharing, *drawing, *(computing or ()))}
        own = [listed.pop(pid) for pid in list(listed) if pid in (ours or ()) or pid in insiders]
        if ours is not None and not own:
            return  # Ours may be listed under other ids, and cannot be told from the rest.
        is_whole = sees_all and computing is not None and None not in listed.values()
        # Where a card's memory is a NUMA node, as on GH200, the kernel's page cache is in `used`.
        if is_whole or self._ask(pynvml.nvmlDeviceGetNumaNodeId) is not None:
            self.signals.outside_memory = sum(filter(None, listed.values()))
        elif self.signals.memory_used is not None and None not in own:
            self.signals.outside_memory = max(0, self.signals.memory_used - sum(own))

    def read_faults(self, xid: int | None) -> None:
        signals, action = self.signals, self._recovery_action()
        rows = self._ask(pynvml.nvmlDeviceGetRemappedRows)
        uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        if rows and rows[3]:
            signals.fault = "it has failed to remap a row of its memory"
        # A card that remaps rows confines such an error to the process that met it.
        elif not rows and self._ask(pynvml.nvmlDeviceGetTotalEccErrors, *uncorrected):
            signals.fault = "it has uncorrectable memory errors"
        elif action in _RECOVERIES and not signals.fault:
            signals.fault = f"its driver asks for {_RECOVERIES[action]}"
            signals.fault += f", after Xid {xid}" if xid else ""
            signals.work_may_finish = action == _DRAIN_AND_RESET
        elif xid and action is None:
            signals.fault = f"it had Xid {xid}, which needs a reset or a reboot"

    def _recovery_action(self) -> int | None:
        """The driver's own verdict, which older ones lack."""
        with suppress(pynvml.NVMLError):
            field = pynvml.nvmlDeviceGetFieldValues(self._handle, [_RECOVERY_ACTION])[0]
            return None if field.nvmlReturn else int(field.value.uiVal)
        return None

    def _ask(self, query: Callable[..., Any], *arguments: int) -> Any:
        try:
            answer = query(self._handle, *arguments)
        except pynvml.NVMLError as error:
            if error.value in _FATAL:
                self.signals.fault = str(error)
            if error.value not in _WILL_NOT_SAY:
                self.error = str(error)
            return None
        except pynvml.NVMLLibraryMismatchError:
            return None  # The driver is older than this query.
        self.answers += 1
        return answer
