"""`update`, `hold`, `release`, `rerun` and `cancel` on a real server, as its users meet them."""

import pytest

from tests.live import Live, eventually, until_exists
from tidecell import InputError


@pytest.fixture(scope="module")
def _team(tmp_path_factory):
    live = Live(tmp_path_factory.mktemp("team"))
    try:
        live.up().apply("{kind: Settings, share_account: true}")
        live.ann, live.bob = (live.user(name, tenant="lab") for name in ("ann", "bob"))
        live.lead = live.user("lead", role="tenant-admin", tenant="lab")
        yield live
    finally:
        live.close()


@pytest.fixture
def team(_team):
    yield _team
    _team.clear()


def submit(client, name, command="sleep 600", **fields):
    return client.submit(command, name=name, **{"cpu": 0.01} | fields)["id"]


def test_whys_remedy_names_the_command_only_for_those_who_may_use_it(team):
    submit(team.lead, "first", gpu=1)
    job = submit(team.ann, "second", gpu=2)
    assert "command" not in team.bob.why(job)["remedy"]["facts"]
    remedy = team.ann.why(job)["remedy"]
    assert remedy["message"].endswith(f"; run `tidecell update {job} --gpu 1`")
    printed = team.cli(*remedy["facts"]["command"].split()[1:]).stdout
    assert printed == f"lab/second ({job}) is updated\n"
    team.reaches(job, "running")


def test_a_member_changes_only_their_own_jobs_within_their_own_priority(team):
    job, others = submit(team.ann, "mine"), submit(team.bob, "bobs")
    with pytest.raises(InputError, match="highest priority that ann may use is P2"):
        team.ann.update(job, priority="P1")
    for act in (team.ann.hold, team.ann.release, lambda *j: team.ann.update(*j, retries=1)):
        with pytest.raises(InputError, match=r"bobs \(\d+\) is bob's; .* only their own"):
            act(job, others)
    assert [team.client.job(job)[key] for key in ("held", "priority")] == [False, "P2"]
    assert team.lead.update(job, priority="P1")["jobs"] == [job]
    with pytest.raises(InputError, match="it is P1, and the highest"):
        team.ann.update(job, time_limit="9d")
    deed = team.client.audit()[-1]
    assert (deed["user"], deed["action"]) == ("lead", "update_jobs")
    assert deed["detail"] == f"lab/mine ({job}): priority P1"


def test_an_admins_hold_is_not_the_owners_to_undo(team):
    job = submit(team.ann, "paused", hold=True)
    assert team.lead.hold(job)["jobs"] == [job]
    assert (team.ann.hold(job)["jobs"], team.state_of(job)) == ([], "waiting")
    assert team.ann.why(job)["reason"]["message"] == "it is held by lead until it is released"
    with pytest.raises(InputError, match=r"lead holds paused .* needs the role tenant-admin"):
        team.ann.release(job)
    team.lead.release(job)
    team.reaches(job, "running")


def test_patterns_match_only_ones_own_jobs(team):
    first = submit(team.ann, "try", array=4, gpu=1)
    others = submit(team.bob, "try-it"), submit(team.ann, "kept")
    team.reaches(first + 1, "running")
    assert team.ann.cancel("tr*", states="waiting", dry_run=True) == [first + 2, first + 3]
    assert team.ann.cancel("try-[13]") == [first + 1, first + 3]
    assert team.ann.cancel("t?y") == [first, first + 2]
    with pytest.raises(InputError, match="'try-i\\*' matches no job of yours"):
        team.ann.cancel("kept", "try-i*")
    with pytest.raises(InputError, match="whose patterns match their own jobs"):
        team.ann.cancel("*", user="bob")
    assert team.cli("cancel", "--all").stdout.startswith("No job was cancelled")
    assert team.lead.cancel("*", user="bob") == [others[0]]
    assert team.ann.cancel("*") == [others[1]]


def test_an_arrays_failed_jobs_are_rerun_with_what_waited_for_them(team, tmp_path):
    script = f"echo run; [ $TIDECELL_ARRAY_INDEX != 1 ] || [ -e {tmp_path}/fixed ]"
    first = submit(team.ann, "sweep", f"{until_exists(tmp_path / 'go')}; {script}", array=3)
    report = submit(team.ann, "report", "true", after="sweep")
    (tmp_path / "go").touch()
    team.client.wait("sweep")
    assert team.finished(report)["state"] == "cancelled"
    with pytest.raises(InputError, match="cannot run again: it runs after sweep-1, which did not"):
        team.ann.rerun(report)
    (tmp_path / "fixed").touch()
    printed = team.cli("rerun", "report", "sweep", "--status", "failed,cancelled").stdout
    assert printed.splitlines()[0] == f"lab/sweep-1 ({first + 1}) is queued again"
    assert team.finished(report)["state"] == "succeeded"
    assert [team.client.logs(first + i).count("run") for i in range(3)] == [1, 2, 1]
    printed = team.cli("rerun", "sweep", "--failed").stdout
    assert printed == "No job was queued again: none has the status failed.\n"


def test_a_job_is_not_rerun_for_an_owner_who_has_gone(team):
    job = submit(team.user("gone", tenant="lab"), "orphan", "true")
    team.finished(job)
    team.client.remove_user("gone")
    with pytest.raises(InputError, match="is gone's, who may no longer run it"):
        team.lead.rerun(job)


def test_a_job_with_no_environment_gets_only_its_owners(team, monkeypatch):
    body = {"job": {"name": "bare", "command": "echo =$WHO", "resources": {"cpu": 0.01}}}
    team.http("POST", "/v1/jobs", headers=team.ann.headers, json=body)
    for name in ("lead", "ann"):
        team.finished("bare")
        monkeypatch.setenv("WHO", name)
        assert getattr(team, name).rerun("bare")["warnings"][0]["code"] == "not_kept"
    team.finished("bare")
    assert team.client.logs("bare").split() == ["=", "=", "=ann"]


@pytest.mark.parametrize(
    ("words", "fault"),
    [
        ("update runs", "say what to change"),
        ("update runs --priority P9", "priority: 'P9' should be"),
        ("update runs --time-limit soon", "time_limit: 'soon'"),
        ("update runs --replicas 0", "from 1 to 100,000 replicas"),
        ("update runs --gpu 1", "can change only while it waits; hold it first"),
        ("update runs --role actor --replicas 2", "runs has no roles"),
        ("update runs --array-limit 2", "is in no array"),
        ("update runs --unset time_limt", "did you mean 'time_limit'"),
        ("update runs ended --retries 1", "has finished; `rerun` queues it again"),
        ("hold runs rnus", "there is no job 'rnus'"),
        ("hold", "name some jobs"),
        ("cancel runs --all", "either jobs or --all"),
        ("cancel --status wating", "did you mean 'waiting'"),
        ("cancel --status failed", "only for jobs that are waiting, starting, running or stopping"),
        ("rerun ended runs", "has yet to finish"),
        ("rerun ended --gpu 64", "can never run"),
        ("rerun ended --after runs", "only after jobs that were submitted before it"),
    ],
)
def test_bad_input_changes_nothing_and_names_the_cause(shared, words, fault):
    shared.finished(shared.submit("ended", "true"))
    shared.reaches(shared.submit("runs"), "running")
    stories, deeds = shared.client.decisions(), shared.client.audit()
    assert fault in shared.cli(*words.split(), code=2).stderr
    assert (shared.client.decisions(), shared.client.audit()) == (stories, deeds)


def test_what_runs_cannot_be_changed(shared):
    job = shared.submit("fixed", hold=True)
    for key in ("command", "env", "tenant", "account"):
        with pytest.raises(InputError, match=f"a job's {key} cannot be changed"):
            shared.client.update(job, **{key: "x"})


def test_a_large_array_is_checked_whole_and_changed_in_slices(shared):
    first = shared.submit("wide", array=1200, gpu=1, hold=True)
    shared.client.release(first + 1199)
    with pytest.raises(InputError, match=r"wide-1199 .* hold it first"):
        shared.client.update("wide", gpu=2)
    assert shared.client.job(first)["spec"]["resources"]["gpu"] == 1
    assert shared.cli("update", "wide", "--retries", 2).stdout == "1,200 jobs are updated\n"
    assert len(shared.client.cancel("wi*")) == 1200
    shared.finished(first + 1199)
    assert len(shared.client.rerun("wide", hold=True)["jobs"]) == 1200
    assert shared.client.job(first + 600)["spec"]["retries"] == 2
    shared.client.cancel("wide")


def test_changes_and_holds_outlast_the_server_and_bills_follow_the_priority(live):
    live.up().apply("{kind: Prices, gpu: {default: 3600}, priority: {P2: 0}}")
    job = live.submit("raised", gpu=1, time_limit="1h")
    held = live.submit("held", roles={"a": {}, "b": {"resources": {"cpu": 0}}}, hold=True)
    live.reaches(job, "running")
    assert float(live.client.bill()["total"]) == 0
    live.client.update(job, priority="P0", time_limit=None)
    live.client.update(held, role="a", replicas="1..3", cpu=0.5)
    before = [live.client.job(each)["spec"] for each in (job, held)]
    live.down()
    live.up()
    assert [live.client.job(each)["spec"] for each in (job, held)] == before
    assert (before[0]["time_limit"], before[1]["roles"]["a"]["replicas"]) == (None, "1..3")
    assert (live.client.job(job)["starts"], live.client.job(held)["held"]) == (1, True)
    eventually(lambda: float(live.client.bill()["total"]) > 0)


def test_a_name_does_not_reach_past_the_user_that_was_given(team):
    job = submit(team.ann, "train")
    with pytest.raises(InputError, match=rf"train \({job}\) is not bob's"):
        team.lead.cancel("train", user="bob")
    with pytest.raises(InputError, match=rf"train \({job}\) is not bob's"):
        team.lead.hold(job, user="bob")
    assert team.lead.hold("train", user="ann")["jobs"] == [job]


def test_a_user_who_is_unknown_or_out_of_reach_is_refused(team):
    team.user("outsider", tenant="elsewhere")
    team.user("idle", tenant="lab")
    with pytest.raises(InputError, match="there is no user 'anm'; did you mean 'ann'"):
        team.lead.cancel("*", user="anm")
    with pytest.raises(InputError, match="there is no user 'outsider'") as refusal:
        team.lead.hold("*", user="outsider")
    assert str(refusal.value).count("outsider") == 1
    assert team.lead.cancel("*", user="idle") == []
    job = submit(team.user("leaver", tenant="lab"), "left")
    team.cli("user", "remove", "leaver")
    assert team.lead.cancel("*", user="leaver") == [job]


def test_a_job_can_be_changed_after_its_channel_has_gone(team):
    team.apply("{kind: Channel, name: chat, url: 'json://127.0.0.1:9/'}")
    job = submit(team.ann, "told", "true", hold=True, notify={"chat": "eviction"})
    team.cli("delete", "channel", "chat", "--yes")
    assert team.ann.update(job, time_limit="1h")["jobs"] == [job]
    with pytest.raises(InputError, match="lab has no channel 'chat'"):
        team.ann.update(job, notify={"chat": "end"})
    team.ann.cancel(job)
    assert team.ann.rerun(job)["jobs"] == [job]
    team.reaches(job, "succeeded")


def test_a_hold_shows_for_as_long_as_it_lasts(team):
    job = submit(team.ann, "shown", hold=True)
    assert "waiting (held)" in team.cli("get", "jobs", str(job)).stdout
    team.ann.release(job)
    team.reaches(job, "running")
    assert "\nhold " not in team.cli("describe", str(job)).stdout


def test_the_audit_log_says_which_jobs_a_name_stood_for_and_what_it_left_out(team):
    job = submit(team.ann, "noted")
    team.reaches(job, "running")
    team.ann.exec(job, ["true", "x" * 5000, "last"])
    assert team.client.audit()[-1]["detail"].endswith("x last")
    team.ann.exec(job, ["true", "x" * 50_000])
    assert team.client.audit()[-1]["detail"].endswith(" more characters)")
    team.ann.cancel("noted")
    assert team.client.audit()[-1]["detail"] == f"lab/noted ({job})"
    team.reaches(job, "cancelled")
    team.ann.rerun(job, hold=True, retries=1)
    assert team.client.audit()[-1]["detail"] == f"lab/noted ({job}): retries 1, hold true"
    first = submit(team.ann, "several", array=3, hold=True)
    team.ann.cancel("several")
    assert team.client.audit()[-1]["detail"] == f"lab/several ({first} to {first + 2})"
