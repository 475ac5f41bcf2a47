import json

import pytest

from tests.live import eventually, is_gone, pid_in
from tidecell import InputError


def declare(live, command, **fields):
    live.apply(json.dumps({"kind": "HealthCheck", "command": command, "every": "1d"} | fields))


def test_a_check_runs_at_first_after_a_failed_job_and_before_a_return(live):
    ran, sick = live.folder / "ran", live.folder / "sick"
    declare(live.up(), f"echo $TIDECELL_CHECK >> {ran}; ! cat {sick}")
    eventually(lambda: live.client.health("local")["last_check"])
    sick.write_text("GPU 1 is \x1b[31mslow\n")
    live.finished(live.submit("fails", "exit 4"))
    eventually(lambda: live.client.nodes()[0]["state"] == "draining")

    told = live.user("ann", role="member", tenant="lab").health("local")
    assert told["last_check"]["reason"]["message"].endswith("it exited with code 1")
    sick.unlink()
    job = live.submit("waits", "true")
    live.client.uncordon("local")
    assert live.finished(job)["state"] == "succeeded"
    assert ran.read_text().split() == ["interval", "failure", "return"]

    live.down()
    shown = live.up().cli("describe", "node", "local").stdout
    assert all(words in shown for words in ("exited with code 4", "slow", "local is repaired"))
    assert "\x1b" not in shown


def test_a_check_is_killed_when_it_is_replaced_or_its_time_is_up_with_no_server(live):
    first, second = live.folder / "first", live.folder / "second"
    declare(live.up(), f"echo $$ > {first}; exec sleep 600")
    pid = pid_in(first)
    declare(live, f"trap '' TERM; echo $$ > {second}; exec sleep 600", timeout="2s")
    other = pid_in(second)
    assert is_gone(pid)
    live.server.kill()
    eventually(lambda: is_gone(other))


def test_only_an_admin_sets_or_reads_the_command(live):
    declare(live.up(), "true secret")
    lead = live.user("lead", role="tenant-admin", tenant="lab")
    with pytest.raises(InputError, match="only an admin may change HealthCheck"):
        lead.apply(live.write("kind: HealthCheck\ncommand: 'false'"))
    with pytest.raises(InputError, match="only an admin may change HealthCheck"):
        lead.delete("healthcheck", "default")
    assert lead.documents("healthchecks") == []
    assert "true secret" in live.cli("get", "healthcheck").stdout
