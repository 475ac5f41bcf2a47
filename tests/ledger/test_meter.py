import csv
from dataclasses import asdict, replace
from decimal import Decimal

import pytest

from tidecell.ledger.bills import bill_for
from tidecell.ledger.meter import Meter
from tidecell.ledger.records import Remembered
from tidecell.ledger.sla import sla_for
from tidecell.ledger.weekly import week_of
from tidecell.messages.events import Decision, StayBegan, StayChanged, StayEnded
from tidecell.messages.metering import Query
from tidecell.messages.signals import GpuSignals, NodeSignals, ReplicaSignals
from tidecell.messages.states import Outcome
from tidecell.reports.bills import bill_csv
from tidecell.reports.weekly import render_week
from tidecell.specs import Configuration, Prices, Settings
from tidecell.store import Commit, Store

GI, DAY = 2**30, 86400
PRICES = [
    Prices(cpu=1, image="0.5", dataset_cache="0.01", traffic="0.1"),
    Prices(name="later", since="1970-01-02 06:00", cpu=2),
]
CONFIGURATION = Configuration().applying([*PRICES, Settings(sample_every=30)])


def metered(cpu_at, hours, outcome=Outcome.SUCCEEDED, **fields):
    """One replica of a GPU, 4 CPUs and 8Gi, from noon on the first day."""
    meter, start = Meter(), DAY // 2
    who = {"tenant": "lab", "name": "<script>", "priority": "P2"} | fields
    sizes = 1000, 24 * GI, 4000, 8 * GI
    meter.record(
        StayBegan(start, 1, "a", "main", 0, "n", (0,), *sizes, False, **who), CONFIGURATION
    )
    for now in range(start + 30, start + 3600 * hours + 1, 30):
        replica = ReplicaSignals("a", cpu=cpu_at(now), memory=GI, network=GI / 3600)
        signals = NodeSignals("n", replicas=[replica], gpus=[GpuSignals(0, busy=0.1)])
        meter.sampled(now, signals, {"a": (0,)}, CONFIGURATION)
    meter.record(StayEnded(now, 1, "a", outcome, 0), CONFIGURATION)
    return Remembered(*meter.take())


def lines_of(records):
    [tenant] = bill_for(records, PRICES, Query((), 0, 3 * DAY, 3 * DAY)).tenants
    return {line.item: (float(line.quantity), line.amount) for line in tenant.lines}


def test_each_sample_is_billed_at_the_greater_of_request_and_use_from_a_few_rows(engine):
    records = metered(lambda now: 6 if now % 60 else 1, hours=24)
    # Half the time 4 CPUs and half 6, for 18 hours at one price and 6 at the next.
    assert lines_of(records)["cpu"] == (120, 5 * 18 + 5 * 6 * 2)
    assert lines_of(records)["memory"][0] == 8 * 24
    assert len(records._uses) == 10

    store = Store(engine)
    store.commit(Commit(uses=records._uses))
    assert lines_of(store) == lines_of(records)
    for before, count in ((DAY + 1, 4), (9 * DAY, 4), (9 * DAY, 0)):
        days = store.sum_days(before)
        assert len(days) == count
        store.commit(Commit(days=days))
        assert lines_of(store) == lines_of(records)

    # The clock has gone back into a day that was summed.
    late = replace(records._uses[0], attempt="b", start=0.0, end=3600.0)
    store.commit(Commit(uses=[late]))
    assert lines_of(store)["cpu"][0] == 124
    store.close()


def test_extras_are_priced():
    lines = lines_of(metered(lambda _: 1, hours=2, has_image=True, dataset_bytes=50 * GI))
    assert [lines[item] for item in ("image", "dataset_cache", "traffic")] == [
        (2, Decimal("1.00")),
        (100, Decimal("1.00")),
        (2, Decimal("0.20")),
    ]


@pytest.mark.parametrize(("loses", "hours"), [("all", 2), ("some", 1 / 6), ("nothing", 0)])
def test_an_eviction_is_credited_with_what_it_lost(loses, hours):
    lines = lines_of(metered(lambda _: 1, 2, Outcome.PREEMPTED, loses=loses))
    assert lines.get("eviction credit", (0,))[0] == pytest.approx(-hours, abs=1e-6)


def rows_of(records, prices, by_workload):
    bill = bill_for(records, prices, Query((), 0, 3 * DAY, 3 * DAY, by_workload=by_workload))
    return list(csv.DictReader(bill_csv(asdict(bill), by_workload).splitlines()))


def test_the_gpu_hours_of_either_csv_sum_to_those_that_are_paid_for():
    records, prices = metered(lambda _: 1, 2, Outcome.PREEMPTED), [Prices(gpu=6)]
    lines = [each for each in rows_of(records, prices, False) if each["unit"] == "GPU-hours"]
    [work] = rows_of(records, prices, True)
    hours = sum(Decimal(each["quantity"]) for each in lines)
    assert (hours, work["gpu_hours"], work["amount"]) == (Decimal("1.833333"), "1.833333", "11.00")
    assert not any(each["note"] for each in (*lines, work))


@pytest.mark.parametrize(("model", "named"), [("h100", "h100"), ("", "(no model)")])
def test_a_gpu_with_no_price_is_flagged_wherever_its_cost_is_shown(model, named):
    records, prices = metered(lambda _: 1, 1, gpu_model=model), [Prices(gpu={"a100": 2}, cpu=1)]
    flagged = [each["item"] for each in rows_of(records, prices, False) if each["note"]]
    assert flagged == [f"gpu {model}".strip()]
    assert rows_of(records, prices, True)[0]["note"] == "unpriced GPU"
    page = render_week(week_of(records, prices, "", 7 * DAY, 7 * DAY))
    assert f"GPUs that had no price: {named}." in page


def test_the_weekly_report_suggests_a_size_and_keeps_a_name_as_text():
    week = week_of(metered(lambda _: 1, hours=10), PRICES, "lab", 7 * DAY, 7 * DAY)
    [idler] = week.idlers
    assert idler.suggestion == "gpu: 0.15 (from 1), cpu: 1.5 (from 4), memory: 1.5Gi (from 8Gi)"
    assert week.idle.gpu == pytest.approx(9)
    assert "lab/&lt;script&gt; (1)" in render_week(week)


def holding(*attempts):
    """A quarter of one card each."""
    meter = Meter()
    for attempt in attempts:
        began = StayBegan(0, 1, attempt, "main", 0, "n", (0,), 250, GI, 0, 0, False, tenant="lab")
        meter.record(began, CONFIGURATION)
    return meter


@pytest.mark.parametrize(("attempts", "billed"), [("a", (1000, 8192)), ("ab", (250, 1024))])
def test_an_excess_is_billed_only_on_a_card_that_is_not_shared(attempts, billed):
    meter, card = holding(*attempts), GpuSignals(0, busy=1.0, memory_used=8 * GI)
    signals = NodeSignals("n", replicas=list(map(ReplicaSignals, attempts)), gpus=[card])
    meter.sampled(30, signals, dict.fromkeys(attempts, (0,)), CONFIGURATION)
    assert meter.latest["a"][:2] == billed


@pytest.mark.parametrize("before", [[1], [5, 2], [2]])
def test_time_to_scale_leaves_out_what_never_grew(before):
    meter = holding("a", "b")
    for time, replicas in (*enumerate(before), (1000, 4), (1010, 6), (1020, 5)):
        meter.record(Decision(time, 1, "s", "lab", "scaled", replicas=replicas), CONFIGURATION)
    meter.record(Decision(1030, 1, "s", "lab", "ready"), CONFIGURATION)
    assert [mark.value for mark in meter.marks] == [30]


def test_time_without_samples_counts_as_used():
    records = metered(lambda _: 1, hours=2)
    records._uses.append(replace(records._uses[0], attempt="b", start=0.0, end=3600.0))
    sla = sla_for(records, 0, DAY)
    assert (sla.allocated.cpu, sla.used.cpu) == pytest.approx((12, 2 + 4))


@pytest.mark.parametrize(
    ("outcome", "credit"), [(Outcome.INTERRUPTED, None), (Outcome.PREEMPTED, (-2, -2))]
)
def test_a_new_priority_is_billed_and_credited_only_from_its_moment(outcome, credit):
    meter, prices = Meter(), [Prices(gpu={"default": 10}, priority={"P3": "10%"})]
    began = StayBegan(0, 1, "a", "main", 0, "n", (0,), 1000, 0, 0, 0, False, "lab", "j", "P2")
    changed = StayChanged(3600, 1, "a", False, "P3", "all")
    for event in (began, changed, StayEnded(3 * 3600, 1, "a", outcome, None)):
        meter.record(event, CONFIGURATION)
    [tenant] = bill_for(Remembered(*meter.take()), prices, Query((), 0, DAY, DAY)).tenants
    lines = {line.item: (line.quantity, line.amount) for line in tenant.lines}
    assert (lines["gpu"], lines.get("eviction credit")) == ((3, 10 + 2), credit)
