"""A server, an actor or a node is lost."""

import signal

from tests.live import eventually, is_gone, pid_in, until_exists


def test_a_killed_server_and_a_killed_actor_adopt_what_runs(tidecell, tmp_path):
    wait = until_exists(tmp_path / "go")
    script = f"echo $$ >> {tmp_path}/pid; echo before; {wait}; echo after; exit 3"
    tidecell.submit("job", script)
    tidecell.submit("stays", f"echo $$ >> {tmp_path}/stays; exec sleep 600", gpu=1)
    tidecell.writes("job", "before")
    for node in {*tidecell.nodes_of("job"), *tidecell.nodes_of("stays")}:
        (actor := tidecell.cluster.actor(node)).kill()
        eventually(lambda: tidecell.cluster.actor(node) not in (None, actor))  # noqa: B023

    tidecell.down(signal.SIGKILL)
    (tmp_path / "go").touch()
    eventually(lambda: is_gone(pid_in(tmp_path / "pid")))
    tidecell.up()
    assert [tidecell.finished("job")[key] for key in ("exit_code", "starts")] == [3, 1]
    assert tidecell.client.logs("job") == "before\nafter\n"
    assert not is_gone(pid_in(tmp_path / "stays"))
    tidecell.client.cancel("stays")
    eventually(lambda: is_gone(pid_in(tmp_path / "stays")))


def test_a_learner_learns_where_its_actor_has_moved(tidecell):
    program = "import time, tidecell\nwhile 1: print(*tidecell.addresses('actor')); time.sleep(0.1)"
    roles = {
        "learner": {"resources": {"gpu": 4}, "leader": True, "command": ["python3", "-c", program]},
        "actor": {"resources": {"gpu": 4}},
    }
    job = tidecell.submit("rl", roles=roles)
    tidecell.reaches(job, "running")
    old = tidecell.client.job(job)["replicas"][0]
    tidecell.writes(job, old["address"])
    tidecell.client.mark(old["node"], broken=True)
    try:
        new = eventually(
            lambda: (
                (now := tidecell.client.job(job)["replicas"][0])["node"] != old["node"]
                and now["role"] == "actor"
                and now["address"]
            )
        )
        tidecell.writes(job, new)
        assert (new != old["address"], tidecell.client.job(job)["starts"]) == (True, 1)
    finally:
        tidecell.client.mark(old["node"], broken=False)


def test_a_killed_nodes_gang_resumes_elsewhere_and_the_node_may_join_again(tidecell, tmp_path):
    tidecell.client.cordon("n1")
    script = f"echo $$ > {tmp_path}/$TIDECELL_RESTARTS.$TIDECELL_REPLICA; exec sleep 600"
    tidecell.submit("gang", script, gpu=4, replicas=2)
    first = [pid_in(tmp_path / f"0.{replica}") for replica in (0, 1)]
    tidecell.client.uncordon("n1")

    tidecell.cluster.kill("n3")
    assert all(pid_in(tmp_path / f"1.{replica}") for replica in (0, 1))
    assert all(map(is_gone, first))
    assert tidecell.nodes_of("gang") == ["n1", "n2"]
    assert tidecell.client.job("gang")["failures"] == 0
    tidecell.writes("gang", "may be missing here, since n3 was lost")

    labels = {"nvidia.com/gpu.clique": "c1", "example.com/block": "b1"}
    tidecell.cluster.add("n3", resources={"ssd": 1}, labels=labels)
    tidecell.submit("later", gpu=4)
    tidecell.reaches("later", "running")
    assert tidecell.nodes_of("later") == ["n3"]

    # The labels that it came back with give its domains.
    assert [each["domains"] for each in tidecell.client.nodes() if each["rack"]] == [{"rack": "c1"}]
    tidecell.apply("{kind: Topology, levels: {block: example.com/block}}")
    [node] = (each for each in tidecell.client.nodes() if each["name"] == "n3")
    assert node["domains"] == {"block": "b1", "rack": "c1"}
