"""One server to a cluster."""

import asyncio
import shutil
import signal
import socket

import pytest

from tests.kubernetes.objects import nodes, pod
from tests.kubernetes.server import Server
from tests.live import PATIENCE, soon
from tidecell.backends.kubernetes.client.api import Api
from tidecell.backends.leader_guard import LeaderGuard

LEASE = "/apis/coordination.k8s.io/v1/namespaces/tidecell/leases/tidecell"
WAITING = "waiting for the Lease"


@pytest.fixture
def second(cluster, tmp_path):
    (tmp_path / "second").mkdir()
    second = Server(tmp_path / "second", cluster.plane)
    yield second
    second.close()


def holder_in(cluster):
    return cluster.plane.get(LEASE)["spec"].get("holderIdentity")


def test_a_second_server_is_refused_while_the_first_lives_and_restarts_do_not_wait(cluster, second):
    first = cluster.up(nodes(1))
    holder = holder_in(cluster)
    assert holder.startswith(socket.gethostname())

    # Even a copy of the state folder is another server, which would undo the first one's work.
    shutil.copytree(first.state, second.state, ignore=shutil.ignore_patterns("url", "*.sock"))
    assert holder in second.cli("up", *second.arguments, code=2).stderr
    assert holder_in(cluster) == holder

    # A pod that replaces a killed one has the same files under another path or device.
    first.down(signal.SIGKILL)
    moved = first.state.rename(first.folder / "moved")
    first.state.symlink_to(moved)
    first.up()
    assert WAITING not in first.printed()
    assert holder_in(cluster) != holder

    # One that is stopped leaves the cluster to any other, and a dead one's Lease runs out.
    assert first.down(signal.SIGTERM) == 0
    assert WAITING not in second.up().printed()
    second.down(signal.SIGKILL)
    cluster.plane.patch(LEASE, {"spec": {"leaseDurationSeconds": 1}}).raise_for_status()
    assert WAITING in first.up().printed()
    cluster.apply(pod("served"))
    cluster.runs("served")

    cluster.plane.patch(LEASE, {"spec": {"holderIdentity": "elsewhere"}}).raise_for_status()
    assert first.server.wait(PATIENCE) == 1
    assert "another server has taken over the cluster: elsewhere" in first.printed()
    assert holder_in(cluster) == "elsewhere"


def test_a_server_that_cannot_renew_writes_nothing_until_it_has(cluster, tmp_path, monkeypatch):
    from tidecell.backends.kubernetes import lease

    monkeypatch.setattr(lease, "_RENEW_EVERY", 0.05)
    monkeypatch.setattr(lease, "_RENEW_DEADLINE", 0.5)

    async def story():
        leader_guard, own = LeaderGuard(), Api(cluster.plane.account)
        held = lease.ClusterLease(own, leader_guard, tmp_path, "store")
        await held.take()
        assert leader_guard.is_valid()
        url, own.url = own.url, f"{own.url}/apis/away"
        cluster.may_be_forbidden = "/apis/away"
        await soon(lambda: not leader_guard.is_valid())
        api, event = Api(cluster.plane.account, leader_guard), {"metadata": {"name": "late"}}
        writing = asyncio.create_task(api.ask("POST", "/api/v1/namespaces/default/events", event))
        assert not (await asyncio.wait([writing], timeout=0.3))[0]

        # Someone deleted it meanwhile, which is no reason to give up the cluster.
        cluster.plane.api.delete(LEASE).raise_for_status()
        own.url = url
        await writing
        await api.close()
        assert holder_in(cluster)
        await held.give_up()
        assert not leader_guard.is_valid()

    asyncio.run(story())
    assert not holder_in(cluster)
