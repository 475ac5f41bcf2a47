"""Saying, where `kubectl describe pod` shows it, why a pod waits or was evicted."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import inf

from tidecell.backends.kubernetes.api import MERGE_PATCH, Api, ApiError, UnreachableError
from tidecell.backends.kubernetes.audience import told_in
from tidecell.backends.kubernetes.objects import Key, Pod, path_of, timestamp
from tidecell.backends.kubernetes.view import View
from tidecell.backends.kubernetes.vocabulary import SCHEDULER
from tidecell.backends.protocol import Books
from tidecell.messages.inputs import Fence
from tidecell.messages.reasons import Reason

_EVERY = 0.5  # A pod that waits less is told nothing.
_TIME_TO_EXPLAIN = 0.05  # In each round, since scheduling waits meanwhile.
_LONGEST_PAUSE = 60.0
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


class Reporter:
    """Build it inside the event loop. It writes one thing at a time, to hold up no binding."""

    def __init__(self, api: Api, view: View) -> None:
        self.due = inf
        self._api = api
        self._view = view
        self._waits: dict[str, _Wait] = {}
        self._events: dict[tuple[Key, str, str], str] = {}
        self._conditions: dict[tuple[Key, str], str] = {}
        self._news = asyncio.Event()

    def tell(self, key: Key, uid: str, kind: str, message: str) -> None:
        if len(self._events) < _MOST_EVENTS:
            self._events[key, uid, kind] = self._told(key, message)
            self._news.set()

    def bound(self, key: Key, uid: str, node: str) -> None:
        """Lest its last event say that it waits."""
        self._events.pop((key, uid, "FailedScheduling"), None)
        pod = self._view.pod(key, uid)
        if (uid in self._waits and self._waits[uid].code) or (pod and _said_of(pod)):
            self.tell(key, uid, "Scheduled", f"it was bound to {node}")

    def explain(
        self,
        waits: Mapping[str, tuple[Key, Reason | int]],
        books: Books,
        fences_of: Callable[[int], list[Fence]],
    ) -> None:
        if waits and self.due == inf:
            self.due = books.steady
        if books.steady < self.due:
            return
        self.due = books.steady + _EVERY if waits else inf
        known, self._waits, stop_at = self._waits, {}, time.monotonic() + _TIME_TO_EXPLAIN
        for uid, (_, subject) in waits.items():
            wait = self._waits[uid] = known.get(uid) or _Wait(subject, books.steady + _EVERY)
            if wait.subject != subject:
                wait.subject, wait.due, wait.pause = subject, min(wait.due, self.due), _EVERY
        found: dict[int, Reason] = {}
        for _, uid in sorted(
            (w.due, uid) for uid, w in self._waits.items() if w.due <= books.steady
        ):
            wait = self._waits[uid]
            if isinstance(wait.subject, int) and wait.subject not in found:
                if time.monotonic() > stop_at:
                    continue
                found[wait.subject] = self._reason(wait.subject, books, fences_of(wait.subject))
            reason = found[wait.subject] if isinstance(wait.subject, int) else wait.subject
            self._say(waits[uid][0], uid, wait, reason, books.steady)

    async def run(self) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            while self._events or self._conditions:
                for write in (self._write_event, self._write_condition):
                    with suppress(ApiError, UnreachableError):
                        await write()
                await asyncio.sleep(_BETWEEN_WRITES)

    def _reason(self, workload: int, books: Books, fences: list[Fence]) -> Reason:
        nodes = len(books.configuration.nodes)
        if closed := next((each for each in fences if len(each.barred) >= nodes), None):
            return Reason("no_node", f"no node suits it: {closed.why}")
        reason = books.reason(workload)
        unsaid = {each.why for each in fences if each.why not in reason.message}
        return Reason(reason.code, ". But ".join([f"{reason}".rstrip("."), *sorted(unsaid)]))

    def _say(self, key: Key, uid: str, wait: _Wait, reason: Reason, now: float) -> None:
        wait.pause = min(_LONGEST_PAUSE, 2 * wait.pause)
        wait.due, pod = now + wait.pause, self._view.pod(key, uid)
        message = self._told(key, f"{reason}")
        if pod and _said_of(pod) != message:
            self._conditions[key, uid] = message
            self._news.set()
        if reason.code != wait.code or now > wait.told_at + _REPEAT_AFTER:
            wait.code, wait.told_at = reason.code, now
            self.tell(key, uid, "FailedScheduling", message)

    def _told(self, key: Key, text: str) -> str:
        return told_in(key[0], text, self._view.tenancy)[:_LONGEST_MESSAGE]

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

    async def _write_condition(self) -> None:
        if not self._conditions:
            return
        key, uid = first = next(iter(self._conditions))
        message, pod = self._conditions.pop(first), self._view.pod(key, uid)
        if not pod or pod.spec.node_name:
            return
        condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        condition["message"] = message
        if not _said_of(pod):
            condition["lastTransitionTime"] = timestamp(time.time())
        # With its version, so that a binding that has overtaken this is not written over.
        metadata = {"resourceVersion": pod.metadata.resource_version}
        patch = {"metadata": metadata, "status": {"conditions": [condition]}}
        await self._api.ask("PATCH", path_of(key, "status"), patch, kind=MERGE_PATCH)


def _said_of(pod: Pod) -> str:
    return next((each.message for each in pod.status.conditions if each.type == "PodScheduled"), "")
