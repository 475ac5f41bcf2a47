"""Running an admin's check command on a node, in a pod of its own."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from math import ceil
from typing import Any

from tidecell.backends.kubernetes import vocabulary as words
from tidecell.backends.kubernetes.client.api import Api, ApiError
from tidecell.backends.kubernetes.client.objects import Key, Pod, pods_in
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.pods.endings import ending_of_own, hitch_of, main_status
from tidecell.backends.kubernetes.pods.render import literal_argv, merge
from tidecell.messages.exit_codes import ending_of
from tidecell.messages.health import Verdict
from tidecell.messages.inputs import Cause
from tidecell.node.measuring.checker import OUTPUT_KEPT, timed_out
from tidecell.specs import HealthCheck

_LOOK_EVERY = 0.25
_TIME_TO_START = 600.0  # Its image may have to be pulled.
_TIME_TO_GO = 30.0


@dataclass(eq=False, repr=False)
class CheckPods:
    """A node's check always has the same name, so that stuck ones cannot pile up."""

    _api: Api
    _cache: ClusterCache
    _identity: str
    _delete: Callable[[Pod], None]

    async def run(self, node: str, check: HealthCheck, variables: dict[str, str]) -> Verdict:
        digest = sha256(node.encode()).hexdigest()[:16]
        key, pods = (words.JOBS_NAMESPACE, f"check-{digest}-{self._identity}"), self._cache.pods
        try:
            if earlier := pods.items.get(key):
                self._delete(earlier)
                if not await _within(_TIME_TO_GO, lambda: key not in pods.items):
                    return Verdict("failed", "the pod of the check before it does not end")
            async with asyncio.timeout(_TIME_TO_GO):
                await self._api.insist("POST", pods_in(key[0]), _pod(key, node, check, variables))
            return await self._verdict(key, check)
        except (ApiError, TimeoutError) as error:
            return Verdict("not_run", "its pod could not be made", str(error)[-OUTPUT_KEPT:])
        finally:
            if pod := pods.items.get(key):
                self._delete(pod)

    async def _verdict(self, key: Key, check: HealthCheck) -> Verdict:
        pods = self._cache.pods

        def has_started() -> bool:
            if not (pod := pods.items.get(key)):
                return False
            main = main_status(pod)
            return bool(pod.is_finished or hitch_of(pod) or (main and not main.state.waiting))

        def is_over() -> bool:
            pod = pods.items.get(key)
            return not pod or bool(hitch_of(pod) or ending_of_own(pod))

        if not await _within(_TIME_TO_START, has_started):
            return Verdict("not_run", "its pod did not start")
        if not await _within(check.timeout, is_over):
            return timed_out(check)
        if not (pod := pods.items.get(key)):
            return Verdict("not_run", "its pod was deleted")
        if hitch := hitch_of(pod):
            return Verdict("not_run", f"its pod has {hitch.reason}", hitch.message[-OUTPUT_KEPT:])
        cause, code, remark = ending_of_own(pod) or (Cause.LOST, None, "")
        if cause is not Cause.EXITED:
            return Verdict("not_run", "its pod was stopped", remark[-OUTPUT_KEPT:])
        if code:
            return Verdict("failed", f"it {ending_of(code)}", remark.strip()[-OUTPUT_KEPT:])
        return Verdict("passed")


async def _within(seconds: float, holds: Callable[[], bool]) -> bool:
    loop = asyncio.get_running_loop()
    until = loop.time() + seconds
    while not holds() and loop.time() < until:
        await asyncio.sleep(_LOOK_EVERY)
    return holds()


def _pod(key: Key, node: str, check: HealthCheck, variables: dict[str, str]) -> dict[str, Any]:
    # It asks for no GPU, since they may all be in use, but NVIDIA's runtime shows it every one.
    variables = variables | {words.VISIBLE_GPUS: "all"}
    main = {
        "name": words.MAIN_CONTAINER,
        "image": check.image,
        "command": literal_argv(check.command),
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    defaults = {
        "tolerations": [{"operator": "Exists"}],
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 1,
        "containers": [main],
    }
    fixed = {
        "nodeName": node,
        "restartPolicy": "Never",
        "activeDeadlineSeconds": ceil(_TIME_TO_START + check.timeout),  # If no server ends it.
    }
    own = {"metadata": {"name": key[1], "namespace": key[0]}, "spec": fixed}
    base = {"apiVersion": "v1", "kind": "Pod", "spec": defaults}
    pod: dict[str, Any] = merge(merge(base, check.pod), own)
    return pod
