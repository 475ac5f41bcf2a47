import json
import signal
from contextlib import ExitStack, closing

import pytest

from tests.inboxes import SECRET, Inbox, Mail, Webhook
from tests.live import FOREVER, TWO_TENANTS, eventually
from tidecell import InputError


@pytest.fixture
def inbox():
    with ExitStack() as stack:
        yield lambda handler=Webhook: stack.enter_context(closing(Inbox(handler)))


def channel(name, hook=None, **fields):
    url = {"url": f"json://{hook.address}/{SECRET}?rto=600"} if hook else {}
    return json.dumps({"kind": "Channel", "name": name} | url | fields)


def alerts_of(live):
    return [each["message"] for each in live.client.decisions() if each["kind"] == "alert"]


def test_each_channel_hears_of_its_own_occasions_and_of_no_other_tenants_work(live, inbox):
    every, ends, failures = hooks = inbox(), inbox(), inbox()
    channels = map(channel, ("every", "ends", "failures"), hooks)
    live.up().apply("\n---\n".join([TWO_TENANTS, *channels]))
    notify = ["every:all", "ends", {"failures": "failure"}]
    live.reaches(live.submit("loan", tenant="lab/a", gpu=2, notify=notify), "running")
    live.finished(live.submit("rival", "true", tenant="lab/b", gpu=1))
    eventually(lambda: live.client.job("loan")["starts"] == 2)
    live.client.cancel("loan")
    live.finished("loan")
    live.cli("run", "--name=bad", "--cpu=0.01", "--notify=failures:failure", "false", code=1)

    eventually(lambda: "cancelled" in str(every.lines()) and ends.messages and failures.messages)
    told = str(every.lines())
    assert all(f"lab/a/loan (1) {what}" in told for what in ("started", "was stopped"))
    assert "rival" not in told
    assert "lab/b" not in told
    assert [each["title"] for each in ends.messages] == ["lab/a/loan (1) was cancelled"]
    [failure] = failures.messages
    assert (failure["type"], failure["path"]) == ("failure", f"/{SECRET}")
    assert failure["message"].endswith("UTC: default/bad (3) failed: it exited with code 1.")


def test_mail_is_sent_before_a_server_that_is_done_exits(live, inbox):
    mail = inbox(Mail)
    url = live.write(f"mailto://{mail.address}?from=up@lab.test&to=ann@lab.test\n", "secret")
    job = "{kind: Job, name: once, command: 'true', notify: mail}"
    file = live.write(f"{channel('mail', url_file=str(url))}\n---\n{job}")
    live.cli("up", file, "--fake-gpus=1", "--until-done")
    [message] = mail.messages
    assert (message["To"], message["Subject"]) == ("ann@lab.test", "default/once (1) succeeded")


def test_a_running_job_can_be_given_a_channel(live, inbox):
    hook = inbox()
    live.up().apply(channel("chat", hook))
    live.reaches(live.submit("late"), "running")
    assert "no channel 'mail'" in live.cli("update", "late", "--notify=mail", code=2).stderr
    live.cli("update", "late", "--notify=chat:end,eviction")
    live.client.hold("late")
    live.reaches("late", "waiting")
    assert "waiting (held)" in live.cli("get", "jobs").stdout
    live.client.cancel("late")
    [line] = eventually(hook.lines)
    assert "late (1) was cancelled" in line


def test_the_jobs_of_an_array_share_a_line(live, inbox):
    hook = inbox()
    live.up().apply(channel("chat", hook))
    live.reaches(live.submit("hog", gpu=2), "running")
    live.submit("sweep", array=100, gpu=1, notify="chat")
    live.client.cancel("sweep")
    [line] = eventually(hook.lines)
    assert "default/sweep-" in line
    assert line.endswith("99 more like it followed.")


def test_a_channel_that_hangs_delays_nothing_and_its_notices_outlast_a_restart(
    live, inbox, database
):
    stuck, quick = inbox(), inbox()
    stuck.is_answering.clear()
    live.env |= {"TIDECELL_DATABASE": database} if database else {}
    live.up().apply(f"{channel('stuck', stuck)}\n---\n{channel('quick', quick)}")
    live.submit("first", "true", notify="stuck")
    eventually(lambda: stuck.requests)
    live.finished(live.submit("second", "true", notify="stuck,quick"))
    eventually(quick.lines)
    assert (stuck.requests, stuck.messages) == (1, [])
    assert live.down(signal.SIGTERM) == 0
    stuck.is_answering.set()
    live.up()
    eventually(lambda: "second" in str(stuck.lines()))
    assert "first" in stuck.messages[-1]["message"]


def test_a_failing_channel_raises_one_alert_is_tried_again_and_keeps_its_secret(live, inbox):
    hook, elsewhere = inbox(), inbox()
    hook.status, hook.location = 307, f"http://{elsewhere.address}/"
    live.up().apply(channel("chat", hook, about="The team's"))
    live.submit("job", "true", notify="chat")
    eventually(lambda: hook.requests >= 2)
    shown = [live.cli("channel", "test", "chat", code=1).stderr]
    assert "was not delivered" in shown[0]
    hook.status = 200
    assert "succeeded" in eventually(hook.lines)[0]
    assert live.cli("channel", "test", "chat").stdout == "chat accepted the message\n"
    [alert] = alerts_of(live)
    assert "not delivered to channel chat" in alert
    assert elsewhere.requests == 0

    for words in ("get channels", "get channels -o json", "describe channel chat", "get audit"):
        shown.append(live.cli(*words.split()).stdout)
    assert "The team's" in shown[1]
    assert "try_channel" in shown[-1]
    for text in (*shown, alert, live.printed()):
        assert SECRET not in text
        assert hook.address not in text


def test_only_an_admin_chooses_an_address_and_a_tenant_sees_only_its_channels(live, inbox):
    hook = inbox()
    ours, theirs = channel("ours", hook, tenants="a,c"), channel("theirs", hook, tenants="b")
    live.up().apply(f"{ours}\n---\n{theirs}\n---\nkind: Settings\nshare_account: true")
    lead = live.user("lead", role="tenant-admin", tenant="a")
    assert [(c["name"], c["tenants"]) for c in lead.documents("channels")] == [("ours", ["a"])]
    with pytest.raises(InputError, match="only an admin may change Channel"):
        lead.apply(live.write(channel("mine", hook)))
    with pytest.raises(InputError, match=r"tenant a has no channel 'theirs'; it has ours$"):
        lead.submit(FOREVER, notify="theirs")
    job = {"name": "x", "command": "true", "notify": f"json://{hook.address}/"}
    answer = live.http("POST", "/v1/jobs", json={"job": job}, headers=lead.headers)
    assert "not an address" in answer.json()["message"]
    assert (live.client.jobs(), hook.requests) == ([], 0)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (channel("c", url=f"nonesuch://{SECRET}"), "Apprise does not accept its URL"),
        (channel("c", url=SECRET), "give one of Apprise's URLs"),
        (channel("c", url=[f"json://{SECRET}"]), "give one of Apprise's URLs"),
        (channel("c", url_file=f"json://{SECRET}"), "must be an absolute path"),
        (channel("c", url_file="/nonesuch"), "cannot be read: No such file"),
        (channel("c"), "either a url or a url_file"),
        ("{kind: Job, name: j, command: x, notify: {c: crash}}", "'crash' is not one of start"),
        ("{kind: Job, name: j, command: x, notify: c}", "no channel 'c'; an admin declares"),
    ],
)
def test_bad_input_is_refused_without_being_repeated(shared, text, said):
    refusal = shared.cli("apply", "-f", shared.write(text), code=2).stderr
    assert "file.yaml:1: " in refusal
    assert said in refusal
    assert SECRET not in refusal + shared.printed()
    assert shared.client.documents("channels") == []
