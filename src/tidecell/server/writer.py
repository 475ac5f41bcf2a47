"""The one writer: it takes inputs in batches, stores what follows, and only then acts."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar, assert_never

from tidecell.backends import Backend, Tell
from tidecell.control import Core
from tidecell.ledger.meter import Meter
from tidecell.messages.actions import (
    Action,
    CancelFetch,
    Fetch,
    Launch,
    Limit,
    Pull,
    RemoveImage,
    Stop,
    Throttle,
)
from tidecell.messages.events import Event, Notice, StayBegan, StayEnded
from tidecell.messages.inputs import Input, Reconcile, Sampled
from tidecell.messages.reasons import Reason
from tidecell.messages.signals import NodeSignals
from tidecell.server.api.idempotency import KEY, Key
from tidecell.server.auth.audit import ACTOR, Actor, deed_of
from tidecell.server.auth.identities import follow_provider
from tidecell.server.auth.job_tokens import JobTokens
from tidecell.server.backlog import REST, clear_a_slice
from tidecell.server.batch import Batch, NeedsRebuildError, PostponedError
from tidecell.server.clock import Clock
from tidecell.server.instalments import instalments_of
from tidecell.server.lanes import Lanes
from tidecell.server.tasks.garbage import making_old_objects
from tidecell.specs import InputError
from tidecell.specs.quantities import format_seconds
from tidecell.store import Backlog, Commit, DamagedError, DeposedError, Owed, Store, StoreError

RECONCILE_EVERY = 10.0
LEARN_EVERY = 60.0
_MOMENTARY = (Reconcile, Sampled, NodeSignals)  # After a failed batch, new ones will come.
RETRY_AFTER = 1.0
_ENOUGH_REQUESTS = 50  # A commit costs little beside so many.
_MOST_FAILURES = 5  # In a row, and through no fault of the database.
_WORK_FOR, _REST_FOR = 0.05, 0.015  # Long work leaves the event loop to others between its slices.

_log = logging.getLogger(__name__)
T = TypeVar("T")


class UnavailableError(Exception):
    """A batch could not be stored, so none of it happened."""


class UnsureError(UnavailableError):
    """The database may have stored the batch, but did not say so."""


@dataclass(slots=True)
class _Request:
    step: Callable[[Batch], Any]
    leads: bool
    answer: asyncio.Future[Any]
    actor: Actor | None
    key: Key | None
    has_its_core: bool = False  # One has been built for the configuration that it applies.


@dataclass(slots=True)
class _Rebuild:
    request: _Request
    step: Callable[[], bool]


class Writer:
    """A batch runs without yielding, so others in the event loop only ever see stored state.

    The exception is new guests that are stored in instalments, which the core shows a little early.
    """

    def __init__(
        self,
        store: Store,
        connect: Callable[[Tell], Backend],
        publish: Callable[[list[Event]], None],
    ) -> None:
        self.store = store
        self.access, self.governance, self.meter = store.access(), store.governance(), Meter()
        self.clock, self.lanes = Clock(store), Lanes()
        self.job_tokens = JobTokens(store)
        self.backlog: Backlog | None = None
        self._publish = publish
        self._core: Core | None = None
        self._last_id = 0
        self._attempts: set[str] = set()  # Those that the stored records know of.
        self._requests: deque[_Request] = deque()
        self._postponed: list[_Request] = []
        self._rebuild: _Rebuild | None = None
        self._instalments: deque[tuple[Batch, list[Action]]] = deque()  # Left of the last batch.
        self._rest_until = 0.0
        self._backlog_moved = asyncio.Event()
        self._news: list[Input] = []
        self._wake = asyncio.Event()
        self._reconcile_at = 0.0
        self._learn_at = time.monotonic() + LEARN_EVERY
        self._fault = ""
        self._failures = 0
        self._has_ended = self._should_repeat = False
        self._outage: tuple[float, str] | None = None  # When it began and why, until that is told.
        self.backend = connect(self.tell)
        # Told which services a stored batch has changed, before any of its actions is sent.
        self.on_services: Callable[[Collection[int]], None] = lambda _: None
        self.drain: Callable[[Stop], None] = self.backend.stop

    @property
    def core(self) -> Core:
        if self._core is None:
            raise UnavailableError(self._fault)
        return self._core

    def perform(self, step: Callable[[Batch], T], leads: bool = False) -> asyncio.Future[T]:
        """The step's result, once it is stored.

        A step that `leads` begins a batch, so the store and the core agree when it reads them.
        """
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._requests.append(_Request(step, leads, answer, ACTOR.get(), KEY.get()))
        self._wake.set()
        if self._has_ended:
            self._refuse_waiting()
        return answer

    async def cleared(self, ids: range = range(2**63)) -> None:
        """Wait until the backlog has none of those jobs."""
        while self.backlog and self.backlog.overlaps(ids):
            if self._core is None or self._has_ended:
                raise UnsureError(self._fault)
            self._backlog_moved.clear()
            await self._backlog_moved.wait()

    async def run(self) -> None:
        """It raises the error from which it cannot recover. No request is left unanswered."""
        try:
            while True:
                await self._gather_requests()
                self._wake.clear()
                if self._rebuild and time.monotonic() >= self._rest_until:
                    self._rebuild_a_little(self._rebuild)
                is_needed = self._requests or not self._rebuild
                if is_needed and not (self._write_batch() and await self._write_instalments()):
                    await asyncio.sleep(RETRY_AFTER)
                elif self._requests or self._wake.is_set():
                    await asyncio.sleep(0)
                else:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(self._idle_time()):
                            await self._wake.wait()
                    if not self._requests:
                        # A request that is just being read then shares the commit of the news.
                        await asyncio.sleep(0)
        except Exception:
            self._core = None  # It may be ahead of the store.
            raise
        finally:
            self._has_ended, self._fault = True, self._fault or "the server is stopping"
            self._resume_postponed()
            self._backlog_moved.set()
            self._refuse_waiting()

    def repeat_actions(self) -> None:
        """After the next reconciliation, send again every action that has not taken effect."""
        self._should_repeat = True

    def store_learned(self) -> None:
        if self._core and self.clock.now():
            self.meter.flush()
            self.store.commit(Commit(learned=self._core.learned(), uses=self.meter.take()[0]))

    def tell(self, message: Input) -> None:
        self._news.append(message)
        self._wake.set()

    def wake(self) -> None:
        self._wake.set()

    async def _gather_requests(self) -> None:
        """While a burst keeps coming in, so that it shares a commit. A lone one goes at once."""
        known = 1
        while known < len(self._requests) < _ENOUGH_REQUESTS:
            known = len(self._requests)
            await asyncio.sleep(0)  # A request is read in one turn of the event loop,
            await asyncio.sleep(0)  # and handled in the next.

    def _idle_time(self) -> float:
        if self._rebuild or self.backlog:
            return max(0.0, self._rest_until - time.monotonic())
        idle, timer = self._reconcile_at - time.monotonic(), self.core.next_timer()
        return max(0.0, idle if timer is None else min(idle, timer - time.time()))

    def _write_batch(self) -> bool:
        # After a failure one batch goes without requests, to tell whether a request caused it.
        requests = [] if self._failures else self._take_requests()
        news: list[Input] = []
        had_backlog = bool(self.backlog)
        try:
            while not ((core := self._core) and (now := self.clock.now()) is not None):
                with making_old_objects():
                    self._restore()
            batch = Batch(core, now, self._last_id, self.access, self.governance, self.backlog)
            batch.is_rebuilding = self._rebuild is not None
            provider = batch.configuration.identity_provider
            has_slice = not (requests and requests[0].leads) and self._is_slice_due()
            if has_slice:
                clear_a_slice(batch, self.store)
            results = [self._result_of(request, batch) for request in requests if request.leads]
            has_reconciled = False
            if not batch.is_rebuilding:  # Else the back end's news waits for the new core.
                core.drop_rebuild()  # Its request may have been refused, or given up.
                has_reconciled = self._reconcile_if_due()
                news, self._news = self._news, []
            for message in news:
                with suppress(InputError):  # Such as a sample of a node that has since gone.
                    batch.accept(message)
                    if isinstance(message, NodeSignals):
                        cards = core.gpus_on(message.node)
                        self.meter.sampled(batch.now, message, cards, core.configuration)
            results += [self._result_of(each, batch) for each in requests if not each.leads]
            if self.backend.reconciler and not batch.is_rebuilding:
                self.backend.reconciler.sync(batch)
            if batch.configuration.identity_provider != provider:
                follow_provider(batch)
            actions = self._decide_and_store(batch)
            if has_reconciled and self._should_repeat and not self._instalments:
                self._should_repeat, actions = False, actions + core.pending_actions()
        except Exception as error:
            self._news[:0] = [message for message in news if not isinstance(message, _MOMENTARY)]
            is_unsure = isinstance(error, StoreError) and error.may_have_stored
            for request in requests:
                _answer(request, (UnsureError if is_unsure else UnavailableError)(_told(error)))
            self._undo(error)
            return False
        for request, result in zip(requests, results, strict=True):
            if not isinstance(result, PostponedError):
                _answer(request, result)
            elif not (self._rebuild and self._rebuild.request is request):
                self._postponed.append(request)
        if not (self.backlog or self._rebuild):
            self._resume_postponed()
        self._tell_of_outage(now)
        has_acted = self._act(actions, batch)
        if self.backlog and not had_backlog:
            # This batch has checked all of the backlog, which can take longer than any slice.
            self._rest_until = time.monotonic() + REST
        if has_slice:
            self._rest_until = time.monotonic() + _REST_FOR
            self._backlog_moved.set()
        return has_acted

    async def _write_instalments(self) -> bool:
        while self._instalments:
            await asyncio.sleep(0 if self._requests else _REST_FOR)
            batch, actions = self._instalments.popleft()
            try:
                self._store(batch)
            except Exception as error:
                self._undo(error)
                return False
            if not self._act(actions, batch):
                return False
        return True

    def _take_requests(self) -> list[_Request]:
        taken: list[_Request] = []
        is_led = self._is_slice_due()
        while self._requests and not (self._requests[0].leads and (taken or is_led)):
            taken.append(self._requests.popleft())
        return taken

    def _is_slice_due(self) -> bool:
        return bool(self.backlog) and time.monotonic() >= self._rest_until

    def _resume_postponed(self) -> None:
        if self._rebuild:
            self._postponed.insert(0, self._rebuild.request)
        # One whose batch failed has been told that nothing was changed.
        self._requests.extendleft(r for r in reversed(self._postponed) if not r.answer.done())
        self._postponed, self._rebuild = [], None

    def _rebuild_a_little(self, rebuild: _Rebuild) -> None:
        until = time.monotonic() + _WORK_FOR
        try:
            while rebuild.step():
                if time.monotonic() >= until:
                    self._rest_until = time.monotonic() + _REST_FOR
                    return
        except Exception as error:
            _answer(rebuild.request, UnavailableError(_told(error)))
            self._rebuild = None
            self._undo(error)
        else:
            rebuild.request.has_its_core = True
            self._resume_postponed()

    def _refuse_waiting(self) -> None:
        while self._requests:
            _answer(self._requests.popleft(), UnavailableError(self._fault))

    def _result_of(self, request: _Request, batch: Batch) -> Any:
        # A step may get some way before the core says that it must wait.
        may_wait = request.leads or batch.is_rebuilding
        before = batch.access, batch.governance, batch.commit.copy() if may_wait else batch.commit
        batch.may_wait_for_rebuild = request.leads and not request.has_its_core
        try:
            if request.key and (first := request.key.recall(self.store, batch)):
                return first
            result = request.step(batch)
        except InputError as error:
            return error
        except PostponedError as error:
            batch.access, batch.governance, batch.commit = before
            if isinstance(error, NeedsRebuildError):
                self._rebuild = _Rebuild(request, batch.core.begin_rebuild(error.configuration))
                batch.is_rebuilding = True
            return error
        finally:
            batch.may_wait_for_rebuild = False
            request.has_its_core = False
        if request.key:
            request.key.remember(batch, result)
        if request.actor and (deed := deed_of(request.actor, batch.now, result)):
            batch.commit.deeds.append(deed)
        return result

    def _restore(self) -> None:
        self._resume_postponed()
        snapshot = self.store.snapshot()
        self._publish([*self.clock.align(snapshot)])
        if (now := self.clock.now()) is None:
            self._core = None
            return
        core = Core(snapshot, now)
        self.access, self.governance = self.store.access(), self.store.governance()
        self.backlog = self.store.backlog()
        self._backlog_moved.set()
        self._last_id, self.meter = self.store.last_id(), Meter(self.store.unfinished_uses())
        self._attempts = {r.attempt for each in snapshot.workloads for r in each.replicas} - {""}
        self._core, self._reconcile_at = core, 0.0
        if self.backend.reconciler:
            self.backend.reconciler.restored(snapshot)
        self.on_services([record.id for record in snapshot.services])
        self.backend.announce(snapshot.workloads)
        self._send(core.pending_actions())

    def _reconcile_if_due(self) -> bool:
        if time.monotonic() < self._reconcile_at:
            return False
        self._reconcile_at = time.monotonic() + RECONCILE_EVERY
        found = self.backend.survey()
        for stale in found - self._attempts:
            self._release(stale)
        self._news.append(Reconcile(found))
        return True

    def _release(self, attempt: str) -> None:
        try:
            self.backend.release(attempt)
        except Exception:  # Nothing waits for it, and the next reconciliation tries again.
            _log.exception("alert: cannot clear away attempt %s", attempt)

    def _decide_and_store(self, batch: Batch) -> list[Action]:
        core, commit = batch.core, batch.commit
        actions, events = core.decide(batch.now)
        commit.events += events
        unstarted, commit.changes = commit.changes.workloads, core.take_changes()
        commit.changes.workloads += unstarted
        # Past usage that was stored earlier would bring a deleted tenant back at a restart.
        if time.monotonic() >= self._learn_at or commit.changes.configuration:
            self._learn_at, commit.learned = time.monotonic() + LEARN_EVERY, core.learned()
            self.meter.flush()
        commit.access = None if batch.access is self.access else batch.access
        commit.governance = None if batch.governance is self.governance else batch.governance
        commit.owed = None if batch.backlog is self.backlog else Owed(batch.backlog)
        first, *later = instalments_of(commit, actions)
        self._store(batch)
        self._instalments += ((replace(batch, commit=each.commit), each.actions) for each in later)
        self.access, self.governance, self.backlog = batch.access, batch.governance, batch.backlog
        self._last_id, self._fault = batch.last_id, ""
        return first.actions

    def _store(self, batch: Batch) -> None:
        commit, configuration = batch.commit, batch.configuration
        for event in commit.events:
            self.meter.record(event, configuration)
        commit.uses, commit.marks = self.meter.take()
        if commit != Commit():
            self.store.commit(commit)

    def _act(self, actions: list[Action], batch: Batch) -> bool:
        commit, events = batch.commit, batch.commit.events
        try:
            self._publish(events)
            if self.backend.reconciler:
                self.backend.reconciler.stored(batch, commit.changes.workloads)
            records, unrouted = commit.changes.workloads, commit.changes.only_sessions
            members = (record.member for record in records if record.id not in unrouted)
            services = {member.service for member in members if member}
            self.on_services(services.union(record.id for record in commit.changes.services))
            self.backend.announce(commit.changes.workloads)
            self._send(actions)
        except Exception as error:
            self._undo(error)  # Restoring sends them again.
            return False
        for event in events:
            if isinstance(event, StayBegan):
                self._attempts.add(event.attempt)
            elif isinstance(event, StayEnded):
                self._attempts.discard(event.attempt)
                self._release(event.attempt)
        self._failures = 0
        return True

    def _send(self, actions: list[Action]) -> None:
        for action in actions:
            match action:
                case Launch() if action.pod or action.job.has_image:
                    self.backend.launch(self.job_tokens.given_to(action), {})
                case Launch():
                    environment = self.store.environment_of(action.workload, action.revision)
                    self.backend.launch(self.job_tokens.given_to(action), environment)
                case Stop():
                    (self.backend.stop if action.drain is None else self.drain)(action)
                case Limit():
                    self.backend.limit(action)
                case Fetch():
                    self.backend.fetch(action)
                case Pull():
                    self.backend.pull(action)
                case RemoveImage():
                    self.backend.remove_image(action)
                case Throttle():
                    self.backend.throttle(action)
                case CancelFetch():
                    self.backend.cancel_fetch(action)
                case _:
                    assert_never(action)

    def _undo(self, error: Exception) -> None:
        """Drop the core, which may be ahead of the store. The next batch rebuilds it.

        It raises the error if that has not helped, or cannot.
        """
        expected, fault = isinstance(error, StoreError), _told(error)
        if fault != self._fault and not isinstance(error, DeposedError):
            _log.error("alert: %s; running jobs are untouched", fault, exc_info=not expected)
        self._core, self._fault = None, fault
        self._instalments.clear()
        self._resume_postponed()
        self._backlog_moved.set()
        if self._failures:
            self._refuse_waiting()
        self._failures = 0 if expected else self._failures + 1
        if self._failures >= _MOST_FAILURES or isinstance(error, DamagedError):
            raise error
        if expected and not self._outage:
            self._outage = time.monotonic(), fault

    def _tell_of_outage(self, now: float) -> None:
        """In a commit of its own, so that the core stays to answer questions if that fails."""
        if self._outage:
            began, fault = self._outage
            seconds = max(1, round(time.monotonic() - began))
            message = f"nothing could be stored for {format_seconds(seconds)}, since {fault}"
            notice = Notice(now, Reason("store_failed", message, {"seconds": seconds}), alert=True)
            with suppress(StoreError):
                self.store.commit(Commit(events=[notice]))
                self._outage = None
                self._publish([notice])


def _told(error: Exception) -> str:
    return str(error) if isinstance(error, StoreError) else f"the server failed: {error!r}"


def _answer(request: _Request, result: Any) -> None:
    if request.answer.done():
        return
    if isinstance(result, Exception):
        request.answer.set_exception(result)
    else:
        request.answer.set_result(result)
