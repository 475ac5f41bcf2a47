import re
import signal

import pytest

from tests.live import eventually

JOB = {"job": {"name": "j", "command": "true"}, "dry_run": True}


def sign_in(live, secret, **headers):
    headers = {"Tidecell-Key": "none"} | headers
    return live.http("POST", "/sign-in", json={"secret": secret}, headers=headers)


def cookie_of(answer):
    return {"Cookie": answer.headers["set-cookie"].partition(";")[0]}


def test_the_printed_link_signs_in_once_with_a_cookie_that_scripts_cannot_read(shared):
    code = eventually(lambda: re.search(r"/sign-in#(\S+)", shared.printed()))[1]
    assert shared.http("POST", "/sign-in", json={"secret": code}, headers={}).status_code == 403
    answer = sign_in(shared, code)
    assert {"httponly", "samesite=lax"} <= set(answer.headers["set-cookie"].lower().split("; "))
    assert shared.http("GET", "/v1/self", headers=cookie_of(answer)).json()["role"] == "admin"
    assert sign_in(shared, code).status_code == 403
    code = shared.cli("console").stdout.strip().partition("#")[2]
    assert "; Secure" in sign_in(shared, code, Origin="https://a.test").headers["set-cookie"]


def test_a_cookie_alone_changes_nothing(shared):
    token = (shared.state / "token").read_text()
    answer, other = sign_in(shared, token), sign_in(shared, token)
    cookie = cookie_of(answer)
    for key in ({}, {"Tidecell-Key": "none"}, {"Tidecell-Key": other.json()["key"]}):
        refusal = shared.http("POST", "/v1/jobs", json=JOB, headers=cookie | key)
        assert (refusal.status_code, refusal.json()["code"]) == (403, "cross_site")
    own = cookie | {"Tidecell-Key": answer.json()["key"]}
    assert shared.http("POST", "/v1/jobs", json=JOB, headers=own).status_code == 200
    assert answer.json()["key"] not in shared.http("GET", "/", headers=cookie).text

    altered = {"Cookie": cookie["Cookie"] + "0"}
    assert shared.http("GET", "/v1/self", headers=altered).status_code == 401
    assert shared.http("POST", "/sign-out", headers=cookie).status_code == 403
    shared.http("POST", "/sign-out", headers=own)
    assert shared.http("GET", "/v1/self", headers=cookie).status_code == 401


def test_a_restart_keeps_sessions_and_revives_none_that_has_ended(live, database):
    live.env |= {"TIDECELL_DATABASE": database} if database else {}
    token = (live.up().state / "token").read_text()
    out, replaced = cookie_of(sign_in(live, token)), cookie_of(sign_in(live, token))
    kept = sign_in(live, token, **replaced)
    assert live.http("POST", "/sign-out", headers=out | {"Tidecell-Key": "none"}).is_success
    live.down(signal.SIGKILL)
    live.up()
    for ended in (out, replaced):
        assert live.http("GET", "/v1/self", headers=ended).status_code == 401
    own = cookie_of(kept) | {"Tidecell-Key": kept.json()["key"]}
    assert live.http("POST", "/v1/jobs", json=JOB, headers=own).is_success


def test_a_session_ends_with_its_token(shared):
    ann = shared.user("ann")
    cookie = cookie_of(sign_in(shared, ann.token))
    assert shared.http("GET", "/v1/self", headers=cookie).json()["name"] == "ann"
    ann.revoke_token(ann.whoami()["token"])
    page = shared.http("GET", "/workloads?state=failed", headers=cookie | {"Accept": "text/html"})
    assert page.headers["location"] == "/sign-in?next=%2Fworkloads%3Fstate%3Dfailed"


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8080", 200),
        ("[::1]:8080", 200),
        ("127.0.0.1", 200),
        ("evil.test", 421),
        ("localhost.evil.test:80", 421),
        ("127.0.0.1.evil.test", 421),
        ("", 421),
    ],
)
def test_a_foreign_host_is_refused(shared, host, status):
    assert shared.http("GET", "/sign-in", headers={"Host": host}).status_code == status


def test_an_admin_names_the_server_and_keeps_the_link_out_of_its_output(live):
    live.up("--allow-host", "GPUs.example.org", "--no-link")
    assert live.http("GET", "/sign-in", headers={"Host": "gpus.example.org"}).status_code == 200
    live.down()
    assert "sign-in" not in live.printed()


def test_a_stranger_may_send_little_and_reads_only_the_consoles_files(shared):
    assert sign_in(shared, "x" * 5000).status_code == 413
    for path in ("/static/..%2Frendering.py", "/static/rendering.py"):
        assert shared.http("GET", path, headers={}).status_code in (401, 404)
