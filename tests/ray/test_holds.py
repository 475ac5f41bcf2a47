"""Taking nodes from plain Ray and giving them back."""

import signal
from contextlib import closing

import pytest

from tests.live import eventually, is_gone, pid_in
from tests.rays import OnRay, RayCluster, need_offline


@pytest.fixture
def tidecell(tmp_path):
    need_offline()
    with closing(RayCluster()) as cluster, closing(OnRay(tmp_path, cluster)) as server:
        cluster.start(1, gpus=1, labels={"team": "other"})
        for name in ("n2", "n3"):
            cluster.add(name, gpus=2, labels={"team": "ours", "name": name})
        server.flags = ["--ray-label", "team=ours"]
        yield server
        print(server.printed())


def test_a_wrong_address_is_refused(tmp_path):
    need_offline()
    with closing(RayCluster()) as cluster, closing(OnRay(tmp_path, cluster)) as server:
        assert "Connection refused" in server.refusal_of()


def test_labelled_nodes_are_taken_around_plain_work_and_given_back(tidecell, tmp_path):
    plain = tidecell.driver("""
        @ray.remote(num_gpus=1, num_cpus=1)
        class Squatter:
            def gpu(self):
                return int(ray.get_gpu_ids()[0])

        def free(gpus):
            while ray.available_resources().get("GPU") != gpus:
                time.sleep(0.1)
            return gpus

        import time
        free(5)
        [n2] = [node["NodeID"] for node in ray.nodes() if node["NodeName"] == "n2"]
        squatter = Squatter.options(label_selector={"ray.io/node-id": n2}).remote()
        say(ray.get(squatter.gpu.remote()))
        hear()
        ray.kill(squatter)
        hear()
        say(free(1))
        hear()
        say(free(3))
        hear()
        say(free(5))
    """)
    taken = plain.says()
    tidecell.up("--tear-down")
    nodes = {each["name"]: each["outside_gpus"] for each in tidecell.client.nodes()}
    assert nodes == {"n2": [taken], "n3": []}
    script = (
        f"echo $$ > {tmp_path}/pid; cd $TIDECELL_CHECKPOINT_DIR; touch saved$TIDECELL_RESTARTS; "
        "echo start $TIDECELL_RESTARTS saved*; exec sleep 600"
    )
    tidecell.submit("pair", script, gpu=2)
    tidecell.submit("second", gpu=2)
    tidecell.writes("pair", "start 0")
    assert (tidecell.nodes_of("pair"), tidecell.state_of("second")) == (["n3"], "waiting")

    plain.go_on()
    tidecell.reaches("second", "running")
    plain.go_on()
    assert plain.says() == 1  # That of the node that is not Tidecell's.

    # With no shared folder, a job's checkpoints move with it.
    tidecell.client.cancel("second")
    tidecell.client.drain("n3")
    tidecell.writes("pair", "start 1")
    assert "start 1 saved0 saved1" in tidecell.client.logs("pair")

    other = tidecell.refusal_of(*tidecell.flags, "--state", tmp_path / "other", "--tear-down")
    assert "another state folder" in other
    tidecell.down(signal.SIGKILL)
    assert "no node has that" in tidecell.refusal_of("--ray-label", "team=uors")
    assert not is_gone(pid := pid_in(tmp_path / "pid"))

    # A node that is no longer selected is emptied before its work can start elsewhere.
    tidecell.flags = ["--ray-label", "name=n3"]
    tidecell.up("--tear-down")
    assert is_gone(pid)
    plain.go_on()
    assert plain.says() == 3

    assert tidecell.down() == 0
    plain.go_on()
    assert plain.says() == 5
    eventually(lambda: not (tidecell.cluster.actor("n2") or tidecell.cluster.actor("n3")))
