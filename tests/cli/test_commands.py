import json

import pytest


def test_why_gives_the_cause_who_is_in_the_way_a_remedy_and_a_time(shared):
    hog = shared.submit("hog", gpu=2, time_limit="2h")
    shared.submit("late", gpu=1)
    lines = shared.cli("why", "late").stdout.splitlines()
    assert "is waiting: it needs 1 GPU" in lines[0]
    assert lines[1:3] == ["In the way:", f"  default/hog ({hog})  P2  2 GPUs"]
    assert "P1" in lines[3]
    assert lines[4].startswith("Estimated start: in ")
    assert (
        "would be stopped" in shared.cli("run", "--dry-run", "--gpu=2", "--priority=P1", "x").stdout
    )


def test_why_answers_for_a_finished_job(shared):
    id_ = shared.submit("over", "exit 4")
    shared.finished(id_)
    expected = f"default/over ({id_}) has failed: it exited with code 4.\n"
    assert shared.cli("why", "over").stdout == expected


def test_get_gives_a_table_or_a_list_of_objects(shared):
    id_ = shared.submit("listed", gpu=0.5)
    shared.reaches(id_, "running")
    header, row = (line.split() for line in shared.cli("get", "job", "listed").stdout.splitlines())
    assert dict(zip(header, row, strict=True)).items() >= {("STATE", "running"), ("GPUS", "0.5")}
    [job] = json.loads(shared.cli("get", "jobs", id_, "-o", "json").stdout)
    assert job.items() >= {"id": id_, "name": "listed", "tenant": "default"}.items()


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["get", "nodes"], "local"),
        (["get", "nodetypes"], "2xfake"),
        (["get", "pools"], "enforce"),
        (["get", "settings"], "max_queued"),
        (["describe", "node", "local"], "allow-co-locate=true"),
    ],
)
def test_other_kinds_can_be_seen(shared, arguments, shown):
    assert shown in shared.cli(*arguments).stdout


def test_describe_tells_the_story_and_keeps_text_as_text(shared):
    shared.finished(shared.submit("odd", ["echo", "[bold]\x1b[2J"], env={"KEY": "hunter2"}))
    text = shared.cli("describe", "odd").stdout
    assert r"echo '[bold]\x1b[2J'" in text
    assert "KEY" in text
    assert "hunter2" not in text
    assert [line.split()[-1] for line in text.splitlines()[-3:]] == [
        "submitted",
        "started",
        "succeeded",
    ]


def test_describing_what_has_no_items_is_refused(shared):
    refusal = shared.cli("describe", "token", "nobody", code=2).stderr
    assert "there are no tokens of 'nobody'" in refusal


def test_apply_and_delete_say_what_they_did(shared):
    file = shared.write("{kind: Tenant, name: team/x, limit: {gpu: 1}}")
    assert "would be created" in shared.cli("apply", "-f", file, "--dry-run").stdout
    assert shared.cli("apply", "-f", file).stdout == "Tenant team/x created\n"
    assert "gpu=1" in shared.cli("describe", "tenant", "team/x").stdout
    assert shared.cli("delete", "tenant", "team/x").stdout == "Tenant team/x deleted\n"


def test_the_node_and_the_brake_can_be_set(shared):
    for arguments, said in [
        (["mark", "local", "broken", "--gpu", 1], "local is ready, with GPU 1 broken"),
        (["mark", "local", "mended"], "local is ready"),
        (["cordon", "local"], "local is cordoned"),
        (["drain", "local"], "local is draining"),
        (["uncordon", "local"], "local is ready"),
        (["pause"], "evictions are paused"),
        (["resume"], "evictions are resumed"),
    ]:
        assert shared.cli(*arguments).stdout == f"{said}\n"


def test_one_bad_name_cancels_nothing(shared):
    shared.reaches(shared.submit("spared"), "running")
    assert "did you mean 'spared'" in shared.cli("cancel", "spared", "sapred", code=2).stderr
    assert "still running" in shared.cli("wait", "spared", "--timeout", "0", code=3).stderr
    assert "is cancelled" in shared.cli("cancel", "spared").stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kind: Job\nname: a\ncomand: x", "file.yaml:3: unknown key 'comand'; did you mean"),
        ("kind: Pool\nname: p\n---\nkind: Job\nname: a", "file.yaml:4: a needs a command"),
        ("kind: Nodes\nnames: n[1-4]", "file.yaml:1: the local back end has one node"),
        ("kind: Tenant\nname: t\nguarantee: {cell: gpu, count: 3}", "file.yaml:1: "),
    ],
)
def test_a_bad_file_exits_2_names_its_line_and_changes_nothing(shared, text, message):
    before = shared.client.decisions()
    assert message in shared.cli("apply", "-f", shared.write(text), code=2).stderr
    assert shared.client.decisions() == before


def test_without_a_server_it_says_how_to_start_one(live):
    assert "start one with `tidecell up`" in live.cli("get", "jobs", code=1).stderr


def test_logs_of_a_job_that_keeps_writing_come_to_an_end(shared):
    shared.submit("chatty", "while :; do echo line; sleep 0.001; done")
    shared.writes("chatty", "line")
    assert set(shared.cli("logs", "chatty").stdout.split()) == {"line"}
