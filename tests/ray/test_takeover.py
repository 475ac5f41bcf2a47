import signal

import pytest

from tests.live import eventually, is_gone, pid_in, until_exists
from tests.rays import OnRay, RayCluster, need_offline
from tests.standbys import assert_deposed, leads, stand_by


@pytest.fixture
def servers(tmp_path, postgresql):
    """They share a database, and no folder."""
    need_offline()
    cluster, url, servers = RayCluster(), postgresql.new_database(), []
    try:
        for name in ("leader", "standby"):
            (tmp_path / name / "state").mkdir(parents=True)
            servers.append(server := OnRay(tmp_path / name, cluster))
            server.env["TIDECELL_DATABASE"], server.flags = url, []
        cluster.start(1)
        yield servers
    finally:
        for server in servers:
            server.close()
        cluster.close()


def test_a_standby_takes_over_from_a_frozen_leader_which_then_harms_nothing(servers, tmp_path):
    leader, standby = servers
    leader.up().apply("{kind: Settings, resize_cooldown: 0}")
    stand_by(standby, *standby.on_ray())
    go, pid = tmp_path / "go", tmp_path / "pid"
    leader.submit("old", f"echo before; {until_exists(go)}; echo after", gpu=3)
    meets = "echo $PET_RDZV_ENDPOINT ${TIDECELL_ADDRESSES_MAIN%%,*}; exec sleep 600"
    leader.submit("grows", meets, gpu=1, replicas="1..2", rendezvous=True)
    leader.writes("grows", "\n")
    (leader.work / "data").write_text("uploaded\n")
    leader.submit("waits", f"cat data; echo $$ > {pid}; exec sleep 600", gpu=2)
    leader.writes("old", "before")
    [node] = leader.cluster.node_folders()
    eventually(lambda: len(list(node.glob("spares/" + "?" * 64))) == 2)

    leader.server.send_signal(signal.SIGSTOP)
    go.touch()
    eventually(lambda: leads(standby))
    standby.writes("waits", "uploaded")
    eventually(lambda: standby.client.logs("grows").count("\n") == 2)
    first, joined = standby.client.logs("grows").splitlines()
    assert first == joined

    # The old leader knows nothing of that attempt, and would have it killed.
    leader.server.send_signal(signal.SIGCONT)
    assert_deposed(leader)
    assert not is_gone(pid_in(pid))
    jobs = [(job["state"], job["starts"]) for job in standby.client.jobs()]
    assert jobs == [("succeeded", 1), ("running", 1), ("running", 1)]
    assert standby.client.logs("old") == "before\nafter\n"


@pytest.mark.anyio
async def test_a_nodes_actor_refuses_a_server_once_it_has_heard_a_later_one(tmp_path, monkeypatch):
    need_offline()
    from tidecell.backends.ray.actor import NodeActor

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    actor = NodeActor("n1", "store", "127.0.0.1", 0)
    for term in (5, 6):
        assert len(await actor.obey(term, "ports", 1)) == 1
    with pytest.raises(PermissionError, match="taken over"):
        await actor.obey(5, "ports", 1)
