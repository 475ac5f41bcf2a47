"""Real supervisors and processes, with a stand-in for NVIDIA's control program."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from tests.harness import World, nodes
from tests.live import kill_replicas, soon
from tidecell.backends.local import LocalBackend
from tidecell.messages.actions import Launch, Stop
from tidecell.messages.inputs import Exited
from tidecell.messages.signals import GPU_SHARES
from tidecell.node.gpus import Gpus
from tidecell.specs import Job

pytestmark = pytest.mark.anyio

CONTROL = """#!/bin/sh
cd "$CUDA_MPS_PIPE_DIRECTORY" || exit 1
note() { echo "$@" >> "$(dirname "$0")/calls"; }
if [ "$1" = -d ]; then
    [ -e "$(dirname "$0")/refuses" ] && exit 1
    note start "$CUDA_VISIBLE_DEVICES"; touch control; exit
fi
[ -e control ] || exit 1
read -r command server client
case $command in
    get_server_list) echo 99 ;;
    get_client_list) cat clients ;;
    terminate_client) kill -0 "$client" && note terminate "$server" ;;
    quit) note quit "$CUDA_VISIBLE_DEVICES"; rm control ;;
esac
"""
CLIENT = 'echo $$ >> "$CUDA_MPS_PIPE_DIRECTORY/clients"; env; echo up=; exec sleep 600'


class Node:
    def __init__(self, folder):
        self.folder, self.told = folder, []
        (folder / "state").mkdir()
        gpus = Gpus((0, 1, 2), "A100", uuids=("GPU-a", "GPU-b", "GPU-c"))
        self.backend = LocalBackend(folder / "state", gpus, self.told.append)

    async def start(self, id_, gpu, share, command=CLIENT):
        """Returns the replica's variables."""
        job, peers = Job(name="j", command=command), {"main": ["local"]}
        launch = Launch(f"{id_}.1", id_, job, "main", 0, "local", (gpu,), 10, 0, 0, None, peers)
        self.backend.launch(replace(launch, gpu_share=share, gpu_memory=2**33), None)
        await soon(lambda: "up=" in self.output(id_))
        return dict(line.split("=", 1) for line in self.output(id_).splitlines() if "=" in line)

    async def stop(self, id_, grace=60):
        self.backend.stop(Stop(f"{id_}.1", "local", grace))
        await soon(
            lambda: any(isinstance(e, Exited) and e.attempt == f"{id_}.1" for e in self.told)
        )

    def output(self, id_):
        return b"".join(each.data for each in self.backend.read_log(id_, 0).outputs).decode()

    def calls(self):
        return (self.folder / "calls").read_text().splitlines()

    def claim(self):
        return next(each for each in self.backend.checks("local") if each.name == GPU_SHARES)


@pytest.fixture
async def node(tmp_path, monkeypatch):
    (tmp_path / "nvidia-cuda-mps-control").write_text(CONTROL)
    (tmp_path / "nvidia-cuda-mps-control").chmod(0o700)
    (tmp_path / "nvidia-cuda-mps-control.pid").write_text(f"{os.getpid()}\n")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    node = Node(tmp_path)
    yield node
    node.backend.close()
    kill_replicas(tmp_path)


async def test_each_shared_card_has_one_daemon_while_it_has_sharers(node):
    first, second, apart = [await node.start(i, gpu, 250) for i, gpu in ((1, 1), (2, 1), (3, 2))]
    pipes = [each["CUDA_MPS_PIPE_DIRECTORY"] for each in (first, second, apart)]
    assert str(node.folder) != pipes[0] == pipes[1] != pipes[2]
    assert first["CUDA_VISIBLE_DEVICES"] == "0"
    assert first["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] == "25"
    assert first["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=8192MB"
    await node.stop(1)
    assert node.calls() == ["start GPU-b", "start GPU-c", "terminate 99"]
    await node.stop(2, grace=0)
    assert node.calls()[3:] == ["terminate 99", "quit GPU-b"]
    assert not Path(pipes[0]).exists()


async def test_a_whole_gpu_bypasses_mps_and_keeps_its_number(node):
    given = await node.start(1, 2, 1000)
    assert given["CUDA_VISIBLE_DEVICES"] == "2"
    assert not Path(given["CUDA_MPS_PIPE_DIRECTORY"]).is_dir()
    assert "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" not in given


async def test_a_program_that_handles_sigterm_keeps_its_gpu_to_save(node):
    saves = f"trap 'echo saved >> {node.folder}/calls; exit' TERM; "
    await node.start(1, 0, 500, saves + CLIENT.replace("exec sleep 600", "sleep 600 & wait"))
    await node.stop(1)
    assert node.calls() == ["start GPU-a", "saved", "quit GPU-a"]


async def test_a_share_whose_daemon_does_not_start_runs_on_its_own_card_and_is_told(node):
    (node.folder / "refuses").touch()
    assert (await node.start(1, 2, 500))["CUDA_VISIBLE_DEVICES"] == "2"
    assert "MPS did not start" in node.output(1)


@pytest.mark.parametrize("missing", ["nvidia-cuda-mps-control.pid", "nvidia-cuda-mps-control"])
async def test_doctor_claims_only_what_holds(node, missing, monkeypatch):
    assert node.claim().works
    assert "not their sum" in node.claim().detail
    monkeypatch.setenv("PATH", f"{node.folder}:/bin")
    (node.folder / missing).unlink()
    assert not node.claim().works
    assert not any("MPS" in name for name in await node.start(1, 0, 500, "env; echo up="))


def test_a_cards_sharers_have_one_account():
    world = World(nodes(1, gpu=2))
    for name, account in (("a1", "ann"), ("b1", "bob"), ("c1", "cy"), ("b2", "bob")):
        world.submit(name, gpu=0.25, account=account)
    assert world.gpus_of("a1") != world.gpus_of("b1") == world.gpus_of("b2")
    assert world.state("c1") == "waiting"
    world.finish("a1")
    assert world.state("c1") == "running"


def test_accounts_that_the_last_release_put_on_one_card_go_on():
    world = World(nodes(1, gpu=1))
    world.submit_many("job", 2, gpu=0.25)
    record = world.record("job1")
    record.job = record.job.model_copy(update={"account": "bob"})
    world.restart()
    assert world.running() == {"job0", "job1"}
