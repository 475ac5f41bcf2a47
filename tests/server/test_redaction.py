"""No route names another tenant's work. All that is the other tenant's has "zebra" in its name."""

import ast
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from pydantic import TypeAdapter

import tidecell
from tests.live import Live, eventually
from tests.server.test_route_roles import KINDS, TABLE
from tidecell.messages.access import OWNER, User, UserRole
from tidecell.messages.reasons import Reason, RefusedError
from tidecell.messages.status import Waiter
from tidecell.server.api.app import ROUTERS
from tidecell.server.api.redaction import shown_to

ROUTES = [route.name for router, _ in ROUTERS for route in router.routes]
OURS, THEIRS, HIDDEN = "org/ours", "org/zebras", "another tenant's work"
READER = User("ann", UserRole.MEMBER, OURS, max_priority="P2")
TENANTS = f"""
{{kind: Settings, share_account: true}}
---
{{kind: Tenant, name: org, limit: {{gpu: 100, memory: 1000Ti, cpu: 100000}}}}
---
{{kind: Tenant, name: {OURS}, guarantee: {{cell: gpu, count: 2}}}}
---
{{kind: Tenant, name: {OURS}/app, limit: {{gpu: 1}}}}
---
{{kind: Tenant, name: {THEIRS}, guarantee: {{cell: gpu, count: 2}}, limit: {{gpu: 8}}}}
"""
SMALL = {"cpu": 0.01, "memory": "64Mi"}


def job(name, gpu=0, **fields):
    resources = SMALL | {"gpu": gpu}
    return {"kind": "Job", "name": name, "command": "sleep 600", "resources": resources} | fields


def service(name, gpu=0, **fields):
    return job(name, gpu, kind="Service", replicas="0..1", autoscale=False) | fields


def event(name, of, start):
    services = {of: {"replicas": 1}}
    fields = {"start": start, "duration": "1h", "services": services, "approved": True}
    return {"kind": "Event", "name": name} | fields


def request(name, tenant):
    wish = {"limit": {"gpu": 1}, "duration": "1h"}
    return {"kind": "QuotaRequest", "name": name, "tenant": tenant} | wish


def apply(live, user, *documents, dry_run=False):
    body = {"documents": documents, "dry_run": dry_run}
    return live.http("POST", "/v1/apply", headers=user.headers, json=body)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """Of six GPUs, each tenant owns two. Each has evicted the other, and ours has work waiting."""
    live = Live(tmp_path_factory.mktemp("redaction"))
    try:
        live.up(gpus=6).apply(TENANTS)
        live.admin = live.user("admin", role="admin")
        live.we = live.user("we", role="tenant-admin", tenant=OURS)
        live.they = live.user("zebra-user", role="tenant-admin", tenant=THEIRS)

        def declare(user, *documents):
            assert (answer := apply(live, user, *documents)).is_success, answer.text

        declare(live.they, job("zebra-failure", command="false"))
        live.finished("zebra-failure")
        declare(live.we, job("ours-borrower", 5))
        live.reaches("ours-borrower", "running")
        declare(live.they, job("zebra-job", 1, replicas=2, priority="P0"))
        live.reaches("zebra-job", "running")
        declare(live.they, job("zebra-loan", 1, replicas="1..4"))
        eventually(lambda: live.client.job("zebra-loan")["gpu"] == 4)
        declare(live.we, service("ours-service", 1), event("ours-event", "ours-service", "+1s"))
        eventually(lambda: live.http("GET", "/v1/events/ours-event/review").is_success)
        declare(
            live.they,
            service("zebra-service"),
            event("zebra-event", "zebra-service", "+30d"),
            request("zebra-request", THEIRS),
        )
        declare(live.admin, job("ours-later", tenant=OURS, after=[f"{THEIRS}/zebra-job"]))
        declare(live.we, request("ours-request", f"{OURS}/app"))
        eventually(lambda: not live.client.jobs(states=["stopping", "starting"]))
        yield live
    finally:
        live.close()


def answers(world, route, user):
    """A route is asked about each thing of ours, and about names that are nearly theirs."""
    method, path = TABLE[route][1].split()
    own = {kind: f"ours-{kind}" for kind in KINDS} | {"tenant": f"{OURS}/app"}
    asked = [{kind: f"zebr-{kind}" for kind in KINDS} | {"tenant": f"{OURS}/zebr"}]
    if method == "GET":
        asked += [own | {"job": name} for name in ("ours-borrower", "ours-later")]
    body = next(iter(TABLE[route][2:]), None)
    paths = dict.fromkeys(path.format(**names) for names in asked)
    return "\n".join(world.http(method, p, headers=user.headers, json=body).text for p in paths)


@pytest.mark.parametrize("route", ROUTES)
def test_no_route_names_another_tenants_work(world, route):
    text = answers(world, route, world.we)
    assert "zebra" not in text.lower()
    assert not any(mark in text for mark in ("\ufdd0", "\\ufdd0", '"wording"'))


@pytest.mark.parametrize(
    "route",
    [
        *("get_job", "list_jobs", "explain_job", "list_job_decisions", "list_decisions"),
        *("review_event", "show_review", "show_workload", "show_map"),
        *("get_node_health", "show_node"),
    ],
)
def test_an_admin_is_told_the_name_that_a_tenant_is_not(world, route):
    named = answers(world, route, world.admin)
    assert "zebra-" in named
    assert not any(mark in named for mark in ("\ufdd0", "\\ufdd0", '"wording"'))
    told = answers(world, route, world.we)
    assert HIDDEN in told.replace("&#39;", "'").replace("\\u0027", "'")


def test_an_eviction_keeps_its_numbers(world):
    assert world.we.job("ours-borrower")["reason"] == {
        "code": "call_back",
        "message": f"its loan was called back for {HIDDEN} (P0), which needs 2 GPUs",
        "facts": {"gpu": 2, "cpu": 0.02},
    }
    assert world.admin.job("ours-borrower")["reason"]["facts"]["claimant_name"] == "zebra-job"
    assert f"called back for zebra-job ({THEIRS}, P0)" in world.printed()


def test_a_blocker_keeps_its_numbers_and_has_no_id(world):
    hidden = {"id": None, "name": HIDDEN, "tenant": None, "priority": "P0", "gpus": 2}
    assert world.we.why("ours-later")["blockers"] == [hidden]
    url = (world.state / "url").read_text().strip()
    env = world.env | {"TIDECELL_URL": url, "TIDECELL_TOKEN": world.we.token}
    del env["TIDECELL_STATE"]
    assert f"{HIDDEN}  P0" in world.cli("why", "ours-later", env=env).stdout


def test_those_above_both_tenants_are_told_the_names(world):
    viewer = world.user("above", role="viewer", tenant="org")
    assert "zebra-job" in viewer.why("ours-later")["reason"]["message"]


def test_a_node_names_only_the_owners_that_its_reader_knows(world):
    assert THEIRS in world.admin.nodes()[0]["owners"]
    assert {"another tenant", OURS} <= set(world.we.nodes()[0]["owners"])


def test_a_dry_run_tells_what_it_would_stop_but_not_whose(world):
    wish = job("ours-owner", 1, tenant=OURS)
    assert "zebra-loan" in apply(world, world.admin, wish, dry_run=True).text
    answer = apply(world, world.we, wish, dry_run=True)
    assert "zebra" not in answer.text
    [stop] = [each for each in answer.json()["plan"] if each["kind"] == "shrank"]
    assert (stop["workload"], stop["tenant"]) == (None, None)
    assert stop["message"].startswith(f"{HIDDEN} (P2) would shrink to 2 replicas: its loan")
    assert "ours-owner" in stop["message"]


def test_an_assessment_tells_what_a_grant_would_stop_but_not_whose(live):
    tenants = (
        {"name": OURS, "guarantee": {"cell": "gpu", "count": 2}},
        {"name": f"{OURS}/app", "limit": {"gpu": 1}},
        {"name": THEIRS},
    )
    live.up(gpus=2).apply("\n---\n".join(json.dumps(t | {"kind": "Tenant"}) for t in tenants))
    we = live.user("we", role="tenant-admin", tenant=OURS)
    live.reaches(live.submit("ours-first", gpu=1, tenant=f"{OURS}/app"), "running")
    live.reaches(live.submit("zebra-loan", gpu=1, tenant=THEIRS), "running")
    live.submit("ours-second", gpu=1, tenant=f"{OURS}/app")
    assert apply(live, we, request("more", f"{OURS}/app")).is_success

    path = "/v1/quota-requests/more/assessment"
    assert "zebra-loan" in live.http("GET", path).text
    answer = live.http("GET", path, headers=we.headers)
    assert "zebra" not in answer.text
    [stop] = [each for each in answer.json()["plan"] if each["kind"] == "stopped"]
    assert (stop["workload"], stop["tenant"]) == (None, None)
    assert stop["message"].startswith(f"{HIDDEN} (P2) would be stopped: its loan was called back")
    assert "ours-second" in stop["message"]


@pytest.mark.parametrize("route", ["files", "deletion"])
def test_another_tenants_job_is_neither_fetched_nor_assessed_for_deletion(world, route):
    def told(job):
        answer = world.http("GET", f"/v1/jobs/{job}/{route}", headers=world.we.headers)
        return answer.status_code, answer.text.replace(str(job), "JOB")

    assert told(world.client.job("zebra-job")["id"]) == told(999)
    assert told(999)[0] == 404


def test_an_error_names_only_what_its_reader_may_see(world):
    port = int(world.client.service("zebra-service")["url"].rstrip("/").rpartition(":")[2])
    rival = service("ours-rival", tenant=OURS, port=port)
    assert "zebra-service" in apply(world, world.admin, rival).text
    assert apply(world, world.we, rival).json()["message"] == f"port {port} is that of {HIDDEN}"


@pytest.mark.parametrize("tenant", [f"{OURS}/zebrs", f"{OURS}/{'x' * 40}"])
@pytest.mark.parametrize("document", [job("lost"), request("lost", "")])
def test_a_hint_about_a_tenant_names_no_other(world, document, tenant):
    answer = apply(world, world.we, document | {"tenant": tenant})
    assert f"there is no tenant '{tenant}'" in answer.text
    assert "zebra" not in answer.text
    deletion = world.http("DELETE", f"/v1/documents/Tenant/{tenant}", headers=world.we.headers)
    assert (deletion.status_code, "zebra" in deletion.text) == (400, False)


def test_a_hint_about_ones_own_tenant_is_given(world):
    answer = apply(world, world.we, job("lost", tenant=f"{OURS}/ap"))
    assert f"did you mean '{OURS}/app'" in answer.text


def test_a_reason_that_was_stored_without_mentions_is_filtered(live):
    live.up().apply(f"{{kind: Tenant, name: {OURS}}}")
    we, id_ = live.user("we", tenant=OURS), live.submit("old", ["true"], tenant=OURS)
    live.finished(id_)
    message = f"it gave way to zebra-job ({THEIRS}, P1), which ranks higher and needs 1 GPU"
    facts = {"claimant": 7, "claimant_name": "zebra-job", "claimant_tenant": THEIRS, "gpu": 1.0}
    old = {"code": "priority", "message": message, "facts": facts}
    with closing(sqlite3.connect(live.state / "tidecell.db")) as database, database:
        change = "UPDATE events SET body = json_set(body, '$.reason', json(?)) WHERE type = ?"
        database.execute(change, (json.dumps(old), "Decision"))
    assert live.client.decisions(id_)[-1]["reason"] == old
    assert we.decisions(id_)[-1]["reason"] == {
        "code": "priority",
        "message": f"it gave way to {HIDDEN} (P1), which ranks higher and needs 1 GPU",
        "facts": {"gpu": 1},
    }


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("call_back", "its loan was called back for zebra (zebras, P2), which needs 1 GPU"),
        ("elastic", "its elastic replicas gave way to the minimum of zebra (zebras, P2), which"),
        ("fair_share", "it had more than its fair share, and zebra (zebras, P2) needs 1 GPU"),
        ("limit", "zebra (org/zebras, P2) needs 1 GPU under a limit that they share"),
        ("defragment", "a replica is moved to clear room in one piece for zebra (zebras, P2)"),
        ("would_defragment", "defragmentation would start it by moving 2 jobs: zebra-1, zebra-2"),
        ("place_taken", "zebra.pod (default, P2) runs on n1"),
        ("budget", "the disruption budget of zebras/pod refused the eviction of zebra (z, P2)"),
        (
            "held_by_budget",
            "j (org/ours, P2) waits for the guarantee of org: the disruption budget zebras/pdb "
            "does not let zebra (zebras, P2) be evicted for it",
        ),
        ("interference", "it is held to 1 CPUs, as on n1 org/zebras/zebra's p99 is 9.0ms"),
        ("would_move", "it would be moved off n1, as on n1 zebras/zebra's p99 is 9.0ms"),
        ("dependency_failed", "it runs after zebra, which did not succeed"),
        ("event", "for event zebra"),
        ("began", "revision 2 (v2) begins with 25%, for event zebra"),
        ("grant_stuck", "the grant org/ours/more cannot begin yet: tenant zebras: it needs 1 cell"),
    ],
)
def test_every_sentence_that_was_stored_without_mentions_is_filtered(code, message):
    stored = {"code": code, "message": message, "facts": {"job": 7, "event": "zebra"}}
    reason = TypeAdapter(Reason).validate_json(json.dumps(stored))
    assert TypeAdapter(Reason).dump_python(shown_to(OWNER, reason)) == stored
    told = shown_to(READER, reason)
    assert ("zebra" in told.message, told.facts) == (False, {})


def test_a_record_of_another_tenants_is_left_out_even_if_a_route_forgets():
    ours, theirs = (Waiter(1, "job", tenant, "default", "P2", 1, 0) for tenant in (OURS, THEIRS))
    assert shown_to(READER, {"items": [theirs, ours]}) == {"items": [ours]}
    with pytest.raises(RefusedError):
        shown_to(READER, theirs)


def test_a_remedy_is_one_that_its_reader_may_follow(live):
    live.up(gpus=1).apply("{kind: Settings, share_account: true}")
    member = live.user("ann")
    live.reaches(live.submit("first", gpu=1, tenant="ann"), "running")
    live.submit("second", gpu=1, tenant="ann")
    assert live.client.why("second")["remedy"]["facts"] == {
        "field": "priority",
        "value": "P1",
        "command": "tidecell update 2 --priority P1",
    }
    assert member.why("second")["remedy"] is None
    assert live.user("vic", role="viewer").why("second")["remedy"] is None
    live.clear()
    live.reaches(live.submit("top", gpu=0.5, tenant="ann", priority="P1"), "running")
    live.submit("high", gpu=0.7, tenant="ann", priority="P1")
    assert live.client.why("high")["remedy"]["facts"] == {
        "field": "gpu",
        "value": "0.5",
        "command": "tidecell update 4 --gpu 0.5",
    }
    assert member.why("high")["remedy"] is None


@pytest.mark.parametrize("package", ["engine", "control", "policies"])
def test_the_core_quotes_a_reason_with_its_mentions(package):
    """`reason.message` has plain names. Use `f"{reason}"` and `reason.reword`, which keep them."""
    uses = [
        f"{path.name}:{node.lineno}"
        for path in (Path(tidecell.__file__).parent / package).glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr == "message"
        if any(word in ast.unparse(node.value) for word in ("reason", "cause", "fault", "never"))
    ]
    assert uses == []
