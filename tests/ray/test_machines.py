"""A head and two machines that join it with the printed line. The tests share them, in order."""

import json
import os
import re
import shutil
import socket
import ssl
from configparser import ConfigParser
from contextlib import closing
from itertools import count
from pathlib import Path

import psutil
import pytest

from tests.joined import HEAD, Joined
from tests.live import PATIENCE, eventually, is_gone, until_exists
from tests.rays import need_offline
from tidecell import InputError
from tidecell.backends.ray.machines.invitations import invite
from tidecell.backends.ray.machines.leaving import reason_to_stay

ANN, BO = "daemon", "bin"
ALL = {HEAD, "b", "c"}


@pytest.fixture(scope="module")
def _cluster():
    need_offline()
    with closing(Joined()) as cluster:
        line = cluster.up("--label", f"at={HEAD}").line()
        assert "b is in the cluster" in cluster.join("b", line, "--label", "at=b")
        cluster.join("c", line, "--label", "at=c", "--advertise", "127.0.0.3")
        eventually(lambda: cluster.ready() == ALL)
        yield cluster


@pytest.fixture
def cluster(_cluster):
    yield _cluster
    print(_cluster.printed())  # Pytest shows it if the test failed.
    assert "Traceback" not in _cluster.printed()
    if _cluster.server.poll() is None:
        _cluster.clear()


def test_a_gang_runs_across_the_machines_and_outlives_the_server(cluster):
    script = "echo $TIDECELL_NODE > from-$TIDECELL_REPLICA; echo $$; "
    job = cluster.submit("gang", script + until_exists(cluster.folder / "go"), replicas=3, gpu=1)
    eventually(lambda: len(re.findall(r"(?m)\d+$", cluster.client.logs(job))) == 3)
    assert cluster.down() == 0
    assert cluster.cli("invite").stdout.startswith("tidecell join https://")
    cluster.up()
    assert cluster.ready() == ALL

    look = "echo $TIDECELL_NODE $TIDECELL_RESTARTS $RAY_AUTH_TOKEN_PATH $RAY_USE_TLS"
    said = [cluster.client.exec(job, look, replica=n)["stdout"] for n in range(3)]
    assert sorted(said) == sorted(f"{node} 0\n" for node in ALL)
    (cluster.folder / "go").touch()
    assert cluster.finished(job)["state"] == "succeeded"
    cluster.cli("cp", "gang:.", "results")
    assert {each.read_text().strip() for each in cluster.folder.glob("results/from-*")} == ALL


def test_a_wrong_or_expired_line_or_a_taken_name_is_refused_and_nothing_is_kept(cluster):
    admin = cluster.user("admin", role="admin")
    laptop = {
        "TIDECELL_URL": (cluster.state / "url").read_text().strip(),
        "TIDECELL_TOKEN": admin.token,
    }
    laptop = cluster.env | laptop | {"TIDECELL_STATE": str(cluster.folder / "laptop")}
    line = cluster.cli("invite", "--expires", "10m", env=laptop).stdout.split()[-1]
    assert ("admin", "for 10m") in [(each["user"], each["detail"]) for each in admin.audit()]
    start, expiry, signature, fingerprint = re.fullmatch(r"(.*/)(\d+)-(.*)-(.*)", line).groups()
    expired = invite(cluster.members[HEAD], "127.0.0.1", lifetime=-120)
    for given, why in (
        (expired, "the line expired 2m"),
        (f"{start}{int(expiry) + 1}-{signature}-{fingerprint}", "the line is wrong"),
        (f"{start}{expiry}-{signature}-{fingerprint[::-1]}", "is not the head that gave this line"),
        (line[:-3], "not a whole line"),
    ):
        assert why in cluster.join("d", given, code=2)
    assert "has a node named b" in cluster.join("d", line, "--name", "b", code=2)
    twice = "join", line, "--name", "d", "--advertise", "127.0.0.3", *cluster.at("d")
    no_gpus = cluster.env | {"CUDA_VISIBLE_DEVICES": ""}
    assert "is in the cluster as c" in cluster.cli(*twice, env=no_gpus, code=2).stderr
    assert not (cluster.folder / "d").exists()
    assert "is in a cluster" in cluster.join("b", line, code=2)


def test_ray_answers_only_those_with_a_certificate_and_is_kept_from_the_outside(cluster):
    head = cluster.members[HEAD]
    host, port = head.running().ray_address.split(":")

    def greeting(*certificate):
        context = ssl.create_default_context(cafile=head.folder / "ca.crt")
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.set_alpn_protocols(["h2"])
        if certificate:
            context.load_cert_chain(*certificate)
        with socket.create_connection((host, port), PATIENCE) as plain:
            try:
                with context.wrap_socket(plain, server_hostname=host) as secure:
                    return secure.recv(100)
            except (ssl.SSLError, ConnectionError):
                return b""

    assert greeting(cluster.folder / "b/node.crt", cluster.folder / "b/node.key")
    assert not greeting()
    for node in ALL:
        env = cluster.raylet(node).environ()
        assert (env["RAY_AUTH_MODE"], env["RAY_USAGE_STATS_ENABLED"]) == ("token", "0")
        assert env["HOME"] != cluster.env["HOME"]
        assert Path(env["HOME"], "ray_bootstrap_config.yaml").read_text() == "{}"
    children = psutil.Process(head.keeper()).children()
    assert sorted(each.name() for each in children) == ["gcs_server", "raylet"]


@pytest.mark.skipif(os.geteuid() != 0, reason="switching accounts needs root")
def test_a_job_runs_as_its_submitter_whose_files_follow_it_and_are_kept_from_others(cluster):
    ann, bo = (cluster.user(name, account=name) for name in (ANN, BO))
    (cluster.work / "input").write_text("uploaded\n")
    script = """
        id -un; echo $TIDECELL_NODE | tee -a input $TIDECELL_CHECKPOINT_DIR/saved
        ln -sf /etc/shadow secret; echo ready $TIDECELL_RESTARTS; exec sleep 600
    """
    stated = {"workdir": cluster.work, "cpu": 0.01, "selector": {"at": "b"}}
    job = ann.submit(script, name="train", **stated)["id"]
    cluster.writes(job, "ready 0")
    assert cluster.client.logs(job).split()[0] == ANN == ann.exec(job, "id -un")["stdout"].strip()

    home = cluster.files_of("b") / f"jobs/{job}"
    private = [*home.glob("*/*"), *home.glob("*.*.json"), *(cluster.folder / "b").glob("token")]
    private += cluster.folder.glob("b.open/nodes/*/b/logs/*")
    assert {"input", "saved", "token"} < {each.name for each in private}
    reaches = [f"cat {each}" for each in private] + [f"touch {home}/x", f"ls {home}/checkpoint"]
    script = "; ".join(f"{each} 2>/dev/null || echo denied" for each in reaches)
    cluster.finished(nosy := bo.submit(script, name="nosy", **stated)["id"])
    assert cluster.client.logs(nosy).split() == ["denied"] * len(reaches)

    ann.hold(job)
    cluster.reaches(job, "waiting")
    ann.update(job, selector={"at": "c"})
    ann.release(job)
    cluster.writes(job, "ready 1")
    ann.cp(job, "input", cluster.folder / "input")
    assert (cluster.folder / "input").read_text() == "uploaded\nb\nc\n"
    moved = list(cluster.files_of("c").glob(f"jobs/{job}/*/[is][na]*"))
    assert [each.owner() for each in moved] == [ANN, ANN]
    with pytest.raises(InputError, match="leads out"):
        ann.cp(job, "secret", cluster.folder / "secret")

    stated |= {"workdir": "/etc", "upload": False}
    cluster.finished(job := ann.submit("true", name="in-place", **stated)["id"])
    with pytest.raises(InputError, match="cannot read"):
        ann.cp(job, "shadow", cluster.folder / "secret")
    with pytest.raises(InputError, match="runtime_env as root"):
        ann.submit("true", runtime_env={"env_vars": {"A": "1"}}, **stated)


def test_a_dataset_reaches_three_nodes_with_one_read_and_damage_is_replaced(cluster):
    origin, reads = cluster.folder / "origin", cluster.folder / "reads"
    (origin / "part/empty").mkdir(parents=True)
    (origin / "part/big").write_bytes(big := os.urandom(5 * 2**20))
    (origin / "index").write_text("sound\n")
    (origin / "latest").symlink_to("part/big")
    fetch = f"echo $HOME >> {reads}; cp -a {origin}/. ."
    cluster.apply(json.dumps({"kind": "Dataset", "name": "d", "size": "6Mi", "fetch": fetch}))
    compare = f"diff -r --no-dereference {origin} $TIDECELL_DATASETS_DIR/d"

    def is_sound_on(node):
        job = cluster.submit_to(node, f"reader-{next(numbers)}", compare, datasets="d")
        return cluster.finished(job)["state"] == "succeeded"

    numbers = count()
    gang = cluster.submit("readers", compare, replicas=3, gpu=1, datasets="d")
    assert cluster.finished(gang)["state"] == "succeeded"
    assert [each["datasets"] for each in cluster.client.nodes()] == [["d"]] * 3
    assert reads.read_text().split() == [cluster.env["HOME"]]

    copies = {node: cluster.files_of(node) / "datasets/d" for node in ALL}
    (copies["b"] / "part/big").write_bytes(big[::-1])
    (copies["b"] / "index").unlink()
    assert is_sound_on("b")
    assert len(reads.read_text().split()) == 1
    eventually(lambda: "the copy of d on b is damaged" in cluster.printed())

    for copy in copies.values():
        (copy / "index").write_text("wrong\n")
    assert all(map(is_sound_on, ("c", HEAD, "b")))
    assert len(reads.read_text().split()) == 2

    # Its stated size is nearly all that is free, so nodes give up d, which nothing is reading.
    disk = shutil.disk_usage(cluster.folder)
    size = f"{max(0, disk.free - disk.total // 40)}B"
    fetch = f"echo $TIDECELL_DATASET >> {reads}"
    cluster.apply(json.dumps({"kind": "Dataset", "name": "e", "size": size, "fetch": fetch}))
    assert [each["datasets"] for each in cluster.client.nodes()] == [["d"]] * 3
    for node in ("b", "c"):
        cluster.finished(cluster.submit_to(node, f"other-{node}", "true", datasets="e"))
    assert reads.read_text().split()[2:] == ["e", "e"]  # It left nothing to copy.
    eventually(lambda: "c no longer caches d" in cluster.printed())
    assert not copies["b"].exists()
    assert is_sound_on("b")
    assert len(reads.read_text().split()) == 4


def test_a_rebooted_machine_rejoins_by_the_units_command_and_then_leaves(cluster, pytestconfig):
    unit = ConfigParser(interpolation=None)
    unit.read(pytestconfig.rootpath / "deploy/tidecell-node.service")
    before = cluster.raylet("c").pid
    psutil.Process(cluster.members["c"].keeper()).kill()
    # Until Ray misses it, the old node looks ready, and the job below could be sent there.
    eventually(lambda: is_gone(before) and cluster.ready() != ALL)
    with (cluster.folder / "unit.log").open("w") as log:
        words = unit["Service"]["ExecStart"].split()[1:]
        service = cluster.fork(*words, *cluster.at("c"), stdout=log, stderr=log)
    eventually(lambda: cluster.members["c"].running() and cluster.ready() == ALL)

    script = "touch $TIDECELL_CHECKPOINT_DIR/saved; echo $TIDECELL_NODE is back; exec sleep 600"
    cluster.writes(job := cluster.submit_to("c", "stays", script), "c is back")
    cluster.reaches(job, "running")

    def refusals():
        """On the machine, and by way of the server."""
        return [cluster.cli("leave", *how, code=2).stderr for how in (["c"], cluster.at("c"))]

    assert all("`tidecell drain c`" in each for each in refusals())
    cluster.client.drain("c")
    cluster.reaches(job, "waiting")
    eventually(lambda: "latest files" in (reason_to_stay(cluster.members["c"]) or ""))
    assert all("c has the latest files of stays" in each for each in refusals())
    assert "is the head" in cluster.cli("leave", HEAD, code=2).stderr
    assert "c has left" in cluster.cli("leave", "--now", *cluster.at("c")).stdout
    assert service.wait(PATIENCE) == 0
    eventually(lambda: cluster.ready() == {HEAD, "b"})
    assert not list((cluster.folder / "c").glob("[tn]o[kd]e*"))


def test_work_resumes_after_the_head_has_rebooted_and_tearing_down_stops_its_ray(cluster):
    script = "cd $TIDECELL_CHECKPOINT_DIR; echo $TIDECELL_NODE >> saved; paste -s saved; sleep 600"
    cluster.writes(job := cluster.submit_to("b", "train", script), "b")
    cluster.client.hold(job)
    cluster.reaches(job, "waiting")
    cluster.client.update(job, selector={"at": HEAD})
    assert cluster.down() == 0
    refused = cluster.cli("up", "--backend", "ray", "--fake-gpus", 2, code=2)
    assert "a change would end all work" in refused.stderr

    cluster.power_off(HEAD)
    cluster.up("--tear-down", "--no-link").client.release(job)
    cluster.writes(job, f"b\t{HEAD}")
    cluster.reaches(job, "running")
    assert "b has left" in cluster.cli("leave", "b").stdout
    eventually(lambda: cluster.ready() == {HEAD} and not cluster.members["b"].keeper())
    assert not cluster.members["b"].exists()
    raylet = cluster.raylet(HEAD).pid
    assert cluster.down() == 0
    assert "tidecell join" not in cluster.printed()
    assert not cluster.members[HEAD].keeper()
    eventually(lambda: is_gone(raylet))
