"""Asking each node's agent for its signals, and telling it whom to hold back."""

import asyncio
import logging
import time
from base64 import b64decode
from collections.abc import Mapping, Sequence
from secrets import token_urlsafe

import aiohttp
import msgspec

from tidecell.backends.kubernetes.client.amounts import cpu_limit_of
from tidecell.backends.kubernetes.client.api import Api, ApiError
from tidecell.backends.kubernetes.client.objects import Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache, Resident
from tidecell.backends.kubernetes.cluster.inventory import Booked
from tidecell.backends.kubernetes.pods.attempts import Attempts
from tidecell.backends.kubernetes.pods.endings import hitch_of
from tidecell.backends.kubernetes.vocabulary import HOME
from tidecell.messages.agents import AGENT_PORT, AgentReport, CheckpointPlace, HostedPod, Roster
from tidecell.messages.signals import Check

_NAME = "tidecell-node"  # Of the DaemonSet, and of the Secret with its token.
_PATIENCE = 5.0
_TIME_TO_START = 300.0  # For an agent's pod, whose image may have to be pulled.
_TIME_TO_SETTLE = 30.0  # For a ready agent to be reachable, or for a deleted one to be replaced.
_AT_ONCE = 64
_LONGEST_REPORT = 2**22

_log = logging.getLogger(__name__)


class Agents:
    """The server's calls to the agents on the nodes."""

    def __init__(self, api: Api, cache: ClusterCache, attempts: Attempts, booked: Booked) -> None:
        self.quotas: dict[str, dict[str, float]] = {}
        self.set_aside: Mapping[str, Sequence[int]] = {}
        self.by_node: dict[str, Pod] = {}
        # The jobs whose first checkpoint the agents watch for, and those that they have seen.
        self.watched: dict[int, CheckpointPlace] = {}
        self.checkpointed: set[int] = set()
        self._api = api
        self._cache = cache
        self._attempts = attempts
        self._booked = booked
        self._checks: dict[str, list[Check]] = {}
        self._due_until: dict[str, float] = {}  # By node.
        self._token = ""
        self._has_asked = asyncio.Event()
        self._session: aiohttp.ClientSession | None = None
        self._calls = asyncio.Semaphore(_AT_ONCE)
        cache.pods.listeners.append(self._pod_changed)

    async def get_token(self) -> None:
        path = f"/api/v1/namespaces/{HOME}/secrets"
        secret = {"metadata": {"name": _NAME}, "stringData": {"token": token_urlsafe(32)}}
        try:
            try:
                answer = await self._api.insist("POST", path, secret)
            except ApiError:
                answer = await self._api.insist("GET", f"{path}/{_NAME}")
            self._token = b64decode(msgspec.json.decode(answer)["data"]["token"]).decode().strip()
        except (ApiError, KeyError, ValueError) as error:
            _log.warning("no node agent can be called, for want of the Secret %s: %s", _NAME, error)
        self._has_asked.set()

    async def token(self) -> str:
        await self._has_asked.wait()
        return self._token

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def is_due(self, node: str) -> bool:
        """Whether an agent that does not answer there is likely to soon, as on a new node."""
        return time.monotonic() < self._due_until.get(node, 0.0)

    def checks(self, node: str) -> list[Check]:
        absent = Check("Node agent", False, f"no pod of the DaemonSet {_NAME} has answered there")
        return self._checks.get(node, [absent])

    async def sample(self, only: str | None = None) -> dict[str, AgentReport]:
        known = self._cache.configuration.nodes
        addresses = {
            node: address
            for node, pod in self.by_node.items()
            if node in known and only in (None, node)
            if self._token and (address := pod.address(AGENT_PORT))
        }
        if not only:
            self._checks = {node: each for node, each in self._checks.items() if node in addresses}
            self._due_until = {n: until for n, until in self._due_until.items() if self.is_due(n)}
            self.quotas = {node: each for node, each in self.quotas.items() if node in known}
        calls = (self._call(node, address) for node, address in addresses.items())
        reports = zip(addresses, await asyncio.gather(*calls), strict=True)
        return {node: report for node, report in reports if report}

    def _roster(self, node: str) -> bytes:
        found = map(self._hosted, self._cache.on.get(node, {}).values())
        roster = Roster([each for each in found if each], [*self.set_aside.get(node, ())])
        return msgspec.json.encode(roster)

    def _hosted(self, resident: Resident) -> HostedPod | None:
        pod, node = resident.pod, resident.node
        tracked, booked = self._attempts.at(pod.key), self._booked(pod)
        if not (tracked and resident.amounts and booked):
            return None
        record = tracked.record
        return HostedPod(
            attempt=tracked.attempt,
            uid=pod.uid,
            online=record.online,
            batch=not record.online and record.job.priority >= "P2",
            cpu_request=resident.amounts["cpu"] / 1000,
            cpu_limit=cpu_limit_of(pod.spec),
            quota=self.quotas.get(node, {}).get(tracked.attempt),
            gpus=list(tracked.replica.gpus) if self._cache.is_exact(node) else [],
            memory=booked[1],
            checkpoints=self.watched.get(record.id),
        )

    async def _call(self, node: str, address: str) -> AgentReport | None:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=_PATIENCE),
            headers={"Authorization": f"Bearer {self._token}"},
            raise_for_status=True,
        )
        url = f"http://{address}/sample"
        try:
            async with (
                self._calls,
                # Only once its turn has come, lest it undo a quota that was set meanwhile.
                self._session.post(url, data=self._roster(node), allow_redirects=False) as got,
            ):
                if not 0 < (got.content_length or 0) <= _LONGEST_REPORT:
                    raise aiohttp.ClientPayloadError("its report is empty or too long")
                report = msgspec.json.decode(await got.read(), type=AgentReport)
        except (aiohttp.ClientError, msgspec.DecodeError, TimeoutError) as error:
            detail = f"{address}: {str(error) or 'it did not answer in time'}"
            self._checks[node] = [Check("Node agent", False, detail)]
            return None
        self._checks[node] = [Check("Node agent", True, address), *report.checks]
        for tracked in filter(None, map(self._attempts.by_attempt.get, report.checkpointed)):
            if tracked.replica.node == node:
                self.checkpointed.add(tracked.record.id)
        return report

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old and (known := self.by_node.get(old.spec.node_name)) and known.uid == old.uid:
            del self.by_node[old.spec.node_name]
        pod = new or old
        if not pod or pod.key[0] != HOME or pod.says("app.kubernetes.io/name") != _NAME:
            return
        if new and new.is_live and new.status.phase == "Running":
            self.by_node[new.spec.node_name] = new
        wait = _TIME_TO_START if new and not new.is_ready else _TIME_TO_SETTLE
        self._due_until[pod.spec.node_name] = 0.0 if hitch_of(pod) else time.monotonic() + wait
