import json
import time
from datetime import UTC, datetime

from tests.live import eventually
from tests.serving import document

BOTS = document(replicas="1..8", capacity=100, shrink_after=0)


def event(start, services="bots", **fields):
    return json.dumps(
        {"kind": "Event", "name": "raid", "start": start, "services": services} | fields
    )


def history(live, days=14, load=250):
    times = range(int(time.time()) // 1800 * 1800 - days * 86400, int(time.time()) - 60, 1800)
    rows = [f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M},{load}" for at in times]
    return live.write("\n".join(["timestamp,value", *rows]), "history.csv")


def test_imported_history_gives_a_suggestion_that_approval_books(live):
    live.up().apply(f"{BOTS}---\n{event('+2d', duration='2h', lead='1h', hold='1h')}")
    assert "no history at that hour" in live.cli("approve", "raid", code=2).stderr
    assert "imported 67" in live.cli("import", "history", "bots", history(live)).stdout
    assert (
        "grow to 3 replicas: its usual peak at that hour is 250"
        in live.cli("describe", "event", "raid").stdout
    )
    assert (
        "at most 8 replicas, not 9" in live.cli("approve", "raid", "--replicas", 9, code=2).stderr
    )
    assert "Event raid is approved" in live.cli("approve", "raid").stdout
    live.down()
    assert "bots=3" in live.up().cli("get", "events").stdout
    assert "has not begun yet" in live.cli("review", "raid", code=2).stderr
    live.cli("delete", "event", "raid")
    assert live.client.events() == []


def test_a_review_draws_what_happened_and_gives_a_verdict(live):
    live.up().apply(BOTS)
    eventually(lambda: live.client.service("bots")["load"] is not None)
    live.apply(event("+4s", {"bots": {"replicas": 3}}, duration="1s", approved=True))
    eventually(lambda: live.client.event("raid")["state"] == "over")
    assert "The preparation was excessive" in live.cli("review", "raid").stdout
    assert '"name": "ready replicas"' in (live.folder / "raid-review.html").read_text()


def test_bad_services_events_and_history_exit_2_with_the_line(live):
    live.up().apply(BOTS)
    faults = {
        "kind: Service\nname: api\n": "file.yaml:1: api needs a command",
        "kind: Service\nname: api\nreplicas: 1..4\n": "file.yaml:1: to scale by itself it needs",
        f"{document('api')}---\n{event('+1h', 'bot', duration=60)}": (
            "file.yaml:6: event raid: there is no service 'bot'; did you mean 'bots'?"
        ),
    }
    for text, message in faults.items():
        assert message in live.cli("apply", "-f", live.write(text), code=2).stderr
    assert [each["name"] for each in live.client.services()] == ["bots"]
    bad = live.write("timestamp,value\n2026-01-01,5\n2026-01-02,many\n", "bad.csv")
    assert "bad.csv:3: value: 'many'" in live.cli("import", "history", "bots", bad, code=2).stderr


def test_only_what_was_read_is_approved_and_a_member_cannot_undo_that(live):
    def proposal(version):
        return event("+2d", {"bots": {"replicas": 2, "version": version}}, duration="1h")

    live.up().apply(f"{BOTS}---\n{proposal('v2')}")

    def advised():
        return live.cli("describe", "event", "raid").stdout.split("`")[1].split()[1:]

    command = advised()
    live.apply(proposal("v3"))
    assert "has changed since you read it" in live.cli(*command, code=2).stderr
    assert "roll out version v3" in live.cli(*advised()).stdout
    member = live.user("mia", role="member", tenant="default")
    assert live.http("DELETE", "/v1/events/raid", headers=member.headers).status_code == 403
    assert live.client.event("raid")["state"] == "approved"
