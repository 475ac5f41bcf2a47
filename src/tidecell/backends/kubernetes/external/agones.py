"""Agones' game servers. Whether one has a match shows on its GameServer, and not on its pod."""

from collections.abc import Iterable

from tidecell.backends.kubernetes.client.objects import GameServer, Key, Pod
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.external.register import Register
from tidecell.messages.records import WorkloadRecord

_FLEET = "agones.dev/fleet"
_IN_USE = ("Allocated", "Reserved")  # Agones itself deletes neither in a scale-down.


def is_game_server(pod: Pod) -> bool:
    owner = pod.controller
    return bool(
        owner and owner.kind == "GameServer" and owner.api_version.startswith("agones.dev/")
    )


def game_server_of(pod: Pod, cache: ClusterCache) -> GameServer | None:
    """A GameServer's pod has its name."""
    return cache.game_servers.items.get(pod.key) if is_game_server(pod) else None


def fleet_of(server: GameServer | None) -> Key | None:
    name = server.metadata.labels.get(_FLEET) if server else None
    return (server.metadata.namespace, name) if server and name else None


class Allocations:
    """The guests that are game servers in use. The core protects them as a budget would."""

    def __init__(self, cache: ClusterCache, register: Register) -> None:
        self._cache = cache
        self._register = register
        self._in_use: dict[int, str] = {}  # By workload.
        self._changed: set[Key] = set()
        cache.game_servers.listeners.append(self._server_changed)

    def of(self, workload: int) -> str:
        """What stands for the name of its budget, if it is in use."""
        return self._in_use.get(workload, "")

    def changed(self, new: Iterable[WorkloadRecord]) -> set[int]:
        """The workloads that have come into use, or left it, since the last call."""
        keys, self._changed = self._changed, set()
        if not (self._cache.game_servers.items or self._in_use):
            return set()
        pods = filter(None, map(self._cache.pods.items.get, keys))
        records = {r.id: r for r in (*map(self._register.record_of, pods), *new) if r}
        before = self._in_use
        known = self._register.records
        self._in_use = {k: v for k, v in before.items() if k in known and k not in records}
        for id_, record in records.items():
            for pod in filter(None, self._register.pods_of(record.guest)):
                server = game_server_of(pod, self._cache)
                if server and _is_in_use(server):
                    self._in_use[id_] = f"implied by the match on GameServer {server.title}"
        return before.keys() ^ self._in_use.keys()

    def _server_changed(self, old: GameServer | None, new: GameServer | None) -> None:
        if _is_in_use(old) != _is_in_use(new):
            self._changed.update(each.key for each in (old, new) if each)


def _is_in_use(server: GameServer | None) -> bool:
    return server is not None and server.status.state in _IN_USE
