"""Putting claims right: those of pods that were never sent, that clash, or that a pod has lost."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from tidecell.backends.kubernetes.claims.objects import ResourceClaim, claims_of
from tidecell.backends.kubernetes.claims.usage import Usage, is_ours_to_bind
from tidecell.backends.kubernetes.claims.writing import ClaimWriter
from tidecell.backends.kubernetes.client.objects import Key, Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.pods.attempts import Attempts
from tidecell.backends.kubernetes.vocabulary import SCHEDULER
from tidecell.messages.inputs import Cause

_BETWEEN_LOOKS = 0.5


@dataclass(eq=False, repr=False)
class Upkeep:
    """It goes by the claims and the stored attempts, so it also clears up after a dead server."""

    _cache: ClusterCache
    _usage: Usage
    _writer: ClaimWriter
    _attempts: Attempts
    _evict: Callable[[Pod, str], None]

    def __post_init__(self) -> None:
        self._unsettled: set[Key] = set()
        self._lost: dict[tuple[Key, str], dict[str, str]] = {}  # Each pod's claims, by entry.
        self._look_at = 0.0
        self._cache.resource_claims.listeners += [self._writer.claim_changed, self._claim_changed]
        self._cache.pods.listeners.append(self._pod_changed)

    @property
    def due(self) -> float:
        return self._look_at if self._unsettled or self._lost else inf

    def review(self, now: float) -> None:
        if now >= self.due:
            self._look_at = now + _BETWEEN_LOOKS
            claims = filter(None, map(self._cache.resource_claims.items.get, self._unsettled))
            self._unsettled = {c.key for c in claims if self._release(c) | self._yield_up(c)}
            while self._lost:
                (key, uid), names = self._lost.popitem()
                if pod := self._cache.pod(key, uid):
                    self._writer.list_claims(pod, names | _listed_in(pod))

    def _release(self, claim: ResourceClaim) -> bool:
        """Returns whether it waits for a pod to be sent, or for its release."""
        if own := self._usage.own_pod_of(claim):
            is_unused = own not in self._cache.pods.items and not claim.metadata.deletion_timestamp
            if is_unused and not self._is_coming(own):
                self._writer.delete(claim)
            return is_unused
        unbound = [pod for pod in self._usage.users_of(claim) if pod and is_ours_to_bind(pod)]
        if given_up := [pod.uid for pod in unbound if not self._is_coming(pod.key)]:
            self._writer.release(claim, given_up)
        return bool(unbound)

    def _is_coming(self, pod: Key) -> bool:
        tracked = self._attempts.at(pod)
        return bool(tracked and (tracked.is_being_sent or not tracked.exit))

    def _yield_up(self, claim: ResourceClaim) -> bool:
        """Another scheduler never checks for a rival, so Tidecell's pod gives way to a late one."""
        claims, usage = self._cache.resource_claims.items, self._usage
        rivals = [
            device
            for device in claim.held
            for other in (claims[key] for key in usage.holders[device] if key != claim.key)
            if not (self._is_ours(other) or usage.is_leaving(other))
        ]
        if not (rivals and self._is_ours(claim)):
            return False
        why = f"another scheduler has given out its device {rivals[0][2]} too"
        for pod in usage.users_of(claim):
            if pod and pod.is_live and pod.spec.node_name:
                tracked = self._attempts.at(pod.key)
                if tracked and not tracked.record.guest:
                    self._attempts.end(tracked, (Cause.LOST, None, why))
                else:
                    self._evict(pod, why)
        return True

    def _is_ours(self, claim: ResourceClaim) -> bool:
        usage = self._usage
        return bool(
            usage.own_pod_of(claim) or (usage.users_of(claim) and usage.is_for_guests(claim))
        )

    def _claim_changed(self, _: ResourceClaim | None, new: ResourceClaim | None) -> None:
        if new:
            self._unsettled.add(new.key)
            self._unsettled.update(*(self._usage.holders[device] for device in new.held))

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        if pod and pod.spec.resource_claims and not (old and new):
            for key in filter(None, claims_of(pod).values()):
                self._claim_changed(None, self._cache.resource_claims.items.get(key))
        # Kubernetes 1.34's controller may drop one of a pod's claims whenever it lists another,
        # and so go on for ever. Neither a scheduler nor a kubelet could then start that pod.
        if old and new and new.spec.resource_claims and new.spec.scheduler_name == SCHEDULER:
            before, now = _listed_in(old), _listed_in(new)
            if old.uid == new.uid and before.keys() - now.keys():
                self._lost.setdefault((new.key, new.uid), {}).update(before | now)


def _listed_in(pod: Pod) -> dict[str, str]:
    statuses = pod.status.resource_claim_statuses
    return {each.name: each.resource_claim_name for each in statuses if each.resource_claim_name}
