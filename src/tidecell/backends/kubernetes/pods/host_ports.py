"""The ports of their nodes at which players reach the replicas of a public service."""

from itertools import chain

from tidecell.backends.kubernetes.client.objects import Node, Pod, PodSpec
from tidecell.backends.kubernetes.cluster.cache import ClusterCache
from tidecell.backends.kubernetes.files.storage import Manifest
from tidecell.messages.actions import Launch

# Clear of Agones' ports, of NodePorts, and of those from which a node makes connections.
HOST_PORTS = range(20000, 22000)

_NEAREST_THE_PLAYERS = ("ExternalIP", "ExternalDNS", "InternalIP")
_BETWEEN_SERVICES = 617  # Prime to the number of ports, so that services begin far apart.


def ports_for(launch: Launch, pod: Pod, port: int, cache: ClusterCache) -> list[Manifest]:
    """What a container needs for its `port` to be one of its node's too, for TCP and UDP."""
    if _on_the_host(pod.spec, port):
        return []  # Its template has seen to that.
    others = (each for each in cache.on.get(launch.node, {}).values() if each.pod.key != pod.key)
    taken = {number for each in others for number, _, _ in each.constraints.ports}
    # Each replica begins elsewhere, since the cache may not show a pod that was only just sent.
    service, serial = map(int, launch.attempt.split("."))
    first = (service * _BETWEEN_SERVICES + serial) % len(HOST_PORTS)
    in_turn = chain(HOST_PORTS[first:], HOST_PORTS[:first])
    # With none free, the check before the pod is sent finds the clash.
    free = next((each for each in in_turn if each not in taken), HOST_PORTS[first])
    return [{"containerPort": port, "hostPort": free, "protocol": each} for each in ("TCP", "UDP")]


def public_address(pod: Pod, port: int, node: Node) -> str | None:
    """None if that port of the pod is not on its node."""
    hosts = {each.type: each.address for each in reversed(node.status.addresses)}
    host = next((hosts[kind] for kind in _NEAREST_THE_PLAYERS if kind in hosts), None)
    number = _on_the_host(pod.spec, port)
    return f"{f'[{host}]' if ':' in host else host}:{number}" if host and number else None


def _on_the_host(spec: PodSpec, port: int) -> int | None:
    if spec.host_network:
        return port
    ports = (each for container in spec.containers for each in container.ports)
    return next((p.host_port for p in ports if p.container_port == port and p.host_port), None)
