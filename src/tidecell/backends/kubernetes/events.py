"""Saying, where `kubectl describe pod` shows it, why a pod waits or was evicted."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from tidecell.backends.kubernetes.audience import told_in
from tidecell.backends.kubernetes.client.api import MERGE_PATCH, Api, ApiError, UnreachableError
from tidecell.backends.kubernetes.client.objects import Key, Pod, path_of, timestamp
from tidecell.backends.kubernetes.cluster.autoscalers import (
    UNSCHEDULABLE,
    Allowance,
    condition_reason,
    lacks_hardware,
)
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.external.register import Register
from tidecell.backends.kubernetes.vocabulary import SCHEDULER
from tidecell.backends.protocol import CoreHandle
from tidecell.messages.inputs import NodeConstraint
from tidecell.messages.reasons import Reason
from tidecell.specs import Job

_EVERY = 0.5  # A pod that waits less is told nothing.
_TIME_TO_EXPLAIN = 0.05  # In each round, since scheduling waits meanwhile.
_CHECK_AFTER, _LONGEST_PAUSE = 2.0, 60.0
_REPEAT_AFTER = 1800.0  # Events are kept for an hour.
_BETWEEN_WRITES = 0.01
_LONGEST_MESSAGE = 1000
_MOST_EVENTS = 10_000


@dataclass(slots=True)
class _Wait:
    subject: Reason | int
    due: float
    pause: float = _EVERY
    code: str = ""  # Of its last event.
    told_at: float = -inf
    reason: Reason | None = None
    job: Job | None = None  # One object for all the pods of a gang.
    usage: dict[str, int] | None = None  # What that would count against a limit.
    lacks_hardware: bool = False
    over_limit: Reason | None = None  # Why more hardware would be of no use to it.
    asks: bool = False  # For nodes.
    nominee: str = ""  # The node that it is nominated for.
    was_nominated: bool = False


class _Status(NamedTuple):
    reason: str
    message: str
    nominee: str


class Reporter:
    """Build it inside the event loop. It writes one thing at a time, to hold up no binding."""

    def __init__(self, api: Api, cache: ClusterCache) -> None:
        self.due = inf
        self._api = api
        self._cache = cache
        self._waits: dict[str, _Wait] = {}
        self._events: dict[tuple[Key, str, str], str] = {}
        self._statuses: dict[tuple[Key, str], _Status | None] = {}  # None ends a nomination.
        self._configuration = cache.configuration
        self._news = asyncio.Event()

    def tell(self, key: Key, uid: str, kind: str, message: str) -> None:
        if len(self._events) < _MOST_EVENTS:
            self._events[key, uid, kind] = self._told(key, message)
            self._news.set()

    def bound(self, key: Key, uid: str, node: str) -> None:
        """Lest its last event say that it waits, or its status that it is nominated."""
        self._events.pop((key, uid, "FailedScheduling"), None)
        pod, wait = self._cache.pod(key, uid), self._waits.get(uid)
        if (wait and wait.code) or (pod and _shown_by(pod).message):
            self.tell(key, uid, "Scheduled", f"it was bound to {node}")
        if (wait and wait.was_nominated) or (pod and pod.status.nominated_node_name):
            self._statuses[key, uid] = None
            self._news.set()

    def explain(
        self,
        register: Register,
        core: CoreHandle,
        node_constraints_of: Callable[[int], list[NodeConstraint]],
        suits: Callable[[Pod], bool],
    ) -> None:
        waits = register.waits
        if waits and self.due == inf:
            self.due = core.steady
        if core.steady < self.due:
            return
        self.due = core.steady + _EVERY if waits else inf
        self._follow(register, core)
        found: dict[int, Reason] = {}
        stop_at, explained = time.monotonic() + _TIME_TO_EXPLAIN, set[str]()
        due = sorted((w.due, uid) for uid, w in self._waits.items() if w.due <= core.steady)
        for _, uid in due:
            wait, pod = self._waits[uid], self._cache.pod(waits[uid][0], uid)
            if isinstance(wait.subject, int) and wait.subject not in found:
                if time.monotonic() > stop_at:
                    continue
                constraints = node_constraints_of(wait.subject)
                found[wait.subject] = self._reason(wait.subject, core, constraints)
            wait.reason = found[wait.subject] if isinstance(wait.subject, int) else wait.subject
            wait.lacks_hardware = bool(pod and lacks_hardware(wait.reason, pod, wait.job, suits))
            explained.add(uid)
        for uid in explained | self._ration(core):
            self._say(waits[uid][0], uid, self._waits[uid], core.steady)

    def _follow(self, register: Register, core: CoreHandle) -> None:
        """Look again soon at each wait that has changed, and at all if the cluster has."""
        known, self._waits = self._waits, {}
        is_same = self._configuration is core.configuration
        self._configuration = core.configuration
        for uid, (_, subject) in register.waits.items():
            wait = self._waits[uid] = known.get(uid) or _Wait(subject, core.steady + _EVERY)
            wait.job, nominee = register.jobs.get(uid), register.nominees.get(uid, "")
            if (wait.reason and not is_same) or (wait.subject, wait.nominee) != (subject, nominee):
                wait.subject, wait.nominee, wait.usage = subject, nominee, None
                wait.due, wait.pause = min(wait.due, core.steady), _EVERY

    def _ration(self, core: CoreHandle) -> set[str]:
        """Let only as many ask for nodes as their limits could run. Returns those that change."""
        allowance, changed = Allowance(core), set[str]()
        gangs: dict[int, list[tuple[str, _Wait]]] = {}
        for uid, wait in self._waits.items():
            if allowance and wait.job and wait.lacks_hardware:
                gangs.setdefault(id(wait.job), []).append((uid, wait))
            elif wait.over_limit:
                wait.over_limit = None
                changed.add(uid)
        # Those that ask already come first, or nodes would be bought for both.
        for gang in sorted(gangs.values(), key=lambda gang: not gang[0][1].asks):
            first = gang[0][1]
            assert first.job
            first.usage = first.usage or core.usage_of(first.job)
            over = allowance.take(first.job.tenant, first.usage)
            for uid, wait in gang:
                if bool(over) != bool(wait.over_limit):
                    changed.add(uid)
                wait.over_limit = over
        return changed

    async def run(self) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            while self._events or self._statuses:
                for write in (self._write_event, self._write_status):
                    with suppress(ApiError, UnreachableError):
                        await write()
                await asyncio.sleep(_BETWEEN_WRITES)

    def _reason(self, workload: int, core: CoreHandle, constraints: list[NodeConstraint]) -> Reason:
        nodes = len(core.configuration.nodes)
        if closed := next((each for each in constraints if len(each.barred) >= nodes), None):
            return Reason("no_node", f"no node suits it: {closed.why}")
        reason = core.reason(workload)
        unsaid = {each.why for each in constraints if each.why not in reason.message}
        return Reason(reason.code, ". But ".join([f"{reason}".rstrip("."), *sorted(unsaid)]))

    def _say(self, key: Key, uid: str, wait: _Wait, now: float) -> None:
        reason, pod = wait.over_limit or wait.reason, self._cache.pod(key, uid)
        assert reason
        wait.asks = wait.lacks_hardware and not wait.over_limit
        wait.was_nominated |= bool(wait.nominee)
        # Cluster Autoscaler keeps a nominee's room for it only if it is also unschedulable.
        why = UNSCHEDULABLE if wait.asks or wait.nominee else condition_reason(reason)
        status = _Status(why, self._told(key, f"{reason}"), wait.nominee)
        shown = _shown_by(pod) if pod else status
        if shown != status:
            self._statuses[key, uid] = status
            self._news.set()
        # A write may fail, and autoscalers act on what stays, so that is soon checked.
        is_settled = (shown.reason, shown.nominee) == (why, wait.nominee)
        wait.pause = min(_LONGEST_PAUSE if is_settled else _CHECK_AFTER, 2 * wait.pause)
        wait.due = now + wait.pause
        if reason.code != wait.code or now > wait.told_at + _REPEAT_AFTER:
            wait.code, wait.told_at = reason.code, now
            self.tell(key, uid, "FailedScheduling", status.message)

    def _told(self, key: Key, text: str) -> str:
        return told_in(key[0], text, self._cache.tenancy)[:_LONGEST_MESSAGE]

    async def _write_event(self) -> None:
        if not self._events:
            return
        (namespace, name), uid, kind = first = next(iter(self._events))
        about = {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name}
        now = timestamp(time.time())
        event = {
            "metadata": {"generateName": f"{name[:200].rstrip('.-')}-"},
            "involvedObject": about | {"uid": uid},
            "reason": kind,
            "message": self._events.pop(first),
            "type": "Warning" if kind == "FailedScheduling" else "Normal",
            "source": {"component": SCHEDULER},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        await self._api.ask("POST", f"/api/v1/namespaces/{namespace}/events", event)

    async def _write_status(self) -> None:
        if not self._statuses:
            return
        key, uid = first = next(iter(self._statuses))
        status, pod = self._statuses.pop(first), self._cache.pod(key, uid)
        patch: dict[str, object]
        if pod and not status:
            patch = {"metadata": {"uid": uid}, "status": {"nominatedNodeName": None}}
        elif pod and status and not pod.spec.node_name:
            condition = {"type": "PodScheduled", "status": "False", "reason": status.reason}
            condition["message"] = status.message
            if not _shown_by(pod).message:
                condition["lastTransitionTime"] = timestamp(time.time())
            # With its version, so that a binding that has overtaken this is not written over.
            patch = {
                "metadata": {"resourceVersion": pod.metadata.resource_version},
                "status": {"conditions": [condition], "nominatedNodeName": status.nominee or None},
            }
        else:
            return
        await self._api.ask("PATCH", path_of(key, "status"), patch, kind=MERGE_PATCH)


def _shown_by(pod: Pod) -> _Status:
    own = next((each for each in pod.status.conditions if each.type == "PodScheduled"), None)
    reason, message = (own.reason, own.message) if own else ("", "")
    return _Status(reason, message, pod.status.nominated_node_name)
