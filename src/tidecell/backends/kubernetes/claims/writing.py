"""Writing allocations and reservations to claims, and taking them back."""

import asyncio
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec

from tidecell.backends.kubernetes.claims.allocator import Classes, Pick
from tidecell.backends.kubernetes.claims.objects import (
    FINALIZER,
    Consumer,
    ResourceClaim,
    claims_in,
    path_of_claim,
)
from tidecell.backends.kubernetes.client.api import MERGE_PATCH, Api, ApiError
from tidecell.backends.kubernetes.client.objects import Key, Pod, path_of
from tidecell.backends.kubernetes.vocabulary import MANAGED, OWNER
from tidecell.backends.tasks import Tasks

Manifest = dict[str, Any]

_AT_ONCE = 32
_TRIES = 5
_AFTER_A_REFUSAL = 10.0
_REPLACING = "application/merge-patch+json"  # It replaces a list, where the other would add to it.
_APPLYING = "application/apply-patch+yaml"

_log = logging.getLogger(__name__)


class ClaimWriter:
    """Each request is harmless to repeat. Build it inside the event loop."""

    def __init__(self, api: Api, identity: str, tasks: Tasks) -> None:
        self._api = api
        self._identity = identity
        self._tasks = tasks
        self._requests = asyncio.Semaphore(_AT_ONCE)
        self._undoing: dict[Key, str] = {}  # The version of each that is to be written over.

    async def create(self, key: Key, spec: Manifest) -> None:
        metadata = {"name": key[1], "labels": MANAGED, "annotations": {OWNER: self._identity}}
        try:
            await self._ask("POST", claims_in(key[0]), {"metadata": metadata, "spec": spec})
        except ApiError as error:
            if error.code != 409:  # An earlier try got through.
                raise

    async def allocate(
        self, key: Key, uid: str, allocation: Manifest, consumers: Sequence[Consumer]
    ) -> ResourceClaim:
        """Returns the claim as it then is, which another scheduler may have allocated first."""
        path, tries = path_of_claim(key), _TRIES
        protection = {"metadata": {"finalizers": [FINALIZER], **({"uid": uid} if uid else {})}}
        while not (claim := await self._ask("PATCH", path, protection)).status.allocation:
            # With its version, since its controller takes the finalizer off one with no allocation.
            patch = {
                "metadata": {"resourceVersion": claim.metadata.resource_version},
                "status": {"allocation": allocation, "reservedFor": consumers},
            }
            try:
                return await self._ask("PATCH", f"{path}/status", patch)
            except ApiError as error:
                if error.code != 409 or not (tries := tries - 1):
                    raise
        return claim

    async def reserve(self, key: Key, consumers: Sequence[Consumer]) -> ResourceClaim:
        """The API server refuses this if the claim has no allocation."""
        patch = {"status": {"reservedFor": consumers}}
        return await self._ask("PATCH", f"{path_of_claim(key)}/status", patch)

    def release(self, claim: ResourceClaim, uids: Collection[str]) -> None:
        """End these reservations, and with the last also the allocation, as its controller does."""
        left = [each for each in claim.status.reserved_for if each.uid not in uids]
        status: Manifest = {"reservedFor": left or None}
        if not left and FINALIZER in claim.metadata.finalizers:
            status |= {"allocation": None, "devices": None}
        patch = {"metadata": {"resourceVersion": claim.metadata.resource_version}, "status": status}
        self._undo(claim, "PATCH", f"{path_of_claim(claim.key)}/status", patch)

    def delete(self, claim: ResourceClaim) -> None:
        self._undo(claim, "DELETE", path_of_claim(claim.key), {"preconditions": {"uid": claim.uid}})

    def list_claims(self, pod: Pod, names: Mapping[str, str]) -> None:
        """Become an owner of these entries of a pod's status, so that no other can drop them."""
        entries = [{"name": entry, "resourceClaimName": name} for entry, name in names.items()]
        body = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": pod.metadata.name, "uid": pod.uid},
            "status": {"resourceClaimStatuses": entries},
        }

        async def send() -> None:
            path = path_of(pod.key, "status") + "?fieldManager=tidecell-claims"
            try:
                async with self._requests:
                    await self._api.insist("PATCH", path, body, _APPLYING)
            except ApiError as error:
                if error.code not in (404, 409):
                    _log.warning("cannot list the resource claims of %s: %s", pod.title, error)

        self._tasks.start(send())

    def is_being_undone(self, claim: ResourceClaim) -> bool:
        """Whether nothing can be told from this copy until the watch has news."""
        return self._undoing.get(claim.key) == claim.metadata.resource_version

    def claim_changed(self, old: ResourceClaim | None, _: ResourceClaim | None) -> None:
        if old:
            self._undoing.pop(old.key, None)

    def _undo(self, claim: ResourceClaim, method: str, path: str, body: Manifest) -> None:
        async def send() -> None:
            kind = _REPLACING if method == "PATCH" else "application/json"
            try:
                async with self._requests:
                    await self._api.insist(method, path, body, kind)
            except ApiError as error:
                if error.code not in (404, 409):
                    _log.warning("cannot release the resource claim %s: %s", claim.title, error)
                    await asyncio.sleep(_AFTER_A_REFUSAL)
                    self._undoing.pop(claim.key, None)

        if not self.is_being_undone(claim):
            self._undoing[claim.key] = claim.metadata.resource_version
            self._tasks.start(send())

    async def _ask(self, method: str, path: str, body: object) -> ResourceClaim:
        kind = MERGE_PATCH if method == "PATCH" else "application/json"
        async with self._requests:
            answer = await self._api.insist(method, path, body, kind)
        return msgspec.json.decode(answer, type=ResourceClaim)


def allocation_of(
    picks: Sequence[Pick], own_config: Sequence[Manifest], classes: Classes
) -> Manifest:
    """A claim's `status.allocation`, with the configuration that its driver is to apply."""
    results = [
        dict(zip(("driver", "pool", "device"), device.id, strict=True))
        | {"request": option.name}
        | ({"adminAccess": True} if option.stated.admin_access else {})
        for option, device in picks
    ]
    by_class: dict[str, list[str]] = {}
    for option in dict.fromkeys(pick.option for pick in picks):
        by_class.setdefault(option.stated.device_class_name, []).append(option.name)
    config = [
        each | {"source": "FromClass", "requests": requests}
        for name, requests in by_class.items()
        for each in classes["", name].spec.config
    ]
    met = {name for option, _ in picks for name in (option.name, option.name.partition("/")[0])}
    config += [
        each | {"source": "FromClaim"}
        for each in own_config
        if not each.get("requests") or met.intersection(each["requests"])
    ]
    return {"devices": {"results": results, "config": config}} | _reach_of(picks)


def _reach_of(picks: Sequence[Pick]) -> Manifest:
    """The nodes that can use all the devices."""
    sources = [pick.device.source for pick in picks]
    if node := next((each.node_name for each in sources if each.node_name), None):
        field = {"key": "metadata.name", "operator": "In", "values": [node]}
        return {"nodeSelector": {"nodeSelectorTerms": [{"matchFields": [field]}]}}
    # A slice's selector has just one term.
    terms = [each.node_selector.node_selector_terms[0] for each in sources if each.node_selector]
    term = {
        "matchExpressions": [*dict.fromkeys(r for each in terms for r in each.match_expressions)],
        "matchFields": [*dict.fromkeys(r for each in terms for r in each.match_fields)],
    }
    return {"nodeSelector": {"nodeSelectorTerms": [term]}} if terms else {}
