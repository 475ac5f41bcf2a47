import re

import pytest

from tidecell.server.auth.middleware import MAX_REQUEST_BYTES

JOB = {"name": "j", "command": "true"}


def test_every_route_needs_the_token(shared):
    paths = shared.http("GET", "/openapi.json").json()["paths"]
    routes = [(method, re.sub("{.*?}", "1", path)) for path in paths for method in paths[path]]
    assert ("post", "/v1/jobs") in routes
    for method, path in [*routes, ("get", "/openapi.json"), ("get", "/elsewhere")]:
        assert shared.http(method, path, headers={}).status_code == 401
    for wrong in (b"Bearer", b"Bearer wrong", b"Bearer \xe9"):
        assert shared.http("GET", "/v1/jobs", headers={"Authorization": wrong}).status_code == 401


def test_no_page_loads_scripts_from_elsewhere(shared):
    assert [shared.http("GET", path).status_code for path in ("/docs", "/redoc")] == [404, 404]


def test_a_job_needs_only_a_name_and_a_command(shared):
    receipt = shared.http("POST", "/v1/jobs", json={"job": JOB}).json()["documents"][0]
    assert shared.finished(receipt["id"])["state"] == "succeeded"


def test_lists_are_paged(shared):
    first = shared.submit("paged", array=5, after=shared.submit("gate"))
    pages, cursor = [], 0
    while cursor is not None:
        query = {"name": "paged", "limit": 2, "cursor": cursor}
        page = shared.http("GET", "/v1/jobs", params=query).json()
        pages.append([job["id"] - first for job in page["items"]])
        cursor = page["next"]
    assert pages == [[0, 1], [2, 3], [4]]


def test_a_request_has_a_size_limit(shared):
    chunks = (b" " * 2**20 for _ in range(MAX_REQUEST_BYTES // 2**20 + 1))
    response = shared.http("POST", "/v1/apply", content=chunks)
    assert (response.status_code, response.json()["code"]) == (413, "too_large")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('{"job": {"name": "j", "comand": "true"}}', "did you mean 'command'"),
        ('{"job": {"name": "j"}}', "j needs a command"),
        ('{"job": {"name": "j", "command": "true", "workdir": "here"}}', "must be absolute"),
        ('{"job": {"name": "j", "command": "true", "resources": {"gpu": NaN}}}', "gpu"),
        (r'{"job": {"name": "j", "command": "echo \ud800"}}', "UTF-8"),
        (r'{"job": {"name": "j", "command": "true", "\ud800": 1}}', "UTF-8"),
        (r'{"job": {"name": "j", "command": "true"}, "environment": {"A": "\u0000"}}', "'A'"),
        ('{"job": {"name": "j"}, "environment": {"A": "=", "B=": ""}}', "'B='"),
        ('{"job": {"name": "j"}, "environment": {"A": "=", "": "b"}}', "variable ''"),
        (r'{"job": {"name": "j", "command": "true"}, "environment": {"A": "\ud800"}}', "environ"),
        ('{"job": ', "JSON"),
    ],
)
def test_a_bad_request_is_told_why_and_changes_nothing(shared, body, message):
    before = shared.client.jobs()
    headers = {"Authorization": f"Bearer {(shared.state / 'token').read_text().strip()}"}
    headers["Content-Type"] = "application/json"
    response = shared.http("POST", "/v1/jobs", content=body, headers=headers)
    assert response.status_code == 400
    assert re.search(message, response.json()["message"])
    assert len(shared.client.jobs()) == len(before)


@pytest.mark.parametrize("path", ["/v1/jobs/987654", f"/v1/jobs/{10**30}/logs", "/v1/jobs/%00/why"])
def test_an_unknown_job_is_not_found(shared, path):
    response = shared.http("GET", path)
    assert (response.status_code, response.json()["code"]) == (404, "not_found")


def test_a_refusal_has_a_code_and_numbers(shared):
    job = JOB | {"resources": {"gpu": 3}}
    problem = shared.http("POST", "/v1/jobs", json={"job": job}).json()
    assert problem["subject"] == ["Job", "j"]
    assert 2 in problem["facts"].values()


def test_the_values_of_variables_are_never_shown(shared, monkeypatch):
    monkeypatch.setenv("INHERITED", "hunter2")
    roles = {"a": {"env": {"OWN": "hunter2"}}}
    id_ = shared.submit("secretive", env={"STATED": "hunter2"}, roles=roles)
    assert "STATED" in shared.http("GET", f"/v1/jobs/{id_}").text
    for path in ("/v1/jobs", f"/v1/jobs/{id_}", "/v1/decisions"):
        assert "hunter2" not in shared.http("GET", path).text


def test_an_unfinished_job_is_not_deleted(shared):
    response = shared.http("DELETE", f"/v1/jobs/{shared.submit('busy')}")
    assert (response.status_code, response.json()["code"]) == (409, "in_use")


@pytest.mark.parametrize(
    ("path", "body", "begins"),
    [
        ("/v1/jobs", {"job": {"name": "a b"}}, "name: 'a b' is not"),
        ("/v1/jobs", {}, "job: it is required"),
        ("/v1/jobs", [], "the request: "),
        ("/v1/apply", {"documents": [{"kind": "Pool"}]}, "name: it is required"),
        (
            "/v1/apply",
            {"documents": [{"kind": "Settings"}, {"kind": "Pool"}]},
            "document 2, name: ",
        ),
    ],
)
def test_a_fault_names_the_key_as_its_author_wrote_it(shared, path, body, begins):
    assert shared.http("POST", path, json=body).json()["message"].startswith(begins)
