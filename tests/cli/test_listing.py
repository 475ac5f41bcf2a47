"""`get jobs`, `logs` and `describe` as they are used all day."""

import json
import os
import pty
import re
import select
import signal
import sys

import pytest

from tests.live import PATIENCE, eventually, until_exists
from tidecell import InputError

HOLDS_100MI = [sys.executable, "-c", "import time; x = b'x' * (100 << 20); time.sleep(600)"]


def table(live, *arguments):
    header, *rows = (re.split("  +", x) for x in live.cli("get", *arguments).stdout.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def names(live, *arguments):
    return [row["NAME"] for row in table(live, "jobs", *arguments)]


def on_a_terminal(live, *arguments, until, once_running=lambda: None):
    ours, its = pty.openpty()
    process = live.spawn(*arguments, stdout=its, stderr=its, env=live.env | {"COLUMNS": "80"})
    os.close(its)
    shown = b""
    while until.encode() not in shown:
        assert select.select([ours], [], [], PATIENCE)[0]
        shown += os.read(ours, 2**16)
        if b"running" in shown:
            once_running()
    process.send_signal(signal.SIGINT)
    process.wait(PATIENCE)
    os.close(ours)
    return shown.decode()


def test_the_table_leads_with_unfinished_jobs_and_then_those_that_finished_last(live):
    live.up().submit("long")
    live.submit("short", "true", array=21)
    live.client.wait("short")
    live.reaches(live.submit("runs", gpu=2), "running")
    live.submit("waits", gpu=1)
    live.client.cancel("long")
    live.finished("long")
    listed = names(live)
    assert (listed[:3], len(listed)) == (["runs", "waits", "long"], 22)
    assert "--all lists the rest" in live.cli("get", "jobs").stderr
    assert len(names(live, "--all")) == len(names(live, "--status", "finished")) + 2 == 24
    assert names(live, "--status", "waiting,cancelled") == ["waits", "long"]
    assert names(live, "--status=running", "--status=waiting") == ["runs", "waits"]
    as_json = json.loads(live.cli("get", "jobs", "-o", "json").stdout)
    assert [job["id"] for job in as_json] == list(range(1, 25))


def test_jobs_are_listed_by_user_within_what_the_reader_may_see(live):
    live.up().apply("{kind: Settings, share_account: true}")
    live.submit("owners", env={"owner": "ann"})
    users = {name: live.user(name, tenant=name[0]) for name in ("ann", "amy", "bob")}
    for name, client in users.items():
        client.submit("true", name=f"{name}s", cpu=0.01, workdir="/")
    assert names(live, "--user", "ann") == ["anns"]
    assert names(live, "--mine") == ["owners"]
    assert [job["name"] for job in users["ann"].jobs(user="amy")] == ["amys"]
    live.finished("bobs")
    assert users["ann"].jobs(user="bob") == users["ann"].jobs(user="bob", recent=5) == []
    assert table(live, "jobs", "bobs", "-o", "wide")[0]["USER"] == "bob"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("get jobs --state running", "did you mean --status running?"),
        ("get jobs --state PENDING,failed", "did you mean --status waiting,failed?"),
        ("get jobs --status runing", "did you mean 'running'?"),
        ("get jobs --status held", "a held job is 'waiting', and is listed as 'waiting (held)'"),
        ("get nodes --status running", "--status goes only with jobs"),
        ("get jobs --mine --user ann", "not both"),
        ("get jobs -o yaml", "'-o': 'yaml' is not one of"),
    ],
)
def test_a_mistaken_option_says_what_was_meant(live, arguments, said):
    assert said in live.cli(*arguments.split(), code=2).stderr


def test_a_job_shows_its_use_against_its_request_before_while_and_after_it_runs(live):
    live.up().apply("{kind: Settings, sample_every: 0.2}")
    id_ = live.submit("big", HOLDS_100MI, gpu=1, memory="1Gi", replicas=2)
    live.submit("next", gpu=2, memory="3Gi")

    def memory():
        [job] = live.client.jobs(id_, usage=True)
        return next(each for each in job["usage"] if each["resource"] == "memory")

    eventually(lambda: (memory()["used"] or 0) > 200 * 2**20)
    running, waiting = table(live, "jobs")
    assert re.fullmatch(r"2\d\dMi/2Gi", running["MEMORY"])
    assert (running["GPUS"], waiting["GPUS"], waiting["MEMORY"]) == ("2", "2", "3Gi")
    live.client.cancel(id_)
    live.finished(id_)
    assert 0 < memory()["used"] < 300 * 2**20 < memory()["requested"] == 2 * 2**30
    assert re.search(r"memory_used .*Mi on average of 2Gi", live.cli("describe", "big").stdout)


def test_a_signal_is_told_by_its_name(shared):
    shared.finished(shared.submit("crash", "ulimit -c 0; kill -SEGV $$"))
    assert table(shared, "jobs", "crash")[0]["STATE"] == "failed (segmentation fault)"
    assert "ended by SIGSEGV (segmentation fault" in shared.cli("wait", "crash", code=139).stdout
    shared.finished(shared.submit("own", "exit 150"))
    assert "exited with code 150" in shared.cli("why", "own").stdout


def test_tables_fit_80_columns_and_a_pipe_gets_whole_names(shared):
    name = "a-very-long-name-" * 5 + "end"
    shared.reaches(shared.submit("fine-tune-resnet", gpu=1, memory="1Gi"), "running")
    for arguments in ("get jobs", "get nodes", "get tenants", "get nodetypes", "top"):
        assert max(map(len, shared.cli(*arguments.split()).stdout.splitlines())) <= 80, arguments
    assert "GPU MEMORY" in table(shared, "jobs", "-o", "wide")[0]
    shared.reaches(shared.submit(name), "running")
    assert name in names(shared)
    shown = on_a_terminal(shared, "get", "jobs", name, until="end")
    assert max(map(len, shown.splitlines())) <= 80


def test_watching_in_a_pipe_prints_a_line_for_each_change(shared):
    first = shared.submit("first")
    shared.reaches(first, "running")
    rows = shared.spawn("get", "jobs", "--watch", "--status=running")
    objects = shared.spawn("get", "jobs", "--watch", "-o", "json")
    assert rows.stdout.readline().split()[:2] == ["ID", "NAME"]
    assert rows.stdout.readline().split()[1:4] == ["first", "default", "running"]
    jobs = map(json.loads, objects.stdout)
    assert next(job for job in jobs if job["id"] == first)["state"] == "running"
    shared.client.cancel(first)
    assert rows.stdout.readline().split()[3] in ("stopping", "cancelled")
    brief = shared.submit("brief", "true")
    assert next(job for job in jobs if job["id"] == brief and job["outcome"])["exit_code"] == 0
    rows.send_signal(signal.SIGINT)
    assert rows.wait(PATIENCE) == 0


def test_watching_on_a_terminal_draws_the_table_anew(shared, tmp_path):
    go = tmp_path / "go"
    shared.reaches(shared.submit("watched", f"{until_exists(go)}; exit 7"), "running")
    words = "get", "jobs", "watched", "-w"
    shown = on_a_terminal(shared, *words, until="failed (7)", once_running=go.touch)
    assert shown.startswith("\x1b[?1049h")


def test_logs_give_the_last_lines_of_one_replica_or_role(shared):
    command = "seq -f $TIDECELL_ROLE$TIDECELL_REPLICA-%g 50"
    tiny = {"resources": {"cpu": 0.01}}
    roles = {"actor": tiny | {"replicas": 2}, "learner": tiny}
    shared.finished(shared.submit("roles", command, roles=roles))
    one = shared.cli("logs", "roles", "--role=actor", "--replica=1", "--tail=2", "-f")
    assert one.stdout == "actor1-49\nactor1-50\n"
    assert shared.client.logs("roles", role="learner", tail=1) == "learner0-50\n"
    assert len(shared.cli("logs", "roles", "--replica=0").stdout.splitlines()) == 100
    assert len(shared.cli("logs", "roles", "-n", 70).stdout.splitlines()) == 70
    assert shared.client.logs("roles", tail=0) == ""
    with pytest.raises(InputError, match="no role 'critic'; it has actor, learner"):
        shared.client.logs("roles", role="critic")
    assert "it has replicas 0 to 1" in shared.cli("logs", "roles", "--replica=9", code=2).stderr


def test_describe_gives_one_object(shared):
    def described(*words):
        return json.loads(shared.cli("describe", *words, "-o", "json").stdout)

    shared.finished(shared.submit("told", "exit 3", env={"KEY": "hunter2"}))
    job = described("told")
    assert (job["exit_code"], job["why"]["reason"]["code"]) == (3, "failed")
    assert [each["kind"] for each in job["story"]] == ["submitted", "started", "finished"]
    assert job["usage"][0].items() >= {"resource": "cpu", "requested": 0.01}.items()
    assert "hunter2" not in str(job)
    assert described("node", "local")["health"]["faults"] == 0
    assert described("pool", "default")["mode"] == "enforce"
