"""Keeping the core's guests true to the pods that name Tidecell as their scheduler."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf

from tidecell.backends.kubernetes.client.back_off import BackOff
from tidecell.backends.kubernetes.client.objects import Budget, Key, Object, Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.cluster.inventory import gpus_of
from tidecell.backends.kubernetes.external import gangs
from tidecell.backends.kubernetes.external.deployments import adopters_in
from tidecell.backends.kubernetes.external.gangs import GangKey
from tidecell.backends.kubernetes.external.guesses import awaits_exits, would_fail_whole
from tidecell.backends.kubernetes.external.held_places import HeldPlaces
from tidecell.backends.kubernetes.external.owners import deployment_of, job_of
from tidecell.backends.kubernetes.external.register import Register
from tidecell.backends.kubernetes.external.stand_ins import is_warming_up, stand_ins_for
from tidecell.backends.kubernetes.external.standing import was_guessed
from tidecell.backends.kubernetes.external.translation import Translator, by_turns, title_of
from tidecell.backends.kubernetes.vocabulary import MIN_AVAILABLE, SCHEDULER, STAND_IN
from tidecell.backends.protocol import CoreHandle
from tidecell.messages.inputs import Disown, Spared, Welcome
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.services import ServiceRecord
from tidecell.messages.states import FINISHED, Outcome
from tidecell.specs.quantities import format_seconds, plural

_TRY_AGAIN = 30.0
# The longest that the Job controller waits to make a pod that was turned away.
_JOBS_BACK_OFF = 60.0
# And the longest that it waits to replace one that has failed.
_JOBS_LONGEST_BACK_OFF = 600.0
_TIME_TO_GATHER = 5.0  # The least that a guessed gang has, since its pods are made one by one.
_NEVER_WHOLE = ("never_fits", "over_limit", "unsupported")


@dataclass(slots=True)
class _Family:
    """The pods that are reviewed together: of one or more gangs, or a pod that is in none."""

    pods: dict[str, Pod] = field(default_factory=dict)  # Those that are live, by uid.
    succeeded: dict[str, str] = field(default_factory=dict)  # The Job of each, by uid.
    split: set[GangKey] = field(default_factory=set)  # Gangs that were guessed, and are none.
    broken_since: dict[GangKey, float] = field(default_factory=dict)
    # For each guessed gang that waits: how many pods it has, and since when.
    stalled: dict[GangKey, tuple[int, float]] = field(default_factory=dict)
    has_lost_a_pod: bool = False
    back_off: BackOff = field(default_factory=BackOff)
    fault: Reason | None = None  # Why it backs off.


@dataclass(eq=False, repr=False)
class Guests:
    """Takes pods into the core as workloads, and lets them go when they change."""

    _cache: ClusterCache
    _register: Register
    _translator: Translator
    _evict: Callable[[Pod, str], None]
    _tell: Callable[[Key, str, str, str], None]

    def __post_init__(self) -> None:
        self._places = HeldPlaces(self._register, self._translator)
        self._families: dict[GangKey, _Family] = {}
        self._adopters: dict[Key, ServiceRecord] = {}
        self._dirty: dict[GangKey, None] = {}
        self._timers: dict[GangKey, float] = {}
        self._outdated: set[int] = set()  # Guests that wait, and whose pods have changed.
        self._guessed: set[int] = set()  # Guests with a standing that they never asked for.
        self._refused: set[GangKey] = set()
        self._spared: dict[int, tuple[str, ...]] = {}  # The attempts of gangs that fall apart.
        self._recheck_at = 0.0
        self._held_back: Collection[str] | None = ()
        self._cache.pods.listeners.append(self._pod_changed)
        self._cache.budgets.listeners.append(self._budget_changed)
        self._cache.jobs.listeners.append(partial(self._sized, gangs.JOB))
        self._cache.job_sets.listeners.append(partial(self._sized, gangs.JOB_SET))
        self._cache.leader_worker_sets.listeners.append(partial(self._sized, gangs.LWS))
        self._cache.workloads.listeners.append(partial(self._sized, gangs.WORKLOAD))
        for group, informer in self._cache.groups.items():
            informer.listeners.append(partial(self._sized, group))

    @property
    def due(self) -> float:
        if self._dirty or self._spared or self._places.abandoned:
            return 0.0
        return min(self._timers.values(), default=inf)

    def restored(self, records: list[WorkloadRecord]) -> None:
        self._register.clear()
        self._places.clear()
        self._spared.clear()
        self._adopters, self._recheck_at = {}, 0.0
        self._dirty = dict.fromkeys(self._families)
        for record in records:
            self.stored(record, 0.0)
            pods = list(self._register.pods_of(record.guest))
            if not all(pod and pod.is_pending for pod in pods):
                self._outdated.add(record.id)
            if any(pod and was_guessed(record, pod) for pod in pods):
                self._guessed.add(record.id)

    def reconfigured(self) -> None:
        self._dirty |= dict.fromkeys(self._refused)
        for family in filter(None, map(self._families.get, self._refused)):
            if not any(pod in self._register for pod in family.pods.values()):
                family.split.clear()  # There may be room for it whole now.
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
            elif (key := gangs.family_of(pod)) in self._refused:
                self._dirty[key] = None
        self._check_again(records.values())

    def stored(self, record: WorkloadRecord, now: float) -> None:
        if not record.guest:
            return
        self._places.stored(record)
        if record.state in FINISHED:
            self._ended(record, now)
            return
        before = self._register.records.get(record.id)
        self._register.stored(record)
        if not before or (record.starts, record.outcome) != (before.starts, before.outcome):
            keys = (gangs.family_of(pod) for pod in self._register.pods_of(record.guest) if pod)
            self._dirty |= {key: None for key in keys if key.convention != gangs.ALONE}

    def spare(self, record: WorkloadRecord, victims: dict[str, Pod]) -> bool:
        """Whether a gang that is to be evicted falls apart instead. `victims` are by attempt.

        The claimant then plans again, and evicts only the pods that are in its way.
        """
        pods = list(victims.values())
        if not (record.guest and would_fail_whole(pods, self._cache)):
            return False
        if not (family := self._families.get(key := gangs.family_of(pods[0]))):
            return False
        if not gangs.is_guessed(gangs.gang_of(key, pods[0], family.split, self._cache), pods[0]):
            return False
        self._spared[record.id] = tuple(victims)
        return True

    def review(self, core: CoreHandle) -> list[tuple[GangKey, Welcome]]:
        """Let go of guests that are out of date. Returns new ones, whose pods are now booked."""
        self._follow_adopters(core)
        self._recheck(core.steady)
        while self._spared:
            id_, attempts = self._spared.popitem()
            if record := self._register.records.get(id_):
                core.accept(Spared(attempts, "that is its Job's backoffLimit"))
                self.disown(record, core, "its pods go on one by one, so that its Job survives")
        while self._outdated:
            record = self._register.records.get(self._outdated.pop())
            if record and not record.starts:
                self.disown(record, core, "its pods changed or went before it started")
        while self._guessed:
            record = self._register.records.get(self._guessed.pop())
            if record and self._can_let_go(record):
                self.disown(record, core, "its priority now comes from its class")
        self._places.release_abandoned(core)
        self._dirty |= {key: None for key, time in self._timers.items() if time <= core.steady}
        found: list[tuple[GangKey, Welcome]] = []
        while self._dirty:
            dirty, self._dirty = self._dirty, {}
            for key in dirty:
                self._timers.pop(key, None)
                self._refused.discard(key)
                if family := self._families.get(key):
                    found += ((key, each) for each in self._review(key, family, core))
        return found

    def welcome(self, arrivals: list[tuple[GangKey, Welcome]], core: CoreHandle) -> None:
        # Those that run already come first, so that the rest are planned around them.
        for key, message in sorted(arrivals, key=lambda each: not each[1].node):
            try:
                core.welcome(message)
            except RefusedError as error:
                pods = self._register.strike(message.guest)
                if not message.node and self._split(key, pods, error.reason):
                    continue
                if len(pods) > 1 and error.reason.code == "never_fits":
                    advice = f'If it is no gang, set {MIN_AVAILABLE}: "1"'
                    error.reason.reword(f"{error.reason}. {advice}")
                self._refuse(key, pods, error.reason, core)

    def _review(self, key: GangKey, family: _Family, core: CoreHandle) -> Iterator[Welcome]:
        members: dict[GangKey, list[Pod]] = {}
        for pod in family.pods.values():
            members.setdefault(gangs.gang_of(key, pod, family.split, self._cache), []).append(pod)
        family.broken_since = {k: t for k, t in family.broken_since.items() if k in members}
        family.stalled = {k: each for k, each in family.stalled.items() if k in members}
        for gang, pods in members.items():
            yield from self._review_gang(key, gang, pods, core)

    def _review_gang(
        self, key: GangKey, gang: GangKey, pods: list[Pod], core: CoreHandle
    ) -> Iterator[Welcome]:
        family = self._families[key]
        free, queued, running = self._sort_out(pods, core)
        if running and gangs.is_guessed(gang, running[0]) and self._runs_apart(gang, running):
            family.split.add(gang)
            self._dirty[key] = None
            return
        apart = {pod.uid: pod for pod in free if pod.spec.node_name or self._adopter(pod)}
        free = [pod for pod in free if pod.uid not in apart]
        for pod in apart.values():
            node = self._cache.node(pod.spec.node_name)
            running += [pod] if node and node.is_ready and not self._adopter(pod) else []
            yield from self._arrival(key, pod.metadata.name, [pod], core)
        filled, held = self._places.fill(free, running, core)
        free, running = [pod for pod in free if pod not in self._register], running + filled
        if not (sample := next(iter([*free, *queued, *running]), None)):
            return
        try:
            succeeded = Counter(family.succeeded.values())
            size = gangs.size_of(gang, sample, succeeded, bool(running), self._cache)
        except RefusedError as error:
            self._refuse(key, free, error.reason, core)
            return
        if running:
            family.stalled.pop(gang, None)
        self._time_out(key, gang, running if size > len(running) else [], size, held, core)
        needed = size - len(running) - held
        if free and core.steady < family.back_off.until and family.fault:
            self._register.hold(free, family.fault)
            self._wake_at(key, family.back_off.until)
        elif needed > 0 and size > 1:
            absent = list(stand_ins_for(gang, pods, size, self._cache))
            if not running and gangs.is_guessed(gang, sample):
                is_short = len(free) + len(queued) + len(absent) < needed
                if why := self._never_whole(key, gang, free + queued, is_short, core):
                    self._requeue(queued, core)
                    self._fall_apart(key, gang, free + queued, why)
                    return
            yield from self._muster(key, gang, free, queued, absent, needed, size, core)
        else:
            if any(self._register.size_of(pod) > 1 for pod in queued):
                free += self._requeue(queued, core)
            for pod in free:
                yield from self._arrival(key, pod.metadata.name, [pod], core)

    def _sort_out(
        self, pods: list[Pod], core: CoreHandle
    ) -> tuple[list[Pod], list[Pod], list[Pod]]:
        """Those that are in no guest, in one that waits, and in one that runs."""
        free, queued, running = list[Pod](), list[Pod](), list[Pod]()
        for pod in pods:
            record, adopter = self._register.record_of(pod), self._adopter(pod)
            if record and self._changes_hands(record, adopter):
                self.disown(record, core, "its pods are now part of a service, or no longer")
            if pod not in self._register:
                free.append(pod)
            elif not (adopter or (record and record.outcome)):
                is_running = pod.spec.node_name or (record and record.starts)
                (running if is_running else queued).append(pod)
        return free, queued, running

    def _runs_apart(self, gang: GangKey, running: list[Pod]) -> bool:
        """Whether its pods started as smaller guests. So a new server learns what was split."""
        names = {record.job.name for record in map(self._register.record_of, running) if record}
        return bool(names) and title_of(gang.namespace, gang.title) not in names

    def _split(self, key: GangKey, pods: list[Pod], reason: Reason) -> bool:
        """Returns whether they were guessed to be a gang, which could never have run whole."""
        if not (pods and reason.code in _NEVER_WHOLE and (family := self._families.get(key))):
            return False
        gang = gangs.gang_of(key, pods[0], family.split, self._cache)
        if not gangs.is_guessed(gang, pods[0]):
            return False
        self._fall_apart(key, gang, pods if len(pods) > 1 else [], f"{reason}")
        return True

    def _fall_apart(self, key: GangKey, gang: GangKey, told: list[Pod], why: str) -> None:
        self._families[key].split.add(gang)
        self._dirty[key] = None
        parts = "Jobs" if gang.convention == gangs.JOB_SET else "pods"
        message = f"the {parts} of its {gang.convention} start one by one. As a gang, {why}"
        for pod in told:
            self._tell(pod.key, pod.uid, "NoGang", message)

    def _never_whole(
        self, key: GangKey, gang: GangKey, pods: list[Pod], is_short: bool, core: CoreHandle
    ) -> str:
        """Why a guessed gang that has waited a while should wait no longer, if so."""
        family, now = self._families[key], core.steady
        count, since = family.stalled.get(gang, (0, now))
        if count != len(pods) or awaits_exits(pods, self._cache):
            since = now
        family.stalled[gang] = len(pods), since
        patience = max(_TIME_TO_GATHER, core.configuration.settings.gang_timeout)
        patience += _JOBS_LONGEST_BACK_OFF * (is_short and family.has_lost_a_pod)
        self._wake_at(key, since + patience if now < since + patience else now + _TRY_AGAIN)
        if now < since + patience:
            return ""
        if is_short:
            return "it would wait for pods that are not being made, as under a full ResourceQuota"
        record = self._register.record_of(pods[-1])
        roles = self._register.firsts_of(record) if record and not record.replicas else []
        if record and self._translator.is_crowded_out(record, roles):
            return "it could never fit beside the pods of Deployments and the like"
        return ""

    def _muster(
        self,
        key: GangKey,
        gang: GangKey,
        free: list[Pod],
        queued: list[Pod],
        stand_ins: list[Pod],
        needed: int,
        size: int,
        core: CoreHandle,
    ) -> Iterator[Welcome]:
        """Make one guest of the pods that a gang lacks."""
        present = len(queued) + len(stand_ins)
        if not (queued and present == self._register.size_of(queued[0]) == needed):
            free += self._requeue(queued, core)
            if not free or len(free) + len(stand_ins) < needed:
                present = size - needed + len(free)
                message = f"its gang has {present:,} of the {plural(size, 'pod')} that it needs"
                self._register.hold(free, Reason("incomplete_gang", message))
                return
            try:
                free = by_turns(free)
            except RefusedError as error:
                self._refuse(key, free, error.reason, core)
                return
            is_guessed = gangs.is_guessed(gang, free[0])
            whole = (free + stand_ins)[:needed]
            yield from self._arrival(key, gang.title, whole, core, is_guessed)
            free = free[needed:]
        else:
            # A new server has none yet.
            self._register.stand_ins |= {pod.uid: pod for pod in stand_ins}
        message = f"the first {plural(size, 'pod')} of its gang must start before it"
        self._register.hold(free, Reason("behind_gang", message))

    def _arrival(
        self, key: GangKey, name: str, pods: list[Pod], core: CoreHandle, is_guessed: bool = False
    ) -> Iterator[Welcome]:
        try:
            self._check_tenant_known(pods[0].metadata.namespace)
            message = self._translator.welcome(name, pods, self._adopter(pods[0]), is_guessed)
        except RefusedError as error:
            real = [pod for pod in pods if self._cache.pod(pod.key, pod.uid)]
            if not (is_guessed and self._split(key, real, error.reason)):
                self._refuse(key, real, error.reason, core)
            return
        self._register.enter(message.job, message.guest)
        self._register.stand_ins |= {p.uid: p for p in pods if p.uid.startswith(STAND_IN)}
        if message.node:
            message.gpus = gpus_of(pods[0])
        yield message

    def _check_tenant_known(self, namespace: str) -> None:
        is_held = self._held_back is None or namespace in self._held_back
        if is_held and not self._cache.tenancy.is_listed(namespace):
            message = (
                "its tenant is not known, since Tidecell has refused its first configuration. "
                "An admin sees why on the ConfigMaps of the namespace tidecell"
            )
            raise RefusedError(Reason("configuration_refused", message))

    def _time_out(
        self,
        key: GangKey,
        gang: GangKey,
        stranded: list[Pod],
        size: int,
        held: int,
        core: CoreHandle,
    ) -> None:
        broken_since = self._families[key].broken_since
        if not stranded or is_warming_up(gang, stranded):
            broken_since.pop(gang, None)
            if stranded:
                self._wake_at(key, core.steady + _TRY_AGAIN)
            return
        timeout = core.configuration.settings.gang_timeout + _JOBS_BACK_OFF * bool(held)
        if core.steady < (end := broken_since.setdefault(gang, core.steady) + timeout):
            self._wake_at(key, end)
            self._refused.add(key)  # The timeout may be changed.
            return
        why = f"its gang has not had {plural(size, 'pod')} for {format_seconds(timeout)}"
        if not held and gangs.is_guessed(gang, stranded[0]):
            # Its pods may well be independent, and a guess is no reason to undo their work.
            self._fall_apart(key, gang, [], why)
            return
        for pod in stranded:
            self._evict(pod, why)
        self._wake_at(key, core.steady + _TRY_AGAIN)  # A budget may refuse.

    def _requeue(self, queued: list[Pod], core: CoreHandle) -> list[Pod]:
        for pod in queued:
            if record := self._register.record_of(pod):
                self.disown(record, core, "its gang changed before it started")
        return [pod for pod in queued if pod not in self._register]

    def _changes_hands(self, record: WorkloadRecord, adopter: ServiceRecord | None) -> bool:
        if (record.member and record.member.service) == (adopter and adopter.id):
            return False
        return self._can_let_go(record)

    def _can_let_go(self, record: WorkloadRecord) -> bool:
        # A binding that is on its way would be sent twice.
        pods = self._register.pods_of(record.guest)
        return not (record.outcome or (record.starts and any(p and p.is_pending for p in pods)))

    def disown(self, record: WorkloadRecord, core: CoreHandle, why: str) -> None:
        with suppress(RefusedError):  # It has finished in this very batch.
            core.accept(Disown(record.id, Reason("disowned", why)))
            self._let_go(record)

    def _ended(self, record: WorkloadRecord, now: float) -> None:
        for pod in self._let_go(record):
            family = self._families.get(gangs.family_of(pod))
            if not (family and record.reason and pod.is_pending):
                continue
            if record.reason.code == "cancelled":
                self._evict(pod, "it was cancelled")
                family.back_off.until, family.fault = now + _TRY_AGAIN, record.reason
            elif record.outcome is Outcome.LOST:
                family.back_off.failed(now)
                family.fault = record.reason

    def _let_go(self, record: WorkloadRecord) -> list[Pod]:
        left = self._register.strike(record.guest, record.id)
        self._dirty |= dict.fromkeys(map(gangs.family_of, left))
        return left

    def _recheck(self, now: float) -> None:
        """A pod's tenant and pool also follow from documents, nodes and volumes."""
        if now < self._recheck_at:
            return
        self._recheck_at = now + _TRY_AGAIN
        self._check_again(self._register.records.values())

    def _check_again(self, records: Collection[WorkloadRecord]) -> None:
        nodes = self._cache.configuration.nodes.values() if records else ()
        has_pools = len({node.pool for node in nodes}) > 1
        for record in records:
            if not (record.starts or self._translator.roles_hold(self._register.roles_of(record))):
                self._outdated.add(record.id)
            if record.starts or record.member or not (roles := self._register.firsts_of(record)):
                continue
            pods = [pod for pod in self._register.pods_of(record.guest) if pod]
            if not (pods and self._translator.still_holds(record, pods, roles, has_pools)):
                self._outdated.add(record.id)

    def _refuse(self, key: GangKey, pods: list[Pod], reason: Reason, core: CoreHandle) -> None:
        self._register.hold(pods, reason)
        self._refused.add(key)
        self._wake_at(key, core.steady + _TRY_AGAIN)

    def _wake_at(self, key: GangKey, time: float) -> None:
        self._timers[key] = min(time, self._timers.get(key, inf))

    def _follow_adopters(self, core: CoreHandle) -> None:
        before, self._adopters = self._adopters, adopters_in(core)
        ids = [
            {(key, each.id) for key, each in table.items()} for table in (before, self._adopters)
        ]
        if ids[0] != ids[1]:
            self._dirty |= dict.fromkeys(self._families)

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
        left = gangs.family_of(old) if old else None
        if old and left and (family := self._families.get(left)):
            family.pods.pop(old.uid, None)
        if new and not new.spec.scheduling_gates:
            family = self._families.setdefault(key := gangs.family_of(new), _Family())
            if new.is_live:
                family.pods[new.uid] = new
            elif new.status.phase == "Succeeded":
                family.succeeded[new.uid] = job_of(new)
            else:
                family.has_lost_a_pod = True
            if not is_same:
                self._dirty[key] = None
        if left and not is_same:
            self._dirty[left] = None
        # A first listing may give the pods that have succeeded before those that are live.
        if left in self._families and not self._families[left].pods:
            del self._families[left]

    def _sized(self, source: str, old: Object | None, new: Object | None) -> None:
        for each in filter(None, (old, new)):
            for key in gangs.families_sized_by(source, each):
                if key in self._families:
                    self._dirty[key] = None

    def _budget_changed(self, old: Budget | None, new: Budget | None) -> None:
        """Whether a pod could be called back depends on these."""
        if len({each and (repr(each.spec), each.status.expected_pods) for each in (old, new)}) > 1:
            self._dirty |= dict.fromkeys(self._refused)
            self._recheck_at = 0.0


def _wishes_of(pod: Pod) -> object:
    metadata = pod.metadata
    return pod.is_live, pod.spec, metadata.labels, metadata.annotations, metadata.owner_references
