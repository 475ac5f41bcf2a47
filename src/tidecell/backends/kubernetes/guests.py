"""Keeping the core's guests true to the pods that name Tidecell as their scheduler."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf

from tidecell.backends.kubernetes import gangs
from tidecell.backends.kubernetes.back_off import BackOff
from tidecell.backends.kubernetes.deployments import adopters_in
from tidecell.backends.kubernetes.gangs import GangKey
from tidecell.backends.kubernetes.inventory import gpus_of
from tidecell.backends.kubernetes.objects import Key, Object, Pod
from tidecell.backends.kubernetes.register import Register
from tidecell.backends.kubernetes.translation import Translator, by_turns, deployment_of
from tidecell.backends.kubernetes.view import View
from tidecell.backends.kubernetes.vocabulary import MIN_AVAILABLE, SCHEDULER
from tidecell.backends.protocol import Books
from tidecell.messages.inputs import Disown, Welcome
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.services import ServiceRecord
from tidecell.messages.states import FINISHED, Outcome
from tidecell.specs.quantities import format_seconds, plural

_TRY_AGAIN = 30.0


@dataclass(slots=True)
class _Gang:
    """A pod that is in no gang is one of these too."""

    pods: dict[str, Pod] = field(default_factory=dict)  # Those that are live, by uid.
    succeeded: set[str] = field(default_factory=set)
    broken_since: float | None = None
    back_off: BackOff = field(default_factory=BackOff)
    fault: Reason | None = None  # Why it backs off.


class Guests:
    def __init__(
        self,
        view: View,
        register: Register,
        translator: Translator,
        evict: Callable[[Pod, str], None],
    ) -> None:
        self._view = view
        self._register = register
        self._translator = translator
        self._evict = evict
        self._gangs: dict[GangKey, _Gang] = {}
        self._adopters: dict[Key, ServiceRecord] = {}
        self._dirty: dict[GangKey, None] = {}
        self._timers: dict[GangKey, float] = {}
        self._outdated: set[int] = set()  # Guests that wait, and whose pods have changed.
        self._refused: set[GangKey] = set()
        self._recheck_at = 0.0
        self._held_back: Collection[str] | None = ()
        view.pods.listeners.append(self._pod_changed)
        view.jobs.listeners.append(partial(self._sized, None))
        for group, mirror in view.groups.items():
            mirror.listeners.append(partial(self._sized, group))

    @property
    def due(self) -> float:
        return 0.0 if self._dirty else min(self._timers.values(), default=inf)

    def restored(self, records: list[WorkloadRecord]) -> None:
        self._register.clear()
        self._adopters, self._recheck_at = {}, 0.0
        self._dirty = dict.fromkeys(self._gangs)
        for record in records:
            self.stored(record, 0.0)
            if not all(pod and pod.is_pending for pod in self._register.pods_of(record.guest)):
                self._outdated.add(record.id)

    def reconfigured(self) -> None:
        self._dirty |= dict.fromkeys(self._refused)
        self._recheck_at = 0.0

    def hold_back(self, namespaces: Collection[str] | None) -> None:
        """Their pods wait while no tenant lists them. None means every namespace."""
        self._held_back = namespaces
        self.reconfigured()

    def reconsider(self, pods: Iterable[Pod]) -> None:
        """Their claims have changed, which may change their gang's roles or their pool."""
        records = {}
        for pod in pods:
            if record := self._register.record_of(pod):
                records[record.id] = record
            elif (key := gangs.gang_of(pod)) in self._refused:
                self._dirty[key] = None
        self._check_again(records.values())

    def stored(self, record: WorkloadRecord, now: float) -> None:
        if not record.guest:
            return
        if record.state in FINISHED:
            self._ended(record, now)
            return
        before = self._register.records.get(record.id)
        self._register.stored(record)
        if not before or (record.starts, record.outcome) != (before.starts, before.outcome):
            keys = (gangs.gang_of(pod) for pod in self._register.pods_of(record.guest) if pod)
            self._dirty |= {key: None for key in keys if key.convention != gangs.ALONE}

    def review(self, books: Books) -> list[tuple[GangKey, Welcome]]:
        """Let go of guests that are out of date. Returns new ones, whose pods are now booked."""
        self._follow_adopters(books)
        self._recheck(books.steady)
        while self._outdated:
            record = self._register.records.get(self._outdated.pop())
            if record and not record.starts:
                self.disown(record, books, "its pods changed or went before it started")
        self._dirty |= {key: None for key, time in self._timers.items() if time <= books.steady}
        found: list[tuple[GangKey, Welcome]] = []
        while self._dirty:
            dirty, self._dirty = self._dirty, {}
            for key in dirty:
                self._timers.pop(key, None)
                self._refused.discard(key)
                if gang := self._gangs.get(key):
                    found += ((key, each) for each in self._review(key, gang, books))
        return found

    def welcome(self, arrivals: list[tuple[GangKey, Welcome]], books: Books) -> None:
        # Those that run already come first, so that the rest are planned around them.
        for key, message in sorted(arrivals, key=lambda each: not each[1].node):
            try:
                books.welcome(message)
            except RefusedError as error:
                pods = self._register.strike(message.guest)
                if len(pods) > 1 and error.reason.code == "never_fits":
                    advice = f'If it is no gang, set {MIN_AVAILABLE}: "1"'
                    error.reason.reword(f"{error.reason}. {advice}")
                self._refuse(key, pods, error.reason, books)

    def _review(self, key: GangKey, gang: _Gang, books: Books) -> Iterator[Welcome]:
        free, queued, running = self._sort_out(gang, books)
        apart = {pod.uid: pod for pod in free if pod.spec.node_name or self._adopter(pod)}
        free = [pod for pod in free if pod.uid not in apart]
        for pod in apart.values():
            node = self._view.node(pod.spec.node_name)
            running += [pod] if node and node.is_ready and not self._adopter(pod) else []
            yield from self._arrival(key, pod.metadata.name, [pod], books)
        if not (sample := next(iter([*free, *queued, *running]), None)):
            return
        try:
            size = gangs.size_of(key, sample, len(gang.succeeded), bool(running), self._view)
        except RefusedError as error:
            self._refuse(key, free, error.reason, books)
            return
        needed = size - len(running)
        self._time_out(key, gang, running if needed > 0 else [], size, books)
        if free and books.steady < gang.back_off.until and gang.fault:
            self._register.hold(free, gang.fault)
            self._wake_at(key, gang.back_off.until)
        elif needed > 0 and size > 1:
            yield from self._muster(key, free, queued, needed, size, books)
        else:
            if any(self._register.size_of(pod) > 1 for pod in queued):
                free += self._requeue(queued, books)
            for pod in free:
                yield from self._arrival(key, pod.metadata.name, [pod], books)

    def _sort_out(self, gang: _Gang, books: Books) -> tuple[list[Pod], list[Pod], list[Pod]]:
        """Its pods that are in no guest, in one that waits, and in one that runs."""
        free, queued, running = list[Pod](), list[Pod](), list[Pod]()
        for pod in gang.pods.values():
            record, adopter = self._register.record_of(pod), self._adopter(pod)
            if record and self._changes_hands(record, adopter):
                self.disown(record, books, "its pods are now part of a service, or no longer")
            if pod not in self._register:
                free.append(pod)
            elif not (adopter or (record and record.outcome)):
                is_running = pod.spec.node_name or (record and record.starts)
                (running if is_running else queued).append(pod)
        return free, queued, running

    def _muster(
        self, key: GangKey, free: list[Pod], queued: list[Pod], needed: int, size: int, books: Books
    ) -> Iterator[Welcome]:
        """Make one guest of the pods that a gang lacks."""
        if not (queued and len(queued) == self._register.size_of(queued[0]) == needed):
            free += self._requeue(queued, books)
            if len(free) < needed:
                present = size - needed + len(free)
                message = f"its gang has {present:,} of the {plural(size, 'pod')} that it needs"
                self._register.hold(free, Reason("incomplete_gang", message))
                return
            try:
                free = by_turns(free)
            except RefusedError as error:
                self._refuse(key, free, error.reason, books)
                return
            yield from self._arrival(key, key.name, free[:needed], books)
            free = free[needed:]
        message = f"the first {plural(size, 'pod')} of its gang must start before it"
        self._register.hold(free, Reason("behind_gang", message))

    def _arrival(self, key: GangKey, name: str, pods: list[Pod], books: Books) -> Iterator[Welcome]:
        try:
            self._check_tenant_known(pods[0].metadata.namespace)
            message = self._translator.welcome(name, pods, self._adopter(pods[0]))
        except RefusedError as error:
            self._refuse(key, pods, error.reason, books)
            return
        self._register.enter(message.job, message.guest)
        if message.node:
            message.gpus = gpus_of(pods[0])
        yield message

    def _check_tenant_known(self, namespace: str) -> None:
        is_held = self._held_back is None or namespace in self._held_back
        if is_held and not self._view.tenancy.is_listed(namespace):
            message = (
                "its tenant is not known, since Tidecell has refused its first configuration. "
                "An admin sees why on the ConfigMaps of the namespace tidecell"
            )
            raise RefusedError(Reason("configuration_refused", message))

    def _time_out(
        self, key: GangKey, gang: _Gang, stranded: list[Pod], size: int, books: Books
    ) -> None:
        if not stranded:
            gang.broken_since = None
            return
        timeout = books.configuration.settings.gang_timeout
        gang.broken_since = gang.broken_since or books.steady
        if books.steady < gang.broken_since + timeout:
            self._wake_at(key, gang.broken_since + timeout)
            self._refused.add(key)  # The timeout may be changed.
            return
        why = f"its gang has not had {plural(size, 'pod')} for {format_seconds(timeout)}"
        for pod in stranded:
            self._evict(pod, why)
        self._wake_at(key, books.steady + _TRY_AGAIN)  # A budget may refuse.

    def _requeue(self, queued: list[Pod], books: Books) -> list[Pod]:
        for pod in queued:
            if record := self._register.record_of(pod):
                self.disown(record, books, "its gang changed before it started")
        return [pod for pod in queued if pod not in self._register]

    def _changes_hands(self, record: WorkloadRecord, adopter: ServiceRecord | None) -> bool:
        if (record.member and record.member.service) == (adopter and adopter.id) or record.outcome:
            return False
        # A binding that is on its way would be sent twice.
        pods = self._register.pods_of(record.guest)
        return not (record.starts and any(pod and pod.is_pending for pod in pods))

    def disown(self, record: WorkloadRecord, books: Books, why: str) -> None:
        with suppress(RefusedError):  # It has finished in this very batch.
            books.accept(Disown(record.id, Reason("disowned", why)))
            self._let_go(record)

    def _ended(self, record: WorkloadRecord, now: float) -> None:
        for pod in self._let_go(record):
            gang = self._gangs.get(gangs.gang_of(pod))
            if not (gang and record.reason and pod.is_pending):
                continue
            if record.reason.code == "cancelled":
                self._evict(pod, "it was cancelled")
                gang.back_off.until, gang.fault = now + _TRY_AGAIN, record.reason
            elif record.outcome is Outcome.LOST:
                gang.back_off.failed(now)
                gang.fault = record.reason

    def _let_go(self, record: WorkloadRecord) -> list[Pod]:
        left = self._register.strike(record.guest, record.id)
        self._dirty |= dict.fromkeys(map(gangs.gang_of, left))
        return left

    def _recheck(self, now: float) -> None:
        """A pod's tenant and pool also follow from documents, nodes and volumes."""
        if now < self._recheck_at:
            return
        self._recheck_at = now + _TRY_AGAIN
        self._check_again(self._register.records.values())

    def _check_again(self, records: Collection[WorkloadRecord]) -> None:
        nodes = self._view.configuration.nodes.values() if records else ()
        has_pools = len({node.pool for node in nodes}) > 1
        for record in records:
            if not (record.starts or self._translator.roles_hold(self._register.roles_of(record))):
                self._outdated.add(record.id)
            if record.starts or record.member or not (pods := self._register.firsts_of(record)):
                continue
            if not self._translator.still_holds(record, pods, has_pools):
                self._outdated.add(record.id)

    def _refuse(self, key: GangKey, pods: list[Pod], reason: Reason, books: Books) -> None:
        self._register.hold(pods, reason)
        self._refused.add(key)
        self._wake_at(key, books.steady + _TRY_AGAIN)

    def _wake_at(self, key: GangKey, time: float) -> None:
        self._timers[key] = min(time, self._timers.get(key, inf))

    def _follow_adopters(self, books: Books) -> None:
        before, self._adopters = self._adopters, adopters_in(books)
        ids = [
            {(key, each.id) for key, each in table.items()} for table in (before, self._adopters)
        ]
        if ids[0] != ids[1]:
            self._dirty |= dict.fromkeys(self._gangs)

    def _adopter(self, pod: Pod) -> ServiceRecord | None:
        deployment = deployment_of(pod) if self._adopters else None
        return self._adopters.get(deployment) if deployment else None

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        assert pod
        if pod.spec.scheduler_name != SCHEDULER:
            return
        if not (new and new.is_pending):
            self._register.waits.pop(pod.uid, None)
        record = self._register.record_of(pod)
        is_same = bool(old and new and _wishes_of(old) == _wishes_of(new))
        if record and not record.starts and not is_same:
            self._outdated.add(record.id)
        left = gangs.gang_of(old) if old else None
        if old and left and (gang := self._gangs.get(left)):
            gang.pods.pop(old.uid, None)
        if new and not new.spec.scheduling_gates:
            gang = self._gangs.setdefault(key := gangs.gang_of(new), _Gang())
            if new.is_live:
                gang.pods[new.uid] = new
            elif new.status.phase == "Succeeded":
                gang.succeeded.add(new.uid)
            if not is_same:
                self._dirty[key] = None
        if left and not is_same:
            self._dirty[left] = None
        # A first listing may give the pods that have succeeded before those that are live.
        if left in self._gangs and not self._gangs[left].pods:
            del self._gangs[left]

    def _sized(self, group: str | None, old: Object | None, new: Object | None) -> None:
        for each in filter(None, (old, new)):
            namespace, name = each.key
            keys = gangs.keys_for_group(group, namespace, name) if group else []
            for key in keys or [GangKey(namespace, gangs.JOB, name)]:
                if key in self._gangs:
                    self._dirty[key] = None


def _wishes_of(pod: Pod) -> object:
    metadata = pod.metadata
    return pod.is_live, pod.spec, metadata.labels, metadata.annotations, metadata.owner_references
