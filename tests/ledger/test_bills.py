import asyncio
import csv
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness import at, job, nodes, owns
from tests.live import Live
from tidecell.ledger.bills import bill_for
from tidecell.ledger.periods import parse_period
from tidecell.ledger.records import Remembered
from tidecell.messages import inputs
from tidecell.messages.metering import Amounts, Holder, Query, Use
from tidecell.reports.bills import bill_csv
from tidecell.server.api.submissions import number
from tidecell.server.writer import Writer
from tidecell.specs import InputError, Prices
from tidecell.store import ClockSetting, Store, Submitted

VENUS = Path(__file__).parents[3] / "shared/data/venus"


class Obedient:
    """A back end on which replicas start and stop at once."""

    reconciler = None

    def __init__(self, tell, alive):
        self._tell, self._alive = tell, alive

    def launch(self, launch, _):
        self._alive.add(launch.attempt)
        self._tell(inputs.Started(launch.attempt, None))

    def stop(self, stop):
        self._tell(inputs.Exited(stop.attempt, inputs.Cause.STOPPED, None))

    def announce(self, records):
        pass

    def survey(self):
        return frozenset(self._alive)

    def release(self, attempt):
        self._alive.discard(attempt)


class Day:
    """The real writer and database, on a clock that the test sets."""

    def __init__(self, engine, monkeypatch):
        self.now, self._engine, self._alive, self._task = at("2027-03-09"), engine, set(), None
        self.booted_at = 0.0
        monkeypatch.setattr(
            "tidecell.server.clock.read_clock", lambda: (self.now, ClockSetting("", self.booted_at))
        )

    def restart(self):
        self.stop()
        self.store = Store(self._engine)
        self.writer = Writer(self.store, lambda tell: Obedient(tell, self._alive), list)
        self._task = asyncio.create_task(self.writer.run())

    def stop(self):
        if self._task:
            self._task.cancel()
            self.store.close()

    async def at(self, clock, step=lambda _: None):
        self.now = at(f"2027-03-09 {clock}")
        await self.writer.perform(step)
        for _ in range(5):
            await self.writer.perform(lambda _: None)

    async def submit(self, clock, name, **fields):
        def step(batch):
            [new] = number([job(name, **fields)], self.store, batch.last_id)
            batch.accept(inputs.Apply(tuple(new.submissions())))
            batch.last_id = new.ids[-1]
            batch.commit.submitted.append(Submitted(new.job, new.ids, None))

        await self.at(clock, step)


@pytest.mark.anyio
async def test_a_worked_bill_matches_to_the_cent(engine, monkeypatch):
    day = Day(engine, monkeypatch)
    rates = {"cpu": "0.04", "priority": {"P0": "150%"}, "loan": "50%"}
    prices = [
        Prices(name="old", gpu={"A100": "2.00"}, **rates),
        Prices(name="new", since="2027-03-09 12:00", gpu={"A100": "3.10"}, **rates),
    ]
    cluster = [*nodes(1, 4, gpu_model="A100"), owns("lab/a", 2, "gpu"), owns("lab/b", 2, "gpu")]
    size = {"gpu": 1, "cpu": 2, "memory": 0}
    day.restart()
    await day.at(
        "08:00",
        lambda b: b.accept(inputs.Apply(configuration=b.configuration.applying(cluster + prices))),
    )
    await day.submit("09:00", "train", tenant="lab/a", replicas="2..4", **size)
    await day.submit("11:00", "eval", tenant="lab/b", replicas=2, **size)  # Train shrinks.
    day.now += 1800
    day.restart()
    await day.submit("12:05", "urgent", tenant="lab/a", replicas=2, priority="P0", **size)
    await day.at("13:00", lambda b: [b.accept(inputs.Cancel(id_)) for id_ in (1, 2, 3)])
    query = Query((), *parse_period("2027-03", 0), at("2027-04-02"), by_workload=True)
    bill = bill_for(day.store, prices, query)
    day.stop()

    # Train had 2 seats for 3 h at 2.00 and 5 min at 3.10, and 2 loans for 2 h at half of 2.00:
    # 16.5167. Urgent had 2 GPUs for 55 min at 150% of 3.10: 8.525. A replica's CPUs are 0.08.
    # Each eviction gives back 10 min: 2 x 1.04 / 6 for the loans, and for the seats
    # 2 x (2.08 + 3.18) / 12.
    lab, a, b = bill.tenants
    assert [(line.item, str(line.quantity), str(line.amount)) for line in a.lines] == [
        ("gpu a100", "12.000000", "25.04"),
        ("gpu_memory", "288.000000", "0.00"),
        ("cpu", "24.000000", "0.87"),
        ("eviction credit", "-0.666667", "-1.22"),
    ]
    assert [(each.name, str(each.amount)) for each in a.workloads] == [
        ("train", "15.95"),
        ("urgent", "8.74"),
    ]
    # Eval had 2 GPUs for an hour at each price, and 8 CPU-hours.
    assert (str(a.total), str(b.total), str(lab.total)) == ("24.69", "10.52", "35.21")
    assert bill.total == lab.total


@pytest.mark.anyio
@pytest.mark.parametrize("hours", [-5, 5])
async def test_a_jump_of_the_clock_is_neither_billed_nor_credited(engine, monkeypatch, hours):
    day, prices = Day(engine, monkeypatch), [Prices(gpu=6)]
    declared = [*nodes(1, 1), *prices]
    day.restart()
    await day.at(
        "08:00", lambda b: b.accept(inputs.Apply(configuration=b.configuration.applying(declared)))
    )
    await day.submit("09:00", "train", gpu=1, time_limit="3h")
    day.booted_at += hours * 3600
    await day.at(f"{10 + hours:02}:00")
    day.restart()
    await day.submit(f"{10 + hours:02}:05", "urgent", gpu=1, priority="P0")
    await day.at(f"{11 + hours:02}:05", lambda b: b.accept(inputs.Cancel(2)))
    await day.at(f"{12 + hours:02}:59")
    assert day.writer.core.record(1).state == "running"
    await day.at(f"{13 + hours:02}:00")
    assert day.writer.core.record(1) is None
    query = Query((), *parse_period("2027-03", 0), day.now, by_workload=True)
    [bill] = bill_for(day.store, prices, query).tenants
    day.stop()
    # Train ran for its three hours, and ten minutes of that were lost to the eviction.
    assert [(each.gpu_hours, each.amount) for each in bill.workloads] == [
        (Decimal("2.833333"), 17),
        (1, 6),
    ]


def use(number, tenant, start, length, gpu, name="j"):
    holder = Holder(number, name, tenant, "P2", "a100", "some")
    return Use("held", str(number), start, start + length, holder, False, Amounts(gpu, 0, 333))


STAYS = st.tuples(
    st.sampled_from(["a", "a/x", "a/y", "a/y/z", "ab"]),
    st.integers(0, 9000),
    st.integers(1, 9000),
    st.integers(0, 8000),
)


@given(st.lists(STAYS, max_size=12))
def test_children_sum_to_their_parent_and_workloads_to_their_tenant(stays):
    records = Remembered([use(n, *stay) for n, stay in enumerate(stays)], [])
    prices = [Prices(gpu="1.37", cpu="0.031")]
    bill = bill_for(records, prices, Query((), 0, 86400, 86400, by_workload=True))
    for each in bill.tenants:
        children = [c for c in bill.tenants if c.tenant.rpartition("/")[0] == each.tenant]
        assert each.total == each.own + sum(child.total for child in children)
        assert each.own == sum(w.amount for w in each.workloads)
        assert each.own == sum(line.amount for line in each.lines)
        assert (
            bill_for(records, prices, Query((), 0, 86400, 86400, each.tenant)).total == each.total
        )


@pytest.mark.skipif(not VENUS.exists(), reason="the Venus trace is not here")
def test_billed_gpu_hours_on_venus_are_those_of_its_runs(tmp_path):
    trace = ["--trace", VENUS / "jobs.csv"]
    Live(tmp_path).cli("simulate", VENUS / "cluster.yaml", *trace, "--out", tmp_path)
    runs, lines = (
        list(csv.DictReader((tmp_path / name).read_text().splitlines()))
        for name in ("runs.csv", "bill.csv")
    )
    ran = dict.fromkeys((run["tenant"] for run in runs), Decimal())
    for run in runs:
        ran[run["tenant"]] += len(run["gpus"].split()) * (
            Decimal(run["end"]) - Decimal(run["start"])
        )
    billed = {each["tenant"]: each["quantity"] for each in lines if each["item"].startswith("gpu ")}
    assert len(billed) > 10
    assert billed == {tenant: f"{seconds / 3600:.6f}" for tenant, seconds in ran.items()}


def test_a_formula_stays_text_in_a_spreadsheet():
    workload = {"id": 1, "name": "=cmd()", "gpu_hours": "1", "amount": "-2.00", "unpriced": False}
    bill = {"currency": "USD", "tenants": [{"tenant": "-a", "workloads": [workload]}]}
    assert bill_csv(bill, by_workload=True).splitlines()[1] == "'-a,1,'=cmd(),1,,USD,-2.00"


@pytest.mark.parametrize(
    ("text", "first", "after"),
    [
        ("2027-02", "2027-02-01", "2027-03-01"),
        ("2027/12", "2027-12-01", "2028-01-01"),
        ("2027-02-28", "2027-02-28", "2027-03-01"),
        ("2027-01..2027-02-03", "2027-01-01", "2027-02-04"),
    ],
)
def test_a_period_is_whole_days(text, first, after):
    assert parse_period(text, 0) == (at(first), at(after))


@pytest.mark.parametrize("text", ["March", "2027-13", "01/02/2027", "2027-02..2027-01"])
def test_an_unclear_period_is_refused(text):
    with pytest.raises(InputError):
        parse_period(text, 0)
