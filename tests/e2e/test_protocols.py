"""Real clients of each protocol, which play matches through the gateway and through Traefik."""

import signal
import socket
from contextlib import suppress

import grpc
import pytest

from tests.live import eventually, need
from tests.protocols import OWNER, PROTOCOLS, Players, documents, play
from tests.serving import fetch
from tests.traefik import traefik_for


def settles(live, ready, version="v1"):
    def has_settled(name):
        found = live.client.service(name)
        states = [each["state"] for each in found["replicas"]]
        return (states, found["version"]) == (["ready"] * ready, version)

    eventually(lambda: all(map(has_settled, PROTOCOLS)))


def test_no_match_is_cut_by_scaling_a_rollout_an_eviction_or_a_restart(live):
    fields = {"tenant": "lab/a", "resources": {"gpu": 1, "cpu": 0.01}, "replicas": "0..2"}
    fields |= {"scale_on": "in_flight", "capacity": 1, "forecast": False, "version": "v1"}
    fields |= {"rollout": {"step_time": 0.3}}
    live.up(gpus=8).apply(f"{OWNER}---\n{documents(**fields)}")
    services = [live.client.service(name) for name in PROTOCOLS]
    assert [(each["url"].partition(":")[0], each["ready"]) for each in services] == [
        (protocol, 0) for protocol in PROTOCOLS
    ]
    with Players([each["url"] for each in services]) as players:
        eventually(lambda: all(len(servers) == 2 for servers in players.latest()))

        fields["replicas"] = "0..1"
        live.apply(documents(**fields))
        settles(live, 1)

        live.apply(documents(**fields | {"version": "v2"}))
        settles(live, 1, "v2")
        eventually(lambda: all({s[:2] for s in each} == {"v2"} for each in players.latest()))

        before = set().union(*players.latest())
        live.submit("owner", ["true"], tenant="lab/b", gpu=8)
        live.reaches("owner", "succeeded")
        eventually(lambda: not before & set().union(*players.latest()))
        assert live.printed().count("its loan was called back for owner") == len(PROTOCOLS)

        def more_are_played():
            seen = {protocol: len(servers) for protocol, servers in players.servers.items()}
            eventually(
                lambda: (
                    players.latest()
                    and all(len(players.servers[p]) > n + 3 for p, n in seen.items())
                )
            )

        before = players.latest()
        live.down(signal.SIGKILL)
        more_are_played()
        live.up(gpus=8)
        more_are_played()
        assert players.latest() == before
    assert players.failures == []
    assert (live.state / "gateway.log").read_text() == ""


def test_traefik_carries_each_protocol(live):
    need("traefik")
    fields = {"gateway": False, "version": "v1", "replicas": 2, "public": True}
    live.up().apply(documents(**fields))
    settles(live, 2)
    entry_points = {"default/udp": "udp", "default/tcp": "tcp", "web": "tcp"}
    with traefik_for(live, entry_points) as at:

        def server_of(protocol, **options):
            address = at.get(f"default/{protocol}", at["web"])
            return play(protocol, address, f"{protocol}.default", pause=0, **options)

        def carries_udp():
            with socket.socket(type=socket.SOCK_DGRAM) as probe, suppress(OSError):
                probe.settimeout(0.5)
                probe.connect(("127.0.0.1", int(at["default/udp"].partition(":")[2])))
                probe.send(b"anyone there?")
                return probe.recv(100)

        def status_of(host):
            return fetch(f"http://{at['web']}", headers={"Host": host})[0]

        eventually(lambda: status_of("http.default") == 426 and carries_udp())
        for protocol in PROTOCOLS:
            assert len({server_of(protocol) for _ in range(4)}) == 2, protocol

        live.apply(documents(**fields | {"public": False}))
        assert set(live.http("GET", "/v1/traefik").json()) == {"http"}
        eventually(lambda: status_of("grpc.default") == 401)
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            server_of("grpc")
        token = live.user("ann", tenant="default").token
        assert server_of("grpc", metadata=[("authorization", f"Bearer {token}")])
