"""Binding guests' pods and creating Tidecell's own, a whole gang at a time."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from tidecell.backends.kubernetes.claims.binding import ClaimBinder, Order
from tidecell.backends.kubernetes.claims.devices import amounts_in
from tidecell.backends.kubernetes.client.amounts import Amounts, offered, requests_of
from tidecell.backends.kubernetes.client.api import Api, ApiError
from tidecell.backends.kubernetes.client.objects import Key, Pod, path_of, pods_in
from tidecell.backends.kubernetes.cluster.assumed import AssumedPods
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.events import Reporter
from tidecell.backends.kubernetes.files.checkpoints import Checkpoints, Place
from tidecell.backends.kubernetes.files.storage import Manifest
from tidecell.backends.kubernetes.placement.predicates import Predicates
from tidecell.backends.kubernetes.pods import pins, render
from tidecell.backends.kubernetes.pods.attempts import Attempts, TrackedAttempt
from tidecell.backends.kubernetes.pods.rendezvous import RendezvousError, RendezvousPods
from tidecell.backends.kubernetes.vocabulary import GPUS, NODE_CHECKPOINTS
from tidecell.backends.kubernetes.volumes.binding import BindingError, VolumeBinder
from tidecell.backends.kubernetes.volumes.mounts import mounts_of
from tidecell.backends.kubernetes.volumes.waits import VolumeWaits
from tidecell.backends.tasks import Tasks
from tidecell.messages.actions import Launch
from tidecell.messages.inputs import CANNOT_START, Cause
from tidecell.specs.quantities import format_resource

_AT_ONCE = 32
_CHECKS, _BETWEEN_CHECKS = 5, 0.25  # A pod that is in the way may be about to go.
_TIME_TO_SHOW = 2.0  # For the watch to tell what an answer has hinted at.
# A quota is told a little late that a victim has gone, and others' pods use it too.
_QUOTA_IS_FULL = ("exceeded quota", "status unknown for quota")

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Parcel:
    tracked: TrackedAttempt
    launch: Launch
    manifest: Manifest | None = None
    rendezvous: str | None = None
    claims: dict[Key, Manifest] = field(default_factory=dict)  # Those that Tidecell makes for it.


@dataclass(eq=False, repr=False)
class Launcher:
    """Carries out the core's launches."""

    _api: Api
    _cache: ClusterCache
    _attempts: Attempts
    _assumed: AssumedPods
    _predicates: Predicates
    _renderer: render.Renderer
    _reporter: Reporter
    _rendezvous: RendezvousPods
    _checkpoints: Checkpoints
    _binder: VolumeBinder
    _claims: ClaimBinder
    _tasks: Tasks

    def __post_init__(self) -> None:
        self._gathering: dict[int, list[_Parcel]] = {}
        # A gang is checked only when its turn has come, so that the check is fresh.
        self._turns, self._requests = asyncio.Semaphore(_AT_ONCE), asyncio.Semaphore(_AT_ONCE)

    def launch(self, launch: Launch) -> None:
        tracked = self._attempts.by_attempt[launch.attempt]
        if tracked.is_stand_in:
            return  # It is launched again once its pod has come.
        if tracked.sending or self._attempts.is_there(tracked):
            tracked.has_started, tracked.answers = False, None
            self._attempts.review(tracked)
            return
        gang = self._gathering.setdefault(tracked.record.id, [])
        tracked.sending = (
            gang[0].tracked.sending if gang else self._tasks.start(self._send(tracked.record.id))
        )
        gang.append(_Parcel(tracked, launch))

    async def _send(self, workload: int) -> None:
        gang = self._gathering.pop(workload)
        try:
            await self._back_off(gang)
            await self._bind_volumes(gang)
            await self._bring_checkpoints(gang)
            await self._find_rendezvous(gang)
            await self._allocate_devices(gang)
            await self._check_and_send(gang)
        except BindingError as error:
            for tracked in filter(self._is_wanted, (each.tracked for each in gang)):
                self._refuse(tracked, str(error))
        except RendezvousError as error:
            for each in gang:
                self._fail(each.tracked, f"its rendezvous cannot start: {error}")
        except Exception as error:
            # Else they would keep their places for ever.
            _log.exception("cannot send the pods of workload %s", gang[0].tracked.record.whole)
            for each in gang:
                if not each.tracked.sent_at:
                    self._fail(each.tracked, f"it could not be sent: {error!r}")

    async def _back_off(self, gang: list[_Parcel]) -> None:
        """The core tries again at once, and would likely choose the same node."""
        setback = self._attempts.setbacks.get(gang[0].tracked.record.whole)
        while setback and time.monotonic() < setback.until and self._is_wanted(gang[0].tracked):
            await asyncio.sleep(_BETWEEN_CHECKS)

    async def _bind_volumes(self, gang: list[_Parcel]) -> None:
        """No pod of a gang is sent until the claims of all of them are bound."""
        for _ in range(_CHECKS):
            if not self._unbound_in(gang):
                return
            gang = [each for each in gang if self._is_wanted(each.tracked)]
            fault = self._fault_in(gang, list(map(self._pod_for, gang)))
            claims = self._unbound_in(gang)
            if not fault:
                await self._await_volumes(gang, self._binder.bind(claims))
                return
            await asyncio.sleep(_BETWEEN_CHECKS)
        if gang[1:] and self._binder.lacks_some(claims):
            # Several of its nodes counted on the same free volumes. Once those are bound, the next
            # plan shows which pods must go elsewhere.
            await self._await_volumes(gang, self._binder.bind(claims, existing_only=True))
        raise BindingError(fault)

    async def _await_volumes(self, gang: list[_Parcel], binding: asyncio.Future[str]) -> None:
        try:
            claims_of = {each.tracked: self._claims_of(each.tracked) for each in gang}
            unbound = self._unbound_in(gang)
            waits = VolumeWaits(claims_of, unbound, self._binder.progress_of)
            with self._binder.watching(unbound, waits.changed):
                while not (await asyncio.wait([binding], timeout=_BETWEEN_CHECKS))[0]:
                    # Each is reviewed when its pod changes, so there is no need to do that here.
                    if not all(map(self._is_due, claims_of)):
                        raise BindingError("it lost its place while its volumes were being bound")
                    for tracked, progress in waits.news().items():
                        self._tell_of_wait(tracked, f"it waits while {progress}")
        finally:
            binding.cancel()
        if fault := binding.result():
            raise BindingError(fault)

    def _claims_of(self, tracked: TrackedAttempt) -> tuple[Key, ...]:
        pod = self._attempts.pod_of(tracked)
        return mounts_of(pod).claims if pod else ()

    def _tell_of_wait(self, tracked: TrackedAttempt, message: str) -> None:
        if tracked.record.guest:
            self._reporter.tell(tracked.key, tracked.uid, "WaitingForVolumes", message)
        else:
            self._attempts.transcript(tracked).note(message)

    def _unbound_in(self, gang: list[_Parcel]) -> dict[Key, None]:
        places = (
            self._assumed.resident(each.tracked.record, each.tracked.replica) for each in gang
        )
        mounts = (each.constraints.siting.mounts for each in places if each)
        return {
            claim.key: None for own in mounts for claim in self._predicates.volumes.unbound(own)
        }

    async def _bring_checkpoints(self, gang: list[_Parcel]) -> None:
        tracked, launch = gang[0].tracked, gang[0].launch
        if tracked.record.guest or render.CHECKPOINT_DIR in launch.job.volumes:
            return
        namespace, note = tracked.key[0], self._attempts.transcript(tracked).note
        if not (claim := self._renderer.checkpoints_claim(launch.job, bool(launch.revision))):
            if launch.restarts and not launch.revision:
                note(
                    f"it starts without its checkpoints, since the namespace {namespace} has no "
                    "claim for them. An admin can apply `tidecell export namespaces`"
                )
            return
        nodes = (each.launch.node for each in gang)
        targets = [Place(namespace, n if claim == NODE_CHECKPOINTS else None, n) for n in nodes]

        def is_in_use(place: Place) -> bool:
            """Whether a replica that started earlier may still write there."""
            starting = {each.launch.attempt for each in gang}
            others = (each for each in tracked.record.replicas if each.attempt not in starting)
            return any(place.node in (None, each.node) for each in others)

        bringing = self._tasks.start(
            self._checkpoints.bring(launch.workload, dict.fromkeys(targets), is_in_use, note)
        )
        # A stop waits for this, so a long copy must not outlast the wish for it.
        while not bringing.done():
            await asyncio.wait([bringing], timeout=_BETWEEN_CHECKS)
            if not (bringing.done() or any(self._is_wanted(each.tracked) for each in gang)):
                bringing.cancel()

    async def _find_rendezvous(self, gang: list[_Parcel]) -> None:
        for parcel in gang if gang[0].launch.job.needs_rendezvous else ():
            self._pod_for(parcel)
            assert parcel.manifest
            parcel.rendezvous = await self._rendezvous.address_for(parcel.tracked, parcel.manifest)

    async def _allocate_devices(self, gang: list[_Parcel]) -> None:
        """No pod of a gang is sent until the claims of all of them are allocated."""

        def orders() -> list[Order]:
            wanted = [each for each in gang if self._is_wanted(each.tracked)]
            return _orders_for(wanted, list(map(self._pod_for, wanted)))

        if any(map(self._may_have_claims, gang)):
            await self._claims.allocate(orders)

    def _may_have_claims(self, parcel: _Parcel) -> bool:
        if parcel.tracked.record.guest:
            pod = self._attempts.pod_of(parcel.tracked)
            return bool(pod and pod.spec.resource_claims)
        return bool(self._cache.slices.items)

    async def _check_and_send(self, gang: list[_Parcel]) -> None:
        for _ in range(_CHECKS):
            async with self._turns:
                gang = [each for each in gang if self._is_wanted(each.tracked)]
                pods = list(map(self._pod_for, gang))
                if excess := next(filter(None, map(_excess_of, gang, pods)), None):
                    for each in gang:
                        self._fail(each.tracked, excess)
                    return
                fault = self._fault_in(gang, pods)
                if not fault and (unbound := self._unbound_in(gang)):
                    fault = f"its volume claim {next(iter(unbound))[1]} is no longer bound"
                if not fault:
                    self._claims.check(_orders_for(gang, pods))
                    await self._send_all(gang)
                    return
            await asyncio.sleep(_BETWEEN_CHECKS)
        for each in gang:
            self._refuse(each.tracked, fault)

    async def _send_all(self, gang: list[_Parcel]) -> None:
        if not gang:
            return
        first = gang[0]
        if first.manifest and first.launch.job.most_replicas > 1:
            path = f"/api/v1/namespaces/{first.tracked.key[0]}/services"
            with suppress(ApiError):  # It is there, or else its pods will be refused too.
                await self._api.insist("POST", path, render.HEADLESS_SERVICE)
        await (asyncio.gather(*map(self._send_one, gang)) if gang[1:] else self._send_one(first))

    def _fault_in(self, gang: list[_Parcel], pods: list[Pod]) -> str:
        arriving = [
            self._assumed.exactly(each.tracked.record, each.tracked.replica, pod)
            for each, pod in zip(gang, pods, strict=True)
        ]
        needs: dict[str, Amounts] = {}
        # Every pod is checked, since that also renews the choice of its volumes.
        for each, obstacle in zip(arriving, [*map(self._predicates.before, arriving)], strict=True):
            if obstacle:
                return f"{obstacle} rules out {each.node}"
            needs.setdefault(each.node, Amounts()).update(requests_of(each.pod.spec))
        for name, needed in needs.items():
            node, there = self._cache.node(name), self._cache.on[name].values()
            assert node
            has = offered(node.status.allocatable)
            for resource, amount in needed.items():
                used = sum(each.amounts[resource] for each in there if each.amounts)
                if amount and amount + used > has[resource]:
                    return f"{name} no longer has the {resource} for it"
        return ""

    def _pod_for(self, parcel: _Parcel) -> Pod:
        tracked = parcel.tracked
        if tracked.record.guest:
            pod = self._attempts.pod_of(tracked)
            assert pod
            return pod
        home = self._attempts.transcript(tracked).home
        image = pins.pinned(home, tracked.revision, tracked.image)
        parcel.manifest = self._renderer.pod(parcel.launch, image, parcel.rendezvous)
        parcel.manifest["metadata"]["namespace"] = tracked.key[0]
        parcel.claims = self._renderer.claims(parcel.launch, parcel.manifest)
        return msgspec.convert(parcel.manifest, Pod)

    async def _send_one(self, parcel: _Parcel) -> None:
        tracked = parcel.tracked
        async with self._requests:
            if not self._is_wanted(tracked):
                return
            try:
                await (self._create(parcel) if parcel.manifest else self._bind(parcel))
                tracked.sent_at = time.monotonic()
                return
            except ApiError as error:
                refusal = error
        if parcel.manifest and refusal.code == 409 and not refusal.may_pass:
            tracked.sent_at = time.monotonic()  # An earlier try got through.
        elif parcel.manifest:
            may_pass = refusal.may_pass or any(each in str(refusal) for each in _QUOTA_IS_FULL)
            (self._refuse if may_pass else self._fail)(tracked, f"cannot create its pod: {refusal}")
        else:
            await asyncio.sleep(_TIME_TO_SHOW * (refusal.code in (404, 409) or refusal.may_pass))
            if not self._attempts.is_there(tracked):
                self._refuse(
                    tracked, f"its binding to {tracked.replica.node} was refused: {refusal}"
                )

    async def _bind(self, parcel: _Parcel) -> None:
        tracked, launch = parcel.tracked, parcel.launch
        metadata: Manifest = {"name": tracked.key[1], "uid": tracked.uid}
        if launch.gpus and self._cache.is_exact(launch.node):
            metadata["annotations"] = {GPUS: ",".join(map(str, launch.gpus))}
        head = {"apiVersion": "v1", "kind": "Binding"}
        binding = head | {"metadata": metadata, "target": {"name": launch.node}}
        await self._api.insist("POST", path_of(tracked.key, "binding"), binding)
        self._reporter.bound(tracked.key, tracked.uid, launch.node)

    async def _create(self, parcel: _Parcel) -> None:
        answer = await self._api.insist("POST", pods_in(parcel.tracked.key[0]), parcel.manifest)
        if parcel.claims:
            created = msgspec.json.decode(answer, type=Pod)
            self._tasks.start(self._claims.reserve_own(created))

    def _refuse(self, tracked: TrackedAttempt, why: str) -> None:
        if tracked.record.guest and not tracked.exit:
            self._reporter.tell(tracked.key, tracked.uid, "FailedScheduling", why)
        self._attempts.end(tracked, (Cause.REFUSED, None, why))

    def _fail(self, tracked: TrackedAttempt, why: str) -> None:
        """Whether a guest's pod has failed is not for Tidecell to say."""
        if tracked.record.guest:
            self._refuse(tracked, why)
        else:
            self._attempts.end(tracked, (Cause.EXITED, CANNOT_START, why))

    def _is_wanted(self, tracked: TrackedAttempt) -> bool:
        self._attempts.review(tracked)
        return self._is_due(tracked)

    def _is_due(self, tracked: TrackedAttempt) -> bool:
        """Whether it is still to be sent, as of its last review."""
        attempts = self._attempts
        return attempts.is_open(tracked) and not (tracked.is_stopping or attempts.is_there(tracked))


def _orders_for(gang: list[_Parcel], pods: list[Pod]) -> list[Order]:
    orders = []
    for each, pod in zip(gang, pods, strict=True):
        if pod.spec.resource_claims:
            launch = each.launch
            booked = amounts_in(launch.job.all_roles()[launch.role].resources)
            orders.append(Order(pod, launch.node, booked, launch.gpus, each.claims))
    return orders


def _excess_of(parcel: _Parcel, pod: Pod) -> str | None:
    """The CPU and memory that go with GPUs were not known when its template was checked."""
    asked = requests_of(pod.spec) if parcel.manifest else Amounts()
    for name, booked in (("cpu", parcel.launch.cpu), ("memory", parcel.launch.memory)):
        if asked[name] > booked:
            amount = format_resource(name, asked[name])
            return f"its resources must cover the {amount} of its other containers"
    return None
