"""Allocating the claims of a gang that the core has placed, before any of its pods is sent.

The API server lets two claims have one device. So each allocation is written, then awaited in the
watch, which by then has shown every earlier one, and only then checked for a rival. All that a new
server needs is on the claims themselves.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from tidecell.backends.kubernetes.claims.allocator import Pick
from tidecell.backends.kubernetes.claims.devices import Device, footprint_in
from tidecell.backends.kubernetes.claims.objects import (
    ClaimSpec,
    Consumer,
    DeviceId,
    ResourceClaim,
    claims_of,
)
from tidecell.backends.kubernetes.claims.rules import ClaimRules
from tidecell.backends.kubernetes.claims.writing import ClaimWriter, Manifest, allocation_of
from tidecell.backends.kubernetes.client.amounts import Amounts
from tidecell.backends.kubernetes.client.api import ApiError
from tidecell.backends.kubernetes.client.objects import Key, Metadata, Pod
from tidecell.backends.kubernetes.client.selectors import selects_node
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.vocabulary import SCHEDULER
from tidecell.backends.kubernetes.volumes.binding import BindingError

_BETWEEN_LOOKS = 0.05
_PATIENCE = 60.0  # With a controller or a watch that is behind.
_TIME_FOR_RIVALS = 1.0  # For another scheduler to write what it chose before it saw Tidecell's.
_MOST_FOR_RIVALS = 5.0  # A busy one must not keep Tidecell's pods waiting for ever.


@dataclass(slots=True)
class Order:
    """One pod that is to have its devices."""

    pod: Pod
    node: str
    booked: Amounts  # By the core.
    gpus: tuple[int, ...]
    own: dict[Key, Manifest]  # The spec of each claim that is Tidecell's to make.


@dataclass(slots=True)
class _Write:
    claim: ResourceClaim
    order: Order  # The first of its pods.
    consumers: list[Consumer] = field(default_factory=list)
    picks: list[Pick] | None = None  # None if it is allocated already.

    @property
    def held(self) -> list[DeviceId]:
        return [pick.device.id for pick in self.picks or () if pick.is_held]


class _NotYetError(BindingError):
    """Something is in the way that should soon be gone."""


class ClaimBinder:
    """Its methods raise BindingError if the pods must be placed anew."""

    def __init__(self, cache: ClusterCache, rules: ClaimRules, writer: ClaimWriter) -> None:
        self._cache = cache
        self._rules, self._usage = rules, rules.usage
        self._writer = writer
        self._rivals: set[str] = set()  # Other schedulers' pods that wait for devices.
        self._calm_at = 0.0  # By then their schedulers have acted on the latest news.
        cache.pods.listeners.append(self._pod_changed)
        cache.resource_claims.listeners.append(self._claim_changed)

    async def allocate(self, orders: Callable[[], list[Order]]) -> None:
        """`orders` gives those that are still wanted, as they are now."""
        began = time.monotonic()
        give_up_at = began + _PATIENCE
        while True:
            try:
                if not self._are_rivals_busy(began):
                    writes = self._plan(orders())
                    break
            except _NotYetError:
                if time.monotonic() > give_up_at:
                    raise
            await asyncio.sleep(_BETWEEN_LOOKS)
        promises = {d: (w.claim.key, w.order.pod.key) for w in writes for d in w.held}
        self._usage.promised |= promises
        self._usage.touch_devices(promises)
        try:
            # All are awaited, so that none is still on its way when the gang is given up.
            results = await asyncio.gather(*map(self._write, writes), return_exceptions=True)
        finally:
            for device in promises:
                del self._usage.promised[device]
            self._usage.touch_devices(promises)
        if error := next(filter(None, results), None):
            raise error
        if promises and self._rivals:
            await asyncio.sleep(_TIME_FOR_RIVALS)

    def check(self, orders: Sequence[Order]) -> None:
        """Just before the pods are sent."""
        for order in orders:
            for claim in self._claims_of(order):
                who = f"its resource claim {claim.key[1]}"
                is_reserved = order.own or claim.is_reserved_for(order.pod.uid)
                if not (is_reserved and self._reaches(claim, order.node)):
                    raise BindingError(f"{who} is no longer allocated for it on {order.node}")
                if taken := next((d for d in claim.held if len(self._usage.holders[d]) > 1), None):
                    raise BindingError(
                        f"another scheduler has given out {taken[2]} of {order.node}"
                    )

    async def reserve_own(self, created: Pod) -> None:
        """The claims' controller would do this too, but later than a kubelet first looks."""
        for key in filter(None, claims_of(created).values()):
            with suppress(ApiError):
                await self._writer.reserve(key, [_consumer(created)])

    def _are_rivals_busy(self, since: float) -> bool:
        """They go first, since a clash does harm even if Tidecell gives way.

        Once either claim on a device is released, kube-scheduler takes the device for free.
        """
        until = min(self._calm_at, since + _MOST_FOR_RIVALS)
        return bool(self._rivals) and time.monotonic() < until

    def _plan(self, orders: list[Order]) -> list[_Write]:
        writes: dict[Key, _Write] = {}
        for order in orders:
            for claim in self._claims_of(order):
                write = writes.setdefault(claim.key, _Write(claim, order))
                if not (order.own or claim.is_reserved_for(order.pod.uid)):
                    write.consumers.append(_consumer(order.pod))
        self._release_leftovers(list(writes.values()), {order.pod.uid for order in orders})
        lacking: dict[Key, list[_Write]] = {}
        for write in writes.values():
            if not write.claim.status.allocation:
                lacking.setdefault(write.order.pod.key, []).append(write)
        taken: set[DeviceId] = set()
        for own in lacking.values():
            picks = self._pick(own[0].order, [write.claim for write in own], taken)
            for position, write in enumerate(own):
                write.picks = [pick for pick in picks if pick.option.claim == position]
                taken.update(write.held)
        return [write for write in writes.values() if write.picks is not None or write.consumers]

    def _release_leftovers(self, writes: list[_Write], uids: set[str]) -> None:
        """What an earlier try allocated is kept only if it is all that this one needs."""
        leftovers = [
            write
            for write in writes
            if write.claim.status.allocation and self._usage.is_leaving(write.claim)
            if all(pod and pod.uid in uids for pod in self._usage.users_of(write.claim))
        ]
        is_whole = all(write.claim.status.allocation for write in writes) and all(
            self._reaches(write.claim, write.order.node)
            and self._usage.on(write.order.node).booked.keys() >= {*write.claim.held}
            for write in leftovers
        )
        if leftovers and not is_whole:
            for claim in (write.claim for write in leftovers):
                self._writer.release(claim, [each.uid for each in claim.status.reserved_for])
            raise _NotYetError("its resource claims still have the devices of an earlier try")

    def _pick(self, order: Order, claims: list[ResourceClaim], taken: set[DeviceId]) -> list[Pick]:
        devices, usage = self._cache.devices.on(order.node), self._usage
        asks = tuple(claim.spec.devices.ask for claim in claims)
        allocator, there = self._rules.prospect(asks, order.node).allocator, usage.on(order.node)

        def is_held(device: Device) -> bool:
            return device.id in usage.holders or device.id in usage.promised

        def preference(device: Device) -> tuple[bool, bool]:
            return devices.index_of.get(device.id) not in order.gpus, is_held(device)

        usable = [d for d in devices.offered if there.is_open(d.id) and d.id not in taken]
        footprint = footprint_in(order.booked, devices.amounts)
        if (picks := allocator.solve(sorted(usable, key=preference), footprint)) is None:
            raise BindingError(f"{order.node} no longer has the devices for its resource claims")
        if held := next((p.device for p in picks if p.is_held and is_held(p.device)), None):
            raise _NotYetError(f"the last claim on {held.id[2]} of {order.node} was not released")
        return picks

    def _claims_of(self, order: Order) -> list[ResourceClaim]:
        found = {}
        for name, key in claims_of(order.pod).items():
            claim = self._cache.resource_claims.items.get(key) if key else None
            if key and not claim and key in order.own:
                metadata = Metadata(key[1], key[0])
                claim = ResourceClaim(metadata, msgspec.convert(order.own[key], ClaimSpec))
            if not claim:
                raise _NotYetError(f"its resource claim {key[1] if key else name} does not exist")
            if claim.metadata.deletion_timestamp:
                raise BindingError(f"its resource claim {claim.key[1]} is being deleted")
            if self._writer.is_being_undone(claim):
                raise _NotYetError(f"its resource claim {claim.key[1]} is being released")
            found[claim.key] = claim
        return list(found.values())

    async def _write(self, write: _Write) -> None:
        claim, writer = write.claim, self._writer
        who = f"its resource claim {claim.key[1]}"
        try:
            if write.picks is None:
                written = await writer.reserve(claim.key, write.consumers)
            else:
                classes, config = self._cache.devices.classes, claim.spec.devices.config
                allocation = allocation_of(write.picks, config, classes)
                if not claim.uid:
                    await writer.create(claim.key, write.order.own[claim.key])
                written = await writer.allocate(claim.key, claim.uid, allocation, write.consumers)
        except ApiError as error:
            raise BindingError(f"{who} cannot be allocated: {error}") from None
        if write.picks is not None and written.held != write.held:
            raise BindingError(f"{who} was allocated by another scheduler meanwhile")
        give_up_at = time.monotonic() + _PATIENCE
        while not self._cache.resource_claims.has_seen(written):
            if time.monotonic() > give_up_at:
                raise BindingError(f"the allocation of {who} did not show in time")
            await asyncio.sleep(_BETWEEN_LOOKS)

    def _reaches(self, claim: ResourceClaim, name: str) -> bool:
        node, allocation = self._cache.node(name), claim.status.allocation
        return bool(node and allocation and selects_node(allocation.node_selector, node))

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        if pod and pod.spec.resource_claims and pod.spec.scheduler_name != SCHEDULER:
            (self._rivals.add if new and new.is_pending else self._rivals.discard)(pod.uid)
            self._calm_at = time.monotonic() + _TIME_FOR_RIVALS

    def _claim_changed(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        if old and old.held and not (new and new.held):
            self._calm_at = time.monotonic() + _TIME_FOR_RIVALS


def _consumer(pod: Pod) -> Consumer:
    return Consumer("pods", pod.metadata.name, pod.uid)
