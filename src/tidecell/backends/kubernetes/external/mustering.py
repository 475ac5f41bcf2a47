"""Making guests of a family's pods: a gang once it is whole, and other pods one by one.

A gang that was only guessed falls apart if it could never be whole. One that was stated, and that
has lost pods for too long, is evicted.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from tidecell.backends.kubernetes.client.objects import GameServer, Key, Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.cluster.inventory import gpus_of
from tidecell.backends.kubernetes.external import gangs
from tidecell.backends.kubernetes.external.agones import fleet_of
from tidecell.backends.kubernetes.external.deployments import Adoptee, adoptee_of, adopters_in
from tidecell.backends.kubernetes.external.families import TRY_AGAIN, Families, Family
from tidecell.backends.kubernetes.external.gangs import GangKey
from tidecell.backends.kubernetes.external.guesses import awaits_exits
from tidecell.backends.kubernetes.external.held_places import HeldPlaces
from tidecell.backends.kubernetes.external.layouts import Layouts, Segment
from tidecell.backends.kubernetes.external.register import Register
from tidecell.backends.kubernetes.external.stand_ins import is_warming_up, stand_ins_for
from tidecell.backends.kubernetes.external.translation import Translator, by_turns, title_of
from tidecell.backends.kubernetes.vocabulary import MIN_AVAILABLE, STAND_IN
from tidecell.backends.protocol import CoreHandle
from tidecell.messages.inputs import Welcome
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.services import ServiceRecord
from tidecell.specs.quantities import format_seconds, plural

# The longest that the Job controller waits to make a pod that was turned away.
_JOBS_BACK_OFF = 60.0
# And the longest that it waits to replace one that has failed.
_JOBS_LONGEST_BACK_OFF = 600.0
_TIME_TO_GATHER = 5.0  # The least that a guessed gang has, since its pods are made one by one.
_NEVER_WHOLE = ("never_fits", "over_limit", "unsupported")


@dataclass(eq=False, repr=False)
class Musterer:
    """Works out which new guests a family calls for, and why its other pods wait."""

    _cache: ClusterCache
    _register: Register
    _translator: Translator
    _families: Families
    _layouts: Layouts
    _places: HeldPlaces
    _disown: Callable[[WorkloadRecord, CoreHandle, str], None]
    _evict: Callable[[Pod, str], None]
    _tell: Callable[[Key, str, str, str], None]

    def __post_init__(self) -> None:
        self.held_back: Collection[str] | None = ()
        self._adopters: dict[Adoptee, ServiceRecord] = {}
        self._cache.game_servers.listeners.append(self._game_server_changed)

    def follow_adopters(self, core: CoreHandle) -> None:
        before, self._adopters = self._adopters, adopters_in(core)
        ids = [
            {(key, each.id) for key, each in table.items()} for table in (before, self._adopters)
        ]
        if ids[0] != ids[1]:
            self._families.outdate_all()

    def refused(self, key: GangKey, message: Welcome, reason: Reason, core: CoreHandle) -> None:
        """The core would not take that guest."""
        pods = self._register.strike(message.guest)
        if not message.node and self._split(key, pods, reason):
            return
        if len(pods) > 1 and reason.code == "never_fits":
            advice = f'If it is no gang, set {MIN_AVAILABLE}: "1"'
            reason.reword(f"{reason}. {advice}")
        for pod in pods if message.node and message.service else ():
            self._tell(pod.key, pod.uid, "NotAdopted", f"it runs on outside its service: {reason}")
        self._refuse(key, pods, reason, core)

    def review(self, key: GangKey, family: Family, core: CoreHandle) -> Iterator[Welcome]:
        if key.convention == gangs.ALONE and not family.fault:
            free, queued, _ = self._sort_out(list(family.pods.values()), core)
            yield from self._one_by_one(key, free, queued, core)
            return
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
        family = self._families.by_key[key]
        free, queued, running = self._sort_out(pods, core)
        is_guessed = gangs.is_guessed(gang, pods, self._cache)
        if running and is_guessed and self._runs_apart(gang, running):
            family.split.add(gang)
            self._families.dirty[key] = None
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
            self._families.wake_at(key, family.back_off.until)
        elif needed > 0 and size > 1:
            absent = list(stand_ins_for(gang, pods, size, self._cache))
            if not running and is_guessed:
                is_short = len(free) + len(queued) + len(absent) < needed
                if why := self._never_whole(key, gang, free + queued, is_short, core):
                    self._requeue(queued, core)
                    self._fall_apart(key, gang, free + queued, why)
                    return
            yield from self._muster(key, gang, free, queued, absent, needed, size, core)
        elif size > 1:
            yield from self._beyond_the_minimum(key, gang, free, queued, core)
        else:
            yield from self._one_by_one(key, free, queued, core)

    def _beyond_the_minimum(
        self, key: GangKey, gang: GangKey, free: list[Pod], queued: list[Pod], core: CoreHandle
    ) -> Iterator[Welcome]:
        """A gang with segments grows by whole ones."""
        try:
            segments = self._layouts.segments_of(free + queued)
        except RefusedError as error:
            self._refuse(key, free, error.reason, core)
            return
        new = [each for each in segments if not each.beside]
        for segment in new:
            yield from self._new_segment(key, gang, segment, core)
        cut = {pod.uid for segment in new for pod in segment.pods}
        free, queued = ([pod for pod in own if pod.uid not in cut] for own in (free, queued))
        yield from self._one_by_one(key, free, queued, core)

    def _new_segment(
        self, key: GangKey, gang: GangKey, segment: Segment, core: CoreHandle
    ) -> Iterator[Welcome]:
        pods = segment.pods
        if segment.is_whole and all(self._register.size_of(pod) == len(pods) for pod in pods):
            return
        self._requeue(pods, core)
        if not segment.is_whole:
            message = f"its segment has {len(pods):,} of the {segment.size:,} pods that it needs"
            self._register.hold(pods, Reason("incomplete_gang", message))
        elif not any(pod in self._register for pod in pods):
            yield from self._arrival(key, gang.title, pods, core)

    def _one_by_one(
        self, key: GangKey, free: list[Pod], queued: list[Pod], core: CoreHandle
    ) -> Iterator[Welcome]:
        if queued and any(self._register.size_of(pod) > 1 for pod in queued):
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
                self._disown(record, core, "its pods are now part of a service, or no longer")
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
        if not (
            pods and reason.code in _NEVER_WHOLE and (family := self._families.by_key.get(key))
        ):
            return False
        gang = gangs.gang_of(key, pods[0], family.split, self._cache)
        if not gangs.is_guessed(gang, pods, self._cache):
            return False
        self._fall_apart(key, gang, pods if len(pods) > 1 else [], f"{reason}")
        return True

    def _fall_apart(self, key: GangKey, gang: GangKey, told: list[Pod], why: str) -> None:
        self._families.by_key[key].split.add(gang)
        self._families.dirty[key] = None
        parts = "Jobs" if gang.convention == gangs.JOB_SET else "pods"
        message = f"the {parts} of its {gang.convention} start one by one. As a gang, {why}"
        for pod in told:
            self._tell(pod.key, pod.uid, "NoGang", message)

    def _never_whole(
        self, key: GangKey, gang: GangKey, pods: list[Pod], is_short: bool, core: CoreHandle
    ) -> str:
        """Why a guessed gang that has waited a while should wait no longer, if so."""
        family, now = self._families.by_key[key], core.steady
        count, since = family.stalled.get(gang, (0, now))
        if count != len(pods) or awaits_exits(pods, self._cache):
            since = now
        family.stalled[gang] = len(pods), since
        patience = max(_TIME_TO_GATHER, core.configuration.settings.gang_timeout)
        patience += _JOBS_LONGEST_BACK_OFF * (is_short and family.has_lost_a_pod)
        self._families.wake_at(key, since + patience if now < since + patience else now + TRY_AGAIN)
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
                free = by_turns(free, self._layouts.segments_of(free))
            except RefusedError as error:
                self._refuse(key, free, error.reason, core)
                return
            is_guessed = gangs.is_guessed(gang, free, self._cache)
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
        if message.node and not message.gpus:
            message.gpus = gpus_of(pods[0])
        yield message

    def _check_tenant_known(self, namespace: str) -> None:
        is_held = self.held_back is None or namespace in self.held_back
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
        broken_since = self._families.by_key[key].broken_since
        if not stranded or is_warming_up(gang, stranded):
            broken_since.pop(gang, None)
            if stranded:
                self._families.wake_at(key, core.steady + TRY_AGAIN)
            return
        timeout = core.configuration.settings.gang_timeout + _JOBS_BACK_OFF * bool(held)
        if core.steady < (end := broken_since.setdefault(gang, core.steady) + timeout):
            self._families.wake_at(key, end)
            self._families.refused.add(key)  # The timeout may be changed.
            return
        why = f"its gang has not had {plural(size, 'pod')} for {format_seconds(timeout)}"
        if not held and gangs.is_guessed(gang, stranded, self._cache):
            # Its pods may well be independent, and a guess is no reason to undo their work.
            self._fall_apart(key, gang, [], why)
            return
        for pod in stranded:
            self._evict(pod, why)
        self._families.wake_at(key, core.steady + TRY_AGAIN)  # A budget may refuse.

    def _requeue(self, queued: list[Pod], core: CoreHandle) -> list[Pod]:
        for pod in queued:
            if record := self._register.record_of(pod):
                self._disown(record, core, "its gang changed before it started")
        return [pod for pod in queued if pod not in self._register]

    def _changes_hands(self, record: WorkloadRecord, adopter: ServiceRecord | None) -> bool:
        if (record.member and record.member.service) == (adopter and adopter.id):
            return False
        return self._register.can_let_go(record)

    def _refuse(self, key: GangKey, pods: list[Pod], reason: Reason, core: CoreHandle) -> None:
        self._register.hold(pods, reason)
        self._families.refused.add(key)
        self._families.wake_at(key, core.steady + TRY_AGAIN)

    def _adopter(self, pod: Pod) -> ServiceRecord | None:
        adoptee = adoptee_of(pod, self._cache) if self._adopters else None
        return self._adopters.get(adoptee) if adoptee else None

    def _game_server_changed(self, old: GameServer | None, new: GameServer | None) -> None:
        """Only it names its Fleet, and its pod may have been seen first."""
        if new and fleet_of(new) != fleet_of(old) and (pod := self._cache.pods.items.get(new.key)):
            self._families.dirty[gangs.family_of(pod)] = None
