"""The label by which Services tell the leader's pod from a standby's.

Readiness cannot do that, since Helm and Argo CD wait until every pod of a Deployment is ready.
"""

import asyncio
import logging

import msgspec

from tidecell.backends.kubernetes.client.api import MERGE_PATCH, Api, ApiError, UnreachableError
from tidecell.backends.kubernetes.client.informer import Informer
from tidecell.backends.kubernetes.client.objects import Object
from tidecell.backends.kubernetes.vocabulary import HOME, PREFIX
from tidecell.backends.tasks import Tasks

_LABEL = f"{PREFIX}leader"
_PODS = f"/api/v1/namespaces/{HOME}/pods"
_TRY_AGAIN = 2.0

_log = logging.getLogger(__name__)


class LeaderLabel:
    """Keeps the label on this server's pod, and off any other. Build it inside the event loop."""

    def __init__(self, api: Api, pod: str) -> None:
        self._api = api
        self._pod = pod
        self._tasks = Tasks()
        self._changed = asyncio.Event()
        self._labelled = Informer(api, f"{_PODS}?labelSelector={_LABEL}%3Dtrue", Object)
        self._labelled.listeners.append(lambda *_: self._changed.set())

    def take(self) -> None:
        self._tasks.start(self._keep())

    async def close(self) -> None:
        """The label stays for the next leader to move. A pod that has stopped is not ready."""
        await self._tasks.close()

    async def _keep(self) -> None:
        fault = ""
        while True:
            self._changed.clear()
            try:
                await self._move()
            except (ApiError, UnreachableError, ValueError) as error:
                if fault != str(error):
                    _log.error("alert: cannot point the Services at %s: %s", self._pod, error)
                fault = str(error)
                await asyncio.sleep(_TRY_AGAIN)
            else:
                fault = ""
                await self._changed.wait()

    async def _move(self) -> None:
        if not self._labelled.listed_at:
            await self._labelled.load()
            self._tasks.start(self._labelled.follow())
        for name in {name for _, name in self._labelled.items} ^ {self._pod}:
            value = "true" if name == self._pod else None
            patch = {"metadata": {"labels": {_LABEL: value}}}
            # A pod's status takes labels too. The right to patch the pod itself would let the
            # server change the image of a privileged agent.
            answer = await self._api.ask("PATCH", f"{_PODS}/{name}/status", patch, kind=MERGE_PATCH)
            if msgspec.json.decode(answer, type=Object).metadata.labels.get(_LABEL) != value:
                raise ValueError(f"the API server did not change the label {_LABEL} of {name}")
