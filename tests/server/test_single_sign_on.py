"""OpenID Connect, between a real server and a provider on loopback."""

import html
import os
import pty
import re
import time

import httpx
import pytest
from joserfc.jwk import OctKey, RSAKey
from playwright.sync_api import expect

from tests.browser import chromium
from tests.identity_provider import CLIENT_ID, CLIENT_SECRET, provider_on_loopback, signed
from tests.live import PATIENCE, Live, free_port
from tidecell import Client
from tidecell.client.errors import ServerError
from tidecell.specs import InputError
from tidecell.specs.files import parse_documents

GROUPS = """
  - {group: everyone, role: viewer}
  - {group: moba, tenant: studio/moba}
  - {group: shooter, tenant: studio/shooter, max_priority: P1}
  - {group: platform, role: admin}
"""


@pytest.fixture(scope="module")
def _world(tmp_path_factory):
    live = Live(tmp_path_factory.mktemp("sign-on"))
    live.port = free_port()
    live.url = f"http://127.0.0.1:{live.port}"
    live.env["TIDECELL_OIDC_CLIENT_SECRET"] = CLIENT_SECRET
    with provider_on_loopback(f"{live.url}/sign-in/oidc/callback") as live.provider:
        try:
            yield live.up("--port", live.port)
        finally:
            live.close()


@pytest.fixture
def world(_world):
    _world.provider.id_token, _world.provider.metadata = signed, {}
    declare(_world)
    yield _world
    for user in _world.client.users():
        _world.client.remove_user(user["name"])
    assert "Traceback" not in _world.printed()


def declare(world, groups=GROUPS, more=""):
    head = f"kind: IdentityProvider\nissuer: {world.provider.url}\nclient_id: {CLIENT_ID}"
    world.apply(f"{head}\n{more}\ngroups:{groups}")


def browser():
    return httpx.Client(headers={"Accept": "text/html"}, trust_env=False, timeout=PATIENCE)


def authorize(world, own, subject):
    """Returns the address that the provider sends the browser back to."""
    there = own.get(f"{world.url}/sign-in/oidc").headers["location"]
    return own.post(there, data={"sub": subject}).headers["location"]


def page_for(world, subject, **claims):
    world.provider.people[subject] = claims
    with browser() as own:
        return own.get(authorize(world, own, subject))


def token_for(world, subject, **claims):
    page = page_for(world, subject, **claims)
    assert page.status_code == 200, page.text
    assert page.headers["cache-control"] == "no-store"
    return re.search(r"tc_[\w-]+", page.text)[0]


def sign_in(world, subject, **claims):
    return Client(world.url, token_for(world, subject, **claims))


def standing(client):
    return [client.whoami()[key] for key in ("name", "role", "tenant", "max_priority")]


def is_signed_out(client):
    with pytest.raises(ServerError, match="expired or revoked"):
        client.whoami()
    return True


def test_groups_give_the_role_and_the_tenant_which_outlast_a_restart(world):
    ann = sign_in(world, "1", preferred_username="ann", groups=["everyone", "shooter", "moba"])
    bo = sign_in(world, "2", email="bo@example.org", groups="shooter")
    cy = sign_in(world, "3", preferred_username="西", groups=["moba", "platform"])
    world.down()
    world.up("--port", world.port)
    assert standing(ann) == ["ann", "member", "studio/moba", "P2"]
    assert standing(bo) == ["bo_example.org", "member", "studio/shooter", "P1"]
    assert standing(cy) == ["3", "admin", "", "P0"]
    assert ann.documents("identityproviders") == []
    assert world.provider.url in world.cli("get", "identityprovider").stdout
    assert {"user": "ann", "action": "sign_in"}.items() <= world.client.audit()[-3].items()
    with pytest.raises(InputError, match="only an admin may change"):
        ann.apply(world.folder / "file.yaml")


def test_a_name_takes_over_no_user_and_a_new_name_makes_none(world):
    local = world.user("root", role="admin")
    first = sign_in(world, "1", preferred_username="root", groups=["moba"]).whoami()
    second = sign_in(world, "2", preferred_username="root", groups=["moba"]).whoami()
    renamed = sign_in(world, "1", preferred_username="other", groups=["moba"]).whoami()
    assert len({"root", first["name"], second["name"]}) == 3
    assert (renamed["name"], first["account"]) == (first["name"], None)
    assert standing(local) == ["root", "admin", "", "P0"]


def test_no_token_outlasts_the_sign_in_or_the_group(world):
    ann = sign_in(world, "ann", groups=["moba"])
    made = [ann.create_token(), world.client.create_token("ann", "30d")]
    assert all(each["expires_at"] <= time.time() + 12 * 3600 for each in made)
    with pytest.raises(InputError, match="rights of their groups"):
        world.client.add_user("ann", role="admin")
    assert world.client.add_user("ann", account="nobody")["tenant"] == "studio/moba"
    assert sign_in(world, "ann", groups=["moba"]).whoami()["account"] == "nobody"

    page = page_for(world, "ann", groups=["<b>alumni</b>"])
    assert page.status_code == 403
    assert "&lt;b&gt;alumni" in page.text
    assert is_signed_out(ann)
    assert world.client.tokens() == []
    with pytest.raises(InputError, match="must first sign in"):
        world.client.create_token("ann")


def test_a_change_of_the_mapping_signs_out_just_those_whose_rights_it_changes(world):
    ann, boss = sign_in(world, "ann", groups=["moba"]), sign_in(world, "boss", groups=["platform"])
    robot = world.user("robot", role="admin")
    copy = Client(world.url, boss.create_token("robot")["token"])
    declare(world, GROUPS.replace("role: admin", "role: viewer"))
    assert is_signed_out(boss)
    assert is_signed_out(copy)
    assert ann.whoami()["role"] == "member"

    world.cli("delete", "identityprovider", "default")
    assert is_signed_out(ann)
    assert robot.whoami()["role"] == "admin"
    assert world.http("GET", "/sign-in/oidc", headers={}).status_code == 404


SPOILED = {
    "for another client": lambda claims: signed(claims | {"aud": "other"}),
    "only issued to this one": lambda c: signed(c | {"aud": "other", "azp": c["aud"][0]}),
    "from another issuer": lambda claims: signed(claims | {"iss": "https://other.test"}),
    "expired": lambda claims: signed(claims | {"exp": int(time.time()) - 3600}),
    "of another sign-in": lambda claims: signed(claims | {"nonce": "other"}),
    "by another key": lambda claims: signed(claims, RSAKey.generate_key(2048)),
    "by a shared key": lambda claims: signed(claims, OctKey.generate_key(), "HS256"),
    "unsigned": lambda claims: f"eyJhbGciOiJub25lIn0.{signed(claims).split('.')[1]}.",
    "missing": lambda claims: None,
}


@pytest.mark.parametrize("fault", SPOILED)
def test_a_wrong_id_token_signs_nobody_in(world, fault):
    world.provider.id_token = SPOILED[fault]
    page = page_for(world, "ann", groups=["platform"])
    assert page.status_code == 400
    assert "sign in through" in page.text
    assert world.client.users() == []


def test_groups_that_the_id_token_lacks_are_asked_for(world):
    world.provider.id_token = lambda all_: signed({k: v for k, v in all_.items() if k != "groups"})
    assert sign_in(world, "ann", groups=["moba"]).whoami()["tenant"] == "studio/moba"


def test_the_secret_goes_in_the_form_if_the_provider_wants_that(world):
    world.provider.metadata = {"token_endpoint_auth_methods_supported": ["client_secret_post"]}
    assert sign_in(world, "ann", groups=["moba"]).whoami()["name"] == "ann"


def test_an_address_is_a_group_only_once_it_is_verified(world):
    declare(world, " {group: ann@example.org, role: admin}", "groups_claim: email")
    assert page_for(world, "1", email="ann@example.org").status_code == 400
    ann = sign_in(world, "1", email="ann@example.org", email_verified=True)
    assert ann.whoami()["role"] == "admin"


def test_an_answer_counts_once_and_only_in_the_browser_that_asked(world):
    world.provider.people["ann"] = {"groups": ["moba"]}
    with browser() as own, browser() as other:
        denied = own.get(authorize(world, own, "a stranger"))
        assert "did not sign you in: access_denied" in denied.text
        back = authorize(world, own, "ann")
        assert [each.get(back).status_code for each in (other, own, own)] == [403, 200, 403]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"issuer": "https://other.test"}, "names another issuer"),
        ({"token_endpoint": "ftp://127.0.0.1/token"}, "is not an https:// URL"),
    ],
)
def test_a_provider_that_describes_itself_wrongly_is_not_used(world, metadata, message):
    world.provider.metadata = metadata
    with browser() as own:
        assert message in html.unescape(own.get(f"{world.url}/sign-in/oidc").text)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("issuer: http://sso.test, groups: {group: a, role: admin}", "not an https:// URL"),
        ("issuer: https://sso.test, groups: {group: a}", "a member needs a tenant"),
        ("issuer: https://sso.test, groups: {group: a, role: admin}, ca: ca.pem", "text of a PEM"),
        (
            "issuer: https://sso.test, groups: {group: a, role: admin}, client_secret: s",
            "TIDECELL_",
        ),
    ],
)
def test_a_document_that_cannot_work_is_refused(fields, message):
    with pytest.raises(InputError, match=message):
        parse_documents(f"{{kind: IdentityProvider, client_id: c, {fields}}}")


def test_login_at_a_terminal_says_where_to_get_a_token(world, tmp_path):
    ours, theirs = pty.openpty()
    arguments = "login", world.url, "--state", tmp_path
    login = world.spawn(*arguments, stdin=theirs, start_new_session=True)
    assert login.stderr.read(len("Token: ")) == "Token: "
    os.write(ours, f"{token_for(world, 'ann', groups=['moba'])}\n".encode())
    said = login.communicate(timeout=PATIENCE)[0]
    os.close(ours)
    os.close(theirs)
    assert f"{world.url}/sign-in/oidc" in said
    assert "ann is a member of studio/moba" in said


def test_a_browser_comes_back_to_its_page_and_can_make_changes(world):
    world.provider.people["ann"] = {"groups": ["moba"]}
    with chromium() as real:
        page = real.new_page(base_url=world.url)
        page.goto("/workloads?tenant=studio/moba")
        page.get_by_text("Use single sign-on").click()
        page.get_by_placeholder("sub").fill("ann")
        page.get_by_role("button", name="Authorize").click()
        expect(page).to_have_url(f"{world.url}/workloads?tenant=studio/moba")
        expect(page.locator(".who span")).to_have_text("ann")
        made = page.evaluate("import('/static/api.js').then((api) => api.call('/v1/tokens', {}))")
        assert made["user"] == "ann"
