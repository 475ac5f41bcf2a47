"""Every route, as every role and as nobody. The table here is the rule, stated a second time."""

import pytest

from tests.live import Live
from tidecell.server.api import views
from tidecell.server.api.app import ROUTERS
from tidecell.server.auth.route_roles import RULES
from tidecell.specs import Job, Service

ROLES = ("nobody", "viewer", "member", "tenant-admin", "admin")
DIGEST = "0" * 64
WORLD = """
kind: Settings
share_account: true
---
kind: Tenant
name: ours
guarantee: {cell: gpu, count: 1}
---
kind: Tenant
name: ours/app
limit: {gpu: 1}
---
kind: Tenant
name: theirs/secret
limit: {gpu: 1}
---
kind: Job
name: secret-job
tenant: theirs/secret
command: echo secret; sleep 600
resources: {cpu: 0.01, gpu: 1}
---
kind: Service
name: secret-service
tenant: theirs/secret
command: sleep 600
replicas: 0..1
autoscale: false
resources: {cpu: 0.01}
---
kind: Event
name: secret-event
start: +30d
duration: 1h
services: {secret-service: {replicas: 1}}
---
kind: QuotaRequest
name: secret-request
tenant: theirs/secret
limit: {gpu: 1}
duration: 1h
"""
HANDSHAKE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "A" * 22 + "==",
}
JOB = {"name": "j", "command": "true", "tenant": "ours"}
THEIR_JOB = JOB | {"tenant": "theirs/secret"}
SELECTED = {"jobs": ["{job}"]}
# The least role, the request, and its body. A name in braces is one that does not exist, and
# then one of the other tenant's.
TABLE = {
    "show_sign_in": ("nobody", "GET /sign-in"),
    "sign_in": ("nobody", "POST /sign-in", {}),
    "begin_oidc": ("nobody", "GET /sign-in/oidc"),
    "finish_oidc": ("nobody", "GET /sign-in/oidc/callback"),
    "get_asset": ("nobody", "GET /static/console.css"),
    "get_status": ("viewer", "GET /v1/status"),
    "get_self": ("viewer", "GET /v1/self"),
    "list_tokens": ("viewer", "GET /v1/tokens"),
    "revoke_token": ("viewer", "DELETE /v1/tokens/{token}"),
    "list_documents": ("viewer", "GET /v1/documents/Tenant"),
    "list_tenants": ("viewer", "GET /v1/tenants"),
    "list_decisions": ("viewer", "GET /v1/decisions"),
    "list_nodes": ("viewer", "GET /v1/nodes"),
    "get_node_signals": ("viewer", "GET /v1/nodes/local/signals"),
    "list_node_checks": ("viewer", "GET /v1/nodes/local/checks"),
    "get_node_health": ("viewer", "GET /v1/nodes/local/health"),
    "show_node": ("viewer", "GET /nodes/local"),
    "list_queue": ("viewer", "GET /v1/queue"),
    "list_jobs": ("viewer", "GET /v1/jobs"),
    "summarise_jobs": ("viewer", "GET /v1/job-summaries"),
    "get_job": ("viewer", "GET /v1/jobs/{job}"),
    "explain_job": ("viewer", "GET /v1/jobs/{job}/why"),
    "read_logs": ("viewer", "GET /v1/jobs/{job}/logs"),
    "list_job_decisions": ("viewer", "GET /v1/jobs/{job}/decisions"),
    "list_services": ("viewer", "GET /v1/services"),
    "get_service": ("viewer", "GET /v1/services/{service}"),
    "resolve_service": ("viewer", "GET /v1/services/{service}/endpoints"),
    "explain_service": ("viewer", "GET /v1/services/{service}/why"),
    "read_service_logs": ("viewer", "GET /v1/services/{service}/logs"),
    "stay_following": ("viewer", "GET /v1/following"),
    "list_service_decisions": ("viewer", "GET /v1/services/{service}/decisions"),
    "list_events": ("viewer", "GET /v1/events"),
    "get_event": ("viewer", "GET /v1/events/{event}"),
    "review_event": ("viewer", "GET /v1/events/{event}/review"),
    "list_requests": ("viewer", "GET /v1/quota-requests"),
    "get_request": ("viewer", "GET /v1/quota-requests/{request}"),
    "get_bill": ("viewer", "GET /v1/bill?workloads=true"),
    "get_report": ("viewer", "GET /v1/report"),
    "get_sla": ("viewer", "GET /v1/sla"),
    "create_link": ("viewer", "POST /v1/console-links"),
    "sign_out": ("viewer", "POST /sign-out"),
    "show_map": ("viewer", "GET /"),
    "get_map": ("viewer", "GET /map.json"),
    "show_tenants": ("viewer", "GET /tenants"),
    "show_workloads": ("viewer", "GET /workloads"),
    "show_workload": ("viewer", "GET /workloads/{job}"),
    "show_services": ("viewer", "GET /services"),
    "show_service": ("viewer", "GET /services/{service}"),
    "show_calendar": ("viewer", "GET /calendar"),
    "show_review": ("viewer", "GET /calendar/{event}"),
    "show_costs": ("viewer", "GET /costs"),
    "get_bill_csv": ("viewer", "GET /bill.csv"),
    "get_job_log": ("viewer", "GET /jobs/{job}/log.txt"),
    "get_service_log": ("viewer", "GET /services/{service}/log.txt"),
    "show_quota_form": ("member", "GET /ask"),
    "show_submit": ("member", "GET /submit"),
    "submit_job": ("member", "POST /v1/jobs", {"job": JOB, "dry_run": True}),
    "read_files": ("member", "GET /v1/jobs/{job}/files"),
    "exec_command": ("member", "GET /v1/jobs/{job}/exec"),
    "forward_port": ("member", "GET /v1/jobs/{job}/ports/8000"),
    "cancel_job": ("member", "POST /v1/jobs/{job}/cancel"),
    "cancel_jobs": ("member", "POST /v1/jobs/cancel", SELECTED),
    "update_jobs": ("member", "POST /v1/jobs/update", SELECTED | {"changes": {"retries": 1}}),
    "hold_jobs": ("member", "POST /v1/jobs/hold", SELECTED),
    "release_jobs": ("member", "POST /v1/jobs/release", SELECTED),
    "requeue_jobs": ("member", "POST /v1/jobs/requeue", SELECTED),
    "rerun_jobs": ("member", "POST /v1/jobs/rerun", SELECTED),
    "assess_job_deletion": ("member", "GET /v1/jobs/{job}/deletion"),
    "assess_service_deletion": ("member", "GET /v1/services/{service}/deletion"),
    "delete_job": ("member", "DELETE /v1/jobs/{job}"),
    "apply_documents": ("member", "POST /v1/apply", {"documents": []}),
    "get_archive": ("member", f"GET /v1/archives/{DIGEST}"),
    "put_archive": ("member", f"PUT /v1/archives/{DIGEST}"),
    "create_token": ("member", "POST /v1/tokens", {}),
    "scale_service": ("member", "POST /v1/services/{service}/scale", {"replicas": 1}),
    "import_history": ("member", "POST /v1/services/{service}/history", {"samples": [[1, 1]]}),
    "list_sessions": ("viewer", "GET /v1/sessions?service={service}"),
    "start_session": ("member", "POST /v1/sessions", {"service": "none"}),
    "end_session": ("member", "DELETE /v1/sessions/{service}-0"),
    "delete_service": ("member", "DELETE /v1/services/{service}"),
    "delete_event": ("member", "DELETE /v1/events/{event}"),
    "delete_request": ("member", "DELETE /v1/quota-requests/{request}"),
    "approve_event": ("tenant-admin", "POST /v1/events/{event}/approve", {}),
    "delete_document": ("tenant-admin", "DELETE /v1/documents/Tenant/{tenant}"),
    "assess_request": ("tenant-admin", "GET /v1/quota-requests/{request}/assessment"),
    "approve_request": ("tenant-admin", "POST /v1/quota-requests/{request}/approve", {}),
    "refuse_request": ("tenant-admin", "POST /v1/quota-requests/{request}/refuse", {}),
    "list_users": ("tenant-admin", "GET /v1/users"),
    "put_user": ("tenant-admin", "PUT /v1/users/{user}", {"role": "viewer", "account": ""}),
    "delete_user": ("tenant-admin", "DELETE /v1/users/{user}"),
    # These two are also for a viewer of the whole cluster.
    "get_metrics": ("admin", "GET /metrics"),
    "configure_traefik": ("admin", "GET /v1/traefik"),
    "cordon_node": ("admin", "POST /v1/nodes/none/cordon"),
    "drain_node": ("admin", "POST /v1/nodes/none/drain"),
    "uncordon_node": ("admin", "POST /v1/nodes/none/uncordon"),
    "set_node_health": ("admin", "POST /v1/nodes/none/health", {"broken": False}),
    "invite_machines": ("admin", "POST /v1/invitations", {}),
    "remove_node": ("admin", "DELETE /v1/nodes/none"),
    "try_channel": ("admin", "POST /v1/channels/none/test"),
    "pause_evictions": ("admin", "POST /v1/pause"),
    "resume_evictions": ("admin", "POST /v1/resume"),
    "list_audit": ("admin", "GET /v1/audit"),
    "watch_routes": ("admin", "GET /v1/routes?after=-1"),
    "report_traffic": ("admin", "POST /v1/traffic", {}),
}
KINDS = ("job", "service", "event", "request", "user", "token")
ABSENT = dict.fromkeys(KINDS, "none") | {"tenant": "ours/none"}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    live = Live(tmp_path_factory.mktemp("rules"))
    try:
        live.up().apply(WORLD)
        live.headers = {"nobody": {}, "admin": live.user("admin", role="admin").headers}
        for role in ROLES[1:-1]:
            live.headers[role] = live.user(role, role=role, tenant="ours").headers
        token = live.user("secret-user", tenant="theirs/secret").whoami()["token"]
        live.theirs = {kind: f"secret-{kind}" for kind in KINDS}
        live.theirs |= {"token": token, "tenant": "theirs/secret"}
        live.writes("secret-job", "secret")
        yield live
    finally:
        live.close()


def ask(world, route, role, names=ABSENT):
    _, request, *body = TABLE[route]
    method, path = request.format(**names).split()
    body = body[0] if body else None
    if is_selecting(route):
        body = body | {"jobs": [str(names["job"])]}
    return world.http(method, path, headers=world.headers[role], json=body)


def is_selecting(route):
    return any(isinstance(part, dict) and "jobs" in part for part in TABLE[route])


def test_every_route_has_a_rule_and_a_row_here():
    routes = [route.name for router, _ in ROUTERS for route in router.routes]
    assert sorted(routes) == sorted(RULES) == sorted(TABLE)


@pytest.mark.parametrize("route", TABLE)
def test_a_route_turns_away_just_the_roles_below_its_own(world, route):
    least = ROLES.index(TABLE[route][0])
    statuses = [ask(world, route, role).status_code for role in ROLES]
    assert statuses[:least] == [401, 403, 403, 403][:least]
    assert set(statuses[least:]) <= {200, 204, 400, 404}


@pytest.mark.parametrize("route", ["exec_command", "forward_port", "list_audit"])
def test_a_websockets_handshake_is_turned_away_as_its_request_is(world, route):
    path = TABLE[route][1].format(**world.theirs).split()[1]
    for role in ROLES[:-1]:
        plain = ask(world, route, role, world.theirs)
        declined = world.http("GET", path, headers=world.headers[role] | HANDSHAKE)
        assert (declined.status_code, declined.json()) == (plain.status_code, plain.json())
        assert plain.status_code in (401, 403, 404)


@pytest.mark.parametrize("route", [r for r, (role, *_) in TABLE.items() if role != "admin"])
def test_a_route_neither_shows_nor_changes_what_is_another_tenants(world, route):
    ids = {"job": world.client.job("secret-job"), "service": world.client.service("secret-service")}
    changes = len(world.client.audit())
    for names in (world.theirs, world.theirs | {kind: each["id"] for kind, each in ids.items()}):
        answer = ask(world, route, "tenant-admin", names)
        if "{" in TABLE[route][1] or is_selecting(route):
            assert answer.status_code in (403, 404)
            assert len(world.client.audit()) == changes
        else:
            assert "secret-" not in answer.text
            assert "theirs" not in answer.text


@pytest.mark.parametrize(
    "path", ["v1/jobs", "v1/bill", "v1/sla", "v1/report", "workloads", "costs", "bill.csv"]
)
def test_another_tenant_cannot_be_asked_about(world, path):
    answer = world.http("GET", f"/{path}?tenant=theirs", headers=world.headers["tenant-admin"])
    assert answer.status_code == 403


@pytest.mark.parametrize(
    ("role", "document", "message"),
    [
        ("tenant-admin", {"kind": "Job"} | THEIR_JOB, "may use only ours"),
        ("member", {"kind": "Job", "priority": "P1"} | JOB, "highest priority"),
        ("member", {"kind": "Service", "tier": "gold"} | JOB, "highest priority"),
        ("member", {"kind": "Service", "port": 80} | JOB, "below 1024"),
        ("member", {"kind": "Tenant", "name": "ours/app"}, "only an admin above"),
        ("tenant-admin", {"kind": "Tenant", "name": "ours"}, "only an admin above"),
        ("tenant-admin", {"kind": "Tenant", "name": "ours/app", "pinned": "local"}, "the pinned"),
        ("tenant-admin", {"kind": "Settings"}, "only an admin"),
        ("tenant-admin", {"kind": "Prices"}, "only an admin"),
    ],
)
def test_a_document_is_checked_against_its_submitter(world, role, document, message):
    body = {"documents": [document]}
    answer = world.http("POST", "/v1/apply", headers=world.headers[role], json=body)
    assert answer.status_code == 403
    assert message in answer.json()["message"]


def test_a_job_cannot_name_its_own_account_or_wait_for_a_strangers(world):
    member = world.headers["member"]
    job = JOB | {"owner": "admin", "account": "root", "resources": {"cpu": 0.01}}
    id_ = world.http("POST", "/v1/jobs", headers=member, json={"job": job}).json()["documents"][0]
    spec = world.client.job(id_["id"])["spec"]
    assert (spec["owner"], spec["account"]) == ("member", None)
    later = {"job": JOB | {"name": "later", "after": ["theirs/secret/secret-job"]}}
    assert "there is no job" in world.http("POST", "/v1/jobs", headers=member, json=later).text


@pytest.mark.parametrize("verb", ["cancel", "hold"])
def test_a_pattern_does_not_reach_another_tenants_jobs(world, verb):
    body, headers = {"jobs": ["*"], "user": "(owner)"}, world.headers["tenant-admin"]
    answer = world.http("POST", f"/v1/jobs/{verb}", headers=headers, json=body)
    assert 400 <= answer.status_code < 500
    assert ("secret" in answer.text, world.state_of("secret-job")) == (False, "running")


def test_an_event_means_its_own_tenants_service_of_a_name(world):
    service = {"kind": "Service", "name": "secret-service", "command": "true", "replicas": "0..1"}
    event = {"kind": "Event", "name": "e", "start": "+1d", "duration": 60}
    documents = [service | {"autoscale": False}, event | {"services": ["secret-service"]}]
    body = {"documents": documents, "dry_run": True}
    answer = world.http("POST", "/v1/apply", headers=world.headers["member"], json=body)
    assert (answer.status_code, "theirs" in answer.text) == (200, False)


def test_a_viewer_of_the_whole_cluster_reads_metrics(world):
    headers = world.user("prometheus", role="viewer").headers
    assert "theirs/secret" in world.http("GET", "/metrics", headers=headers).text


def test_sizing_a_service_takes_its_priority_and_is_audited(world):
    service = {"name": "gold", "tenant": "ours", "tier": "gold", "command": "sleep 600"}
    service |= {"replicas": "0..1", "autoscale": False, "resources": {"cpu": 0.01}}
    event = {"name": "rush", "start": "+30d", "duration": 60, "services": {"gold": {"replicas": 1}}}
    world.apply(f"{service | {'kind': 'Service'}}\n---\n{event | {'kind': 'Event'}}")
    lead = world.user("lesser", role="tenant-admin", tenant="ours", max_priority="P1").headers
    for path, body in {
        "services/gold/history": {"samples": [[1, 1]]},
        "apply": {"documents": [event | {"kind": "Event", "approved": True}]},
        "events/rush/approve": {},
        "services/gold/scale": {"replicas": 0},
    }.items():
        refusal = world.http("POST", f"/v1/{path}", headers=lead, json=body).json()["message"]
        assert refusal == "gold: it is P0, and the highest priority that lesser may use is P1"
        assert world.http("POST", f"/v1/{path}", json=body).status_code == 200
    details = [each["detail"] for each in world.client.audit()[-2:]]
    assert details == ["gold to 1 replica", "ours/gold to 0 replicas"]


def test_the_variables_of_a_profile_are_hidden(world):
    world.apply("{kind: Profile, name: keyed, defaults: {env: {KEY: hunter2}}}")
    shown = world.http("GET", "/v1/documents/Profile", headers=world.headers["viewer"]).text
    assert '"KEY":"(hidden)"' in shown


def test_variables_in_a_runtime_env_or_a_pod_are_hidden(world):
    pod = {"spec": {"containers": [{"name": "main", "env": [{"name": "B", "value": "hunter2"}]}]}}
    fields = {"runtime_env": {"env_vars": {"A": "hunter2"}}, "pod": pod, "image": "app"}
    world.apply(str({"kind": "Profile", "name": "foreign", "defaults": fields}))
    shown = [world.http("GET", "/v1/documents/Profile", headers=world.headers["viewer"]).text]
    service = Service(name="web", **fields)
    job = Job(name="gang", roles={"worker": {"pod": pod}}, **fields)
    shown.append(service.model_copy(update=views.hidden(service)).model_dump_json())
    shown.append(job.model_copy(update=views.hidden(job)).model_dump_json())
    for text in shown:
        assert "hunter2" not in text
        assert '"A":"(hidden)"' in text
        assert '{"name":"B","value":"(hidden)"}' in text


def test_the_console_tells_a_jobs_id_from_a_services_name(world):
    job = world.client.job("secret-job")["id"]
    service = {"kind": "Service", "name": str(job), "command": "true", "replicas": "0..1"}
    [receipt] = world.apply(str(service | {"autoscale": False}))["documents"]
    assert "secret-job" in world.http("GET", f"/workloads/{job}").text
    found = world.http("GET", f"/workloads?search={receipt['id']}").text
    assert f'href="/services/{receipt["id"]}"' in found
