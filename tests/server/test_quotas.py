import time
from datetime import UTC, datetime

import pytest

from tests.live import eventually
from tidecell import InputError

TENANTS = """
kind: Tenant
name: lab
guarantee: {cell: gpu, count: 2}
---
kind: Tenant
name: lab/a
limit: {gpu: 1}
---
kind: Tenant
name: lab/b
"""


def request(live, name, tenant="lab/a", **fields):
    document = {"kind": "QuotaRequest", "name": name, "tenant": tenant, "duration": "1h"} | fields
    return live.write(str(document))


def cells(count):
    return {"cell": "gpu", "count": count}


def standing(live):
    [tenant] = [each for each in live.client.tenants() if each["name"] == "lab/a"]
    return tenant["gpu_guaranteed"], tenant["gpu_limit"]


def test_a_grant_is_assessed_begins_outlasts_a_restart_and_expires(live):
    live.up().apply(TENANTS)
    ann, lead = (
        live.user("ann", tenant="lab/a"),
        live.user("lead", role="tenant-admin", tenant="lab"),
    )
    live.submit("theirs", tenant="lab/b", gpu=1, replicas=2)
    start = datetime.fromtimestamp(time.time() + 2, UTC).isoformat()
    ann.apply(request(live, "more", guarantee=cells(2), limit={"gpu": 1}, start=start, duration=15))
    assert standing(live) == (0, 1)
    assert "lab/b/theirs (1) would go on loan" in live.cli("quota", "assess", "more").stdout
    assert lead.grant("more", "enjoy")["decided_by"] == "lead"

    eventually(lambda: standing(live) == (2, 2))
    assert live.client.job("theirs")["replicas"][0]["on_loan"]
    live.down()
    live.up(live.write(TENANTS))
    eventually(lambda: live.client.quota_request("more")["state"] == "expired")
    assert standing(live) == (0, 1)
    told = [each["message"].rpartition(" ")[2] for each in live.client.decisions()]
    assert [w for w in told if w in ("approved", "active", "expired")] == [
        "approved",
        "active",
        "expired",
    ]


def test_a_request_that_has_expired_is_a_new_one_when_it_is_applied_again(live):
    live.up().apply(TENANTS)
    file = request(live, "brief", guarantee=cells(1), duration=1)
    live.client.apply(file)
    live.client.grant("brief")
    eventually(lambda: live.client.quota_request("brief")["state"] == "expired")
    assert live.client.apply(file)["documents"][0]["result"] == "created"
    again = live.client.quota_request("brief")
    assert (again["state"], again["decided_by"]) == ("pending", None)


def test_grants_of_one_period_must_fit_together(live):
    live.up().apply(TENANTS)
    for name, day in (("first", 1), ("clashing", 2), ("later", 3)):
        when = {"start": f"2999-01-0{day}", "duration": "2d"}
        live.client.apply(request(live, name, guarantee=cells(2), limit={"gpu": 3}, **when))
    assert "is approved" in live.cli("quota", "approve", "first").stdout
    assert "It does not fit" in live.cli("quota", "assess", "clashing").stdout
    assert "does not fit" in live.cli("quota", "approve", "clashing", code=2).stderr
    assert live.client.grant("later")["state"] == "approved"
    live.cli("quota", "refuse", "clashing", "--note", "try March")
    assert "try March" in live.cli("get", "quotarequests").stdout
    with pytest.raises(InputError, match="already refused"):
        live.client.grant("clashing")


def test_nobody_judges_their_own_and_a_withdrawn_grant_ends(live):
    live.up().apply(TENANTS)
    own = live.user("own", role="tenant-admin", tenant="lab/a")
    own.apply(request(live, "more", limit={"gpu": 1}))
    with pytest.raises(InputError, match="only an admin above"):
        own.grant("more")
    with pytest.raises(InputError, match="no limit on cpu"):
        own.apply(request(live, "odd", limit={"cpu": 1}))
    live.client.grant("more")
    assert standing(live) == (0, 2)
    own.delete("quotarequest", "more")
    assert standing(live) == (0, 1)


def test_nothing_that_outlasts_a_grant_may_lean_on_it(live):
    live.up(gpus=8).apply(TENANTS + "---\n{kind: Tenant, name: bare/app}")
    lead, bare = (live.user(name, role="tenant-admin", tenant=name) for name in ("lab", "bare"))
    for name in ("lab", "bare"):
        live.client.apply(request(live, f"to-{name}", name, guarantee=cells(2)))
        live.client.grant(f"to-{name}")
    assert '"guarantee":[{"cell":"gpu","count":2}]' in live.client.audit()[-1]["detail"]

    def hand_down(client, tenant, count):
        client.apply(live.write(str({"kind": "Tenant", "name": tenant, "guarantee": cells(count)})))

    with pytest.raises(InputError, match="bare has no cells of its own"):
        hand_down(bare, "bare/app", 1)
    with pytest.raises(InputError, match="1 short, once grants have expired"):
        hand_down(lead, "lab/b", 3)
    for duration, count, fits in (("30m", 3, True), ("9d", 3, False), ("9d", 2, True)):
        lead.apply(request(live, "more", "lab/b", guarantee=cells(count), duration=duration))
        assert lead.assess("more")["fits"] == fits
    lead.grant("more")
    with pytest.raises(InputError, match="once grants have expired"):
        hand_down(lead, "lab/b", 1)


def test_a_request_needs_a_tenant_that_it_can_be_added_to(live):
    live.up().apply(TENANTS.replace("name: lab\n", "name: lab/c\n"))
    with pytest.raises(InputError, match="ask for a tenant such as lab/c"):
        live.client.apply(request(live, "more", "lab", guarantee=cells(1)))
    live.client.apply(request(live, "more", limit={"gpu": 1}))
    live.client.delete("Tenant", "lab/a")
    with pytest.raises(InputError, match="there is no tenant 'lab/a'"):
        live.client.grant("more")


def test_a_request_that_has_changed_since_it_was_read_is_not_approved(live):
    live.up().apply(TENANTS)
    live.client.apply(request(live, "more", limit={"gpu": 1}))
    read = {"asked_at": live.client.quota_request("more")["asked_at"]}
    live.client.apply(request(live, "more", limit={"gpu": 100}))
    assert "has changed" in live.http("POST", "/v1/quota-requests/more/approve", json=read).text
    assert standing(live) == (0, 1)
