"""Taking pods off their nodes, within their disruption budgets."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from math import ceil

from tidecell.backends.kubernetes.client.api import MERGE_PATCH, Api, ApiError
from tidecell.backends.kubernetes.client.back_off import BackOff
from tidecell.backends.kubernetes.client.objects import Key, Pod, path_of
from tidecell.backends.kubernetes.events import Reporter
from tidecell.backends.kubernetes.placement.disruption_budgets import Budgets
from tidecell.backends.kubernetes.pods.attempts import Attempts, TrackedAttempt
from tidecell.backends.protocol import Tell
from tidecell.backends.tasks import Tasks
from tidecell.messages.actions import Stop
from tidecell.messages.inputs import Cause, Exited, Spared
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.states import Outcome

_AT_ONCE = 16
_TRY_AGAIN = 2.0
_FOR_ANOTHER = (Outcome.PREEMPTED, Outcome.SHRUNK)

_log = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class Evictor:
    """Carries out the core's stops, by evicting or deleting pods."""

    _api: Api
    _attempts: Attempts
    _budgets: Budgets
    _reporter: Reporter
    _tasks: Tasks
    _tell: Tell

    def __post_init__(self) -> None:
        # Given a victim and its pods by attempt, whether something else takes its eviction back.
        self.is_spared: Callable[[WorkloadRecord, dict[str, Pod]], bool] = lambda *_: False
        self._gathering: dict[int, dict[TrackedAttempt, float]] = {}
        self._removing: set[str] = set()
        self._requests = asyncio.Semaphore(_AT_ONCE)

    def stop(self, stop: Stop) -> None:
        if not (tracked := self._attempts.by_attempt.get(stop.attempt)):
            self._tell(Exited(stop.attempt, Cause.STOPPED, None))
            return
        tracked.is_stopping, workload = True, tracked.record.id
        if not self._gathering:
            self._tasks.start(self._stop_gathered())
        self._gathering.setdefault(workload, {})[tracked] = stop.grace

    def evict(self, pod: Pod, why: str) -> None:
        """One try. To the core it will look as if someone had deleted it."""
        if pod.uid not in self._removing:
            self._removing.add(pod.uid)
            task = self._tasks.start(self._evict(pod, why))
            task.add_done_callback(lambda _: self._removing.discard(pod.uid))

    def clear_away(self, tracked: TrackedAttempt, is_lost: bool) -> None:
        self._tasks.start(self._clear_away(tracked, is_lost))

    def delete(self, pod: Pod) -> None:
        self._tasks.start(self._delete(pod.key, pod.uid))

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
                self._tell(Spared(tuple(tracked.attempt for tracked in graces), budget))
                self._tasks.start(self._stop_unless_spared(graces))
        for workload, graces in gathered.items():
            self._tasks.start(self._stop_all(workload, graces))

    def _victims_among(self, attempts: Iterable[TrackedAttempt]) -> dict[str, Pod]:
        """By attempt, the pods that still run and are to make way for other work."""
        found = (
            (s, self._attempts.pod_of(s)) for s in attempts if s.replica.outcome in _FOR_ANOTHER
        )
        return {s.attempt: pod for s, pod in found if pod and pod.is_live and pod.spec.node_name}

    async def _stop_all(self, workload: int, graces: dict[TrackedAttempt, float]) -> None:
        if sending := {tracked.sending for tracked in graces if tracked.sending}:
            await asyncio.wait(sending)
        for tracked in list(graces):
            self._attempts.review(tracked)
            if tracked.exit or not (tracked.sent_at or self._attempts.is_there(tracked)):
                self._attempts.end(tracked, (Cause.STOPPED, None, ""))
                del graces[tracked]
        if not graces:
            return
        # One first, so that a refusal can leave the gang whole.
        first = next(iter(graces))
        if await self._stop(first, graces[first]):
            del graces[first]
        elif first.replica.outcome in _FOR_ANOTHER and (pod := self._attempts.pod_of(first)):
            budget = self._budgets.refused(workload, pod, time.monotonic())
            self._tell(Spared(tuple(tracked.attempt for tracked in graces), budget))
            await self._stop_unless_spared(graces)
            return
        await asyncio.gather(
            *(self._keep_stopping(tracked, grace) for tracked, grace in graces.items())
        )

    async def _stop_unless_spared(self, graces: dict[TrackedAttempt, float]) -> None:
        """The core cannot always take an eviction back."""
        await asyncio.sleep(_TRY_AGAIN)
        await asyncio.gather(
            *(self._keep_stopping(tracked, grace) for tracked, grace in graces.items())
        )

    async def _keep_stopping(self, tracked: TrackedAttempt, grace: float) -> None:
        back_off = BackOff()
        while tracked.is_stopping and not tracked.exit and not await self._stop(tracked, grace):
            await asyncio.sleep(max(_TRY_AGAIN, back_off.failed(time.monotonic())))
            if not self._attempts.is_open(tracked):
                return  # Its node was lost. If that returns, the pod is a guest anew.

    async def _stop(self, tracked: TrackedAttempt, grace: float) -> bool:
        is_victim = tracked.replica.outcome in _FOR_ANOTHER
        gently = is_victim or bool(tracked.record.guest)
        # With no grace at all, the pod would be forgotten before its processes had gone.
        if not await self._remove(tracked.key, tracked.uid, max(1, ceil(grace)), gently):
            return False
        if gently and tracked.record.reason:
            kind = "Preempted" if is_victim else "Evicted"
            self._reporter.tell(tracked.key, tracked.uid, kind, f"{tracked.record.reason}")
        return True

    async def _evict(self, pod: Pod, why: str) -> None:
        if await self._remove(pod.key, pod.uid, None, gently=True):
            self._reporter.tell(pod.key, pod.uid, "Evicted", why)

    async def _delete(self, key: Key, uid: str) -> None:
        await self._remove(key, uid, None, gently=False)

    async def _clear_away(self, tracked: TrackedAttempt, is_lost: bool) -> None:
        if tracked.sending:
            await asyncio.wait([tracked.sending])
        pod = self._attempts.pod_of(tracked)
        owner = pod.controller if pod else None
        if not tracked.record.guest:
            if (
                pod.metadata.deletion_timestamp is None
                if pod
                else tracked.sent_at and not tracked.uid
            ):
                await self._delete(tracked.key, tracked.uid)
        elif is_lost and pod and pod.holds_a_node and owner and owner.kind == "Job":
            # No kubelet will say that it has ended, and a Job may wait for that to replace it.
            await self._write_off(pod)

    async def _write_off(self, pod: Pod) -> None:
        back_off = BackOff()
        while not await self._remove(pod.key, pod.uid, None, gently=True):
            await asyncio.sleep(max(_TRY_AGAIN, back_off.failed(time.monotonic())))
            if self._attempts.at(pod.key):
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
