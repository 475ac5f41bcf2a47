"""The Kubernetes back end: its parts, and the order in which they see each batch."""

import asyncio
import shutil
import time
from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from math import inf
from pathlib import Path

from tidecell.backends.admission import refuse_foreign
from tidecell.backends.kubernetes.admission import admitted
from tidecell.backends.kubernetes.agents import Agents
from tidecell.backends.kubernetes.claims.binding import ClaimBinder
from tidecell.backends.kubernetes.claims.bookings import booking_of
from tidecell.backends.kubernetes.claims.upkeep import Upkeep
from tidecell.backends.kubernetes.claims.wishes import Wishes
from tidecell.backends.kubernetes.claims.writing import ClaimWriter
from tidecell.backends.kubernetes.client.api import Api, ApiError, UnreachableError
from tidecell.backends.kubernetes.client.objects import Pod
from tidecell.backends.kubernetes.cluster.assumed import AssumedPods
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.cluster.inventory import Inventory
from tidecell.backends.kubernetes.config_maps import ConfigMaps
from tidecell.backends.kubernetes.events import Reporter
from tidecell.backends.kubernetes.external.agones import Allocations
from tidecell.backends.kubernetes.external.deployments import Deployments
from tidecell.backends.kubernetes.external.disruption import DoNotDisrupt
from tidecell.backends.kubernetes.external.families import Families
from tidecell.backends.kubernetes.external.guests import Guests
from tidecell.backends.kubernetes.external.layouts import Layouts
from tidecell.backends.kubernetes.external.rebooking import Rebooker
from tidecell.backends.kubernetes.external.register import Register
from tidecell.backends.kubernetes.external.translation import Translator
from tidecell.backends.kubernetes.files.checkpoints import Checkpoints
from tidecell.backends.kubernetes.files.claim_pods import ClaimPods
from tidecell.backends.kubernetes.placement.constraints import Candidate
from tidecell.backends.kubernetes.placement.disruption_budgets import Budgets
from tidecell.backends.kubernetes.placement.domains import Domains
from tidecell.backends.kubernetes.placement.predicates import Predicates
from tidecell.backends.kubernetes.placement.terms import TermsKeeper
from tidecell.backends.kubernetes.pods.attempts import Attempts
from tidecell.backends.kubernetes.pods.checks import CheckPods
from tidecell.backends.kubernetes.pods.evictor import Evictor
from tidecell.backends.kubernetes.pods.fetches import Fetches
from tidecell.backends.kubernetes.pods.launcher import Launcher
from tidecell.backends.kubernetes.pods.render import CHECKPOINT_DIR, Renderer
from tidecell.backends.kubernetes.pods.rendezvous import RendezvousPods
from tidecell.backends.kubernetes.pods.tunnels import open_tunnel
from tidecell.backends.kubernetes.vocabulary import CLAIMS, NODE_CHECKPOINTS
from tidecell.backends.kubernetes.volumes.binding import VolumeBinder
from tidecell.backends.kubernetes.volumes.objects import Claim
from tidecell.backends.protocol import AnyKind, CoreHandle, Tell
from tidecell.backends.tasks import Tasks
from tidecell.messages.actions import (
    CancelFetch,
    Fetch,
    Launch,
    Limit,
    Pull,
    RemoveImage,
    Stop,
    Throttle,
)
from tidecell.messages.agents import CheckpointPlace
from tidecell.messages.health import Verdict
from tidecell.messages.records import ReplicaRecord, Snapshot, WorkloadRecord
from tidecell.messages.signals import Check, NodeSignals
from tidecell.messages.status import RunningJob
from tidecell.messages.tunnels import Destination, Tunnel
from tidecell.node.logs import WHOLE, Excerpt, Part, read_log, size_of
from tidecell.specs import Configuration, HealthCheck, InputError
from tidecell.transfer.selection import NoSuchFileError, Selection

_GATHER = 0.02  # Changes come in bursts, and each batch is a write to disk.


class KubernetesBackend:
    """Build it inside the event loop, and `open` it before the first batch."""

    def __init__(self, folder: Path, api: Api, identity: str, tell: Tell) -> None:
        self.reconciler, self.archives = self, None
        self.name, self.can_switch_accounts = "kubernetes", None
        self.can_extend_time_limits, self.machines = False, None
        self._api = api
        self._wake: Callable[[], None] = lambda: None
        self._alarm: tuple[float, asyncio.TimerHandle] | None = None
        self._has_begun = False
        self._tasks = tasks = Tasks()
        self._cache = cache = ClusterCache(api)
        self._renderer = renderer = Renderer(cache, identity)
        self._predicates = predicates = Predicates(cache, identity)
        self._usage = usage = predicates.claims.usage
        self._reporter = reporter = Reporter(api, cache)
        assumed = AssumedPods(cache, lambda record: self._terms.candidates(record))
        self._attempts = attempts = Attempts(folder, api, cache, renderer, assumed, tasks, tell)
        self._budgets = budgets = Budgets(cache, attempts.running_in)
        self._evictor = evictor = Evictor(api, attempts, budgets, reporter, tasks, tell)
        self._rendezvous = rendezvous = RendezvousPods(
            api, cache, attempts, identity, evictor.delete
        )
        self._agents = Agents(api, cache, attempts, self._booked)
        claim_pods = ClaimPods(api, cache, identity, evictor.delete)
        self._checkpoints = kept = Checkpoints(folder, identity, cache, self._agents, claim_pods)
        binder = VolumeBinder(api, cache, predicates.volumes.matcher, tasks, self._stir)
        writer = ClaimWriter(api, identity, tasks)
        self._upkeep = Upkeep(cache, usage, writer, attempts, evictor.evict)
        self._launcher = Launcher(
            api,
            cache,
            attempts,
            assumed,
            predicates,
            renderer,
            reporter,
            rendezvous,
            kept,
            binder,
            ClaimBinder(cache, predicates.claims, writer),
            tasks,
        )
        self._register = register = Register(cache)
        self._undisturbed = undisturbed = DoNotDisrupt(cache, register)
        self._domains = domains = Domains(cache, predicates, register)
        self._wishes = wishes = Wishes(cache, predicates)
        families = Families(cache)
        self._layouts = layouts = Layouts(cache, register, families)
        self._translator = translator = Translator(
            cache, predicates, reporter, budgets, domains, register, wishes, layouts
        )
        self._guests = Guests(
            cache, register, translator, families, layouts, evictor.evict, reporter.tell
        )
        self._inventory = Inventory(cache, self._booked, usage)
        self._rebooker = Rebooker(cache, register, usage, self._guests.disown)
        self._inventory.on_emptied = self._rebooker.leave
        self._terms: TermsKeeper = TermsKeeper(
            cache, predicates, budgets, undisturbed, Allocations(cache, register), self._candidates
        )
        self._deployments = Deployments(api, cache, tasks, self._stir)
        self._fetches = Fetches(api, cache, identity, attempts, evictor, tasks, tell)
        self._check_pods = CheckPods(api, cache, identity, evictor.delete)
        self.config_maps = ConfigMaps(api, self._hold_back)
        self.hardware = self._inventory.hardware
        evictor.is_spared = self._spare
        usage.booking_of = partial(booking_of, cache, register, attempts)
        cache.claim_templates.listeners.append(lambda *_: self._terms.outdate_own())
        attempts.on_end = register.on_change = self._node_changed
        cache.claims.listeners.append(self._claim_changed)
        cache.storage_classes.listeners.append(lambda *_: self._terms.outdate_own())
        for informer in cache.informers():
            informer.listeners.append(self._stir)

    async def open(self, wake: Callable[[], None]) -> int:
        """`wake` asks for a batch. Returns the number of nodes."""
        informers = [*self._cache.informers(), self.config_maps.informer]
        loads = (informer.load() for informer in informers)
        for error in await asyncio.gather(*loads, return_exceptions=True):
            if isinstance(error, ApiError | UnreachableError):
                raise InputError(f"cannot read the cluster at {self._api.url}: {error}")
            if error:
                raise error
        self._wake = wake
        for informer in informers:
            self._tasks.start(informer.follow())
        self._tasks.start(self.config_maps.keep_status())
        self._tasks.start(self._reporter.run())
        self._tasks.start(self._agents.get_token())
        self._tasks.start(self._checkpoints.keep_removing())
        return len(self._cache.nodes.items)

    def begin(self) -> None:
        """Take in pods, now that the tenants that they may belong to are declared."""
        self._has_begun = True
        self._wake()

    async def close(self) -> None:
        """Pods go on, and those not yet sent are left to the next server."""
        await self._tasks.close()
        await self._agents.close()
        await self._api.close()

    def restored(self, snapshot: Snapshot) -> None:
        self._follow(snapshot.configuration)
        self._inventory.restored(snapshot.conditions)
        self._terms.reset()
        self._rebooker.restored()
        self._guests.restored(snapshot.workloads)
        for record in snapshot.workloads:
            self._take(record)
        self._usage.touch(None)

    def sync(self, core: CoreHandle) -> None:
        self._follow(core.configuration)
        self._inventory.adopt(core)
        self._follow(core.configuration)
        self._deployments.follow(core)
        if self._has_begun:
            self._rebooker.free_what_shrank(core)
            self._rebooker.pass_claims_on(core)
        changed = self._predicates.volumes.changed_pods() + self._wishes.changed_pods(core.steady)
        self._guests.reconsider(changed)
        arrivals = self._guests.review(core) if self._has_begun else []
        # A pod that runs already must stop being an outsider before it can be a guest.
        self._inventory.report(core)
        self._guests.welcome(arrivals, core)
        self._inventory.report(core)
        self._terms.outdate(self._domains.review(core.steady, self._roles_of))
        self._terms.sync(core)

    def stored(self, core: CoreHandle, records: list[WorkloadRecord]) -> None:
        for record in records:
            self._guests.stored(record, core.steady)
            self._take(record)
            self._terms.stored(record)
        self._deployments.lead(core)
        self._upkeep.review(core.steady)
        self._reporter.explain(
            self._register, core, self._terms.node_constraints_of, self._suits_a_node
        )
        parts = (self._inventory, self._budgets, self._undisturbed, self._domains, self._reporter)
        due = min(part.due for part in (*parts, self._upkeep, self._wishes))
        self._wake_at(min(self._guests.due if self._has_begun else inf, due))

    def admit(self, document: AnyKind, configuration: Configuration) -> AnyKind:
        refuse_foreign(document, "kubernetes")
        return admitted(document, configuration, self._cache, self._renderer, self._wishes)

    def launch(self, launch: Launch, environment: dict[str, str] | None) -> None:
        self._launcher.launch(launch)

    def stop(self, stop: Stop) -> None:
        self._evictor.stop(stop)

    def limit(self, limit: Limit) -> None:
        """A pod keeps its deadline. The core stops it sooner, or starts it again afterwards."""

    def announce(self, records: Sequence[WorkloadRecord]) -> None:
        """A replacement takes the name in DNS of the pod that it replaces."""

    def public_address(self, attempt: str) -> str | None:
        return self._attempts.public_address(attempt)

    def fetch(self, fetch: Fetch) -> None:
        self._fetches.fetch(fetch)

    def cancel_fetch(self, cancel: CancelFetch) -> None:
        self._fetches.cancel(cancel.node, cancel.dataset)

    def pull(self, pull: Pull) -> None:
        """Kubelets do that. A state folder that another back end used may still ask."""

    def remove_image(self, removal: RemoveImage) -> None:
        """Kubelets do that too."""

    def survey(self) -> frozenset[str]:
        self._fetches.sweep()
        self._rendezvous.sweep(self._is_lost)
        return self._attempts.survey()

    def release(self, attempt: str) -> None:
        tracked, orphans = self._attempts.remove(attempt)
        if tracked:
            self._evictor.clear_away(tracked, self._is_lost(tracked.replica.node))
        if tracked and tracked.record.job.needs_rendezvous:
            self._rendezvous.sweep(self._is_lost)
        for pod in orphans:
            self._evictor.delete(pod)

    def read_log(self, workload: int, offset: int, part: Part = WHOLE) -> Excerpt:
        return read_log(self._attempts.home(workload) / "log", offset, part)

    def throttle(self, throttle: Throttle) -> None:
        async def push() -> None:
            await self._agents.sample(only=throttle.node)

        self._agents.quotas[throttle.node] = throttle.quotas
        self._tasks.start(push())

    async def measure(self, set_aside: Mapping[str, Sequence[int]]) -> list[NodeSignals]:
        found, self._agents.set_aside = [], set_aside
        for node, report in (await self._agents.sample()).items():
            self._inventory.measured(node, report.levels)
            signals = report.signals
            signals.node, signals.can_harvest = node, self._renderer.harvests(node)
            # The device plugin's GPUs are not those that the core chose. Outsiders show as pods.
            signals.gpus = signals.gpus if self._cache.is_exact(node) else []
            for gpu in signals.gpus:
                gpu.outside_memory = None
            found.append(signals)
        return found

    def checks(self, node: str) -> list[Check]:
        return self._agents.checks(node)

    async def run_check(self, node: str, check: HealthCheck, variables: dict[str, str]) -> Verdict:
        return await self._check_pods.run(node, check, variables)

    def output_size(self, job: RunningJob) -> int | None:
        own = (each for each in self._attempts.by_attempt.values() if each.record.id == job.id)
        is_heard = all(each.copier[0].is_following for each in own if each.copier and not each.exit)
        return size_of(self._attempts.home(job.id) / "log") if is_heard else None

    def checkpoint_dir(self, workload: int, account: str | None) -> str:
        return CHECKPOINT_DIR

    async def find_checkpoints(self, jobs: Sequence[RunningJob]) -> set[int]:
        """The agents look as they sample, so a checkpoint shows at a later call."""
        agents, places = self._agents, ((job.id, self._checkpoint_place(job)) for job in jobs)
        agents.watched = {id_: place for id_, place in places if place}
        agents.checkpointed &= agents.watched.keys()
        return set(agents.checkpointed)

    def _checkpoint_place(self, running: RunningJob) -> CheckpointPlace | None:
        """None if the folder is the pod's own, so that a stop would take its checkpoints too."""
        job, renderer = running.job, self._renderer
        if CHECKPOINT_DIR in job.volumes:
            return CheckpointPlace(CHECKPOINT_DIR, None, running.submitted_at)
        if not (claim := renderer.checkpoints_claim(job, is_online=False)):
            return None
        folder = f"{self._cache.tenancy.namespace_of(job.tenant)}/{renderer.identity}/{running.id}"
        return CheckpointPlace(CHECKPOINT_DIR, folder if claim == NODE_CHECKPOINTS else None, 0.0)

    async def read_files(
        self, record: WorkloadRecord, selection: Selection
    ) -> AsyncGenerator[bytes, None]:
        if record.guest:
            raise InputError(f"Tidecell only schedules {record.job.name}; use kubectl cp")
        if not selection.checkpoint:
            raise NoSuchFileError(
                "a pod's own files end with it, so write what is to be kept to "
                "$TIDECELL_CHECKPOINT_DIR or to a claim in volumes"
            )
        namespace = self._cache.tenancy.namespace_of(record.job.tenant)
        async with aclosing(self._checkpoints.read(record.id, namespace, selection.path)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def open_tunnel(self, replica: ReplicaRecord, destination: Destination) -> Tunnel:
        return await open_tunnel(self._api, self._attempts, replica.attempt, destination)

    def discard(self, workload: int) -> None:
        self._checkpoints.discard(workload)
        shutil.rmtree(self._attempts.home(workload), ignore_errors=True)

    def _take(self, record: WorkloadRecord) -> None:
        for replica in record.replicas if self._cache.slices.items else ():
            self._usage.rebooked(replica.node)
        for tracked in self._attempts.stored(record):
            if (pod := self._attempts.pod_of(tracked)) and pod.spec.node_name:
                self._budgets.reconsider(pod)

    def _follow(self, configuration: Configuration) -> None:
        if configuration is not self._cache.configuration:
            self._cache.configuration = configuration
            self._predicates.forget()
            self._inventory.reconfigured()
            self._guests.reconfigured()

    def _hold_back(self, namespaces: Collection[str] | None) -> None:
        self._guests.hold_back(namespaces)
        self._stir()

    def _spare(self, record: WorkloadRecord, victims: dict[str, Pod]) -> bool:
        self._stir()
        return self._guests.spare(record, victims)

    def _is_lost(self, node: str) -> bool:
        return self._inventory.is_lost(node) or not self._cache.node(node)

    def _booked(self, pod: Pod) -> tuple[int, int] | None:
        return self._register.booked(pod) or self._attempts.booked(pod)

    def _roles_of(self, guest: WorkloadRecord) -> list[Candidate]:
        roles = self._translator.candidates(self._register.firsts_of(guest))
        return self._layouts.confined(guest, roles)

    def _candidates(self, record: WorkloadRecord) -> list[Candidate]:
        if record.guest:
            return self._domains.confined(record, self._roles_of(record))
        found = self._renderer.candidates(record.job, record.whole)
        roles = zip(found, record.job.all_roles().values(), strict=True)
        return [self._wishes.own(each, role, record.job) for each, role in roles]

    def _suits_a_node(self, pod: Pod) -> bool:
        [candidate] = self._translator.candidates([pod])
        return bool(self._predicates.pools(candidate.constraints.siting))

    def _claim_changed(self, *claims: Claim | None) -> None:
        if any(each and each.metadata.name in CLAIMS for each in claims):
            self._terms.outdate_own()

    def _node_changed(self, node: str) -> None:
        self._inventory.dirty.add(node)
        self._usage.rebooked(node)
        self._stir()

    def _stir(self, *_: object) -> None:
        self._wake_at(0.0)

    def _wake_at(self, due: float) -> None:
        now = time.monotonic()
        due = max(due, now + _GATHER)
        if due < (self._alarm[0] if self._alarm else inf):
            if self._alarm:
                self._alarm[1].cancel()
            self._alarm = due, asyncio.get_running_loop().call_later(due - now, self._ring)

    def _ring(self) -> None:
        self._alarm = None
        self._wake()
