"""Checkpoints under the shipped manifests: they follow a job, can be fetched, and are deleted."""

import signal

import pytest

from tests.kubernetes.objects import nodes, pod
from tests.live import eventually
from tidecell import InputError

# The program that saves is behind a shell, which the kubelet's SIGTERM would end at once.
TRAINER = """
import os, signal, time
from pathlib import Path
folder, start = Path(os.environ["TIDECELL_CHECKPOINT_DIR"]), os.environ["TIDECELL_RESTARTS"]
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("start", start, *sorted(each.read_text() for each in folder.glob("*/*")), flush=True)
while signal.SIGTERM not in signal.sigpending():
    time.sleep(0.02)
time.sleep(0.3)
(folder / "shards").mkdir(exist_ok=True)
replica = os.environ["TIDECELL_REPLICA"]
(folder / "shards" / replica).write_text(f"{replica}@{start}")
"""


def train(tidecell, **fields):
    command = f"python3 {tidecell.write(TRAINER, 'train.py')}; echo went on"
    return tidecell.submit("train", command, image="local/python", gpu=8, memory="1Gi", **fields)


def folders_of(cluster, job):
    """By the node or the claims that hold them."""
    top = cluster.kubelet.folder
    found = (*top.glob(f"*/var/lib/tidecell/checkpoints/*/*/{job}"), *top.glob(f"claims/*/*/{job}"))
    return sorted(each.relative_to(top).parts[0] for each in found)


def starts(tidecell, line, count=1):
    eventually(lambda: tidecell.client.logs("train").splitlines().count(line) == count)


def test_by_default_a_gangs_checkpoints_follow_it_and_last_until_it_is_deleted(cluster, tmp_path):
    tidecell = cluster.up(nodes(3))
    cluster.start_agents("n1", "n2", "n3")
    job = train(tidecell, replicas=2)
    starts(tidecell, "start 0", 2)
    left, stays = folders_of(cluster, job)

    tidecell.client.drain(left)
    starts(tidecell, "start 1 0@0 1@0", 2)
    assert folders_of(cluster, job) == sorted({"n1", "n2", "n3"} - {left})
    tidecell.client.cancel(job)
    tidecell.finished(job)
    assert "went on" not in tidecell.client.logs(job)

    tidecell.cli("cp", "train:shards", "fetched")
    assert sorted(each.read_text() for each in (tmp_path / "fetched").iterdir()) == ["0@1", "1@1"]
    with pytest.raises(InputError, match="write what is to be kept to"):
        tidecell.client.cp("train", "outputs", str(tmp_path))

    # A node that is away is emptied when it has returned, also by a later server.
    cluster.set_ready(stays, False)
    eventually(lambda: tidecell.client.cp(job, ".", str(tmp_path / "part"))["missing"])
    tidecell.client.delete("job", job)
    eventually(lambda: folders_of(cluster, job) == [stays])
    tidecell.down(signal.SIGKILL)
    cluster.set_ready(stays, True)
    tidecell.up()
    eventually(lambda: not folders_of(cluster, job))


def test_a_shared_claim_takes_over_the_checkpoints_and_is_read_and_emptied(cluster, tmp_path):
    tidecell = cluster.up(nodes(1))
    cluster.start_agents("n1")
    job = train(tidecell)
    starts(tidecell, "start 0")
    cluster.share_checkpoints()
    tidecell.submit("urgent", "true", image="local/sh", gpu=8, memory="1Gi", priority="P0")
    starts(tidecell, "start 1 0@0")
    assert folders_of(cluster, job) == ["claims"]
    tidecell.client.cancel(job)
    tidecell.finished(job)

    tidecell.client.cp(job, "shards/0", str(tmp_path / "shard"))
    assert (tmp_path / "shard").read_text() == "0@1"
    tidecell.client.delete("job", job)
    eventually(lambda: not (folders_of(cluster, job) or cluster.pods()))


def test_a_job_waits_for_an_agent_that_is_starting_so_that_any_user_can_save(cluster):
    tidecell = cluster.up(nodes(1))
    cluster.kubelet.silent.add("n1")
    cluster.create_agents("n1")
    # Once the server has this later pod, it has seen the agent's too.
    cluster.apply(pod("later"))
    eventually(tidecell.client.jobs)
    job = tidecell.submit("train", "stat -c %a $TIDECELL_CHECKPOINT_DIR", image="local/sh")
    eventually(lambda: list(tidecell.state.glob(f"jobs/{job}/checkpoint-places")))
    cluster.set_ready("n1", True)
    cluster.kubelet(None, cluster.plane.get("/api/v1/namespaces/tidecell/pods/agent-n1"))
    tidecell.finished(job)
    assert tidecell.client.logs(job) == "777\n"


def test_a_job_is_told_of_checkpoints_that_were_lost_with_a_node(cluster):
    tidecell = cluster.up(nodes(2))
    job = train(tidecell)
    starts(tidecell, "start 0")
    [node] = folders_of(cluster, job)
    cluster.plane.api.delete(f"/api/v1/nodes/{node}")
    starts(tidecell, "start 1")
    assert f"without any checkpoints on {node}: {node} is not ready" in tidecell.client.logs(job)
