"""`Client.placement_group`: bundles that Tidecell grants to a Ray program."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from math import ceil
from secrets import token_hex
from typing import TYPE_CHECKING, Any, Self

from tidecell.client.errors import ServerError
from tidecell.client.requests import job_of
from tidecell.client.workloads import Workloads
from tidecell.messages.states import FINISHED
from tidecell.specs import InputError

if TYPE_CHECKING:
    from tidecell.specs import Job

_LOOK_EVERY = 0.2
_EXTRA = "extra"

_log = logging.getLogger("tidecell.client")

Listener = Callable[[Any], None] | None


def grant_job(
    bundles: Sequence[Mapping[str, float]], strategy: str, up_to: int | None, fields: dict[str, Any]
) -> "Job":
    import ray

    if not ray.is_initialized():
        raise InputError("a placement group is for a Ray driver: call ray.init() first")
    if not bundles or (up_to is not None and up_to < len(bundles)):
        raise InputError("there must be at least one bundle, and no more than up_to")
    roles = {
        f"bundles-{number}": {"replicas": len(list(alike)), "resources": _resources(bundle)}
        for number, (bundle, alike) in enumerate(groupby(bundles), 1)
    }
    if up_to and up_to > len(bundles):
        further = f"0..{up_to - len(bundles)}"
        roles[_EXTRA] = {"replicas": further, "resources": _resources(bundles[-1])}
    own = {"roles": roles, "strategy": strategy, "driver": ray.get_runtime_context().get_job_id()}
    return job_of(None, {"name": f"bundles-{token_hex(3)}"} | fields | own)


def _resources(bundle: Mapping[str, float]) -> dict[str, Any]:
    rest = dict(bundle)
    cpu, gpu, memory = (rest.pop(name, 0) for name in ("CPU", "GPU", "memory"))
    return {"cpu": cpu, "gpu": gpu, "memory": f"{ceil(memory)}B", "custom": rest}


class Grant:
    """Leaving its `with` block gives everything back, as does the end of the driver."""

    def __init__(self, client: Workloads, job: int, on_grow: Listener, on_shrink: Listener) -> None:
        self.job = job
        self.group: Any = None  # Of the bundles that were asked for, while it has them.
        self.extra: list[Any] = []  # A group for each further bundle.
        self._client = client
        self._on_grow, self._on_shrink = on_grow, on_shrink
        self._seen: set[str] = set()
        self._ending = ""
        self._changed = threading.Condition()
        self._follower = threading.Thread(target=self._follow, daemon=True)
        self._follower.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait(self, timeout: float | None = None) -> Any:
        """The group, once it has one. Raises TimeoutError, or InputError if its job has ended."""
        with self._changed:
            if not self._changed.wait_for(lambda: self.group or self._ending, timeout):
                why = self._client.why(self.job)["reason"]["message"]
                raise TimeoutError(f"the bundles are still waiting: {why}")
            if not self.group:
                raise InputError(f"the bundles will not come: {self._ending}")
            return self.group

    def close(self) -> None:
        self._on_grow = self._on_shrink = None
        with suppress(InputError):  # The job is deleted.
            self._client.cancel(self.job)
        if threading.current_thread() is not self._follower:
            self._follower.join()

    def _follow(self) -> None:
        while not self._ending:
            try:
                self._take(self._client.job(self.job))
            except ServerError:
                pass  # The groups outlast a restart of the server.
            except Exception as error:  # The job is deleted, the client closed or Ray shut down.
                self._end(str(error))
            time.sleep(0 if self._ending else _LOOK_EVERY)

    def _take(self, job: dict[str, Any]) -> None:
        parts: dict[str, list[dict[str, Any]]] = {}
        for replica in job["replicas"]:
            if replica["address"]:
                parts.setdefault(replica["address"].partition(":")[0], []).append(replica)
        running = {id_ for id_, own in parts.items() if all(r["phase"] == "running" for r in own)}
        for group in [*self.extra, *filter(None, [self.group])]:
            if group.id.hex() not in running:
                self._give_up(group)
        for id_ in parts.keys() - running - self._seen:
            self._seen.add(id_)
            _remove(_group_of(id_))  # It was stopped before the program heard of it.
        for id_ in sorted(running - self._seen, key=lambda id_: parts[id_][0]["role"] == _EXTRA):
            self._receive(id_, is_extra=parts[id_][0]["role"] == _EXTRA)
        if job["state"] in FINISHED:
            self._end((job["reason"] or {"message": job["state"]})["message"])

    def _receive(self, id_: str, is_extra: bool) -> None:
        self._seen.add(id_)
        group = _group_of(id_)
        with self._changed:
            if is_extra:
                self.extra = [*self.extra, group]
            else:
                self.group = group
            self._changed.notify_all()
        _call(self._on_grow, group)

    def _give_up(self, group: Any) -> None:
        """Once the program has been told, nobody need wait for the rest of the grace."""
        self.extra = [each for each in self.extra if each is not group]
        self.group = None if group is self.group else self.group
        _call(self._on_shrink, group)
        _remove(group)

    def _end(self, why: str) -> None:
        with self._changed:
            self._ending = why
            self._changed.notify_all()


def _group_of(id_: str) -> Any:
    from ray import PlacementGroupID
    from ray.util.placement_group import PlacementGroup

    return PlacementGroup(PlacementGroupID(bytes.fromhex(id_)))


def _remove(group: Any) -> None:
    import ray

    if ray.is_initialized():
        ray.util.remove_placement_group(group)


def _call(listener: Listener, group: Any) -> None:
    try:
        if listener:
            listener(group)
    except Exception:
        _log.exception("a listener to a placement group failed")
