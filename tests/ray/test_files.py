"""What jobs write on three real Ray nodes that share no folder."""

import re
import signal
from zipfile import ZipFile

import pytest

from tests import loading
from tests.live import eventually
from tests.rays import OnRay, RayCluster, need_offline
from tidecell import InputError

NODES = ("n1", "n2", "n3")
# Each start shows what it finds, adds to it, and replaces the start before's numbered file.
COUNTING = """
C=$TIDECELL_CHECKPOINT_DIR; N=$TIDECELL_RESTARTS
found="$(cat ckpt 2>/dev/null) | $(cat $C/latest 2>/dev/null) | $(ls $C | xargs) | $(ls | xargs)"
printf $N >> ckpt; rm -f $C/step-* once; printf $N > $C/step-$N; ln -sf $C/step-$N $C/latest
echo "$N: $found"; exec sleep 600
"""


@pytest.fixture(scope="module")
def _server(tmp_path_factory):
    need_offline()
    cluster = RayCluster()
    server = OnRay(tmp_path_factory.mktemp("ray"), cluster)
    server.flags = []
    try:
        cluster.start(gpus=1)
        server.up().apply("{kind: Settings, resize_cooldown: 0}")
        eventually(lambda: [n["state"] for n in server.client.nodes()] == ["ready"] * 3)
        yield server
    finally:
        server.close()
        cluster.close()


@pytest.fixture
def tidecell(_server, tmp_path):
    _server.work = tmp_path / "work"
    _server.work.mkdir()
    yield _server
    print(_server.printed())  # Pytest shows it if the test failed.
    _server.clear()
    assert "Traceback" not in _server.printed()


def only(tidecell, *nodes):
    """Work then runs on these nodes and no other."""
    for node in NODES:
        tidecell.client.cordon(node)
    for node in set(NODES) - set(nodes):
        tidecell.client.drain(node)
    eventually(lambda: not tidecell.client.jobs(states=["stopping"]))
    for node in nodes:
        tidecell.client.uncordon(node)


def texts_in(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def step_in(model):
    import torch

    return torch.load(model)["step"]


def on_nodes(tidecell, job, pattern="*"):
    return [
        p for each in tidecell.cluster.node_folders() for p in each.glob(f"jobs/{job}/{pattern}")
    ]


def test_what_each_replica_wrote_is_kept_until_the_job_is_deleted(tidecell, tmp_path):
    only(tidecell, *NODES)
    (tidecell.work / "code.py").write_text("uploaded")
    script = """
        R=$TIDECELL_REPLICA; mkdir outputs; printf $R > outputs/part-$R; printf $R > same
        ln -s outputs/part-$R last-$R; head -c 9000000 /dev/zero > $TIDECELL_CHECKPOINT_DIR/big-$R
        echo wrote; exec sleep 600
    """
    job = tidecell.submit("parts", script, replicas=2, gpu=1)
    eventually(lambda: tidecell.client.logs(job).count("wrote") == 2)
    tidecell.client.cp(job, "outputs", tmp_path / "early")
    tidecell.clear()
    assert "several replicas wrote same" in tidecell.cli("cp", "parts:.", tmp_path / "all").stderr
    parts = {"part-0": "0", "part-1": "1"}
    assert texts_in(tmp_path / "early") == texts_in(tmp_path / "all/outputs") == parts
    for replica in (0, 1):
        tidecell.client.cp(job, "same", tmp_path / "own", replica=replica)
        tidecell.client.cp(job, f"last-{replica}", tmp_path / "linked")
        assert {(tmp_path / name).read_text() for name in ("own", "linked")} == {str(replica)}
    assert tidecell.client.cp(job, ".", tmp_path / "saved", checkpoint=True)["bytes"] == 18_000_000
    with pytest.raises(InputError, match="has written no 'code"):
        tidecell.client.cp(job, "code.py", tmp_path)

    eventually(lambda: not on_nodes(tidecell, job, "*/code.py"))
    tidecell.client.delete("job", job)
    eventually(lambda: not on_nodes(tidecell, job))


def test_run_and_apply_tell_what_they_left_out_and_run_how_to_fetch(tidecell, tmp_path):
    (tidecell.work / ".gitignore").write_text("*.bin")
    (tidecell.work / "weights.bin").write_text("ignored")
    script = "mkdir outputs; echo trained > outputs/model.pt; printf $PWD/outputs"
    ran = tidecell.cli("run", "--", "sh", "-c", script, cwd=tidecell.work)
    assert "'weights.bin' (7B)" in ran.stderr
    job = re.search(r"`tidecell cp (\d+):. DIR`", ran.stderr)[1]
    for name, path in {"whole": ".", "pasted": ran.stdout}.items():
        tidecell.cli("cp", f"{job}:{path}", f"{tmp_path}/{name}/")
        assert texts_in(tmp_path / name) == {"outputs/model.pt": "trained\n"}

    (tidecell.work / "job.yaml").write_text("{kind: Job, name: applied, command: 'true'}")
    assert "'weights.bin'" in tidecell.cli("apply", "-f", tidecell.work / "job.yaml").stderr
    assert "on the nodes" in tidecell.cli("delete", "job", "applied", "--dry-run").stdout


def test_a_folder_that_ray_fetched_or_that_was_not_uploaded_is_kept_too(tidecell, tmp_path):
    with ZipFile(tmp_path / "code.zip", "w") as archive:
        archive.writestr("code/word", "fetched")
    (tidecell.work / "word").write_text("in place")
    fetched = {"runtime_env": {"working_dir": f"file://{tmp_path}/code.zip"}}
    for word, fields in {"fetched": fetched, "in place": {"upload": False}}.items():
        job = tidecell.finished(tidecell.submit("fails", "cp word model; exit 1", **fields))
        tidecell.client.cp(job["id"], "model", tmp_path)
        assert (job["state"], (tmp_path / "model").read_text()) == ("failed", word)


def test_its_files_follow_a_job_there_and_back_and_over_a_restart_of_the_server(tidecell):
    (tidecell.work / "once").touch()
    only(tidecell, "n1")
    tidecell.writes(job := tidecell.submit("mover", COUNTING, gpu=1), "0:")
    only(tidecell, "n2")
    tidecell.writes(job, "1:")
    only(tidecell)
    tidecell.down(signal.SIGKILL)
    only(tidecell.up(), "n1")
    tidecell.writes(job, "2:")
    assert tidecell.client.logs(job).splitlines() == [
        "0:  |  |  | once",
        "1: 0 | 0 | latest step-0 | ckpt",
        "2: 01 | 1 | latest step-1 | ckpt",
    ]
    [link] = [each for each in on_nodes(tidecell, job, "*/latest") if "/n1/" in str(each)]
    assert link.readlink().parent == link.parent


def test_all_of_a_gang_get_what_the_first_saved_and_each_keeps_its_own(tidecell):
    script = """
        C=$TIDECELL_CHECKPOINT_DIR; R=$TIDECELL_REPLICA
        [ $TIDECELL_RESTARTS = 1 ] && echo resumed $R $(cat model own $C/shard-*) && exit
        [ $R = 0 ] && echo model > model
        echo own-$R > own; echo shard-$R > $C/shard-$R; echo saved; exec sleep 600
    """
    only(tidecell, "n1", "n2")
    job = tidecell.submit("gang", script, replicas=2, gpu=1)
    eventually(lambda: tidecell.client.logs(job).count("saved") == 2)
    only(tidecell, "n2", "n3")
    tidecell.finished(job)
    resumed = [f"resumed {each} model own-{each} shard-0 shard-1" for each in (0, 1)]
    assert sorted(tidecell.client.logs(job).splitlines()) == [*resumed, "saved", "saved"]


def test_a_replica_that_joins_gets_the_checkpoint_and_what_is_saved_as_it_joins(tidecell, tmp_path):
    script = f"""
        cd $TIDECELL_CHECKPOINT_DIR
        if [ $TIDECELL_REPLICA = 0 ]; then
            echo first > model; echo saved
            until [ -e {tmp_path}/joined ]; do sleep 0.05; done; echo second > model
        else
            cat model; touch {tmp_path}/joined; until grep second model; do sleep 0.05; done
        fi
        exec sleep 600
    """
    only(tidecell, "n1")
    tidecell.writes(job := tidecell.submit("elastic", script, replicas="1..2", gpu=1), "saved")
    tidecell.client.uncordon("n2")
    tidecell.writes(job, "second")
    assert tidecell.client.logs(job) == "saved\nfirst\nsecond\n"


@pytest.mark.parametrize("way", loading.COMMANDS)
def test_pytorch_with_loader_workers_saves_resumes_elsewhere_and_is_fetched(
    tidecell, tmp_path, way
):
    loading.write_into(tidecell.work)
    only(tidecell, "n1")
    loading.trains(tidecell.client, job := tidecell.submit(way, loading.COMMANDS[way], gpu=1))
    tidecell.reaches(tidecell.submit("urgent", gpu=1, priority="P0"), "running")
    tidecell.client.uncordon("n2")
    assert [tidecell.finished(job)[key] for key in ("state", "evictions")] == ["succeeded", 1]
    step = loading.last_step_of(tidecell.client.logs(job))

    tidecell.cli("cp", f"{way}:outputs/model.pt", tmp_path)
    [written] = on_nodes(tidecell, job, "*/outputs/model.pt")
    assert "/n2/" in str(written)
    assert (tmp_path / "model.pt").read_bytes() == written.read_bytes()
    assert step_in(tmp_path / "model.pt") == step


def test_what_is_too_large_to_follow_or_on_a_lost_node_is_told(tidecell, tmp_path):
    script = "ls; [ $TIDECELL_RESTARTS = 0 ] && truncate -s 11G data; touch ckpt-$TIDECELL_RESTARTS"
    only(tidecell, "n2")
    job = tidecell.submit("large", f"{script}; echo start $TIDECELL_RESTARTS; sleep 600", gpu=1)
    tidecell.writes(job, "start 0")
    only(tidecell, "n3")
    tidecell.writes(job, "start 1")
    _, told, *rest = tidecell.client.logs(job).splitlines()
    assert ("10Gi" in told, "n3 lacks the latest data." in told) == (True, True)
    assert rest == ["ckpt-0", "start 1"]

    tidecell.cluster.kill("n3")
    eventually(lambda: tidecell.state_of(job) == "waiting")
    assert "n3 is missing" in tidecell.cli("cp", "large:ckpt-0", tmp_path, code=1).stderr
    assert "n3 is missing" in tidecell.cli("cp", "large:ckpt-1", tmp_path, code=2).stderr
    tidecell.client.uncordon("n2")
    tidecell.writes(job, "start 2")
    assert "n3 is missing: that node is gone\nckpt-0\ndata\nstart 2" in tidecell.client.logs(job)
