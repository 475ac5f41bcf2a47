import subprocess
import time

import pytest

from tests.live import eventually, need
from tidecell import Client, InputError, ServerError


def test_a_token_is_stored_hashed_expires_and_is_revoked(live):
    ann = live.up().user("ann")
    assert ann.whoami() | {"token": None} == {
        "name": "ann",
        "role": "member",
        "tenant": "ann",
        "account": None,
        "max_priority": "P2",
        "token": None,
    }
    assert not any(ann.token.encode() in f.read_bytes() for f in live.state.glob("tidecell.db*"))

    url, brief = (live.state / "url").read_text().strip(), ann.create_token(expires="2s")
    with Client(url, brief["token"]) as client:
        assert client.create_token()["expires_at"] == pytest.approx(brief["expires_at"])
        time.sleep(max(0, brief["expires_at"] - time.time()))
        with pytest.raises(ServerError, match="expired"):
            client.whoami()
    live.down()
    live.up("--port", url.rpartition(":")[2])
    live.cli("token", "revoke", ann.whoami()["token"])
    with pytest.raises(ServerError, match="revoked"):
        ann.whoami()


def test_a_removed_user_is_out_and_every_change_is_audited(live):
    ann = live.up().user("ann")
    with pytest.raises(InputError, match="share_account"):
        ann.submit("true")
    live.apply("{kind: Settings, share_account: true}")
    job = ann.submit("sleep 600", name="nap", cpu=0.01)["id"]
    ann.dry_run("true")
    ann.cancel(job)
    live.cli("user", "remove", "ann")
    with pytest.raises(ServerError):
        ann.jobs()
    assert [(each["user"], each["action"]) for each in live.client.audit()] == [
        ("(owner)", "put_user"),
        ("(owner)", "create_token"),
        ("(owner)", "apply_documents"),
        ("ann", "submit_job"),
        ("ann", "cancel_job"),
        ("(owner)", "delete_user"),
    ]
    printed = live.cli("get", "audit").stdout
    assert "Job ann/nap created" in printed
    assert ann.token not in printed


def test_a_tenant_admin_hands_out_no_more_than_they_have(live):
    lead = live.up().user("lead", role="tenant-admin", tenant="lab", max_priority="P1")
    assert lead.add_user("bo")["tenant"] == "lab/bo"
    with pytest.raises(InputError, match="the tenant lab is shared"):
        live.client.add_user("lab")
    with pytest.raises(InputError, match="an admin has the whole cluster"):
        lead.add_user("eve", role="admin")
    for more in ({"tenant": "x"}, {"max_priority": "P0"}, {"account": "nobody"}):
        with pytest.raises(InputError, match="manages only"):
            lead.add_user("eve", **more)
    live.client.add_user("boss", role="admin")
    with pytest.raises(InputError, match="no user"):
        lead.create_token("boss")
    assert [each["name"] for each in lead.users()] == ["bo", "lead"]


def test_serving_beyond_loopback_needs_tls_or_a_proxy(live):
    assert "--behind-proxy" in live.cli("up", "--host", "192.0.2.1", code=2).stderr
    assert "go together" in live.cli("up", "--tls-key", "key", code=2).stderr
    assert "cannot use" in live.cli("up", "--tls-key", "k", "--tls-cert", "c", code=2).stderr


def test_login_over_tls_and_logout(live):
    need("openssl", "install it")
    key, certificate = live.folder / "key", live.folder / "certificate"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=t -addext"
    names = "subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), names, "-keyout", key, "-out", certificate], check=True)
    live.up("--tls-cert", certificate, "--tls-key", key)
    eventually(lambda: "and on https" in live.printed())
    url = live.printed().partition("and on ")[2].split()[0]
    token = live.user("ann").token
    with pytest.raises(ServerError, match="CERTIFICATE_VERIFY_FAILED"):
        Client(url, token).whoami()

    own = {"env": live.env | {"TIDECELL_STATE": str(live.folder / "ann")}}
    with live.write(token, "token").open() as typed:
        said = live.cli("login", url, "--ca", certificate, stdin=typed, **own).stdout
    assert "ann is a member of ann" in said
    assert "ann" in live.cli("get", "tenants", **own).stdout
    live.cli("logout", **own)
    assert live.client.tokens() == []
    assert "tidecell login" in live.cli("get", "tenants", code=1, **own).stderr


def test_tokens_end_when_their_user_outgrows_whoever_could_have_made_them(live):
    lead = live.up().user("lead", role="tenant-admin", tenant="lab")
    lead.add_user("bo")
    lead.create_token("bo")
    live.client.add_user("bo", tenant="lab/other", account="")
    assert [each["user"] for each in live.client.tokens()] == ["lead", "bo"]
    live.client.add_user("bo", role="admin", account="")
    live.client.add_user("lead", role="admin", account="")
    assert [each["user"] for each in live.client.tokens()] == ["lead"]

    deep = live.user("deep", role="tenant-admin", tenant="/".join("abcdefgh"))
    with pytest.raises(InputError, match="over 8 deep"):
        deep.add_user("cy")


@pytest.mark.parametrize(
    ("standing", "change"),
    [
        ({"role": "tenant-admin", "tenant": "lab"}, ["remove", "lead"]),
        ({"role": "tenant-admin", "tenant": "lab"}, ["add", "lead", "--tenant", "lab"]),
        ({"role": "admin"}, ["add", "lead", "--role", "tenant-admin", "--tenant", "other"]),
    ],
)
def test_an_admin_who_goes_keeps_no_token_that_they_made_for_others(live, standing, change):
    lead = live.up().user("lead", **standing)
    cy = live.user("cy", tenant="lab")

    def token_from(maker, user):
        headers = {"Authorization": f"Bearer {maker}"}
        return live.http("POST", "/v1/tokens", json={"user": user}, headers=headers).json()["token"]

    lead.add_user("deputy", role="tenant-admin", tenant="lab", account="")
    lead.add_user("bo", tenant="lab", account="")
    deputys = token_from(lead.token, "deputy")
    # With a copy of one token, they could have made all that came of it.
    copies = [deputys, token_from(deputys, "deputy"), token_from(deputys, "bo")]
    token_from(cy.token, "cy")
    assert live.client.add_user("lead", account="", **standing)["revoked"] == []
    live.down()
    live.up()

    assert "tokens of bo, deputy" in live.cli("user", *change).stdout
    for token in copies:
        headers = {"Authorization": f"Bearer {token}"}
        assert live.http("GET", "/v1/self", headers=headers).status_code == 401
    assert [each["user"] for each in live.client.tokens() if each["user"] != "lead"] == ["cy", "cy"]
