"""Keeping the core's guests true to the pods that name Tidecell as their scheduler."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

from tidecell.backends.kubernetes.client.objects import Budget, Key, Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.external import gangs
from tidecell.backends.kubernetes.external.families import TRY_AGAIN, Families
from tidecell.backends.kubernetes.external.gangs import GangKey
from tidecell.backends.kubernetes.external.guesses import would_fail_whole
from tidecell.backends.kubernetes.external.held_places import HeldPlaces
from tidecell.backends.kubernetes.external.layouts import Layouts
from tidecell.backends.kubernetes.external.mustering import Musterer
from tidecell.backends.kubernetes.external.register import Register
from tidecell.backends.kubernetes.external.standing import was_guessed
from tidecell.backends.kubernetes.external.translation import Translator
from tidecell.backends.kubernetes.vocabulary import SCHEDULER
from tidecell.backends.protocol import CoreHandle
from tidecell.messages.inputs import Disown, Spared, Welcome
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.records import WorkloadRecord
from tidecell.messages.states import FINISHED, Outcome


@dataclass(eq=False, repr=False)
class Guests:
    """Takes pods into the core as workloads, and lets them go when they change."""

    _cache: ClusterCache
    _register: Register
    _translator: Translator
    _families: Families
    _layouts: Layouts
    _evict: Callable[[Pod, str], None]
    _tell: Callable[[Key, str, str, str], None]

    def __post_init__(self) -> None:
        self._places = HeldPlaces(self._register, self._translator)
        self._musterer = Musterer(
            self._cache,
            self._register,
            self._translator,
            self._families,
            self._layouts,
            self._places,
            self.disown,
            self._evict,
            self._tell,
        )
        self._outdated: set[int] = set()  # Guests that wait, and whose pods have changed.
        self._guessed: set[int] = set()  # Guests with a standing that they never asked for.
        self._spared: dict[int, tuple[str, ...]] = {}  # The attempts of gangs that fall apart.
        self._recheck_at = 0.0
        self._levels: dict[str, str] | None = None  # By label, as the guests were laid out.
        self._cache.pods.listeners.append(self._pod_changed)
        self._cache.budgets.listeners.append(self._budget_changed)

    @property
    def due(self) -> float:
        return 0.0 if self._spared or self._places.abandoned else self._families.due

    def restored(self, records: list[WorkloadRecord]) -> None:
        self._register.clear()
        self._places.clear()
        self._spared.clear()
        self._recheck_at = 0.0
        self._families.outdate_all()
        for record in records:
            self.stored(record, 0.0)
            pods = list(self._register.pods_of(record.guest))
            if not all(pod and pod.is_pending for pod in pods):
                self._outdated.add(record.id)
            if any(pod and was_guessed(record, pod) for pod in pods):
                self._guessed.add(record.id)

    def reconfigured(self) -> None:
        self._families.outdate_refused()
        for family in filter(None, map(self._families.by_key.get, self._families.refused)):
            if not any(pod in self._register for pod in family.pods.values()):
                family.split.clear()  # There may be room for it whole now.
        before, self._levels = self._levels, self._cache.levels.by_label
        if before not in (None, self._levels):
            records = self._register.records.values()
            self._outdated.update(each.id for each in records if each.job.most_replicas > 1)
        self._recheck_at = 0.0

    def hold_back(self, namespaces: Collection[str] | None) -> None:
        """Their pods wait while no tenant lists them. None means every namespace."""
        self._musterer.held_back = namespaces
        self.reconfigured()

    def reconsider(self, pods: Iterable[Pod]) -> None:
        """Their claims have changed, which may change their gang's roles or their pool."""
        records = {}
        for pod in pods:
            if record := self._register.record_of(pod):
                records[record.id] = record
            elif (key := gangs.family_of(pod)) in self._families.refused:
                self._families.dirty[key] = None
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
            self._families.dirty |= {key: None for key in keys if key.convention != gangs.ALONE}

    def spare(self, record: WorkloadRecord, victims: dict[str, Pod]) -> bool:
        """Whether a gang that is to be evicted falls apart instead. `victims` are by attempt.

        The claimant then plans again, and evicts only the pods that are in its way.
        """
        pods = list(victims.values())
        if not (record.guest and would_fail_whole(pods, self._cache)):
            return False
        if not (family := self._families.by_key.get(key := gangs.family_of(pods[0]))):
            return False
        gang = gangs.gang_of(key, pods[0], family.split, self._cache)
        if not gangs.is_guessed(gang, pods, self._cache):
            return False
        self._spared[record.id] = tuple(victims)
        return True

    def review(self, core: CoreHandle) -> list[tuple[GangKey, Welcome]]:
        """Let go of guests that are out of date. Returns new ones, whose pods are now booked."""
        self._translator.forget()
        self._musterer.follow_adopters(core)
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
            if record and self._register.can_let_go(record):
                self.disown(record, core, "its priority now comes from its class")
        self._places.release_abandoned(core)
        due = self._families.take_due(core.steady)
        return [(key, each) for key, own in due for each in self._musterer.review(key, own, core)]

    def welcome(self, arrivals: list[tuple[GangKey, Welcome]], core: CoreHandle) -> None:
        # Those that run already come first, so that the rest are planned around them.
        for key, message in sorted(arrivals, key=lambda each: not each[1].node):
            try:
                core.welcome(message)
            except RefusedError as error:
                self._musterer.refused(key, message, error.reason, core)

    def disown(self, record: WorkloadRecord, core: CoreHandle, why: str) -> None:
        with suppress(RefusedError):  # It has finished in this very batch.
            core.accept(Disown(record.id, Reason("disowned", why)))
            self._let_go(record)

    def _ended(self, record: WorkloadRecord, now: float) -> None:
        for pod in self._let_go(record):
            family = self._families.by_key.get(gangs.family_of(pod))
            if not (family and record.reason and pod.is_pending):
                continue
            if record.reason.code == "cancelled":
                self._evict(pod, "it was cancelled")
                family.back_off.until, family.fault = now + TRY_AGAIN, record.reason
            elif record.outcome is Outcome.LOST:
                family.back_off.failed(now)
                family.fault = record.reason

    def _let_go(self, record: WorkloadRecord) -> list[Pod]:
        left = self._register.strike(record.guest, record.id)
        self._families.dirty |= dict.fromkeys(map(gangs.family_of, left))
        return left

    def _recheck(self, now: float) -> None:
        """A pod's tenant and pool also follow from documents, nodes and volumes."""
        if now < self._recheck_at:
            return
        self._recheck_at = now + TRY_AGAIN
        self._check_again(self._register.records.values())

    def _check_again(self, records: Collection[WorkloadRecord]) -> None:
        nodes = self._cache.configuration.nodes.values() if records else ()
        has_pools = len({node.pool for node in nodes}) > 1
        for record in records:
            if not (record.starts or self._translator.roles_hold(self._register.roles_of(record))):
                self._outdated.add(record.id)
            if not (record.starts or self._translator.wishes_hold(record)):
                self._outdated.add(record.id)
            if record.starts or record.member or not (roles := self._register.firsts_of(record)):
                continue
            pods = [pod for pod in self._register.pods_of(record.guest) if pod]
            if not (pods and self._translator.still_holds(record, pods, roles, has_pools)):
                self._outdated.add(record.id)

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
        self._families.follow(old, new, is_same)

    def _budget_changed(self, old: Budget | None, new: Budget | None) -> None:
        """Whether a pod could be called back depends on these."""
        if len({each and (repr(each.spec), each.status.expected_pods) for each in (old, new)}) > 1:
            self._families.outdate_refused()
            self._recheck_at = 0.0


def _wishes_of(pod: Pod) -> object:
    metadata = pod.metadata
    return pod.is_live, pod.spec, metadata.labels, metadata.annotations, metadata.owner_references
