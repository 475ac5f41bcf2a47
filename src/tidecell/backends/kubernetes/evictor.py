"""Taking pods off their nodes, within their disruption budgets."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from math import ceil

from tidecell.backends.chores import Chores
from tidecell.backends.kubernetes.api import MERGE_PATCH, Api, ApiError
from tidecell.backends.kubernetes.back_off import BackOff
from tidecell.backends.kubernetes.budgets import Budgets
from tidecell.backends.kubernetes.objects import Key, Pod, path_of
from tidecell.backends.kubernetes.reasons import Reporter
from tidecell.backends.kubernetes.stays import Stay, Stays
from tidecell.backends.protocol import Tell
from tidecell.messages.actions import Stop
from tidecell.messages.inputs import Cause, Exited, Spared
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.states import Outcome

_AT_ONCE = 16
_TRY_AGAIN = 2.0
_FOR_ANOTHER = (Outcome.PREEMPTED, Outcome.SHRUNK)

_log = logging.getLogger(__name__)


class Evictor:
    def __init__(
        self,
        api: Api,
        stays: Stays,
        budgets: Budgets,
        reporter: Reporter,
        chores: Chores,
        tell: Tell,
    ) -> None:
        # Given a victim and its pods by attempt, whether something else takes its eviction back.
        self.is_spared: Callable[[WorkloadRecord, dict[str, Pod]], bool] = lambda *_: False
        self._api = api
        self._stays = stays
        self._budgets = budgets
        self._reporter = reporter
        self._chores = chores
        self._tell = tell
        self._gathering: dict[int, dict[Stay, float]] = {}
        self._removing: set[str] = set()
        self._requests = asyncio.Semaphore(_AT_ONCE)

    def stop(self, stop: Stop) -> None:
        if not (stay := self._stays.by_attempt.get(stop.attempt)):
            self._tell(Exited(stop.attempt, Cause.STOPPED, None))
            return
        stay.is_stopping, workload = True, stay.record.id
        if not self._gathering:
            self._chores.start(self._stop_gathered())
        self._gathering.setdefault(workload, {})[stay] = stop.grace

    def evict(self, pod: Pod, why: str) -> None:
        """One try. To the core it will look as if someone had deleted it."""
        if pod.uid not in self._removing:
            self._removing.add(pod.uid)
            task = self._chores.start(self._evict(pod, why))
            task.add_done_callback(lambda _: self._removing.discard(pod.uid))

    def clear_away(self, stay: Stay, is_lost: bool) -> None:
        self._chores.start(self._clear_away(stay, is_lost))

    def delete(self, pod: Pod) -> None:
        self._chores.start(self._delete(pod.key, pod.uid))

    async def _stop_gathered(self) -> None:
        """A batch's stops are looked at together, since a budget may allow only part of a plan."""
        gathered, self._gathering = self._gathering, {}
        plans: dict[object, dict[int, list[Pod]]] = {}  # By claimant.
        for workload, graces in list(gathered.items()):
            record, pods = next(iter(graces)).record, self._victims_among(graces)
            if len(pods) == len(graces) and self.is_spared(record, pods):
                del gathered[workload]
            elif pods and record.reason and (claimant := record.reason.facts.get("claimant")):
                plans.setdefault(claimant, {})[workload] = list(pods.values())
        for its, victims in plans.items():
            budget = self._budgets.futile(its, victims, time.monotonic())
            for workload in victims if budget else ():
                graces = gathered.pop(workload)
                self._tell(Spared(tuple(stay.attempt for stay in graces), budget))
                self._chores.start(self._stop_unless_spared(graces))
        for workload, graces in gathered.items():
            self._chores.start(self._stop_all(workload, graces))

    def _victims_among(self, stays: Iterable[Stay]) -> dict[str, Pod]:
        """By attempt, the pods that still run and are to make way for other work."""
        found = ((s, self._stays.pod_of(s)) for s in stays if s.replica.outcome in _FOR_ANOTHER)
        return {s.attempt: pod for s, pod in found if pod and pod.is_live and pod.spec.node_name}

    async def _stop_all(self, workload: int, graces: dict[Stay, float]) -> None:
        if sending := {stay.sending for stay in graces if stay.sending}:
            await asyncio.wait(sending)
        for stay in list(graces):
            self._stays.review(stay)
            if stay.exit or not (stay.sent_at or self._stays.is_there(stay)):
                self._stays.end(stay, (Cause.STOPPED, None, ""))
                del graces[stay]
        if not graces:
            return
        # One first, so that a refusal can leave the gang whole.
        first = next(iter(graces))
        if await self._stop(first, graces[first]):
            del graces[first]
        elif first.replica.outcome in _FOR_ANOTHER and (pod := self._stays.pod_of(first)):
            budget = self._budgets.refused(workload, pod, time.monotonic())
            self._tell(Spared(tuple(stay.attempt for stay in graces), budget))
            await self._stop_unless_spared(graces)
            return
        await asyncio.gather(*(self._keep_stopping(stay, grace) for stay, grace in graces.items()))

    async def _stop_unless_spared(self, graces: dict[Stay, float]) -> None:
        """The core cannot always take an eviction back."""
        await asyncio.sleep(_TRY_AGAIN)
        await asyncio.gather(*(self._keep_stopping(stay, grace) for stay, grace in graces.items()))

    async def _keep_stopping(self, stay: Stay, grace: float) -> None:
        back_off = BackOff()
        while stay.is_stopping and not stay.exit and not await self._stop(stay, grace):
            await asyncio.sleep(max(_TRY_AGAIN, back_off.failed(time.monotonic())))
            if not self._stays.is_open(stay):
                return  # Its node was lost. If that returns, the pod is a guest anew.

    async def _stop(self, stay: Stay, grace: float) -> bool:
        is_victim = stay.replica.outcome in _FOR_ANOTHER
        gently = is_victim or bool(stay.record.guest)
        # With no grace at all, the pod would be forgotten before its processes had gone.
        if not await self._remove(stay.key, stay.uid, max(1, ceil(grace)), gently):
            return False
        if gently and stay.record.reason:
            kind = "Preempted" if is_victim else "Evicted"
            self._reporter.tell(stay.key, stay.uid, kind, f"{stay.record.reason}")
        return True

    async def _evict(self, pod: Pod, why: str) -> None:
        if await self._remove(pod.key, pod.uid, None, gently=True):
            self._reporter.tell(pod.key, pod.uid, "Evicted", why)

    async def _delete(self, key: Key, uid: str) -> None:
        await self._remove(key, uid, None, gently=False)

    async def _clear_away(self, stay: Stay, is_lost: bool) -> None:
        if stay.sending:
            await asyncio.wait([stay.sending])
        pod = self._stays.pod_of(stay)
        owner = pod.controller if pod else None
        if not stay.record.guest:
            if pod.metadata.deletion_timestamp is None if pod else stay.sent_at and not stay.uid:
                await self._delete(stay.key, stay.uid)
        elif is_lost and pod and pod.holds_a_node and owner and owner.kind == "Job":
            # No kubelet will say that it has ended, and a Job may wait for that to replace it.
            await self._write_off(pod)

    async def _write_off(self, pod: Pod) -> None:
        back_off = BackOff()
        while not await self._remove(pod.key, pod.uid, None, gently=True):
            await asyncio.sleep(max(_TRY_AGAIN, back_off.failed(time.monotonic())))
            if self._stays.at(pod.key):
                return  # Its node has returned.
        failed = {"metadata": {"uid": pod.uid}, "status": {"phase": "Failed"}}
        with suppress(ApiError):
            await self._api.insist("PATCH", path_of(pod.key, "status"), failed, MERGE_PATCH)

    async def _remove(self, key: Key, uid: str, grace: int | None, gently: bool) -> bool:
        """Whether it is on its way out, or gone."""
        options = {"gracePeriodSeconds": grace, "preconditions": {"uid": uid or None}}
        head = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": key[1]}}
        try:
            async with self._requests:
                if gently:
                    eviction = head | {"deleteOptions": options}
                    await self._api.insist("POST", path_of(key, "eviction"), eviction)
                else:
                    await self._api.insist("DELETE", path_of(key), options)
        except ApiError as error:
            is_gone = error.code == 404 or (error.code == 409 and "UID" in str(error))
            if not is_gone and error.code != 429:
                _log.warning("cannot remove the pod %s: %s", "/".join(key), error)
            return is_gone
        return True
