from tests.live import TWO_TENANTS


def test_top_shows_pools_tenants_what_runs_and_the_queue_in_order(live):
    live.up(gpus=4).apply(TWO_TENANTS)
    live.client.mark("local", True, [3])
    live.submit("seated", tenant="lab/a", gpu=1)
    live.submit("borrower", tenant="lab/a", gpu=1, priority="P3", replicas=1)
    for name, deadline in (("second", None), ("first", 1)):
        live.submit(name, tenant="lab/a", gpu=1, replicas=3, priority="P3", deadline=deadline)
    shown = live.cli("top").stdout
    assert "2 jobs running, 2 waiting" in shown
    assert "........xxxxxxxx" in shown
    assert [each["name"] for each in live.client.queue()] == ["first", "second"]
    assert shown.index("borrower") < shown.index("first") < shown.index("second")
